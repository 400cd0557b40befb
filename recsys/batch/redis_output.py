"""Lists to Redis, as one hash from each user's id to a JSON list. It is filled under another name, and then renamed."""

import json
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from recsys.batch.database_output import DatabaseOutput
from recsys.batch.formats import json_text
from recsys.batch.output import LIST_COLUMNS, Record
from recsys.errors import InputError, RetryableError, needs_extra
from recsys.ingest.locations import address_and_name, without_password

LISTS_AT_ONCE = 1000  # Redis serves nobody else during a command
DRAFT_SECONDS = 3600  # a killed run's draft goes by itself
WAIT_SECONDS = 60
MARK = "written_by_recsys"


class RedisOutput(DatabaseOutput):
    def check_place(self, columns: Sequence[str]) -> None:
        if tuple(columns[1:]) != LIST_COLUMNS[1:]:
            raise InputError(
                f"{self.name} takes only the lists of `score`, `similar` and `related`. Choose a file or Postgres."
            )
        self.earlier_record()

    def earlier_record(self) -> Record | None:
        with self._connected() as client:
            return self._ours(client)

    def write_file(self, tables: Iterable[pa.Table], record: Record | None = None) -> None:
        lists, mark, draft = (self._key(name) for name in ("lists", "record", f"draft:{secrets.token_hex(8)}"))
        with self._connected() as client:
            try:
                n_lists = self._fill(client, draft, tables)
                with client.pipeline() as swap:
                    swap.watch(lists, mark, draft)
                    self._ours(swap)
                    if swap.hlen(draft) != n_lists:
                        raise RetryableError(f"{self.name} evicted the new lists. Give it more memory, and run again.")
                    swap.multi()
                    swap.unlink(lists)  # it frees the memory in the background, as a rename over it would not
                    if n_lists:
                        swap.rename(draft, lists).persist(lists)
                    swap.set(mark, json.dumps({MARK: True, **(record or {})})).execute()
            finally:
                with suppress(Exception):
                    client.unlink(draft)

    def _fill(self, client: Any, draft: str, tables: Iterable[pa.Table]) -> int:
        count = 0
        for users, lists in (_as_json(table) for table in tables if len(table)):
            for start in range(0, len(users), LISTS_AT_ONCE):
                users_part, lists_part = (part.slice(start, LISTS_AT_ONCE).to_pylist() for part in (users, lists))
                mapping = dict(zip(users_part, lists_part, strict=True))
                client.pipeline().hset(draft, mapping=mapping).expire(draft, DRAFT_SECONDS).execute()
            count += len(users)
        return count

    def _ours(self, client: Any) -> Record | None:
        """The record of the lists that are there. Any other keys of those names are refused."""
        if not client.exists(self._key("lists"), mark := self._key("record")):
            return None
        with suppress(ValueError, TypeError):
            if client.type(mark) == b"string" and (record := dict(json.loads(client.get(mark)))).pop(MARK, False):
                return record
        raise self.taken_error()

    def _key(self, name: str) -> str:
        return f"{address_and_name(self.location, 'PREFIX')[1]}:{name}"

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            import redis
        except ImportError as error:
            raise needs_extra("redis", self.name) from error
        address, password = address_and_name(self.location, "PREFIX")[0], os.environ.get("REDISCLI_AUTH")
        try:
            client = redis.Redis.from_url(address, password=password, socket_timeout=WAIT_SECONDS)
        except (ValueError, TypeError):
            raise InputError(f"{self.name} is not an address such as redis://HOST:6379/0#PREFIX.") from None
        try:
            with client:
                yield client
        except redis.RedisError as error:
            problem = f"Cannot write {self.name}: {without_password(error, self.location)}"
            is_full = isinstance(error, redis.OutOfMemoryError)
            if isinstance(error, redis.AuthenticationError | redis.ResponseError) and not is_full:
                raise InputError(f"{problem}\nCheck the address, the password and the account's rights.") from None
            raise RetryableError(f"{problem}\nRun again.") from None


def _as_json(rows: pa.Table) -> tuple[pa.Array, pa.Array]:
    """Each user's id, and their list. A user's rows lie side by side."""
    text = json_text(rows.select(["item_id", "score", "source"]), lines=True).removesuffix("\n")
    entries = pc.split_pattern(pa.array([text], pa.large_string()), "\n").values
    runs = pc.run_end_encode(rows[0].combine_chunks().cast(pa.large_string()))
    lists = pa.ListArray.from_arrays(pa.concat_arrays([pa.array([0], pa.int32()), runs.run_ends]), entries)
    left, comma, right, nothing = (pa.scalar(mark, pa.large_string()) for mark in ("[", ",", "]", ""))
    return runs.values, pc.binary_join_element_wise(left, pc.binary_join(lists, comma), right, nothing)
