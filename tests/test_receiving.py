"""What /events says that it has stored is what an update adds, and no request can block the journal."""

import shutil
from random import Random

import pandas as pd
from serving import serving, until

import recsys
from recsys.bundle.journal import Journal, as_table
from recsys.server.bodies import NewEvents
from recsys.server.events import store_events


def test_each_answer_is_what_an_update_adds(work):
    model = recsys.load(work / "model")
    model.update(forget_users=9)
    model.save(work / "model")
    timed = {"user_id": 1, "item_id": "P001", "timestamp": "2025-05-01T10:00:00Z"}
    order = [{"user_id": 2, "item_id": item, "event_id": "o1"} for item in ("P001", "P002", "P003")]
    requests = [  # and how many are stored, held already and dropped
        ([timed], (1, 0, 0)),
        ([timed | {"timestamp": 1746093600}], (0, 1, 0)),
        ([timed, timed], (1, 1, 0)),  # two in one basket
        (order, (3, 0, 0)),
        (order[1:], (0, 2, 0)),
        ([order[0] | {"event_id": "o2"}] * 2, (1, 0, 1)),
        ([{"user_id": 3, "item_id": "P004", "timestamp": ""}, {"user_id": 3}], (1, 0, 1)),
        ([{"item_id": "P004", "event_type": "impression"}], (0, 0, 1)),
        ([timed | {"user_id": 9}] + [timed | {"user_id": 5}] * 499, (499, 0, 1)),  # for the helper process
        ([timed | {"user_id": 9}, {"user_id": 9, "session_id": "theirs"}], (0, 0, 2)),
        *(
            ([{"user_id": 4, "item_id": "P005", "event_type": f"t{part}x{at}"} for at in range(150)], (150, 0, 0))
            for part in "ab"
        ),
    ]
    with serving(work) as (client, _):
        for events, wanted in requests:
            answer = client.post("/events", json=events).raise_for_status().json()
            assert (answer["stored"], answer["held_already"], answer["dropped"]) == wanted, events
        until(lambda: client.get("/health").json()["live_events"] == 806)
    export = pd.DataFrame(order).assign(timestamp="2025-05-02")
    assert recsys.load(work / "model").update(export).events == 806


def test_requests_that_wait_together_get_the_answers_that_each_would_get_alone(work):
    model, random = recsys.load(work / "model"), Random(0)
    model.update(forget_users=9)
    model.save(work / "model")
    together, alone = model, recsys.load(shutil.copytree(work / "model", work / "copy"))
    usual = {"user_id": [1, "2"], "item_id": ["P001", "P002"], "timestamp": ["2025-05-01 10:00", 1746093600]}
    odd = {
        "user_id": [9, None, "null"],
        "item_id": ["unknown", None, " "],
        "timestamp": ["13/01/2025", "02/01/2025", 1746093600000, "2025-13-45 10:00", "2099-01-01 10:00"],
        "event_id": ["a", "b"],
        "session_id": ["s"],
        "rating": [5],
    }
    for _ in range(30):
        events = [{name: random.choice(values) for name, values in usual.items()} for _ in range(8)]
        for event in random.sample(events, random.randrange(4)):
            name = random.choice(list(odd))
            event[name] = random.choice(odd[name])
        bodies = [NewEvents(events=[event]) for event in events]
        assert list(map(repr, store_events(together, bodies))) == [
            repr(*store_events(alone, [body])) for body in bodies
        ]
    assert together.origin.journal.read(0) == alone.origin.journal.read(0)


def test_an_export_that_was_appended_to_itself_counts_once(work, shop):
    later = shop.events.tail(60).assign(timestamp=pd.Timestamp("2025-05-02"))
    change = recsys.load(work / "model").update(pd.concat([later, later]))
    assert (change.events, change.dropped_rows) == (60, {"the export holds every row twice": 60})
    assert recsys.load(work / "model").update(pd.concat([later, later[2:]])).events == 118


def test_the_journal_gives_back_the_text_that_it_got(tmp_path):
    rows = [{"item_id": "007", "day": "2025-05-01", "timestamp": "2025-05-01 10:00:00"}, {"item_id": 'a"\né'}]
    Journal(tmp_path).append(rows)
    assert Journal(tmp_path).read(0) == as_table(rows)
