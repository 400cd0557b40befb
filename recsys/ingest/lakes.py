"""Delta and Iceberg tables. Their folders keep deleted rows, so they are never read as loose files."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
from pyarrow import fs

from recsys.errors import InputError, needs_extra
from recsys.ingest.locations import is_remote

DELTA_LOG, HUDI_LOG, ICEBERG_SUFFIX = "_delta_log", ".hoodie", ".metadata.json"
OF_A_TABLE = re.compile(rf"(|.*/)({DELTA_LOG}/|{re.escape(HUDI_LOG)}/|metadata/[^/]*{re.escape(ICEBERG_SUFFIX)}$)")


def read_lake(system: Any, path: str, names: Sequence[str], name: str) -> tuple[pa.Table, str] | None:
    """The current rows and the format, if the folder with the files `names` is such a table."""
    found = {(match[1], match[2]) for file in names if (match := OF_A_TABLE.match(file))}
    own, address = sorted(mark for folder, mark in found if not folder), name if is_remote(name) else path
    if f"{DELTA_LOG}/" in own:
        return _read_delta(address, name), "a Delta table"
    if f"{HUDI_LOG}/" in own:
        raise InputError(f"{name} is a Hudi table, which recsys cannot read. Export its rows to Parquet.")
    if own:
        return read_iceberg(f"{address.rstrip('/')}/{_current_metadata(own, name)}", name)
    if found:
        raise InputError(f"{name} holds the table {min(found)[0]}, whose files include deleted rows. Name that folder.")
    _refuse_a_part(system, PurePosixPath(path), name)
    return None


def _read_delta(address: str, name: str) -> pa.Table:
    try:
        from deltalake import DeltaTable, QueryBuilder
        from deltalake.exceptions import DeltaError
    except ImportError as error:
        raise needs_extra("delta", f"The Delta table {name}") from error
    try:  # unlike `to_pyarrow_table`, a query applies deletion vectors
        return pa.table(QueryBuilder().register("given", DeltaTable(address)).execute("select * from given"))
    except DeltaError as error:
        raise ValueError(error) from error


def read_iceberg(metadata: str, name: str) -> tuple[pa.Table, str]:
    try:
        from pyiceberg.exceptions import ValidationError
        from pyiceberg.table import StaticTable
    except ImportError as error:
        raise needs_extra("iceberg", f"The Iceberg table {name}") from error
    try:
        return StaticTable.from_metadata(metadata).scan().to_arrow(), "an Iceberg table"
    except (ValidationError, NotImplementedError) as error:
        raise ValueError(error) from error


def _current_metadata(files: Sequence[str], name: str) -> str:
    """The one with the highest number. Only a catalogue knows which of two commits won."""
    numbers = {file: int(match[1]) for file in files if (match := re.match(r"metadata/v?(\d+)", file))}
    latest = [file for file, number in numbers.items() if number == max(numbers.values())]
    if len(latest) != 1:
        raise InputError(
            f"The Iceberg table {name} has no one latest state. Name the {ICEBERG_SUFFIX} that its catalogue points to."
        )
    return latest[0]


def _refuse_a_part(system: Any, folder: PurePosixPath, name: str) -> None:
    while "=" in folder.name or folder.name == "data":
        folder = folder.parent
        with suppress(OSError):  # the account may see nothing above its folder
            is_delta = system.get_file_info(f"{folder}/{DELTA_LOG}").type == fs.FileType.Directory
            metadata = system.get_file_info(fs.FileSelector(f"{folder}/metadata", allow_not_found=True))
            if is_delta or any(entry.path.endswith(ICEBERG_SUFFIX) for entry in metadata):
                raise InputError(f"{name} is part of the table {folder}, and may hold deleted rows. Name the table.")
