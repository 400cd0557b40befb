"""Reading tables, and guarantee 3: ids come back as they went in."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from conftest import train

import recsys
from recsys.config import Config, DataConfig
from recsys.data.prepare import read_dataset
from recsys.data.splits import plan_windows
from recsys.ingest.times import DAY, format_time, to_times
from recsys.parsing import parse

TRICKY = ["007", "7", "NA", str(2**53 + 1), "null", 'é,"x', "=1+1"]


def read(events, items=None, users=None, **settings):
    return read_dataset(events, items, users, DataConfig(**settings), seed=0)


def tiny(**columns):
    size = len(next(iter(columns.values()))) if columns else 4
    return pd.DataFrame({"user_id": [1] * size, "item_id": range(size), **columns})


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".parquet", ".jsonl"])
def test_tricky_ids_stay_distinct_and_come_back(tmp_path, suffix):
    events, path = pd.DataFrame({"user_id": TRICKY, "item_id": TRICKY}), tmp_path / f"events{suffix}"
    writers = {".parquet": events.to_parquet, ".jsonl": lambda to: events.to_json(to, orient="records", lines=True)}
    writers.get(suffix, lambda to: events.to_csv(to, index=False))(path)
    train(path).save(tmp_path / "model")
    rows = recsys.load(tmp_path / "model").recommend(TRICKY)
    assert rows.groupby("user_id").item_id.agg(set).to_dict() == {user: set(TRICKY) - {user} for user in TRICKY}
    assert not rows.source.str.contains("new").any()


def test_integer_ids_stay_integers_and_join_text():
    big = 2**53 + 1
    events = pd.DataFrame({"user_id": [big, big - 1], "item_id": ["7", str(big)]})
    rows = train(events, pd.DataFrame({"item_id": [7, big]})).recommend([big, big - 1])
    assert rows[["user_id", "item_id"]].to_numpy().tolist() == [[big, big], [big - 1, 7]]


def test_integer_ids_stay_integers_until_the_catalogue_has_text(tmp_path):
    model = train(
        pd.DataFrame({"user_id": [1, 1, 2], "item_id": ["!fee", "7", "8"]}), pd.DataFrame({"item_id": [7, 8]})
    )
    model.update(pd.DataFrame({"user_id": [1], "item_id": ["postage"]}))
    model.save(tmp_path)
    assert recsys.load(tmp_path).recommend(1).item_id.tolist() == [8]
    model.update(items=pd.DataFrame({"item_id": ["postage"]}))
    assert model.recommend(1).item_id.tolist() == ["8"]


def test_a_longer_id_does_not_match_its_prefix():
    ids = read(tiny(item_id=["ab", "cd"])).items.ids
    assert ids.rows(pa.array(["abc", "ab", "a", "", None, "zz"])).tolist() == [-1, 0, -1, -1, -1, -1]


def test_floats_are_ids_only_while_they_are_exact():
    data = read(tiny(user_id=[17850.0, np.nan]), users=pd.DataFrame({"user_id": ["17850"]}))
    assert data.users.ids.keys.tolist() == [b"17850"] and len(data.store.anonymous.log) == 1
    with pytest.raises(recsys.InputError, match="lost digits"):
        read(tiny(user_id=[2.0**53, 1.0]))


def test_feature_types_are_inferred_alike_from_csv_and_parquet(tmp_path):
    size = 40
    items = pd.DataFrame(
        {
            "item_id": range(size),
            "price": np.linspace(0.1, 9, size).round(2),
            "brand_id": np.arange(size) % 3,
            "colour": ["dark red", "blue"] * 20,
            "released": pd.date_range("2020-01-01", periods=size),
            "tags": [["a", "b"], ["b"]] * 20,
            "title": [f"the tale of {number}" for number in range(size)],
            "serial": [f"x{number}" for number in range(size)],
            "seller": ["a@b.example", "c@d.example"] * 20,
        }
    )
    items.assign(tags=items.tags.str.join("|")).to_csv(tmp_path / "items.csv", index=False)
    typed, text = read(tiny(), items), read(tiny(), tmp_path / "items.csv")
    kinds = {feature.name: feature.type for feature in typed.schema.item_features.features}
    assert kinds == {
        "brand_id": "category",
        "colour": "category",
        "price": "number",
        "released": "date",
        "tags": "list",
        "title": "text",
    }
    assert set(typed.findings.unused_columns) == {"serial", "seller"}
    assert typed.schema == text.schema
    assert all(map(torch.equal, typed.items.features.leaves(), text.items.features.leaves()))


def test_a_code_is_the_same_category_as_a_float_or_as_text():
    numbers, text = (
        read(tiny(), tiny(brand_id=codes).drop(columns="user_id")) for codes in ([7, 7, None], ["7.0", "7", ""])
    )
    assert numbers.schema == text.schema and numbers.schema.item_features.features[0].vocabulary == ("7",)


def test_missing_and_absurd_values_stay_finite():
    data = read(tiny(), pd.DataFrame({"item_id": range(6), "price": [1, 2, 3, np.nan, np.inf, 1e300]}))
    assert torch.allclose(data.items.features.weights.sum(dim=1), torch.ones(6))
    assert data.items.features.tokens[3:5, 0].tolist() == [0, 0]


@pytest.mark.parametrize(
    "value",
    [
        "2024-05-13 14:05:00",
        "2024-05-13T16:05:00+02:00",
        "13/05/2024 14:05",
        "5/13/24 2:05 PM",
        "1715609100",
        1715609100000,
        1715609100 * 10**9,
    ],
)
def test_times_in_usual_forms(value):
    assert format_time(to_times(pa.array([value]), "here", None)[0][0].as_py()) == "2024-05-13 14:05:00"


def test_ambiguous_dates_are_refused_until_settled():
    events = tiny(timestamp=["01/02/2024", "03/02/2024"])
    with pytest.raises(recsys.InputError, match="date_order"):
        read(events)
    assert format_time(int(read(events, date_order="day-first").log.time[1])) == "2024-02-03 00:00:00"


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("rating", [1, 2, 4, 5]),
        ("quantity", [-2, 0, 1, 9]),
        ("event_type", ["return", "remove_from_cart", "view", "purchase"]),
    ],
)
def test_returns_and_low_ratings_are_not_likes(column, values):
    log = read(tiny(**{column: values})).log
    assert log.item[log.grade > 0].tolist() == [2, 3] and log.grade[-2] <= log.grade[-1] == 1


def test_row_order_is_the_history_without_timestamps():
    assert read(pd.DataFrame({"user_id": [2, 1, 2, 2], "item_id": [3, 0, 1, 2]})).log.item.tolist() == [0, 3, 1, 2]


def test_events_outside_the_catalogue_are_history_only():
    model = train(
        pd.DataFrame({"user_id": [1, 1, 2], "item_id": ["gone", "a", "b"]}), pd.DataFrame({"item_id": list("abc")})
    )
    assert set(model.recommend(2).item_id) == {"a", "c"}


def test_no_cut_off_splits_a_basket(shop):
    log = (data := read(shop.events.assign(timestamp=shop.events.timestamp.dt.floor("3D")))).log
    _, windows = plan_windows(log, timed=True)
    assert len(windows) > 2
    for window in windows:
        users = window.users()
        assert data.as_of(window.cutoff).log.time.max() <= window.clock.now
        assert window.clock.now < log.histories(users, window.cutoff.lengths[users]).time.min()


@pytest.mark.parametrize(
    ("events", "items", "message"),
    [
        ("absent.csv", None, "no file absent.csv"),
        (tiny().head(0), None, "has no rows"),
        (tiny(), tiny().head(0), "has no rows"),
        (tiny().drop(columns="item_id"), None, "--column item_id=NAME"),
        (tiny().rename(columns={"item_id": "movieId"}).assign(product_id=1), None, "could be item_id"),
        (tiny(), pd.DataFrame({"item_id": ["00", "01"]}), "Only 0 of the 4 events"),
        (tiny(), pd.DataFrame({"item_id": [0, 1, 1], "price": [1, 2, 3]}), 'conflicting rows for item_id "1"'),
        (tiny(timestamp=["2024-01-01", "soon"]), None, '"soon" is not a time'),
        (tiny(rating=["4", "good"]), None, '"good" is not a number'),
        (tiny(quantity=[0, -1]), None, "counts as a like"),
        (tiny(item_id=[None, None]), None, "no usable rows"),
    ],
)
def test_bad_tables_are_named(events, items, message):
    with pytest.raises(recsys.InputError, match=message):
        read(events, items)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tower": {"widht": 8}}, 'Did you mean "width"'),
        ({"tower": {"width": "big"}}, "tower.width must be a whole number"),
        ({"ranker": {"dnn": [0]}}, "ranker.dnn must be at least 1, not 0"),
        ({"ranker": {"dien": True}}, "ranker.dien must be a whole number"),
        ({"ranker": {"can": [4, 4]}}, "ranker.can"),
        ({"tower": {"dropout": float("nan")}}, "tower.dropout must be at"),
        ({"tower": {"width": 12}}, "^tower.width must be a multiple of 8"),
        ({"rules": {"where": "price>0"}}, "rules.where must be a list"),
        ({"rules": {"exclude_items": [1.10]}}, "rules.exclude_items must be text"),
        ({"data": {"repeats": "no"}}, "data.repeats must be true or false"),
        ({"data": {"item_features": {"year": "numbr"}}}, 'Did you mean "number"'),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(recsys.InputError, match=message):
        parse(Config, settings)


def test_ids_and_fractions_may_be_written_as_integers():
    config = parse(Config, {"rules": {"only_items": [7, "007"]}, "index": {"recall": 1}})
    assert config.rules.only_items == ("7", "007") and isinstance(config.index.recall, float)


def test_a_short_busy_funnel_is_cut_into_whole_days():
    log = read(tiny(timestamp=10**9 + np.arange(8 * 24 + 1) * 3600)).log
    assert plan_windows(log, timed=True)[0].horizon < DAY / 2
    clock, windows = plan_windows(log, timed=True, whole_days=True)
    assert clock.horizon == DAY and [(clock.now - window.clock.now) / DAY for window in windows] == [4, 3, 2, 1]
