"""The two things that a ranker can learn: to order a list, or to predict a click."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from recsys.training.listwise import listwise_loss


@dataclass(frozen=True, kw_only=True)
class Objective:
    loss: Callable[[Tensor, Tensor, Tensor], Tensor]  # [B] from scores, targets and the mask of empty slots
    mass: Callable[[Tensor, Tensor], Tensor]  # what the loss is a mean over
    pairs_per_batch: int
    steps_per_check: int
    signal_checks: int  # on the signals alone
    field_checks: int  # and then at most this many with the fields
    patience: int
    averaged_steps: int
    decay: Mapping[str, float]


def click_loss(scores: Tensor, labels: Tensor, empty: Tensor) -> Tensor:
    losses = functional.binary_cross_entropy_with_logits(scores, labels, reduction="none")
    return losses.masked_fill(empty, 0).sum(dim=1)


def _total_gain(gain: Tensor, empty: Tensor) -> Tensor:
    return gain.sum()


def _n_pairs(labels: Tensor, empty: Tensor) -> Tensor:
    return (~empty).sum()


def _decay(of_tables: float, of_layers: float) -> dict[str, float]:
    return dict.fromkeys(("tables", "user_ids", "can", "cartesian"), of_tables) | {"xdeepfm.cin": 0.0, "": of_layers}


LISTS = Objective(
    loss=listwise_loss,
    mass=_total_gain,
    pairs_per_batch=9600,
    steps_per_check=100,
    signal_checks=5,
    field_checks=8,
    patience=2,
    averaged_steps=150,
    # Embeddings see few lists each, and overfit within an epoch unless they are decayed this hard.
    decay=_decay(of_tables=8.0, of_layers=0.5),
)
CLICKS = Objective(
    loss=click_loss,
    mass=_n_pairs,
    pairs_per_batch=1024,
    steps_per_check=150,
    signal_checks=2,
    field_checks=30,
    patience=6,  # the held-out loss can stall for a few checks, and then fall again
    averaged_steps=500,  # its batches are small, and a noisy held-out loss would stop it early
    decay=_decay(of_tables=0.5, of_layers=0.5),
)
