"""Files and folders to tables."""

import json
import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from recsys.encoding import decoded
from recsys.errors import InputError
from recsys.ingest.delimited import read_delimited
from recsys.ingest.headers import tidy
from recsys.ingest.locations import is_remote
from recsys.ingest.parts import MAX_COLUMNS, joined, named
from recsys.ingest.sheets import read_sheets
from recsys.ingest.tables import Table

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
PARQUET, JSON, SHEETS = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json"), (".xlsx", ".xlsm", ".xls", ".ods")
DELIMITED = (".csv", ".tsv", ".dat", ".txt", ".tab", ".data")


def from_frame(frame: pd.DataFrame) -> pa.Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    kinds = {name: pd.api.types.infer_dtype(values) for name, values in frame.items()}
    mixed = [name for name, kind in kinds.items() if kind == "mixed-integer"]
    return pa.Table.from_pandas(frame.astype(dict.fromkeys(mixed, "str")), preserve_index=False)


def read_place(system: Any, path: str, blank: Table, purpose: str) -> Table:
    from pyarrow import fs

    kind = system.get_file_info(path).type
    if kind == fs.FileType.NotFound:
        raise InputError(f"There is no file {blank.name}. Check the {'bucket and the ' * is_remote(blank.name)}path.")
    if kind != fs.FileType.Directory:
        return _read_file(system, path, blank, purpose)
    entries = system.get_file_info(fs.FileSelector(path, recursive=True))
    names = [entry.path.removeprefix(path).strip("/") for entry in entries if entry.is_file]
    names = [name for name in names if not re.search(r"(^|/)([._]|~\$|(?i:readme|licen[sc]e))", name)]
    if not names:
        raise InputError(f"The folder {blank.name} holds no table. Check the path.")
    parts = []
    for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)):
        part = _read_file(system, f"{path}/{name}", replace(blank, name=f"{blank.name}/{name}"), purpose)
        for key, value in re.findall(r"([^/=]+)=([^/]*)/", name):  # as Spark and Hive name their partitions
            if not part.find(key):
                cell = pa.scalar(None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value), pa.string())
                part = replace(part, columns=part.columns.append_column(key, pa.repeat(cell, len(part))))
        parts.append(part)
    return replace(joined(parts), name=blank.name, form=f"{len(parts):,} parts; {parts[0].form}")


def _read_file(system: Any, path: str, blank: Table, purpose: str) -> Table:
    file = PurePosixPath(path.lower())
    compression = COMPRESSIONS.get(file.suffix)
    suffix = PurePosixPath(file.stem).suffix if compression else file.suffix
    if suffix not in (*PARQUET, *JSON, *SHEETS, *DELIMITED):
        raise InputError(f"Cannot tell the format of {blank.name}. Name it .parquet, .csv, .tsv, .jsonl or .xlsx.")
    if not system.get_file_info(path).size:
        raise InputError(f"{blank.name} is empty, with not even a header. Export it again.")
    with system.open_input_stream(path, compression=compression) as stream:
        content = stream.read()
    if suffix in PARQUET:
        from pyarrow import parquet

        return named(replace(blank, columns=parquet.ParquetFile(pa.BufferReader(content)).read(), form="Parquet"))
    if suffix in SHEETS:
        return read_sheets(content, blank, purpose)
    content, encoding = decoded(content, blank.settings.code_page)
    if suffix in JSON:
        return named(replace(blank, columns=_read_json(content), form=f"JSON in {encoding}"))
    columns, delimiter = read_delimited(content, blank, purpose, MAX_COLUMNS)
    return named(replace(blank, columns=tidy(columns), form=f"{encoding} text, separated by {delimiter!r}"))


def _read_json(content: bytes) -> pa.Table:
    from pyarrow.json import ReadOptions, read_json

    if content.lstrip()[:1] == b"[":
        return from_frame(pd.DataFrame(json.loads(content), dtype=object))
    return read_json(pa.BufferReader(content), ReadOptions(block_size=2**24))
