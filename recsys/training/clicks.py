"""Training a ranker on the rows that were shown, to predict whether each was clicked."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from recsys.config import Config
from recsys.data.context import partly_unknown
from recsys.data.dataset import Dataset
from recsys.data.log import EventLog
from recsys.data.splits import Window, progress
from recsys.evaluation.clicks import judge_clicks
from recsys.model.record import ClickResult
from recsys.pipeline.pairs import by_circumstances
from recsys.pipeline.stages import ClickScorer
from recsys.progress import Progress
from recsys.ranking.clicks import ClickSignals
from recsys.ranking.inputs import ItemInputs, RankerInputs
from recsys.ranking.ranker import Ranker
from recsys.ranking.scorer import Scorer
from recsys.signals.attributes import Attributes
from recsys.signals.click_rates import ClickRates
from recsys.tensors.chunks import in_cells
from recsys.tensors.hashing import scramble
from recsys.tensors.ragged import lookup, true_at
from recsys.training.budget import Deadline
from recsys.training.objectives import CLICKS
from recsys.training.ranker import Examples, ExampleSet, RankerTrainer

WINDOWS = 16
HELD_OUT_SHARE = 0.1  # where the lists have no window of their own
LEAST_ROWS, MAX_ROWS_PER_WINDOW = 300, 120_000
LEAST_ROWS_FOR_AN_ID = 20
WIDEST_QUERY, QUERIES_AT_ONCE = 8, 512


@dataclass(frozen=True)
class ClickOutcome:
    ranker: Ranker | None
    id_row: Tensor
    results: tuple[ClickResult, ...] = ()
    # The predictor and the users' shown histories as they were before the held-out rows, for the lists' verdict.
    before: tuple[ClickScorer, EventLog] | None = None


class ClickBacktest:
    """The whole log is replayed in windows. Each row's signals come from the windows before its own."""

    def __init__(self, data: Dataset, config: Config, device: torch.device) -> None:
        self.data, self.config, self.attributes = data, config, Attributes.of(data, device)
        self.stored, self.user_features = data.store.shown(config.seed).to(device), data.users.features.to(device)
        self.shown = self.stored.log
        self.progress = progress(self.shown, data.schema.timed)
        common = self._common(self.shown)
        self.id_row = common.cumsum(0) * common

    def run(self, window: Window | None, deadline: Deadline, reporter: Progress) -> ClickOutcome:
        """The rows from `window` on are held out until they have been judged."""
        held = self._held_out(window)
        edges = (torch.arange(1, WINDOWS + 1) / WINDOWS).double() ** 1.2
        earlier = self.progress[~held].sort().values
        cuts = [*earlier[(edges[:-1] * len(earlier)).long()].unique().tolist(), 2.0] if len(earlier) else []
        example_sets = []
        with reporter.task("Collecting the shown rows", len(cuts)) as advance:
            for start, stop in pairwise(cuts):
                known = ~held & (self.progress < start)
                example_sets.append(self._examples(known, ~held & ~known & (self.progress < stop), guessing=True)[0])
                advance(1)
        if (
            sum(int((part.examples.requests.candidates >= 0).sum()) for part in example_sets) < LEAST_ROWS
            or not held.any()
        ):
            return ClickOutcome(None, self.id_row.cpu())

        held_out, signals, users = self._examples(~held, held, guessing=False)
        trainer = RankerTrainer.new(
            self.data.schema, int(self.id_row.max()) + 1, example_sets, self.config.ranker, CLICKS
        )
        trainer.fit(example_sets, [held_out], deadline.share(0.8), reporter)
        scorer = Scorer(trainer.snapshot(), held_out.items, self.config.ranker)
        results = _judge(scorer, held_out.examples, signals.rates, users)
        trainer.finish([*example_sets, held_out], deadline)
        before = ClickScorer(signals, scorer), self.shown.keep(~held)
        return ClickOutcome(trainer.ranker.cpu(), self.id_row.cpu(), results, before)

    def _held_out(self, window: Window | None) -> Tensor:
        if window is None:
            return self.progress >= 1 - HELD_OUT_SHARE
        if window.clock.timed:
            return self.shown.time > window.clock.now
        clicks = self.data.log.to(window.start.device)
        first = lookup(clicks.time, (clicks.offsets[:-1] + window.start).clamp(max=len(clicks) - 1))
        last_known = lookup(clicks.time, (clicks.offsets[:-1] + window.start - 1).clamp(min=0))
        # From just after the last known click, or the held-out rows would always open with a click.
        start = torch.where(window.start > 0, last_known + 1, first).masked_fill(window.stop == window.start, 2**62)
        return self.shown.time >= lookup(start, self.shown.user)

    def _common(self, shown: EventLog) -> Tensor:
        return torch.bincount(shown.item, minlength=len(self.data.items)) >= LEAST_ROWS_FOR_AN_ID

    def _examples(self, known: Tensor, wanted: Tensor, guessing: bool) -> tuple[ExampleSet, ClickSignals, Tensor]:
        """The part, the signals behind it, and each query's user. With `guessing`, some context is left out."""
        schema, before, events = self.data.schema, self.shown.keep(known), true_at(wanted)
        rates = ClickRates.of(before, self.progress[known], self.attributes.features, self.config.seed)
        signals = ClickSignals(rates, self.attributes, self.config.ranker.history)
        events = events[scramble(events, self.config.seed).argsort(stable=True)[:MAX_ROWS_PER_WINDOW]].sort().values
        rows = self.stored.rows.take(events)
        row, slot, first = by_circumstances(rows.user, rows.details.context, rows.item, WIDEST_QUERY)
        if 2 * len(rows) < WIDEST_QUERY * len(first):  # mostly padding
            row, slot, first = by_circumstances(rows.user, rows.details.context, rows.item, len(rows) // len(first))
        items, times, labels = (in_cells(values, row, slot, -1) for values in (rows.item, rows.time, rows.grade))
        users, context = rows.user[first], rows.details.context.take(first)
        if guessing and schema.context.features:
            context = partly_unknown(schema.context.features, context)[0]
        features = schema.query(self.user_features.take(users), context)
        parts = [
            signals.requests(before.histories(users[part]), features.take(part), items[part], times[part])
            for part in torch.arange(len(users), device=users.device).split(QUERIES_AT_ONCE)
        ]
        inputs = ItemInputs(self.id_row * self._common(before), self.attributes.features, rates.signals[:-1, :0])
        return ExampleSet(Examples(RankerInputs.join(parts), labels.clamp(min=0)), inputs), signals, users


def _judge(scorer: Scorer, examples: Examples, rates: ClickRates, users: Tensor) -> tuple[ClickResult, ...]:
    requests = examples.requests
    parts = torch.arange(len(users), device=users.device).split(QUERIES_AT_ONCE)
    chances, there = torch.cat([scorer(requests.take(part)) for part in parts]).sigmoid(), requests.candidates >= 0
    return judge_clicks(
        chances[there],
        examples.target[there],
        users[:, None].expand_as(there)[there],
        requests.candidates[there],
        rates,
    )
