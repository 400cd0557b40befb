"""What arrived live, beside the generations.

Events stay until every generation holds them. Of items, it keeps the latest value that was sent for each column.
"""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from pyarrow.json import ParseOptions, ReadOptions, read_json
from torch import Tensor

from recsys.bundle.folder import JOURNAL, WAIT_FOR_WRITER_SECONDS, ModelFolder
from recsys.disk import flush
from recsys.errors import DeniedError, InputError, RetryableError
from recsys.ingest.ids import fingerprints
from recsys.ingest.roles import ITEM, TIME, USER
from recsys.ingest.tables import is_text
from recsys.ingest.times import wall_clock

LAST_PLACE = 2**63 - 1
ROWS_PER_DELETE, MOST_FREE_SHARE = 5000, 0.4
KEY = "recsys_key"  # a field that is the same for an event that is sent again
_SESSION, _USER, _KEY = (f"json_extract(fields, '$.{name}')" for name in ("session_id", USER, KEY))
_LIST, _BETWEEN = "(select value from json_each(?))", "place > ? and place <= ?"
_TABLES = f"""
create table if not exists events (place integer primary key, user text, fields text not null);
create index if not exists by_user on events (user, place);
create index if not exists by_session on events ({_SESSION}) where {_SESSION} is not null;
create index if not exists by_key on events ({_KEY}) where {_KEY} is not null;
create table if not exists items (item text, name text, value text, place integer, primary key (item, name));
create index if not exists by_place on items (place);
"""


class TooManyEventsError(Exception):
    pass


