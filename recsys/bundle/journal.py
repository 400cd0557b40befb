"""Events that arrived live. They lie beside the generations, so no training or rollback discards them."""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from recsys.bundle.folder import JOURNAL, WAIT_FOR_WRITER_SECONDS
from recsys.disk import flush
from recsys.errors import InputError, RetryableError
from recsys.ingest.roles import USER
from recsys.ingest.times import wall_clock

LAST_PLACE = 2**63 - 1
_TABLES = """
create table if not exists events (place integer primary key, user text, fields text not null);
create index if not exists by_user on events (user, place);
"""


class Journal:
    """An event's place is the time of its arrival, so places keep rising even if the file is replaced."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL

    def exists(self) -> bool:
        return os.access(self.path, os.F_OK)  # every list asks, and this raises no exception inside

    def append(self, events: Sequence[Mapping[str, str]]) -> None:
        """They are on disk when this returns. Each is its fields as text, by column name."""
        with self._open(writing=True) as database:
            database.execute("begin immediate")
            first = max(wall_clock(), (database.execute("select max(place) from events").fetchone()[0] or 0) + 1)
            rows = [(first + at, event.get(USER), json.dumps(event)) for at, event in enumerate(events)]
            database.executemany("insert into events values (?, ?, ?)", rows)
            database.execute("commit")

    def last_place(self) -> int:
        return self._ask("select coalesce(max(place), 0) from events", [], [(0,)])[0][0]  # type: ignore[no-any-return]

    def count(self, after: int) -> int:
        return int(self._ask("select count(*) from events where place > ?", [after], [(0,)])[0][0])

    def users(self, after: int, until: int) -> pa.Array:
        query = "select distinct user from events where place > ? and place <= ? and user is not null"
        return pa.array([user for (user,) in self._ask(query, [after, until], [])], pa.large_string())

    def read(self, after: int, until: int = LAST_PLACE, users: pa.Array | None = None) -> pa.Table | None:
        """In the order of their arrival, or None if there are none."""
        if not self.exists():
            return None
        query = "select fields from events where place > ? and place <= ?"
        values: list[Any] = [after, until]
        if users is not None:
            query += " and user in (select value from json_each(?))"
            values.append(json.dumps(users.drop_null().to_pylist()))
        if not (rows := self._ask(f"{query} order by place", values, [])):
            return None
        try:
            return as_table(json.loads(f"[{','.join(fields for (fields,) in rows)}]"))
        except (ValueError, TypeError, pa.ArrowException) as error:
            raise self._damaged(error) from error

    def forget(self, users: pa.Array) -> None:
        if self.exists():
            with self._open(writing=True) as database:
                wanted = json.dumps(users.to_pylist())
                database.execute("delete from events where user in (select value from json_each(?))", [wanted])
                database.execute("vacuum")

    def _ask(self, query: str, values: Sequence[Any], if_none: list[Any]) -> list[Any]:
        if not self.exists():
            return if_none
        with self._open(writing=False) as database:
            # A writer may have made the file, and not yet its table.
            if not database.execute("select 1 from sqlite_master where name = 'events' and type = 'table'").fetchone():
                return if_none
            return database.execute(query, values).fetchall()

    @contextmanager
    def _open(self, writing: bool) -> Iterator[sqlite3.Connection]:
        try:
            if writing and not self.exists():
                os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
                flush(self.path.parent)
            with closing(sqlite3.connect(self.path, WAIT_FOR_WRITER_SECONDS, isolation_level=None)) as database:
                if writing:
                    database.executescript(f"pragma synchronous = extra; pragma secure_delete = on; {_TABLES}")
                yield database
        except (sqlite3.OperationalError, OSError) as error:
            raise RetryableError(f"Cannot use {self.path}: {error}.") from error
        except sqlite3.Error as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.path} is damaged: {error}.\nRestore it from a copy, or move it away.")


def as_table(events: Sequence[Mapping[str, str]]) -> pa.Table:
    names = sorted(set().union(*events))
    return pa.Table.from_pylist(events, pa.schema([(name, pa.large_string()) for name in names]))
