"""`related` and `audience` beside the rules that an engineer would write, on the last days of a task's log.

    python benchmarks/shelves.py TASK [--days 14] [--model FOLDER]

Each rule gets the best of its settings on those same days. A model that is not there yet is trained on the days before.
"""

import argparse
import time
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import recsys

K, CARTS, AUDIENCES, AUDIENCE_SIZE = 10, 1500, 200, 50
WINDOWS = (14, 30, 90, 10_000)  # the days that a rule counts
DISCOUNTS = 1 / np.log2(np.arange(K) + 2)


def conversions(events):
    return events[events.event_type == "purchase"] if "event_type" in events else events


def orders_of(events):
    return conversions(events).groupby(["user_id", "timestamp"]).item_id.unique()


def questions(later, random):
    """By kind: each one's user, cart and answers."""
    orders = orders_of(later)
    orders = orders[orders.map(len) > 1].map(random.permutation)
    orders = orders.sample(min(CARTS, len(orders)), random_state=0)
    return {
        "one item": [(user, lines[:1], lines[1:]) for (user, _), lines in orders.items()],
        "rest of a basket": [(user, lines[1:], lines[:1]) for (user, _), lines in orders.items()],
    }


def ndcg(lists, asked):
    return np.mean(
        [
            DISCOUNTS[: len(listed)] @ np.isin(listed, answers) / DISCOUNTS[: len(answers)].sum()
            for listed, (_, _, answers) in zip(lists, asked, strict=True)
        ]
    )


def counting_rules(before, asked):
    """Yields each rule's name, its settings and its lists. Best sellers fill a short list."""
    items = pd.Index(before.item_id.unique())
    carts = [(rows := items.get_indexer(cart))[rows >= 0] for _, cart, _ in asked]
    given = sparse.csr_array(
        (np.ones(sum(map(len, carts))), np.concatenate(carts), np.cumsum([0, *map(len, carts)])),
        (len(carts), len(items)),
    )
    for days in WINDOWS:
        lines = (
            orders_of(before[before.timestamp > before.timestamp.max() - pd.Timedelta(days=days)])
            .reset_index(drop=True)
            .explode()
        )
        orders = sparse.csr_array(
            (np.ones(len(lines), np.float32), (lines.index, items.get_indexer(lines))),
            (lines.index.max() + 1, len(items)),
        )
        counts, used = orders.sum(axis=0), np.unique(np.concatenate(carts))
        pairs = (orders.T.tocsr()[used] @ orders).tocoo()
        ours, theirs = counts[used][pairs.row], counts[pairs.col]
        rules = {("count", ""): pairs.data, ("count", "as a share"): pairs.data / (ours + 1)}
        for shrink in (0, 10, 100):
            rules["cosine", f"shrunk by {shrink}"] = pairs.data / (np.sqrt(ours * theirs) + shrink)
        for least in (3, 10, 30):
            rules["lift", f"from {least} orders"] = (
                pairs.data / (ours * theirs) * orders.shape[0] * (pairs.data >= least)
            )
        for (name, setting), weights in rules.items():
            ties, lists = given[:, used] @ sparse.csr_array((weights, pairs.coords), pairs.shape), []
            for row, cart in enumerate(carts):
                scores = ties[[row]].toarray()[0] + counts * 1e-12
                scores[cart] = -1
                best = np.argpartition(-scores, K)[:K]
                lists.append(items[best[np.argsort(-scores[best])]])
            yield name, f"{days} days {setting}".strip(), lists


def related_figures(model, before, later, with_rules=True):
    rows = []
    for kind, asked in questions(later, np.random.default_rng(0)).items():
        for name, is_personal in (("recsys", False), ("recsys, with the user", True)):
            lists = [model.related(cart, K, user=user if is_personal else None).item_id for user, cart, _ in asked]
            rows.append((f"NDCG@10, given {kind}", name, "", ndcg(lists, asked)))
        for name, setting, lists in counting_rules(before, asked) if with_rules else ():
            rows.append((f"NDCG@10, given {kind}", name, setting, ndcg(lists, asked)))
    return rows


