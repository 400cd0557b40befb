"""Going through the log's last windows as production would: catch the towers up, recommend, see what happened."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import dropwhile

import torch
from torch import Tensor

from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.data.growth import clock_after
from recsys.data.splits import MAX_WINDOWS, Window, plan_fresh_windows, plan_windows
from recsys.data.standing import standing_events
from recsys.evaluation.holdout import Holdout
from recsys.index.build import exact_index
from recsys.model.model import Model
from recsys.model.networks import IdRows, Networks
from recsys.model.plan import SignalPlan
from recsys.model.snapshot import Snapshot
from recsys.pipeline.build import build_pipeline
from recsys.pipeline.stages import Pipeline
from recsys.progress import Progress
from recsys.retrieval.blend import Blend
from recsys.signals.group import TASKS, Task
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
FIRST_FIT_SHARE = 0.5  # of the time
COLD_WINDOWS = 2
COLD_QUERY_SHARE = 4  # they get this many times fewer queries
HIDDEN_ONE_IN = 5  # items
LEAST_EVENTS_FOR_AN_ID = 20  # in the ranker, whose id tables overfit quickly


@dataclass(frozen=True)
class Fold:
    """The system at one cut-off, which knows nothing of the holdout's answers."""

    pipeline: Pipeline
    holdout: Holdout


