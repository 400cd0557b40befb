"""Guarantee 6, odd logs, and the verdict."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import BRIEF, TINY, train

import recsys
from recsys.evaluation.verdict import conclusion, standing
from recsys.training.objectives import LISTS


def test_file_form_and_row_order_do_not_change_the_model(shop, tmp_path):
    tables = [shop.events.assign(timestamp=shop.events.timestamp.dt.floor("D")), shop.items, shop.users]
    tables = [table.astype({name: str for name in table if name.endswith("_id")}) for table in tables]
    paths = [tmp_path / f"{number}.csv" for number in range(3)]
    for table, path in zip(tables, paths, strict=True):
        table.sample(frac=1, random_state=0).iloc[:, ::-1].to_csv(path, index=False)
    # A model's id is the checksum of everything in it.
    first, second, reseeded = (
        model.save(tmp_path / "model")
        for model in (train(*tables, BRIEF), train(*paths, BRIEF), train(*tables, BRIEF, seed=1))
    )
    assert first == second != reseeded


def test_training_leaves_the_callers_random_numbers_alone(shop, saved):
    state = torch.get_rng_state()
    train(shop.events.head(300))
    recsys.load(saved / "model").build_index()
    assert torch.equal(state, torch.get_rng_state())


ODD_LOGS = {
    "one event": lambda events: events.head(1),
    "one user": lambda events: events.head(300).assign(user_id=1),
    "one item": lambda events: events.head(300).assign(item_id="a"),
    "one event per user": lambda events: events.drop_duplicates("user_id"),
    "one event per user, untimed": lambda events: events.drop_duplicates("user_id").drop(columns="timestamp"),
    "one timestamp": lambda events: events.head(2000).assign(timestamp=events.timestamp[0]),
    "no timestamps": lambda events: events.head(2000).drop(columns="timestamp"),
    "twelve items": lambda events: events[events.item_id < "P012"],
    "late dislikes": lambda events: events.head(1000).assign(rating=[5] * 600 + [1] * 400),
}


@pytest.mark.filterwarnings("ignore:The scores order")
@pytest.mark.parametrize("shape", ODD_LOGS)
def test_odd_logs_give_full_lists(shop, shape):
    events = ODD_LOGS[shape](shop.events)
    model, items = train(events), events.item_id.unique()
    for rows, length in (
        (model.recommend("stranger", explore=0.3, diversity=0.3), min(10, len(items))),
        (model.related(items[0], user="stranger"), min(10, len(items) - 1)),
        (model.related([]), min(10, len(items))),
        (model.rank(events.user_id.iloc[0], items), len(items)),
        (model.audience(items[0], 1, seen="show"), 1),
    ):
        assert len(rows) == length and np.isfinite(rows.score).all()


def test_a_spent_time_limit_still_gives_a_model(shop):
    model = train(shop.events, time_limit=0.001)
    assert len(model.model.record.tower_curve) == 1 and len(model.recommend(1)) == 10


def test_a_ranker_that_hurts_is_not_served(shop, monkeypatch):
    backwards = replace(LISTS, loss=lambda scores, *rest: LISTS.loss(-scores, *rest))
    monkeypatch.setattr("recsys.training.job.LISTS", backwards)
    model = train(shop.events, config={"ranker": {**TINY["ranker"], "learning_rate": 0.1}})
    assert "Re-ranking did not help" in conclusion(model.verdict)
    pd.testing.assert_frame_equal(model.recommend(1), model.recommend(1, rerank=False))


def test_large_tables_train_with_sparse_updates(shop, monkeypatch):
    monkeypatch.setattr("recsys.nn.layers.SPARSE_ABOVE_ROWS", 10)
    model = train(shop.events, shop.items, config={"tower": {**TINY["tower"], "negatives": 32}})
    assert (
        model.model.networks.ranker.tables["ids"].ids.sparse and model.model.networks.ranker.tables["item"].table.sparse
    )
    assert standing(next(result for result in model.verdict.overall if "popularity" in result.recommender)) == "ahead"


def test_the_verdict_finds_planted_taste(recommender):
    results = {result.recommender: result for result in recommender.verdict.overall}
    assert set(results) == {"recsys", "retrieval alone", "recent popularity", "item kNN"}
    assert standing(results["recent popularity"]) == "ahead"


@pytest.mark.parametrize("timed", [True, False])
def test_on_noise_nothing_beats_the_baselines(timed):
    random = np.random.default_rng(0)
    noise = pd.DataFrame({"user_id": random.integers(500, size=8000), "item_id": random.integers(300, size=8000)})
    verdict = train(noise.assign(timestamp=random.integers(10**6, size=8000)) if timed else noise).verdict
    assert "nothing beats the baselines" in conclusion(verdict)
