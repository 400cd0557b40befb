"""Going through the log's last windows as production would: catch the towers up, recommend, see what happened."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from itertools import dropwhile

import torch
from torch import Tensor

from recsys.config import Config
from recsys.data.dataset import Dataset
from recsys.data.growth import clock_after
from recsys.data.shards import shards
from recsys.data.splits import ENOUGH_QUERIES, MAX_WINDOWS, Window, plan_fresh_windows, plan_windows
from recsys.data.standing import standing_events
from recsys.evaluation.holdout import Holdout
from recsys.index.build import exact_index
from recsys.model.fold_in import folded_in
from recsys.model.model import Model
from recsys.model.networks import IdRows, Networks
from recsys.model.plan import SignalPlan
from recsys.model.snapshot import Snapshot
from recsys.progress import Progress
from recsys.retrieval.blend import Blend
from recsys.signals.group import TASKS, Task
from recsys.tensors.keys import in_order
from recsys.tensors.ragged import lookup
from recsys.tensors.spill import release_memory
from recsys.training.budget import Deadline
from recsys.training.effort import EFFORTS
from recsys.training.folds import LEAST_MOMENTS, Fold, System, Validation, side_limit
from recsys.training.holdouts import HoldoutSampler
from recsys.training.launches import with_recent_launches, with_unseen_items
from recsys.training.shelves import Cut
from recsys.training.towers import TowerTrainer

LEAST_QUERIES = 800  # per window
QUERIES_PER_SECOND_OF_LIMIT = 80  # so that replaying them leaves most of a time limit for learning
MAX_SEARCHED_PAIRS = 5_000_000_000  # per window, as windows search exactly
SEARCHED_PAIRS_PER_SECOND_OF_LIMIT = 8_000_000
EVENTS_PER_SECOND_OF_LIMIT = 10_000  # with more, the log is counted no more often than it must be
TOWER_VALIDATION_SHARE = 8  # the towers are checked often, so on this many times fewer users
LEAST_VALIDATION_USERS = 100  # the noise in fewer would stop the towers long before their best
CATCH_UP_SHARE = 1.0  # of the towers' first training, over all windows
FINAL_SHARE = 0.35
FIRST_FIT_SHARE = 0.5  # of the time
UNSEEN_WINDOWS, LAUNCH_WINDOWS = 2, 2  # that are replayed again with staged launches
SHELF_WINDOWS = 3  # the latest; older ones teach another season's habits
SMALL_CATALOGUE = 3000  # it has few items to learn from, so every window hides some
LEAST_EVENTS_FOR_AN_ID, MOST_IDS = 20, 100_000  # in the ranker, whose id tables overfit quickly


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
        self.sample = data.sample()
        self.is_long = self.sample is not data
        self.data, self.config, self.device, self.is_warm = data, config, device, previous is not None
        self.effort = EFFORTS[config.effort]
        searchable = min(MAX_SEARCHED_PAIRS, seconds * SEARCHED_PAIRS_PER_SECOND_OF_LIMIT) / len(data.items)
        self.limit = int(
            max(min(self.effort.queries, searchable, seconds * QUERIES_PER_SECOND_OF_LIMIT), LEAST_QUERIES)
        )
        self.may_have_unseen_items = bool(data.schema.item_features) and data.schema.has_catalogue
        self.is_hurried = self.effort.is_hurried or len(data.events) > seconds * EVENTS_PER_SECOND_OF_LIMIT
        self.tower_curve: list[float] = []
        self.folds: list[Fold] = []  # one per window, oldest first
        self.unseen_folds: list[Fold] = []  # in which only items with hidden events are ranked
        self.launch_folds: list[Fold] = []  # in which such items compete with the rest
        self.validation: Validation | None = None
        if previous:
            self.plan = replace(previous.networks.plan, catches_up=True, new_item_lift=0.0)
            grown = previous.with_tables(data)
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
            clock, windows = plan_windows(
                data.log, data.schema.timed, whole_days, data.schema.turnover, self.sample.log
            )
            self.clock, windows = clock_after(clock, data), self._with_answers(windows)
            self.windows = windows if len(windows) >= 2 else []  # one to learn from and one to judge by
            self.blend, self.ranker_row = Blend(self.plan.lists.blend), self._ranker_rows()
        if self.windows and self.windows[0].n_horizons > 1:  # then no window is left out, however many users it has
            self.limit = max(min(self.limit, ENOUGH_QUERIES // len(self.windows)), LEAST_QUERIES)
        self.blend.to(device)
        self.towers = TowerTrainer(data, config.tower, device, previous)

    def _with_answers(self, windows: list[Window]) -> list[Window]:
        """Those with something to learn from before them, and a goal event in them."""
        log, in_catalogue = self.sample.log, self.data.items.in_catalogue
        everybody = torch.arange(log.n_users)

        def has(start: Tensor, stop: Tensor) -> bool:
            goals = standing_events(log.histories(everybody, start.minimum(log.lengths), stop.minimum(log.lengths)))
            goals = goals.goal_events()
            return bool(lookup(in_catalogue, goals.item).any())

        windows = [window for window in windows if has(window.cutoff.lengths, window.stop)]
        return list(dropwhile(lambda window: not has(everybody * 0, window.cutoff.lengths), windows))

    def _ranker_rows(self) -> Tensor:
        # Counted before the first window: an id's having a row must not hint at the labels.
        store = self.data.store.as_of(self.windows[0].cutoff) if self.windows else self.data.store
        logs = (shard.to_learn_from().interactions.log for shard in shards(store))
        counts = reduce(torch.add, (torch.bincount(log.item, minlength=len(self.data.items)) for log in logs))
        least = int(in_order(counts)[-MOST_IDS - 1]) + 1 if len(counts) > MOST_IDS else 0
        has_row = counts >= max(least, LEAST_EVENTS_FOR_AN_ID)
        return has_row.cumsum(0) * has_row

    @property
    def training_folds(self) -> list[Fold]:
        """All but the latest window's."""
        return self.folds[:-1] + self.unseen_folds + self.launch_folds

    def latest_cuts(self) -> list[Cut]:
        windows = zip(self.windows, self.folds, strict=True)
        sample, share = self.sample, len(self.sample.events) / len(self.data.events)
        cuts = [
            Cut(sample, share, window.within(sample.log), fold.pipeline, self.config.seed) for window, fold in windows
        ]
        return cuts[-1 if self.is_hurried else -SHELF_WINDOWS :]

    def forget_folds(self) -> None:
        """Each holds tables of the catalogue's size."""
        self.folds, self.unseen_folds, self.launch_folds, self.validation = [], [], [], None

    def run(self, deadline: Deadline, progress: Progress) -> None:
        """Leaves the towers trained on the whole log."""
        if not self.is_warm:
            if not self.windows:
                self.towers.fit(self.data, self.clock, None, self.effort, deadline, progress)
                return
            self._fit_towers(deadline.share(FIRST_FIT_SHARE), progress)
        share, behind = CATCH_UP_SHARE / max((MAX_WINDOWS if self.is_warm else len(self.windows)) - 1, 1), 0
        with progress.task("Replaying the latest windows", len(self.windows) + 1) as advance:
            for to_come, window in zip(reversed(range(len(self.windows))), self.windows, strict=True):
                sampler = self._sampler(window)
                # In every other window the towers have aged, as they do between two trainings.
                if behind and not (self.clock.timed and to_come % 2):
                    self.towers.refresh(
                        sampler.known, window.clock, share * behind, deadline.share(behind / (to_come + 3))
                    )
                    behind = 0
                if to_come:
                    until, least = self.windows[-1].clock.now, 1 if self.is_hurried else LEAST_MOMENTS
                    self.folds.append(self._system(sampler).training_fold(self.limit, until, least))
                    if to_come == 1 or not self.is_hurried:
                        self._stage_launches(sampler, to_come)
                else:
                    self.validation = self._validation(sampler)
                    self.folds.append(self.validation.held_out_fold())
                behind += 1
                advance(1)
            self.towers.refresh(self.data, self.clock, FINAL_SHARE, deadline)
            advance(1)

    def _sampler(self, window: Window) -> HoldoutSampler:
        known = self.data.as_of(window.cutoff)
        return HoldoutSampler(self.data, known, window, self.data.items.in_catalogue, self.config.seed)

    def _fit_towers(self, deadline: Deadline, progress: Progress) -> None:
        sampler = self._sampler(self.windows[0])
        holdout = sampler.for_towers(self.limit // TOWER_VALIDATION_SHARE + 1).to(self.device)
        judge = holdout if len(holdout) >= LEAST_VALIDATION_USERS else None
        self.tower_curve = self.towers.fit(sampler.known, sampler.window.clock, judge, self.effort, deadline, progress)

    def _validation(self, sampler: HoldoutSampler) -> Validation:
        unseen = with_unseen_items(sampler, salt=0) if self.may_have_unseen_items and not self.is_hurried else None
        return Validation(
            self._system(sampler, TASKS),
            self.limit,
            self._system(unseen, TASKS) if unseen and unseen.known.log else None,
        )

    def _stage_launches(self, sampler: HoldoutSampler, to_come: int) -> None:
        def folds(staged: HoldoutSampler, holdout: Holdout) -> list[Fold]:
            return [self._system(staged).fold(holdout)] if holdout and staged.known.log else []

        limit, is_small = side_limit(sampler, self.limit), len(self.data.items) < SMALL_CATALOGUE
        if self.may_have_unseen_items and (to_come <= UNSEEN_WINDOWS or is_small):
            unseen = with_unseen_items(sampler, salt=to_come)
            self.unseen_folds += folds(unseen, unseen.for_any_time(limit))
        # Where items turn over, the log has real launches, whose demand rises and falls as no staged one's does.
        if not self.data.schema.turnover and to_come <= LAUNCH_WINDOWS:
            launched = with_recent_launches(sampler, salt=MAX_WINDOWS + to_come)
            self.launch_folds += folds(launched, launched.for_training(limit))

    def _system(self, sampler: HoldoutSampler, tasks: Sequence[Task] = ("lists",)) -> System:
        """As it would have been at the cut-off. No network knows the id of an item whose launch is staged."""
        known, clock = sampler.known, sampler.window.clock
        id_rows = IdRows(self.towers.learnt.cpu(), self.ranker_row, torch.zeros_like(self.ranker_row))
        if (ages := sampler.ages) is not None:
            id_rows = id_rows.map(lambda rows: rows * ages.isinf())
        vectors = self.towers.item_vectors(known.items.features, id_rows.in_tower)
        vectors = folded_in(vectors, id_rows.in_tower, known.log, clock)
        networks = Networks(self.plan, deepcopy(self.towers.towers.user), exact_index(vectors), self.blend, id_rows)
        if self.is_long:
            release_memory()
        snapshot = Snapshot.of(known, clock, self.plan.tables(*tasks), self.config.seed, self.device)
        return System(sampler, snapshot, networks, self.config.ranker, self.device)
