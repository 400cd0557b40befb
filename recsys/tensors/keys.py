"""Pairs of row numbers as one integer, and counting equal keys."""

import torch
from torch import Tensor


def pair_key(user: Tensor, item: Tensor) -> Tensor:
    """One integer per pair of row numbers, which sorts by the first."""
    return (user << 32) | item


def split_key(key: Tensor) -> tuple[Tensor, Tensor]:
    return key >> 32, key & 0xFFFFFFFF


def occurrences(keys: Tensor) -> Tensor:
    """For each key, how many equal ones come before it."""
    ordered, order = keys.sort(stable=True)
    rank = torch.arange(len(keys), device=keys.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(rank).index_copy_(0, order, rank)


def distinct(values: Tensor) -> tuple[Tensor, Tensor]:
    """The values in order, and where each given one is among them.

    On a GPU, copies stay in as rows that nothing points to. Then the shape is fixed, and nobody waits to learn it.
    """
    if not values.is_cuda:
        return values.unique(return_inverse=True)  # type: ignore[no-any-return]
    ordered = values.flatten().sort().values
    return ordered, torch.searchsorted(ordered, values.contiguous())
