"""Pairs of row numbers as one integer, and counting equal keys."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from recsys.tensors.ragged import true_at

RANGE_SAMPLE = 100_000


def pair_key(user: Tensor, item: Tensor) -> Tensor:
    """One integer per pair of row numbers, which sorts by the first."""
    return (user << 32) | item


def split_key(key: Tensor) -> tuple[Tensor, Tensor]:
    return key >> 32, key & 0xFFFFFFFF


def in_order(values: Tensor) -> Tensor:
    """`values.sort().values` for one axis. numpy's vectorised sort is several times faster than torch's on a CPU."""
    return values.sort().values if values.is_cuda else torch.from_numpy(np.sort(values.numpy()))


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


def ranges(key: Tensor, wanted: Tensor, size: int) -> Iterator[tuple[Tensor, int]]:
    """The wanted rows by rising ranges of `key`, about `size` at a time; and the key at which each range ends."""
    step = len(key) // RANGE_SAMPLE + 1
    sample, stride = in_order(key[::step][wanted[::step]]), max(size // step, 1)
    for end in sample[stride::stride].unique().tolist():
        is_below = key < end
        yield true_at(is_below & wanted), end
        wanted = wanted & ~is_below
    yield true_at(wanted), torch.iinfo(torch.long).max
