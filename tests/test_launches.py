"""Items that come after training: their share of the lists, their vectors, and their line in the verdict."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from conftest import slow, train
from test_leaks import day

from recsys.evaluation.verdict import side_lines
from recsys.model.record import CONTENT_RULE, NEW_ITEMS_ALONE
from recsys.signals.dormancy import Dormancy

N_TOPICS, DAYS, NIGHTS = 12, 90, 20


def growing_shop(launches_in_training, seed=0, n_old=600, per_night=6, n_users=2000, per_day=330):
    """Each user likes two topics. An item's appeal is unknown to its features, and does not change with its age."""
    random = np.random.default_rng(seed)
    n_earlier = per_night * DAYS // 2 * launches_in_training
    born = np.concatenate(
        [np.zeros(n_old - n_earlier), np.linspace(1, DAYS - 1, n_earlier), DAYS + np.arange(NIGHTS).repeat(per_night)]
    ).astype(int)
    topic, appeal = random.integers(N_TOPICS, size=len(born)), random.lognormal(0, 0.7, len(born))
    likes, parts = random.integers(N_TOPICS, size=(n_users, 2)), []
    for today in range(DAYS + NIGHTS):
        user = random.integers(n_users, size=per_day)
        odds = appeal * (born <= today) * np.where((topic == likes[user][:, :, None]).any(axis=1), 25, 1)
        item = (np.log(odds + 1e-30) + random.gumbel(size=odds.shape)).argmax(axis=1)
        parts.append(pd.DataFrame({"user_id": user, "item_id": item, "timestamp": day(today + random.random(per_day))}))
    items = pd.DataFrame({"item_id": np.arange(len(born)), "topic": [f"t{at}" for at in topic], "born": day(born)})
    return pd.concat(parts).drop_duplicates(["user_id", "item_id"]), items


def after_the_nights(events, items, with_features=True):
    """Trained once, and then given each night's events and the next day's launches."""

    def launched(start, stop):
        return items[items.born.between(day(start), day(stop), "left")].drop(columns="born") if with_features else None

    model = train(
        events[events.timestamp < day(DAYS)], launched(0, DAYS), config={"ranker": {"dnn": [16, 8], "max_epochs": 6}}
    )
    for night in range(DAYS, DAYS + NIGHTS):
        model.update(items=launched(night, night + 1))
        model.update(events[events.timestamp.between(day(night), day(night + 1), "left")])
    return model


def shares_of_new_items(model, events, items):
    new, latest = items.item_id[items.born >= day(DAYS)], events[events.timestamp >= day(DAYS + NIGHTS - 2)]
    return model.recommend(events.user_id.unique()).item_id.isin(new).mean(), latest.item_id.isin(new).mean()


@pytest.mark.parametrize(
    ("launches_in_training", "with_features"), [slow(False, True), slow(True, True), (False, False)]
)
def test_after_twenty_nights_new_items_have_their_share_of_the_lists(launches_in_training, with_features):
    events, items = growing_shop(launches_in_training)
    model = after_the_nights(events, items, with_features)
    of_lists, of_demand = shares_of_new_items(model, events, items)
    assert of_demand > 0.15 and 1 / 1.5 < of_lists / of_demand < 1.5

    # Without features, only its users can tell an item's topic. By chance it would be one in twelve.
    counts, topic = events.item_id.value_counts(), items.topic.to_numpy()
    near = model.similar(counts.index[(counts >= 8) & counts.index.isin(items.item_id[items.born >= day(DAYS)])])
    assert (topic[near.similar_to] == topic[near.item_id]).mean() > 0.6


def test_an_item_that_nobody_takes_fades_and_a_launch_does_not(shop):
    model = train(
        shop.events, pd.concat([shop.items, shop.items.head(40).assign(item_id=lambda rows: "old" + rows.item_id)])
    )

    def dormancy(prefix):
        rows = model.model.items.ids.rows(pa.array([f"{prefix}P000"], pa.large_string()))
        return float(model.model.snapshot.statistics[Dormancy].log_odds[rows])

    model.update(items=shop.items.head(1).assign(item_id="newP000"))
    assert dormancy("old") > 2 and dormancy("new") == dormancy("") == 0
    model.update(shop.events.tail(900).assign(timestamp=lambda rows: rows.timestamp + pd.Timedelta(days=16)))
    assert dormancy("new") > 1


def test_the_verdict_judges_new_items_against_ridge_regression(recommender):
    results = {result.recommender: result.ndcg for result in recommender.verdict.segment(NEW_ITEMS_ALONE)}
    assert min(results["recsys"], results[CONTENT_RULE]) > 1.5 * results["recent popularity"]
    assert f"against {results[CONTENT_RULE]:.4f} for {CONTENT_RULE}" in side_lines(recommender.verdict)[0]