def audience_figures(model, before, later):
    """For items that are drawn by their latest conversions, as a campaign's would be."""
    end = before.timestamp.max()
    recent = conversions(before[before.timestamp > end - (later.timestamp.max() - end)]).item_id.value_counts()
    items = np.random.default_rng(0).choice(recent.index, min(AUDIENCES, len(recent)), False, recent / recent.sum())
    buyers, figure = conversions(later).groupby("item_id").user_id.unique(), f"precision@{AUDIENCE_SIZE}"

    def precision(audiences):
        return np.mean(
            [np.isin(users, buyers.get(item, [])).mean() for item, users in zip(items, audiences, strict=True)]
        )

    ours = [model.audience(item, AUDIENCE_SIZE) for item in items]
    rows = [
        (
            figure,
            "recsys",
            f"its mean chance is {pd.concat(ours).score.mean():.4f}",
            precision([each.user_id for each in ours]),
        )
    ]
    for days, kind in product((1, *WINDOWS), ("conversions", "events")):
        counted = before[before.timestamp > end - pd.Timedelta(days=days)]
        counted = conversions(counted) if kind == "conversions" else counted
        active, setting = counted.user_id.value_counts(), f"{kind} of {days} days"
        rows.append((figure, "most active", setting, precision([active.index[:AUDIENCE_SIZE]] * len(items))))
        takers = counted[counted.item_id.isin(items)].groupby(["item_id", "user_id"]).timestamp.agg(["size", "max"])
        for order in (["size", "max"], ["max"]):
            ranked = takers.sort_values(order, ascending=False).reset_index().groupby("item_id").user_id.agg(list)
            audiences = [
                pd.unique(np.array([*ranked.get(item, []), *active.index[:AUDIENCE_SIZE]]))[:AUDIENCE_SIZE]
                for item in items
            ]
            rows.append((figure, "took it before", f"{setting}, by {order[0]}", precision(audiences)))
    return rows


def timings(model, later):
    """Milliseconds a call, with the three taking turns."""
    random, catalogue = np.random.default_rng(0), model.item_embeddings().item_id.to_numpy()
    times = {}
    for (user, _), lines in orders_of(later).head(300).items():
        page = random.choice(catalogue, 200, replace=False)
        calls = {
            "recommend": lambda user=user: model.recommend(user),
            "rank of 200 items": lambda user=user, page=page: model.rank(user, page),
            "related, one item": lambda user=user, lines=lines: model.related(lines[:1], user=user),
            "related, a basket": lambda user=user, lines=lines: model.related(lines, user=user),
            "audience": lambda page=page: model.audience(page[0], 500),
        }
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times.setdefault(name, []).append(1000 * (time.perf_counter() - started))
    return [("median ms", name, "", np.median(spans)) for name, spans in times.items()]


def show(rows):
    table = pd.DataFrame(rows, columns=["figure", "way", "best setting", "value"])
    print(table.loc[table.groupby(["figure", "way"], sort=False).value.idxmax()].to_string(index=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("--days", type=float, default=14)
    parser.add_argument("--model", type=Path)
    given = parser.parse_args()
    warnings.simplefilter("ignore", recsys.RecsysWarning)  # later orders have items that nobody knew
    events = pd.read_parquet(given.task / "interactions.parquet")
    is_later = events.timestamp > events.timestamp.max() - pd.Timedelta(days=given.days)
    before, later, items = events[~is_later], events[is_later], given.task / "items.parquet"
    if given.model and given.model.exists():
        model = recsys.load(given.model)
    else:
        model = recsys.train(before, items if items.exists() else None, verbose=False)
        if given.model:
            model.save(given.model)
    show([*related_figures(model, before, later), *audience_figures(model, before, later), *timings(model, later)])


if __name__ == "__main__":
    main()
