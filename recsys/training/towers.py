"""Training the towers."""

import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import islice

import torch
from torch import Tensor

from recsys.config import TowerConfig
from recsys.data.dataset import Dataset
from recsys.data.features import Features
from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.device import at_once, training_dtype
from recsys.evaluation.compare import tower_lists
from recsys.evaluation.holdout import Holdout
from recsys.ingest.kinds import GOAL, GRADES, has_bit
from recsys.model.indexing import item_tower
from recsys.model.model import Model
from recsys.nn import ranks
from recsys.nn.layers import inherit
from recsys.nn.optimiser import Optimiser
from recsys.progress import Progress
from recsys.retrieval.softmax import NegativeSampler
from recsys.retrieval.towers import Towers
from recsys.tensors.spill import release_memory
from recsys.training.budget import Deadline
from recsys.training.sequences import Sequences
from recsys.training.tower_loss import TowerLoss

VALIDATION_DEPTH = 100  # deep lists are steadier than the top ten, and are what the ranker receives
STEPS_PER_CHECK = (40, 200)
ITEMS_PER_STEP, MOST_CHECKS_PER_EPOCH = 1000, 50  # a check embeds every item, and must find something changed
LEAST_OF_A_SAMPLE = 8  # one part in this many of its batches repays reading it
PATIENCE = 3  # checks, and more as training goes on
EVENT_BUDGET = 3_000_000  # training stops after this many events, or two epochs if that is more
BLIND_EPOCHS = 10  # with nothing to validate on
EPOCHS_TO_RELEARN_IDS = 2.0
WEIGHT_DECAY = {"item": 0.3, "user.fields": 1.0, "": 0.01}
# Context starts this many times larger than a user's features. Else the history drowns it, and the towers may stop
# early, before they have noticed it.
CONTEXT_HEAD_START = 25
AVERAGED_STEPS = 200
BATCH_ROWS, LARGE_LOG = 32, 700_000  # a log of that many events gets twice the rows
LEAST_STEPS_PER_EPOCH, MANY_STEPS_PER_EPOCH = 40, 2000  # a small log gets smaller batches, and a long one larger ones
BATCH_MEGABYTES = 128


