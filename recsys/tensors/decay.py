"""Weights that fade with age."""

from functools import cache

import torch
from torch import Tensor

from recsys.tensors.named import Names

FOREVER = 1e9  # as a half-life


def half_life_weights(ages: Tensor, half_lives: tuple[float, ...]) -> Tensor:
    """[..., half-lives]. The floor keeps clear of denormal numbers, which are slow."""
    return (ages.unsqueeze(-1) * _decay_rates(half_lives, ages.device)).clamp_(min=-60).exp2_()


@cache
@torch.inference_mode(False)
def _decay_rates(half_lives: tuple[float, ...], device: torch.device) -> Tensor:
    return -1 / torch.tensor(half_lives, device=device)


@cache
def at_each(stem: str, half_lives: tuple[float, ...]) -> Names:
    """A name for each half-life. It holds the number, so a changed half-life cannot pass for the old one."""
    return tuple(f"{stem}_{'ever' if half_life >= FOREVER else f'{half_life:g}'}" for half_life in half_lives)
