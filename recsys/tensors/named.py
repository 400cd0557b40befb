"""A tensor whose last axis is read by name."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

Names = tuple[str, ...]


class NamedColumns(Mapping[str, Tensor]):
    """It acts as a dict of columns, but lies in one tensor, so that many columns cost one operation."""

    def __init__(self, names: Names, tensor: Tensor) -> None:
        if len(names) != tensor.shape[-1]:
            raise ValueError(f"{tensor.shape[-1]} columns cannot be named {', '.join(names)}")
        self.names, self.tensor = names, tensor

    @classmethod
    def of(cls, columns: Mapping[str, Tensor]) -> "NamedColumns":
        if isinstance(columns, NamedColumns):
            return columns
        return cls(tuple(columns), torch.stack([values.float() for values in columns.values()], dim=-1))

    @classmethod
    def join(cls, *blocks: tuple[Names, Tensor]) -> Self:
        """From blocks of columns, each beside its names."""
        names, tensors = zip(*blocks, strict=True)
        return cls(sum(names, Names()), torch.cat(tensors, dim=-1))

    def __getitem__(self, name: str) -> Tensor:
        return self.tensor.select(-1, _place_of(self.names)[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def select(self, names: Names) -> Tensor:
        """[..., len(names)]. It is a view where those columns lie side by side."""
        if names == self.names:
            return self.tensor
        places = _places(self.names, names, self.tensor.device)
        if isinstance(places, int):
            return self.tensor.narrow(-1, places, len(names))
        return self.tensor.gather(-1, places.expand(*self.tensor.shape[:-1], -1))


@lru_cache(256)
def _place_of(names: Names) -> dict[str, int]:
    return {name: place for place, name in enumerate(names)}


@lru_cache(256)
@torch.inference_mode(False)
def _places(names: Names, wanted: Names, device: torch.device) -> Tensor | int:
    """Those of the wanted columns, or just the first's if the others follow it."""
    places = [_place_of(names)[name] for name in wanted]
    first = places[0] if places else 0
    return first if places == list(range(first, first + len(places))) else torch.tensor(places, device=device)
