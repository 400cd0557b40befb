"""Files and DataFrames to Arrow tables. Delimited files are read as text, since guessing types ruins ids."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recsys.errors import InputError

TableSource: TypeAlias = "str | os.PathLike[str] | pd.DataFrame | Table"
COMPRESSIONS = (".gz", ".bz2", ".zst", ".lz4")
PARQUET = (".parquet", ".pq")
DELIMITERS = {".csv": ",", ".tsv": "\t"}


@dataclass(frozen=True)
class Table:
    name: str  # what messages call it
    columns: pa.Table

    def __len__(self) -> int:
        return int(self.columns.num_rows)

    @property
    def names(self) -> list[str]:
        return list(self.columns.column_names)

    def column(self, name: str) -> pa.Array:
        values = self.columns[name]
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
        if pa.types.is_dictionary(values.type):
            return values.dictionary_decode()
        return values

    def where(self, column: str) -> str:
        return f'column "{column}" of {self.name}'


def read_table(source: TableSource, purpose: str) -> Table:
    """`purpose` names a DataFrame in messages, as in "the events table"."""
    if isinstance(source, Table):
        return source
    name = f"the {purpose} table" if isinstance(source, pd.DataFrame) else os.fspath(source)
    try:
        table = Table(name, _from_frame(source) if isinstance(source, pd.DataFrame) else _read(Path(source)))
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"Cannot read {name}: {error}\nFix it or export it again.") from error
    if repeated := [column for column, count in Counter(table.names).items() if count > 1]:
        raise InputError(f'{name} has two columns named "{repeated[0]}". Rename or drop one.')
    return table


def _from_frame(frame: pd.DataFrame) -> pa.Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    mixed = [name for name, values in frame.items() if pd.api.types.infer_dtype(values) == "mixed-integer"]
    return pa.Table.from_pandas(frame.astype(dict.fromkeys(mixed, "str")), preserve_index=False)


def _read(path: Path) -> pa.Table:
    from pyarrow import csv, json, parquet

    if not path.exists():
        raise InputError(f"There is no file {path}. Check the path.")
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
    if path.is_dir() or suffix in PARQUET:
        table = parquet.read_table(path)
        return table.select([name for name in table.column_names if not name.startswith("__index_level_")])
    if suffix in (".jsonl", ".ndjson"):
        return json.read_json(path)
    if suffix not in DELIMITERS:
        raise InputError(f"Cannot tell the format of {path}. Name it .parquet, .csv, .tsv or .jsonl.")
    dialect = csv.ParseOptions(delimiter=DELIMITERS[suffix], newlines_in_values=True)
    with csv.open_csv(path, parse_options=dialect) as head:
        as_text = csv.ConvertOptions(column_types=dict.fromkeys(head.schema.names, pa.large_string()))
    return csv.read_csv(path, parse_options=dialect, convert_options=as_text)


def is_list(values: pa.Array) -> bool:
    kinds = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(kind(values.type) for kind in kinds)


def as_text(values: pa.Array) -> pa.Array:
    """Trimmed text, with blanks as nulls."""
    if pa.types.is_integer(values.type):
        return values.cast(pa.large_string())
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    text = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
    return pc.if_else(pc.equal(text, ""), None, text)
