"""The click ranker's counts by item and context."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from conftest import BRIEF, train

from recsys.signals.click_contexts import ClickContexts


@pytest.fixture(scope="module")
def log():
    """Each item suits one of twenty searches, which nothing else about it tells."""
    random = np.random.default_rng(0)
    item, search = random.integers(60, size=6000), random.integers(20, size=6000)
    search = np.where(random.random(6000) < 0.3, item % 20, search)
    rows = {"user_id": random.integers(200, size=6000), "item_id": item, "search": [f"q{at}" for at in search]}
    label = random.random(6000) < np.where(search == item % 20, 0.8, 0.1)
    return pd.DataFrame(rows).assign(device=random.choice(["phone", "desk"], 6000), label=label)


@pytest.fixture(scope="module")
def model(log):
    users = pd.DataFrame({"user_id": range(200), "plan": ["free", "paid"] * 100})
    return train(log, users=users, config={"tower": BRIEF["tower"]}, columns={"context": "device,search"})


def test_the_counts_are_those_of_the_log(model, log):
    engine, items = model.engine, model.model.items.ids.ids(torch.arange(60)).to_pylist()
    context = {"search": pa.array(["q7"], pa.large_string()), "device": pa.array(["desk"], pa.large_string())}
    queries = engine.queries(model.users.find(1), engine.request(context=context))
    inputs, plan = engine.pipeline.clicks.inputs, model.model.networks.plan
    found = inputs(queries, engine.pipeline.clock, torch.arange(60)[None], 0)
    for column, value in (("search", "q7"), ("device", "desk")):
        counts = log[log[column] == value].groupby("item_id").label.agg(["size", "sum"]).reindex(items, fill_value=0)
        for name, wanted in (("showings", counts["size"]), ("clicks", counts["sum"])):
            at = plan.clicks.pair.index(f"{ClickContexts.name}.{name}[{column}]")
            np.testing.assert_allclose(found.pair_signals[0, :, at].expm1(), wanted, atol=1e-3)
            at = plan.clicks.user.index(f"{ClickContexts.name}.overall_{name}[{column}]")
            assert float(found.user_signals[0, at].expm1()) == pytest.approx(wanted.sum(), rel=1e-4)


def test_an_item_is_likely_in_the_search_that_it_suits(model):
    pairs = pd.DataFrame({"user_id": 1, "item_id": range(60)})
    suited, other = (model.predict(pairs.assign(search=[f"q{(at + by) % 20}" for at in range(60)])) for by in (0, 1))
    assert suited.score.mean() > 0.65 > 0.2 > other.score.mean()
