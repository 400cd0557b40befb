"""An event table to checked, graded columns."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.config import DateOrder
from recsys.errors import InputError
from recsys.ingest.grading import Grading, event_types
from recsys.ingest.ids import canonical, coded_ids, fingerprints, id_text, recoded
from recsys.ingest.kinds import PLAIN_CODE, is_kind
from recsys.ingest.numbers import strict_numbers
from recsys.ingest.roles import ITEM, TIME, USER
from recsys.ingest.sessions import LoginRows, SessionNamer, session_ids, session_names
from recsys.ingest.tables import Table
from recsys.ingest.times import NEVER, to_times
from recsys.tensors import spill
from recsys.tensors.hashing import mixed
from recsys.tensors.keys import occurrences
from recsys.tensors.ragged import true_at

WORTH_THREADS, MOST_FOR_THREADS = 100_000, 20_000_000  # rows; with more, all columns at once take too much memory
LEAST_DOUBLED = 40  # rows; fewer could come in pairs by chance


@dataclass(frozen=True)
class Events:
    table: Table  # the usable rows
    user: pa.DictionaryArray  # null for nobody
    session: Tensor  # where that is a session, a hash of its id; else 0
    logins: LoginRows | None  # of the whole table
    item: pa.DictionaryArray
    order: Tensor  # the time, or else the place in the file
    time: Tensor | None
    grade: Tensor
    code: Tensor  # its action and bits
    clicked: Tensor  # else it was only shown
    type: Tensor
    id: Tensor
    order_id: Tensor
    date_order: DateOrder | None
    dropped: dict[str, int]  # rows, by reason
    grading: Grading  # with these events' types
    is_export: bool  # else they arrived live
    whole_digest: str | None = None  # from before some were dropped

    def __len__(self) -> int:
        return len(self.grade)

    @property
    def by_someone(self) -> Tensor:
        return ~_blank(self.user)

    def where(self, wanted: Tensor) -> Self:
        if wanted.all():
            return self
        mask, time = pa.array(wanted.numpy()), None if self.time is None else self.time[wanted]
        changes: dict[str, Any] = {
            name: getattr(self, name)[wanted]
            for name in ("session", "order", "grade", "code", "clicked", "type", "id", "order_id")
        }
        table = replace(self.table, columns=self.table.columns.filter(mask))
        return replace(
            self, table=table, user=self.user.filter(mask), item=self.item.filter(mask), time=time, **changes
        )

    def dropping(self, unwanted: Tensor, reason: str, logins: LoginRows | None) -> Self:
        """It stays the same export, and so is not added a second time."""
        if not (count := int(unwanted.sum())) and len(logins or ()) == len(self.logins or ()):
            return self
        dropped, digest = (
            self.dropped | ({reason: count} if count else {}),
            self.digest() if self.time is None else None,
        )
        return replace(self.where(~unwanted), logins=logins, dropped=dropped, whole_digest=digest)

    def digest(self) -> str:
        """The same for the same rows in the same order, in any file form."""
        if self.whole_digest:
            return self.whole_digest
        hashes = mixed(fingerprints(self.user), fingerprints(self.item), self.type.long(), self.clicked.long())
        if self.logins and self.dropped:  # those without an item are in no row
            hashes = torch.cat([hashes, mixed(self.logins.session, fingerprints(self.logins.user))])
        return hashlib.sha256(hashes.numpy().tobytes() + self.grade.numpy().tobytes()).hexdigest()[:32]


def read_events(
    table: Table,
    columns: Mapping[str, str],
    grading: Grading,
    is_export: bool = True,
    name_sessions: SessionNamer = session_names,
) -> Events:
    """Live events were accepted one request at a time, so nothing about them as a whole is an error."""
    if not len(table):
        raise InputError(f"{table.name} has no rows. Export the events again.")
    steps: tuple[Callable[[Table, Mapping[str, str]], Any], ...] = (_users, _sessions, _items, _times)

    def read(step: Callable[[Table, Mapping[str, str]], Any]) -> Any:
        values = step(table, columns)
        if len(table) > MOST_FOR_THREADS:
            spill.release_memory()
        return values

    if WORTH_THREADS <= len(table) <= MOST_FOR_THREADS:
        with ThreadPoolExecutor(len(steps)) as pool:
            user, session, item, (time, date_order) = pool.map(read, steps)
    else:
        user, session, item, (time, date_order) = map(read, steps)
    order = torch.arange(len(table)) if time is None else torch.from_numpy(np.array(time.fill_null(NEVER)))
    user, session, logins = _identities(user, session, order, name_sessions)
    grading = grading.with_types_of(table, columns, is_export)
    grade, code = grading.read(table, columns)
    is_shown = is_kind(code, "shown")
    labels = _labels(table, columns, ~is_shown, is_export)
    was_clicked = is_shown & (labels > 0)  # an impression whose label says so
    grade, code = grade.masked_fill(was_clicked, 1), code.masked_fill(was_clicked, PLAIN_CODE)
    types, ids = spill.zeros(len(table), dtype=torch.int16), spill.zeros(len(table))
    if "event_type" in columns:
        types = fingerprints(event_types(table, columns)).short()

    failed = {f"no {ITEM}": _blank(item), "no label": labels.isnan(), "shown to nobody": _blank(user) & (labels <= 0)}
    if time is not None:
        failed[f"no {TIME}"] = _blank(time)
        time = order
    if "event_id" in columns:
        ids = fingerprints(canonical(id_text(table.column(columns["event_id"]), table.where(columns["event_id"]))))
        failed["an event_id seen before"] = again = _copies(ids, time)
        if again.any():  # the lines of an order may share one
            failed["an event_id seen before"] = _copies(mixed(ids, fingerprints(item)) * (ids != 0), time)
        if again.any() and is_export:
            _refuse_shared_ids(table, columns["event_id"], ids, fingerprints(user), fingerprints(item), time)
    if is_export and time is not None and len(table) >= LEAST_DOUBLED and len(table) % 2 == 0:
        failed["the export holds every row twice"] = _second_copies(
            [_codes(user), _codes(item), time, types.long(), ids]
        )
    usable, dropped = torch.ones(len(table), dtype=torch.bool), dict(table.dropped)
    for reason, rows in failed.items():
        if count := int((usable & rows).count_nonzero()):
            dropped[reason], usable = count, usable & ~rows
    if not usable.any() and is_export and not logins:
        reasons = ", ".join(f"{count:,} with {reason}" for reason, count in dropped.items())
        raise InputError(f"{table.name} has no usable rows: {reasons}.\nCheck the columns, or set them with --column.")
    events = Events(
        table=table,
        user=user,
        session=session,
        logins=logins,
        item=item,
        order=order,
        time=time,
        grade=grade,
        code=code,
        grading=grading,
        clicked=labels > 0,
        type=types,
        id=ids,
        order_id=_orders(table, columns),
        date_order=date_order,
        dropped=dropped,
        is_export=is_export,
    )
    return events.where(usable)


def _ids(table: Table, column: str, role: str = USER) -> pa.DictionaryArray:
    return coded_ids(table.column(column), table.where(column), table.settings.missing_ids.get(role))


def _items(table: Table, columns: Mapping[str, str]) -> pa.DictionaryArray:
    return _ids(table, columns[ITEM], ITEM)


def _users(table: Table, columns: Mapping[str, str]) -> pa.DictionaryArray | None:
    return _ids(table, columns[USER]) if USER in columns else None


def _sessions(table: Table, columns: Mapping[str, str]) -> pa.DictionaryArray | None:
    if "session_id" not in columns:
        return None
    session = _ids(table, columns["session_id"])
    return recoded(session, session_ids(session.dictionary))


def _orders(table: Table, columns: Mapping[str, str]) -> Tensor:
    if "order_id" not in columns:
        return spill.zeros(len(table), dtype=torch.int32)
    order = _ids(table, columns["order_id"], "order_id")
    return fingerprints(recoded(order, canonical(order.dictionary))).int()


def _identities(
    user: pa.DictionaryArray | None, session: pa.DictionaryArray | None, order: Tensor, name: SessionNamer
) -> tuple[pa.DictionaryArray, Tensor, LoginRows | None]:
    """Each row's user or else its session; for the latter, the session's hash; and the logins."""
    if session is None:
        return user, spill.zeros(len(order)), None
    hashes = fingerprints(session)
    named = recoded(session, name(session.dictionary, None if user is None else user.dictionary))
    if user is None:
        return named, hashes, None
    is_login = ~_blank(user) & ~_blank(session) & (order > NEVER)
    mask = pa.array(is_login.numpy())
    logins = LoginRows(hashes[is_login], named.filter(mask), user.filter(mask), order[is_login])
    codes = pc.coalesce(user.indices, pc.add(named.indices, pa.scalar(len(user.dictionary), user.indices.type)))
    either = pa.DictionaryArray.from_arrays(codes, pa.concat_arrays([user.dictionary, named.dictionary]))
    return either, hashes * _blank(user), logins or None


def _times(table: Table, columns: Mapping[str, str]) -> tuple[pa.Array | None, DateOrder | None]:
    if TIME not in columns:
        return None, table.settings.date_order
    return to_times(table.column(columns[TIME]), table.where(columns[TIME]), table.settings.date_order)


def _labels(table: Table, columns: Mapping[str, str], by_kind: Tensor, is_export: bool) -> Tensor:
    """A live event that was sent without a label is what its kind says."""
    if not (column := columns.get("label")):
        return by_kind.float()
    labels = torch.from_numpy(strict_numbers(table.column(column), table.where(column), table.settings.decimal_mark))
    return labels if is_export else torch.where(labels.isnan(), by_kind, labels)


def _blank(values: pa.Array) -> Tensor:
    return torch.from_numpy(values.is_null().to_numpy(zero_copy_only=False))


def _copies(ids: Tensor, time: Tensor | None) -> Tensor:
    """The rows that repeat an earlier row's event_id."""
    order = torch.arange(len(ids)) if time is None else time.argsort(stable=True)
    return torch.empty(len(ids), dtype=torch.bool).index_copy_(0, order, occurrences(ids[order]) > 0) & (ids != 0)


def _codes(ids: pa.DictionaryArray) -> Tensor:
    return torch.tensor(ids.indices.fill_null(-1).to_numpy())


def _second_copies(columns: Sequence[Tensor]) -> Tensor:
    """Of an export that was appended to itself; else none. Values that come in pairs cancel, which is quick to see."""
    if any(np.bitwise_xor.reduce(values.numpy()) for values in columns) or np.bitwise_xor.reduce(
        mixed(*columns).numpy()
    ):
        return torch.zeros_like(columns[0], dtype=torch.bool)
    return occurrences(mixed(*columns)) % 2 == 1


def _refuse_shared_ids(table: Table, column: str, ids: Tensor, user: Tensor, item: Tensor, time: Tensor | None) -> None:
    is_copy = occurrences(mixed(ids, user, item)) > 0
    is_same_moment = occurrences(mixed(ids, user, ids if time is None else time)) > 0
    if len(clashing := true_at((ids != 0) & (occurrences(ids) > 0) & ~is_copy & ~is_same_moment)):
        raise InputError(
            f'In {table.where(column)}, "{table.columns[column][int(clashing[0])]}" is on events of different users '
            "or times.\nGive each event an id of its own, or ignore the column with --column event_id="
        )
