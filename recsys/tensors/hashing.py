"""Hashes of integers, and seeded noise."""

import torch
from torch import Tensor


def mixed(*keys: Tensor) -> Tensor:
    """A 64-bit hash of several integers. Saved models hold its values, so it must never change."""
    state = keys[0].new_zeros((), dtype=torch.long)
    for key in keys:
        state = (state + 0x1E3779B97F4A7C15) ^ key
        for multiplier in (0x3F58476D1CE4E5B9, 0x14D049BB133111EB):
            state = (state ^ ((state >> 32) & 0xFFFFFFFF)) * multiplier
    return state ^ ((state >> 32) & 0xFFFFFFFF)


def scramble(key: Tensor, seed: int) -> Tensor:
    """A seeded hash of integers to 31 bits."""
    state = key + (seed + 1) * 0x2545F491
    for multiplier in (0x5851F42D4C957F2D, 0x2127599BF4325C37):
        state = (state ^ (state >> 31)) * multiplier
    return (state >> 32) & 0x7FFFFFFF


def random_few(rows: Tensor, count: int, seed: int) -> Tensor:
    """Up to `count` of these distinct rows. Which ones does not depend on their order."""
    return rows[(scramble(rows, seed) << 32 | rows).topk(min(count, len(rows)), largest=False).indices]


def seeded_rows(n_rows: int, width: int, seed: int) -> Tensor:
    """Normal noise on the CPU, in which a row does not depend on how many follow it."""
    block = 16  # torch draws this many numbers at a time, and draws a short last block differently
    count = n_rows * width
    noise = torch.randn(count + -count % block, generator=torch.Generator().manual_seed(seed), device="cpu")
    return noise[:count].view(n_rows, width).clone()
