"""Training the towers."""

from collections.abc import Iterable
from copy import deepcopy
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from recsys.config import TowerConfig
from recsys.data.dataset import Dataset
from recsys.data.features import Features
from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.device import training_dtype
from recsys.evaluation.compare import tower_lists
from recsys.evaluation.holdout import Holdout
from recsys.ingest.kinds import GOAL, GRADES, has_bit
from recsys.model.indexing import item_tower
from recsys.model.model import Model
from recsys.nn.layers import inherit
from recsys.nn.optimiser import Optimiser, Step
from recsys.progress import Progress
from recsys.retrieval.softmax import NegativeSampler, binary_loss, log_partition
from recsys.retrieval.towers import START, Towers
from recsys.tensors.keys import distinct
from recsys.tensors.ragged import lookup
from recsys.training.budget import Deadline
from recsys.training.sequences import SequenceBatch, Sequences

VALIDATION_DEPTH = 100  # deep lists are steadier than the top ten, and are what the ranker receives
STEPS_PER_CHECK = (40, 200)
PATIENCE = 3  # checks, and more as training goes on
EVENT_BUDGET = 3_000_000  # training stops after this many events, or two epochs if that is more
BLIND_EPOCHS = 10  # with nothing to validate on
PROFILE_DROPOUT = 0.3
EPOCHS_TO_RELEARN_IDS = 2.0
WEIGHT_DECAY = {"item": 0.3, "user.fields": 1.0, "": 0.01}
# Context starts this many times larger than a user's features. Else the history drowns it, and the towers may stop
# early, before they have noticed it.
CONTEXT_HEAD_START = 25
AVERAGED_STEPS = 200
BATCH_ROWS, LARGE_LOG = 32, 700_000  # a log of that many events gets twice the rows
LEAST_STEPS_PER_EPOCH = 40  # so a small log gets smaller batches


