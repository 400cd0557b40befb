"""A signal group: named numbers about a user or a user and an item, which the blend and the rankers learn from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor

from recsys.data.schema import Schema
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.statistics import ItemTables
from recsys.tensors.named import Names

Task = Literal["lists", "clicks"]
TASKS: tuple[Task, ...] = ("lists", "clicks")


@dataclass(frozen=True)
class SignalNames:
    blend: Names = ()  # of a pair, for every proposed item; the ranker reads them too
    pair: Names = ()  # of a pair, for the ranker's candidates alone
    user: Names = ()

    @property
    def all(self) -> Names:
        return self.blend + self.pair + self.user


@dataclass(frozen=True)
class SignalGroup(ItemTables):
    """A subclass has a `name`, gives its signals' `names`, and computes each kind that it has, by name."""

    section = "signals"
    tasks: ClassVar[tuple[Task, ...]] = ("lists",)

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        """A group with none for this schema is left out."""
        raise NotImplementedError

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> Mapping[str, Tensor]:
        """Each is [B, C]. The blend is linear, so they should be about 1 in size."""
        raise NotImplementedError

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> Mapping[str, Tensor]:
        """Each is [B, C]."""
        raise NotImplementedError

    def user_signals(self, batch: Batch) -> Mapping[str, Tensor]:
        """Each is [B]."""
        raise NotImplementedError
