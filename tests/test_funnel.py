"""A simulated shop whose truth is known, and a verdict that can be trusted."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY, train
from processes import run
from test_data import read
from test_evaluation import overall, plain_ndcg
from test_lists import assert_same_lists

import recsys
from recsys.data.synthetic_funnel import make_funnel
from recsys.evaluation.baselines import CART_RULE
from recsys.evaluation.verdict import conclusion, losses, standing

PAIR = ["user_id", "item_id"]


@pytest.fixture(scope="module")
def funnel():
    return make_funnel()


@pytest.fixture(scope="module")
def split(funnel):
    late = funnel.events.timestamp > funnel.events.timestamp.max() - pd.Timedelta(days=14)
    return funnel.events[~late], funnel.events[late]


@pytest.fixture(scope="module")
def model(funnel, split, tmp_path_factory):
    train(split[0], funnel.items, funnel.users).save(folder := tmp_path_factory.mktemp("funnel") / "model")
    return recsys.load(folder)


@pytest.fixture(scope="module")
def lists(model, funnel):
    return model.recommend(funnel.users.user_id)


@pytest.fixture(scope="module")
def last_steps(split, funnel):
    """Each pair's latest event that is more than a look."""
    steps = split[0][~split[0].event_type.isin(["impression", "view"])].drop_duplicates(PAIR, keep="last")
    return steps.merge(funnel.items[["item_id", "department"]])


def test_unbought_cart_items_lead(lists, last_steps, split):
    bought = split[0].query("event_type in ('purchase', 'dislike')")[PAIR].drop_duplicates()
    carts = last_steps[last_steps.timestamp > split[0].timestamp.max() - pd.Timedelta(days=4)].query(
        "event_type == 'add_to_cart'"
    )
    carts = carts.merge(bought, how="left", indicator=True).query("_merge == 'left_only'")
    ranks = carts.merge(lists, on=PAIR, how="left")["rank"]
    assert (
        len(carts) > 50
        and (ranks <= 3).mean() > 0.9
        and ranks.groupby(carts.user_id.to_numpy()).min().eq(1).mean() > 0.75
    )


def test_bought_items_are_gone_except_consumables(model, lists, last_steps):
    bought = last_steps.query("event_type == 'purchase'")
    assert bought.query("department != 'pantry'").merge(model.recommend(bought.user_id, k=500), on=PAIR).empty
    consumables = bought.query("department == 'pantry'")
    assert len(consumables.merge(lists, on=PAIR)) > 0.7 * len(consumables) > 100
    assert (
        last_steps.query("event_type == 'dislike'")
        .merge(model.recommend(last_steps.user_id, k=500, seen="show"), on=PAIR)
        .empty
    )


def test_a_returned_item_is_not_offered_again_at_once(lists, last_steps):
    returned = last_steps.query("event_type == 'refund'")
    assert len(returned.merge(lists, on=PAIR)) < 0.03 * len(returned) > 1


def test_orders_and_parents_have_roles_under_any_name(funnel):
    events = funnel.events.rename(columns={"order_id": "receipt"})
    items = funnel.items.assign(family=pd.factorize(funnel.items.parent_id)[0]).drop(columns="parent_id")
    schema = read(events, items, columns={"order_id": "receipt", "parent_id": "family"}).schema
    assert (schema.roles["order_id"], schema.roles["parent_id"]) == ("receipt", "family")
    assert schema.items.column("family").type == "category"
    assert {"order_id", "parent_id"} <= set(read(funnel.events, funnel.items).schema.roles)


@pytest.mark.slow
def test_without_an_item_table_an_items_own_customers_tell_whether_it_is_bought_again(split, last_steps):
    model = train(split[0], config={"tower": {**TINY["tower"], "max_epochs": 1}})
    bought = last_steps.query("event_type == 'purchase'")
    eligible = bought.merge(model.recommend(bought.user_id, k=500), how="left").groupby(
        bought.department.to_numpy() == "pantry"
    )["rank"]
    assert (
        eligible.count()[False] < 0.05 * eligible.size()[False] and eligible.count()[True] > 0.9 * eligible.size()[True]
    )
    assert (eligible.get_group(False) <= 10).mean() < 0.02


def test_banners_take_few_slots_but_are_not_banned(model, lists):
    assert lists.item_id.str.startswith("banner").mean() < 0.05  # with one variant per product, lists reach deeper
    assert model.recommend(range(500), max_per={"parent_id": 3}).item_id.str.startswith("banner").mean() < 0.02
    assert model.recommend(1, k=500).item_id.str.startswith("banner").sum() == 4


def test_a_request_in_mid_visit_beats_the_recency_rule(model, split):
    """Each user's first visit is cut after its third view. The answer is what they buy in the next three days."""
    ours, rule, answers = [], [], []
    for user, events in list(split[1].query("event_type != 'impression'").groupby("user_id")):
        views = events[events.event_type == "view"].head(3)
        if len(views) < 3 or (now := views.timestamp.max()) - views.timestamp.min() > pd.Timedelta(minutes=30):
            continue
        so_far, rest = (
            events[events.timestamp <= now],
            events[events.timestamp.between(now, now + pd.Timedelta(days=3), "right")],
        )
        if len(bought := rest.query("event_type == 'purchase'")):
            history = so_far[["item_id", "event_type", "timestamp"]].to_dict("records")
            ours.append(model.recommend(user, history=history, at=now))
            latest = pd.concat([split[0].query("user_id == @user and event_type != 'impression'"), so_far])[::-1]
            rule.append(latest.drop_duplicates("item_id").query("event_type in ('view', 'add_to_cart')").head(10))
            answers.append(bought)
    ours, rule, answers = map(pd.concat, (ours, rule, answers))
    assert answers.user_id.nunique() > 150 and plain_ndcg(ours, answers) > 1.05 * plain_ndcg(rule, answers)


