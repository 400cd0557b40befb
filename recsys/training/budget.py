"""Sharing `--time-limit` among the steps of training."""

import math
import time
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Deadline:
    at: float = math.inf

    @classmethod
    def after(cls, seconds: float | None) -> Self:
        return cls() if seconds is None else cls(time.monotonic() + seconds)

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self.at

    @property
    def seconds_left(self) -> float:
        return max(self.at - time.monotonic(), 0)

    def share(self, fraction: float) -> Self:
        """An earlier deadline, that fraction of the way from now to this one."""
        now = time.monotonic()
        return type(self)(now + (self.at - now) * fraction)
