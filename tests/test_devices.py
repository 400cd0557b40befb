"""What can be checked of the GPU paths without a GPU, and the paths themselves where there is one."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from conftest import TINY, train
from test_lists import assert_same_lists

import recsys
from recsys.api import inputs
from recsys.api.options import Options
from recsys.config import Config
from recsys.data.prepare import read_dataset
from recsys.model.snapshot import Snapshot
from recsys.parsing import parse
from recsys.pipeline.build import build_pipeline
from recsys.progress import SILENT
from recsys.training.backtest import Backtest
from recsys.training.budget import Deadline
from recsys.training.holdouts import HoldoutSampler

KERNEL_CHECK = """
import torch
from recsys.ranking.can import CoAction
from recsys.ranking.can_kernel import fused_coaction

torch.manual_seed(0)
cases = [(CoAction(8, 4, 4, 2), 1, 1, 1, 12), (CoAction(19, 3, 5, 3), 3, 77, 2, 13)]
for unit, n_users, n_candidates, n_units, length in cases:
    table, candidates = torch.randn(50, n_units * unit.n_weights), torch.randint(50, (n_users, n_candidates))
    powers = unit.powers(torch.randn(n_users, n_units, length, unit.inputs) / 2, torch.rand(n_users, 1, length) < 0.8)
    fused, plain = fused_coaction(unit, table, candidates, powers), unit.gathered(table, candidates, powers)
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)
"""


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_the_fused_can_kernel_in_the_interpreter():
    subprocess.run([sys.executable, "-c", KERNEL_CHECK], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


def test_serving_makes_no_tensor_on_the_default_device(recommender, habitual):
    """On a GPU, such a tensor would land on the CPU. Here it lands on "meta", which fails in the same way."""
    for model in (recommender, habitual):
        engine = model.engine
        queries, allowed = engine.queries(inputs.people(model.model, [1, 2, 9999])), model.model.items.in_catalogue
        wanted = engine.pipeline.lists(queries, engine.request(10, True).eligible, 10, True)
        with torch.device("meta"):
            pipeline = build_pipeline(
                model.model.snapshot, model.model.networks, model.model.config.ranker, torch.device("cpu")
            )
            lists = pipeline.lists(queries, pipeline.retriever.eligible(allowed), 10, True)
        assert torch.equal(lists.item, wanted.item)


def test_caps_context_and_clicks_make_no_tensor_on_the_default_device(shop):
    log = shop.events.head(3000).assign(label=lambda rows: rows.index % 4 > 0, device=["phone", "desk", "tv"] * 1000)
    model = train(log, shop.items, config={"ranker": {**TINY["ranker"], "dien": 4}}, columns={"context": "device"})
    request = Options(k=40, max_per={"brand": 7}, context={"device": "tv"}).request(model.engine)
    queries, pipeline = model.engine.queries(model.users.find([1, 2, 9999]), request), model.engine.pipeline
    with torch.device("meta"):
        lists = pipeline.lists(queries, request.eligible, 40, True, request.caps)
        logits = pipeline.clicks.logits(queries, pipeline.clock, lists.item, 0)
    assert (lists.item >= 0).all() and logits.isfinite().all()


def test_training_the_towers_and_counting_make_no_tensor_on_the_default_device(shop, habitual_events):
    config, device = parse(Config, {"tower": {**TINY["tower"], "negatives": 32, "max_epochs": 1}}), torch.device("cpu")
    data = read_dataset(habitual_events, shop.items, shop.users, config.data, 0)
    backtest = Backtest(data, config, device)
    holdout = HoldoutSampler(data, data, backtest.windows[0], data.items.in_catalogue, 0).sample(100)
    with torch.device("meta"):
        assert backtest.towers.fit(data, backtest.clock, holdout, Deadline(), SILENT)
        backtest.towers.refresh(data, backtest.clock, 0.5, Deadline())
        snapshot = Snapshot.of(data, backtest.clock, backtest.plan.tables("lists"), 0, device)
    assert not any(tensor.is_meta for tables in snapshot.statistics for tensor in tables.leaves())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("fused_can", [False, True])
def test_a_model_from_a_gpu_ranks_the_same_on_a_cpu(shop, tmp_path, fused_can):
    settings = {"ranker": {**TINY["ranker"], "fused_can": fused_can}}
    on_gpu = train(shop.events, shop.items, shop.users, settings, device="cuda")
    on_gpu.save(tmp_path)
    assert_same_lists(on_gpu.recommend(range(200)), recsys.load(tmp_path, device="cpu").recommend(range(200)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu_is_an_error(saved):
    with pytest.raises(recsys.InputError, match="no CUDA GPU"):
        recsys.load(saved / "model", device="cuda")
