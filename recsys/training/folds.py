"""The system as it was at a window's cut-off and at later moments, with the requests of each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recsys.config import RankerConfig
from recsys.data.dataset import Dataset
from recsys.data.log import EventLog
from recsys.data.splits import Window, request_times, window_from
from recsys.evaluation.compare import Checkpoint
from recsys.evaluation.holdout import Holdout
from recsys.model.networks import Networks
from recsys.model.record import NEW_ITEMS_ALONE, NOT_RENEWED
from recsys.model.snapshot import Snapshot
from recsys.pipeline.build import build_pipeline
from recsys.pipeline.stages import Pipeline
from recsys.signals.covisitation import Covisitation
from recsys.signals.statistics import ItemTables
from recsys.tensors import spill
from recsys.tensors.ragged import true_at
from recsys.training.holdouts import HoldoutSampler

# Requests beside a window's main ones are this many times fewer, and their histories hold at most this many events.
SIDE_QUERY_SHARE, SIDE_EVENTS = 4, 250_000
LEAST_MOMENTS, MOST_MOMENTS = 3, 12  # per window; the most are for lists that are renewed often
# Each moment reads the whole log, and keeps tables of the catalogue's size.
EVENTS_PER_WINDOW, ITEMS_PER_WINDOW = 40_000_000, 2_000_000
TOO_LARGE_TO_HOLD = (Covisitation,)  # for each moment of every window at once; those share their cut-off's


@dataclass(frozen=True)
class Fold:
    """The system at one moment, which knows nothing of the holdout's answers."""

    pipeline: Pipeline
    holdout: Holdout
    later: tuple["Fold", ...] = ()  # the same networks and counts, caught up to later moments of the window

    @property
    def moments(self) -> tuple["Fold", ...]:
        return self, *self.later