def test_lists_are_the_same_in_any_batch_and_can_be_explained(model, lists):
    assert_same_lists(lists[lists.user_id <= 30], pd.concat(model.recommend(user) for user in range(1, 31)))
    explained = model.recommend(range(1, 6), explain=True)
    assert_same_lists(explained, lists[lists.user_id <= 5])
    assert len(model.recommend("nobody")) == 10 and (lists.source == "reminder").any()


def test_a_funnel_makes_no_tensor_on_the_default_device(model):
    queries, eligible = model.engine.queries(model.users.find([1, 2, 9999])), model.engine.request().eligible
    with torch.device("meta"):
        assert model.engine.pipeline.lists(queries, eligible, 10, True).score.isfinite().all()


def test_evaluate_judges_the_goal_and_shows_reminders_apart(model, split):
    later = split[1]
    refunded = (
        later.query("event_type == 'refund'")[PAIR].merge(later.query("event_type == 'purchase'")).set_index(PAIR).index
    )
    later = later[~later.set_index(PAIR).index.isin(refunded) & ~later.event_type.isin(["refund", "remove_from_cart"])]
    lists, evaluation = model.recommend(later.user_id), model.evaluate(later)
    assert evaluation.goal == "purchase" and standing(overall(evaluation)[CART_RULE]) == "ahead"
    assert evaluation.overall[0].ndcg == pytest.approx(
        plain_ndcg(lists, later.query("event_type == 'purchase'")), abs=1e-6
    )
    assert evaluation.segment("reminders")[0].ndcg > 0.5 > evaluation.segment("first-time items")[0].ndcg > 0
    carts = model.evaluate(later, goal="add_to_cart", seen="hide")
    hidden = model.recommend(later.user_id, seen="hide")
    assert carts.overall[0].ndcg == pytest.approx(
        plain_ndcg(hidden, later.query("event_type == 'add_to_cart'")), abs=1e-6
    )
    printed = run("info", cwd=model.origin.path.parent).stdout
    assert all(words in printed for words in ("the goal is purchase", "reminders", "first-time items", CART_RULE))


@pytest.mark.slow
def test_without_timestamps_buying_a_carted_item_is_no_old_event(funnel, split):
    durables = funnel.items.query("department != 'pantry'").item_id
    earlier, later = (part[part.item_id.isin(durables)].drop(columns="timestamp") for part in split)
    model = train(earlier, config={"tower": {**TINY["tower"], "max_epochs": 1}})
    assert model.evaluate(later.query("event_type == 'purchase'")).segment("reminders")[0].ndcg > 0.3
    with pytest.raises(recsys.RefusedError, match="trained on"):
        model.evaluate(earlier)


def test_the_verdict_says_when_a_model_loses_to_the_cart_rule(funnel, split, monkeypatch):
    """This model buries whatever the user has carted or bought, as one that hid every seen item would."""

    def bury(blend, folds):
        for name in ("funnel.has_intent", "funnel.has_conversion"):
            blend.weights.data[0, blend.names.index(name)] = -100

    monkeypatch.setattr("recsys.training.job.fit_blend", bury)
    verdict = train(split[0], funnel.items, config={"tower": {**TINY["tower"], "max_epochs": 1}}).verdict
    assert conclusion(verdict).startswith("Not worth deploying") and CART_RULE in losses(verdict)


def test_a_few_users_prove_nothing(model):
    assert conclusion(model.verdict).startswith("Worth deploying")
    few = replace(model.verdict, results=tuple(replace(result, users=40) for result in model.verdict.results))
    assert conclusion(few).startswith("Not proven") and "too few" in conclusion(few)


def test_on_a_fast_catalogue_a_short_window_of_popularity_is_a_baseline(recommender):
    """A new item comes out every hour, and is read for six."""
    random = np.random.default_rng(0)
    hour = np.sort(random.uniform(6, 60 * 24, 20_000))
    events = pd.DataFrame(
        {
            "user_id": random.integers(3000, size=len(hour)),
            "item_id": (hour - random.uniform(0, 6, len(hour))).astype(int),
        }
    )
    events["timestamp"] = pd.Timestamp("2025-01-01") + pd.to_timedelta(hour, "h")
    results = overall(train(events, config={"tower": {**TINY["tower"], "max_epochs": 1}}).verdict)
    (short,) = (result for name, result in results.items() if name.startswith("most popular of the last"))
    assert "hour" in short.recommender or "minutes" in short.recommender
    assert short.ndcg > results["recent popularity"].ndcg


def test_one_visit_users_are_judged_on_the_next_item():
    """Each visitor comes once, and goes from an item to the next but one."""
    random = np.random.default_rng(0)
    visit, step = np.divmod(np.arange(16_000), 4)
    second = np.sort(random.uniform(0, 50 * 86_400, 4000))[visit] + 60 * step
    events = pd.DataFrame({"session_id": visit, "item_id": (random.integers(200, size=4000)[visit] + 2 * step) % 200})
    events["timestamp"] = pd.Timestamp("2025-01-01") + pd.to_timedelta(second, "s")
    model = train(events[visit < 3600])
    for evaluation in (model.verdict, model.evaluate(events[visit >= 3610])):
        assert "next item within the visits" in evaluation.window
        assert evaluation.overall[0].ndcg > 0.8 > 0.1 > overall(evaluation)["recent popularity"].ndcg
