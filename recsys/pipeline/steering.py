"""The rules that shape a list, prepared for one catalogue."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.dataset import Dataset
from recsys.errors import note
from recsys.pipeline.lists import Lists
from recsys.retrieval.retriever import EligibleItems, Retriever
from recsys.rules.caps import ONE_PER_PRODUCT, Caps
from recsys.rules.steering import Boost, SteeringRules, item_values
from recsys.signals.popularity import Popularity
from recsys.tensors.containers import Tensors
from recsys.tensors.ragged import lookup

WORTHLESS = -50.0  # the log of a value that is missing or not above 0: such items come after all others
FEW_EVENTS_QUANTILE = 0.25  # of the allowed items that have any
RIVALS = 256  # the best candidates, whose likeness counts against those below them
LIKENESS_POWER = 3  # so that many faint likenesses do not add up to a strong one
DIVERSITY_STRENGTH, DIVERSITY_SLACK = 3.0, 0.1


@dataclass(frozen=True)
class PinnedItems(Tensors):
    item: Tensor  # [P]
    place: Tensor  # [P], rising, from 0


@dataclass(frozen=True)
class Exploration:
    share: float
    eligible: EligibleItems  # those with few events


@dataclass(frozen=True)
class ItemValue:
    column: str
    amounts: Tensor  # [N]

    @property
    def bias(self) -> Tensor:
        return torch.where(self.amounts > 0, self.amounts.log(), WORTHLESS)


@dataclass(frozen=True)
class Steering:
    caps: Mapping[str, Caps] = field(default_factory=dict)  # by their names in words
    boosts: tuple[tuple[Boost, Tensor], ...] = ()  # each with the items that it applies to
    value: ItemValue | None = None
    pins: PinnedItems | None = None
    diversity: float = 0.0
    exploration: Exploration | None = None

    @classmethod
    def of(cls, rules: SteeringRules, data: Dataset, retriever: Retriever, eligible: EligibleItems, now: int) -> Self:
        allowed = eligible.scope.allowed
        return cls(
            boosts=tuple((boost, boost.condition.passes(data, now).to(allowed.device)) for boost in rules.boosts),
            value=ItemValue(rules.value, item_values(data, rules.value).to(allowed.device)) if rules.value else None,
            pins=_pinned(rules, data, allowed),
            diversity=rules.diversity or 0.0,
            exploration=Exploration(rules.explore, _with_few_events(retriever, eligible)) if rules.explore else None,
        )

    @cached_property
    def all_caps(self) -> Caps | None:
        return Caps.join(list(self.caps.values())) if self.caps else None

    @cached_property
    def bias(self) -> Tensor | None:
        """[N]: what is added to an item's score, which is a log of odds."""
        parts = [passes * math.log(boost.factor) for boost, passes in self.boosts]
        parts += [self.value.bias] if self.value else []
        return torch.stack(parts).sum(dim=0) if parts else None

    @property
    def is_chosen(self) -> bool:
        """Whether it has any rule but the one that every model with variants has."""
        return any(name != ONE_PER_PRODUCT for _, name, _ in self.each_left_out())

    @property
    def unchosen(self) -> Self:
        return type(self)({name: caps for name, caps in self.caps.items() if name == ONE_PER_PRODUCT})

    def rescored(self, lists: Lists, vectors: Tensor, unit: float) -> Lists:
        """With the boosts, the value and diversity. `unit` is the score that stands for a log of odds of 1."""
        if self.bias is not None:
            lists = lists.plus(unit * lookup(self.bias, lists.item.clamp(min=0)))
        if self.diversity:
            strength = DIVERSITY_STRENGTH * self.diversity / (1 + DIVERSITY_SLACK - self.diversity)
            lists = lists.plus(-unit * strength * _crowding(lists, vectors))
        return lists

    def each_left_out(self) -> Iterator[tuple[str, str, Self]]:
        """A rule's kind and name, and all the rules but that one."""
        for at, (boost, _) in enumerate(self.boosts):
            yield "boost", str(boost), replace(self, boosts=self.boosts[:at] + self.boosts[at + 1 :])
        if self.value:
            yield "value", self.value.column, replace(self, value=None)
        if self.pins:
            yield "pin", "", replace(self, pins=None)
        if self.diversity:
            yield "diversity", f"{self.diversity:g}", replace(self, diversity=0.0)
        if self.exploration:
            yield "explore", f"{self.exploration.share:g}", replace(self, exploration=None)
        for name in self.caps:
            yield "cap", name, replace(self, caps={other: caps for other, caps in self.caps.items() if other != name})


NO_STEERING = Steering()


def _pinned(rules: SteeringRules, data: Dataset, allowed: Tensor) -> PinnedItems | None:
    if not rules.pins:
        return None
    pins = sorted(rules.pins, key=lambda pin: pin.position)
    item = data.items.ids.rows(pa.array([pin.item for pin in pins], pa.large_string())).to(allowed.device)
    usable = (item >= 0) & allowed[item]
    for pin, is_usable in zip(pins, usable.tolist(), strict=True):
        if not is_usable:
            note(f"The pinned item {pin.item[:100]!r} is not in the catalogue, or another rule keeps it off the lists.")
    places = item.new_tensor([pin.position - 1 for pin in pins])
    return PinnedItems(item[usable], places[usable]) if usable.any() else None


def _with_few_events(retriever: Retriever, eligible: EligibleItems) -> EligibleItems:
    n_users, allowed = retriever.view.statistics[Popularity].n_users, eligible.scope.allowed
    counts = n_users[allowed & (n_users > 0)]
    few = counts.kthvalue(math.ceil(FEW_EVENTS_QUANTILE * len(counts))).values if len(counts) else 0
    return retriever.eligible(allowed & (n_users <= few), eligible.seen)


def _crowding(lists: Lists, vectors: Tensor) -> Tensor:
    """[B, C]: about the log of an item's place among those that are like it. It takes no loop over the ranks."""
    rivals = lists.best(RIVALS)
    likeness = lookup(vectors, lists.item.clamp(min=0)) @ lookup(vectors, rivals.item.clamp(min=0)).transpose(1, 2)
    ours, theirs = lists.score[:, :, None], rivals.score[:, None]
    is_ahead = (theirs > ours) | ((theirs == ours) & (rivals.item[:, None] < lists.item[:, :, None]))
    return (likeness.clamp_(min=0).pow_(LIKENESS_POWER) * is_ahead).sum(dim=2).log1p_()
