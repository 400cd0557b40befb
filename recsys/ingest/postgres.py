"""Postgres, through ADBC. A name reaches SQL only as a quoted identifier."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from recsys.errors import InputError, RetryableError, needs_extra
from recsys.ingest.locations import Location, address_and_name, shown, without_password

MAX_NAME_BYTES = 63  # Postgres would cut a longer one, and so name another table
_PASSING_STATES = ("08", "40", "53", "55P03", "57", "58")  # the connection, a deadlock, resources, a shutdown
_DENIED = re.compile(r"password|authentication|does not exist|pg_hba|invalid|permission|missing|extra key")


def table_name(location: Location) -> list[str]:
    """TABLE, or SCHEMA and TABLE."""
    parts = address_and_name(location, "TABLE")[1].split(".", 1)
    if not all(0 < len(part.encode()) <= MAX_NAME_BYTES and "\0" not in part for part in parts):
        raise InputError(f"In {shown(location)}, a name must have from 1 to {MAX_NAME_BYTES} bytes.")
    return parts


def quoted(parts: list[str]) -> str:
    return ".".join('"{}"'.format(part.replace('"', '""')) for part in parts)


@contextmanager
def transaction(location: Location, verb: str) -> Iterator[Any]:
    """A cursor. What it does is committed if the block ends well."""
    try:
        from adbc_driver_postgresql import dbapi
    except ImportError as error:
        raise needs_extra("postgres", shown(location)) from error
    try:
        with dbapi.connect(address_and_name(location, "TABLE")[0]) as connection, connection.cursor() as cursor:
            yield cursor
            connection.commit()
    except dbapi.Error as error:
        raise _failure(f"Cannot {verb} {shown(location)}", error, location) from None


def read_postgres(location: Location) -> pa.Table:
    name = quoted(table_name(location))
    with transaction(location, "read") as cursor:
        cursor.execute(f"select * from {name}")
        try:
            return cursor.fetch_arrow_table()
        except (OSError, pa.ArrowException) as error:  # the stream broke off
            raise _failure(f"Cannot read {shown(location)}", error, location) from None


def _failure(problem: str, error: Exception, location: Location) -> Exception:
    state, words = getattr(error, "sqlstate", None), " ".join(without_password(error, location).split())[:400]
    if state.startswith(_PASSING_STATES) if state else not _DENIED.search(words):
        return RetryableError(f"{problem}: {words}\nRun again.")
    return InputError(f"{problem}: {words}\nCheck the address, the name's letter case, and the account's rights.")
