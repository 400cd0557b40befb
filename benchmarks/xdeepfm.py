"""Our layers beside DeepCTR-Torch's: python benchmarks/xdeepfm.py [DEVICE]"""

import sys
from dataclasses import replace

import torch
from common import deepctr, seconds, show
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from recsys.config import RankerConfig
from recsys.data.features import Feature, Features, FeatureSet
from recsys.ranking.dien import AttentionGatedGru
from recsys.ranking.inputs import ItemInputs, RankerInputs, RankerShape
from recsys.ranking.ranker import Ranker
from recsys.ranking.scorer import Scorer
from recsys.ranking.xdeepfm import Sizes, XDeepFM

FIELDS, WIDTH, CIN, DNN, CANDIDATES, ITEMS = 12, 16, (128, 128, 128), (256, 128), 200, 12_000  # fields per side


def deepctr_twin(ours, device):
    layers = deepctr("layers")
    cin = layers.CIN(2 * FIELDS, CIN, activation="linear", split_half=False, device=device)
    dnn = layers.DNN(2 * FIELDS * WIDTH, DNN, device=device)
    for convolution, mixer in zip(cin.conv1ds, ours.cin.mixers, strict=True):
        convolution.weight.copy_(mixer.flatten(1)[:, :, None])
        convolution.bias.zero_()
    for theirs, layer in zip(dnn.linears, [ours.first, *ours.deeper], strict=True):
        theirs.load_state_dict(layer.state_dict())
    readout = torch.cat(list(ours.cin.readouts))
    dnn.eval()
    return lambda fields: (
        cin(fields) @ readout + dnn(fields.flatten(1)) @ ours.readout + fields.flatten(1) @ ours.linear
    )


