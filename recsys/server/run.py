"""Starting the server."""

import gc
import socket
from pathlib import Path

import uvicorn

from recsys.errors import InputError, RefusedError, RetryableError
from recsys.progress import Progress
from recsys.server.app import make_app
from recsys.server.connections import WatchedConnection
from recsys.server.current import CurrentModel
from recsys.server.guard import is_loopback

LEAST_KEY_LENGTH = 8
SECONDS_TO_FINISH = 5  # after SIGTERM; a container gets ten


def run(folder: Path, device: str, host: str, port: int, key: str | None) -> None:
    if key is not None and len(key) < LEAST_KEY_LENGTH:
        raise InputError(
            f"An API key needs at least {LEAST_KEY_LENGTH} characters. Make one with: openssl rand -hex 16"
        )
    if key is None and not is_loopback(host):
        raise RefusedError(
            f"On {host}, other machines could read every user's history.\n"
            "Set RECSYS_API_KEY or pass --api-key-file, or leave --host out."
        )
    app = make_app(CurrentModel(folder, device), key)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise RetryableError(
            f"Cannot listen on {host} port {port}: {error}. Choose another --port or --host."
        ) from error
    # What start-up made never dies. From here on, old models and requests must be collected as usual.
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)
    address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    Progress().say(f"Serving {folder} at {address}. The API is described at {address}/docs.")
    config = uvicorn.Config(
        app,
        http=WatchedConnection,
        ws="none",
        timeout_graceful_shutdown=SECONDS_TO_FINISH,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
    )
    uvicorn.Server(config).run([listener])
