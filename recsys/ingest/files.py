"""Files, folders and DataFrames to tables."""

import io
import json
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from recsys.config import DataConfig
from recsys.encoding import decoded
from recsys.errors import InputError, reporting_memory
from recsys.ingest.delimited import read_delimited
from recsys.ingest.headers import HEAD_ROWS, find_header, tidy
from recsys.ingest.locations import is_remote, locate, shown, store_failure
from recsys.ingest.roles import is_key_name, is_role_name
from recsys.ingest.tables import Table, check_size, plain

type TableSource = str | os.PathLike[str] | pd.DataFrame | Table
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
PARQUET, JSON, SHEETS = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json"), (".xlsx", ".xlsm", ".xls", ".ods")
DELIMITED = (".csv", ".tsv", ".dat", ".txt", ".tab", ".data")
MAX_COLUMNS = 2000


@reporting_memory()
def read_table(source: TableSource, purpose: str, settings: DataConfig) -> Table:
    """`purpose` is "events", "items" and so on. It names a DataFrame in messages, and picks a header."""
    if isinstance(source, Table):
        return source
    if not isinstance(source, pd.DataFrame | str | os.PathLike):
        raise InputError(f"The {purpose} must be a DataFrame or a path, not {type(source).__name__}.")
    name = f"the {purpose} table" if isinstance(source, pd.DataFrame) else shown(source)
    blank = Table(name, pa.table({}), settings)
    try:
        if isinstance(source, pd.DataFrame):
            return _checked(replace(blank, columns=_from_frame(source)))
        return _read_place(*locate(source), blank, purpose)
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError, RecursionError) as error:
        if isinstance(error, OSError) and not isinstance(source, pd.DataFrame) and is_remote(source):
            raise store_failure(f"Cannot read {name}", error) from error
        if isinstance(error, PermissionError):
            raise InputError(f"Cannot read {name}: access is denied. Let this account read it.") from error
        raise InputError(f"Cannot read {name}: {str(error)[:300]}\nFix it or export it again.") from error


def _from_frame(frame: pd.DataFrame) -> pa.Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    kinds = {name: pd.api.types.infer_dtype(values) for name, values in frame.items()}
    mixed = [name for name, kind in kinds.items() if kind == "mixed-integer"]
    return pa.Table.from_pandas(frame.astype(dict.fromkeys(mixed, "str")), preserve_index=False)


def _read_place(system: Any, path: str, blank: Table, purpose: str) -> Table:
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
    return replace(_joined(parts), name=blank.name, form=f"{len(parts):,} parts; {parts[0].form}")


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

        return _checked(replace(blank, columns=parquet.ParquetFile(pa.BufferReader(content)).read(), form="Parquet"))
    if suffix in SHEETS:
        return _read_sheets(content, blank, purpose)
    content, encoding = decoded(content, blank.settings.code_page)
    if suffix in JSON:
        return _checked(replace(blank, columns=_read_json(content), form=f"JSON in {encoding}"))
    columns, delimiter = read_delimited(content, blank, purpose, MAX_COLUMNS)
    return _checked(replace(blank, columns=tidy(columns), form=f"{encoding} text, separated by {delimiter!r}"))


def _read_json(content: bytes) -> pa.Table:
    from pyarrow.json import ReadOptions, read_json

    if content.lstrip()[:1] == b"[":
        return _from_frame(pd.DataFrame(json.loads(content), dtype=object))
    return read_json(pa.BufferReader(content), ReadOptions(block_size=2**24))


def _read_sheets(content: bytes, blank: Table, purpose: str) -> Table:
    """Every sheet that has the first table's columns, as a long table goes on where a sheet ends."""
    from python_calamine import CalamineError

    try:
        sheets = pd.read_excel(io.BytesIO(content), None, header=None, dtype=str, na_filter=False, engine="calamine")
    except CalamineError as error:
        raise ValueError(error) from error
    cells = {name: sheet for name, sheet in sheets.items() if len(sheet)}
    if not cells:
        raise InputError(f"{blank.name} is empty, with not even a header. Export it again.")
    heads = {name: sheet.head(HEAD_ROWS).to_numpy().tolist() for name, sheet in cells.items()}
    # A sheet of notes may come before the data.
    keyed = [
        name for name, head in heads.items() if any(is_key_name(cell, blank.settings) for row in head for cell in row)
    ]
    parts: dict[str, Table] = {}
    for name in keyed or heads:
        head, sheet = heads[name], cells[name]
        wanted = {plain(column) for part in parts.values() for column in part.names}
        if any(wanted <= set(map(plain, row)) for row in head):
            start, names = find_header(head, blank, purpose)
            columns = pa.table([pa.array(values[start:]) for _, values in sheet.items()], names)
            parts[str(name)] = _checked(replace(blank, columns=tidy(columns)))
    others = "".join(f", not {name}" for name in cells if name not in parts)
    return replace(_joined(list(parts.values())), form=f"sheet {' and '.join(parts)}{others}")


def _joined(parts: list[Table]) -> Table:
    first = parts[0]
    names: dict[str, str] = {}
    for part in parts:
        for one, other in ((first, part), (part, first)):
            if lacking := [name for name in one.names if is_role_name(name, one.settings) and not other.find(name)]:
                raise InputError(f'{one.name} has a column "{lacking[0]}" that {other.name} lacks. Make them agree.')
        names = {plain(name): name for name in part.names} | names
    tables = [part.columns.rename_columns([names[plain(name)] for name in part.names]) for part in parts]
    for name in names.values():
        kinds = {table[name].type for table in tables if name in table.column_names} - {pa.null()}
        if len(kinds) > 1 and not any(map(pa.types.is_nested, kinds)):  # text holds any of them without loss
            tables = [_as_text_column(table, name) for table in tables]
    return replace(first, columns=pa.concat_tables(tables, promote_options="permissive"))


def _as_text_column(table: pa.Table, name: str) -> pa.Table:
    if name not in table.column_names:
        return table
    return table.set_column(table.column_names.index(name), name, table[name].cast(pa.large_string()))


def _checked(table: Table) -> Table:
    """Without the nameless columns that a saved index or a trailing separator leaves."""
    if len(table.names) > MAX_COLUMNS:
        raise InputError(f"{table.name} has {len(table.names):,} columns; the limit is {MAX_COLUMNS:,}. Drop some.")
    named = [at for at, name in enumerate(table.names) if not re.fullmatch(r"\s*|Unnamed: \d+|__index_level_.*", name)]
    columns = table.columns.select(named)
    table = replace(table, columns=columns.rename_columns([name.strip() for name in columns.column_names]))
    if repeated := [column for column, count in Counter(table.names).items() if count > 1]:
        raise InputError(f'{table.name} has two columns named "{repeated[0]}". Rename or drop one.')
    for name, values in zip(table.names, table.columns.columns, strict=True):
        check_size(values, table.where(name))
    return table
