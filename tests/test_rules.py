"""Filters and caps, and guarantee 1 under all of them at once."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import train
from test_lists import INDEXES, with_index

import recsys
from recsys.index import exact
from recsys.pipeline.request import Filters
from recsys.rules.caps import Caps
from recsys.rules.conditions import Condition

pytestmark = pytest.mark.filterwarnings("ignore::recsys.RecsysWarning")


def catalogue(shop, random, size):
    """Some of the shop's items and some new ones, with blanks in every column."""
    items = shop.items.sample(size, replace=True, random_state=random.integers(2**31), ignore_index=True)
    items["item_id"] = items.item_id.where(~items.item_id.duplicated(), "new" + items.index.astype(str))
    items["maker"] = (random.random(size) ** 4 * 12).astype(int).astype(str).astype(object) + "m"
    items["tags"] = [list(random.choice(list("abcdef"), random.integers(4), replace=False)) for _ in range(size)]
    items["published"] = shop.events.timestamp.max() - pd.to_timedelta(random.integers(200, size=size), "h")
    for name in ("price", "maker", "published"):
        items[name] = items[name].mask(random.random(size) < 0.1)
    return items


def conditions(items, now):
    has_tags = items.tags.str.len() > 0
    return {
        "price<20": items.price < 20,
        "price >= 12.5": items.price >= 12.5,
        "maker != 0M": items.maker.notna() & (items.maker != "0m"),
        "maker in 1m, 2m,3m": items.maker.isin(["1m", "2m", "3m"]),
        "tags has a": items.tags.map(lambda tags: "a" in tags),
        "tags not in [b,c]": has_tags & items.tags.map(lambda tags: not {"b", "c"} & set(tags)),
        "published>now-48h": items.published > now - pd.Timedelta(hours=48),
        "title contains rust": items.title.str.contains("Rust"),
    }


def assert_lawful(listed, eligible, k, items, caps):
    assert len(set(listed)) == len(listed) and set(listed) <= eligible
    groups = {
        item: [
            (name, value)
            for name in caps
            for value in (row[name] if name == "tags" else [row[name]])
            if pd.notna(value)
        ]
        for item, row in items.set_index("item_id").to_dict("index").items()
    }
    used = Counter(group for item in listed for group in groups[item])
    assert all(count <= caps[name] for (name, _), count in used.items())
    fitting = [item for item in eligible - set(listed) if all(used[group] < caps[group[0]] for group in groups[item])]
    assert len(listed) == k or (len(listed) < k and not fitting)


@pytest.mark.parametrize("kind", INDEXES)
@pytest.mark.parametrize("repeats", [False, True])
def test_no_list_breaks_a_rule_or_comes_short(recommender, habitual, shop, kind, repeats, monkeypatch):
    random = np.random.default_rng([len(kind), repeats])
    monkeypatch.setattr(exact, "SCORES_AT_ONCE", 200)  # so that search goes block by block
    seen = shop.events.groupby("user_id").item_id.agg(set)
    for size in (3, 90, 500):
        model, items = with_index(habitual if repeats else recommender, kind), catalogue(shop, random, size)
        model.build_index(items, force=True)
        passing = conditions(items, pd.Timestamp(model.model.clock.now, unit="us"))
        usable = [
            text for text in passing if text.split()[0].split("<")[0].split(">")[0] in model.model.items.attributes
        ]
        for _ in range(12):
            where = list(random.choice(usable, random.choice([0, 0, 1, 2])))
            caps = {name: int(random.integers(1, 4)) for name in ("maker", "tags") if random.random() < 0.4}
            caps = {name: limit for name, limit in caps.items() if name in model.model.items.attributes}
            k, users = int(random.choice([1, 10, 45, 600])), [*random.choice(seen.index, 4, replace=False), 9999]
            only = list(items.item_id.sample(frac=0.6, random_state=k)) if random.random() < 0.3 else None
            exclusions = pd.DataFrame(
                {"user_id": random.choice([*users, None], 60), "item_id": random.choice(items.item_id, 60)}
            )
            allowed = set(
                items.item_id[np.logical_and.reduce([items.item_id.notna(), *(passing[text] for text in where)])]
            )
            allowed &= allowed if only is None else set(only)
            options = {"only_items": only, "where": where, "max_per": caps}
            rows = model.recommend(users, k, exclude_items=exclusions, rerank=random.random() < 0.7, **options)
            for user in users:
                own = rows[rows.user_id == user]
                banned = set(exclusions.item_id[exclusions.user_id.isna() | (exclusions.user_id == user)])
                assert_lawful(
                    list(own.item_id), allowed - banned - (set() if repeats else seen.get(user, set())), k, items, caps
                )
                assert own["rank"].tolist() == list(range(1, len(own) + 1)) and own.score.is_monotonic_decreasing
            near = model.similar(anchor := items.item_id[0], k, **options)
            assert_lawful(list(near.item_id), allowed - {anchor}, k, items, caps)


def test_a_cap_keeps_the_best_of_each_brand(recommender, shop):
    brand = shop.items.set_index("item_id").brand
    plain = recommender.recommend(5, k=30)
    best = plain[plain.groupby(brand[plain.item_id].to_numpy()).cumcount() < 2]
    assert recommender.recommend(5, k=4, max_per={"brand": 2}).item_id.tolist() == best.item_id.head(4).tolist()