class TowerTrainer:
    def __init__(self, data: Dataset, config: TowerConfig, device: torch.device, previous: Model | None = None) -> None:
        """Only the sizes of `data` are read here."""
        self.schema, self.config, self.device, self.dtype = data.schema, config, device, training_dtype(device)
        network = Towers(self.schema, len(data.items), config)
        with torch.no_grad():
            network.user.fields.table.weight[self.schema.users.features.first_tokens[-1] :].mul_(CONTEXT_HEAD_START)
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
        sequences = self._read(data, clock)
        epochs = min(self.config.max_epochs, max(EVENT_BUDGET / len(sequences.log), 2) if holdout else BLIND_EPOCHS)
        n_steps = round(epochs * sequences.n_batches)
        per_check = min(max(sequences.n_batches, STEPS_PER_CHECK[0]), STEPS_PER_CHECK[1])
        batches, best, best_check = sequences.batches(n_steps), self.optimiser, 0
        step = self._stepper(sequences)
        curve: list[float] = []
        with progress.task("Training the towers (may stop early)", n_steps) as advance:
            for check in range(-(-n_steps // per_check)):
                _train(step, islice(batches, per_check), deadline)
                advance(per_check)
                if holdout:
                    lists = tower_lists(
                        self.towers.user,
                        self.item_vectors(self.item_features, self.learnt),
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
        sequences, n_steps = self._read(data, clock), max(round(share * self.fitted_steps), 1)
        # The id vectors have memorised the old events. Shrunk, they learn the longer log as well as new ones would.
        epochs = min(n_steps / sequences.n_batches, EPOCHS_TO_RELEARN_IDS)
        with torch.no_grad():
            self.optimiser.network.item.ids.weight.mul_(0.5 ** (epochs / EPOCHS_TO_RELEARN_IDS))
        _train(self._stepper(sequences), sequences.batches(n_steps), deadline)

    def go_through(self, whole: Dataset, clock: Clock, deadline: Deadline, progress: Progress) -> None:
        """One epoch of a long log, sample by sample. The first, which has been learnt already, comes last."""
        n_turns, learnt = -(-len(whole.events) // whole.schema.settings.sample_events), self.learnt
        with progress.task("Training the towers on the whole log", n_turns) as advance:
            for turn in reversed(range(n_turns)):
                if deadline.passed:
                    break
                store = whole.sample(turn).store.well_dated(clock)
                if store.interactions.standing().log:
                    self.trained_lengths = store.interactions.log.lengths  # so that none of it counts as fresh
                    sequences = self._read(whole.with_store(store), clock)
                    _train(self._stepper(sequences), sequences.batches(sequences.n_batches), deadline)
                    learnt = learnt | self.learnt
                advance(1)
        self.learnt, self.trained_lengths = learnt, whole.log.lengths

    def item_vectors(self, features: Features, learnt: Tensor) -> Tensor:
        return self.towers.item.embed(features.to(self.device), learnt.to(self.device))

    def _read(self, data: Dataset, clock: Clock) -> Sequences:
        """The steps that follow learn from this data."""
        events = data.store.to_learn_from().interactions.to(self.device)
        self.item_features, self.user_features = (
            data.items.features.to(self.device),
            data.users.features.to(self.device),
        )
        counts = torch.bincount(events.log.item, minlength=len(data.items))
        self.learnt, self.sampler = counts > 0, NegativeSampler(counts, self.config.negatives)
        n_fresh, self.trained_lengths = data.log.lengths - self.trained_lengths, data.log.lengths
        most_rows = BATCH_ROWS * (2 if len(events.log) >= LARGE_LOG else 1)
        n_rows = min(max(len(events.log) // (LEAST_STEPS_PER_EPOCH * self.config.history), 2), most_rows)
        context = (self.schema.context.features, events.details.context) if self.schema.context.features else None
        return Sequences(
            events.log,
            clock,
            (n_rows, self.config.history),
            n_fresh.to(self.device),
            _worth(events.log, self.schema),
            context,
        )

    def _stepper(self, sequences: Sequences) -> Step:
        return self.optimiser.stepper(lambda events: self._loss(sequences.batch(events)))

    def _loss(self, batch: SequenceBatch) -> Tensor:
        # P = B * L steps, T targets
        network, (negatives, correction) = self.optimiser.network, self.sampler.draw()
        read = batch.steps.item.clamp(min=0)
        wanted = [read.flatten(), batch.targets.flatten(), negatives]
        items, place = distinct(torch.cat(wanted))
        vectors = network.item(items + 1, self.item_features.take(items))
        inputs, targets, columns = lookup(vectors, place).split([len(part) for part in wanted])

        profile = self._profile(batch)
        visible = (batch.user[:, :, None] == batch.user[:, None, :]).tril()
        with torch.autocast(read.device.type, self.dtype, enabled=self.dtype != torch.float32):
            states = network.user(inputs.view(*read.shape, -1), batch.steps, profile, visible)
        states = states.flatten(0, 1).float()  # [P, D]

        logits = (targets.view(len(states), -1, states.shape[1]) * states[:, None]).sum(dim=2)  # [P, T]
        weights = batch.weights.flatten(0, 1) / len(states)
        if self.config.loss == "binary":
            drawn = lookup(columns, torch.randint(len(columns), logits.shape, device=logits.device))
            return (binary_loss(logits, (drawn * states[:, None]).sum(dim=2)) * weights).sum()

        spare = len(correction) - 1
        masked = self.sampler.columns(batch.targets, negatives, spare)
        if not self.schema.repeats:  # serving never shows a seen item, so the tower need not learn to avoid them
            seen = self.sampler.columns(read, negatives, spare).masked_fill(batch.steps.item == START, spare)
            masked = torch.cat([masked, torch.where(visible, seen[:, None, :], spare)], dim=2)
        columns = functional.pad(columns, (0, 0, 0, len(correction) - len(columns)))
        rivals = log_partition(
            states.to(self.dtype), columns.to(self.dtype), correction.to(self.dtype), masked.flatten(0, 1)
        )
        return (functional.softplus(rivals[:, None] - logits) * weights).sum()

    def _profile(self, batch: SequenceBatch) -> Tensor:
        """[B, L, D]. A user's features are sometimes dropped, so that the history alone serves too."""
        embed = self.optimiser.network.user.fields
        users, place = distinct(batch.user)
        features, kept = (
            self.user_features.take(users),
            torch.rand(len(users), 1, device=users.device) > PROFILE_DROPOUT,
        )
        if batch.context is None:
            return lookup(embed(features).sum(dim=1) * kept, place)
        features = Features(features.tokens, features.weights * kept).take(place.flatten())
        by_step: Tensor = embed(self.schema.query(features, batch.context)).sum(dim=1)
        return by_step.view(*place.shape, -1)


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
