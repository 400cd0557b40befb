"""Training the towers."""

from collections.abc import Iterable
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
from recsys.nn.optimiser import Optimiser, Step
from recsys.progress import Progress
from recsys.retrieval.softmax import NegativeSampler
from recsys.retrieval.towers import Towers
from recsys.tensors.spill import release_memory
from recsys.training.budget import Deadline
from recsys.training.sequences import Sequences
from recsys.training.tower_loss import TowerLoss

VALIDATION_DEPTH = 100  # deep lists are steadier than the top ten, and are what the ranker receives
STEPS_PER_CHECK = (40, 200)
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
        self.n_events = len(data.log)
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
        loss = self._read(data, clock)
        sequences, step = loss.sequences, self.stepper(loss)
        epochs = min(self.config.max_epochs, max(EVENT_BUDGET / len(sequences.log), 2) if holdout else BLIND_EPOCHS)
        n_steps = round(epochs * sequences.n_batches)
        per_check = min(max(sequences.n_batches, STEPS_PER_CHECK[0]), STEPS_PER_CHECK[1])
        batches, best, best_check = sequences.batches(n_steps), self.optimiser, 0
        curve: list[float] = []
        with progress.task("Training the towers (may stop early)", n_steps) as advance:
            for check in range(-(-n_steps // per_check)):
                _train(step, islice(batches, per_check), deadline)
                advance(per_check)
                if holdout:
                    lists = tower_lists(
                        self.towers.user,
                        self.item_vectors(loss.item_features, self.learnt),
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
        loss, n_steps = self._read(data, clock), max(round(share * self.fitted_steps), 1)
        # The id vectors have memorised the old events. Shrunk, they learn the longer log as well as new ones would.
        epochs = min(n_steps / loss.sequences.n_batches, EPOCHS_TO_RELEARN_IDS)
        with torch.no_grad():
            self.optimiser.network.item.ids.weight.mul_(0.5 ** (epochs / EPOCHS_TO_RELEARN_IDS))
        _train(self.stepper(loss), loss.sequences.batches(n_steps), deadline)

    def go_through(self, whole: Dataset, clock: Clock, deadline: Deadline, progress: Progress) -> None:
        """One epoch of a long log, sample by sample. The first, which has been learnt already, comes last."""
        self.n_events = len(whole.log)
        n_turns, learnt = -(-len(whole.events) // whole.schema.settings.sample_events), self.learnt
        with progress.task("Training the towers on the whole log", n_turns) as advance:
            for turn in reversed(range(n_turns)):
                if deadline.passed:
                    break
                store = whole.sample(turn).store.well_dated(clock)
                release_memory()
                if store.interactions.standing().log:
                    self.trained_lengths = store.interactions.log.lengths  # so that none of it counts as fresh
                    self._epoch(self._read(whole.with_store(store), clock), deadline)
                    learnt = learnt | self.learnt
                advance(1)
        self.learnt, self.trained_lengths = learnt, whole.log.lengths

    def _epoch(self, loss: TowerLoss, deadline: Deadline) -> None:
        _train(self.stepper(loss), loss.sequences.batches(loss.sequences.n_batches), deadline)

    def item_vectors(self, features: Features, learnt: Tensor) -> Tensor:
        return self.towers.item.embed(features.to(self.device), learnt.to(self.device))

    def _read(self, data: Dataset, clock: Clock) -> TowerLoss:
        events = data.store.to_learn_from().interactions.to(self.device)
        counts = torch.bincount(events.log.item, minlength=len(data.items))
        n_fresh, self.trained_lengths = data.log.lengths - self.trained_lengths, data.log.lengths
        context = (self.schema.context.features, events.details.context) if self.schema.context.features else None
        shape, worth = (self._batch_rows(len(events.log)), self.config.history), _worth(events.log, self.schema)
        sequences = Sequences(events.log, clock, shape, n_fresh.to(self.device), worth, context)
        self.learnt, sampler = counts > 0, NegativeSampler(counts, self.config.negatives)
        features = data.items.features.to(self.device), data.users.features.to(self.device)
        return TowerLoss(self.schema, self.config, self.dtype, sequences, sampler, *features)

    def stepper(self, loss: TowerLoss) -> Step:
        return self.optimiser.steppers([loss])[0]

    def _batch_rows(self, n_events: int) -> int:
        """Larger batches make fewer steps, so a long log alone gets them, and only where they run side by side."""
        usual = BATCH_ROWS * (2 if n_events >= LARGE_LOG else 1)
        room = at_once(usual, self.device, BATCH_MEGABYTES) * ranks.n_ranks()
        most = min(max(self.n_events // (MANY_STEPS_PER_EPOCH * self.config.history), usual), room)
        return min(max(n_events // (LEAST_STEPS_PER_EPOCH * self.config.history), 2), most)


def _train(step: Step, batches: Iterable[Tensor], deadline: Deadline) -> None:
    for events in batches:
        step(events)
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
