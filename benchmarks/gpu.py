"""A GPU beside the same machine's CPU: python benchmarks/gpu.py [--device cuda] [--small] [PART...]

It needs no network and no data. The parts are commands, ranker and shop. It fails if a result differs from the CPU's.
"""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from common import RECSYS, command, seconds, show
from gpu_commands import check_commands
from torch.nn import functional

import recsys
from recsys.config import RankerConfig
from recsys.data.features import Feature, Features, FeatureSet
from recsys.data.synthetic import make_shop
from recsys.device import pick_device
from recsys.ranking.inputs import ItemInputs, RankerInputs, RankerShape
from recsys.ranking.ranker import Ranker
from recsys.ranking.scorer import Scorer
from recsys.ranking.xdeepfm import Sizes, XDeepFM
from recsys.training.tower_steps import TowerSteps
from recsys.training.towers import TowerTrainer

# The papers' sizes. Fields are per side.
FIELDS, WIDTH, CIN, DNN, CANDIDATES, HISTORY, ITEMS = 12, 16, (128, 128, 128), (256, 128), 200, 50, 12_000


def layer_by_layer(network, fields):
    """xDeepFM as the paper gives it, with each CIN layer as one matrix product."""
    base = maps = fields.transpose(1, 2)  # [R, D, F]
    total = fields.flatten(1) @ network.linear + network._finish(network.first(fields.flatten(1)))
    for mixer, readout in zip(network.cin.mixers, network.cin.readouts, strict=True):
        maps = functional.linear((maps[..., None] * base[..., None, :]).flatten(2), mixer.flatten(1))
        total = total + maps.sum(dim=1) @ readout
    return total


def best_rate(score, rows, sizes, repeats):
    """Rows per second, at the batch size that suits this side best."""
    return max(size / seconds(lambda size=size: score(rows(size)).cpu(), repeats, warm_up=True) for size in sizes)


def paper_sized_ranker(device, n_users):
    """Our ranker's fields of its own bring these to twelve a side."""
    sets = [FeatureSet(tuple(Feature(str(at), "category", 1, vocabulary=("a", "b")) for at in range(8))) for _ in "ab"]
    config = RankerConfig(field_width=WIDTH, cin=CIN, dnn=DNN, can=(16, 8, 4), can_orders=3, history=HISTORY)
    config = replace(config, can_pairs=config.can_pairs[:1])
    ranker = Ranker(*sets, RankerShape(ITEMS, 64, 1, 1), config).to(device).requires_grad_(False)
    for weight in (
        ranker.xdeepfm.first.weight,
        ranker.xdeepfm.readout,
        ranker.xdeepfm.linear,
        *ranker.xdeepfm.cin.readouts,
    ):
        weight.normal_(std=0.05)  # or the fields would be switched off, and cost nothing
    with torch.device(device):
        features = Features(torch.randint(24, (ITEMS, 8), dtype=torch.int32), torch.ones(ITEMS, 8))
        items = ItemInputs(
            torch.arange(ITEMS), features, functional.normalize(torch.randn(ITEMS, 64)), torch.zeros(ITEMS).bool()
        )
        requests = RankerInputs(
            features=features.take(torch.randint(ITEMS, (n_users,))),
            vectors=torch.randn(n_users, 64),
            history=torch.randint(ITEMS, (n_users, HISTORY)),
            user_signals=torch.randn(n_users, 1),
            candidates=torch.randint(ITEMS, (n_users, CANDIDATES)),
            base_scores=torch.zeros(n_users, CANDIDATES),
            pair_signals=torch.randn(n_users, CANDIDATES, 1),
        )
    return ranker, config, items, requests


