"""What could be misread stops the run, with the options that settle it; and each of those does."""

import re

import numpy as np
import pandas as pd
import pytest
from processes import run
from test_data import read
from test_exports import happened, passing

import recsys
from recsys.data import growth
from recsys.ingest.keyed import KeyedTable
from recsys.ingest.reading import read_table

ROWS = 240


def log(**columns):
    random = np.random.default_rng(0)
    drawn = {name: random.choice(values, ROWS) for name, values in columns.items()}
    return pd.DataFrame({"user_id": np.arange(ROWS) // 8, "item_id": random.integers(1, 25, ROWS), **drawn})


LOOKALIKES = [
    ("rating", "score", [10, 55, 90, 100]),
    ("rating", "x7", [1, 2, 3, 4, 5]),
    ("label", "was_liked", [0, 1]),
    ("label", "x7", ["true", "false"]),
    ("label", "clicks", [0, 0, 1, 3]),
    ("timestamp", "x7", ["2024-06-01 10:00", "2024-06-02 10:00"]),
    ("timestamp", "seen", [1717200000, 1717300000]),
    ("event_type", "x7", ["view", "purchase", "refund"]),
    ("event_type", "type", ["gaze", "ponder", "return"]),
    ("weight", "units_sold", [1, 2, -1]),
]


@pytest.mark.parametrize(("role", "name", "values"), LOOKALIKES)
def test_a_column_that_looks_like_a_role_is_asked_about(role, name, values):
    events = log(**{name: values})
    with pytest.raises(recsys.InputError, match=f'--column "{role}={name}".*--column {role}=$'):
        read(events)
    assert read(events, columns={role: name}).schema.columns[role] == name
    assert name in read(events, columns={role: ""}).findings.unused_columns
    assert read(events, columns={"context": name}).schema.context.columns


def test_other_columns_raise_no_question():
    events = log(position=range(1, 11), month=range(1, 13), device=["phone", "desk"], price=[1.99, 5.0, 10.0])
    of_items = {
        "avg_rating": events.item_id % 5 + 1,
        "is_sale": events.item_id % 2,
        "added": 1717200000 + events.item_id,
    }
    assert read(events.assign(**of_items, is_member=events.user_id % 2)).schema.columns.keys() == {"user_id", "item_id"}
    assert read(log(event_type=["view", "buy"], is_mobile=[0, 1]))


def test_a_role_that_does_not_fit_its_values_is_asked_about():
    with pytest.raises(recsys.InputError, match="the item's own rating"):
        read(log().assign(rating=lambda rows: rows.item_id % 5 + 1))
    with pytest.raises(recsys.InputError, match='"event_type=what"'):
        read(log(status=["ok", "late"], what=["view", "buy"]))


def test_the_person_behind_sessions_is_asked_about():
    events = log().rename(columns={"user_id": "session_id"})
    with pytest.raises(recsys.InputError, match='"user_id=loyalty_no"'):
        read(events.assign(loyalty_no=events.session_id // 3))
    assert len(read(events.assign(personId=events.session_id // 3)).users.ids) == 10


def rejected(data):
    return round(float((data.log.grade == 0).float().mean()), 1)


def test_not_rated_is_no_dislike():
    assert rejected(read(log(rating=[-1, -1, 1, 8, 10]))) == 0.2
    assert rejected(read(log(rating=[-1, 1, 1]))) == 0.3
    with pytest.raises(recsys.InputError, match=r"--rating-scale=1,10.*--rating-scale=0,10"):
        read(events := log(rating=[0, 0, 1, 8, 10]))
    assert [rejected(read(events, rating_scale=scale)) for scale in ((1, 10), (0, 10))] == pytest.approx(
        [0.2, 0.6], abs=0.11
    )


@pytest.mark.parametrize(
    ("values", "role"), [([1, 1, 1, 2], "weight"), ([0, 0, 0, 1], "label"), ([1, 3, 5, 99], "weight")]
)
def test_ratings_that_would_mostly_be_dislikes_are_asked_about(values, role):
    with pytest.raises(recsys.InputError, match=f'--column "{role}=rating"'):
        read(events := log(rating=values))
    assert rejected(read(events, columns={role: "rating"})) == 0


def test_one_refusal_has_every_question_and_its_options_settle_them(tmp_path):
    events = log(day=["01/02/2024", "03/04/2024"], score=[1, 3, 5]).rename(columns={"item_id": "thing_no"})
    events.assign(user_id=events.user_id.astype(str).where(events.user_id > 9, "guest")).to_csv(
        tmp_path / "e.csv", index=False
    )
    (tmp_path / "i.csv").write_text("".join(f"{at},Thing {at}\n" for at in range(25)) + "25\n")
    refusal = run("inspect", "e.csv", "--items", "i.csv", cwd=tmp_path, code=2).stderr
    assert refusal.startswith("error: 7 things must be settled"), refusal
    questions = re.split(r"\n\d\. ", refusal)[1:]
    options = [re.search(r'(--[a-z-]+) "?([\w=,-]+)', question).groups() for question in questions]
    run("inspect", "e.csv", "--items", "i.csv", *sum(options, ()), cwd=tmp_path)


def test_an_export_that_gains_a_rating_is_not_read_as_likes():
    data = read(log(note=["a", "b"]))
    later = read_table(log(note=["a", "b"], stars=[1, 5]), "events", data.schema.settings)
    with pytest.raises(recsys.InputError, match='new column "stars"'):
        growth.checked_export(data, later, force=False)


@pytest.mark.parametrize(
    ("suffix", "damaged"),
    [
        ("csv", ["1,a", "1,a,2024-06-01,5,x", "1,a,yesterday,5", "1,a,2024-06-01,five", "1,1.11111E+12,2024-06-01,5"]),
        ("jsonl", ['{"user_id": 1, "item', "[1]", '{"user_id": 1, "item_id": "a", "timestamp": "soon", "rating": 5}']),
    ],
)
def test_damaged_rows_are_dropped_and_counted_only_on_request(tmp_path, suffix, damaged):
    events, path = log(timestamp=["2024-06-01", "2024-06-02"], rating=[4, 5]), tmp_path / f"events.{suffix}"
    text = events.to_csv(index=False) if suffix == "csv" else events.to_json(orient="records", lines=True)
    for row in damaged:
        path.write_text(text + row)
        with pytest.raises(recsys.InputError):
            read(path)
    path.write_text(text + "\n".join(damaged))
    with pytest.raises(recsys.InputError, match=f"--skip-bad-rows {len(damaged)}"):
        read(path, skip_bad_rows=len(damaged) - 1)
    data = read(path, skip_bad_rows=len(damaged))
    assert data.findings.dropped_rows == {"damaged": len(damaged)} and happened(data) == happened(read(events))


def test_an_id_that_lost_digits_may_be_declared_missing():
    events = pd.DataFrame({"user_id": 1, "item_id": ["a", "1.11111E+12"]})
    assert read(events, missing_ids={"item_id": ("1.11111E+12",)}).findings.dropped_rows == {"no item_id": 1}


@pytest.mark.parametrize(
    ("values", "is_list"),
    [
        (["Bold, Calm", "Calm", "Odd,Bold"], True),
        (["Bold; Calm, quiet", "Calm, quiet", "Odd;Bold"], True),
        (["Bold, Inc.", "Calm, Inc.", "Odd"], False),
        (["Bold, France", "Calm, France", "Odd, Peru"], False),
    ],
)
def test_a_comma_makes_a_list_where_its_parts_recur(values, is_list):
    items = pd.DataFrame({"item_id": range(30), "mood": values * 10})
    data = read(log(), items)
    assert (data.schema.items.column("mood").type == "list") == is_list
    assert len(passing(data, "mood not in Bold")) == (10 if is_list else 30)


@pytest.mark.parametrize(("first", "n_passing"), [(["Bold", "Calm"], 0), (["Bold", "Food, Drink"], 1)])
def test_a_later_files_commas_separate_unless_the_first_had_them_within_entries(first, n_passing):
    data = read(log(), pd.DataFrame({"item_id": range(30), "mood": [first] * 30}))
    later = KeyedTable.read(pd.DataFrame({"item_id": [1], "mood": ["Odd, Bold"]}), "item_id", data.schema.settings)
    assert len(passing(growth.with_items(data, later), "mood not in Bold")) == n_passing


def test_only_real_sales_describe_an_item_and_no_name_describes_a_user():
    events = log().assign(
        timestamp=1717200000 + np.arange(ROWS), quantity=1, price=lambda rows: rows.item_id * (rows.item_id > 1)
    )
    events = events.assign(customer_name="Buyer " + (events.user_id % 9).astype(str), plan_name=events.user_id % 3)
    adjustments = {
        "user_id": [None, None, 3, 4],
        "item_id": [2, 99, 3, 4],
        "quantity": [5, 5, -1, 1],
        "price": [0, 0, 0.5, 0],
    }
    data = read(pd.concat([events, pd.DataFrame(adjustments).assign(timestamp=1717300000)]))
    assert passing(data, "price<1") == ["1"] and data.schema.users.features.names == ["plan_name"]
