"""Time scales from the log's turnover, and trends that are exact as of any moment."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import train
from test_data import read
from test_leaks import day, short_lived
from torch.testing import assert_close

import recsys
from recsys.data import growth
from recsys.evaluation.verdict import losses
from recsys.ingest.reading import read_table
from recsys.ingest.times import DAY
from recsys.model.live import caught_up
from recsys.model.record import NOT_RENEWED
from recsys.signals.covisitation import Covisitation
from recsys.signals.popularity import BLENDED, RATES, Popularity
from recsys.signals.tower import TowerSignals
from recsys.signals.trends import Trends


@pytest.fixture(scope="module")
def news():
    return short_lived(45, per_day=4, events_per_day=500, n_users=1500)[0]


@pytest.fixture(scope="module")
def model(news):
    return train(news[news.timestamp <= day(42)], repeats=False)


def test_turnover_follows_the_life_of_items(news, shop):
    assert 0.5 * DAY < read(news).schema.turnover.time < 1.5 * DAY  # they live two days
    faster = news.assign(timestamp=day(0) + (news.timestamp - day(0)) / 100)
    assert read(faster).schema.turnover.time == pytest.approx(read(news).schema.turnover.time / 100, rel=0.02)
    assert read(shop.events).schema.turnover is None and read(news.drop(columns="timestamp")).schema.turnover is None


@pytest.mark.parametrize("share", [0.02, 0.2])
def test_flash_sales_on_a_steady_catalogue_are_no_turnover(share):
    random = np.random.default_rng(0)
    on_sale, time = random.random(60_000) < share, random.uniform(0, 30, 60_000)
    item = np.where(on_sale, random.integers(20, size=60_000), random.integers(3000, size=60_000))
    time = np.where(on_sale, item * 1.5 + time / 3000, time)
    events = pd.DataFrame({"user_id": random.integers(9000, size=60_000), "item_id": item, "timestamp": day(time)})
    assert read(events).schema.turnover is None


def test_on_a_fast_catalogue_lists_are_judged_as_they_are_renewed(model):
    assert model.model.clock.horizon < DAY / 2 and "lists that hold for" in model.verdict.window
    assert model.verdict.overall[0].ndcg > 1.5 * model.verdict.segment(NOT_RENEWED)[0].ndcg
    assert not losses(model.verdict)


@pytest.mark.parametrize("seed", range(3))
def test_catching_up_gives_what_an_update_counts(model, news, seed):
    later = news[news.timestamp.between(day(42), day(42.4 + seed))]
    again = news[news.timestamp <= day(42)].tail(200).sample(30, random_state=seed)  # half are held already
    again.iloc[:15, again.columns.get_loc("timestamp")] = later.timestamp.max()
    later = pd.concat([later, again, later.head(20).assign(user_id=None)]).astype({"user_id": "Int64"})
    live = caught_up(
        model.model, growth.later_events(model.model.data, read_table(later, "events", model.model.schema.settings))
    )
    (updated := recsys.Recommender(model.model)).update(later)
    assert live.clock == updated.model.clock and len(live.items) == len(updated.model.items) > len(model.model.items)
    ours, theirs = (part.snapshot.statistics for part in (live, updated.model))
    for name in (*BLENDED, *RATES, "first_age", "last_age", "user_activity"):
        assert_close(*(part[Popularity].columns(live.schema)[name] for part in (ours, theirs)), atol=2e-3, rtol=1e-3)
    assert_close(list(ours[Trends].leaves()), list(theirs[Trends].leaves()), atol=2e-3, rtol=1e-3)
    new = slice(len(model.model.items), None)
    assert live.clock.is_fast and torch.equal(ours[TowerSignals].has_events, theirs[TowerSignals].has_events)
    assert torch.equal(ours[Covisitation].neighbours[new, 0], theirs[Covisitation].neighbours[new, 0])
    assert_close(*(part[Covisitation].strengths[new].sum(dim=(1, 2)) for part in (ours, theirs)), atol=0, rtol=0.02)
    assert (live.index.vectors[new] * updated.model.index.vectors[new]).sum(dim=1).min() > 0.9


def test_an_items_first_users_say_who_else_wants_it(model, news):
    """Each user favours one topic, which nothing but the events tells."""
    (updated := recsys.Recommender(model.model)).update(news[news.timestamp > day(42)])
    earlier = news[news.timestamp <= day(42)]
    favourite = (earlier.item_id % 4).groupby(earlier.user_id).agg(lambda topics: topics.mode()[0])
    firsts = updated.recommend(favourite.index, k=1)
    assert firsts.item_id.min() > earlier.item_id.max()
    assert (firsts.item_id % 4 == favourite[firsts.user_id].to_numpy()).mean() > 0.55


def test_a_row_a_few_hours_ahead_makes_no_trend(model, news):
    (updated := recsys.Recommender(model.model)).update(news.head(1).assign(timestamp=day(42.5)))
    assert updated.model.clock == model.model.clock
    assert torch.equal(*(part.model.snapshot.statistics[Trends].signals for part in (updated, model)))
