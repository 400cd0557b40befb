"""Click logs and context, on made-up logs whose true chances are known."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import BRIEF, TINY, train

import recsys
from recsys.config import DataConfig
from recsys.data.prepare import read_dataset
from recsys.evaluation.clicks import auc, click_result
from recsys.signals.click_priors import ClickPriors
from recsys.training.calibration import correction_weight

KINDS = np.array(["games", "books", "tools", "plants"])
ITEMS = pd.DataFrame({"item_id": range(80), "kind": KINDS[np.arange(80) % 4]})
APPEAL = np.random.default_rng(1).normal(0, 0.7, 80)


def impressions(count, seed, days=(0, 60), n_shown=80):
    """Each user likes one kind. On a phone everybody likes games, and at a desk books. Item 3 is overexposed."""
    random = np.random.default_rng(seed)
    user, item = random.integers(600, size=count), random.integers(n_shown, size=count)
    item[random.random(count) < 0.08] = 3
    device = random.choice(["phone", "desk"], count)
    logit = (
        -2.2
        + np.where(item == 3, -1, APPEAL[item])
        + 1.5 * (item % 4 == user % 4)
        + 2 * (item % 4 == (device == "desk"))
    )
    chance = 1 / (1 + np.exp(-logit))
    time = pd.Timestamp("2025-01-01") + pd.to_timedelta(random.uniform(*days, count), "D").round("s")
    rows = {
        "user_id": user,
        "item_id": item,
        "timestamp": time,
        "device": device,
        "label": random.random(count) < chance,
    }
    return pd.DataFrame(rows), chance


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Items from 72 on are never shown."""
    settings = {"ranker": {"candidates": 30, "dnn": [32, 16]}}
    trained = train(
        impressions(40_000, 0, n_shown=72)[0],
        ITEMS,
        config=settings,
        columns={"context": "device"},
        repeats=True,
        seed=1,
    )
    trained.save(folder := tmp_path_factory.mktemp("clicks"))
    return recsys.load(folder)


def test_predictions_are_calibrated_chances(model):
    later, truth = impressions(6000, 1, (60, 65), n_shown=72)
    chances = model.predict(later).score
    assert np.corrcoef(chances, truth)[0, 1] > 0.85 and abs(chances.mean() - truth.mean()) < 0.02
    ours, by_item, overall = model.evaluate(later).clicks
    assert ours.auc > by_item.auc + 0.05 > overall.auc + 0.1 and ours.log_loss < by_item.log_loss < overall.log_loss
    assert ours.calibration_error < 0.03 and model.verdict.clicks[0].auc > 0.7


def test_a_prediction_does_not_depend_on_the_other_rows(model, recommender):
    rows = impressions(300, 2)[0].drop(columns="label")
    rows = pd.concat([rows, rows.head(3), rows.head(2).assign(user_id=[9999, 1], item_id=[1, 9999])], ignore_index=True)
    shop_rows = rows.assign(item_id="P" + rows.item_id.astype(str).str.zfill(3), user_id=rows.user_id % 5 + 1)
    for predictor, table in ((model, rows), (recommender, shop_rows)):
        together = predictor.predict(table)
        pd.testing.assert_frame_equal(together[["user_id", "item_id"]], table[["user_id", "item_id"]])
        alone = [predictor.predict(table.loc[[at]]).score[at] for at in table.index[-8:]]
        np.testing.assert_allclose(together.score.tail(8), alone, atol=1e-4)
    assert model.predict(rows).unknown.tail(3).fillna("").tolist() == ["", "user", "item"]


def test_without_labels_a_prediction_is_the_score_in_a_list(recommender, habitual):
    for predictor in (recommender, habitual):
        rows = predictor.recommend([1, 2, 9999]).sample(frac=1, random_state=0)
        np.testing.assert_allclose(predictor.predict(rows[["user_id", "item_id"]]).score, rows.score, atol=1e-4)


def test_a_planted_effect_of_context_is_recovered(model):
    users = [user for user in range(200) if user % 4 > 1]
    for device, kind in (("phone", 0), ("desk", 1)):
        listed = model.recommend(users, k=5, context={"device": device}).item_id % 4
        assert (listed == kind).mean() > max(4 * (listed == 1 - kind).mean(), 0.4)
    pairs = pd.DataFrame({"user_id": users, "item_id": np.arange(len(users)) % 18 * 4})
    on_phone, at_desk = (model.predict(pairs, context={"device": device}).score for device in ("phone", "desk"))
    assert 1.2 < (np.log(on_phone / (1 - on_phone)) - np.log(at_desk / (1 - at_desk))).mean() < 2.5
    assert at_desk.mean() < model.predict(pairs).score.mean() < on_phone.mean()


def test_items_that_were_never_shown_are_ranked_by_taste(model):
    rows = model.recommend([user for user in range(400) if user % 4 > 1], k=1, only_items=[74, 75, 78, 79])
    assert (rows.item_id % 4 == rows.user_id % 4).mean() > 0.75 and rows.source.str.endswith("+new_item").all()


def test_being_shown_often_is_not_being_liked(model):
    rows = model.recommend(range(200), k=5)
    assert (rows.item_id == 3).sum() < 10 and APPEAL[rows.item_id].mean() > 0.5


