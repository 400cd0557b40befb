"""A request's options, as every interface takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, cast, get_args

from recsys.api import inputs
from recsys.api.inputs import Ids
from recsys.config import Seen
from recsys.errors import InputError, suggest
from recsys.ingest.roles import ITEM
from recsys.ingest.times import Moment, one_time, wall_clock
from recsys.model.model import Model
from recsys.pipeline.engine import Engine
from recsys.pipeline.request import Filters, Request
from recsys.rules.steering import Boosts, Pins, SteeringRules

NOW = "now"


class SteeringOptions(TypedDict, total=False):
    """What every kind of list takes."""

    boost: Boosts | None  # "brand=Acme:1.5" multiplies the odds of those items
    value: str | None  # an item column: ranks by chance times that
    pin: Pins | None  # "P042:1" puts that item first
    diversity: float | None  # from 0 to 1
    explore: float | None  # the share of slots for items with few events
    offset: int | None  # skips that many, for the next page


@dataclass(frozen=True, kw_only=True)
class Options:
    k: int = 10
    only_items: Ids | None = None
    exclude_items: Ids | None = None
    where: str | Sequence[str] | None = None
    max_per: Mapping[str, int] | None = None
    context: Mapping[str, Any] | None = None
    at: Moment | None = None
    rerank: bool = True
    seen: str | None = None
    boost: Boosts | None = None
    value: str | None = None
    pin: Pins | None = None
    diversity: float | None = None
    explore: float | None = None
    offset: int | None = None

    def request(self, engine: Engine) -> Request:
        model = engine.model
        exclude, exclude_for = inputs.exclusions(model, self.exclude_items)
        filters = Filters(
            only=inputs.id_list(model, self.only_items, ITEM),
            exclude=exclude,
            exclude_for=exclude_for,
            where=[self.where] if isinstance(self.where, str) else self.where or (),
            max_per=self.max_per or {},
            seen=checked_seen(self.seen),
            steering=SteeringRules.parse(self.boost, self.value, self.pin, self.diversity, self.explore),
        )
        context = inputs.named_values(model.schema.context, self.context or {}, "context")
        return engine.request(self.k, self.rerank, filters, request_time(model, self.at), context, self.offset)


def request_time(model: Model, at: Moment | None) -> int | None:
    if at is None:
        return None
    if isinstance(at, bool):
        raise InputError('The time of a request is "now", or a time such as 2024-05-31 14:05:00.')
    return wall_clock() if at == NOW else one_time(at, "the time of the request", model.schema.settings.date_order)


def goal_names(goal: str | Sequence[str] | None) -> list[str] | None:
    """Text may hold several, with commas between them."""
    return None if goal is None else goal.split(",") if isinstance(goal, str) else list(goal)


def checked_seen(seen: str | None) -> Seen | None:
    if seen is not None and seen not in get_args(Seen):
        raise InputError(f"seen cannot be {seen!r:.100}. {suggest(str(seen), get_args(Seen))}")
    return cast(Seen | None, seen)
