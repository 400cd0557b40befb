"""The `recsys` command."""

import gc
import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer

from recsys.cli import export, query, serve, shelves, train, update
from recsys.errors import RecsysError, RecsysWarning, reporting_memory
from recsys.progress import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    train.demo,
    train.inspect,
    train.train,
    query.recommend,
    export.score,
    shelves.related,
    shelves.similar,
    shelves.rank,
    shelves.audience,
    export.predict,
    query.evaluate,
    update.update,
    update.build_index,
    update.rollback,
    query.info,
    serve.serve,
    export.embeddings,
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"recsys {version('recsys')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """From an event log to a two-stage recommender. Start with `recsys demo`."""


def main() -> None:
    # Importing torch makes a million objects that never die; collecting among them only costs time.
    gc.set_threshold(1_000_000)
    # By default an idle OpenMP thread spins for milliseconds, so two jobs on the same cores slow a hundredfold.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    for stream in (sys.stdout, sys.stderr):  # a title must not fail to print under an ASCII locale
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    show_other = warnings.showwarning

    def show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
        if isinstance(message, RecsysWarning):
            print(f"note: {printable(str(message))}", file=sys.stderr)
        else:
            show_other(message, *details, **more)

    warnings.showwarning = show_warning
    try:
        with reporting_memory():
            app(prog_name="recsys")
    except RecsysError as error:
        _fail(str(error), error.exit_code)
    finally:
        # This spares one more search of those objects at exit. Triton would report its own as leaks.
        if "triton" not in sys.modules:
            gc.freeze()


def _fail(message: str, exit_code: int) -> None:
    print("error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    sys.exit(exit_code)
