"""Files as people really have them."""

import gzip
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from conftest import BRIEF, train
from processes import run
from test_data import read, tiny

import recsys
from recsys.ingest.numbers import to_numbers
from recsys.ingest.times import format_time, to_times
from recsys.signals.popularity import Popularity


def text(table, **options):
    return table.to_csv(**{"index": False, **options})


def dated(form):
    return lambda table: text(table, date_format=form).encode()


def timed(change):
    return lambda table: text(
        table.assign(timestamp=change(table.timestamp)) if "timestamp" in table else table
    ).encode()


def workbook(table, **options):
    table.to_excel(content := io.BytesIO(), index=False, **options)
    return content.getvalue()


def parts(table):
    third = len(table) // 3
    return {
        "day1.csv": text(table[:third]).encode(),
        "day2.csv.gz": gzip.compress(
            text(table[third : 2 * third].iloc[:, ::-1].rename(columns=str.upper), sep=";").encode()
        ),
        "day10.jsonl": table[2 * third :].to_json(orient="records", lines=True, date_format="iso").encode(),
        "_SUCCESS": b"",
    }


def double_colons(table, header=True):
    return text(table, sep="\x1f", header=header, quotechar="\x02").replace("\x1f", "::").encode()


FORMS = {
    "commas.csv": lambda table: text(table).encode(),
    "semicolons and decimal commas.csv": lambda table: text(table, sep=";", decimal=",").encode(),
    "tabs.txt": lambda table: text(table, sep="\t").encode(),
    "double colons.dat": double_colons,
    "no header.dat": lambda table: double_colons(table, header=False),
    "utf-8 with a mark.csv": lambda table: text(table).encode("utf-8-sig"),
    "utf-16.csv": lambda table: text(table, sep="\t").encode("utf-16"),
    "windows.CSV": lambda table: text(table, lineterminator="\r\n").encode("cp1252"),
    "headers in words.csv": lambda table: text(
        table.rename(columns=lambda name: f" {name.replace('_', ' ').title()} ")
    ).encode(),
    "blank rows.csv": lambda table: text(table).replace("\n", "\n\n  \n,,\n", 9).encode(),
    "a title.csv": lambda table: f"Sales, by item\n\n{text(table)}".encode(),
    "a padded title.csv": lambda table: f"Item{',' * (table.shape[1] - 1)}\n{text(table)}".encode(),
    "quoted line breaks.csv": lambda table: text(table.replace(" ", "\n", regex=True)).encode(),
    "all quoted, with spaces.csv": lambda table: text(table, quoting=1).replace('","', '", "').encode(),
    "a saved index.csv": lambda table: text(table, index=True).encode(),
    "whole numbers with a point.csv": lambda table: text(table.astype({table.columns[0]: float})).encode(),
    "gzip.csv.gz": lambda table: gzip.compress(text(table).encode()),
    "zstd.csv.zst": lambda table: pa.compress(text(table).encode(), "zstd", asbytes=True),
    "lines.jsonl": lambda table: table.to_json(orient="records", lines=True, date_format="iso").encode(),
    "array.json": lambda table: table.to_json(orient="records", date_format="epoch").encode(),
    "workbook.xlsx": workbook,
    "workbook below blank rows.xlsx": lambda table: workbook(table, startrow=2, startcol=1),
    "daily parts": parts,
    "zones.csv": timed(lambda times: times.dt.tz_localize("UTC").dt.tz_convert("America/New_York")),
    "seconds.csv": timed(lambda times: times.astype("datetime64[s]").astype(int)),
    "nanoseconds.csv": timed(lambda times: times.astype("datetime64[ns]").astype(int)),
    "spreadsheet days.csv": timed(lambda times: (times - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)),
    "day first.csv": dated("%d.%m.%Y %H:%M:%S"),
    "month first, two-digit years.csv": dated("%m/%d/%y %I:%M:%S %p"),
    "month names.csv": dated("%d %b %Y %H:%M:%S"),
}


@pytest.fixture(scope="module")
def clean(shop):
    events = shop.events.iloc[::8].assign(
        item_id=lambda rows: rows.item_id.str[1:].astype(int), rating=[4.5, 1, 3] * 226 + [5, 5]
    )
    items = shop.items.assign(item_id=range(150), title=shop.items.title.str.replace("kettle", "théière, à café £"))
    return events.reset_index(drop=True), items.drop(columns="brand")