def test_standing_rules_are_stored_and_can_only_be_narrowed(shop, tmp_path):
    rules = {"where": ["price<25"], "max_per": {"brand": 2}, "exclude_items": ["P000"]}
    train(shop.events.head(1500), shop.items, config={"rules": rules}).save(tmp_path)
    model, items = recsys.load(tmp_path), shop.items.set_index("item_id")
    for rows in (model.recommend(1, 50, where="price<999", max_per={"brand": 9}), model.similar("P001", 50)):
        listed = items.loc[rows.item_id]
        assert listed.price.max() < 25 and listed.brand.value_counts().max() == 2 and "P000" not in listed.index
    assert model.recommend("nobody", only_items=["P000"]).empty
    model.configure({"rules": {}})
    assert len(model.recommend("nobody", 50)) == 50
    with pytest.raises(recsys.InputError, match='no column "cost"'):
        train(shop.events, shop.items, config={"rules": {"where": ["cost<1"]}})


def test_a_rule_on_a_column_that_an_export_lost_passes_nothing(saved, shop):
    model = recsys.load(saved / "model")
    model.build_index(shop.items.assign(in_stock=True))
    assert len(model.recommend(1, where="in_stock=true")) == 10
    model.build_index(shop.items)
    assert model.recommend(1, where="in_stock=true").empty


def test_prepared_rules_are_reused_only_for_the_same_rules_and_time(saved, shop):
    model = recsys.load(saved / "model")
    model.update(items=shop.items.assign(published=pd.date_range("2025-01-01", periods=150)))
    for day, count in ((10, 10), (20, 20), (10, 10)):
        assert len(model.recommend("nobody", k=150, where="published<=now", at=f"2025-01-{day}")) == count
    for only in (["P001"], ["P002"], [], ["P001"]):
        assert model.recommend("nobody", only_items=only).item_id.tolist() == only
    for _ in range(2):
        with pytest.warns(recsys.RecsysWarning, match="1 of the 1 items"):
            model.recommend(1, exclude_items="ghost")


def test_values_and_ids_that_match_nothing_are_counted(recommender):
    with pytest.warns(recsys.RecsysWarning, match='No item has the brand "acme"'):
        assert recommender.recommend(1, where="brand=Acme").empty
    with pytest.warns(recsys.RecsysWarning, match="1 of the 2 users"):
        recommender.recommend(1, exclude_items=pd.DataFrame({"user_id": [1, 9999], "item_id": "P001"}))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("price", "not a condition"),
        ("price<cheap", "not a number"),
        ("price<20 or True", "not a number"),
        ("__import__('os')=1", "no column"),
        ("brand<b", "holds words"),
    ],
)
def test_bad_conditions_are_named(recommender, where, message):
    with pytest.raises(recsys.InputError, match=message):
        recommender.recommend(1, where=where)


def test_similar_items_share_a_shelf_and_an_unknown_one_gets_what_is_popular(recommender, shop):
    brand = shop.items.set_index("item_id").brand
    rows = recommender.similar(shop.items.item_id, k=5)
    assert (brand[rows.item_id].to_numpy() == brand[rows.similar_to].to_numpy()).mean() > 0.7
    with pytest.warns(recsys.RecsysWarning, match="popular now"):
        rows = recommender.similar("ghost")
    assert rows.item_id.tolist() == recommender.recommend("nobody").item_id.tolist() and set(rows.source) == {
        "trending"
    }


def test_only_a_condition_on_now_is_prepared_again_for_each_time(recommender):
    def prepared(condition, at):
        return recommender.engine.request(filters=Filters(where=[condition]), at=at).eligible

    with pytest.warns(recsys.RecsysWarning):
        assert prepared("brand != unknown", 1) is prepared("brand != unknown", 2)
    assert Filters(where=["published > NOW - 2d"]).mention_now


@pytest.mark.parametrize("seed", range(20))
def test_caps_pick_what_going_down_the_list_would(seed):
    random = np.random.default_rng(seed)
    groups = np.stack([random.choice(12, 3, replace=False) for _ in range(40)]) * (random.random((40, 3)) < 0.7)
    limits, k = [2**30, *random.integers(1, 5, 11)], random.integers(1, 25)
    items = np.stack([random.permutation(45)[:33] - 5 for _ in range(4)]).clip(min=-1)
    caps = Caps(torch.tensor(groups), torch.tensor(limits), torch.tensor(40))
    for row, picked in zip(items, caps.pick(torch.tensor(items), k), strict=True):
        room, wanted = np.array(limits), []
        for item in row[row >= 0]:
            if len(wanted) < k and room[groups[item]].min() > 0:
                room[groups[item]] -= 1
                wanted.append(item)
        assert row[picked.numpy()].tolist() == wanted
        blocked = caps.used_up(torch.tensor([[*wanted, -1]])).veto(slice(1), torch.arange(40))[0]
        assert blocked.tolist() == (room[groups].min(axis=1) == 0).tolist()


def test_and_joins_conditions_unless_it_is_part_of_a_value(recommender):
    apart = recommender.recommend(1, 200, where=["brand=brand 3", "price<40", "department != garden"])
    joined = recommender.recommend(1, 200, where="brand=brand 3 and price<40 AND department not in garden")
    assert 0 < len(apart) < 25 and joined.equals(apart)
    for text in ("Rock and Roll", '"this and x<2"', "'this or x=2'", "R & B", "salt and fresh pepper in a jar"):
        assert Condition.parse(f"genre = {text}").values == (text.strip("\"'"),)
    with pytest.raises(recsys.InputError, match="two conditions"):
        recommender.recommend(1, where="brand=brand 3 or price<40")
