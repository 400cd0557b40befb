"""The HTTP API."""

import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from processes import run
from serving import serving, until

import recsys
from recsys.bundle.folder import ModelFolder
from recsys.bundle.journal import Journal
from recsys.server import batcher


@pytest.fixture(scope="module")
def client(saved, tmp_path_factory):
    with serving(shutil.copytree(saved, tmp_path_factory.mktemp("served") / "work")) as (client, _):
        yield client


def rows(client, path, **body):
    answer = client.post(path, json=body)
    assert answer.status_code == 200, answer.text
    return pd.DataFrame(answer.json()["items"])


def assert_same(found, wanted):
    pd.testing.assert_frame_equal(found[wanted.columns], wanted, check_dtype=False, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, ""),
        ({"k": 25, "where": ["price<30"], "max_per": {"brand": 3}}, "-k 25 --where price<30 --max-per brand=3"),
        ({"rerank": False, "at": "2025-06-01"}, "--no-rerank --at 2025-06-01"),
        ({"history": ["P001", "P007"], "features": {"age": 30}}, "--history P001,P007 --feature age=30"),
    ],
)
def test_the_command_line_python_and_http_agree(client, recommender, saved, options, words):
    wanted = recommender.recommend(7, titles=True, **options)
    printed = run("recommend", "--user", 7, "--format", "json", *words.split(), cwd=saved).stdout
    assert_same(pd.DataFrame(json.loads(printed)), wanted)
    assert_same(rows(client, "/recommend", user_id=7, **options), wanted)


def test_the_other_routes_agree_with_python(client, recommender):
    assert_same(rows(client, "/recommend", user_ids=["3", "nobody"]), recommender.recommend(["3", "nobody"]))
    assert_same(rows(client, "/similar", item_id="P001", k=4), recommender.similar("P001", 4))
    pairs = [{"user_id": 2, "item_id": "P001"}, {"user_id": 1, "item_id": "ghost"}]
    assert_same(rows(client, "/predict", pairs=pairs), recommender.predict(pd.DataFrame(pairs)))
    reasons = rows(client, "/recommend", user_id=7, explain=True).reasons[0]
    assert reasons[0]["name"] == recommender.recommend(7, explain=True).reasons[0][0]["name"]
    assert rows(client, "/recommend", user_id=7, only_items=[]).empty and rows(client, "/recommend", user_ids=[]).empty
    assert "1 of the 1 items" in client.post("/recommend", json={"exclude_items": ["ghost"]}).json()["notes"][0]
    assert client.get("/health").json()["data_age_seconds"] == pytest.approx(recommender.data_age, abs=60)
    assert set(client.get("/openapi.json").json()["paths"]) >= {"/recommend", "/similar", "/predict", "/events"}


def test_requests_are_batched_and_a_bad_one_fails_alone(client, recommender):
    users = [*range(1, 60), 7, " ", "7", "nobody"]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda user: client.post("/recommend", json={"user_id": user}), users))
    for user, answer in zip(users, answers, strict=True):
        assert answer.status_code == (422 if user == " " else 200)
        if user != " ":
            assert_same(pd.DataFrame(answer.json()["items"]), recommender.recommend(user))
    metrics = dict(line.rsplit(" ", 1) for line in client.get("/metrics").text.splitlines() if line[0] != "#")
    assert float(metrics["recsys_batch_users_sum"]) > float(metrics["recsys_batch_users_count"])
    assert float(metrics['recsys_requests_total{route="/recommend",status="200"}']) >= 62


@pytest.mark.parametrize(
    ("path", "request_", "status", "message"),
    [
        ("/recommend", {"json": {"k": 1001}}, 422, "k:"),
        ("/recommend", {"json": {"user": 1}}, 422, "user:"),
        ("/recommend", {"json": {"user_ids": [1] * 1001}}, 422, "at most 1000"),
        ("/recommend", {"json": {"only_items": "items.parquet"}}, 422, "only_items:"),
        ("/recommend", {"json": {"where": "prise<3"}}, 422, "Did you mean"),
        ("/recommend", {"json": {"at": "soon"}}, 422, "not a time"),
        ("/recommend", {"json": {"history": ["x" * 500] * 3000}}, 413, "bytes"),
        (
            "/recommend",
            {"content": iter([b" " * 2**19] * 3), "headers": {"content-type": "application/json"}},
            413,
            "bytes",
        ),
        ("/recommend", {"content": b"{", "headers": {"content-type": "application/json"}}, 422, "JSON"),
        (
            "/recommend",
            {"content": b'{"user_id": "\\ud800"}', "headers": {"content-type": "application/json"}},
            422,
            "user_id",
        ),
        (
            "/events",
            {"content": b'{"user_id": 1, "item_id": 2}', "headers": {"content-type": "text/plain"}},
            415,
            "JSON",
        ),
        ("/events", {"json": [{"user_id": 1, "item_id": " "}]}, 422, "None was stored"),
        ("/events", {"json": [{"item_id": "P001"}, {"item_id": "P001", "timestamp": "soon"}]}, 422, "not a time"),
        ("/events", {"json": {"user_id": 1, "item_id": "P001", "rating": 1}}, 422, "without ratings"),
        ("/events", {"json": [], "headers": {"origin": "http://other.test"}}, 403, "Another site"),
        ("/events", {"json": [], "headers": {"origin": "null"}}, 403, "Another site"),
        ("/recommend", {"json": {}, "headers": {"sec-fetch-site": "same-site"}}, 403, "Another site"),
        (
            "/recommend",
            {"json": {}, "headers": {"host": "other.test", "origin": "http://other.test"}},
            403,
            "localhost",
        ),
    ],
)
def test_refusals(client, path, request_, status, message):
    answer = client.post(path, **request_)
    assert answer.status_code == status and message in answer.json()["error"]
    assert "access-control-allow-origin" not in answer.headers


