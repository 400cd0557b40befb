"""Any source of a table to a table."""

import os
from dataclasses import replace

import pandas as pd
import pyarrow as pa

from recsys.config import DataConfig
from recsys.errors import InputError, reporting_memory
from recsys.ingest.exports import as_exported, without_types_in_names
from recsys.ingest.files import read_place
from recsys.ingest.locations import database_of, is_remote, locate, shown, store_failure
from recsys.ingest.nested import with_a_row_per_item, with_named_parameters
from recsys.ingest.parts import named
from recsys.ingest.postgres import read_postgres
from recsys.ingest.tables import Table, check_size

type TableSource = str | os.PathLike[str] | pd.DataFrame | Table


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
            table = named(replace(blank, columns=_from_frame(source)))
        elif (database := database_of(source)) == "postgres":
            table = named(replace(blank, columns=read_postgres(source), form="Postgres", is_ordered=False))
        elif database:
            raise InputError(f"Lists can be written to {name}, but no table can be read from it.")
        else:
            table = read_place(*locate(source), blank, purpose)
        table = with_named_parameters(without_types_in_names(table))
        table = as_exported(with_a_row_per_item(table) if purpose == "events" else table, purpose)
        for column, values in zip(table.names, table.columns.columns, strict=True):
            check_size(values, table.where(column))
        return table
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
