"""The model that is being served. A new version replaces it only once it has been verified and has answered."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from recsys.api.options import Options
from recsys.api.recommender import Recommender, load_version
from recsys.bundle.folder import Generation, ModelFolder
from recsys.errors import RecsysError, collecting_notes
from recsys.pipeline.engine import Engine
from recsys.progress import Progress, printable

SECONDS_BETWEEN_LOOKS, SECONDS_BETWEEN_RETRIES, SECONDS_OF_GRACE = 0.25, 5, 1
QUICK_SECONDS = 0.1


class CurrentModel:
    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.device = ModelFolder(folder), device
        self.recommender = self._opened(self.folder.current())
        self.problem: str | None = None  # with the newest version, or with the journal
        self._fine_at, self._has_items = time.monotonic(), _has_items(self.recommender.live.current)
        self.swaps = 0
        self._failed: tuple[Generation | None, float] = (None, 0)

    @property
    def failure(self) -> str | None:
        """Why it is not fit to serve. A problem that the next look clears up is none."""
        if self.problem and time.monotonic() - self._fine_at > SECONDS_OF_GRACE:
            return self.problem
        return None if self._has_items else "The standing rules leave no item to list."

    def watch(self, stop: threading.Event) -> None:
        while not stop.wait(SECONDS_BETWEEN_LOOKS):
            self.look()

    def look(self) -> None:
        generation = None
        try:
            generation = self.folder.current()
            if generation == self._failed[0] and time.monotonic() < self._failed[1]:
                return
            if generation.id != self.recommender.id:
                self.recommender = self._opened(generation)
                self.swaps += 1
                Progress().say(f"Now serving {generation.id}.")
            self._has_items = _has_items(self.recommender.live.latest())
            self.problem, self._fine_at = None, time.monotonic()
        except Exception as error:  # whatever is wrong with the new version, the old one must go on
            if str(error) != self.problem:
                Progress().say(f"Still serving {self.recommender.id}: {printable(str(error))}")
            self.problem, self._failed = str(error), (generation, time.monotonic() + SECONDS_BETWEEN_RETRIES)

    def catch_up(self) -> None:
        """If that is quick. The events are stored by now, so a failure here is for `look` to report."""
        if self.recommender.live.seconds < QUICK_SECONDS:
            with suppress(RecsysError):
                self.recommender.live.latest()

    def take_items(self) -> None:
        """Those that were posted are then in force, and the standing rules are ready for the next request."""
        self._has_items = _has_items(self.recommender.live.with_items())

    def _opened(self, generation: Generation) -> Recommender:
        recommender = load_version(self.folder, generation, self.device, verify=True, mapped=False)
        with collecting_notes():
            engine = recommender.live.latest()
            engine.recommend(recommender.users.find(None), Options().request(engine))
        _ = recommender.model.latest_event  # it reads the whole log, which /health must not wait for
        return recommender


def _has_items(engine: Engine) -> bool:
    with collecting_notes():
        return Options().request(engine).longest > 0
