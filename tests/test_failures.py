"""What the machine or a store does wrong gets a message, and the exit code that says whether to try again."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from conftest import train
from processes import run

import recsys
from recsys.cli.main import main

KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}


class Store(BaseHTTPRequestHandler):
    """As S3 answers for a bucket that is not ours, or is not there."""

    def answer(self):
        status, code = (403, "AccessDenied") if self.path.startswith("/theirs") else (404, "NoSuchBucket")
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self.send_response(status)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_PUT = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("bucket", "message"), [("theirs", "Access is denied"), ("mistyped", "Check the bucket")])
def test_a_bucket_that_is_mistyped_or_denied_is_not_worth_a_retry(saved, bucket, message):
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        environment = KEYS | {"AWS_ENDPOINT_URL": address, "AWS_EC2_METADATA_DISABLED": "true"}
        for words in (("inspect", f"s3://{bucket}/events.csv"), ("score", "--output", f"s3://{bucket}/lists")):
            assert message in run(*words, cwd=saved, environment=environment, code=2).stderr
        server.shutdown()


def take_too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize("step", ["recsys.bundle.loading.check_model", "recsys.pipeline.engine.Engine.lists"])
def test_running_out_of_memory_is_worth_a_retry(saved, monkeypatch, capsys, step):
    monkeypatch.setattr(step, take_too_much)
    monkeypatch.setattr(sys, "argv", ["recsys", "recommend", "--model", str(saved / "model")])
    monkeypatch.setattr("recsys.cli.main.gc", Mock())
    with pytest.raises(SystemExit, match="75"):
        main()
    assert capsys.readouterr().err.startswith("error: The machine or its GPU ran out of memory")


def test_a_lack_of_memory_is_not_taken_for_a_damaged_old_version(work, monkeypatch):
    model = recsys.load(work / "model")
    model.update(forget_users=[7])
    monkeypatch.setattr("recsys.bundle.loading.check_model", take_too_much)
    with pytest.raises(recsys.RetryableError, match="out of memory"):
        model.save(work / "model")


AS_ON_MACOS = """
import sys
import pandas as pd
import recsys
from recsys.index import faiss_index

faiss_index.SHARES_A_PROCESS_WITH_TORCH = False
model = recsys.load("model")
model.update(remove_items=["P001"])
model.recommend(range(1, 50), where="price>10").to_parquet("lists.parquet")
assert model.model.index.facts.kind == "approximate" and "faiss" not in sys.modules
assert "torch" not in faiss_index.in_child(eval, "__import__('recsys.index.faiss_index') and [*sys.modules]").copy()
"""


def test_where_they_clash_faiss_stays_out_of_the_process_of_torch(shop, tmp_path):
    model = train(shop.events, shop.items, config={"index": {"exact_up_to": 0}})
    model.save(tmp_path / "model")
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    subprocess.run(
        [sys.executable, "-c", AS_ON_MACOS], cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, check=True
    )
    model.update(remove_items=["P001"])
    wanted = model.recommend(range(1, 50), where="price>10")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "lists.parquet"), wanted)
