"""related, rank and audience, on a shop with planted accessories, variants and a best seller."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import TINY, train
from processes import run
from serving import serving
from test_leaks import day
from test_lists import assert_same_lists

import recsys
from recsys.data.orders import Orders

N_DEVICES, N_FILLERS, BAG = 20, 40, "bag-a"
DAYS = 100


def planted_shop(seed=0, n_orders=3600, n_users=500):
    """Device n comes in two colours, and half of its orders have accessory n. Any order may have a bag."""
    random = np.random.default_rng(seed)
    products = [
        f"{kind}{at}"
        for kind, count in (("device", N_DEVICES), ("accessory", N_DEVICES), ("filler", N_FILLERS))
        for at in range(count)
    ]
    items = pd.DataFrame({"parent_id": [*products, "bag"], "colour": "a"})
    items = pd.concat([items, items.head(N_DEVICES).assign(colour="b")], ignore_index=True)
    items = items.assign(item_id=items.parent_id + "-" + items.colour, kind=items.parent_id.str.strip("0123456789"))
    items["line"] = ("line" + items.parent_id.str.extract(r"(\d+)")[0]).where(items.kind == "device")
    user = (n_users * random.random(n_orders) ** 2).astype(int)
    device = pd.Series(
        np.where(random.random(n_orders) < 0.5, user % N_DEVICES, random.integers(N_DEVICES, size=n_orders))
    ).astype(str)
    filler = np.where(random.random(n_orders) < 0.6, user % N_FILLERS, random.integers(N_FILLERS, size=n_orders))
    orders = pd.DataFrame(
        {"user_id": user, "timestamp": day(random.uniform(0, DAYS, n_orders)), "order_id": np.arange(n_orders) + 1}
    )
    lines = [
        orders.assign(item_id="device" + device + np.where(user % 2, "-a", "-b")),
        orders.assign(item_id="accessory" + device + "-a")[random.random(n_orders) < 0.5],
        orders.assign(item_id="filler" + pd.Series(filler).astype(str) + "-a"),
        orders.assign(item_id=BAG)[random.random(n_orders) < 0.6],
    ]
    return pd.concat(lines, ignore_index=True), items


@pytest.fixture(scope="module")
def planted():
    return planted_shop()


@pytest.fixture(scope="module")
def folder(planted, tmp_path_factory):
    events, items = planted
    model = train(events[events.timestamp < day(DAYS - 7)], items, config={"tower": {**TINY["tower"], "max_epochs": 3}})
    model.save((folder := tmp_path_factory.mktemp("shelves")) / "model")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return recsys.load(folder / "model")


def products(rows):
    return rows.item_id.str[:-2]


def test_an_accessory_comes_before_the_best_seller_and_no_substitute_does(model, planted):
    devices = [f"device{at}-{colour}" for at in range(N_DEVICES) for colour in "ab"]
    rows = model.related(devices, 3, each=True)
    first = rows[rows["rank"] == 1]
    assert first.item_id.tolist() == [f"accessory{at}-a" for at in range(N_DEVICES) for _ in "ab"]
    assert not rows.item_id.str.startswith("device").any() and set(rows.source) == {"together"}
    together = planted[0].merge(planted[0].query("item_id == 'device3-a'").order_id).item_id.value_counts()
    assert together[BAG] > together["accessory3-a"], "counting would put the bag first"


def test_a_cart_gets_one_list_without_its_own_products_and_a_user_their_own(model):
    rows = model.related(["device1-a", "filler2-a"], 500)
    assert set(rows.related_to) == {"device1-a,filler2-a"} and rows.item_id[0] == "accessory1-a"
    assert products(rows).is_unique and len(rows) == 2 * N_DEVICES + N_FILLERS + 1 - 2
    own = [f"filler{user}-a" in set(model.related("device5-a", 4, user=user).item_id) for user in range(20)]
    assert np.mean(own) > 0.8


def test_an_item_with_no_orders_borrows_those_of_items_like_it(folder, planted):
    model, devices = recsys.load(folder / "model"), planted[1].head(N_DEVICES)
    model.update(items=devices.assign(item_id="new" + devices.item_id, parent_id=None))
    rows = model.related(list("new" + devices.item_id), 10, each=True)
    assert (rows.item_id == rows.related_to.str.replace("newdevice", "accessory")).sum() > 0.7 * N_DEVICES
    assert set(model.audience("newdevice3-a", 10).source) == {"new_to_them"}
    with pytest.warns(recsys.RecsysWarning, match="ghost"):
        assert model.related("ghost", 1)[["item_id", "source"]].to_numpy().tolist() == [[BAG, "trending"]]


def test_an_order_id_says_what_was_together_whenever_it_was_and_for_guests_too():
    lines = {"item_id": list("abcdefab"), "timestamp": day(np.array([0, 3, 3, 3, 5, 5, 7, 7.01]))}
    events = pd.DataFrame(
        lines | {"user_id": [1, 1, 1, 1, None, None, 2, 2], "order_id": [7, 7, 8, 8, 9, 9, None, None]}
    )
    trained = train(events).model
    orders = Orders.of(trained.data.store, trained.clock, timed=True).lines
    found = pd.Series(trained.items.ids.text(orders.item)).groupby(orders.user.numpy()).sum()
    assert sorted(found) == ["ab", "ab", "cd", "ef"]
    trained = train(events.assign(order_id=range(1, 9))).model  # such ids number the lines
    assert sorted(Orders.of(trained.data.store, trained.clock, timed=True).lines.lengths) == [1, 1, 1, 2, 3]


def test_a_list_has_the_variant_that_suits_its_user_and_similar_skips_siblings(model):
    rows = model.recommend(range(60), 30)
    assert not products(rows).groupby(rows.user_id).apply(lambda own: own.duplicated().any()).any()
    devices = rows[rows.item_id.str.startswith("device") & (rows["rank"] <= 5)]
    assert (devices.item_id.str[-1] == np.where(devices.user_id % 2, "a", "b")).mean() > 0.8
    assert products(model.recommend(1, 200, max_per={"parent_id": 2})).duplicated().sum() == N_DEVICES
    assert "device3" not in set(products(model.similar("device3-a", 200, max_per={"parent_id": 2})))
    assert model.related("accessory3-a", 1, where="colour=b").item_id[0] == "device3-b"


def test_rank_gives_every_id_once_in_the_order_of_its_scores(recommender, shop):
    seen = shop.events.query("user_id == 3").item_id.tolist()
    given = ["ghost", *seen, *shop.items.item_id[::-1], "phantom"]
    ruled = recsys.Recommender(recommender.model)
    ruled.configure({"rules": {"where": ["price>20"], "max_per": {"brand": 1}}})
    with pytest.warns(recsys.RecsysWarning, match="2 of the 152 items to rank"):
        rows = ruled.rank(3, given)
    assert rows["rank"].tolist() == list(range(1, 153)) and rows.score.is_monotonic_decreasing
    assert rows.item_id[-2:].tolist() == ["ghost", "phantom"] and set(rows.source[-2:]) == {"unknown_item"}
    np.testing.assert_allclose(rows.score[:-2], recommender.predict(rows[:-2][["user_id", "item_id"]]).score, atol=1e-4)
    best, *_, worst = known = rows.item_id[:-2].tolist()
    steered = recommender.rank(3, known, pin={worst: 2}, boost={f"item_id={best}": 1e-9}, offset=1)
    assert steered.item_id.tolist() == [worst, *known[2:-1], best] and recommender.rank(None, []).empty


def test_an_audience_is_calibrated_and_beats_the_most_active(model, planted):
    events, items = planted
    start = pd.Timestamp(model.model.clock.now, unit="us")
    later = events[
        events.timestamp.between(start, start + pd.Timedelta(microseconds=model.model.clock.horizon), "right")
    ]
    rows = pd.concat(model.audience(item, 1000) for item in items.item_id)
    rows["bought"] = pd.MultiIndex.from_frame(rows[["user_id", "item_id"]]).isin(
        list(zip(later.user_id, later.item_id, strict=True))
    )
    for _, part in rows.groupby(pd.cut(rows.score, [0, 0.01, 0.05, 1]), observed=True):
        assert part.score.mean() == pytest.approx(part.bought.mean(), rel=0.3)
    busiest = rows[rows.user_id.isin(events.user_id.value_counts().index[:10])]
    assert rows[rows["rank"] <= 10].bought.mean() > 1.3 * busiest.bought.mean()


def test_an_audience_leaves_out_those_who_are_done_with_the_item(recommender, shop):
    buyers, rows = set(shop.events.query("item_id == 'P007'").user_id), recommender.audience("P007", 1000)
    assert set(rows.user_id) == set(shop.users.user_id) - buyers and rows.score.is_monotonic_decreasing
    assert set(recommender.audience("P007", 1000, seen="show").query("source == 'met_before'").user_id) == buyers
    with pytest.raises(recsys.InputError, match="does not know"):
        recommender.audience("ghost")


def test_every_interface_gives_the_same_shelves(work):
    model, cart, steering = (
        recsys.load(work / "model"),
        ["P001", "P002"],
        {"boost": "price>30:2", "pin": "P009:2", "offset": 1},
    )
    flags = "--boost price>30:2 --pin P009:2 --offset 1"
    with serving(work) as (client, _):
        client.post("/events", json=[{"user_id": user, "item_id": "P001"} for user in (3, 9999)]).raise_for_status()
        asked = {
            f"related --item P001 --item P002 --user 3 {flags}": (
                {"item_ids": cart, "user_id": 3, **steering},
                model.related(cart, user=3, **steering),
            ),
            f"rank --items P001,P002,P009 --user 3 {flags}": (
                {"items": [*cart, "P009"], "user_id": 3, **steering},
                model.rank(3, [*cart, "P009"], **steering),
            ),
            "recommend --user 3 --explore 0.2 --diversity 0.3 --value price": (
                {"user_id": 3, "explore": 0.2, "diversity": 0.3, "value": "price"},
                model.recommend(3, explore=0.2, diversity=0.3, value="price"),
            ),
            "audience --item P002 -k 1000": ({"item_id": "P002", "k": 1000}, model.audience("P002", 1000)),
        }
        for command, (body, wanted) in asked.items():
            printed = json.loads(run(*command.split(), "--format", "json", cwd=work).stdout)
            for rows in (printed, client.post(f"/{command.split()[0]}", json=body).json()["items"]):
                pd.testing.assert_frame_equal(pd.DataFrame(rows)[wanted.columns], wanted, check_dtype=False, atol=1e-4)
    assert 9999 in set(wanted.user_id) and not {3, 9999} & set(model.audience("P001", 1000).user_id)


@pytest.mark.parametrize(("kind", "output"), [("related", "lists"), ("similar", "lists.parquet")])
def test_a_list_for_every_item_is_written_as_score_writes(work, recommender, shop, kind, output):
    run(kind, "--output", output, "-k", 3, "--where", "price>10", cwd=work)
    wanted = getattr(recommender, kind)(
        shop.items.item_id, 3, where="price>10", **{"each": True} if kind == "related" else {}
    )
    assert_same_lists(
        *(rows.rename(columns={f"{kind}_to": "user_id"}) for rows in (pd.read_parquet(work / output), wanted))
    )
    assert "did not write" in run("score", "--output", output, cwd=work, code=recsys.RefusedError.exit_code).stderr
    assert (
        "keeps its"
        in run(kind, "--output", output, "--where", "price<0", cwd=work, code=recsys.RefusedError.exit_code).stderr
    )