@pytest.fixture(scope="module")
def wanted(clean):
    return train(*clean, config=BRIEF).recommend(["1", "2", "nobody"], titles=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("ignore:.*epoch.*deprecated")
def test_every_form_gives_the_same_recommendations(clean, wanted, tmp_path, form):
    paths, names = [tmp_path / f"{role} {form}" for role in ("events", "items")], {}
    for table, path, role in zip(clean, paths, ("events", "items"), strict=True):
        content, names[role] = FORMS[form](table), list(table.columns)
        if isinstance(content, dict):
            path.mkdir()
        for name, part in content.items() if isinstance(content, dict) else [("", content)]:
            (path / name).write_bytes(part)
    rows = train(*paths, config=BRIEF | {"data": {"headers": names if "no header" in form else {}}}).recommend(
        ["1", "2", "nobody"], titles=True
    )
    rows = rows.assign(item_id=rows.item_id.astype(int), title=rows.title.str.replace("\n", " "))
    pd.testing.assert_frame_equal(rows, wanted, check_exact=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"1::0120735::9::1363245118\n", "--header events=user_id,item_id,rating,timestamp"),
        (b"user_id,item_id,timestamp\n1,a,12/1/2010 8:26\n1,b,12/2/2010 8:26\n", "--date-order month-first"),
        (b"user_id,item_id,timestamp\n1,a,24-05-13\n1,b,24-05-14\n", "year-first"),
        (b"user_id,item_id,timestamp\n1,a,13/01/2024\n1,b,01/13/2024\n", "do not settle"),
        (b"user_id,item_id,timestamp\n1,a,1715609100000\n1,b,1715609100000\n1,c,1715609100\n", "not in the unit"),
        (b"user_id,item_id,timestamp\n1,a,2024-01-01\n2,b", "a row has 2 fields and the header has 3"),
        (b'user_id,item_id,note\n1,a,"oops\n2,b,x\n3,c,y\n', "never closed"),
        (b'user_id;item_id;weight\n1;a;"1,234"\n', "decimal_mark"),
        (b"user_id,item_id\n1.23457E+11,a\n", "lost digits"),
        (b"user_id,item_id\n" + b"guest,a\n" * 30 + b"1,a\n2,b\n" * 9, '--missing-id "user_id=guest"'),
        (b"user_id,item_id\n" + b"0,a\n" * 60 + b"1,a\n2,b\n" * 9, r'user_id = \["0"\]'),
        (b"user_id,item_id,note\n1,a," + b"x" * 1_000_001, "the limit is 1,000,000"),
        (b"user_id,item_id," + b",".join(b"c%d" % at for at in range(2000)) + b"\n", "the limit is 2,000"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_ambiguous_or_broken_file_is_refused_with_its_remedy(tmp_path, content, message):
    (tmp_path / "events.csv").write_bytes(content)
    with pytest.raises(recsys.InputError, match=message):
        read(tmp_path / "events.csv")


def test_an_id_that_is_missing_for_users_is_still_an_item(tmp_path):
    (tmp_path / "events.csv").write_text("user_id,item_id\n" + "0,a\n" * 60 + "1,0\n")
    found = run("inspect", "events.csv", "--missing-id", "user_id=0", cwd=tmp_path).stdout
    assert "60 more events count toward popularity" in found and "dropped" not in found
    assert len(read(tmp_path / "events.csv", missing_ids={"user_id": ()}).log) == 61


@pytest.mark.parametrize("id", ["a|b", "a;b", "a::b", "a b"])
def test_a_single_column_has_no_separator(tmp_path, id):
    (tmp_path / "items.csv").write_text(f"item_id\n{id}1\n{id}2\n{id}3\n")
    assert read(tiny(item_id=[f"{id}1"]), tmp_path / "items.csv").items.ids.keys[-1] == f"{id}3".encode()


def test_a_central_european_code_page_is_a_setting(tmp_path):
    (tmp_path / "events.csv").write_bytes("user_id,item_id\n1,łódź\n".encode("cp1250"))
    assert read(tmp_path / "events.csv", code_page="cp1250").items.ids.keys.tolist() == ["łódź".encode()]


@pytest.mark.parametrize(
    ("written", "numbers"),
    [
        (["1.234,5", "12", "1.000"], [1234.5, 12, 1000]),
        (["1,234.5", "1,000", "$2"], [1234.5, 1000, 2]),
        (["1\u00a0234,5 €", "0,125", "\u22123"], [1234.5, 0.125, -3]),
        (["1.234", "NULL", "-", "inf", "#DIV/0!", "1e3"], [1.234, *[np.nan] * 4, 1000]),
    ],
)
def test_numbers_in_usual_forms(written, numbers):
    np.testing.assert_array_equal(to_numbers(pa.array(written), "here", None), numbers)


def test_a_stored_date_order_is_never_swapped_to_fit():
    with pytest.raises(recsys.InputError, match="read as month-first"):
        to_times(pa.array(["13/05/2024 10:00"]), "here", "month-first")
    assert format_time(to_times(pa.array(["24-05-13"]), "here", "year-first")[0][0].as_py()) == "2024-05-13 00:00:00"


def test_ids_with_a_point_stay_apart_where_it_is_part_of_them():
    assert read(tiny(item_id=["1", "1.0", "1.1"])).items.ids.keys.tolist() == [b"1", b"1.0", b"1.1"]


def test_rows_without_a_user_fall_to_their_session_or_to_popularity():
    rows = [("5", "s0", "a"), (None, "5", "b"), (None, "s1", "c"), *[("guest", None, "d")] * 30, ("6", None, None)]
    model = train(
        pd.DataFrame(rows, columns=["user_id", "session_id", "item_id"]),
        config={"data": {"missing_ids": {"user_id": ["guest"]}}},
    )
    data = model.model.data
    assert data.users.ids.keys.tolist() == [b"5", b"s1", b"session-5"] and data.findings.dropped_rows == {
        "no item_id": 1
    }
    assert len(data.log) == 3 and data.items.ids.keys[model.model.snapshot.statistics[Popularity].trending[0]] == b"d"


def test_odd_feature_values_are_counted_and_contacts_are_not_stored(shop, tmp_path):
    items = shop.items.astype({"price": str}).assign(seller=["sales@maker.example", "x"] + ["y"] * 148)
    items.loc[:4, "price"] = ["NULL", "-", "inf", "1e300", ""]
    users = shop.users.assign(Email="someone@mail.example", mobile_no=7_700_900_123, note="+44 7700 900123")
    model = train(shop.events.head(1500), pd.concat([items, items.head(2)]), users, BRIEF)
    findings = model.model.data.findings
    assert findings.odd_values["price"] == "4 missing or unreadable, 1 extreme"
    assert findings.dropped_rows == {"copies of another item's row": 2} and set(findings.unused_columns) == {
        "Email",
        "mobile_no",
        "note",
    }
    assert np.isfinite(model.recommend(1, k=150).score).all()
    model.save(tmp_path)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b".example" not in stored and b"900123" not in stored


def test_order_lines_yield_features_with_their_latest_values(shop):
    lines = shop.events.merge(shop.items).merge(shop.users).sort_values("timestamp", ignore_index=True)
    lines = lines.assign(
        order=lines.user_id * 1000 + lines.timestamp.dt.day_of_year, serial=lines.index, status="shipped"
    )
    last = lines.index[lines.item_id == "P000"][-2:]
    lines.loc[last, "price"], lines.loc[last[1], "status"] = [0.25, np.nan], "Cancelled"
    model = train(lines.sample(frac=1, random_state=0), config=BRIEF)
    schema = model.model.schema
    assert schema.item_features.names == ["brand", "department", "price", "title"]
    assert schema.users.features.names == ["age", "interest"] and set(model.model.data.findings.unused_columns) == {
        "order",
        "serial",
    }
    assert int((model.model.log.grade == 0).sum()) == 1

    def cheap():
        return model.recommend("nobody", where="price<1").item_id.tolist()

    assert cheap() == ["P000"]
    for days, wanted in ((-30, ["P000"]), (30, [])):  # a late row does not bring its price
        model.update(lines.loc[last[:1]].assign(price=9, timestamp=lines.timestamp[last[0]] + pd.Timedelta(days=days)))
        assert cheap() == wanted


@pytest.mark.slow
def test_a_bot_with_a_million_events_makes_no_trend(shop):
    bot = pd.DataFrame(
        {
            "user_id": 9999,
            "item_id": "P149",
            "timestamp": shop.events.timestamp.sample(10**6, replace=True, random_state=0),
        }
    )
    model = train(pd.concat([shop.events, bot]), shop.items, config=BRIEF)
    assert not model.model.schema.repeats and "P149" not in set(model.recommend("nobody").item_id)
    assert len(model.recommend(9999)) == 10


def test_inspect_writes_settings_that_change_nothing(clean, tmp_path):
    for table, name in zip(clean, ("events", "items"), strict=True):
        (tmp_path / f"{name}.dat").write_bytes(double_colons(table, header=name == "items"))
    files, header = ("events.dat", "--items", "items.dat"), ("--header", "events=user_id,item_id,timestamp,rating")
    found = run("inspect", *files, *header, "--write-config", "recsys.toml", cwd=tmp_path).stdout
    assert all(
        words in found for words in ("separated by '::'", "price (number)", "100.0% of the events", "from 2025-01-01")
    )
    assert run("inspect", *files, "--config", "recsys.toml", cwd=tmp_path).stdout == found
    settings = tmp_path / "recsys.toml"
    settings.write_text(settings.read_text().replace('price = "number"', 'price = "ignore"'), "utf-16")
    rows = json.loads(run("inspect", *files, "--config", settings, "--format", "json", cwd=tmp_path).stdout)
    assert {"topic": "unused", "value": "price (ignored in the settings)"} in rows


def test_a_rating_of_a_later_file_is_graded_as_in_training():
    model = train(tiny(rating=[1, 5, 8, 10]))
    model.update(tiny(rating=[3, 3]).assign(user_id=2))
    assert torch.equal(model.model.log.grade[4:], torch.zeros(2))
