"""The towers' steps on one log. A long log is read sample by sample."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from recsys.config import TowerConfig
from recsys.data.dataset import Dataset
from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.device import at_once, training_dtype
from recsys.ingest.kinds import GOAL, GRADES, has_bit
from recsys.nn import ranks
from recsys.nn.optimiser import Optimiser
from recsys.retrieval.softmax import NegativeSampler
from recsys.retrieval.towers import Towers
from recsys.tensors.spill import release_memory
from recsys.training.sequences import Sequences
from recsys.training.tower_loss import TowerLoss

BATCH_ROWS, LARGE_LOG = 32, 700_000  # a log of that many events gets twice the rows
LEAST_STEPS_PER_EPOCH, MANY_STEPS_PER_EPOCH = 40, 2000  # a small log gets smaller batches, and a long one larger ones
BATCH_MEGABYTES = 128
LEAST_OF_A_SAMPLE = 8  # one part in this many of its batches repays reading it


class TowerSteps:
    def __init__(self, data: Dataset, clock: Clock, config: TowerConfig, n_fresh: Tensor, turn: int = 0) -> None:
        """`n_fresh` [users] counts the events that the towers have not met, and is on their device."""
        self.data, self.clock, self.config, self.n_fresh, self.device = data, clock, config, n_fresh, n_fresh.device
        self.turn, self.n_turns = turn, -(-len(data.events) // data.schema.settings.sample_events)
        self.has_read = torch.zeros(len(data.items), dtype=torch.bool, device=self.device)  # the item, in any sample
        self.loss = self._read_next()
        self.n_events = self._n_events(self.loss.sequences.log)
        self.per_epoch = -(-self.n_events // math.prod(self.loss.sequences.shape))

    def take(self, optimiser: Optimiser[Towers], count: int) -> Iterator[None]:
        """One step each time that it is advanced. They are spread over the samples, unless that leaves each too few."""
        while count:
            (step,), n_batches = optimiser.steppers([self.loss]), self.loss.sequences.n_batches
            share = min(max(count // self.n_turns, n_batches // LEAST_OF_A_SAMPLE, 1), n_batches, count)
            n_steps = count if self.n_turns == 1 else share
            yield from map(step, self.loss.sequences.batches(n_steps))
            if count := count - n_steps:
                del self.loss, step  # before the next takes its memory
                self.loss = self._read_next()

    def _read_next(self) -> TowerLoss:
        data, schema, config, device = self.data, self.data.schema, self.config, self.device
        for _ in range(self.n_turns):  # the last sample is what is left over, and may have nothing to learn from
            events = data.sample(self.turn % self.n_turns).store.to_learn_from().interactions.to(device)
            self.turn += 1
            if events.log:
                break
        if self.n_turns > 1:
            release_memory()
        counts = torch.bincount(events.log.item, minlength=len(data.items))
        self.has_read = self.has_read | (counts > 0)
        known = schema.request_context
        context = (known, schema.without_position(events.details.context)) if known else None
        shape = self._batch_rows(self._n_events(events.log)), config.history
        sequences = Sequences(events.log, self.clock, shape, self.n_fresh, _worth(events.log, schema), context)
        sampler, features = NegativeSampler(counts, config.negatives), (data.items.features, data.users.features)
        return TowerLoss(
            schema, config, training_dtype(device), sequences, sampler, *(part.to(device) for part in features)
        )

    def _n_events(self, sample: EventLog) -> int:
        return len(sample if self.n_turns == 1 else self.data.log)

    def _batch_rows(self, n_events: int) -> int:
        """Larger batches make fewer steps, so a long log alone gets them, and only where they run side by side."""
        usual, history = BATCH_ROWS * (2 if n_events >= LARGE_LOG else 1), self.config.history
        room = at_once(usual, self.device, BATCH_MEGABYTES) * ranks.n_ranks()
        most = min(max(n_events // (MANY_STEPS_PER_EPOCH * history), usual), room)
        return min(max(n_events // (LEAST_STEPS_PER_EPOCH * history), 2), most)


def _worth(log: EventLog, schema: Schema) -> Tensor:
    """[events]: how much each counts as a target."""
    if not schema.has_funnel:
        return log.grade
    # The steps from a view to a purchase are the ranker's to predict. The towers must find the item in the first place,
    # so its first event counts for as much as it led to.
    is_first, reaches_goal = log.first_touches()
    worth = torch.where(reaches_goal, 1.0, log.grade.clamp(max=GRADES["intent"])) * (log.grade > 0)
    worth *= is_first | (has_bit(log.code, GOAL) & schema.repeats)
    return worth / worth.mean().clamp(min=1e-6)
