"""A real server on a free loopback port."""

import re
import time
from contextlib import contextmanager

import httpx
from processes import start


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


@contextmanager
def serving(folder, **environment):
    """Yields a client, and the server's command."""
    server = start("serve", "--port", 0, cwd=folder, environment=environment)
    try:
        until(lambda: "/docs" in server.stderr or not server.process.is_alive())
        address = re.search(r"at (http://\S+)\. ", server.stderr)
        assert address, server.stderr
        with httpx.Client(base_url=address[1], timeout=60, trust_env=False) as client:
            yield client, server
    finally:
        server.kill()
    assert "Traceback" not in server.stderr, server.stderr
