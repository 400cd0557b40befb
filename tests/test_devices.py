"""The GPU paths: always on a simulated GPU, and on a real one where there is one."""

import subprocess
import sys
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import TINY, slow, train
from simulated_gpu import simulated_gpu
from test_lists import assert_same_lists
from torch.testing import assert_close

import recsys
from recsys import device
from recsys.api import answering
from recsys.batch.cluster import gpus_per_task
from recsys.data.synthetic_funnel import make_funnel
from recsys.nn.graphs import Replayed
from recsys.ranking import scorer

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
BRIEF = {"tower": {**TINY["tower"], "negatives": 32, "max_epochs": 1}, "ranker": {**TINY["ranker"], "max_epochs": 1}}


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_a_gpu)])
def gpu(request):
    with simulated_gpu() if request.param == "simulated" else nullcontext() as simulated:
        yield simulated


def funnel(_):
    return make_funnel(300, 40, 1500), {}, {}


def clicks(shop):
    log = shop.events.assign(label=lambda rows: rows.index % 4 > 0, page=lambda rows: rows.user_id % 3)
    ranker = {
        **BRIEF["ranker"],
        "dien": 4,
        "can_biases": True,
        "can_pairs": [["item_id", "item_id"], ["user.age", "brand"]],
    }
    return replace(shop, events=log), {"ranker": ranker}, {"columns": {"context": "page"}}


@pytest.mark.parametrize("log", [funnel, slow(clicks)])
def test_a_model_from_a_gpu_answers_the_same_on_a_cpu(gpu, shop, tmp_path, log):
    shop, settings, options = log(shop)
    events, later = shop.events[:-300], shop.events[-300:]
    on_gpu = train(events, shop.items, shop.users, BRIEF | settings, device="cuda", **options)
    if gpu:
        assert gpu.n_replayed > 50 and not gpu.waits_in_replays, "a training step must not wait for the GPU"
    on_gpu.save(tmp_path)
    models, item = (on_gpu, recsys.load(tmp_path, device="cpu")), later.item_id.iloc[0]
    assert_close(*([result.ndcg for result in model.evaluate(later).results] for model in models), atol=0.01, rtol=0)
    for model in models:
        model.update(later)
    assert_same_lists(*(model.recommend([*range(100), 9999], 20, max_per={"department": 5}) for model in models))
    assert_same_lists(*(model.recommend(7, history=[item], where="price>5", explain=True) for model in models))
    for ask in (
        lambda model: model.predict(later.assign(item_id=[item, "new"] * 150)),
        lambda model: model.similar(item),
        lambda model: model.recommend([7, 8], 40, boost="price>20:2", pin={item: 2}, diversity=0.3, explore=0.2),
        lambda model: model.related([item], user=7),
        lambda model: model.rank(7, later.item_id),
        lambda model: model.audience(item),
    ):
        assert_close(*(ask(model).score.tolist() for model in models), atol=1e-4, rtol=0)


def test_a_gpu_with_no_room_for_the_items_parts_computes_them_for_each_batch(gpu, recommender, monkeypatch):
    model, ranker = recommender.model, deepcopy(recommender.model.networks.ranker).requires_grad_(False)
    for weight in ranker.parameters():  # validation may have switched the fields off
        weight.normal_(std=0.2, generator=torch.Generator().manual_seed(0))
    model = replace(model, networks=replace(model.networks, ranker=ranker))
    wanted = recsys.Recommender(model, "cpu").recommend(range(100))
    monkeypatch.setattr(scorer, "fits_beside_batches", lambda *_: False)
    on_gpu = recsys.Recommender(model, "cuda")
    assert on_gpu.engine.pipeline.scorer.needs_fields and not on_gpu.engine.pipeline.scorer.parts
    assert_same_lists(on_gpu.recommend(range(100)), wanted)


def test_how_often_a_scoring_batch_waits_for_the_gpu(saved):
    with simulated_gpu() as gpu:
        on_gpu = recsys.load(saved / "model", device="cuda")
        engine, request = on_gpu.engine, on_gpu.engine.request()
        queries = engine.queries(on_gpu.users.find([*range(1, 200), 9999])).to(engine.device)
        for _ in range(2):  # the first makes what is made once
            gpu.waits.clear()
            engine.pipeline.lists(queries, request.eligible, 10, True)
    assert 0 < len(gpu.waits) <= 5, "\n".join(gpu.waits)


def test_auto_leaves_the_gpu_alone_until_a_job_is_large(saved, monkeypatch):
    monkeypatch.setattr(answering, "LISTS_WORTH_A_GPU", 50)
    with simulated_gpu() as gpu:
        model = recsys.load(saved / "model")
        model.recommend(range(49)), model.similar("P001"), model.build_index()
        assert not gpu.n_calls
        lists = model.recommend(range(50))
        assert gpu.n_calls
    assert_same_lists(lists, recsys.load(saved / "model", device="cpu").recommend(range(50)))


def test_a_batch_fits_the_free_memory(monkeypatch):
    sizes = []
    for free in (2**20, 2**31, 2**36):
        monkeypatch.setattr(device, "free_memory", lambda _, free=free: free)
        sizes.append(device.at_once(100, torch.device("cuda", 0)))
    assert sizes == [100, 400, 3200]


def test_a_gpu_that_is_listed_but_cannot_run_is_passed_over(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.warns(recsys.RecsysWarning, match="no kernel image is available. The CPU is used"):
        assert device.pick_device("auto") == device.CPU
    for name, problem in {"cuda:1": "cannot use cuda:1", "cuda:2": "from 0 to 1", "gpu": "Choose from"}.items():
        with pytest.raises(recsys.InputError, match=problem):
            device.pick_device(name)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu_is_an_error(saved):
    with pytest.raises(recsys.InputError, match="no CUDA GPU"):
        recsys.load(saved / "model", device="cuda")


def test_one_gpu_does_not_idle_a_large_cluster():
    assert [gpus_per_task("auto", {"GPU": 1, "CPU": cores}) for cores in (16, 500)] == [1, 0]
    assert [gpus_per_task(name, {"GPU": 1, "CPU": 500}) for name in ("cuda", "cpu")] == [1, 0]
    with pytest.raises(recsys.InputError, match="no device"):
        gpus_per_task("cuda", {"CPU": 16})


@needs_a_gpu
def test_a_recorded_step_reads_new_inputs_and_draws_new_numbers():
    total, noise = torch.zeros((), device="cuda"), torch.zeros(4, device="cuda")
    step, draws = Replayed(lambda rows: (total.add_(rows.sum()), noise.uniform_())), set()
    for size, value in [(2, 1), *((3, value) for value in range(6)), (1, 100), (3, 7)]:
        step(torch.full((size,), value, device="cuda"))
        draws.add(tuple(noise.tolist()))
    assert step.graph and total == 2 + 45 + 100 + 21 and len(draws) == 9


@needs_a_gpu
def test_the_cpu_never_starts_the_gpu(saved):
    program = (
        "import recsys, torch\n"
        "model = recsys.train('events.parquet', 'items.parquet', time_limit=3, device='cpu')\n"
        "model.recommend(range(30_000)), model.build_index(), recsys.load('model').recommend(1)\n"
        "assert not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=saved, check=True)


def test_the_gpu_benchmark_runs_without_a_gpu():
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    done = subprocess.run([sys.executable, script, "--device", "cpu", "--small"], capture_output=True, text=True)
    assert done.returncode == 0 and "users_per_s" in done.stdout, done.stdout + done.stderr
