"""Work that several signal groups or sources have in common."""

from collections.abc import Callable
from typing import Self, cast


class SharedWork:
    def once[Shared](self, compute: Callable[[Self], Shared]) -> Shared:
        """`compute(self)`, the first time that it is asked for."""
        done = self.__dict__.setdefault("_done", {})  # as `cached_property` does, since subclasses are frozen
        if compute not in done:
            done[compute] = compute(self)
        return cast(Shared, done[compute])