@torch.no_grad()
def time_ranker(device):
    """Ours with CAN, beside a plain xDeepFM without. Returns the forms of ours that differ from the reference."""
    on_gpu, differing = device.type == "cuda", []
    repeats = 9 if on_gpu else 1
    torch.manual_seed(0)
    plain = XDeepFM(Sizes(FIELDS, FIELDS, WIDTH, 0, 0), CIN, DNN).to(
        device, torch.bfloat16 if on_gpu else torch.float32
    )
    fields = torch.randn(2**16 if on_gpu else 64, 2 * FIELDS, WIDTH, device=device).to(plain.linear.dtype) / 3
    form = torch.compile(layer_by_layer, dynamic=False) if on_gpu else layer_by_layer
    theirs = best_rate(
        lambda part: form(plain, part), lambda size: fields[:size], (len(fields) // 4, len(fields)), repeats
    )
    show("layer-by-layer xDeepFM" + ", compiled, in bfloat16" * on_gpu, pairs_per_s=theirs)

    n_users = 16_384 if on_gpu else 16
    ranker, config, items, requests = paper_sized_ranker(device, n_users)

    def first(size):
        return requests.map(lambda values: values[:size])

    wanted = ranker.eval().reference(first(2), items)
    for fused, precision in [(False, "float32"), (True, "float32"), (True, "bfloat16")][: 3 if on_gpu else 1]:
        scorer = Scorer(ranker, items, replace(config, fused_can=fused, precision=precision))
        error = float((scorer(first(2)) - wanted).norm() / wanted.norm())
        ours = CANDIDATES * best_rate(scorer, first, (n_users // 4, n_users), repeats)
        show(
            name := f"our ranker in {precision}" + ", fused" * fused, pairs_per_s=ours, ratio=ours / theirs, error=error
        )
        differing += [] if error < (1e-4 if precision == "float32" else 2e-2) else [name]
    return differing


def time_shop(folder, device, is_small):
    sizes = (100, 50, 600) if is_small else (500_000, 100_000, 5_000_000)
    shop = make_shop(*sizes)
    for name, table in vars(shop).items():
        table.to_parquet(folder / f"{name}.parquet")
    shop.users[["user_id"]].iloc[::10].to_parquet(folder / "some.parquet")
    words = "train events.parquet --items items.parquet --users users.parquet --force" + " --time-limit 2s" * is_small
    taken, memory = command(*RECSYS, *words.split(), "--device", device, cwd=folder)
    show(f"train on {len(shop.events):,} events and {sizes[1]:,} items", seconds=taken, host_gib=memory)

    for where, users in ((str(device), []), ("cpu", ["--users", "some.parquet"]))[: 2 - is_small]:
        taken, _ = command(*RECSYS, "score", "--output", "lists", "--force", *users, "--device", where, cwd=folder)
        record = json.loads((folder / "lists" / "_SUCCESS").read_text())
        show(f"score {record['users']:,} users on {where}", users_per_s=record["users_per_second"], seconds=taken)
        recommender = recsys.load(folder / "model", device=where)
        waited = seconds(lambda recommender=recommender: recommender.recommend(7), 21, warm_up=True)
        show(f"one user on {where}", ms=1000 * waited)
        n_steps = 3 if is_small else 60 if where == "cpu" else 1000
        show(f"the towers on {where}", events_per_s=tower_rate(recommender.model, pick_device(where), n_steps))


def tower_rate(model, device, n_steps):
    trainer = TowerTrainer(model.data, model.config.tower, device)
    steps = TowerSteps(model.data, model.clock, model.config.tower, model.log.lengths.to(device) * 0)

    def learn():
        list(steps.take(trainer.optimiser, n_steps))
        trainer.towers.item.ids.weight[0].cpu()  # waits for the device

    return n_steps * math.prod(steps.loss.sequences.shape) / seconds(learn, warm_up=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=(parts := ["commands", "ranker", "shop"]))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    device, parts, differing = pick_device(options.device), options.parts or parts, []
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        if "commands" in parts:
            differing += check_commands(Path(folder), str(device), options.small)
        if "ranker" in parts:
            differing += time_ranker(device)
        if "shop" in parts:
            time_shop(Path(folder), device, options.small)
    sys.exit(f"These differ from the reference: {'; '.join(differing)}." if differing else 0)


if __name__ == "__main__":
    main()
