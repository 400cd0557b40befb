"""A log that is longer than memory: sorted on disk, counted in shards, and updated without a recount."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import BRIEF, train

import recsys
from recsys.api.summary import what_was_read
from recsys.bundle import parts
from recsys.bundle.folder import ModelFolder
from recsys.config import DataConfig
from recsys.data import dating, growth
from recsys.data.prepare import read_dataset
from recsys.data.splits import Cutoff
from recsys.data.synthetic_funnel import make_funnel
from recsys.device import CPU
from recsys.errors import InputError
from recsys.ingest.reading import read_table
from recsys.signals.conversion_rates import ConversionRates
from recsys.signals.covisitation import Covisitation, ToGoal
from recsys.signals.dormancy import Dormancy
from recsys.signals.popularity import Popularity
from recsys.signals.statistics import Observations
from recsys.signals.tower import TowerSignals
from recsys.signals.trends import Trends
from recsys.tensors import spill


@pytest.fixture(scope="module")
def funnel():
    """With guests, and with sessions that are logged in to later."""
    shop, random = make_funnel(250, 40, 2000), np.random.default_rng(0)
    events = shop.events.astype({"user_id": "Int64"}).sort_values("timestamp", kind="stable", ignore_index=True)
    events["session_id"] = ("s" + events.user_id.astype(str)).where(events.user_id % 5 == 0)
    is_anonymous = random.random(len(events)) < np.where(events.session_id.isna(), 0.1, 0.9)
    return dataclasses.replace(shop, events=events.assign(user_id=events.user_id.mask(is_anonymous)))


def read(events, items=None, **settings):
    return read_dataset(events, items, None, DataConfig(**settings), 0)


def assert_equal(ours, theirs):
    torch.testing.assert_close(list(ours.leaves()), list(theirs.leaves()), atol=0, rtol=0)


@pytest.mark.parametrize("form", ["events.parquet", "events.csv", "untimed.parquet"])
def test_a_log_that_is_sorted_on_disk_is_the_same(funnel, form, tmp_path, monkeypatch):
    events = funnel.events.sample(frac=1, random_state=0).drop(columns=["timestamp"] * ("untimed" in form))
    (events.to_csv if form.endswith("csv") else events.to_parquet)(tmp_path / form, index=False)
    if form == "events.parquet":
        for at in range(0, len(events), 400):
            (tmp_path / "parts").mkdir(exist_ok=True)
            events[at : at + 400].to_parquet(tmp_path / "parts" / f"{at}.parquet")
    in_memory = read(tmp_path / form)
    monkeypatch.setattr(spill, "ROWS_IN_MEMORY", 500)
    on_disk = read(tmp_path / form)
    assert form != "events.parquet" or len(read(tmp_path / "parts").events) == len(in_memory.events)
    assert spill._mappings and len(in_memory.store.anonymous.log) > 500
    spill.release_memory()
    assert_equal(on_disk.store, in_memory.store)


def test_a_cut_off_on_disk_knows_what_one_in_memory_does(funnel, monkeypatch):
    data = read(funnel.events)
    cutoff = Cutoff.at_time(data.log, time := int(data.log.time.median()))
    in_memory = data.store.as_of(cutoff)
    assert len(in_memory) == sum((stored.log.time <= time).sum() for stored in data.store.all)
    monkeypatch.setattr(spill, "ROWS_IN_MEMORY", 300)
    assert_equal(data.store.as_of(cutoff), in_memory)


def test_a_scratch_folder_that_cannot_be_written_is_named(funnel, monkeypatch, tmp_path):
    monkeypatch.setattr(spill, "ROWS_IN_MEMORY", 500)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(recsys.RetryableError, match="TMPDIR"):
        read(funnel.events)


def test_counting_in_shards_gives_what_one_count_does(funnel, monkeypatch):
    def tables(data):
        data = dataclasses.replace(
            data, schema=dataclasses.replace(data.schema, repeats=True, turnover=dating.Turnover(1, 1))
        )
        observed = Observations(data, dataclasses.replace(growth.clock_of(data), horizon=10**12), 0, CPU)
        counted = [
            kind.count(observed) for kind in (Covisitation, ToGoal, ConversionRates, Dormancy, TowerSignals, Trends)
        ]
        return [list(entry.leaves()) for entry in counted], Popularity.count(observed).signals

    at_once = tables(read(funnel.events, funnel.items))
    monkeypatch.setattr(spill, "ROWS_IN_MEMORY", 1500)
    torch.testing.assert_close(
        tables(read(funnel.events, funnel.items, sample_events=1000)), at_once, atol=1e-3, rtol=1e-3
    )


def test_the_samples_of_a_log_hold_each_history_once(funnel):
    data = read(funnel.events, sample_events=3000)
    samples = [data.sample(turn).store for turn in range(-(-len(data.events) // 3000))]
    assert 1500 < len(samples[0]) < 4500 and sum(map(len, samples)) == len(data.events)
    assert torch.equal(torch.stack([sample.sizes for sample in samples]).amax(dim=0), data.store.sizes)


def test_a_long_log_ends_where_its_latest_times_say(monkeypatch):
    times = torch.from_numpy(np.random.default_rng(0).integers(10**15, 10**15 + 10**13, 1_200_000))
    stragglers, future = times.max() + 10**14 + torch.arange(5) * 10**12, torch.full((300_000,), 10**17)
    timeline = dating.Timeline.of(times, stragglers, future)
    assert timeline.n_earlier > 900_000 and timeline.end() == times.max()
    assert timeline.plus(times[:1000] % 10**9 + times.max()).end() > times.max()


@pytest.mark.parametrize("timed", [True, False])
def test_a_store_that_grows_in_segments_equals_one_that_is_merged_each_time(funnel, timed, monkeypatch):
    events = funnel.events.drop(columns=[] if timed else ["timestamp"])
    segmented = merged = read(events[:3000])
    for start in range(3000, len(events), step := len(events) // 4):
        export = read_table(events[start - 200 : start + step], "events", merged.schema.settings)
        segmented, merged = (
            growth.with_events(data, growth.later_events(data, export), 0) for data in (segmented, merged)
        )
        merged = merged.with_store(merged.store)
        users = torch.randint(-1, len(merged.users.ids), (40,), generator=torch.Generator().manual_seed(start))
        assert_equal(segmented.events.of_users(users), merged.store.of_users(users).without_anonymous())
        assert len(segmented.events) == len(merged.store) and torch.equal(segmented.events.lengths, merged.log.lengths)
        assert not timed or torch.equal(*(data.events.timeline.times.sort().values for data in (segmented, merged)))
        assert list(what_was_read(segmented)) == list(what_was_read(merged))
    assert len(segmented.events.base) <= 3000 and (not timed or len(merged.store) == len(read(events).store))
    monkeypatch.setattr(spill, "ROWS_IN_MEMORY", 700)
    assert_equal(segmented.store.without_anonymous(), merged.store.without_anonymous())
    assert torch.equal(*(data.store.anonymous.log.item.sort().values for data in (segmented, merged)))


def test_an_event_id_is_known_again_under_another_user(shop):
    events = shop.events.assign(event_id=range(len(shop.events)))
    data = read(events[:-20])
    for export, n_events in ((events[-30:-10], -10), (events[-40:].assign(user_id=77_777), 0)):
        data = growth.with_events(data, growth.later_events(data, read_table(export, "events", DataConfig())), 0)
        assert len(data.events) == len(events) + n_events


@pytest.fixture(scope="module")
def long_model(shop, tmp_path_factory):
    """Trained in shards on all but the last 300 events, with an approximate index."""
    config = BRIEF | {"data": {"sample_events": 4000}, "index": {"exact_up_to": 0, "recall": 0.5}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spill, "ROWS_IN_MEMORY", 2500)
        recommender = train(shop.events[:-300], shop.items, shop.users, config)
        patch.setattr(parts, "LEAST_PATCHED_BYTES", 1)
        recommender.save(folder := tmp_path_factory.mktemp("long"))
    assert "events.interactions.details.id.length.npy" in stored_files(folder)
    return folder


@pytest.fixture
def long_work(long_model, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "LEAST_PATCHED_BYTES", 1)
    return shutil.copytree(long_model, tmp_path / "model")


def stored_files(folder):
    return {part: file.name for part, file in ModelFolder(folder).manifest(ModelFolder(folder).current())[1].items()}


def test_a_model_of_a_long_log_knows_every_user(long_model, shop):
    recommender, events = recsys.load(long_model), shop.events[:-300]
    assert len(recommender.model.log) == len(events)
    assert recommender.model.snapshot.statistics[Popularity].n_users.sum() == len(events)
    assert recommender.model.networks.id_rows.in_tower.sum() == events.item_id.nunique()
    lists = recommender.recommend(shop.users.user_id)
    assert len(lists) == 10 * len(shop.users) and not len(lists.merge(events))


def test_a_small_update_puts_off_the_recount_and_keeps_most_files(long_work, shop):
    recommender, before = recsys.load(long_work), stored_files(long_work)
    launched = shop.items[:1].assign(item_id="launched")
    later = shop.events[-300:-240].copy()
    later.iloc[:5, later.columns.get_loc("item_id")], later.iloc[-1, 0] = "launched", 9999
    assert recommender.update(later, launched).events == 60
    recommender.save(long_work)
    after = stored_files(long_work)
    for part in (
        "events.interactions.log.item.npy",
        "items.vectors.npy",
        "users.features.tokens.npy",
        "item_tower.safetensors",
    ):
        assert after[part] == before[part]

    reloaded, users = recsys.load(long_work), [*later.user_id.unique(), 1, 2]
    pd.testing.assert_frame_equal(lists := reloaded.recommend(users), recommender.recommend(users))
    assert not len(lists.merge(later)) and reloaded.update(later).events == 0
    assert reloaded.model.index.facts.kind == "approximate" and reloaded.model.index.index.size() == len(shop.items) + 1

    put_off = reloaded.model
    reloaded.build_index()
    assert put_off.data.events.n_added == 60 and reloaded.model.data.events.n_added == 0
    ours, exact = (model.snapshot.statistics for model in (put_off, reloaded.model))
    torch.testing.assert_close(ours[Popularity].signals, exact[Popularity].signals, atol=1e-3, rtol=1e-3)
    assert set(ours[Covisitation].neighbours[-1].tolist()) == set(exact[Covisitation].neighbours[-1].tolist())
    assert put_off.index.vectors[-1] @ reloaded.model.index.vectors[-1] > 0.95


def test_no_more_than_a_fiftieth_of_the_events_wait_for_a_recount(long_work, shop):
    recommender, waiting = recsys.load(long_work), []
    for start in range(-300, -50, 50):
        recommender.update(shop.events[start : start + 50])
        recommender.save(long_work)
        waiting.append(recsys.load(long_work).model.data.events.n_added)
    assert waiting == [50, 100, 0, 50, 100]


def test_an_erasure_leaves_nobody_under_a_patch(long_work, shop):
    recommender = recsys.load(long_work)
    recommender.update(shop.events[-300:-280].assign(user_id="someone-to-forget"))
    recommender.save(long_work)
    assert any(b"someone-to-forget" in path.read_bytes() for path in (long_work / "files").iterdir())
    recommender.update(forget_users=["someone-to-forget"])
    recommender.save(long_work)
    assert not any(b"someone-to-forget" in path.read_bytes() for path in (long_work / "files").iterdir())


def test_damage_does_not_pass_into_a_new_file(long_work, shop, monkeypatch):
    monkeypatch.setattr("recsys.bundle.folder.QUICK_CHECK_BYTES", 0)
    path = long_work / "files" / stored_files(long_work)["events.interactions.log.time.npy"]
    path.write_bytes(path.read_bytes()[:-8] + b"\1" + path.read_bytes()[-7:])
    recommender = recsys.load(long_work, verify=False)
    recommender.update(shop.events[-300:])
    with pytest.raises(InputError, match="checksum"):
        recommender.save(long_work)


@pytest.mark.parametrize("kind", ["f4", "S3", "?", "i8"])
def test_a_patched_array_is_the_array(kind):
    random = np.random.default_rng(0)
    old = random.integers(2, size=(400, 3)).astype(kind)
    new = np.concatenate([old, old[:7]])
    new[random.integers(400, size=30), 1] = np.array(0).astype(kind)
    rows = parts._other_rows(old, new)
    assert 7 < len(rows) <= 37 and np.array_equal(parts._patched(old.copy(), rows, new[rows]), new)
    assert parts._other_rows(old, old[::-1]) is None and parts._other_rows(old, old[:-1]) is None
