"""Nightly scoring: shards, resuming, the record, S3 and Ray."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
from conftest import slow
from processes import can_unshare, run, start
from test_lists import assert_same_lists

import recsys

MANY_PARTS = ("-k", 4000)  # a part is sized by k, however few items there are


def ordered(path):
    return pd.read_parquet(path).sort_values(["user_id", "rank"], ignore_index=True)


def record(path):
    return json.loads((path / "_SUCCESS").read_text())


def test_the_record_of_a_run(work, recommender):
    pd.DataFrame({"user_id": [1, 2, 3, 9999]}).to_csv(work / "ask.csv", index=False)
    done = run(
        "score", "--output", "out", "--users", "ask.csv", "--where", "price<30", "--max-age", "1h", "--force", cwd=work
    )
    found, rows = record(work / "out"), pd.read_parquet(work / "out")
    assert (found["model"], found["options"]["where"]) == (recommender.id, ["price<30"])
    assert (found["users"], found["rows"], found["unknown_users"], found["fallback_share"]) == (4, 40, 1, 0.25)
    assert found["coverage"] == pytest.approx(rows.item_id.nunique() / 150, abs=1e-5)
    assert found["data_age_seconds"] == pytest.approx(recommender.data_age, abs=60) and found["users_per_second"] > 0
    assert "\x1b" not in done.stderr and "\r" not in done.stderr


def test_a_new_run_replaces_the_old_one_whole(work):
    run("score", "--output", "out", *MANY_PARTS, cwd=work)
    assert len(list(work.glob("out/part-*"))) == 20
    (work / "nobody.csv").write_text("user_id\n")
    run("score", "--output", "out", "--users", "nobody.csv", cwd=work)
    assert pd.read_parquet(work / "out").empty and record(work / "out")["users"] == 0
    (work / "out" / "notes.txt").write_text("mine")
    run("score", "--output", "out", cwd=work, code=3)


def test_shards_are_disjoint_and_succeed_only_when_all_agree(work, recommender):
    out, wanted = work / "out", recommender.recommend(range(1, 401))
    for shard, k in (("1/3", 10), ("2/3", 5), ("3/3", 10)):
        run("score", "--output", "out", "--shard", shard, "-k", k, cwd=work)
        assert not (out / "_SUCCESS").exists() and set(pd.read_parquet(out).groupby("user_id").size()) == {k}
    for _ in range(2):  # the second time, it joins shards that are published already
        run("score", "--output", "out", "--shard", "2/3", cwd=work)
        assert_same_lists(ordered(out), wanted)
        assert record(out)["users"] == 400
    run("score", "--output", "out", "--shard", "1/2", "-k", 3, cwd=work)
    assert_same_lists(ordered(out), wanted)  # last night's stays until tonight's is whole
    run("score", "--output", "out", "--shard", "2/2", "-k", 3, cwd=work)
    assert len(pd.read_parquet(out)) == 1200


def test_shards_at_the_same_time(work):
    for command in [start("score", "--output", "out", "--shard", f"{at}/4", cwd=work) for at in range(1, 5)]:
        command.wait()
    assert record(work / "out")["rows"] == len(pd.read_parquet(work / "out").drop_duplicates()) == 4000


@pytest.mark.parametrize("changed", [False, True])
def test_a_killed_run_resumes_unless_an_input_changed(work, changed):
    words = ("score", "--output", "out", "--exclude-items", "not.csv", *MANY_PARTS)
    (work / "not.csv").write_text("item_id\nP001\n")
    command = start(*words, cwd=work)
    while len(list(work.glob(".out.recsys-work/*/part-*"))) < 3:
        assert command.process.is_alive(), command.stderr
        time.sleep(0.002)
    command.kill()
    assert not (work / "out").exists()
    (work / "not.csv").write_text("item_id\nP002\n" if changed else "item_id\r\nP001\r\n")
    run(*words, cwd=work)
    rows, resumed = pd.read_parquet(work / "out"), record(work / "out")["resumed_users"]
    assert rows.user_id.nunique() == 400 and ("P002" if changed else "P001") not in set(rows.item_id)
    assert resumed == 0 if changed else 60 <= resumed < 400
    assert not list(work.glob(".out.recsys-work/*/*"))


def test_the_cron_recipe(work, shop):
    page = Path(__file__).parents[1].joinpath("docs", "operations.md").read_text()
    (work / "nightly.sh").write_text(re.search(r"```sh\n(#!/bin/sh\n# nightly.sh.*?)```", page, re.DOTALL)[1])
    (work / "exports").mkdir()
    shop.items.head(140).to_parquet(work / "exports" / "items.parquet")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def night(events):
        events.to_parquet(work / "exports" / "recent_events.parquet")
        return subprocess.run(["sh", work / "nightly.sh"], env=environment, capture_output=True, text=True)

    assert night(shop.events.tail(50)).returncode == 3 and not (work / "recommendations").exists()  # a dead feed
    done = night(shop.events.tail(50).assign(timestamp=pd.Timestamp.now("UTC")))
    assert done.returncode == 0, done.stderr
    rows = pd.read_parquet(work / "recommendations")
    assert rows.user_id.nunique() == 400 and set(rows.item_id) <= set(shop.items.item_id.head(140))


def test_tables_and_output_on_s3(work, recommender, monkeypatch):
    from moto.server import ThreadedMotoServer
    from pyarrow import fs, parquet

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    environment = keys | {"AWS_ENDPOINT_URL": address, "AWS_EC2_METADATA_DISABLED": "true"}
    environment["AWS_REQUEST_CHECKSUM_CALCULATION"] = "when_required"  # moto stores a trailing checksum as data
    try:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        store = fs.S3FileSystem(endpoint_override=address, region="us-east-1", allow_bucket_creation=True)
        store.create_dir("shop")
        with store.open_output_stream("shop/ask.csv.gz") as file:
            file.write(b"user_id\n1\n2\n3\n4\n5\n6\n")

        def score(*words, code=0):
            return run("score", "--users", "s3://shop/ask.csv.gz", *words, cwd=work, environment=environment, code=code)

        def stored(path):
            return parquet.read_table(path, filesystem=store).to_pandas().sort_values(["user_id", "rank"])

        score("--output", "s3://shop/out", "-k", 3)
        score("--output", "s3://shop/out", "--shard", "1/2")
        assert len(stored("shop/out")) == 18
        score("--output", "s3://shop/out", "--shard", "2/2")
        assert json.loads(store.open_input_file("shop/out/_SUCCESS").read())["shards"] == 2
        score("--output", "s3://shop/one.parquet")
        for path in ("shop/out", "shop/one.parquet"):
            assert_same_lists(stored(path), recommender.recommend(list("123456")))
        assert "would overwrite" in score("--output", "s3://shop", code=3).stderr
        assert (
            "no file s3://shop/absent.csv"
            in run("inspect", "s3://shop/absent.csv", cwd=work, environment=environment, code=2).stderr
        )
    finally:
        server.stop()


ISOLATED = ("--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child")
TWO_NODES = """
import subprocess, sys, time
from pathlib import Path
from ray.cluster_utils import Cluster

