"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

Advance = Callable[[float], None]
SECONDS_BETWEEN_LINES = 15


def printable(text: str) -> str:
    """Without control characters, so that a title or a column's name cannot drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


@dataclass(frozen=True)
class Progress:
    visible: bool = True

    def say(self, message: str) -> None:
        if self.visible:
            print(message, file=sys.stderr, flush=True)

    @contextmanager
    def task(self, name: str, total: float) -> Iterator[Advance]:
        """Yields a function to call with each amount of work done."""
        if not (self.visible and sys.stderr.isatty()):
            yield self._lines(name, total)
            return
        from rich.console import Console
        from rich.progress import Progress as Bars

        with Bars(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
            bar = bars.add_task(name, total=total)
            yield lambda amount: bars.advance(bar, amount)

    def _lines(self, name: str, total: float) -> Advance:
        started = last_line = time.monotonic()
        done = 0.0

        def advance(amount: float) -> None:
            nonlocal done, last_line
            done += amount
            now = time.monotonic()
            if now - last_line >= SECONDS_BETWEEN_LINES and 0 < done < total:
                left = timedelta(seconds=round((now - started) * (total - done) / done))
                self.say(f"{name}: {done / total:.0%}, about {left} left")
                last_line = now

        return advance


SILENT = Progress(visible=False)
