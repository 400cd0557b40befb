"""Guarantee 8: training and the verdict know nothing that production would not have known at their cut-off."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from conftest import TINY, train
from test_data import read
from torch.testing import assert_close

import recsys
from recsys.config import Config
from recsys.data import splits
from recsys.data.features import Feature
from recsys.data.log import Clock
from recsys.data.prepare import read_dataset
from recsys.data.splits import Cutoff
from recsys.data.turnover import Turnover
from recsys.device import CPU
from recsys.evaluation.metrics import Truth
from recsys.ingest.times import DAY
from recsys.model.record import EVERYBODY, NOT_RENEWED
from recsys.parsing import parse
from recsys.pipeline.build import build_pipeline
from recsys.progress import SILENT
from recsys.signals.batch import Queries
from recsys.training.backtest import Backtest
from recsys.training.budget import Deadline
from recsys.training.examples import collect_examples, make_examples

START = pd.Timestamp("2025-01-01")
CUTOFF_DAYS = (21, 24, 27)


def day(number):
    return START + pd.to_timedelta(np.round(np.multiply(number, 86_400)), "s")


def short_lived(days, seed=0, per_day=12, events_per_day=300, n_users=500):
    """Items live two days, and each user favours one topic. Ids are in the order of birth, and users keep joining."""
    random = np.random.default_rng(seed)
    born = np.arange(days * per_day) / per_day
    topic = np.arange(len(born)) % 4
    time = np.sort(random.uniform(2, days, days * events_per_day))
    user = (random.random(len(time)) * n_users * (0.5 + time / 60)).astype(int)
    alive = ((time[:, None] - random.uniform(0, 2, (len(time), 6))) * per_day).astype(int)
    liking = np.where(topic[alive] == user[:, None] % 4, 4, 1) * random.exponential(size=alive.shape)
    item = alive[np.arange(len(time)), liking.argmax(axis=1)]
    user = pd.factorize(user)[0]
    events = pd.DataFrame({"user_id": 1000 + user, "item_id": 1000 + item, "timestamp": day(time)})
    items = pd.DataFrame({"item_id": 1000 + np.arange(len(born)), "topic": np.array(list("abcd"))[topic]})
    return events, items.assign(published=day(born))


def shaped(shape, events, items):
    """The three tables, for one way of exporting the log."""
    users = pd.DataFrame({"user_id": np.sort(events.user_id.unique())}).assign(tier=lambda rows: rows.user_id % 3)
    if shape == "events alone":
        return events[["user_id", "item_id", "timestamp"]], None, None
    if shape == "order lines":
        return events.merge(items[["item_id", "topic"]]).drop(columns=["label", "event_type"]), None, None
    if shape == "a funnel":
        return events[["user_id", "item_id", "timestamp", "event_type"]], items, users
    if shape == "clicks":
        return events[["user_id", "item_id", "timestamp", "label"]], items, users
    dated = items if shape == "dated items" else items.drop(columns="published")
    return events[["user_id", "item_id", "timestamp"]], dated, users


# Three things come from the whole log, and hold no label: its turnover, the cut-offs, and how columns are read.
@pytest.fixture
def fixed_cut_offs(monkeypatch):
    def plan(log, *_):
        times = [day(number).value // 1000 for number in reversed(CUTOFF_DAYS)]
        clock = Clock(True, int(log.time.max()), 3 * DAY)
        return clock, splits._cut_at(log, clock, times)[::-1]

    monkeypatch.setattr("recsys.training.backtest.plan_windows", plan)


@pytest.fixture
def fixed_tokens(monkeypatch):
    fitted, fit = {}, Feature.fit
    monkeypatch.setattr(Feature, "fit", lambda name, *rest: fitted.setdefault(name, fit(name, *rest)))


@torch.no_grad()
def before_the_last_cut_off(tables):
    """Every example of the earlier windows, and what the verdict's pipeline makes of each user who was known."""
    config = parse(Config, {**TINY, "tower": {**TINY["tower"], "max_epochs": 2}, "data": {"repeats": True}})
    data = read_dataset(*tables, config.data, 0)
    assert len(data.schema.order_lines) == 3 * ("price" in tables[0])
    torch.manual_seed(0)
    with torch.enable_grad():
        (backtest := Backtest(data, config, CPU)).run(Deadline(), SILENT)
    latest = backtest.folds[-1]
    known = backtest.validation.system.snapshot.data
    users = (known.log.lengths > 0).nonzero().flatten()
    queries = Queries.of(known.store, users, known.users.features.take(users), data.schema, 0)
    allowed = latest.holdout.allowed
    lists = latest.pipeline.lists(queries, latest.pipeline.retriever.eligible(allowed), 30, rerank=True)
    found = [allowed.nonzero(), *lists.leaves()]
    if data.schema.labelled:
        found.append(latest.pipeline.clicks.logits(queries, latest.pipeline.clock, lists.item, 0))
    example_sets = collect_examples(backtest.training_folds, SILENT)
    assert len(example_sets) == 2 + 2 * data.schema.has_catalogue + 2 * (data.schema.turnover is None)
    for part in example_sets:
        found += [
            *part.examples.leaves(),
            *part.items.take(part.examples.requests.candidates.clamp(min=0).flatten()).leaves(),
        ]
    return found


