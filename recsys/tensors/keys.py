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
