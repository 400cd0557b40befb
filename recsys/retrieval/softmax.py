"""The towers' loss: a softmax over the catalogue, sampled and corrected once the catalogue is large."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recsys.tensors.keys import distinct
from recsys.tensors.ragged import lookup, true_at

IMPOSSIBLE = -1e4
COLUMN_MULTIPLE = 256  # few distinct shapes, so that the matrix library reuses its kernels


class NegativeSampler:
    def __init__(self, counts: Tensor, size: int) -> None:
        """Only items with events are negatives: to have no events yet is no evidence against an item."""
        self.items, self.size = true_at(counts > 0), size
        weight = counts[self.items].double().sqrt()
        self.cumulative = (weight / weight.sum()).cumsum(0)
        self.log_inclusion = (-torch.expm1(size * torch.log1p(-weight / weight.sum()))).log().float()

    def draw(self) -> tuple[Tensor, Tensor]:
        """Items in order, and the log-Q correction of each. Copies, and the last column, are always padding."""
        if len(self.items) <= self.size:
            items, correction = self.items, torch.zeros_like(self.log_inclusion)
        else:
            draws = torch.rand(self.size, dtype=torch.float64, device=self.items.device)
            drawn = distinct(torch.searchsorted(self.cumulative[:-1], draws))[0]
            items, correction = self.items[drawn], -self.log_inclusion[drawn]
            correction[1:].masked_fill_(drawn.diff() == 0, IMPOSSIBLE)
        padding = COLUMN_MULTIPLE - len(items) % COLUMN_MULTIPLE
        return items, functional.pad(correction, (0, padding), value=IMPOSSIBLE)

    def columns(self, items: Tensor, drawn: Tensor, absent: int) -> Tensor:
        """Each item's place among the drawn ones, or `absent`."""
        place = torch.searchsorted(drawn[:-1], items)
        return place.masked_fill_(lookup(drawn, place) != items, absent)


def binary_loss(logits: Tensor, rivals: Tensor) -> Tensor:
    """The classic loss, [P, T]: each target is a 1, and an item drawn for it is a 0."""
    return functional.softplus(-logits) + functional.softplus(rivals)


def plain_log_partition(users: Tensor, items: Tensor, correction: Tensor, masked: Tensor) -> Tensor:
    """[P]: log of the sum of exp(user . item + correction), without each user's `masked` columns [P, M]."""
    return torch.addmm(correction, users, items.T).scatter(1, masked, IMPOSSIBLE).logsumexp(dim=1)


class _LogPartition(torch.autograd.Function):
    """`plain_log_partition` with one [P, S] tensor in place of six, and no element-wise backward pass."""

    @staticmethod
    def forward(ctx: Any, users: Tensor, items: Tensor, correction: Tensor, masked: Tensor) -> Tensor:
        logits = (users @ items.T).add_(correction)
        # Scattering bfloat16 copies the whole tensor to float32 and back; scattering its bits does not.
        bits = torch.int16 if logits.element_size() == 2 else torch.int32
        logits.view(bits).scatter_(
            1, masked, int(torch.tensor(IMPOSSIBLE, dtype=logits.dtype, device="cpu").view(bits))
        )
        top = logits.amax(dim=1).float()
        chances = torch.softmax(logits, dim=1, out=logits)
        ctx.save_for_backward(users, items, chances)
        return top - chances.amax(dim=1).float().log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        users, items, chances = ctx.saved_tensors
        gradient = gradient[:, None].to(users.dtype)
        return gradient * (chances @ items), ((gradient * users).T @ chances).T, None, None


def log_partition(users: Tensor, items: Tensor, correction: Tensor, masked: Tensor) -> Tensor:
    result: Tensor = _LogPartition.apply(users, items, correction, masked)  # type: ignore[no-untyped-call]
    return result