@pytest.mark.parametrize("shape", ["events alone", "order lines", "undated items", "dated items", "clicks", "a funnel"])
def test_nothing_after_a_cut_off_changes_an_example_before_it(shape, fixed_cut_offs, fixed_tokens, monkeypatch):
    # With a turnover there are trends, and without one launches are staged.
    turnover = None if shape in ("undated items", "order lines") else Turnover(3 * DAY, 450)
    monkeypatch.setattr("recsys.data.prepare.measure_turnover", lambda log: turnover)
    events, items = short_lived(30, events_per_day=150)
    # With an event at each birth, the past has the same row numbers, and so the same random draws, in any future.
    births = pd.DataFrame({"user_id": 1000, "item_id": items.item_id, "timestamp": items.published})
    events = pd.concat([births, events], ignore_index=True)
    random, cutoff = np.random.default_rng(1), day(CUTOFF_DAYS[-1])
    events = events.assign(
        label=(random.random(len(events)) < 0.7).astype(int),
        event_type=random.choice(["impression", "view", "cart", "purchase", "purchase", "refund"], len(events)),
        price=10.0 + events.item_id % 7 + (events.timestamp.dt.day % 8 == 0),
        country=np.array(["uk", "fr", "de"])[(events.user_id + (events.timestamp > day(22 + events.user_id % 20))) % 3],
    )
    late, born_late = events.timestamp > cutoff, items.published > cutoff

    changed = events.copy()
    changed.loc[late, "price"] = 99.0
    for name in ("user_id", "item_id", "label", "event_type"):
        changed.loc[late, name] = random.permutation(events[name][late])
    changed.loc[late, "country"] = np.array(["uk", "fr", "de"])[(changed.user_id[late] + 1) % 3]
    other_items = items.assign(topic=items.topic.mask(born_late, "a"))
    last = (
        events[~late & (events.label > 0) & (events.event_type == "purchase")].tail(1).assign(timestamp=day(29))
    )  # so that the last window is not empty
    futures = [(changed, other_items), (pd.concat([events[~late], last]), items[~born_late])]

    wanted = before_the_last_cut_off(shaped(shape, events, items))
    for future in futures:
        assert_close(before_the_last_cut_off(shaped(shape, *future)), wanted, atol=2e-3, rtol=1e-3)


@pytest.mark.slow
def test_without_timestamps_held_out_events_change_no_example(shop, habitual_events, fixed_tokens):
    def run(events):
        torch.manual_seed(0)
        config = parse(Config, TINY)
        (backtest := Backtest(read(events, shop.items), config, CPU)).run(Deadline(), SILENT)
        pipeline, holdout = backtest.folds[-1].pipeline, backtest.folds[-1].holdout
        inputs = make_examples(pipeline, replace(holdout, truth=Truth.of(holdout.queries.history))).requests
        return backtest, [holdout.allowed, *inputs.leaves(), *pipeline.items.leaves()]

    events = habitual_events.sort_values("timestamp", ignore_index=True).drop(columns="timestamp")
    events["country"] = np.array(["uk", "fr", "de"])[events.user_id % 3]
    original, wanted = run(events)
    known = original.windows[-1].cutoff.lengths[original.data.users.ids.rows(pa.array(events.user_id.astype(str)))]
    late = events.groupby("user_id").cumcount() >= known.numpy()
    events.loc[late, "item_id"] = np.random.default_rng(0).choice(events.item_id.unique(), late.sum())
    events.loc[late, "country"] = np.array(["uk", "fr", "de"])[(events.user_id[late] + 1) % 3]
    changed, found = run(events)
    assert not torch.equal(original.data.users.features.tokens, changed.data.users.features.tokens)
    assert all(map(torch.equal, wanted, found))


