"""The two things that a ranker can learn: to order a list, or to predict a click."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from recsys.training.listwise import listwise_loss


@dataclass(frozen=True)
class Objective:
    loss: Callable[[Tensor, Tensor, Tensor], Tensor]  # [B] from scores, targets and the mask of empty slots
    mass: Callable[[Tensor, Tensor], Tensor]  # what the loss is a mean over
    pairs_per_batch: int
    steps_per_check: int
    checks: tuple[int, int]  # on the signals alone, and then at most with the fields
    patience: int
    decay: Mapping[str, float]


def click_loss(scores: Tensor, labels: Tensor, empty: Tensor) -> Tensor:
    losses = functional.binary_cross_entropy_with_logits(scores, labels, reduction="none")
    return losses.masked_fill(empty, 0).sum(dim=1)


def _decay(of_tables: float, of_layers: float) -> dict[str, float]:
    return {"tables": of_tables, "can": of_tables, "cartesian": of_tables, "xdeepfm.cin": 0.0, "": of_layers}


# Embeddings see few lists each, and overfit within an epoch unless they are decayed this hard.
LISTS = Objective(listwise_loss, lambda gain, _: gain.sum(), 9600, 100, (5, 8), 2, _decay(8.0, 0.5))
CLICKS = Objective(click_loss, lambda _, empty: (~empty).sum(), 1024, 150, (2, 30), 3, _decay(0.5, 0.5))
