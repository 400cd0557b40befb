"""Sessions: the ids under which anonymous events are kept, and the rows that join a session to a user."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from recsys.ingest.ids import canonical
from recsys.ingest.tables import matching, without

SESSION_PREFIX = "session-"
NO_SESSION = ("null", "none", "undefined", "(not set)")
# From sessions' ids, and those of the users in the same table, to the ids that the sessions have as users.
type SessionNamer = Callable[[pa.Array, pa.Array | None], pa.Array]


@dataclass(frozen=True)
class LoginRows:
    """The rows that have both ids, whether or not they have an item."""

    session: Tensor  # a hash of its id
    session_name: pa.DictionaryArray  # its id as a user
    user: pa.DictionaryArray
    order: Tensor  # the time, or else the place in the file

    def __len__(self) -> int:
        return len(self.session)

    def where(self, wanted: Tensor) -> Self:
        mask = pa.array(wanted.numpy())
        return type(self)(
            self.session[wanted], self.session_name.filter(mask), self.user.filter(mask), self.order[wanted]
        )


def session_ids(text: pa.Array) -> pa.Array:
    """Many visitors share the session "undefined", so a login to it would hand over strangers' events."""
    return without(canonical(text), pc.is_in(pc.utf8_lower(text), pa.array(NO_SESSION, text.type)))


def prefixed(sessions: pa.Array) -> pa.Array:
    return pc.utf8_replace_slice(sessions, 0, 0, SESSION_PREFIX)


def session_names(sessions: pa.Array, users: pa.Array | None) -> pa.Array:
    """Session 5 is not user 5. `users` is None in a log of sessions alone."""
    if users is None:
        return sessions
    return pc.if_else(pc.or_(matching(sessions, r"^\d+$"), pc.is_in(sessions, users)), prefixed(sessions), sessions)