cluster = Cluster()
for more in ({"include_dashboard": False}, {}):
    cluster.add_node(num_cpus=1, object_store_memory=10**8, **more)
words = ["score", "--output", "out", "--engine", "ray", "--ray-address", cluster.address, "-k", "4000"]
scoring = subprocess.Popen([sys.executable, "-m", "recsys", *words])

def finished():
    assert scoring.poll() is None, "it ended before a worker was killed"
    return len(list(Path().glob(".out.recsys-work/*/_shard-*")))

while finished() < 3:
    time.sleep(0.005)
while subprocess.run(["pkill", "-KILL", "-o", "-f", "^ray::_score_shard"]).returncode:  # one that is at work
    finished()
Path("shards_at_the_kill").write_text(str(finished()))
sys.exit(scoring.wait())
"""


@pytest.mark.skipif(
    not (find_spec("ray") and shutil.which("ip") and can_unshare(*ISOLATED)), reason="needs Ray, ip and namespaces"
)
@pytest.mark.parametrize("nodes", ["two nodes, and a worker killed", slow("a local Ray")])
def test_on_ray_every_user_gets_one_list(work, recommender, nodes):
    """In a namespace with only loopback, since Ray looks for cloud services as it starts."""
    (work / "two_nodes.py").write_text(TWO_NODES)
    job = "python two_nodes.py" if "two" in nodes else "recsys score --output out --engine ray -k 4000"
    with tempfile.TemporaryDirectory() as home:  # a short path, for Ray's sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_worker_niceness": "0",  # or the other tests would starve its workers
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        words = ["unshare", *ISOLATED, "sh", "-c", f"ip link set lo up && {job}"]
        done = subprocess.run(words, cwd=work, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "two" not in nodes or int((work / "shards_at_the_kill").read_text()) < record(work / "out")["shards"]
    assert_same_lists(ordered(work / "out"), recsys.load(work / "model").recommend(range(1, 401), k=4000))
