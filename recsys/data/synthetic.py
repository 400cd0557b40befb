"""A made-up shop with one kind of event, for the tests and the benchmarks."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

DEPARTMENTS = {
    "kitchen": ("kettle", "skillet", "teapot", "grater"),
    "garden": ("trowel", "planter", "hose", "rake"),
    "camping": ("tent", "lantern", "stove", "hammock"),
    "cycling": ("helmet", "saddle", "pannier", "pump"),
    "office": ("notebook", "stapler", "lamp", "folder"),
    "music": ("ukulele", "metronome", "capo", "tuner"),
}
STYLES = ("classic", "compact", "deluxe", "rustic", "sturdy", "travel", "modern", "vintage")
SHELF_SIZE = 25  # items that are alike
DAYS = 120


@dataclass(frozen=True)
class Shop:
    events: pd.DataFrame
    items: pd.DataFrame
    users: pd.DataFrame


def make_shop(n_users: int = 2000, n_items: int = 600, n_events: int = 40_000, seed: int = 0, cohort: int = 0) -> Shop:
    """Users favour a few shelves and one style, demand has a long tail, and some purchases bring a companion.

    Cohorts 1, 2 and so on are different users of one shop, so that a large log can be made in parts.
    """
    random = of_catalogue = np.random.default_rng(seed)
    n_shelves = max(n_items // SHELF_SIZE, 1)
    shelf, style = np.arange(n_items) % n_shelves, random.integers(len(STYLES), size=n_items)
    kinds = np.array([(department, product) for department, products in DEPARTMENTS.items() for product in products])
    department, product = kinds[shelf % len(kinds)].T
    item_ids = "P" + pd.Series(np.arange(n_items)).astype(str).str.zfill(len(str(n_items)))
    items = pd.DataFrame(
        {
            "item_id": item_ids,
            "title": pd.Series(np.char.title(STYLES)[style]) + " " + product + " " + item_ids.str[1:],
            "department": department,
            "brand": "brand " + pd.Series(shelf).astype(str),
            "price": np.round(random.lognormal(3, 0.6, n_items), 2),
        }
    )

    random = np.random.default_rng([seed, cohort]) if cohort else random
    first_user = 1 + max(cohort - 1, 0) * n_users
    favourites = (n_shelves * random.random((n_users, 3)) ** 2).astype(int)
    taste = random.integers(len(STYLES), size=n_users)
    users = pd.DataFrame(
        {
            "user_id": first_user + np.arange(n_users),
            "age": random.integers(18, 75, n_users),
            "interest": kinds[favourites[:, 0] % len(kinds), 0],
        }
    )

    activity = random.lognormal(0, 0.8, n_users)
    user = random.choice(n_users, n_events, p=activity / activity.sum())
    chosen_shelf = favourites[user, (3 * random.random(n_events) ** 1.5).astype(int)]
    # Of two items from the shelf, the user takes the second only if it is in their style.
    offered = chosen_shelf + n_shelves * (n_items // n_shelves * random.random((2, n_events)) ** 1.5).astype(int)
    item = np.where(style[offered[1]] == taste[user], offered[1], offered[0])
    second = random.integers(DAYS * 86_400, size=n_events)
    follows = np.flatnonzero(random.random(n_events // 2) < 0.4) * 2 + 1
    user[follows] = user[follows - 1]
    second[follows] = second[follows - 1] + random.integers(60, 4 * 86_400, len(follows))
    item[follows] = of_catalogue.permutation(n_items)[item[follows - 1]]
    events = pd.DataFrame(
        {
            "user_id": first_user + user,
            "item_id": item_ids.array.take(item),
            "timestamp": np.datetime64("2025-01-01", "s") + second.astype("timedelta64[s]"),
        }
    )
    events = events[second < DAYS * 86_400].sort_values("timestamp", kind="stable")
    return Shop(events.drop_duplicates(["user_id", "item_id"]).reset_index(drop=True), items, users)
