"""Real Postgres and Redis servers, on free loopback ports."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from glob import glob
from pathlib import Path

from serving import until

PASSWORD = "s3cr@t/w#rd"
IN_AN_ADDRESS = "s3cr%40t%2Fw%23rd"
INITDB = shutil.which("initdb") or max(glob("/usr/lib/postgresql/*/bin/initdb"), default=None)  # noqa: PTH207


@contextmanager
def _listening(words, is_ready, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(word).format(port=port) for word in words], **quiet, **options) as server:
        try:
            until(lambda: not subprocess.run([str(word).format(port=port) for word in is_ready], **quiet).returncode)
            yield port
        finally:
            server.terminate()


@contextmanager
def postgres_server():
    """Yields its address."""
    programs, account = (
        Path(INITDB).resolve().parent,
        {"user": "nobody"} if os.geteuid() == 0 else {},
    )  # it refuses root
    with tempfile.TemporaryDirectory() as folder:
        if account:
            shutil.chown(folder, **account)
        Path(folder, "password").write_text(PASSWORD)
        options = [
            "-U",
            "shop",
            "-A",
            "scram-sha-256",
            "--pwfile",
            "password",
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
        ]
        subprocess.run([INITDB, *options, "data"], cwd=folder, check=True, capture_output=True, **account)
        server = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", "{port}", "-k", "", "-F"]
        is_ready = [programs / "pg_isready", "-h", "127.0.0.1", "-p", "{port}"]
        with _listening(server, is_ready, cwd=folder, **account) as port:
            yield f"postgresql://shop:{IN_AN_ADDRESS}@127.0.0.1:{port}/postgres"


@contextmanager
def redis_server():
    server = ["redis-server", "--bind", "127.0.0.1", "--port", "{port}", "--save", "", "--requirepass", PASSWORD]
    with _listening(server, ["redis-cli", "-h", "127.0.0.1", "-p", "{port}", "ping"]) as port:
        yield f"redis://:{IN_AN_ADDRESS}@127.0.0.1:{port}/0"
