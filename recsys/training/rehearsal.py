"""Living through the log's last windows as production would: catch the towers up, recommend, see what happened."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.data.growth import clock_after
from recsys.data.log import EventLog
from recsys.data.splits import MAX_WINDOWS, Window, plan_fresh_windows, plan_windows
from recsys.evaluation.compare import Trial
from recsys.index.build import exact_index
from recsys.model.model import Model
from recsys.pipeline.stages import Pipeline
from recsys.progress import Progress
from recsys.ranking.inputs import ItemInputs
from recsys.ranking.signals import Signals
from recsys.retrieval.blend import Blend
from recsys.retrieval.retriever import Audience, Retriever
from recsys.signals.factors import item_factors
from recsys.tensors.hashing import scramble
from recsys.tensors.ragged import lookup
from recsys.training.budget import Deadline
from recsys.training.towers import TowerTrainer
from recsys.training.trials import Replay

LEAST_QUERIES, MAX_QUERIES = 800, 25_000  # per window
QUERIES_PER_SECOND_OF_LIMIT = 80  # so that replaying them leaves most of a time limit for learning
MAX_SEARCHED_PAIRS = 5_000_000_000  # per window, as windows search exactly
SEARCHED_PAIRS_PER_SECOND_OF_LIMIT = 8_000_000
TOWER_VALIDATION_SHARE = 8  # the towers are checked often, so on this many times fewer users
LEAST_VALIDATION_USERS = 100  # the noise in fewer would stop the towers long before their best
CATCH_UP_SHARE = 1.0  # of the towers' first training, over all windows
FINAL_SHARE = 0.35
COLD_WINDOWS = 2
HIDDEN_ONE_IN = 5  # items
LEAST_EVENTS_FOR_AN_ID = 20  # in the ranker, whose id tables overfit quickly


@dataclass(frozen=True)
class Scene:
    """The system at one cut-off, which knows nothing of the trial's answers."""

    window: Window
    pipeline: Pipeline
    items: ItemInputs
    trial: Trial  # to be judged on
    lesson: Trial  # to learn from


class Rehearsal:
    def __init__(
        self,
        data: Dataset,
        config: Config,
        device: torch.device,
        seconds: float = math.inf,
        previous: Model | None = None,
    ) -> None:
        """With `previous`, the windows hold only events that its towers have not learnt."""
        self.data, self.config, self.log, self.is_warm = data, config, data.log.to(device), previous is not None
        self.towers = TowerTrainer(data, config.tower, device, previous)
        self.anonymous, in_catalogue = data.ledgers.anonymous.log.to(device), data.items.in_catalogue.to(device)
        self.replay = Replay(
            data.schema, self.log, self.towers.context, self.towers.user_features, in_catalogue, config.seed
        )
        searchable = min(MAX_SEARCHED_PAIRS, seconds * SEARCHED_PAIRS_PER_SECOND_OF_LIMIT) / len(data.items)
        self.limit = int(max(min(MAX_QUERIES, searchable, seconds * QUERIES_PER_SECOND_OF_LIMIT), LEAST_QUERIES))
        self.tower_curve: list[float] = []
        self.scenes: list[Scene] = []  # one per window, oldest first
        self.cold_scenes: list[Scene] = []  # in which only items with hidden events are ranked
        if previous:
            taught = previous.taught.padded(len(data.items), self.log.n_users).to(device)
            self.clock = clock_after(previous.clock, data)
            self.windows = self._usable(
                plan_fresh_windows(self.log, self.clock, previous.record.learnt_until, taught.lengths)
            )
            self.blend, self.ranker_row = deepcopy(previous.blend).to(device), taught.ranker_row
            return
        self.clock, windows = plan_windows(self.log, data.schema.timed)
        self.clock = clock_after(self.clock, data)
        # One to learn from and one to judge by, or else none.
        self.windows = windows if len(windows := self._usable(windows)) >= 2 else []
        # Counted before the first window: an id's having a row must not hint at the labels.
        earliest = self.windows[0].known(self.log) if self.windows else self.log
        common = torch.bincount(earliest.item, minlength=len(data.items)) >= LEAST_EVENTS_FOR_AN_ID
        self.blend, self.ranker_row = Blend(data.schema.repeats).to(device), common.cumsum(0) * common

    def _usable(self, windows: list[Window]) -> list[Window]:
        return [window for window in windows if self.replay.trial(window, 1)]

    def run(self, deadline: Deadline, progress: Progress) -> None:
        """Leaves the towers trained on the whole log."""
        if not self.windows and not self.is_warm:
            self.towers.fit(self.log, self.clock, None, deadline, progress)
            return
        if not self.is_warm:
            first = self.windows[0]
            trial = self.replay.trial(first, self.limit // TOWER_VALIDATION_SHARE + 1, in_context=True)
            judge = trial if len(trial) >= LEAST_VALIDATION_USERS else None
            self.tower_curve = self.towers.fit(first.known(self.log), first.clock, judge, deadline.share(0.5), progress)
        share = CATCH_UP_SHARE / max((MAX_WINDOWS if self.is_warm else len(self.windows)) - 1, 1)
        with progress.task("Replaying the latest windows", len(self.windows) + 1) as advance:
            for to_come, window in zip(range(len(self.windows) - 1, -1, -1), self.windows, strict=True):
                known = window.known(self.log)
                if self.scenes:
                    self.towers.refresh(known, window.clock, share, deadline.share(1 / (to_come + 3)))
                trial = lesson = (self.replay.lesson if to_come else self.replay.trial)(window, self.limit)
                if not to_come and self.data.schema.context.features:
                    lesson = self.replay.trial(window, self.limit, in_context=True)
                self.scenes.append(replace(self._scene(window, known, trial), lesson=lesson))
                if 0 < to_come <= COLD_WINDOWS and len(self.data.schema.item_features):
                    self.cold_scenes += self._cold_scenes(window, known, to_come)
                advance(1)
            self.towers.refresh(self.log, self.clock, FINAL_SHARE, deadline)

    def _cold_scenes(self, window: Window, known: EventLog, salt: int) -> list[Scene]:
        rows = torch.arange(len(self.data.items), device=known.item.device)
        hidden = self.replay.in_catalogue & (scramble(rows, self.config.seed + salt) % HIDDEN_ONE_IN == 0)
        trial = self.replay.lesson(window, self.limit // 4 + 1, hidden)
        known = known.keep(~lookup(hidden, known.item))
        return [self._scene(window, known, trial, hidden)] if trial and known else []

    def _scene(self, window: Window, known: EventLog, trial: Trial, hidden: Tensor | None = None) -> Scene:
        schema, settings, anonymous = self.data.schema, self.config.ranker, self.anonymous
        vectors, tower = self.towers.item_vectors(hidden), deepcopy(self.towers.towers.user)
        if window.clock.timed:
            anonymous = anonymous.keep(anonymous.time <= window.clock.now)
        if hidden is not None:
            anonymous = anonymous.keep(~lookup(hidden, anonymous.item))
        audience = Audience.of(known, anonymous, window.clock, len(vectors), schema.repeats)
        retriever = Retriever(tower, exact_index(vectors), audience, self.blend, window.clock, schema.repeats)
        attributes = self.towers.attributes
        signals = Signals(retriever, item_factors(known, len(vectors), self.config.seed), attributes, settings.history)
        items = ItemInputs(
            self.ranker_row if hidden is None else self.ranker_row * ~hidden, attributes.features, vectors
        )
        return Scene(window, Pipeline(retriever, signals, settings.candidates), items, trial, trial)
