"""The items that a request may return."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recsys.tensors.ragged import lookup, true_at


@dataclass(frozen=True)
class Scope:
    """Made once per request, so that a long job prepares its filter once."""

    allowed: Tensor  # [N]
    item_vectors: Tensor  # [N, D]

    @cached_property
    def items(self) -> Tensor:
        return true_at(self.allowed)

    @cached_property
    def column(self) -> Tensor:
        """[N]: each item's place in `items`, or -1."""
        return torch.where(self.allowed, self.allowed.cumsum(0) - 1, -1)

    @cached_property
    def vectors(self) -> Tensor:
        whole = len(self.items) == len(self.allowed)
        return self.item_vectors if whole else lookup(self.item_vectors, self.items)

    def block(self, first: int, width: int) -> tuple[Tensor, Tensor]:
        """Some of the items, and their vectors."""
        if width >= len(self.items):
            return self.items, self.vectors
        return self.items[first : first + width], self.vectors[first : first + width]

    @cached_property
    def bitmap(self) -> NDArray[np.uint8]:
        return np.packbits(self.allowed.cpu().numpy(), bitorder="little")
