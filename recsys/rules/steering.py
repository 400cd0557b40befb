"""The rules that reorder a list, as they are written: boosts, a value, pins, diversity and exploration."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.config import Rules
from recsys.data.dataset import Dataset
from recsys.errors import InputError
from recsys.ingest.numbers import to_numbers
from recsys.rules.conditions import Condition, attribute

MAX_BOOSTS, MAX_PINS, MAX_POSITION = 20, 100, 10_000
FACTORS = (1e-9, 1e9)

type Boosts = str | Iterable[str] | Mapping[str, float]
type Pins = str | Iterable[str] | Mapping[str, int] | Mapping[int, int]


@dataclass(frozen=True)
class Boost:
    condition: Condition
    factor: float

    @classmethod
    def parse(cls, text: str) -> Self:
        condition, _, number = text.rpartition(":")
        try:
            factor = float(number)
        except ValueError:
            factor = math.nan
        if not condition or not FACTORS[0] <= factor <= FACTORS[1]:
            raise InputError(
                f'{text[:100]!r} is not a boost. Write a condition and a factor above 0, such as "brand=Acme:1.5".'
            )
        return cls(Condition.parse(condition), factor)

    def __str__(self) -> str:
        return f"{self.condition.text}:{self.factor:g}"


@dataclass(frozen=True)
class Pin:
    position: int  # from 1
    item: str

    @classmethod
    def parse(cls, text: str) -> Self:
        item, _, number = (part.strip() for part in text.rpartition(":"))
        if not item or not (number.isdecimal() and len(number) < 9 and 1 <= int(number) <= MAX_POSITION):
            raise InputError(f'{text[:100]!r} is not a pin. Write an id and a rank from 1, such as "P042:1".')
        return cls(int(number), item)


@dataclass(frozen=True)
class SteeringRules:
    """None leaves the choice to the standing rules."""

    boosts: tuple[Boost, ...] = ()
    value: str | None = None
    pins: tuple[Pin, ...] = ()
    diversity: float | None = None
    explore: float | None = None

    @classmethod
    def parse(
        cls, boost: Boosts | None, value: str | None, pin: Pins | None, diversity: float | None, explore: float | None
    ) -> Self:
        boosts, pins = tuple(map(Boost.parse, _entries(boost))), tuple(map(Pin.parse, _entries(pin)))
        if len(boosts) > MAX_BOOSTS or len(pins) > MAX_PINS:
            raise InputError(f"A list may have {MAX_BOOSTS} boosts and {MAX_PINS} pins.")
        if len({pin.position for pin in pins}) < len(pins) or len({pin.item for pin in pins}) < len(pins):
            raise InputError("Two pins have the same item or the same rank. Give each its own.")
        for name, share in (("diversity", diversity), ("explore", explore)):
            if share is not None and (isinstance(share, bool | str) or not 0 <= share <= 1):
                raise InputError(f"{name} must be a number from 0 to 1, not {share!r:.100}.")
        return cls(boosts, value, pins, diversity, explore)

    @classmethod
    def standing(cls, rules: Rules) -> Self:
        return cls.parse(rules.boost, rules.value, rules.pin, rules.diversity, rules.explore)

    def over(self, standing: Self) -> Self:
        """Boosts multiply. In all else a request has the last word."""
        positions, items = {pin.position for pin in self.pins}, {pin.item for pin in self.pins}
        kept = tuple(pin for pin in standing.pins if pin.position not in positions and pin.item not in items)
        return type(self)(
            boosts=standing.boosts + self.boosts,
            value=standing.value if self.value is None else self.value,
            pins=kept + self.pins,
            diversity=standing.diversity if self.diversity is None else self.diversity,
            explore=standing.explore if self.explore is None else self.explore,
        )

    def in_words(self) -> list[str]:
        numbers = {"diversity": self.diversity, "explore": self.explore}
        return [
            *(f"boost {boost}" for boost in self.boosts),
            *[f"by the value of {self.value}"] * bool(self.value),
            *(f"{pin.item} at rank {pin.position}" for pin in self.pins),
            *(f"{name} = {share:g}" for name, share in numbers.items() if share),
        ]


def item_values(data: Dataset, name: str) -> Tensor:
    """[N], with 0 for a missing one."""
    column, values = attribute(data, name)
    if column.type != "number":
        raise InputError(f"A value must be a column of numbers, such as a price, and {column.name} is not one.")
    return torch.tensor(to_numbers(values, f"the column {column.name}", None)).float().nan_to_num_(0)


def _entries(given: Boosts | Pins | None) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{key}:{number}" for key, number in given.items()]
    return [given] if isinstance(given, str) else list(map(str, given or ()))
