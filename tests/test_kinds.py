"""Each kind of event means what it says."""

import json
import os
import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY, train
from processes import run
from serving import serving
from test_data import read

import recsys
from recsys.data.standing import standing_events
from recsys.ingest.kinds import Action, kind_of
from recsys.ingest.times import HOUR, SECOND
from recsys.ingest.vocabulary import action_named

NAMES = {
    "shown": "impression, shown, exposure, view_item_list, view_promotion, Promotion Viewed, Product List Viewed, "
    "email sent, list_view, collection_viewed, skip",
    "view": "view, click, pv, seen, read, view_item, select_item, Product Viewed, ProductViewed, product_view, Watch, "
    "view_order, returning_visit, read_review, buy_button_click",
    "intent": "cart, addtocart, add_to_cart, AddToCart, wish list, begin_checkout, Product Added, Checkout Started, "
    "Checkout Step Completed, Product Added to Wishlist, favourite, product_added_to_cart, payment_failed",
    "conversion": "purchase, buy, Order Completed, checkout_completed, transaction, transaction_item, like, order, "
    "Product Reviewed, thumbs_up, shipped",
    "rejection": "dislike, hide, not_interested, thumbs_down, downvote, block, report",
    "undo": "return, refund, Order Refunded, Order Cancelled, remove_from_cart, Product Removed, unlike, unfollow, "
    "Product Removed from Wishlist, product_removed_from_cart",
    "other": "preview, search, own, share, Order Updated, sort_order_changed, not_purchased, purchase_survey, recorder",
}


@pytest.mark.parametrize("kind", NAMES)
def test_types_are_known_by_whole_words(kind):
    assert {name: kind_of(action_named(name)) for name in NAMES[kind].split(", ")} == dict.fromkeys(
        NAMES[kind].split(", "), kind
    )


def test_a_wish_list_is_told_from_a_cart():
    names = ("favourite", "add_to_wishlist", "Wishlist Product Added to Cart", "add_to_cart")
    assert list(map(action_named, names)) == [Action.SAVE, Action.SAVE, Action.INTENT, Action.INTENT]


def story(*types, column="event_type", **more):
    """One user's events on one item, an hour apart, beside another user's purchase."""
    times = pd.Timestamp("2025-01-01") + pd.to_timedelta(range(len(types) + 1), "h")
    other = {"event_type": "purchase", "status": "paid", "rating": 5, "quantity": 1}[column]
    rows = {"user_id": [1] * len(types) + [2], "item_id": "a", "timestamp": times, column: [*types, other]}
    return pd.DataFrame(rows).assign(**more)


