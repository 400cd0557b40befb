"""Boosts, value, pins, diversity, exploration and paging, on every kind of list."""

import math
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from test_lists import assert_same_lists, with_index

import recsys


@pytest.fixture(scope="module")
def items(shop):
    return shop.items.set_index("item_id")


def random_rules(random, items):
    ids = random.choice(items.index, 3, replace=False)
    choices = {
        "where": f"price<{random.choice([8, 20, 60])}",
        "max_per": {str(random.choice(["brand", "department"])): int(random.choice([1, 3, 40]))},
        "boost": [f"brand=brand {random.integers(6)}:{random.choice([0.01, 50])}", "price>30:2"],
        "value": "price",
        "pin": dict(zip(ids, map(int, random.choice([1, 2, 5, 12, 400], 3, replace=False)), strict=True)),
        "diversity": float(random.choice([0.3, 1])),
        "explore": float(random.choice([0.05, 0.3, 1])),
    }
    return {name: value for name, value in choices.items() if random.random() < 0.5}


@pytest.mark.filterwarnings("ignore:The pinned item")
@pytest.mark.parametrize("index", ["exact", "approximate"])
@pytest.mark.parametrize("kind", ["recommend", "similar", "related"])
def test_under_any_rules_lists_are_full_and_lawful_and_pages_join_up(recommender, shop, items, kind, index):
    ask, random = getattr(with_index(recommender, index), kind), np.random.default_rng(0)
    ask = partial(ask, each=True) if kind == "related" else ask
    seen = shop.events.groupby("user_id").item_id.agg(set)
    for _ in range(12):
        rules, k = random_rules(random, items), int(random.choice([7, 45, 160]))
        askers = list(random.choice(seen.index if kind == "recommend" else items.index, 3, replace=False))
        rows = ask(askers, k, **rules).set_axis(["user_id", "item_id", "rank", "score", "source"], axis=1)
        for asker in askers:
            eligible = items.query(rules.get("where", "price>=0"))
            eligible = eligible.drop(list(seen[asker]) if kind == "recommend" else asker, errors="ignore")
            own, room = rows[rows.user_id == asker], len(eligible)
            for column, limit in rules.get("max_per", {}).items():
                room = eligible[column].value_counts().clip(upper=limit).sum()
                assert items[column][own.item_id].value_counts().max() <= limit
            assert len(own) == own.item_id.nunique() == min(k, room) and set(own.item_id) <= set(eligible.index)
            assert own["rank"].tolist() == list(range(1, len(own) + 1)) and np.isfinite(own.score).all()
            assert own.score[~own.source.str.match("pinned|explore")].is_monotonic_decreasing
        size = k // 3 + 1
        pages = pd.concat(ask(askers[0], size, offset=offset, **rules) for offset in range(0, k, size))
        assert_same_lists(pages.set_axis(rows.columns, axis=1).head(k), rows[rows.user_id == askers[0]])


def test_a_boost_multiplies_the_odds_of_items_that_were_no_candidates(recommender, items):
    far = recommender.recommend(3, 150).item_id.iloc[-1]
    rows = recommender.recommend(3, boost={f"item_id={far}": 1e9})
    usual = recommender.predict(pd.DataFrame({"user_id": 3, "item_id": rows.item_id})).score
    assert rows.item_id[0] == far
    np.testing.assert_allclose(rows.score - usual, [math.log(1e9)] + [0] * 9, atol=1e-3)
    favourite = items.department[recommender.recommend(3).item_id].mode()[0]
    buried = recommender.recommend(3, 40, boost=f"department={favourite}:1e-9")
    assert (items.department[buried.item_id] != favourite).all()


def test_value_ranks_by_chance_times_the_column_and_missing_ones_last(saved, shop):
    model = recsys.load(saved / "model")
    margin = pd.Series(np.arange(150) - 2.0, shop.items.item_id).mask(lambda values: values == 0)
    model.update(items=margin.rename("margin").reset_index())
    rows = model.recommend(history=[], k=150, value="margin")
    chance = np.exp(model.predict(pd.DataFrame({"user_id": 9999, "item_id": rows.item_id[:30]})).score)
    np.testing.assert_allclose(np.exp(rows.score[:30]), chance * margin[rows.item_id[:30]].to_numpy(), rtol=1e-3)
    assert set(rows.item_id[-3:]) == set(margin.index[:3])


def test_a_pin_takes_its_rank_unless_the_item_is_not_eligible(recommender, shop, items):
    usual, own = recommender.recommend(3).item_id.tolist(), shop.events.query("user_id == 3").item_id.iloc[0]
    rows = recommender.recommend(3, pin=[f"{own}:1", f"{usual[0]}:4", f"{usual[9]}:2"])
    assert rows.item_id.tolist() == [usual[1], usual[9], usual[2], usual[0], *usual[3:9]]
    assert rows.index[rows.source == "pinned"].tolist() == [1, 3]
    with pytest.warns(recsys.RecsysWarning, match="pinned item"):
        assert items.price.idxmax() not in set(
            recommender.recommend(3, where="price<20", pin={items.price.idxmax(): 1}).item_id
        )


