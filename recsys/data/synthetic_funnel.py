"""A made-up shop whose log has every kind of event, for the demo and the tests."""

import numpy as np
import pandas as pd

from recsys.data.synthetic import DAYS, DEPARTMENTS, STYLES, Shop

COLOURS = ("black", "white", "green")
CONSUMABLES = ("coffee", "tea", "candles", "soap")
ACCESSORIES = {"teapot": "tea", "kettle": "coffee", "lantern": "candles", "tent": "hammock", "planter": "trowel"}
ACCESSORIES |= {"ukulele": "capo", "helmet": "pump", "notebook": "folder", "skillet": "grater"}
N_BANNERS = 4
MINUTE, SECONDS_PER_DAY = 60, 86_400


def make_funnel(
    n_users: int = 1500, n_products: int = 140, n_visits: int = 8000, seed: int = 0, accessory_share: float = 0.0
) -> Shop:
    """A shop with impressions, views, carts, orders, returns and dislikes.

    Each product comes in three colours. A visit browses one shelf. Consumables are bought again every few weeks, and
    the rest once. Every visit is shown the banners, which a few click and nobody buys.
    `accessory_share` of the orders for a product that has an accessory hold that too.
    """
    random = np.random.default_rng(seed)
    shelves = np.array(
        [(name, kind) for name, kinds in (DEPARTMENTS | {"pantry": CONSUMABLES}).items() for kind in kinds]
    )
    product = np.arange(n_products * len(COLOURS)) // len(COLOURS)
    shelf, style = product % len(shelves), random.integers(len(STYLES), size=n_products)[product]
    parent = "P" + pd.Series(product).astype(str).str.zfill(3)
    colour = np.tile(COLOURS, n_products)
    items = pd.DataFrame(
        {
            "item_id": parent + "-" + colour,
            "parent_id": parent,
            "title": pd.Series(np.char.title(STYLES)[style]) + " " + shelves[shelf, 1] + ", " + colour,
            "department": shelves[shelf, 0],
            "colour": colour,
            "price": np.round(random.lognormal(3, 0.6, n_products), 2)[product],
        }
    )
    favourites = random.permutation(len(shelves))[(len(shelves) * random.random((n_users, 3)) ** 1.5).astype(int)]
    taste, own_colour = random.integers(len(STYLES), size=n_users), random.integers(len(COLOURS), size=n_users)
    users = pd.DataFrame({"user_id": np.arange(1, n_users + 1), "interest": shelves[favourites[:, 0], 0]})

    activity = random.lognormal(0, 0.7, n_users)
    visitor, arrival = (
        random.choice(n_users, n_visits, p=activity / activity.sum()),
        random.uniform(0, DAYS * SECONDS_PER_DAY, n_visits),
    )
    browsed = favourites[visitor, (3 * random.random(n_visits) ** 1.5).astype(int)]
    visit = np.repeat(np.arange(n_visits), random.integers(2, 7, n_visits))
    user, seen_at = visitor[visit], arrival[visit] + random.uniform(1, 20 * MINUTE, len(visit))
    viewed = browsed[visit] + len(shelves) * (n_products // len(shelves) * random.random(len(visit)) ** 1.5).astype(int)
    in_colour = np.where(
        random.random(len(visit)) < 0.7, own_colour[user], random.integers(len(COLOURS), size=len(visit))
    )
    item = viewed * len(COLOURS) + in_colour

    appeal = random.beta(2, 10, n_products)[viewed] * np.where(style[item] == taste[user], 3, 1)
    carted, fate = random.random(len(visit)) < appeal, random.random(len(visit))
    at_once, days_later, removed = (
        carted & (fate < 0.35),
        carted & (fate >= 0.35) & (fate < 0.75),
        carted & (fate > 0.9),
    )
    bought_at = arrival[visit] + np.where(
        at_once, 25 * MINUTE, SECONDS_PER_DAY * (0.3 + random.exponential(3, n_visits))[visit]
    )
    is_consumable = shelves[shelf[item], 0] == "pantry"
    bought = at_once | days_later
    bought &= is_consumable | ~pd.DataFrame({"user": user, "item": np.where(bought, item, -1)}).duplicated().to_numpy()
    steps = [
        ("view", np.ones(len(visit), bool), seen_at),
        ("dislike", ~carted & (fate < 0.01), seen_at + 10),
        ("add_to_cart", carted, seen_at + 20),
        ("remove_from_cart", removed, seen_at + 3 * MINUTE),
        ("purchase", bought, bought_at),
        ("refund", bought & ~is_consumable & (random.random(len(visit)) < 0.04), bought_at + 7 * SECONDS_PER_DAY),
    ]
    is_regular, rhythm = bought & is_consumable & (random.random(len(visit)) < 0.6), random.uniform(14, 28, len(visit))
    steps += [("purchase", is_regular, bought_at + again * rhythm * SECONDS_PER_DAY) for again in range(1, 6)]
    parts = [
        pd.DataFrame({"user": user, "item": item, "event_type": name, "second": time})[wanted]
        for name, wanted, time in steps
    ]

    kinds = pd.Index(shelves[:, 1])
    step = (kinds.get_indexer(kinds.map(lambda kind: ACCESSORIES.get(kind, kind))) - np.arange(len(kinds)))[shelf[item]]
    accessories = pd.DataFrame(
        {"user": user, "item": item + step * len(COLOURS), "event_type": "purchase", "second": bought_at}
    )
    parts.append(
        accessories[bought & (step != 0) & (np.random.default_rng(seed + 1).random(len(visit)) < accessory_share)]
    )

    banners = pd.DataFrame(
        {"item_id": [f"banner-{at}" for at in range(N_BANNERS)], "title": "Sale banner", "department": "offers"}
    )
    banner = len(items) + np.tile(np.arange(N_BANNERS), n_visits)
    shown = pd.DataFrame({"user": visitor.repeat(N_BANNERS), "item": banner, "second": arrival.repeat(N_BANNERS)})
    parts += [shown.assign(event_type="impression"), shown[random.random(len(shown)) < 0.03].assign(event_type="view")]
    items = pd.concat([items, banners], ignore_index=True)
    return Shop(_as_export(pd.concat(parts), items), items, users)


def _as_export(rows: pd.DataFrame, items: pd.DataFrame) -> pd.DataFrame:
    rows = rows[rows["second"] < DAYS * SECONDS_PER_DAY].sort_values("second", kind="stable", ignore_index=True)
    second = rows["second"].astype(int)
    order = rows[rows["event_type"] == "purchase"].groupby(["second", "user"]).ngroup() + 1001
    return pd.DataFrame(
        {
            "user_id": rows["user"] + 1,
            "item_id": items["item_id"].array.take(rows["item"].to_numpy()),
            "timestamp": pd.Timestamp("2025-01-01") + pd.to_timedelta(second, "s"),
            "event_type": rows["event_type"],
            "order_id": order.astype("Int64"),
        }
    )