def standing(events):
    """The places in the story of the events that stand."""
    log = read(events).log.histories(torch.tensor([0]))
    return ((standing_events(log).time - log.time[0]) // HOUR).tolist()


@pytest.mark.parametrize(
    ("types", "wanted"),
    [
        ("view cart purchase", [0, 1, 2]),
        ("view cart remove_from_cart", [0]),
        ("cart remove_from_cart cart", [2]),
        ("cart purchase remove_from_cart", [1]),  # shops empty the cart after an order
        ("view cart purchase refund", []),
        ("purchase purchase refund", [0]),
        ("purchase refund purchase purchase refund refund", []),
        ("refund purchase", [1]),
        ("purchase refund view", [2]),
        ("dislike purchase", [1]),
        ("purchase dislike", [0, 1]),
        ("dislike purchase refund", [0]),
    ],
)
def test_an_undo_takes_back_what_it_refers_to(types, wanted):
    assert standing(story(*types.split())) == wanted


def test_quantities_ratings_and_statuses_have_kinds_too():
    assert standing(story(2, 1, -1, column="quantity")) == [0]
    assert standing(story(5, 1, 4, column="rating")) == [2]
    assert standing(story(5, 4, 1, column="rating")) == [2]
    assert standing(story(5, 4, column="rating", event_type="purchase")) == [0, 1]  # two orders
    assert standing(story("paid", "cancelled", column="status")) == [0]  # another order was cancelled
    later = story("paid", "cancelled", column="status")
    assert standing(later.assign(timestamp=later.timestamp[0])) == []


def test_standing_events_equal_a_plain_replay():
    random, types = np.random.default_rng(0), ["view", "cart", "purchase", "refund", "remove_from_cart", "dislike"]
    events = pd.DataFrame({"user_id": random.integers(30, size=2000), "item_id": random.integers(8, size=2000)})
    events = events.assign(event_type=random.choice(types, 2000), timestamp=10**9 + np.arange(2000))
    wanted = []
    for _, rows in events.groupby(["user_id", "item_id"]):
        kept, rejections = [], []
        for time, name in zip(rows.timestamp, rows.event_type, strict=True):
            bought = [at for at, earlier in kept if earlier == "purchase"]
            if name == "refund" and bought:
                kept = [(at, earlier) for at, earlier in kept if at > bought[-1] or at in bought[:-1]]
            elif name == "remove_from_cart":
                kept = [entry for entry in kept if entry[1] != "cart"]
            elif name != "refund":
                (rejections if name == "dislike" else kept).append((time, name))
        last = max([at for at, name in kept if name == "purchase"], default=0)
        wanted += [at for at, _ in kept] + [at for at, _ in rejections if at > last]
    assert sorted((standing_events(read(events).log).time // SECOND).tolist()) == sorted(wanted)


@pytest.fixture(scope="module")
def typed(shop, tmp_path_factory):
    """A folder with a model of the shop, in which a third of the events are purchases."""
    events = shop.events.assign(event_type=np.array(["view", "add_to_cart", "purchase"])[shop.events.index % 3])
    folder = tmp_path_factory.mktemp("typed")
    train(events, shop.items).save(folder / "model")
    return folder


EVENTS = {
    "P001": "impression",
    "P002": "view",
    "P003": "add_to_cart",
    "P004": "purchase",
    "P005": "hide",
    "P006": "gaze",
}
LEFT_OUT = {"show": {"P005"}, "auto": {"P004", "P005"}, "hide": {"P002", "P003", "P004", "P005", "P006"}}


def visit(user=9000):
    return pd.DataFrame({"user_id": user, "item_id": list(EVENTS), "event_type": list(EVENTS.values())}).assign(
        timestamp=pd.Timestamp("2025-05-01")
    )


def left_out(rows):
    return set(EVENTS) - set(pd.DataFrame(rows).item_id)


@pytest.mark.parametrize("trained_with_types", [True, False])
def test_seen_hides_as_the_kinds_say_also_for_types_first_met_in_an_update(typed, saved, trained_with_types):
    model = recsys.load((typed if trained_with_types else saved) / "model")
    with pytest.warns(recsys.RecsysWarning, match="not recognised.*never a conversion: gaze"):
        model.update(visit())
    assert left_out(model.recommend(9000, k=200)) == LEFT_OUT["auto"]
    for seen, wanted in LEFT_OUT.items():
        assert left_out(model.recommend(9000, k=200, seen=seen)) == wanted
    model.configure({"rules": {"seen": "hide"}})
    with pytest.warns(recsys.RecsysWarning, match="can only narrow"):
        assert left_out(model.recommend(9000, k=200, seen="show")) == LEFT_OUT["hide"]


def test_seen_is_the_same_in_every_interface(work):
    with serving(work) as (client, _):
        assert client.post("/events", json=visit().astype({"timestamp": str}).to_dict("records")).json()["stored"] == 6
        for seen, wanted in LEFT_OUT.items():
            assert (
                left_out(client.post("/recommend", json={"user_id": 9000, "k": 200, "seen": seen}).json()["items"])
                == wanted
            )
    printed = run("recommend", "--user", 9000, "-k", 200, "--seen", "hide", "--format", "json", cwd=work).stdout
    assert left_out(json.loads(printed)) == LEFT_OUT["hide"]
    for seen in ("show", "hide"):
        run("score", "--output", "out.parquet", "-k", 200, "--seen", seen, cwd=work)
        assert left_out(pd.read_parquet(work / "out.parquet").query("user_id == 9000")) == LEFT_OUT[seen]


@pytest.mark.parametrize(("repeats", "default"), [(True, "show"), (False, "hide")])
def test_repeats_sets_the_default_and_a_request_may_differ(repeats, default):
    model = train(
        pd.concat([visit(1).head(5), visit(2).tail(1).assign(event_type="purchase")]),
        pd.DataFrame({"item_id": list(EVENTS)}),
        repeats=repeats,
    )
    assert left_out(model.recommend(1)) == LEFT_OUT[default] - {"P006"}
    assert left_out(model.recommend(1, seen="show")) == LEFT_OUT["show"]


def test_a_dislike_holds_where_people_repeat_until_the_next_purchase(habitual):
    model = recsys.Recommender(habitual.model)
    user = model.recommend(range(1, 50), k=1).query("source == 'repeat'").iloc[0]
    for day, (name, is_listed) in enumerate([("dislike", False), ("view", False), ("purchase", True)], start=1):
        model.update(
            pd.DataFrame(
                [{"user_id": user.user_id, "item_id": user.item_id, "event_type": name, "timestamp": f"2025-05-0{day}"}]
            )
        )
        assert (user.item_id in set(model.recommend(user.user_id, k=200).item_id)) == is_listed


def test_a_returned_item_may_come_again_but_not_under_hide(recommender, shop):
    model, (user, item) = recsys.Recommender(recommender.model), shop.events.iloc[0][["user_id", "item_id"]]
    model.update(pd.DataFrame([{"user_id": user, "item_id": item, "event_type": "refund", "timestamp": "2025-05-01"}]))
    assert [item in set(model.recommend(user, k=200, seen=seen).item_id) for seen in ("auto", "hide")] == [True, False]


def test_changed_ratings_do_not_switch_repeats_on(shop):
    events = shop.events.head(600).assign(rating=lambda rows: 3 + rows.index % 3)
    again = events.head(100).assign(rating=lambda rows: 1 + rows.index % 5, timestamp=events.timestamp.max())
    model = train(pd.concat([events, again]))
    assert (
        not model.model.schema.repeats
        and model.recommend(events.user_id, k=200).merge(events, on=["user_id", "item_id"]).empty
    )


def counted(counts, **settings):
    types = np.repeat(list(counts), list(counts.values()))
    return read(
        pd.DataFrame({"user_id": np.arange(len(types)) % 50, "item_id": range(len(types)), "event_type": types}),
        **settings,
    )


@pytest.mark.filterwarnings("ignore::recsys.RecsysWarning")
@pytest.mark.parametrize(
    ("counts", "settings", "n_goal", "n_final"),
    [
        ({"view": 5000, "cart": 500, "purchase": 200}, {}, 200, 200),
        ({"view": 5000, "cart": 500, "purchase": 20}, {}, 520, 20),
        ({"click": 500, "impression": 5000}, {}, 500, 500),
        ({"alpha": 50, "beta": 50}, {}, 100, 100),
        ({"alpha": 50, "beta": 50}, {"event_kinds": {"Beta": "conversion"}}, 50, 50),
        ({"view": 500, "cart": 50, "wish": 5, "purchase": 200}, {"goal": ("Cart",)}, 50, 250),
        ({"view": 500, "cart": 50, "wish": 5, "purchase": 200}, {"goal": ("intent", "purchase")}, 255, 200),
    ],
)
def test_the_goal_is_the_strongest_kind_with_enough_events(counts, settings, n_goal, n_final):
    log = counted(counts, **settings).log
    assert (len(log.goal_events()), len(log.final_events())) == (n_goal, n_final)


@pytest.mark.parametrize(
    ("goal", "message"),
    [("purchas", 'Did you mean "purchase"'), ("hide", "never counts"), ("intent", "is of the goal")],
)
def test_a_goal_that_cannot_be_learnt_is_named(goal, message):
    with pytest.raises(recsys.InputError, match=message):
        counted({"purchase": 5, "hide": 5}, goal=(goal,))


def test_event_grades_still_set_how_much_a_type_counts():
    with pytest.warns(recsys.RecsysWarning):
        data = counted(
            {"view": 1, "skip": 1, "purchase": 1, "like": 1}, event_grades={"view": 0.125, "skip": 0.25, "like": 0}
        )
    assert data.log.grade.tolist() == [0.125, 0.25, 1, 0]


def test_the_mapping_is_printed_and_can_be_changed(tmp_path):
    visit().to_csv(tmp_path / "events.csv", index=False)
    first = run("inspect", "events.csv", cwd=tmp_path)
    assert all(
        line in first.stdout
        for line in ("shown: impression", "rejection: hide", "other: gaze", "goal         purchase")
    )
    assert '--event-kind "gaze=KIND"' in first.stderr
    second = run("inspect", "events.csv", "--event-kind", "gaze=view", "--goal", "add_to_cart", cwd=tmp_path)
    assert "view: gaze, view" in second.stdout and "add_to_cart (1 events)" in second.stdout and not second.stderr
    assert (
        'Did you mean "view"' in run("inspect", "events.csv", "--event-kind", "gaze=veiw", cwd=tmp_path, code=2).stderr
    )


@pytest.mark.filterwarnings("ignore::recsys.RecsysWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("ODD_FUNNELS", 12))))
def test_any_mix_of_kinds_trains_and_gives_full_lists_or_a_message(seed, tmp_path):
    random = np.random.default_rng(seed)
    size, types = random.choice([3, 12, 60, 600]), [*EVENTS.values(), "refund", "remove_from_cart", None]
    events = pd.DataFrame({"item_id": np.sort(random.integers(random.choice([2, 40]), size=size))})
    events["event_type"] = random.choice(types, size, p=random.dirichlet(np.full(len(types), 0.7)))
    events["user_id"] = pd.array(random.integers(random.choice([1, 8, 300]), size=size), "Int64")
    optional = {
        "timestamp": 10**9 + np.sort(random.integers(random.choice([3, 10**4, 10**7]), size=size)),
        "session_id": random.integers(20, size=size),
        "rating": random.choice([1, 3, 5, np.nan], size),
        "quantity": random.choice([-1, 0, 1, 1, 4], size),
        "label": random.random(size) < 0.8,
    }
    events = events.assign(**{name: values for name, values in optional.items() if random.random() < 0.4})
    events.loc[random.random(size) < 0.15, "user_id"] = None
    items = pd.DataFrame({"item_id": range(45), "brand": np.arange(45) % 4}) if seed % 2 else None
    early, late = events.head(size * 3 // 4), events.tail(size // 4 + 1)
    try:
        train(early, items, config={"tower": {**TINY["tower"], "max_epochs": 1}}).save(tmp_path)
    except recsys.InputError as error:
        assert re.search(
            "counts as a like|of the goal|no usable rows|has a user_id|label above 0|placeholder", str(error)
        )
        return
    model = recsys.load(tmp_path)
    with suppress(recsys.InputError, recsys.RefusedError):
        assert np.isfinite(model.evaluate(late).overall[0].ndcg)
    with suppress(recsys.InputError):
        model.update(late)
    n_items = int(model.model.items.in_catalogue.sum())
    lengths = [len(model.recommend(0, k=50, seen=seen)) for seen in ("hide", "auto", "show")]
    assert lengths == sorted(lengths) and len(model.recommend("nobody", k=50)) == n_items
    assert np.isfinite(model.recommend(range(5), explain=True).score).all()
    assert len(recsys.train(None, start_from=model, verbose=False).recommend("nobody", k=50)) == n_items