def test_an_api_key_guards_all_that_the_model_holds(work):
    with serving(work, RECSYS_API_KEY="a-key-for-this-test") as (client, _):
        for headers in ({}, {"authorization": "Bearer another"}):
            assert client.post("/recommend", json={}, headers=headers).status_code == 401
            for path in ("/metrics", "/explore/users", "/explore/history?user=1", "/explore/model"):
                assert client.get(path, headers=headers).status_code == 401
        assert client.get("/health").json() == {"status": "ok"} and client.get("/").status_code == 200
        assert client.post("/recommend", json={}, headers={"authorization": "Bearer a-key-for-this-test"}).is_success


def test_overload_is_refused_and_not_queued(monkeypatch):
    monkeypatch.setattr(batcher, "MAX_WAITING", 5)

    async def flood():
        queue = batcher.Batcher(lambda jobs: [2 * job for job in jobs])
        return await asyncio.gather(*map(queue.ask, range(8)), return_exceptions=True), await queue.ask(9)

    answers, afterwards = asyncio.run(flood())
    assert answers[:5] == [0, 2, 4, 6, 8] and afterwards == 18
    assert all(isinstance(answer, batcher.OverloadedError) for answer in answers[5:])


def test_an_event_changes_the_next_list_everywhere_and_counts_once(work, recommender):
    first = recommender.recommend(7).item_id[0]
    event = {"user_id": 7, "item_id": first, "event_id": "e1", "timestamp": "2025-05-01T10:00:00.25Z"}
    with serving(work) as (client, _):
        for body in (event, {"events": [event, {"session_id": "s1", "item_id": "P003"}, {"item_id": "P004"}]}):
            assert client.post("/events", json=body).is_success
        live = rows(client, "/recommend", user_id=7)
        assert first not in set(live.item_id) and "new_user" not in rows(client, "/recommend", user_id="s1").source[0]
    assert_same(live, recsys.load(work / "model").recommend(7))
    pd.DataFrame([event]).drop(columns="event_id").to_csv(work / "export.csv", index=False)
    assert "3 added" in run("update", "--events", "export.csv", cwd=work).stdout
    assert "0 added" in run("update", cwd=work).stdout.splitlines()[0]
    run("rollback", cwd=work)
    assert_same(live, recsys.load(work / "model").recommend(7))


def test_a_killed_server_has_lost_no_acknowledged_event(work):
    acknowledged = []
    with serving(work) as (client, server), ThreadPoolExecutor(8) as pool:

        def send(number):
            if client.post("/events", json={"user_id": f"u{number}", "item_id": "P001"}).is_success:
                acknowledged.append(f"u{number}")
            if len(acknowledged) >= 100:
                server.process.kill()

        for number in range(300):
            pool.submit(send, number)
    assert 100 <= len(acknowledged) < 300
    assert set(acknowledged) <= set(Journal(work / "model").read(0)["user_id"].to_pylist())
    assert not (work / "model" / "journal.sqlite").stat().st_mode & 0o077


def test_new_versions_are_picked_up_with_no_failed_request_and_a_damaged_one_is_not(work):
    folder, stop, statuses = work / "model", threading.Event(), []
    model = recsys.load(folder)
    with serving(work) as (client, _), ThreadPoolExecutor(3) as pool:

        def ask():
            while not stop.is_set():
                statuses.append(client.post("/recommend", json={"user_id": 7}).status_code)

        askers = [pool.submit(ask) for _ in range(3)]
        try:
            for day in range(1, 11):
                model.update(pd.DataFrame({"user_id": [7], "item_id": "P001", "timestamp": f"2025-05-{day:02}"}))
                good = model.save(folder)
                until(lambda good=good: client.get("/health").json()["model"] == good)
            model.update(remove_items=["P002"])
            damaged = shutil.copytree(folder, work / "next")
            model.save(damaged)
            shutil.copytree(damaged / "generations", folder / "generations", dirs_exist_ok=True)
            for path in ModelFolder(damaged).open(ModelFolder(damaged).current(), True)[1].values():
                (folder / "files" / path.name).write_bytes(b"")  # also those that the served version was read from
            (damaged / "recsys-model.json").replace(folder / "recsys-model.json")
            assert "damaged" in until(lambda: client.get("/health").json()["problem"])
            assert client.post("/recommend", json={"user_id": 8}).json()["model"] == good
        finally:
            stop.set()
        assert [asker.result() for asker in askers] == [None] * 3
    assert set(statuses) == {200}
