"""The server needs no update to know what is hot."""

import pandas as pd
import pytest
from conftest import train
from processes import run
from serving import serving, until

import recsys
from recsys.bundle.journal import Journal


def burst(item, shop, count=150):
    time = shop.events.timestamp.max() + pd.Timedelta(minutes=1)
    return [{"user_id": f"reader{at}", "item_id": item, "timestamp": str(time)} for at in range(count)]


def listed(client, **body):
    return [row["item_id"] for row in client.post("/recommend", json=body).raise_for_status().json()["items"]]


def post(client, events):
    wanted = client.get("/health").json()["live_events"] + len(events)
    answer = client.post("/events", json=events).raise_for_status().json()
    until(lambda: client.get("/health").json()["live_events"] == wanted)
    return answer


def test_a_burst_moves_everybodys_list_in_every_interface(work, shop):
    item = shop.events.item_id.value_counts().index[-1]
    with serving(work) as (client, _):
        assert item not in listed(client)
        assert (
            "150 events are dated far"
            in post(client, [row | {"timestamp": "2099-01-01"} for row in burst(item, shop)])["notes"][0]
        )
        post(client, [row | {"user_id": "one bot"} for row in burst(item, shop)])
        assert item not in listed(client)
        post(client, burst(item, shop))
        assert item in listed(client, k=3)
        wanted = listed(client, user_id=7)
    run("score", "--output", "lists.parquet", cwd=work)
    assert pd.read_parquet(work / "lists.parquet").query("user_id == 7").item_id.tolist() == wanted
    assert recsys.load(work / "model").recommend(7).item_id.tolist() == wanted
    lines = run("recommend", "--user", 7, "--format", "csv", cwd=work).stdout.splitlines()
    assert [line.split(",")[1].strip('"') for line in lines[1:]] == wanted


@pytest.mark.parametrize("index", [{}, {"exact_up_to": 0}])
def test_where_the_log_is_the_catalogue_a_new_item_is_listed_at_once(shop, tmp_path, index):
    events = shop.events.assign(item_id=shop.events.item_id.str[1:].astype(int) + 1)
    train(events, config={"index": index}).save(tmp_path / "model")
    with serving(tmp_path) as (client, _):
        assert post(client, burst(900, shop) + burst("no number", shop, 5))["notes"] == []
        assert 900 in listed(client, k=3) and 900 not in listed(client, user_id="reader3", k=200)
        assert client.get("/explore/history", params={"user": "reader3"}).json()["items"][0]["item_id"] == "900"
        # The journal grows between the shards of one night.
        run("score", "--output", "lists", "--shard", "1/2", cwd=tmp_path)
        post(client, burst(901, shop))
    run("score", "--output", "lists", "--shard", "2/2", cwd=tmp_path)
    assert (tmp_path / "lists" / "_SUCCESS").exists()
    assert {900, 901} <= set(pd.read_parquet(tmp_path / "lists").item_id)


def test_only_the_latest_events_count_however_they_were_read(work, shop, monkeypatch):
    monkeypatch.setattr("recsys.api.live_engine.LIVE_EVENTS", 100)
    following, items = recsys.load(work / "model"), shop.events.item_id.value_counts().index[-3:]
    for item in items:
        Journal(work / "model").append(burst(item, shop, 100))
        assert set(following.recommend(k=5).item_id) & set(items) == {item}
    pd.testing.assert_frame_equal(following.recommend([1, 2]), recsys.load(work / "model").recommend([1, 2]))
