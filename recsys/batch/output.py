"""Where nightly scores go. Everything is written beside its place, then swapped in whole."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout
from pyarrow import parquet

from recsys.batch.formats import OUTPUT_COLUMNS, csv_bytes, json_text
from recsys.disk import exchange, flush, publish
from recsys.errors import InputError, RefusedError, RetryableError

SUCCESS = "_SUCCESS"
SUFFIXES = ("", ".parquet", ".csv", ".jsonl")
ROWS_PER_PART = 5_000_000


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """An output may replace an earlier output, and nothing else."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(
            f"Cannot write {path}. End the name with .parquet, .csv or .jsonl, or with nothing for a folder."
        )
    place = path.resolve()
    for source in inputs:
        if place.is_relative_to(source.resolve()) or source.resolve().is_relative_to(place):
            raise RefusedError(f"The output {path} would overwrite the input {source}. Choose another --output.")
    if place.exists() and not _is_earlier_output(place):
        raise RefusedError(
            f"{path} holds something that `recsys score` did not write. Move it, or choose another --output."
        )


def write_output(path: Path, batches: Iterator[pa.Table], record: Callable[[], Mapping[str, Any]]) -> None:
    """`batches` yields at least one table. A folder ends with `record`, asked for once the rows are written."""
    place, suffix = path.resolve(), path.suffix.lower()
    with _draft_for(place) as draft:
        if suffix:
            _write_file(draft, suffix, batches)
            publish(draft, place)
            return
        draft.mkdir()
        parts = []
        for number, first in enumerate(batches):
            parts.append(draft / f"part-{number:05}.parquet")
            _write_file(parts[-1], ".parquet", _up_to(ROWS_PER_PART, chain([first], batches)))
            flush(parts[-1])
        (draft / SUCCESS).write_text(json.dumps({**record(), "parts": [part.name for part in parts]}, indent=2))
        flush(draft / SUCCESS)
        check_output(place, [])  # someone may have put a file there during the run
        if place.exists():
            exchange(draft, place)
        else:
            publish(draft, place)


@contextmanager
def _draft_for(place: Path) -> Iterator[Path]:
    draft = place.with_name(f".{place.name}.recsys-draft")
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(place.with_name(f".{place.name}.recsys-lock"), timeout=0):
            _remove(draft)  # left by a run that was killed
            try:
                yield draft
            finally:
                _remove(draft)
    except Timeout as error:
        raise RetryableError(f"Another run is writing {place}. Run again when it is done.") from error
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"Cannot write {place}: {error}. Choose another --output.") from error
    except OSError as error:
        raise RetryableError(f"Cannot write {place}: {error}.\nThe previous output, if any, is unchanged.") from error


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft)
    draft.unlink(missing_ok=True)


def _up_to(n_rows: int, batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    for batch in batches:
        yield batch
        n_rows -= len(batch)
        if n_rows <= 0:
            return


def _write_file(path: Path, suffix: str, batches: Iterator[pa.Table]) -> None:
    first = next(batches)
    if suffix == ".parquet":
        with parquet.ParquetWriter(path, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_table(batch)
        return
    with path.open("wb") as file:
        for batch in chain([first], batches):
            file.write(
                csv_bytes(batch, header=batch is first) if suffix == ".csv" else json_text(batch, lines=True).encode()
            )


def _is_earlier_output(path: Path) -> bool:
    try:
        if path.is_dir():
            names = {entry.name for entry in path.iterdir()}
            return not path.suffix and (
                not names or names <= {SUCCESS, *json.loads((path / SUCCESS).read_text())["parts"]}
            )
        if not path.suffix or not path.is_file():
            return False
        if not path.stat().st_size:
            return True
        if path.suffix.lower() == ".parquet":
            return bool(parquet.read_schema(path).names == OUTPUT_COLUMNS)
        with path.open() as file:
            line = file.readline(10_000)
        columns = json.loads(line) if path.suffix.lower() == ".jsonl" else line.strip().replace('"', "").split(",")
        return list(columns) == OUTPUT_COLUMNS
    except (OSError, ValueError, KeyError, TypeError):
        return False