class TowerTrainer:
    def __init__(self, data: Dataset, config: TowerConfig, device: torch.device, previous: Model | None = None) -> None:
        """Only the sizes of `data` are read here."""
        self.schema, self.config, self.device, self.dtype = data.schema, config, device, training_dtype(device)
        network = Towers(self.schema, len(data.items), config)
        with torch.no_grad():
            network.user.fields.table.weight[self.schema.users.features.first_tokens[-1] :].mul_(CONTEXT_HEAD_START)
        self.learnt = torch.zeros(len(data.items), dtype=torch.bool)
        self.turn = 0  # the sample of a long log that comes next
        self.trained_lengths, self.fitted_steps = torch.zeros_like(data.log.lengths), 0
        if previous:
            inherit(network.item, item_tower(previous))
            inherit(network.user, previous.networks.user_tower)
            grown = previous.with_tables(data)
            self.trained_lengths, self.fitted_steps = grown.trained_lengths, previous.record.tower_steps
            self.learnt = grown.networks.id_rows.in_tower
        self.optimiser = Optimiser(network.to(device), config.learning_rate, WEIGHT_DECAY, memory=AVERAGED_STEPS)

    @property
    def towers(self) -> Towers:
        return self.optimiser.average

    def fit(
        self, data: Dataset, clock: Clock, holdout: Holdout | None, deadline: Deadline, progress: Progress
    ) -> list[float]:
        """Train until the holdout stops improving, and go back to the best point. Returns the learning curve."""
        steps = TowerSteps(self, data, clock)
        epochs = min(self.config.max_epochs, max(EVENT_BUDGET / steps.n_events, 2) if holdout else BLIND_EPOCHS)
        n_steps = round(epochs * steps.per_epoch)
        per_check = min(max(steps.per_epoch, STEPS_PER_CHECK[0]), STEPS_PER_CHECK[1])
        per_check = max(per_check, len(data.items) // ITEMS_PER_STEP, steps.per_epoch // MOST_CHECKS_PER_EPOCH)
        stepping, best, best_check = steps.take(n_steps), self.optimiser, 0
        curve: list[float] = []
        with progress.task("Training the towers (may stop early)", n_steps) as advance:
            for check in range(-(-n_steps // per_check)):
                _until(deadline, islice(stepping, per_check))
                advance(per_check)
                if holdout:
                    lists = tower_lists(
                        self.towers.user,
                        self.item_vectors(data.items.features, self.learnt),
                        holdout,
                        clock,
                        self.schema.repeats,
                        VALIDATION_DEPTH,
                    )
                    curve.append(float(holdout.truth.ndcg(lists).mean()))
                    if curve[-1] >= max(curve):
                        best, best_check = deepcopy(self.optimiser), check
                    elif check - best_check >= PATIENCE + best_check // 4:
                        break
                if deadline.passed:
                    break
        self.optimiser, self.fitted_steps = best, best.steps
        return curve

    def refresh(self, data: Dataset, clock: Clock, share: float, deadline: Deadline) -> None:
        """Catch up with a longer log, in that share of the steps that `fit` took."""
        steps, n_steps = TowerSteps(self, data, clock), max(round(share * self.fitted_steps), 1)
        # The id vectors have memorised the old events. Shrunk, they learn the longer log as well as new ones would.
        epochs = min(n_steps / steps.per_epoch, EPOCHS_TO_RELEARN_IDS)
        with torch.no_grad():
            self.optimiser.network.item.ids.weight.mul_(0.5 ** (epochs / EPOCHS_TO_RELEARN_IDS))
        _until(deadline, steps.take(n_steps))

    def item_vectors(self, features: Features, learnt: Tensor) -> Tensor:
        return self.towers.item.embed(features.to(self.device), learnt.to(self.device))


class TowerSteps:
    """A trainer's steps on one log. A long one is read sample by sample."""

    def __init__(self, trainer: TowerTrainer, data: Dataset, clock: Clock) -> None:
        self.trainer, self.data, self.clock = trainer, data, clock
        self.n_fresh, trainer.trained_lengths = data.log.lengths - trainer.trained_lengths, data.log.lengths
        self.n_turns = -(-len(data.events) // data.schema.settings.sample_events)
        self.loss = self._read_next()
        self.n_events = len(self.loss.sequences.log) if self.n_turns == 1 else len(data.log)
        self.per_epoch = -(-self.n_events // math.prod(self.loss.sequences.shape))

    def take(self, count: int) -> Iterator[None]:
        """One step each time that it is advanced. They are spread over the samples, unless that leaves each too few."""
        while count:
            (step,), n_batches = self.trainer.optimiser.steppers([self.loss]), self.loss.sequences.n_batches
            n_steps = min(max(count // self.n_turns, n_batches // LEAST_OF_A_SAMPLE, 1), n_batches, count)
            n_steps = count if self.n_turns == 1 else n_steps
            yield from map(step, self.loss.sequences.batches(n_steps))
            if count := count - n_steps:
                del self.loss, step  # before the next takes its memory
                self.loss = self._read_next()

    def _read_next(self) -> TowerLoss:
        trainer, data, device = self.trainer, self.data, self.trainer.device
        for _ in range(self.n_turns):  # the last sample is what is left over, and may have nothing to learn from
            events = data.sample(trainer.turn % self.n_turns).store.to_learn_from().interactions.to(device)
            trainer.turn += 1
            if events.log:
                break
        counts = torch.bincount(events.log.item, minlength=len(data.items))
        trainer.learnt = (counts > 0) | trainer.learnt.to(device) if self.n_turns > 1 else counts > 0
        if self.n_turns > 1:
            release_memory()
        schema, config = trainer.schema, trainer.config
        context = (schema.context.features, events.details.context) if schema.context.features else None
        shape, worth = (self._batch_rows(len(events.log)), config.history), _worth(events.log, schema)
        sequences = Sequences(events.log, self.clock, shape, self.n_fresh.to(device), worth, context)
        features = data.items.features.to(device), data.users.features.to(device)
        return TowerLoss(schema, config, trainer.dtype, sequences, NegativeSampler(counts, config.negatives), *features)

    def _batch_rows(self, n_in_sample: int) -> int:
        """Larger batches make fewer steps, so a long log alone gets them, and only where they run side by side."""
        n_events, history = n_in_sample if self.n_turns == 1 else len(self.data.log), self.trainer.config.history
        usual = BATCH_ROWS * (2 if n_events >= LARGE_LOG else 1)
        room = at_once(usual, self.trainer.device, BATCH_MEGABYTES) * ranks.n_ranks()
        most = min(max(n_events // (MANY_STEPS_PER_EPOCH * history), usual), room)
        return min(max(n_events // (LEAST_STEPS_PER_EPOCH * history), 2), most)


def _until(deadline: Deadline, steps: Iterable[None]) -> None:
    for _ in steps:
        if deadline.passed:
            return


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