def test_diversity_trades_score_for_unlike_items(recommender, items):
    def brands(diversity):
        rows = recommender.recommend(range(1, 100), diversity=diversity)
        return items.brand[rows.item_id].groupby(rows.user_id.to_numpy()).nunique().mean()

    assert brands(0) + 0.3 < brands(0.3) < brands(0.8) - 0.3
    pd.testing.assert_frame_equal(recommender.recommend(3, diversity=0), recommender.recommend(3))


def test_exploration_gives_its_share_to_items_with_few_events_by_user_and_day(recommender, shop):
    def novel(at):
        rows = recommender.recommend(range(1, 100), explore=0.2, at=at)
        return rows[rows.source.str.startswith("explore")].reset_index()

    morning, evening, tomorrow = map(novel, ["2025-06-01 08:00", "2025-06-01 08:01", "2025-06-02 08:00"])
    counts = shop.events.item_id.value_counts()
    assert (
        (morning.groupby("user_id").size() == 2).all() and morning["rank"].nunique() > 5 and morning["rank"].min() > 1
    )
    assert counts.reindex(morning.item_id).max() <= counts.quantile(0.3)
    same_place = ["user_id", "rank", "item_id"]
    assert morning[same_place].equals(evening[same_place])
    assert len(morning.merge(tomorrow, on=same_place)) < 0.5 * len(morning) < len(tomorrow)


def test_standing_rules_steer_every_list_and_a_request_has_the_last_word(saved):
    model, rules = (
        recsys.load(saved / "model"),
        {"boost": ["price>30:2"], "pin": ["P001:1", "P002:2"], "diversity": 0.3},
    )
    wanted = model.recommend(history=[], **rules)
    other = model.recommend(history=[], boost=["price>30:6"], pin=["P003:1", "P002:2"])
    model.configure({"rules": rules})
    pd.testing.assert_frame_equal(model.recommend(history=[]), wanted)
    assert_same_lists(
        model.recommend(history=[], boost="price>30:3", pin="P003:1", diversity=0).fillna(0), other.fillna(0)
    )
    model.configure({"rules": {"value": "margin"}})
    with pytest.raises(recsys.InputError, match='no column "margin"'):
        model.save(saved / "never")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boost": "brand=x"}, "not a boost"),
        ({"boost": "brand=x:0"}, "not a boost"),
        ({"boost": "brand=x:nan"}, "not a boost"),
        ({"boost": "brnd=x:2"}, 'Did you mean "brand"'),
        ({"value": "brand"}, "column of numbers"),
        ({"pin": "P001:0"}, "not a pin"),
        ({"pin": ["P001:1", "P002:1"]}, "same rank"),
        ({"diversity": 30}, "from 0 to 1"),
        ({"explore": float("nan")}, "from 0 to 1"),
        ({"offset": -1}, "offset must be"),
    ],
)
def test_bad_rules_are_named(recommender, options, message):
    with pytest.raises(recsys.InputError, match=message):
        recommender.recommend(1, **options)


def test_each_move_is_credited_to_its_cause(recommender):
    rules = {"max_per": {"brand": 2}, "boost": "price>30:3", "pin": "P149:2", "diversity": 0.2, "rerank": True}
    rows, kinds = recommender.recommend(3, explain=True, **rules), set()
    for kind, option in zip(("cap", "boost", "pin", "diversity", "ranker"), rules, strict=True):
        without = recommender.recommend(3, 30, **rules | {option: None}).set_index("item_id")["rank"]
        for row in rows.itertuples():
            credited = {move["kind"]: move["rank_without"] for move in row.moves}
            assert credited.get(kind, row.rank) == without.get(row.item_id)
            kinds |= set(credited)
    assert kinds == {"cap", "boost", "pin", "diversity", "ranker"}


def test_an_evaluation_shows_what_the_rules_cost_and_earn(recommender, shop, items):
    usual = recommender.recommend(range(1, 200), 3)
    later = usual[["user_id", "item_id"]].assign(timestamp=shop.events.timestamp.max() + pd.Timedelta(days=1))
    with warnings.catch_warnings(action="ignore"):
        results = {result.recommender: result for result in recommender.evaluate(later, 3, value="price").overall}
    served = recommender.recommend(range(1, 200), 3, value="price").merge(later)
    assert results["recsys"].ndcg < results["without the rules"].ndcg == pytest.approx(1)
    assert results["recsys"].revenue == pytest.approx(items.price[served.item_id].sum() / 199, rel=1e-4)
    assert results["without the rules"].revenue == pytest.approx(items.price[later.item_id].sum() / 199, rel=1e-4)
