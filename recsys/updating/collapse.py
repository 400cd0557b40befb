"""Refusing a change that leaves the lists with next to nothing to choose from."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from recsys.config import Config, Rules
from recsys.data.dataset import Dataset
from recsys.data.growth import clock_of
from recsys.errors import InputError, RefusedError, collecting_notes
from recsys.ingest.times import wall_clock
from recsys.model.model import Model
from recsys.pipeline.request import standing_rules
from recsys.rules.caps import named_caps
from recsys.rules.conditions import Condition
from recsys.rules.steering import item_values

FULL_LIST = 10
LEAST_SHARE = 0.25  # of the eligible items, under the same rules


@dataclass(frozen=True)
class Eligible:
    """What the standing rules leave of a catalogue."""

    rules: Rules
    n_items: int
    longest_list: int  # under the caps
    cause: str  # in words

    @classmethod
    def of_model(cls, model: Model) -> Self:
        return cls.of(model.config, model.data, model.on_offer)

    @classmethod
    def of(cls, config: Config, data: Dataset, on_offer: Tensor) -> Self:
        """Raises if a rule cannot be applied."""
        rules, now = (
            standing_rules(config),
            clock_of(data).now if data.schema.timed and config.rules.where else wall_clock(),
        )
        with collecting_notes():  # a list gives them
            allowed = rules.narrow(on_offer, data, now)
            passing = {text: int((on_offer & Condition.parse(text).passes(data, now)).sum()) for text in rules.where}
            for boost in rules.steering.boosts:
                boost.condition.passes(data, now)
            if rules.steering.value:
                item_values(data, rules.steering.value)
        capacities = (int(caps.capacity) for caps in named_caps(data, [*rules.max_per.items()], allowed).values())
        cause = f"Of the catalogue's {int(on_offer.sum()):,} items, "
        if passing:
            cause += f'{min(passing.values()):,} pass "{min(passing, key=passing.__getitem__)}"'
        else:
            cause += f"the rules allow {int(allowed.sum()):,}"
        return cls(config.rules, int(allowed.sum()), min([int(allowed.sum()), *capacities]), cause)


def check_eligible(before: Eligible | None, after: Eligible, force: bool) -> None:
    """A new rule is meant to narrow the lists, so less is asked of it than of new data."""
    collapses = not after.n_items
    if before and before.rules == after.rules:
        collapses = (
            after.n_items < LEAST_SHARE * before.n_items or after.longest_list < FULL_LIST <= before.longest_list
        )
    elif before and before.rules.where != after.rules.where and after.rules.only_items is None:
        collapses |= after.n_items < FULL_LIST <= before.n_items
    if collapses and not force:
        earlier = f", in place of {before.n_items:,}" if before else ""
        raise RefusedError(
            f"This would leave the lists {after.n_items:,} items to choose from{earlier}, and {after.longest_list:,} "
            f"at most in one. {after.cause}.\n"
            "Check the standing rules, and that the export has their columns. If it is right, add --force."
        )


def check_change(before: Model, after: Model, force: bool) -> None:
    eligible = Eligible.of_model(after)
    with suppress(InputError):  # a rule's column may only have come with this change
        check_eligible(Eligible.of_model(before), eligible, force)
