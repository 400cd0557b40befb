"""What a ranker learns from: its inputs at a past cut-off, and what happened next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.evaluation.holdout import Holdout
from recsys.pipeline.stages import Pipeline
from recsys.progress import Progress
from recsys.ranking.inputs import ItemInputs, RankerInputs
from recsys.signals.batch import Queries
from recsys.tensors.containers import Rows
from recsys.training.folds import Fold
from recsys.training.listwise import has_hit, targets


@dataclass(frozen=True)
class Examples(Rows):
    requests: RankerInputs
    target: Tensor  # [B, C]: gains, or labels
    interest: Tensor  # the auxiliary target, [B, C] or [B, 0]


@dataclass(frozen=True)
class ExampleSet:
    """One window's examples, and the items as they were then."""

    examples: Examples
    items: ItemInputs

    def __len__(self) -> int:
        return len(self.examples.target)

    def shuffled_rows(self) -> Tensor:
        return torch.randperm(len(self), device=self.examples.target.device)


def make_examples(pipeline: Pipeline, holdout: Holdout) -> Examples | None:
    """The queries whose candidates hold a hit. Hits that retrieval missed are not added: serving never sees them."""
    eligible = pipeline.retriever.eligible(holdout.allowed)

    def examples(rows: Tensor, queries: Queries) -> Examples:
        retrieved = pipeline.retrieve(queries, eligible)
        wanted = targets(holdout, rows, queries.history, retrieved.candidates.item)
        return Examples(pipeline.inputs(retrieved), *wanted).take(has_hit(*wanted))

    parts = pipeline.in_batches(examples, holdout.queries)
    return Examples.join(parts) if any(len(part.target) for part in parts) else None


def collect_examples(folds: list[Fold], progress: Progress) -> list[ExampleSet]:
    example_sets = []
    with progress.task("Collecting the ranker's examples", len(folds)) as advance:
        for fold in folds:
            # A window's moments go together, so that no batch is all about what was hot at one of them.
            if parts := [part for moment in fold.moments if (part := make_examples(moment.pipeline, moment.holdout))]:
                example_sets.append(ExampleSet(Examples.join(parts), fold.pipeline.items))
            advance(1)
    return example_sets
