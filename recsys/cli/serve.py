"""`recsys serve`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from recsys.cli import options
from recsys.cli.options import DEFAULT_MODEL
from recsys.errors import InputError, needs_extra


def serve(
    port: Annotated[int, Option(min=0, max=65_535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    api_key_file: Annotated[
        Path | None, Option(metavar="FILE", help="A file that holds the API key. Or set RECSYS_API_KEY.")
    ] = None,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Answer over HTTP, with a page to explore the model. It picks up each new version by itself."""
    # A request's operations are so short that waking a second thread costs more than it saves.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        from recsys.server.run import run
    except ModuleNotFoundError as error:
        raise needs_extra("serve", "recsys serve") from error
    try:
        key = api_key_file.read_text("utf-8-sig").strip() if api_key_file else os.environ.get("RECSYS_API_KEY") or None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the API key in {api_key_file}: {error}.") from error
    run(model, device, host, port, key)
