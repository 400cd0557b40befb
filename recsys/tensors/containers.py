"""Dataclasses of tensors that move, slice and join together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tensors:
    """A dataclass whose tensors, nested or not, move together."""

    def parts(self) -> list["Tensor | Tensors | None"]:
        return [getattr(self, name) for name in field_names(type(self))]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed = (
            change(part) if isinstance(part, Tensor) else None if part is None else part.map(change)
            for part in self.parts()
        )
        return type(self)(*changed)

    def leaves(self) -> Iterator[Tensor]:
        for part in self.parts():
            yield from [part] if isinstance(part, Tensor) else [] if part is None else part.leaves()

    def to(self, device: torch.device) -> Self:
        first = next(self.leaves(), None)
        return self if first is None or first.device == device else self.map(lambda tensor: tensor.to(device))


@dataclass(frozen=True)
class Rows(Tensors):
    """Tensors that share their first axis."""

    def take(self, rows: Tensor) -> Self:
        return self.map(lambda tensor: tensor.index_select(0, rows))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        joined = {}
        for entry in fields(cls):
            values = [getattr(part, entry.name) for part in parts]
            if values[0] is not None:
                joined[entry.name] = values[0].join(values) if isinstance(values[0], Rows) else torch.cat(values)
        return cls(**joined)


def field_names(kind: type[Tensors]) -> tuple[str, ...]:
    return kind.__match_args__
