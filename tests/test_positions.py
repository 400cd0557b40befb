"""A click log that says where each row was shown."""

import numpy as np
import pandas as pd
import pytest
from conftest import BRIEF, train

import recsys
from recsys.config import DataConfig
from recsys.data.prepare import read_dataset
from recsys.errors import InputError

RANDOM = np.random.default_rng(0)
APPEAL, PROMOTION = RANDOM.normal(0, 0.6, 60), RANDOM.normal(0, 1, 60)


def shown(count, seed):
    """Each item is promoted whatever its appeal. The first of ten places has twelve times the odds of the last."""
    random = np.random.default_rng(seed)
    item = random.integers(60, size=count)
    position = (5.5 - 2 * PROMOTION[item] + random.normal(0, 1.5, count)).round().clip(1, 10).astype(int)
    chance = 1 / (1 + np.exp(-(0.5 + APPEAL[item] - 1.08 * np.log(position))))
    rows = {"user_id": random.integers(1500, size=count), "item_id": item, "Position": position}
    return pd.DataFrame(rows).assign(label=random.random(count) < chance), chance


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    log = shown(15_000, 1)[0].assign(device=["phone", "desk"] * 7500)
    train(log, config=BRIEF, columns={"context": "device"}).save(folder := tmp_path_factory.mktemp("positions"))
    return recsys.load(folder)


def test_an_item_gets_no_credit_for_where_it_was_shown(model):
    pairs, log = pd.DataFrame({"user_id": 9999, "item_id": range(60)}), shown(15_000, 1)[0]
    by_rate, chances = log.groupby("item_id").label.mean(), model.predict(pairs).score
    assert np.corrcoef(chances, APPEAL)[0, 1] > 0.92 > 0.82 > np.corrcoef(by_rate, APPEAL)[0, 1]


def test_a_prediction_takes_the_position_into_account_and_a_list_does_not(model):
    rows, truth = shown(2000, 2)
    assert np.abs(model.predict(rows).score - truth).mean() < 0.04
    assert model.recommend(1, context={"position": 1}).equals(model.recommend(1, context={"position": 9}))
    assert len(model.recommend(1, explain=True)) == 10


def test_later_events_and_items_need_no_position(model):
    later = recsys.Recommender(model.model)
    later.update(shown(500, 3)[0].drop(columns="Position").assign(item_id=lambda rows: rows.item_id + 5))
    pair = pd.DataFrame({"user_id": 1, "item_id": 64, "position": [1, 10]})
    assert later.predict(pair).score.diff()[1] < -0.2


@pytest.mark.parametrize(
    ("change", "columns", "found"),
    [
        (lambda log: log.astype({"Position": str}), {}, "Position"),
        (lambda log: log.rename(columns={"Position": "slot"}), {"position": "slot"}, "slot"),
        (lambda log: log, {"position": ""}, None),
        (lambda log: log, {"context": "position"}, None),
        (lambda log: log.assign(Position=1), {}, None),
        (lambda log: log.assign(Position=log.item_id % 7), {}, None),
        (lambda log: log.assign(Position="engineer " + log.Position.astype(str)), {}, None),
    ],
)
def test_which_column_is_the_position(change, columns, found):
    data = read_dataset(change(shown(600, 4)[0]), None, None, DataConfig(columns=columns), 0)
    assert data.schema.position_column == found


def test_a_position_without_labels_is_refused():
    with pytest.raises(InputError, match="only beside a label"):
        read_dataset(shown(60, 4)[0].drop(columns="label"), None, None, DataConfig({"position": "Position"}), 0)
