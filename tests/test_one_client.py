"""No one client stops the server, and /health tells when it is unfit."""

import json
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import serving, until
from test_server import assert_same, rows

import recsys
from recsys.bundle.journal import Journal

LARGE = {"user_ids": list(range(1, 1001)), "k": 100}


def signal_helper(server, name):
    return not subprocess.run(["pkill", f"-{name}", "-P", str(server.process.pid), "-f", "recsys.child"]).returncode


@pytest.mark.skipif(not shutil.which("pkill"), reason="needs pkill")
def test_a_costly_request_delays_no_small_one_and_gets_the_same_answer(work):
    bot = [{"user_id": "8", "item_id": f"P{at % 50:03}", "timestamp": "2025-05-01"} for at in range(5000)]
    Journal(work / "model").append([*bot, {"user_id": "7", "item_id": "P001", "timestamp": "2025-05-01"}])
    model, many = recsys.load(work / "model"), [f"P{row:03}" for row in range(100)] * 50
    with serving(work) as (client, server), ThreadPoolExecutor(1) as pool:
        assert_same(rows(client, "/recommend", user_id=8), model.recommend(8))
        assert signal_helper(server, "CONT")  # that was costly too
        assert_same(rows(client, "/recommend", user_id=7, only_items=many), model.recommend(7, only_items=many))
        refused = client.post("/recommend", json={"only_items": many, "k": 0})
        assert (refused.status_code, refused.json()["error"][:2]) == (422, "k:")
        assert signal_helper(server, "STOP")
        costly = pool.submit(client.post, "/recommend", json=LARGE)
        assert len(rows(client, "/recommend", user_id=7)) == 10 and not costly.done()
        assert signal_helper(server, "KILL") and costly.result().status_code == 503
        model.update(remove_items="P002")
        model.save(work / "model")
        until(lambda: client.get("/health").json()["model"] == model.id)
        assert_same(rows(client, "/recommend", user_ids=[7, 8], k=400), model.recommend([7, 8], k=400))


def connected(client):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect((client.base_url.host, client.base_url.port))
    return connection


def test_idle_connections_are_closed_and_sigterm_does_not_wait_for_one_that_never_reads(work):
    with (
        serving(work) as (client, server),
        connected(client) as silent,
        connected(client) as slow,
        connected(client) as deaf,
    ):
        slow.sendall(b"GET /health HTTP/1.1\r\nHo")
        body = json.dumps(LARGE).encode()
        head = b"POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        deaf.sendall(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
        assert silent.recv(1) == slow.recv(1) == b"" and deaf.recv(12) == b"HTTP/1.1 200"
        started = time.monotonic()
        server.process.terminate()
        server.process.join(60)
        assert not server.process.is_alive() and time.monotonic() - started < 9


def test_health_fails_while_there_is_nothing_to_list_or_the_newest_version_cannot_be_used(work):
    folder, model = work / "model", recsys.load(work / "model")
    with serving(work) as (client, _):

        def health(status):
            return until(lambda: (answer := client.get("/health")).status_code == status and answer.json())

        model.configure({"rules": {"where": ["price<0"]}})
        model.save(folder, force=True)
        assert "no item" in health(503)["problem"]
        model.configure({"rules": {}})
        model.save(folder)
        assert health(200)["problem"] is None
        (folder / "recsys-model.json").write_text("{}")
        assert health(503)["status"] == "failing" and len(rows(client, "/recommend", user_id=7)) == 10
