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
from recsys.evaluation.compare import Holdout
from recsys.index.build import exact_index
from recsys.model.model import Model
from recsys.pipeline.stages import Pipeline
from recsys.progress import Progress
from recsys.ranking.inputs import ItemInputs
from recsys.ranking.signals import Signals
from recsys.retrieval.blend import Blend
from recsys.retrieval.retriever import ItemStatistics, Retriever
from recsys.signals.factors import item_factors
from recsys.tensors.hashing import scramble
from recsys.tensors.ragged import lookup
from recsys.training.budget import Deadline
from recsys.training.holdouts import HoldoutSampler
from recsys.training.towers import TowerTrainer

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
class Fold:
    """The system at one cut-off, which knows nothing of the holdout's answers."""

    window: Window
    pipeline: Pipeline
    items: ItemInputs
    holdout: Holdout  # to be judged on
    for_training: Holdout  # to learn from


class Backtest:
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
        self.anonymous, in_catalogue = data.store.anonymous.log.to(device), data.items.in_catalogue.to(device)
        self.sampler = HoldoutSampler(
            data.schema, self.log, self.towers.context, self.towers.user_features, in_catalogue, config.seed
        )
        searchable = min(MAX_SEARCHED_PAIRS, seconds * SEARCHED_PAIRS_PER_SECOND_OF_LIMIT) / len(data.items)
        self.limit = int(max(min(MAX_QUERIES, searchable, seconds * QUERIES_PER_SECOND_OF_LIMIT), LEAST_QUERIES))
        self.tower_curve: list[float] = []
        self.folds: list[Fold] = []  # one per window, oldest first
        self.cold_folds: list[Fold] = []  # in which only items with hidden events are ranked
        if previous:
            trained = previous.trained.padded(len(data.items), self.log.n_users).to(device)
            self.clock = clock_after(previous.clock, data)
            self.windows = self._usable(
                plan_fresh_windows(self.log, self.clock, previous.record.learnt_until, trained.lengths)
            )
            self.blend, self.ranker_row = deepcopy(previous.blend).to(device), trained.ranker_row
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
        return [window for window in windows if self.sampler.holdout(window, 1)]

    def run(self, deadline: Deadline, progress: Progress) -> None:
        """Leaves the towers trained on the whole log."""
        if not self.windows and not self.is_warm:
            self.towers.fit(self.log, self.clock, None, deadline, progress)
            return
        if not self.is_warm:
            first = self.windows[0]
            holdout = self.sampler.holdout(first, self.limit // TOWER_VALIDATION_SHARE + 1, in_context=True)
            judge = holdout if len(holdout) >= LEAST_VALIDATION_USERS else None
            self.tower_curve = self.towers.fit(first.known(self.log), first.clock, judge, deadline.share(0.5), progress)
        share = CATCH_UP_SHARE / max((MAX_WINDOWS if self.is_warm else len(self.windows)) - 1, 1)
        with progress.task("Replaying the latest windows", len(self.windows) + 1) as advance:
            for to_come, window in zip(range(len(self.windows) - 1, -1, -1), self.windows, strict=True):
                known = window.known(self.log)
                if self.folds:
                    self.towers.refresh(known, window.clock, share, deadline.share(1 / (to_come + 3)))
                holdout = for_training = (self.sampler.for_training if to_come else self.sampler.holdout)(
                    window, self.limit
                )
                if not to_come and self.data.schema.context.features:
                    for_training = self.sampler.holdout(window, self.limit, in_context=True)
                self.folds.append(replace(self._fold(window, known, holdout), for_training=for_training))
                if 0 < to_come <= COLD_WINDOWS and len(self.data.schema.item_features):
                    self.cold_folds += self._cold_folds(window, known, to_come)
                advance(1)
            self.towers.refresh(self.log, self.clock, FINAL_SHARE, deadline)

    def _cold_folds(self, window: Window, known: EventLog, salt: int) -> list[Fold]:
        rows = torch.arange(len(self.data.items), device=known.item.device)
        hidden = self.sampler.in_catalogue & (scramble(rows, self.config.seed + salt) % HIDDEN_ONE_IN == 0)
        holdout = self.sampler.for_training(window, self.limit // 4 + 1, hidden)
        known = known.keep(~lookup(hidden, known.item))
        return [self._fold(window, known, holdout, hidden)] if holdout and known else []

    def _fold(self, window: Window, known: EventLog, holdout: Holdout, hidden: Tensor | None = None) -> Fold:
        schema, settings, anonymous = self.data.schema, self.config.ranker, self.anonymous
        vectors, tower = self.towers.item_vectors(hidden), deepcopy(self.towers.towers.user)
        if window.clock.timed:
            anonymous = anonymous.keep(anonymous.time <= window.clock.now)
        if hidden is not None:
            anonymous = anonymous.keep(~lookup(hidden, anonymous.item))
        audience = ItemStatistics.of(known, anonymous, window.clock, len(vectors), schema.repeats)
        retriever = Retriever(tower, exact_index(vectors), audience, self.blend, window.clock, schema.repeats)
        attributes = self.towers.attributes
        signals = Signals(retriever, item_factors(known, len(vectors), self.config.seed), attributes, settings.history)
        items = ItemInputs(
            self.ranker_row if hidden is None else self.ranker_row * ~hidden, attributes.features, vectors
        )
        return Fold(window, Pipeline(retriever, signals, settings.candidates), items, holdout, holdout)