class Journal:
    """An event's place is the time of its arrival, so places keep rising even if the file is replaced."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL

    def exists(self) -> bool:
        return os.access(self.path, os.F_OK)  # every list asks, and this raises no exception inside

    def append(
        self, events: Sequence[Mapping[str, str]], sessions_as_users: Mapping[str, str] | None = None
    ) -> list[bool]:
        """Returns which were new. They are on disk by then. Each is its fields as text, by column name.

        An anonymous event is filed under the id that its session has as a user.
        """
        names, keys = sessions_as_users or {}, [event.get(KEY) for event in events]
        with self._open(writing=True) as database:
            database.execute("begin immediate")
            query = f"select {_KEY} from events where {_KEY} in {_LIST}"
            held = {key for (key,) in database.execute(query, [json.dumps(keys)])}
            firsts = {key: at for at, key in reversed(list(enumerate(keys))) if key not in held}
            is_new = [key is None or firsts.get(key) == at for at, key in enumerate(keys)]
            first = _next_place(database, "events")
            rows = [
                (first + at, event.get(USER) or names.get(event.get("session_id", "")), json.dumps(event))
                for at, event in enumerate(compress(events, is_new))
            ]
            database.executemany("insert into events values (?, ?, ?)", rows)
            database.execute("commit")
        return is_new

    def put_items(self, items: Sequence[Mapping[str, str]]) -> None:
        """They are on disk by then. Each is its columns as text, with its id."""
        with self._open(writing=True) as database:
            database.execute("begin immediate")
            place = _next_place(database, "items")
            cells = [(item[ITEM], name, value, place) for item in items for name, value in item.items()]
            database.executemany("insert or replace into items values (?, ?, ?, ?)", cells)
            database.execute("commit")

    def last_item_place(self, until: int = LAST_PLACE) -> int:
        return int(
            self._ask("select coalesce(max(place), 0) from items where place <= ?", [until], [(0,)], "items")[0][0]
        )

    def items(self, after: int) -> tuple[list[pa.Table], int]:
        """Those that changed since, in a table for each set of columns; and the place up to which that is."""
        query = (
            "select group_concat(fields, char(10)), max(place) from (select json_group_object(name, value) as fields, "
            "json_group_array(name) as names, max(place) as place from "
            "(select * from items indexed by by_place where place > ? order by item, name) "
            "group by item) group by names"
        )
        found = self._ask(query, [after], [], "items")
        try:
            tables = [_parsed(lines.encode(), [ITEM]) for lines, _ in found]
        except (ValueError, TypeError, pa.ArrowException) as error:
            raise self._damaged(error) from error
        return tables, max((place for _, place in found), default=after)

    def last_place(self) -> int:
        return self._ask("select coalesce(max(place), 0) from events", [], [(0,)])[0][0]  # type: ignore[no-any-return]

    def place_before(self, until: int, count: int) -> int:
        """That of the event before the last `count` up to this place, or 0."""
        found = self._ask(
            "select place from events where place <= ? order by 1 desc limit 1 offset ?", [until, count], []
        )
        return int(found[0][0]) if found else 0

    def count(self, after: int, until: int = LAST_PLACE) -> int:
        return int(self._ask(f"select count(*) from events where {_BETWEEN}", [after, until], [(0,)])[0][0])

    def places(self, after: int, count: int) -> list[int]:
        """Those of the next events."""
        query = "select place from events where place > ? order by 1 limit ?"
        return [place for (place,) in self._ask(query, [after, count], [])]

    def users(self, after: int, until: int) -> pa.Array:
        query = "select distinct user from events where place > ? and place <= ? and user is not null"
        return pa.array([user for (user,) in self._ask(query, [after, until], [])], pa.large_string())

    def read(
        self, after: int, until: int = LAST_PLACE, users: pa.Array | None = None, most: int | None = None
    ) -> pa.Table | None:
        """In the order of their arrival, or None if there are none. It gives up on more than `most` of the users'."""
        if not self.exists():
            return None
        query = f"select fields from events where {_BETWEEN}"
        values: list[Any] = [after, until]
        if users is not None:
            # With every event of their sessions, which shows who else has logged in to those.
            query = (
                f"with own as (select place, fields from events where {_BETWEEN} and user in {_LIST} limit ?4) "
                "select fields from (select * from own union select place, fields from events "
                f"where {_SESSION} in (select {_SESSION} from own) and +place > ?1 and +place <= ?2)"
            )
            values += [json.dumps(users.drop_null().to_pylist()), -1 if most is None else most + 1]
        if not (rows := self._ask(f"{query} order by place", values, [])):
            return None
        if most is not None and len(rows) > most:
            raise TooManyEventsError
        try:
            return _parsed("\n".join([fields for (fields,) in rows]).encode(), [TIME])
        except (ValueError, TypeError, pa.ArrowException) as error:
            raise self._damaged(error) from error

    def forget(self, users: pa.Array, sessions: Tensor) -> Tensor:
        """With the anonymous events of their sessions. Those are given as hashes, and returned with any found here."""
        if not self.exists():
            return sessions
        with self._open(writing=True) as database:
            wanted = json.dumps(users.to_pylist())
            database.execute("begin immediate")
            query = f"select {_SESSION}, max(user in {_LIST}) from events where {_SESSION} is not null group by 1"
            found = database.execute(query, [wanted]).fetchall()
            ids = pa.array([session for session, _ in found], pa.large_string())
            hashes = fingerprints(ids)
            is_theirs = torch.isin(hashes, sessions) | torch.tensor([bool(own) for _, own in found], dtype=torch.bool)
            theirs = json.dumps(ids.filter(is_theirs.numpy()).to_pylist())
            database.execute(
                f"delete from events where user in {_LIST} or ({_SESSION} in {_LIST} and {_USER} is null)",
                [wanted, theirs],
            )
            database.execute("commit")
            database.execute("vacuum")
        return torch.cat([sessions, hashes[is_theirs]])

    def drop(self, places: Sequence[int]) -> None:
        """In small steps, so that a server's requests wait little."""
        if not places:
            return
        with self._open(writing=True) as database:
            for start in range(0, len(places), ROWS_PER_DELETE):
                wanted = json.dumps(places[start : start + ROWS_PER_DELETE])
                database.execute(f"delete from events where place in {_LIST}", [wanted])
            # New events fill the free pages, so copying the file seldom pays.
            free, pages = (database.execute(f"pragma {name}_count").fetchone()[0] for name in ("freelist", "page"))
            if free > MOST_FREE_SHARE * pages:
                database.execute("vacuum")

    def sessions(self, after: int, until: int) -> tuple[pa.Array, Tensor]:
        """Their ids, and whether someone has logged in to each."""
        query = f"select {_SESSION}, count({_USER}) from events where {_BETWEEN} and {_SESSION} is not null group by 1"
        found = self._ask(query, [after, until], [])
        ids = pa.array([session for session, _ in found], pa.large_string())
        return ids, torch.tensor([logins > 0 for _, logins in found], dtype=torch.bool)

    def users_among(self, ids: pa.Array) -> pa.Array:
        query = f"select distinct user from events where user in {_LIST} and {_USER} is not null"
        return pa.array([id for (id,) in self._ask(query, [json.dumps(ids.to_pylist())], [])], pa.large_string())

    def owners(self, sessions: pa.Array, after: int) -> dict[str, str]:
        """For those that anybody has logged in to, the user who last did."""
        query = (
            f"select {_SESSION}, user from events where {_SESSION} in {_LIST} and +place > ? and {_USER} is not null "
            f"order by json_extract(fields, '$.{TIME}'), place"
        )
        return dict(self._ask(query, [json.dumps(sessions.to_pylist()), after], []))

    def _ask(self, query: str, values: Sequence[Any], if_none: list[Any], table: str = "events") -> list[Any]:
        if not self.exists():
            return if_none
        with self._open(writing=False) as database:
            # A writer may have made the file, and not yet its table.
            if not database.execute(
                "select 1 from sqlite_master where name = ? and type = 'table'", [table]
            ).fetchone():
                return if_none
            return database.execute(query, values).fetchall()

    @contextmanager
    def _open(self, writing: bool) -> Iterator[sqlite3.Connection]:
        try:
            if writing and not self.exists():
                os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
                ModelFolder(self.path.parent).share(self.path)
                flush(self.path.parent)
            with closing(sqlite3.connect(self.path, timeout=WAIT_FOR_WRITER_SECONDS, isolation_level=None)) as database:
                if writing:
                    database.executescript(f"pragma synchronous = extra; pragma secure_delete = on; {_TABLES}")
                yield database
        except (sqlite3.OperationalError, OSError) as error:
            needs = (self.path, self.path.parent) if writing else (self.path,)
            if any(path.exists() and not os.access(path, os.W_OK if writing else os.R_OK) for path in needs):
                raise DeniedError(f"This account may not {'write' if writing else 'read'} {self.path}.") from error
            raise RetryableError(f"Cannot use {self.path}: {error}.") from error
        except sqlite3.Error as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.path} is damaged: {error}.\nRestore it from a copy, or move it away.")


def _next_place(database: sqlite3.Connection, table: str) -> int:
    return max(wall_clock(), int(database.execute(f"select max(place) from {table}").fetchone()[0] or 0) + 1)


def as_table(events: Sequence[Mapping[str, str]]) -> pa.Table:
    names = sorted(set().union(*events))
    return pa.Table.from_pylist(events, pa.schema([(name, pa.large_string()) for name in names]))


def _parsed(lines: bytes, names: Sequence[str]) -> pa.Table:
    """As `as_table`, but by Arrow, which lets a server's other threads run. `names` are known to be text."""
    as_text = ParseOptions(explicit_schema=pa.schema([(name, pa.large_string()) for name in names]))
    table = read_json(pa.BufferReader(lines), ReadOptions(use_threads=False, block_size=2**24), as_text)
    if not all(map(is_text, table.columns)):  # a context's date was taken for one
        return _parsed(lines, table.column_names)
    names = sorted(name for name in table.column_names if table[name].null_count < len(table))
    return pa.table({name: table[name].cast(pa.large_string()) for name in names})