@dataclass(frozen=True)
class Validation:
    """The latest cut-off, at which the verdict is given. Its networks have no rankers yet."""

    snapshot: Snapshot
    networks: Networks
    holdout: Holdout  # as a nightly run would ask, unless:
    within_visits: bool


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
        self.data, self.config, self.device, self.is_warm = data, config, device, previous is not None
        searchable = min(MAX_SEARCHED_PAIRS, seconds * SEARCHED_PAIRS_PER_SECOND_OF_LIMIT) / len(data.items)
        self.limit = int(max(min(MAX_QUERIES, searchable, seconds * QUERIES_PER_SECOND_OF_LIMIT), LEAST_QUERIES))
        self.tower_curve: list[float] = []
        self.folds: list[Fold] = []  # one per window, oldest first
        self.cold_folds: list[Fold] = []  # in which only items with hidden events are ranked
        self.validation: Validation | None = None
        if previous:
            self.plan, grown = previous.networks.plan, previous.with_tables(data)
            self.clock = clock_after(previous.clock, data)
            since, lengths = previous.record.learnt_until, grown.trained_lengths
            if data.schema.order_lines:  # an update overwrites their values, so no cut-off may lie before the last one
                since, lengths = previous.clock.now, previous.data.store.padded(len(lengths)).interactions.log.lengths
            windows = plan_fresh_windows(data.log, self.clock, since, lengths)
            self.windows = self._with_answers(windows)
            self.blend, self.ranker_row = deepcopy(previous.networks.blend), grown.networks.id_rows.ranker
        else:
            self.plan = SignalPlan.of_registered(data.schema)
            # A cart takes days to become a purchase, however busy the shop is.
            whole_days = data.schema.has_funnel and not data.schema.grading.goal.is_final
            clock, windows = plan_windows(data.log, data.schema.timed, whole_days)
            self.clock, windows = clock_after(clock, data), self._with_answers(windows)
            self.windows = windows if len(windows) >= 2 else []  # one to learn from and one to judge by
            self.blend, self.ranker_row = Blend(self.plan.lists.blend), self._ranker_rows()
        self.blend.to(device)
        self.towers = TowerTrainer(data, config.tower, device, previous)

    def _with_answers(self, windows: list[Window]) -> list[Window]:
        """Those with something to learn from before them, and a goal event in them."""
        log, in_catalogue, everybody = self.data.log, self.data.items.in_catalogue, torch.arange(self.data.log.n_users)

        def has(start: Tensor | int, stop: Tensor) -> bool:
            goals = standing_events(log.histories(everybody, start, stop)).goal_events()
            return bool(lookup(in_catalogue, goals.item).any())

        windows = [window for window in windows if has(window.cutoff.lengths, window.stop)]
        return list(dropwhile(lambda window: not has(0, window.cutoff.lengths), windows))

    def _ranker_rows(self) -> Tensor:
        # Counted before the first window: an id's having a row must not hint at the labels.
        store = self.data.store.as_of(self.windows[0].cutoff) if self.windows else self.data.store
        counts = torch.bincount(store.to_learn_from().interactions.log.item, minlength=len(self.data.items))
        return (counts >= LEAST_EVENTS_FOR_AN_ID).cumsum(0) * (counts >= LEAST_EVENTS_FOR_AN_ID)

    def run(self, deadline: Deadline, progress: Progress) -> None:
        """Leaves the towers trained on the whole log."""
        if not self.is_warm:
            if not self.windows:
                self.towers.fit(self.data, self.clock, None, deadline, progress)
                return
            self._fit_towers(deadline.share(FIRST_FIT_SHARE), progress)
        share = CATCH_UP_SHARE / max((MAX_WINDOWS if self.is_warm else len(self.windows)) - 1, 1)
        with progress.task("Replaying the latest windows", len(self.windows) + 1) as advance:
            for to_come, window in zip(reversed(range(len(self.windows))), self.windows, strict=True):
                sampler = self._sampler(window)
                if self.folds:
                    self.towers.refresh(sampler.known, window.clock, share, deadline.share(1 / (to_come + 3)))
                self.folds.append(self._training_fold(sampler) if to_come else self._validation_fold(sampler))
                if 0 < to_come <= COLD_WINDOWS and len(self.data.schema.item_features):
                    self.cold_folds += self._cold_folds(sampler, salt=to_come)
                advance(1)
            self.towers.refresh(self.data, self.clock, FINAL_SHARE, deadline)

    def _sampler(self, window: Window) -> HoldoutSampler:
        known = self.data.as_of(window.cutoff)
        return HoldoutSampler(self.data, known, window, self.data.items.in_catalogue, self.config.seed)

    def _fit_towers(self, deadline: Deadline, progress: Progress) -> None:
        sampler = self._sampler(self.windows[0])
        holdout = sampler.for_towers(self.limit // TOWER_VALIDATION_SHARE + 1).to(self.device)
        judge = holdout if len(holdout) >= LEAST_VALIDATION_USERS else None
        self.tower_curve = self.towers.fit(sampler.known, sampler.window.clock, judge, deadline, progress)

    def _training_fold(self, sampler: HoldoutSampler) -> Fold:
        return self._fold(*self._system(sampler), sampler.for_training(self.limit))

    def _validation_fold(self, sampler: HoldoutSampler) -> Fold:
        system, holdout = self._system(sampler, tasks=TASKS), sampler.sample(self.limit).to(self.device)
        self.validation = Validation(*system, holdout, sampler.within_visits)
        if self.data.schema.has_funnel:
            return self._fold(*system, sampler.for_training(self.limit))
        has_context = bool(self.data.schema.context.features)
        return self._fold(*system, sampler.sample(self.limit, in_context=True) if has_context else holdout)

    def _cold_folds(self, sampler: HoldoutSampler, salt: int) -> list[Fold]:
        known, items = sampler.known, sampler.known.items
        hidden = items.in_catalogue & (scramble(torch.arange(len(items)), self.config.seed + salt) % HIDDEN_ONE_IN == 0)
        known = replace(known, store=known.store.without_items(hidden), items=replace(items, in_catalogue=hidden))
        sampler = replace(sampler, known=known, targets=hidden, hidden=hidden)
        holdout = sampler.for_training(self.limit // COLD_QUERY_SHARE + 1)
        return [self._fold(*self._system(sampler), holdout)] if holdout and known.log else []

    def _system(self, sampler: HoldoutSampler, tasks: Sequence[Task] = ("lists",)) -> tuple[Snapshot, Networks]:
        """As it would have been at the cut-off. No network knows the ids of hidden items."""
        id_rows = IdRows(self.towers.learnt.cpu(), self.ranker_row, torch.zeros_like(self.ranker_row))
        if (hidden := sampler.hidden) is not None:
            id_rows = id_rows.map(lambda rows: rows * ~hidden)
        vectors = self.towers.item_vectors(sampler.known.items.features, id_rows.in_tower)
        networks = Networks(self.plan, deepcopy(self.towers.towers.user), exact_index(vectors), self.blend, id_rows)
        kinds = self.plan.tables(*tasks)
        return Snapshot.of(sampler.known, sampler.window.clock, kinds, self.config.seed, self.device), networks

    def _fold(self, snapshot: Snapshot, networks: Networks, holdout: Holdout) -> Fold:
        return Fold(build_pipeline(snapshot, networks, self.config.ranker, self.device), holdout.to(self.device))
