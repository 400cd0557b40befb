"""An engine whose trends and items follow the journal. Every interface that serves gets its engine here."""

import threading
import time
from dataclasses import replace

import pyarrow as pa

from recsys.api.live import journal_events
from recsys.api.posted_items import posted_items
from recsys.bundle.journal import Journal
from recsys.model.live import caught_up, with_changed_items
from recsys.pipeline.engine import Engine

LIVE_EVENTS = 200_000  # the latest that are not in the model; they bound the cost of catching up
# Catching up earns a rest this many times as long, and may run that far ahead of its rests after a quiet spell.
REST_PER_WORK, LEAST_REST_SECONDS, BURST_SECONDS = 4, 0.5, 10.0


class LiveEngine:
    def __init__(self, counted: Engine, journal: Journal | None) -> None:
        self.counted, self.journal, self.current = counted, journal, counted
        self._catalogue, self._follows_events = counted, counted.model.networks.plan.catches_up
        self.place, self.n_events = counted.model.journal_place, 0  # that `current` has read
        self.seconds = 0.0  # that the last catching up took
        self._rows: pa.Table | None = None
        self._rested_at, self._lock = -BURST_SECONDS, threading.RLock()

    def latest(self) -> Engine:
        """With all of the journal's events, or under a steady stream with all but those of the last seconds."""
        is_due = self._follows_events and time.monotonic() >= self._rested_at
        if self.journal and is_due and (place := self.journal.last_place()) > self.place:
            return self.until(place)
        return self.with_items()

    def until(self, place: int) -> Engine:
        """With the journal's events up to that place, whenever it is asked. Its items are the latest."""
        with self._lock:
            if place <= self.counted.model.journal_place or not self.journal or not self._follows_events:
                return self.catalogue()
            if place < self.place:
                return LiveEngine(self.catalogue(), self.journal).until(place)
            if place > self.place:
                self._catch_up(self.journal, place)
            return self.with_items()

    def with_items(self) -> Engine:
        """`current`, once it has every item that was posted."""
        if self._is_behind(self.current):
            with self._lock:
                self.current = self.catalogue() if self.current is self._catalogue else self._restocked(self.current)
        return self.current

    def catalogue(self) -> Engine:
        """With every item that was posted, and none of the journal's events."""
        if self._is_behind(self._catalogue):
            with self._lock:
                was_current, self._catalogue = self.current is self._catalogue, self._restocked(self._catalogue)
                self.current = self._catalogue if was_current else self.current
        return self._catalogue

    def _is_behind(self, engine: Engine) -> bool:
        return bool(self.journal and self.journal.last_item_place() > engine.model.item_place)

    def _restocked(self, engine: Engine) -> Engine:
        tables, place = posted_items(engine.model, self.journal)
        if not tables:  # another thread was first
            return engine
        return Engine(replace(with_changed_items(engine.model, tables), item_place=place), engine.device)

    def _catch_up(self, journal: Journal, place: int) -> None:
        started, model = time.monotonic(), self.catalogue().model
        if fresh := journal.read(max(self.place, journal.place_before(place, LIVE_EVENTS)), place):
            rows = pa.concat_tables([self._rows, fresh], promote_options="default") if self._rows else fresh
            rows = rows[-LIVE_EVENTS:].combine_chunks()
            if events := journal_events(model, journal, rows):
                self.current = Engine(caught_up(model, events), self.counted.device)
            self._rows, self.n_events = rows, self.n_events + len(fresh)
        self.place, self.seconds = place, time.monotonic() - started
        rest = max(REST_PER_WORK * self.seconds, LEAST_REST_SECONDS)
        self._rested_at = max(self._rested_at, started - BURST_SECONDS) + self.seconds + rest