@dataclass(frozen=True)
class System:
    """As of a window's cut-off."""

    sampler: HoldoutSampler
    snapshot: Snapshot
    networks: Networks  # with no rankers yet
    config: RankerConfig
    device: torch.device

    def fold(self, holdout: Holdout, snapshot: Snapshot | None = None) -> Fold:
        pipeline = build_pipeline(snapshot or self.snapshot, self.networks, self.config, self.device)
        return Fold(pipeline, holdout.to(self.device))

    def training_fold(self, limit: int, until: int, least_moments: int = 1) -> Fold:
        """Requests at several moments. No answer is later than `until`."""
        times = self.request_times(until, least_moments)
        first = later = limit // len(times) + 1
        if not self.is_renewed:  # the cut-off stands for every nightly list, and later moments have many of its answers
            n_users = len(self.sampler.window.users())
            first, later = limit, min(side_limit(self.sampler, limit), n_users // len(times) + 1)
        folds = [
            self.fold(sampler.for_training(later if at else first, mid_visit=at > 0), snapshot)
            for at, (sampler, snapshot) in enumerate(self.moments(times, until, TOO_LARGE_TO_HOLD))
        ]
        return replace(folds[0], later=tuple(fold for fold in folds[1:] if fold.holdout))

    @property
    def is_renewed(self) -> bool:
        """Whether a list holds for only a part of the window."""
        return self.sampler.window.n_horizons > 1

    def request_times(self, until: int, least: int) -> list[int]:
        data, window = self.sampler.whole, self.sampler.window
        affordable = max(min(EVENTS_PER_WINDOW // len(data.store), ITEMS_PER_WINDOW // len(data.items)), 2)
        count = min(max(window.n_horizons, least), MOST_MOMENTS, affordable) if window.clock.timed else 1
        last = min(window.end, until - window.clock.horizon // 2)
        return request_times(data.log.time, window.clock.now, last, count)

    def moments(
        self, times: list[int], until: int, but_for: tuple[type[ItemTables], ...] = ()
    ) -> Iterator[tuple[HoldoutSampler, Snapshot]]:
        """As a server has it at each time, if it was last updated at the cut-off. `times` start with that."""
        sampler, whole = self.sampler, self.sampler.whole
        for time in times:
            if time == sampler.window.clock.now and not self.is_renewed:
                yield sampler, self.snapshot
                continue
            window = window_from(whole.log, sampler.window.clock, time, until)
            known = self.known_at(window)
            users = _latest_users(known.log, true_at(window.cutoff.lengths > sampler.window.cutoff.lengths))
            anonymous = known.store.anonymous
            events = replace(known.store.of_users(users), anonymous=anonymous.keep(anonymous.log.time > times[0]))
            snapshot = self.snapshot.caught_up(users, events, window.clock, self.device, but_for)
            yield replace(sampler, known=known, window=window), snapshot

    def known_at(self, window: Window) -> Dataset:
        """With the items that exist by then. Their features, and the users', wait for an update."""
        counted, known = self.sampler.known, replace(self.sampler.whole, line_history=None).as_of(window.cutoff)
        return replace(
            counted, events=known.events, items=replace(counted.items, in_catalogue=known.items.in_catalogue)
        )


@dataclass(frozen=True)
class Validation:
    """The latest window, on which the verdict is given."""

    system: System
    limit: int
    with_unseen_items: System | None  # in which only items with hidden events are ranked

    def checkpoints(self, networks: Networks) -> Iterator[Checkpoint]:
        """As a nightly run would ask, or as often as lists are renewed."""
        system, end, is_judged = replace(self.system, networks=networks), self.system.sampler.window.end, False
        for sampler, snapshot in system.moments(times := system.request_times(end, 1), end):
            if holdout := sampler.sample(-(-self.limit // len(times))):
                fold, is_judged = system.fold(holdout, snapshot), True
                yield Checkpoint(fold.pipeline, fold.holdout, sampler.known.store)
        if not is_judged:  # the window's few answers lie between the moments
            fold = system.fold(system.sampler.sample(self.limit))
            yield Checkpoint(fold.pipeline, fold.holdout, system.sampler.known.store)

    def side_checkpoints(self, networks: Networks) -> dict[str, Checkpoint]:
        """By segment: other requests than the usual ones, which have lists of their own."""
        systems = {
            NEW_ITEMS_ALONE: self.with_unseen_items,
            NOT_RENEWED: self.system if self.system.is_renewed else None,
        }
        checkpoints = {}
        for segment, system in systems.items():
            if system and (holdout := system.sampler.sample(side_limit(system.sampler, self.limit))):
                own = system.networks
                own = replace(
                    networks, index=own.index, id_rows=replace(own.id_rows, click_ranker=networks.id_rows.click_ranker)
                )
                fold = replace(system, networks=own).fold(holdout)
                checkpoints[segment] = Checkpoint(fold.pipeline, fold.holdout, system.sampler.known.store)
        return checkpoints

    def held_out_fold(self) -> Fold:
        """For the ranker to stop by, and then to learn from."""
        system, sampler = self.system, self.system.sampler
        if system.is_renewed:
            return system.training_fold(self.limit, sampler.window.end)
        if sampler.known.schema.has_funnel:
            return system.fold(sampler.for_training(self.limit))
        return system.fold(sampler.sample(self.limit, in_context=True))


def _latest_users(log: EventLog, users: Tensor) -> Tensor:
    """Of those, the last to be active whose histories fit in memory. A server, too, follows only the latest events."""
    if log.lengths[users].sum() <= spill.ROWS_IN_MEMORY:
        return users
    users = users[log.time[log.offsets[users + 1] - 1].argsort(descending=True, stable=True)]
    return users[log.lengths[users].cumsum(0) <= spill.ROWS_IN_MEMORY].sort().values


def side_limit(sampler: HoldoutSampler, limit: int) -> int:
    """A request costs as much as its history is long."""
    window = sampler.window
    length = float(window.cutoff.lengths[window.users()].float().mean().nan_to_num())
    return min(limit // SIDE_QUERY_SHARE, int(SIDE_EVENTS / (length + 1))) + 1
