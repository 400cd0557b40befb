"""Training the ranker on retrieval's own candidates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recsys.config import RankerConfig
from recsys.data.tensors import Rows, true_at
from recsys.evaluation.compare import Trial
from recsys.nn.optimiser import Optimiser
from recsys.pipeline.stages import Pipeline
from recsys.progress import Progress
from recsys.ranking.ranker import ItemInputs, Ranker, Requests
from recsys.retrieval.towers import X
from recsys.training.budget import Deadline
from recsys.training.listwise import gains, listwise_loss

STEP_BUDGET = 700


@dataclass(frozen=True)
class Examples(Rows):
    requests: Requests
    gain: Tensor  # [B, C]


@dataclass(frozen=True)
class Lesson:
    """One window's examples, and the items as they were then."""

    examples: Examples
    items: ItemInputs

    def take(self, rows: Tensor) -> "Lesson":
        return replace(self, examples=self.examples.take(rows))

    def __len__(self) -> int:
        return len(self.examples.gain)


@torch.no_grad()
def make_examples(pipeline: Pipeline, trial: Trial) -> Examples | None:
    """The queries whose candidates hold a hit. Hits that retrieval missed are not added: serving never sees them."""
    offer, parts = pipeline.retriever.offer(trial.allowed), []
    for rows, queries in pipeline.batches(trial.queries):
        retrieved = pipeline.retrieve(queries, offer, 0, pipeline.n_candidates)
        gain = gains(trial.truth.hits(retrieved.candidates.item, rows), trial.truth.counts[rows])
        examples = Examples(pipeline.signals.requests(queries, retrieved), gain)
        parts.append(examples.take(true_at(gain.any(dim=1))))
    return Examples.join(parts) if any(len(part.gain) for part in parts) else None


class RankerTrainer:
    def __init__(self, ranker: Ranker, lessons: Sequence[Lesson], config: RankerConfig) -> None:
        """The lessons set the scale of the signals, and the size of a batch."""
        sample = Requests.join([lesson.examples.take(_shuffled(lesson)[:500]).requests for lesson in lessons])
        ranker.user_scaling.fit(sample.user_signals)
        ranker.pair_scaling.fit(sample.pair_signals[sample.candidates >= 0])
        self.batch_size = min(max(sum(map(len, lessons)) // 60, 16), X("BS", 96))
        decay = {"tables": X("RWT", 20.0), "xdeepfm.cin": X("RWC", 0.1), "": X("RWD", 1.0)}
        self.optimiser = Optimiser(ranker, config.learning_rate, decay, X("RMEM", 150))
        self.config = config

    @property
    def ranker(self) -> Ranker:
        return self.optimiser.average

    def fit(
        self, lessons: Sequence[Lesson], held_out: Sequence[Lesson], deadline: Deadline, progress: Progress
    ) -> list[float]:
        """Returns the held-out loss before training and after each epoch. It steers nothing.

        Strong weight decay makes the loss level off instead of turning up, so no examples are spent on stopping.
        """
        steps_per_epoch = sum(map(len, lessons)) / self.batch_size
        epochs = min(max(round(STEP_BUDGET / steps_per_epoch), 2), self.config.max_epochs)
        curve = [self.loss(held_out)]
        with progress.task("Training the ranker", epochs) as advance:
            while len(curve) <= epochs and not deadline.passed:
                self.train(lessons, deadline)
                curve.append(self.loss(held_out))
                advance(1)
        return curve

    def train(self, lessons: Sequence[Lesson], deadline: Deadline) -> None:
        """One epoch."""
        for batch in self._batches(lessons, self.batch_size):
            if deadline.passed:
                return
            self.optimiser.step(_loss(self.optimiser.network.train(), batch) / self.batch_size)

    @torch.no_grad()
    def loss(self, lessons: Sequence[Lesson]) -> float:
        total = sum(float(_loss(self.ranker, batch)) for batch in self._batches(lessons, 256))
        return total / max(sum(float(lesson.examples.gain.sum()) for lesson in lessons), 1e-9)

    @staticmethod
    def _batches(lessons: Sequence[Lesson], size: int) -> Iterator[Lesson]:
        batches = [(lesson, rows) for lesson in lessons if len(lesson) for rows in _shuffled(lesson).split(size)]
        for at in torch.randperm(len(batches)).tolist():
            yield batches[at][0].take(batches[at][1])


def _shuffled(lesson: Lesson) -> Tensor:
    return torch.randperm(len(lesson), device=lesson.examples.gain.device)


def _loss(ranker: Ranker, batch: Lesson) -> Tensor:
    requests = batch.examples.requests
    # Each distinct item is encoded once, however many of the batch's users have it.
    named = torch.cat([requests.candidates, requests.history], dim=1)
    items, place = named.clamp(min=0).unique(return_inverse=True)
    candidates, history = place.masked_fill(named < 0, -1).split(
        [requests.candidates.shape[1], requests.history.shape[1]], dim=1
    )
    folded = ranker.xdeepfm.fold()
    parts = ranker.item_parts(folded, batch.items.take(items))
    scores = ranker(folded, replace(requests, candidates=candidates, history=history), parts)
    return listwise_loss(scores, batch.examples.gain, candidates < 0).sum()
