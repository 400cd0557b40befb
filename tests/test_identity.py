"""Logging in keeps the session: in training, in an update, and live."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import slow, train
from processes import run
from serving import serving
from test_data import read

import recsys

# A shared laptop: Ann browses and logs in, then Bob does, and then somebody browses on. Ann also has a phone.
STORY = [
    (None, "laptop", "P001"),
    ("ann", "laptop", "P002"),
    (None, "laptop", "P003"),
    ("bob", "laptop", None),
    (None, "laptop", "P004"),
    (None, "phone", "P005"),
    ("ann", "phone", "P006"),
    (None, "stranger", "P007"),
]
ROWS = pd.DataFrame(STORY, columns=["user_id", "session_id", "item_id"]).assign(
    timestamp=[f"2025-05-01 10:0{minute}:00" for minute in range(len(STORY))]
)
HISTORIES = {"ann": ["P001", "P002", "P005", "P006"], "bob": ["P003"], "laptop": ["P004"], "stranger": ["P007"]}


def histories(data):
    users, items = data.users.ids.text(data.log.user).to_pylist(), data.items.ids.text(data.log.item).to_pylist()
    found = pd.Series(items).groupby(users).agg(list).to_dict()
    return {user: items for user, items in found.items() if not user.isdigit()}


def hidden(rows):
    return sorted({f"P00{at}" for at in range(1, 8)} - set(pd.DataFrame(rows).item_id))


@pytest.mark.parametrize("timed", [True, False])
def test_training_gives_a_sessions_earlier_events_to_whoever_logs_in(timed):
    data = read(ROWS.sample(frac=1, random_state=0) if timed else ROWS.drop(columns="timestamp"))
    assert histories(data) == HISTORIES and len(data.users.ids) == 4


def test_a_login_to_a_placeholder_session_takes_nothing():
    assert histories(read(ROWS.replace({"laptop": "undefined"})))["ann"] == ["P002", "P005", "P006"]


def test_without_timestamps_one_file_of_logins_is_not_taken_for_another(shop):
    model, rows = train(shop.events.head(300)[["user_id", "item_id"]], shop.items), ROWS.drop(columns="timestamp")
    model.update(rows.iloc[[0, 5]])
    for user, session in (("ann", "laptop"), ("bob", "phone")):
        model.update(pd.DataFrame({"user_id": [user], "session_id": [session], "item_id": [None]}))
    assert histories(model.model.data) == {"ann": ["P001"], "bob": ["P005"]}


def test_user_ids_stay_integers_where_every_session_is_logged_in_to():
    rows = pd.DataFrame(
        {"user_id": pd.array([None, 7, 8], "Int64"), "session_id": ["a", "a", "b"], "item_id": [1, 2, 3]}
    )
    assert read(rows).users.ids.type == "int64"


@pytest.mark.parametrize("timed", [True, False])
def test_updates_in_any_pieces_give_what_training_does(shop, timed):
    log, rows = (table if timed else table.drop(columns="timestamp") for table in (shop.events.head(300), ROWS))
    trained = train(log, shop.items).model
    for size in (1, 2, 3, 8):
        model = recsys.Recommender(trained)
        for start in range(0, len(rows), size):
            model.update(rows.iloc[start : start + size])
        assert histories(model.model.data) == HISTORIES
        assert not timed or model.update(rows[rows.user_id.isna()]).events == 0  # an export that overlaps


def test_random_logins_match_a_plain_search():
    random = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"session_id": random.choice(list("abcdefghijklmnopqrst"), 400), "item_id": random.permutation(400)}
    )
    rows["user_id"] = np.where(random.random(400) < 0.15, random.choice(["u1", "u2", "u3"], 400), None)
    rows["timestamp"] = 10**9 + np.arange(400)
    wanted = rows.groupby("session_id").user_id.bfill().fillna(rows.session_id)
    assert histories(read(rows)) == rows.item_id.astype(str).groupby(wanted).agg(list).to_dict()


def post(client, rows):
    events = [{name: value for name, value in row.items() if pd.notna(value)} for row in rows.to_dict("records")]
    assert client.post("/events", json=events).json()["stored"] == len(rows)


@pytest.mark.parametrize("n_updated", [0, slow(1), 3, slow(8)])
def test_live_logins_keep_the_session_in_every_interface(work, n_updated):
    """The first rows have reached the model through an update, and the rest lie in the journal."""
    model = recsys.load(work / "model").model
    users = replace(model.users, ids=replace(model.users.ids, type="string"))  # or `score` would leave names out
    model = recsys.Recommender(model.with_tables(replace(model.data, users=users)))
    model.update(ROWS.head(n_updated))
    model.save(work / "model")
    wanted = [
        ({"user_id": "ann"}, HISTORIES["ann"]),
        ({"user_id": "bob"}, ["P003"]),
        ({"session_id": "phone"}, HISTORIES["ann"]),
        ({"session_id": "laptop"}, ["P003", "P004"]),
        ({"session_id": "stranger"}, ["P007"]),
        ({"user_id": "bob", "session_id": "stranger"}, ["P003", "P007"]),
        ({"session_id": "ann"}, []),  # a session's id is no way to a user's list
    ]
    with serving(work) as (client, _):
        post(client, ROWS.iloc[n_updated:])
        for body, items in wanted:
            assert hidden(client.post("/recommend", json=body | {"k": 200}).json()["items"]) == items, body
    printed = json.loads(run("recommend", "--session", "phone", "-k", 200, "--format", "json", cwd=work).stdout)
    assert (
        hidden(printed) == HISTORIES["ann"]
        and printed[0]["user_id"] == "ann"
        and "new_user" not in printed[0]["source"]
    )
    for _ in ("from the journal", "after an update"):
        run("score", "--output", "out.parquet", "-k", 200, cwd=work)
        lists = pd.read_parquet(work / "out.parquet").astype({"user_id": str})
        found = {user: hidden(rows) for user, rows in lists.groupby("user_id") if not user.isdigit()}
        assert found == {user: items for user, items in HISTORIES.items() if user != "laptop"}
        run("update", cwd=work)
    assert hidden(recsys.load(work / "model").recommend(session="laptop", k=200)) == ["P003", "P004"]


def test_forgetting_a_user_forgets_their_sessions_in_every_version_and_the_journal(work):
    rows = ROWS.replace({"phone": "secret-phone", "laptop": "shared"})
    model = recsys.load(work / "model")
    model.update(rows.iloc[5:6])  # this version never learns whose phone it is
    model.save(work / "model")
    with serving(work) as (client, _):
        post(client, pd.concat([rows.iloc[5:], rows.iloc[5:6].assign(timestamp="2025-05-02")]))
    (work / "people.csv").write_text("user_id\nann\n")
    assert "1 forgotten" in run("update", "--forget-users", "people.csv", cwd=work).stdout
    stored = b"".join(path.read_bytes() for path in (work / "model").rglob("*") if path.is_file())
    assert b"secret-phone" not in stored and b"stranger" in stored
    model = recsys.load(work / "model")
    assert histories(model.model.data) == {"stranger": ["P007"]} and not len(model.model.data.logins.user)


def test_a_history_may_carry_kinds_ratings_and_times(work, recommender, shop):
    entries = [
        "P001",
        {"item_id": "P002", "event_type": "view"},
        {"item_id": "P003", "event_type": "dislike"},
        {"item_id": "P004", "event_type": "impression"},
        {"item_id": "P005", "event_type": "refund", "timestamp": "2025-04-02"},
        {"item_id": "P005", "event_type": "purchase", "timestamp": 1743465600},  # the day before
    ]
    wanted = {"auto": ["P001", "P003"], "hide": ["P001", "P002", "P003", "P005"], "show": ["P003"]}
    with serving(work) as (client, _):
        for seen, items in wanted.items():
            assert hidden(recommender.recommend(history=entries, k=200, seen=seen)) == items
            assert (
                hidden(client.post("/recommend", json={"history": entries, "k": 200, "seen": seen}).json()["items"])
                == items
            )
    rated = train(shop.events.head(500).assign(rating=lambda rows: 1 + rows.index % 5), shop.items)
    stars = [{"item_id": "P001", "rating": 1}, {"item_id": "P002", "rating": 5}]
    assert hidden(rated.recommend(history=stars, k=200, seen="show")) == ["P001"]
    for bad, message in (
        (stars, "without ratings"),
        ([{"item_id": "P001", "type": "view"}], 'takes no "type"'),
        ([{"rating": None}], "blank"),
    ):
        with pytest.raises(recsys.InputError, match=message):
            recommender.recommend(history=bad)
