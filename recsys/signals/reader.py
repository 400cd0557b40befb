"""Computing the signals that a network was trained with, by their names and in their order."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Literal

import torch
from torch import Tensor

from recsys.data.schema import Schema
from recsys.errors import UnsupportedModelError
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup
from recsys.signals.statistics import Statistics
from recsys.tensors.named import NamedColumns, Names

SignalKind = Literal["blend", "pair", "user"]


def full_names(group: type[SignalGroup], names: Names) -> Names:
    return tuple(f"{group.name}.{name}" for name in names)


class SignalReader:
    def __init__(
        self, kind: SignalKind, names: Names, statistics: Statistics, schema: Schema, given: Sequence[Names] = ()
    ) -> None:
        """The caller has the `given` blocks of signals. A group is asked only if one of its signals is wanted."""
        self.names, self.given = names, given
        self.computers: list[Callable[..., Mapping[str, Tensor]]] = []
        # For each signal: which block of columns has it, and under what name.
        places = {name: (at, name) for at, block in enumerate(given) for name in block}
        for group in statistics:
            declared = getattr(group.names(schema), kind) if isinstance(group, SignalGroup) else ()
            if own := {full: name for name in declared if (full := f"{group.name}.{name}") in names}:
                places |= {full: (len(given) + len(self.computers), name) for full, name in own.items()}
                self.computers.append(getattr(group, f"{kind}_signals"))
        if missing := [name for name in names if name not in places]:
            raise UnsupportedModelError(
                f'The model asks for the signal "{missing[0][:100]}", which its group does not have here.\n'
                "Use the version of recsys or of the plugin that it was trained with, or train it again."
            )
        runs = groupby((places[name] for name in names), key=lambda place: place[0])
        self.runs = [(at, tuple(name for _, name in run)) for at, run in runs]

    def __call__(self, *arguments: Batch | CandidateItems, given: Sequence[Tensor] = ()) -> NamedColumns:
        blocks = [*map(NamedColumns, self.given, given)]
        blocks += [NamedColumns.of(compute(*arguments)) for compute in self.computers]
        return NamedColumns(self.names, torch.cat([blocks[at].select(names) for at, names in self.runs], dim=-1))
