"""An engine whose trends follow the journal. Every interface that serves gets its engine here."""

import threading
import time

import pyarrow as pa

from recsys.api.live import journal_events
from recsys.bundle.journal import Journal
from recsys.model.live import caught_up
from recsys.pipeline.engine import Engine

LIVE_EVENTS = 200_000  # the latest that are not in the model; they bound the cost of catching up
# Catching up earns a rest this many times as long, and may run that far ahead of its rests after a quiet spell.
REST_PER_WORK, LEAST_REST_SECONDS, BURST_SECONDS = 4, 0.5, 10.0


class LiveEngine:
    def __init__(self, counted: Engine, journal: Journal | None) -> None:
        self.counted, self.journal = counted, journal if counted.model.networks.plan.catches_up else None
        self.current = counted
        self.place, self.n_events = counted.model.journal_place, 0  # that `current` has read
        self.seconds = 0.0  # that the last catching up took
        self._rows: pa.Table | None = None
        self._rested_at, self._lock = -BURST_SECONDS, threading.Lock()

    def latest(self) -> Engine:
        """With all of the journal's events, or under a steady stream with all but those of the last seconds."""
        if self.journal and time.monotonic() >= self._rested_at and (place := self.journal.last_place()) > self.place:
            return self.until(place)
        return self.current

    def until(self, place: int) -> Engine:
        """With the journal's events up to that place, whenever it is asked."""
        with self._lock:
            if place <= self.counted.model.journal_place or not self.journal:
                return self.counted
            if place < self.place:
                return LiveEngine(self.counted, self.journal).until(place)
            if place > self.place:
                self._catch_up(self.journal, place)
            return self.current

    def _catch_up(self, journal: Journal, place: int) -> None:
        started, model = time.monotonic(), self.counted.model
        if fresh := journal.read(max(self.place, journal.place_before(place, LIVE_EVENTS)), place):
            rows = pa.concat_tables([self._rows, fresh], promote_options="default") if self._rows else fresh
            rows = rows[-LIVE_EVENTS:].combine_chunks()
            if events := journal_events(model, journal, rows):
                self.current = Engine(caught_up(model, events), self.counted.device)
            self._rows, self.n_events = rows, self.n_events + len(fresh)
        self.place, self.seconds = place, time.monotonic() - started
        rest = max(REST_PER_WORK * self.seconds, LEAST_REST_SECONDS)
        self._rested_at = max(self._rested_at, started - BURST_SECONDS) + self.seconds + rest
