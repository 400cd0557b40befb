"""Files, folders and archives to tables."""

import io
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from recsys.encoding import decoded
from recsys.errors import InputError
from recsys.ingest.delimited import read_delimited
from recsys.ingest.json_text import read_json
from recsys.ingest.lakes import ICEBERG_SUFFIX, OF_A_TABLE, read_iceberg, read_lake
from recsys.ingest.locations import is_remote
from recsys.ingest.parts import joined, named
from recsys.ingest.sheets import read_sheets
from recsys.ingest.tables import Table, on_disk
from recsys.tensors import spill

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
PARQUET, JSON, SHEETS = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json"), (".xlsx", ".xlsm", ".xls", ".ods")
DELIMITED = (".csv", ".tsv", ".dat", ".txt", ".tab", ".data", ".inter", ".item", ".user")
ROWS_PER_BATCH, SMALL_PART = 2**20, 10
_NOT_DATA = re.compile(r"(^|/)([._]|~\$|(?i:readme|licen[sc]e))")


def read_place(system: Any, path: str, blank: Table, purpose: str) -> Table:
    from pyarrow import fs

    def content_of(path: str) -> bytes:
        with system.open_input_stream(path, compression=None) as stream:
            return bytes(stream.read())

    kind = system.get_file_info(path).type
    if kind == fs.FileType.NotFound:
        raise InputError(f"There is no file {blank.name}. Check the {'bucket and the ' * is_remote(blank.name)}path.")
    if path.endswith(ICEBERG_SUFFIX):
        return _of_lake(read_iceberg(blank.name if is_remote(blank.name) else path, blank.name), blank)
    if kind != fs.FileType.Directory:
        return _read_file(content_of(path), path, blank, purpose)
    entries = system.get_file_info(fs.FileSelector(path, recursive=True))
    names = [entry.path.removeprefix(path).strip("/") for entry in entries if entry.is_file and entry.size]
    if lake := read_lake(system, path, names, blank.name):
        return _of_lake(lake, blank)
    return _read_parts(names, lambda name: content_of(f"{path}/{name}"), blank, purpose)


def _of_lake(lake: tuple[pa.Table, str], blank: Table) -> Table:
    return named(replace(blank, columns=lake[0], form=lake[1], is_ordered=False))


def _read_parts(names: Sequence[str], content_of: Callable[[str], bytes], blank: Table, purpose: str) -> Table:
    """`names` are those of the files that are not empty."""
    if not (names := [name for name in names if not _NOT_DATA.search(name)]):
        raise InputError(f"{blank.name} holds no table. Check the path.")
    parts, n_rows = [], 0
    for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)):
        part = _read_file(content_of(name), name, replace(blank, name=f"{blank.name}/{name}"), purpose)
        for key, value in re.findall(r"([^/=]+)=([^/]*)/", name):  # as Spark and Hive name their partitions
            if not part.find(key):
                cell = pa.scalar(None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value), pa.string())
                part = part.with_column(key, pa.repeat(cell, len(part)))
        n_rows += len(part)
        # A small part is not worth a file, and a long one has one already.
        if n_rows > spill.ROWS_IN_MEMORY >= len(part) > spill.ROWS_IN_MEMORY // SMALL_PART:
            part = replace(part, columns=on_disk(part.columns.to_reader()))
        parts.append(part)
    return replace(joined(parts, blank.name), form=f"{len(parts):,} parts; " * (len(parts) > 1) + parts[0].form)


def _read_file(content: bytes, path: str, blank: Table, purpose: str) -> Table:
    file = PurePosixPath(path.lower())
    if content and (compression := COMPRESSIONS.get(file.suffix)):
        content, file = pa.CompressedInputStream(pa.BufferReader(content), compression).read(), file.with_suffix("")
    if not content:
        raise InputError(f"{blank.name} is empty, with not even a header. Export it again.")
    suffix = file.suffix or _suffix_for(content)
    if suffix == ".zip":
        return _read_archive(content, blank, purpose)
    if suffix in PARQUET:
        return named(replace(blank, columns=_read_parquet(content), form="Parquet"))
    if suffix in SHEETS:
        return read_sheets(content, blank, purpose)
    if suffix not in (*JSON, *DELIMITED):
        raise InputError(f"Cannot tell the format of {blank.name}. Name it .parquet, .csv, .tsv, .jsonl or .xlsx.")
    content, encoding = decoded(content, blank.settings.code_page, blank.name)
    if suffix in JSON:
        return named(replace(read_json(content, blank), form=f"JSON in {encoding}"))
    table = read_delimited(content, blank, purpose)
    return named(replace(table, form=f"{encoding} text, {table.form}"))


def _read_parquet(content: bytes) -> pa.Table:
    from pyarrow import parquet

    # Spark's dates overflow nanoseconds.
    file = parquet.ParquetFile(pa.BufferReader(content), coerce_int96_timestamp_unit="us")
    if file.metadata.num_rows <= spill.ROWS_IN_MEMORY:
        return file.read()
    return on_disk(pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches(ROWS_PER_BATCH)))


def _suffix_for(content: bytes) -> str:
    """Hive, Redshift and BigQuery write parts without one."""
    return ".parquet" if content.startswith(b"PAR1") else ".jsonl" if content.startswith(b"{") else ".csv"


def _read_archive(content: bytes, blank: Table, purpose: str) -> Table:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = [entry.filename for entry in archive.infolist() if entry.file_size]
            if any(map(OF_A_TABLE.match, names)):
                raise InputError(f"{blank.name} holds a table whose files include deleted rows. Unpack it first.")
            return _read_parts(names, archive.read, blank, purpose)
    except (zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError) as error:  # the last for a password
        raise ValueError(error) from error