@pytest.mark.parametrize("size", [3, 200, 3000])
@pytest.mark.parametrize("timed", [True, False])
def test_any_click_log_gives_chances(size, timed, tmp_path):
    rows = impressions(size, 3)[0].assign(user_id=lambda rows: rows.user_id % 100)
    rows.loc[:1, "label"] = [True, False]
    rows = rows if timed else rows.drop(columns="timestamp")
    model = train(rows)
    model.update(rows.assign(item_id=rows.item_id + 1), items=pd.DataFrame({"item_id": [500]}))
    assert model.predict(rows).score.between(0, 1, inclusive="neither").all() and len(model.recommend(9999, k=1)) == 1
    model.write_report(tmp_path / "report.html")
    assert ("Calibration" in (tmp_path / "report.html").read_text()) == (size == 3000)


@pytest.mark.parametrize("size", [200, 1000, 4000])
def test_chance_differences_are_not_taken_for_real(size):
    rows = impressions(size, 4)[0].assign(label=np.random.default_rng(size).random(size) < 0.4)
    model = train(rows, config=BRIEF | {"ranker": TINY["ranker"]})
    chances = model.predict(impressions(1000, 5, (60, 65))[0]).score
    assert abs(chances.mean() - rows.label.mean()) < 0.02 and chances.std() < 0.03


@pytest.mark.parametrize(("spread", "count"), [(0.2, 100), (0.5, 20), (0.7, 5)])
def test_the_spread_of_the_items_rates_is_measured(spread, count):
    random = np.random.default_rng(0)
    item = np.arange(3000).repeat(count)
    label = random.random(len(item)) < 1 / (1 + np.exp(0.4 - random.normal(0, spread, 3000)[item]))
    rows = pd.DataFrame({"user_id": random.integers(100, size=len(item)), "item_id": item, "label": label})
    priors = ClickPriors.fit(read_dataset(rows, None, None, DataConfig(), 0).store.shown(0).log)
    assert priors.item**-0.5 == pytest.approx(spread, rel=0.2) and priors.user > 50


@pytest.mark.parametrize("true_weight", [0.4, 0.8])
def test_an_overconfident_correction_is_scaled_back(true_weight):
    generator = torch.Generator().manual_seed(0)
    base, correction = torch.randn(2, 20_000, generator=generator) * 2
    labels = torch.bernoulli(torch.sigmoid(base + true_weight * correction), generator=generator)
    assert correction_weight(base, base + correction, labels) == pytest.approx(true_weight, abs=0.04)


def test_a_rhythm_of_the_day_is_found_with_no_setting(recommender):
    random = np.random.default_rng(0)
    hours = random.uniform(0, 24 * 60, 9000)
    item = random.integers(50, size=9000) * 2 + ((hours % 24 >= 12) ^ (random.random(9000) < 0.1))
    time = pd.Timestamp("2025-01-01") + pd.to_timedelta(hours, "h")
    model = train(pd.DataFrame({"user_id": random.integers(500, size=9000), "item_id": item, "timestamp": time}))
    for options in ({"at": "2025-03-02 18:00"}, {"context": {"hour": 18}}):
        assert (model.recommend(range(100), **options).item_id % 2).mean() > 0.75
    assert (model.recommend(range(100), at="2025-03-02 06:00").item_id % 2).mean() < 0.25
    assert not recommender.model.schema.context.features


@pytest.mark.slow
def test_an_items_age_is_taken_at_the_request():
    """Five items come out a day. They are clicked six times in ten for two days, and then one in ten."""
    random = np.random.default_rng(0)
    start, day = pd.Timestamp("2025-01-01"), random.uniform(10, 60, 12_000)
    item = ((day - random.uniform(0, 8, len(day))) * 5).astype(int)
    items = pd.DataFrame({"item_id": range(400), "released": start + pd.to_timedelta(np.arange(400) / 5, "D")})
    log = pd.DataFrame({"user_id": random.integers(900, size=len(day)), "item_id": item})
    clicked = random.random(len(day)) < np.where(day - item / 5 < 2, 0.6, 0.1)
    model = train(log.assign(timestamp=start + pd.to_timedelta(day, "D"), label=clicked), items)
    pair, days = pd.DataFrame({"user_id": [1], "item_id": [350]}), start + pd.to_timedelta([70.5, 76], "D")
    fresh, stale = (model.predict(pair, at=day).score[0] for day in days)
    assert fresh > 0.45 > 0.2 > stale
    assert model.predict(pair.loc[[0, 0]].assign(timestamp=days)).score.tolist() == pytest.approx(
        [fresh, stale], abs=1e-5
    )


def test_click_metrics_match_cases_worked_by_hand():
    chances, labels = torch.tensor([0.2, 0.2, 0.6, 0.8, 0.1, 0.9]).double(), torch.tensor([0, 1, 0, 1, 1, 0]).double()
    # Of the nine pairs of a 1 and a 0, the 1 wins two and ties one.
    assert auc(chances, labels, torch.zeros(6).long()) == pytest.approx(2.5 / 9)
    # User 0 has 2.5 of 4 pairs over four rows, and user 1 has none of 1 over two.
    assert auc(chances, labels, torch.tensor([0, 0, 0, 0, 1, 1])) == pytest.approx(4 * 2.5 / 4 / 6)
    result = click_result(
        "", torch.tensor([0.25] * 4 + [0.5] * 4), torch.tensor([0, 0, 0, 1, 1, 1, 1, 0]), torch.arange(8)
    )
    assert result.calibration_error == pytest.approx(0.125) and result.user_auc is None
    assert result.log_loss == pytest.approx(-(3 * np.log(0.75) + np.log(0.25) + 4 * np.log(0.5)) / 8)