@torch.no_grad()
def compare_xdeepfm(device="cpu"):
    torch.manual_seed(0)
    ours = XDeepFM(Sizes(FIELDS, FIELDS, WIDTH, 0, 0), CIN, DNN).to(device).eval()
    for readout in (ours.readout, ours.linear, *ours.cin.readouts):
        readout.normal_(std=0.05)
    theirs = deepctr_twin(ours, device)
    n_users = 2048 if device == "cpu" else 16_384
    users, items = (torch.randn(count, FIELDS, WIDTH, device=device) / 3 for count in (n_users, ITEMS))
    candidates = torch.rand(n_users, ITEMS, device=device).topk(CANDIDATES).indices
    folded = ours.fold()
    item_side = ours.items(folded, items)  # once per model, as in serving

    def our_scores(rows):
        user_side = ours.users(folded, users[rows], users.new_zeros(len(rows), 0))
        return ours(user_side, item_side, candidates[rows], users.new_zeros(len(rows), CANDIDATES, 0))

    def their_scores(rows):
        fields = torch.cat([users[rows, None].expand(-1, CANDIDATES, -1, -1), items[candidates[rows]]], dim=2)
        return theirs(fields.flatten(0, 1)).view(len(rows), CANDIDATES)

    def best_rate(score, sizes, total):
        """Pairs per second, at the batch size that suits this side best."""
        rows = torch.arange(total, device=device)
        times = [seconds(lambda size=size: [score(part).cpu() for part in rows.split(size)], 3, True) for size in sizes]
        return total * CANDIDATES / min(times)

    few = torch.arange(4, device=device)
    difference = (our_scores(torch.arange(64, device=device))[few] - their_scores(few)).abs().max().item()
    our_rate = best_rate(our_scores, (32, 128, n_users // 4), n_users)
    their_rate = best_rate(their_scores, (1, 4) if device == "cpu" else (16, 128), 8 if device == "cpu" else 512)
    show(
        "xDeepFM pairs/s",
        recsys=our_rate,
        deepctr=their_rate,
        ratio=our_rate / their_rate,
        largest_difference=difference,
    )


def compare_whole_ranker(device="cpu"):
    """CIN, DNN and CAN as served, beside their xDeepFM alone. On a GPU, theirs is compiled and both use bfloat16."""
    on_gpu, n_users = device == "cuda", 2048 if device == "cuda" else 128
    # The ranker makes a few fields of its own, which bring them to twelve and eleven.
    sets = [FeatureSet(tuple(Feature(str(at), "category", 1, vocabulary=("a", "b")) for at in range(8))) for _ in "ab"]
    config = RankerConfig(field_width=WIDTH, cin=CIN, dnn=DNN, can=(16, 8, 4), can_orders=3, history=50)
    config = replace(
        config, can_pairs=config.can_pairs[:1], fused_can=on_gpu, precision="bfloat16" if on_gpu else "float32"
    )
    ranker = Ranker(*sets, RankerShape(ITEMS, 64, 1, 1), config).to(device)
    with torch.device(device), torch.no_grad():
        features = Features(torch.randint(24, (ITEMS, 8), dtype=torch.int32), torch.ones(ITEMS, 8))
        scorer = Scorer(
            ranker, ItemInputs(torch.arange(ITEMS), features, torch.randn(ITEMS, 64), torch.zeros(ITEMS).bool()), config
        )
        pairs = (n_users, CANDIDATES)
        given = (torch.randn(n_users, 64), torch.randint(ITEMS, (n_users, 50)), torch.randn(n_users, 1))
        requests = RankerInputs(
            features.take(torch.arange(n_users)),
            *given,
            torch.randint(ITEMS, pairs),
            torch.randn(pairs),
            torch.randn(*pairs, 1),
        )
        theirs = deepctr_twin(XDeepFM(Sizes(FIELDS, FIELDS, WIDTH, 0, 0), CIN, DNN), device)
        theirs, fields = (
            torch.compile(theirs) if on_gpu else theirs,
            torch.randn(CANDIDATES * (128 if on_gpu else 2), 2 * FIELDS, WIDTH),
        )
    our_rate = n_users * CANDIDATES / seconds(lambda: scorer(requests).cpu(), 7, True)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=on_gpu):
        their_rate = len(fields) / seconds(lambda: theirs(fields).cpu(), 7, True)
    show("whole ranker, pairs/s", recsys=our_rate, deepctr_xdeepfm=their_rate, ratio=our_rate / their_rate)


@torch.no_grad()
def compare_layers():
    torch.manual_seed(0)
    ours, fields = XDeepFM(Sizes(FIELDS, FIELDS, WIDTH, 0, 0), CIN, DNN), torch.randn(64, 2 * FIELDS, WIDTH) / 3
    for readout in ours.cin.readouts:
        readout.normal_(std=0.05)  # the other read-outs are zero, which leaves the CIN alone
    cin = (ours.cin(fields) - deepctr_twin(ours, "cpu")(fields)).abs().max().item()

    cell, gru = AttentionGatedGru(24, 16), deepctr("layers.sequence").DynamicGRU(24, 16, gru_type="AUGRU")
    cell.from_state.bias.copy_(cell.from_input.bias)  # their cell uses one vector for both biases
    for name, layer in (("ih", cell.from_input), ("hh", cell.from_state)):
        getattr(gru.rnn, f"weight_{name}").copy_(layer.weight)
        getattr(gru.rnn, f"bias_{name}").copy_(layer.bias)
    lengths, steps = torch.randint(1, 21, (64,)), torch.randn(64, 20, 24)
    attention = torch.rand(64, 20) * (torch.arange(20) < lengths[:, None])
    packed = (pack_padded_sequence(values, lengths, True, False) for values in (steps, attention))
    last = pad_packed_sequence(gru(*packed), True)[0][torch.arange(64), lengths - 1]
    show(
        "largest difference",
        cin=cin,
        attention_gated_gru=(cell(steps, attention[:, None])[:, 0] - last).abs().max().item(),
    )


def compare_training_step(n_fields=5, width=8, cin=(256, 128), dnn=(256, 256), n_values=1000):
    """DeepCTR-Torch's default layers, on ten fields. Every row has a user and an item of its own."""
    inputs = deepctr("inputs")
    columns = [inputs.SparseFeat(f"field{at}", n_values, width) for at in range(2 * n_fields)]
    theirs = deepctr("models.xdeepfm").xDeepFM(columns, columns, dnn, cin)
    ours = XDeepFM(Sizes(n_fields, n_fields, width, 0, 0), cin, dnn)
    table = torch.nn.Embedding(2 * n_fields * n_values, width)

    def our_chances(ids):
        fields, folded = table(ids + n_values * torch.arange(2 * n_fields)), ours.fold()
        sides = ours.users(folded, fields[:, :n_fields], fields[:, 0, :0]), ours.items(folded, fields[:, n_fields:])
        return ours(*sides, torch.arange(len(ids))[:, None], fields[:, :1, :0]).sigmoid()

    def step_seconds(chances, weights, ids):
        solver, labels = torch.optim.Adam(weights, fused=True), torch.rand(len(ids), 1).round()

        def step():
            solver.zero_grad()
            torch.nn.functional.binary_cross_entropy(chances(ids), labels).backward()
            solver.step()

        return seconds(step, 41, True)

    for size in (256, 1024):
        ids = torch.randint(n_values, (size, 2 * n_fields))
        our_time = step_seconds(our_chances, [*ours.parameters(), table.weight], ids)
        their_time = step_seconds(theirs, list(theirs.parameters()), ids.float())
        show(
            f"training step on {size} rows, ms",
            recsys=1000 * our_time,
            deepctr=1000 * their_time,
            ratio=their_time / our_time,
        )


if __name__ == "__main__":
    compare_layers()
    compare_xdeepfm(*sys.argv[1:])
    compare_whole_ranker(*sys.argv[1:])
    compare_training_step()
