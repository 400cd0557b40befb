"""Requests as of some moment, and what their users did next."""

from dataclasses import dataclass

from torch import Tensor

from recsys.evaluation.metrics import Truth
from recsys.signals.batch import Queries
from recsys.tensors.containers import Tensors


@dataclass(frozen=True)
class Holdout(Tensors):
    queries: Queries
    truth: Truth
    allowed: Tensor  # [N]
    interest: Truth | None = None  # in a funnel, the items new to a user that they had any event on

    def __len__(self) -> int:
        return len(self.queries)
