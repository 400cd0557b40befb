"""Training the ranker on retrieval's own candidates."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import torch
from torch import Tensor

from recsys.config import RankerConfig
from recsys.data.tensors import Rows, true_at
from recsys.evaluation.compare import Trial
from recsys.nn.optimiser import Optimiser
from recsys.pipeline.stages import Pipeline
from recsys.progress import Progress
from recsys.ranking.ranker import ItemInputs, Ranker, Requests
from recsys.retrieval.retriever import Queries
from recsys.training.budget import Deadline
from recsys.training.listwise import gains, listwise_loss

STEPS_PER_CHECK = 100
CHECKS_PER_PHASE = (5, 8)
PATIENCE = 2  # checks
# Embeddings see few examples each, and overfit within an epoch unless they are decayed this hard.
WEIGHT_DECAY = {"tables": 8.0, "xdeepfm.cin": 0.0, "": 0.5}


@dataclass(frozen=True)
class Examples(Rows):
    requests: Requests
    gain: Tensor  # [B, C]


@dataclass(frozen=True)
class Lesson:
    """One window's examples, and the items as they were then."""

    examples: Examples
    items: ItemInputs

    def __len__(self) -> int:
        return len(self.examples.gain)

    def take(self, rows: Tensor) -> Self:
        return replace(self, examples=self.examples.take(rows))

    def shuffled_rows(self) -> Tensor:
        return torch.randperm(len(self), device=self.examples.gain.device)


def make_examples(pipeline: Pipeline, trial: Trial) -> Examples | None:
    """The queries whose candidates hold a hit. Hits that retrieval missed are not added: serving never sees them."""
    offer = pipeline.retriever.offer(trial.allowed)

    def examples(rows: Tensor, queries: Queries) -> Examples:
        retrieved = pipeline.retrieve(queries, offer, 0, pipeline.n_candidates)
        gain = gains(trial.truth.hits(retrieved.candidates.item, rows), trial.truth.counts[rows])
        return Examples(pipeline.signals.requests(queries, retrieved), gain).take(true_at(gain.any(dim=1)))

    parts = pipeline.in_batches(examples, trial.queries)
    return Examples.join(parts) if any(len(part.gain) for part in parts) else None


class RankerTrainer:
    """Learns from the signals first, and lets the fields, the CIN and CAN join only while held-out loss falls.

    Trained together from the start, they memorise which items were hot in past windows. That crowds out the
    trend signals, which alone carry over to the items that will be hot next.
    """

    def __init__(self, ranker: Ranker, lessons: Sequence[Lesson], config: RankerConfig) -> None:
        """The lessons set the scale of the signals, and the size of a batch."""
        sample = Requests.join([lesson.examples.take(lesson.shuffled_rows()[:500]).requests for lesson in lessons])
        ranker.user_scaling.fit(sample.user_signals)
        ranker.pair_scaling.fit(sample.pair_signals[sample.candidates >= 0])
        n_queries = sum(map(len, lessons))
        self.batch_size = min(max(n_queries // 60, 16), 96)
        self.steps_per_check = min(
            STEPS_PER_CHECK, -(-config.max_epochs * n_queries // self.batch_size // sum(CHECKS_PER_PHASE)) + 1
        )
        self.optimiser = Optimiser(ranker, config.learning_rate, WEIGHT_DECAY, memory=150)
        self.with_fields = False

    @property
    def ranker(self) -> Ranker:
        return self.optimiser.average

    def fit(
        self, lessons: Sequence[Lesson], held_out: Sequence[Lesson], deadline: Deadline, progress: Progress
    ) -> list[float]:
        """Returns the held-out loss before training and at each check."""
        curve, batches = [self.loss(held_out)], self._endless(lessons)
        with progress.task("Training the ranker (may stop early)", sum(CHECKS_PER_PHASE)) as advance:

            def check() -> None:
                self._train(islice(batches, self.steps_per_check), deadline)
                curve.append(self.loss(held_out))
                advance(1)

            for _ in range(CHECKS_PER_PHASE[0]):
                check()
            best, first, chosen = deepcopy(self.optimiser), len(curve) - 1, len(curve) - 1
            self.with_fields = True
            while len(curve) <= sum(CHECKS_PER_PHASE) and len(curve) - chosen <= PATIENCE and not deadline.passed:
                check()
                if curve[-1] < curve[chosen]:
                    best, chosen = deepcopy(self.optimiser), len(curve) - 1
        self.optimiser, self.with_fields = best, chosen > first
        return curve

    def finish(self, lessons: Sequence[Lesson], deadline: Deadline) -> None:
        """One more epoch, for when the held-out window has been judged and may be learnt from too."""
        self._train(islice(_batches(lessons, self.batch_size), 3 * STEPS_PER_CHECK), deadline)

    @torch.no_grad()
    def loss(self, lessons: Sequence[Lesson]) -> float:
        total = sum(float(self._loss(self.ranker, batch)) for batch in _batches(lessons, 256))
        return total / max(sum(float(lesson.examples.gain.sum()) for lesson in lessons), 1e-9)

    def _endless(self, lessons: Sequence[Lesson]) -> Iterator[Lesson]:
        while True:
            yield from _batches(lessons, self.batch_size)

    def _train(self, batches: Iterator[Lesson], deadline: Deadline) -> None:
        for batch in batches:
            if deadline.passed and self.optimiser.steps >= self.steps_per_check:  # the first few are worth any delay
                return
            self.optimiser.step(self._loss(self.optimiser.network, batch) / self.batch_size)

    def _loss(self, ranker: Ranker, batch: Lesson) -> Tensor:
        requests = batch.examples.requests
        scores = _scores(ranker, requests, batch.items) if self.with_fields else ranker.by_signals(requests)
        return listwise_loss(scores, batch.examples.gain, requests.candidates < 0).sum()


def _batches(lessons: Sequence[Lesson], size: int) -> Iterator[Lesson]:
    batches = [(lesson, rows) for lesson in lessons for rows in lesson.shuffled_rows().split(size)]
    for at in torch.randperm(len(batches)).tolist():
        yield batches[at][0].take(batches[at][1])


def _scores(ranker: Ranker, requests: Requests, items: ItemInputs) -> Tensor:
    # Each distinct item is encoded once, however many of the batch's users have it.
    named = torch.cat([requests.candidates, requests.history], dim=1)
    distinct, place = named.clamp(min=0).unique(return_inverse=True)
    candidates, history = place.masked_fill(named < 0, -1).tensor_split([requests.candidates.shape[1]], dim=1)
    folded = ranker.xdeepfm.fold()
    parts = ranker.item_parts(folded, items.take(distinct))
    scores: Tensor = ranker(folded, replace(requests, candidates=candidates, history=history), parts)
    return scores
