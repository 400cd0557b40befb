"""Misdated rows make no trend and do not move the clock."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import train
from processes import run

import recsys
from recsys.data.dating import latest_time
from recsys.ingest.times import DAY, HOUR


@pytest.mark.parametrize("seed", range(12))
def test_stragglers_never_move_the_end_of_a_log(seed):
    random = np.random.default_rng(seed)
    times = random.integers(random.choice([10, 120, 900]) * DAY, size=random.choice([3000, 200_000]))
    times = times[(times // DAY % 7 < 5) & (times % DAY > 8 * HOUR)] + 10_000 * DAY  # closed at night and at weekends
    wrong = [np.sort(times)[-40:] + 365 * DAY, np.full(15, 47_000 * DAY), np.zeros(5, int)]
    for extra in ([], wrong[:1], wrong[1:], wrong):
        assert latest_time(torch.tensor(np.concatenate([times, *extra]))) == times.max()


def test_a_log_that_goes_on_after_a_pause_moves_it():
    times = torch.arange(20_000) * (HOUR // 10)
    for pause, count in ((2 * DAY, 1), (20 * DAY, 700)):
        later = times[-1] + pause + torch.arange(count) * (HOUR // 10)
        assert latest_time(torch.cat([times, later])) == later[-1]


def misdated(shop, count, date):
    """On the least popular item, by users whose lists are not looked at."""
    item = shop.events.item_id.value_counts().index[-1]
    return pd.DataFrame({"user_id": np.sort(shop.events.user_id.unique())[-count:], "item_id": item, "timestamp": date})


@pytest.mark.parametrize(("count", "date"), [(15, "2099-01-01"), (40, "2026-04-20")])
def test_in_an_update_they_are_counted_and_change_nobody_elses_list(work, shop, count, date):
    users, before = [*shop.users.user_id[:200], "nobody"], recsys.load(work / "model")
    misdated(shop, count, date).to_csv(work / "late.csv", index=False)
    assert f"Misdated: {count} events" in run("update", "--events", "late.csv", cwd=work).stdout
    after = recsys.load(work / "model")
    assert after.model.clock == before.model.clock
    pd.testing.assert_frame_equal(after.recommend(users), before.recommend(users))


def test_in_training_they_are_counted_and_not_learnt(shop, recommender):
    wrong = misdated(shop, 40, pd.Timestamp("2026-04-20"))
    events = pd.concat([shop.events, wrong])
    assert recsys.inspect(events).set_index("topic").value["misdated"].startswith("40 events")
    model, users = train(events, shop.items, shop.users), shop.users.user_id[:200]
    assert model.verdict == recommender.verdict
    assert model.recommend(users).item_id.tolist() == recommender.recommend(users).item_id.tolist()
    assert wrong.item_id[0] not in set(model.recommend(wrong.user_id, k=500).item_id)