@pytest.mark.parametrize("table", ["none", "undated", "dated"])
@pytest.mark.slow
def test_on_short_lived_items_the_verdict_holds_for_the_next_window(table):
    events, items = short_lived(63, per_day=4, events_per_day=600, n_users=2500)
    early, born = events.timestamp <= day(60), items[items.published < day(60)]
    tables = {"none": None, "undated": born.drop(columns="published"), "dated": born}
    model = train(events[early], tables[table], config={"ranker": {**TINY["ranker"], "candidates": 100}}, repeats=False)
    assert model.model.schema.launch_column == ("published" if table == "dated" else None)
    outcome = model.evaluate(events[~early])
    # An item table keeps the items that come later off the lists, until it is updated too.
    for segment in (NOT_RENEWED, *[EVERYBODY] * (table == "none")):
        assert model.verdict.segment(segment)[0].ndcg == pytest.approx(outcome.segment(segment)[0].ndcg, rel=0.15)


def catalogue_at(data, time):
    known = data.as_of(Cutoff.at_time(data.log, time.value // 1000))
    return set(data.items.ids.ids(known.items.in_catalogue.nonzero().flatten()).to_pylist())


def test_a_launch_date_offers_an_item_before_its_first_event():
    events, items = short_lived(30)
    extra = pd.DataFrame({"item_id": [1, 2, 3], "topic": "a", "published": day([10.5, 25.5, -400])})
    items, sold = pd.concat([items, extra]), set(events.item_id[events.timestamp <= day(20.5)])
    assert (
        catalogue_at(read(events, items), day(20.5))
        == set(items.item_id[items.published.between(day(2.01), day(20.5))]) | sold
    )
    assert catalogue_at(read(events, items.drop(columns="published")), day(20.5)) == sold
    # With no time of day, that day's items may have come after the cut-off.
    assert catalogue_at(read(events, items.assign(published=items.published.dt.floor("D"))), day(20.5)) <= sold | set(
        items.item_id[items.published < day(20)]
    )
    for other in (items.published + pd.Timedelta(days=2), items.published - pd.Timedelta(days=9)):
        assert read(events, items.assign(published=other)).schema.launch_column is None


def test_a_date_that_records_later_events_is_no_feature():
    events, items = short_lived(30)
    items = items.assign(last_sold=items.item_id.map(events.groupby("item_id").timestamp.max()))
    users = events.groupby("user_id").timestamp.agg(signed_up="min", updated_at="max").reset_index()
    data = read(events, items.assign(expires=items.published + pd.Timedelta(days=2)), users)
    assert data.schema.item_features.names == ["expires", "published", "topic"] and "last_sold" in data.items.attributes
    assert data.schema.users.features.names == ["signed_up"]
    assert set(data.findings.unused_columns) == {"last_sold", "updated_at"}
    assert "last_sold" in read(events, items, item_features={"last_sold": "date"}).schema.item_features.names


def test_a_warm_start_sees_order_lines_as_they_were(shop, monkeypatch):
    lines = shop.events.merge(shop.items[["item_id", "price", "brand"]]).sort_values("timestamp")
    first, second, third = lines.iloc[:-900], lines.iloc[-900:-600], lines.iloc[-600:]
    model, snapshots = train(first), []
    model.update(second.assign(price=second.price + 1000))
    monkeypatch.setattr(
        "recsys.training.folds.build_pipeline", lambda *given: snapshots.append(given[0]) or build_pipeline(*given)
    )
    third = third.assign(price=third.price + 2000, brand=third.brand.mask(third.item_id < "P005", "a new brand"))
    recsys.train(third, start_from=model, verbose=False)
    everything = pd.concat([first, second.assign(price=second.price + 1000), third])
    assert len({snapshot.clock.now for snapshot in snapshots}) > 1
    for snapshot in snapshots:
        known = everything[everything.timestamp <= pd.Timestamp(int(snapshot.data.log.time.max()), unit="us")]
        wanted, items = known.groupby("item_id").price.last(), snapshot.data.items
        assert (
            items.attributes["price"].take(items.ids.rows(pa.array(wanted.index)).numpy()).to_pylist()
            == wanted.tolist()
        )
