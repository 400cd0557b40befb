"""Training a ranker."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import torch
from torch import Tensor

from recsys.config import RankerConfig
from recsys.data.schema import Schema
from recsys.device import at_once
from recsys.model.model import Model
from recsys.nn.layers import inherit
from recsys.nn.optimiser import Optimiser, Step
from recsys.progress import Progress
from recsys.ranking.inputs import RankerShape
from recsys.ranking.ranker import Ranker
from recsys.training.budget import Deadline
from recsys.training.examples import ExampleSet
from recsys.training.listwise import auxiliary_loss
from recsys.training.objectives import LISTS, Objective

CONTINUING_RATE = 1 / 3  # of the learning rate
FINISHING_CHECKS = 3
SCALING_SAMPLE = 500  # queries per window, from which the signals' means and spreads are taken
LEAST_EPOCHS = 3
USUAL_CHECKS = 13  # `max_epochs` is spread over at most this many
LEAST_STEPS_PER_EPOCH, LEAST_BATCH = 60, 16
QUERIES_PER_LOSS_BATCH = 256
FIT_SHARE = 0.8  # of a ranker's time; the rest is for learning the held-out window


class RankerTrainer:
    """Learns from the signals first, and lets the fields, the CIN and CAN join only while held-out loss falls.

    Trained together from the start, they memorise which items were hot in past windows. That crowds out the
    trend signals, which alone carry over to the items that will be hot next.
    """

    def __init__(self, ranker: Ranker, config: RankerConfig, objective: Objective, with_fields: bool) -> None:
        self.config, self.objective, self.with_fields = config, objective, with_fields
        self.optimiser = Optimiser(ranker, config.learning_rate, objective.decay, memory=objective.averaged_steps)

    @classmethod
    def new(
        cls,
        schema: Schema,
        n_ids: int,
        example_sets: Sequence[ExampleSet],
        config: RankerConfig,
        objective: Objective,
        id_users: Tensor | None = None,
    ) -> Self:
        """The examples set the scale of the signals. `id_users`, in rising order, get a vector each."""
        samples = [part.examples.take(part.shuffled_rows()[:SCALING_SAMPLE]).requests for part in example_sets]
        user = torch.cat([sample.user_signals for sample in samples])
        pair = torch.cat([sample.pair_signals[sample.candidates >= 0] for sample in samples])
        n_user_ids = 0 if id_users is None else 1 + len(id_users)
        shape = RankerShape(
            n_ids, samples[0].vectors.shape[1], user.shape[1], pair.shape[1], n_user_ids, config.field_width
        )
        ranker = Ranker(schema.item_features, schema.query_features, shape, config).to(user.device)
        if ranker.user_ids and id_users is not None:
            ranker.user_ids.users[1:].copy_(id_users)
        ranker.user_scaling.fit(user)
        ranker.pair_scaling.fit(pair)
        return cls(ranker, config, objective, with_fields=False)

    @classmethod
    def continuing(cls, previous: Model, schema: Schema, device: torch.device) -> Self:
        assert previous.networks.ranker
        config = previous.config.ranker
        ranker = Ranker(schema.item_features, schema.query_features, previous.networks.ranker.shape, config)
        inherit(ranker, previous.networks.ranker)
        slower = replace(config, learning_rate=config.learning_rate * CONTINUING_RATE)
        return cls(ranker.to(device), slower, LISTS, previous.record.fields_helped)

    @property
    def ranker(self) -> Ranker:
        return self.optimiser.average

    def fit(
        self, example_sets: Sequence[ExampleSet], held_out: Sequence[ExampleSet], deadline: Deadline, progress: Progress
    ) -> list[float]:
        """Returns the held-out loss before training and at each check."""
        n_checks, size = self.objective.signal_checks + self.objective.field_checks, self._batch_size(example_sets)
        n_batches = -(-sum(map(len, example_sets)) // size)
        # A large log gets a few epochs' worth of checks, and a small one no more than its limit.
        steps = max(self.objective.steps_per_check, LEAST_EPOCHS * n_batches // n_checks)
        steps = min(steps, self.config.max_epochs * n_batches // min(n_checks, USUAL_CHECKS) + 1)
        curve, batches = [self.loss(held_out)], _endless(example_sets, size)
        with progress.task("Training the ranker (may stop early)", n_checks) as advance:

            def check(steppers: Sequence[Step]) -> None:
                self._train(steppers, islice(batches, steps), deadline)
                curve.append(self.loss(held_out))
                advance(1)

            if not self.with_fields:
                by_signals = self._steppers(example_sets, size, with_fields=False)
                for _ in range(self.objective.signal_checks):
                    check(by_signals)
            best, first, chosen = deepcopy(self.optimiser), len(curve) - 1, len(curve) - 1
            self.with_fields = True
            by_fields = self._steppers(example_sets, size, with_fields=True)
            while len(curve) <= n_checks and len(curve) - chosen <= self.objective.patience and not deadline.passed:
                check(by_fields)
                if curve[-1] < curve[chosen]:
                    best, chosen = deepcopy(self.optimiser), len(curve) - 1
        self.optimiser, self.with_fields = best, chosen > first
        return curve

    def finish(self, example_sets: Sequence[ExampleSet], deadline: Deadline) -> None:
        """One more epoch, for when the held-out window has been judged and may be learnt from too."""
        if example_sets:
            size = self._batch_size(example_sets)
            batches = islice(_batches(example_sets, size), FINISHING_CHECKS * self.objective.steps_per_check)
            self._train(self._steppers(example_sets, size, self.with_fields), batches, deadline)

    @torch.no_grad()
    def loss(self, example_sets: Sequence[ExampleSet]) -> float:
        batches = _batches(example_sets, at_once(QUERIES_PER_LOSS_BATCH, self.optimiser.rate.device, megabytes=256))
        losses = [RankerLoss(part, self.objective, self.with_fields, 1) for part in example_sets]
        total = sum(float(losses[at](self.ranker, rows)) for at, rows in batches)
        examples = [part.examples for part in example_sets]
        mass = sum(float(self.objective.mass(part.target, part.requests.candidates < 0)) for part in examples)
        return total / max(mass, 1e-9)

    def _batch_size(self, example_sets: Sequence[ExampleSet]) -> int:
        """In queries. A small log gets small batches, so that an epoch still has many steps."""
        widest = max(part.examples.target.shape[1] for part in example_sets)
        return max(
            min(sum(map(len, example_sets)) // LEAST_STEPS_PER_EPOCH, self.objective.pairs_per_batch // widest),
            LEAST_BATCH,
        )

    def _steppers(self, example_sets: Sequence[ExampleSet], size: int, with_fields: bool) -> list[Step]:
        """One for each set. They hold until the optimiser changes."""
        return self.optimiser.steppers([RankerLoss(part, self.objective, with_fields, size) for part in example_sets])

    def _train(self, steppers: Sequence[Step], batches: Iterator[tuple[int, Tensor]], deadline: Deadline) -> None:
        for at, rows in batches:
            if deadline.passed and self.optimiser.steps >= self.objective.steps_per_check:
                return  # but the first few are worth any delay
            steppers[at](rows)


@dataclass(frozen=True)
class RankerLoss:
    example_set: ExampleSet
    objective: Objective
    with_fields: bool
    batch_size: int

    def __call__(self, ranker: Ranker, rows: Tensor) -> Tensor:
        examples = self.example_set.examples.take(rows)
        requests, empty = examples.requests, examples.requests.candidates < 0
        if self.with_fields:
            folded = ranker.xdeepfm.fold()
            requests, parts = ranker.with_own_items(folded, requests, self.example_set.items)
            scores = ranker(folded, requests, parts)
        else:
            scores = ranker.by_signals(requests)
        loss = self.objective.loss(scores, examples.target, empty).sum() + auxiliary_loss(
            scores, examples.interest, empty
        )
        if self.with_fields and ranker.training and ranker.dien:
            loss = loss + ranker.auxiliary_loss(requests, parts) * self.objective.mass(examples.target, empty)
        return loss / self.batch_size


def _batches(example_sets: Sequence[ExampleSet], size: int) -> Iterator[tuple[int, Tensor]]:
    """Each is a set's place, and some of its rows."""
    batches = [(at, rows) for at, part in enumerate(example_sets) for rows in part.shuffled_rows().split(size)]
    for place in torch.randperm(len(batches)).tolist():
        yield batches[place]


def _endless(example_sets: Sequence[ExampleSet], size: int) -> Iterator[tuple[int, Tensor]]:
    while True:
        yield from _batches(example_sets, size)
