"""The rows that were shown, as examples for the ranker that predicts clicks."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from recsys.config import Config
from recsys.data.context import partly_unknown
from recsys.data.dataset import Dataset
from recsys.data.log import Clock
from recsys.data.splits import Cutoff, Window, progress
from recsys.device import at_once
from recsys.ingest.times import ALWAYS, NEVER
from recsys.model.plan import SignalPlan
from recsys.model.snapshot import Snapshot
from recsys.pipeline.build import build_click_scorer
from recsys.pipeline.pairs import by_circumstances
from recsys.progress import Progress
from recsys.ranking.inputs import RankerInputs
from recsys.signals.batch import Queries
from recsys.signals.click_positions import shifts_by_position
from recsys.signals.click_rates import ClickRates
from recsys.tensors.chunks import in_cells
from recsys.tensors.hashing import scramble
from recsys.tensors.ragged import true_at
from recsys.training.examples import Examples, ExampleSet

WINDOWS = 16
WINDOW_GROWTH = 1.2  # the early ones are shorter, as the rates change fastest then
HELD_OUT_SHARE = 0.1  # where the lists have no window of their own
LEAST_ROWS, MAX_ROWS_PER_WINDOW = 300, 120_000
LEAST_ROWS_FOR_AN_ID = 5
USER_ID_DROPOUT = 0.1  # so that a user who came after training is judged well by their history alone
WIDEST_QUERY, QUERIES_AT_ONCE = 8, 512


@dataclass(frozen=True)
class ClickExamples:
    training: list[ExampleSet]
    held_out: ExampleSet
    rates: ClickRates  # as of the held-out rows' cut-off
    users: Tensor  # of each held-out query


class ClickBacktest:
    """The whole log is replayed in windows. Each row's signals come from the windows before its own."""

    def __init__(self, data: Dataset, clock: Clock, plan: SignalPlan, config: Config, device: torch.device) -> None:
        self.data, self.clock, self.plan, self.config, self.device = data, clock, plan, config, device
        self.shown = data.store.to_learn_from().shown(config.seed)
        self.progress = progress(self.shown.log, data.schema.timed)
        common = _often_shown(data)
        self.id_row = common.cumsum(0) * common
        self.id_users = true_at(data.store.sizes >= LEAST_ROWS_FOR_AN_ID)

    def examples(self, window: Window | None, reporter: Progress) -> ClickExamples | None:
        """The rows from `window` on are held out. None if there are too few to learn from."""
        log = self.shown.log
        last = window.cutoff if window else self._cutoff_after(self.progress < 1 - HELD_OUT_SHARE)
        held = ~last.knows(log.user, log.time)
        edges = (torch.arange(1, WINDOWS) / WINDOWS).double() ** WINDOW_GROWTH
        earlier = self.progress[~held].sort().values
        cuts = [*earlier[(edges * len(earlier)).long()].unique().tolist(), math.inf] if len(earlier) else []
        example_sets = []
        with reporter.task("Collecting the shown rows", len(cuts)) as advance:
            for start, stop in pairwise(cuts):
                known = ~held & (self.progress < start)
                wanted = ~held & ~known & (self.progress < stop)
                example_sets.append(self._examples(self._cutoff_after(known), wanted, is_training=True)[0])
                advance(1)
        n_rows = sum(int((part.examples.requests.candidates >= 0).sum()) for part in example_sets)
        if n_rows < LEAST_ROWS or not held.any():
            return None
        return ClickExamples(example_sets, *self._examples(last, held, is_training=False))

    def _cutoff_after(self, known: Tensor) -> Cutoff:
        """`known` marks the first of each user's shown rows."""
        log = self.shown.log
        times = torch.full((log.n_users + 1,), NEVER).scatter_reduce_(0, log.user[known], log.time[known], "amax")
        times[-1] = times.max() if self.data.schema.timed else ALWAYS
        return Cutoff.at_times(self.data.log, times)

    def _examples(self, cutoff: Cutoff, wanted: Tensor, is_training: bool) -> tuple[ExampleSet, ClickRates, Tensor]:
        """For the wanted rows; and the rates as of the cut-off, and each query's user."""
        known, schema, seed, events = self.data.as_of(cutoff), self.data.schema, self.config.seed, true_at(wanted)
        snapshot = Snapshot.of(known, self.clock, self.plan.tables("clicks"), seed, self.device)
        clicks = build_click_scorer(
            snapshot, self.plan, None, self.id_row * _often_shown(known), self.config.ranker, self.device
        )
        events = events[scramble(events, seed).argsort(stable=True)[:MAX_ROWS_PER_WINDOW]].sort().values
        rows = self.shown.rows.take(events).to(self.device)
        circumstances = schema.without_position(rows.details.context)
        row, slot, first = by_circumstances(rows.user, circumstances, rows.item, WIDEST_QUERY)
        if 2 * len(rows) < WIDEST_QUERY * len(first):  # mostly padding
            row, slot, first = by_circumstances(rows.user, circumstances, rows.item, len(rows) // len(first))
        items, times, labels = (in_cells(values, row, slot, -1) for values in (rows.item, rows.time, rows.grade))
        users, context = rows.user[first], circumstances.take(first)
        if is_training and schema.request_context:
            context = partly_unknown(schema.request_context, context)[0]
        features = schema.query(known.users.features.to(self.device).take(users), context)
        history, shown = (log.to(self.device) for log in (known.log, known.store.shown(seed).log))
        has_id = known.store.sizes.to(self.device)[users] >= LEAST_ROWS_FOR_AN_ID
        if is_training:
            has_id &= torch.rand(len(users), device=self.device) >= USER_ID_DROPOUT
        known_as = users.masked_fill(~has_id, -1)
        parts = [
            clicks.inputs(
                Queries(
                    history.histories(users[part]),
                    features.take(part),
                    shown=shown.histories(users[part]),
                    user=known_as[part],
                ),
                self.clock,
                items[part],
                times[part],
            )
            for part in torch.arange(len(users), device=users.device).split(at_once(QUERIES_AT_ONCE, users.device))
        ]
        requests = RankerInputs.join(parts)
        shifts = in_cells(shifts_by_position(snapshot.statistics, schema, rows.details.context), row, slot, 0)
        examples = Examples(
            replace(requests, base_scores=requests.base_scores + shifts), labels.clamp(min=0), labels[:, :0]
        )
        return ExampleSet(examples, clicks.items), snapshot.statistics[ClickRates], users


def _often_shown(data: Dataset) -> Tensor:
    store = data.store.to_learn_from()
    shown = torch.cat([store.interactions.log.item, store.unclicked.log.item])
    return torch.bincount(shown, minlength=len(data.items)) >= LEAST_ROWS_FOR_AN_ID
