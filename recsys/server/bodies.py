"""The JSON that the API takes."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, model_validator

from recsys.api.options import Options
from recsys.config import Seen
from recsys.ingest.ids import MAX_ID_BYTES
from recsys.rules.conditions import MAX_CONDITIONS
from recsys.rules.steering import MAX_BOOSTS, MAX_PINS

MAX_K, MAX_BATCH, MAX_ROWS, MAX_ID_LIST, MAX_HISTORY = 1000, 1000, 100_000, 50_000, 5000
MAX_RANKED, MAX_CARDS = 10_000, 200
_ITEMS = AliasChoices("item_ids", "items")

Text = Annotated[str, Field(max_length=20_000)]
Id = Annotated[str, Field(max_length=MAX_ID_BYTES)] | Annotated[StrictInt, Field(gt=-(2**63), lt=2**64)]
Batch = Annotated[list[Id], Field(max_length=MAX_BATCH)]
IdList = Annotated[list[Id], Field(max_length=MAX_ID_LIST)]
Value = bool | StrictInt | float | Text | Annotated[list[float] | list[Text], Field(max_length=8192)] | None
Values = Annotated[dict[Text, Value], Field(max_length=200)]
Time = Annotated[str, Field(max_length=100)] | StrictInt | float
Boost = Text | Annotated[list[Text] | dict[Text, float], Field(max_length=MAX_BOOSTS)] | None
Pin = Text | Annotated[list[Text] | dict[Text, StrictInt], Field(max_length=MAX_PINS)] | None
EventType = Annotated[str, Field(max_length=200)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Steered(Body):
    boost: Boost = Field(None, examples=[["brand=Acme:1.5"]], description="Multiplies the odds of those items.")
    value: Text | None = Field(None, description="An item column: rank by chance times that.")
    pin: Pin = Field(None, examples=[["P042:1"]], description="Puts an item at that rank.")
    diversity: float | None = Field(None, ge=0, le=1, strict=True)
    offset: StrictInt | None = Field(None, ge=0, le=MAX_K, description="Skips that many, for the next page.")

    def options(self) -> Options:
        return Options(
            **{entry.name: getattr(self, entry.name) for entry in fields(Options) if hasattr(self, entry.name)}
        )


class Filtered(Steered):
    k: StrictInt = Field(10, ge=1, le=MAX_K)
    only_items: IdList | None = Field(None, description="An empty list allows nothing.")
    exclude_items: IdList | None = None
    where: Text | Annotated[list[Text], Field(max_length=MAX_CONDITIONS)] | None = None
    max_per: Annotated[dict[Text, StrictInt], Field(max_length=8)] | None = None
    explore: float | None = Field(
        None, ge=0, le=1, strict=True, description="The share of slots for little-known items."
    )

    @property
    def depth(self) -> int:
        return self.k + (self.offset or 0)

    def _check_batch(self, one: object, many: list[Id] | None, name: str) -> None:
        if one is not None and many is not None:
            raise ValueError(f"give {name} or {name}s, not both")
        if many and len(many) * self.depth > MAX_ROWS:
            raise ValueError(f"an answer may have {MAX_ROWS:,} rows")


class HistoryEntry(Body):
    item_id: Id
    event_type: EventType | None = Field(None, description="Default: a conversion.")
    rating: float | None = None
    timestamp: Time | None = Field(None, description="Default: after the entry before it, and after the user's events.")


class Personal(Body):
    user_id: Id | None = Field(None, description="Leave it out for a visitor.")
    session_id: Id | None = Field(None, description="An anonymous id. After a login, its list is that user's.")
    history: Annotated[list[Id | HistoryEntry], Field(max_length=MAX_HISTORY)] | None = Field(
        None, description="Oldest first."
    )

    def entries(self) -> list[Any] | None:
        return self.history and [dict(entry) if isinstance(entry, HistoryEntry) else entry for entry in self.history]


class InContext(Personal):
    features: Values | None = None
    context: Values | None = None
    at: Time | None = Field(None, description='A time, or "now". Default: the model\'s latest event.')
    rerank: bool = True


class Recommend(Filtered, InContext):
    model_config = ConfigDict(json_schema_extra={"examples": [{"user_id": "7", "k": 10}]})

    user_ids: Batch | None = None
    seen: Seen | None = Field(None, description="Which of the user's own items to leave out.")
    explain: bool = False

    @model_validator(mode="after")
    def _fits(self) -> Self:
        self._check_batch(self.user_id, self.user_ids, "user_id")
        return self


class Related(Filtered, Personal):
    model_config = ConfigDict(json_schema_extra={"examples": [{"item_ids": ["P042", "P007"], "user_id": "7"}]})

    item_id: Id | None = None
    item_ids: Batch | None = Field(None, validation_alias=_ITEMS, description="A cart, which gets one list.")
    seen: Seen | None = None

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if (self.item_id is None) == (self.item_ids is None):
            raise ValueError("give either item_id or item_ids")
        return self


class Rank(Steered, InContext):
    model_config = ConfigDict(json_schema_extra={"examples": [{"user_id": "7", "item_ids": ["P042", "P007"]}]})

    item_ids: list[Id] = Field(max_length=MAX_RANKED, validation_alias=_ITEMS)


class Audience(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"item_id": "P042", "k": 10}]})

    item_id: Id
    k: StrictInt = Field(100, ge=1, le=MAX_ROWS)
    seen: Seen | None = None


class Similar(Filtered):
    model_config = ConfigDict(json_schema_extra={"examples": [{"item_id": "P042", "k": 10}]})

    item_id: Id | None = None
    item_ids: Batch | None = None

    @model_validator(mode="after")
    def _fits(self) -> Self:
        self._check_batch(self.item_id, self.item_ids, "item_id")
        if self.item_id is None and self.item_ids is None:
            raise ValueError("give item_id")
        return self


class Pair(Body):
    user_id: Id
    item_id: Id


class Predict(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"pairs": [{"user_id": "7", "item_id": "P042"}]}]})

    pairs: list[Pair] = Field(max_length=MAX_BATCH)
    context: Values | None = None
    at: Time | None = None


class Event(Body):
    user_id: Id | None = None
    item_id: Id | None = Field(None, description="A login, which has user_id and session_id, needs none.")
    timestamp: Time | None = Field(None, description="Default: when it arrives.")
    event_id: Id | None = Field(None, description="With one, an event that is sent twice counts once.")
    session_id: Id | None = None
    order_id: Id | None = None
    event_type: EventType | None = None
    rating: float | None = None
    weight: float | None = None
    label: bool | float | None = None
    context: Values | None = None


class NewEvents(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"events": []}]})

    events: list[Event] = Field(max_length=MAX_BATCH)

    @model_validator(mode="before")
    @classmethod
    def _or_bare(cls, given: object) -> object:
        """A list of events, or one event, needs no wrapper."""
        if isinstance(given, list):
            return {"events": given}
        return (
            {"events": [given]} if isinstance(given, dict) and ("item_id" in given or "session_id" in given) else given
        )


class Item(Body):
    """Beside its id, any of the item table's columns. Null blanks one."""

    model_config = ConfigDict(extra="allow")

    __pydantic_extra__: dict[str, Value]
    item_id: Id


class NewItems(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"items": []}]})

    items: list[Item] = Field(max_length=MAX_BATCH)

    @model_validator(mode="before")
    @classmethod
    def _or_bare(cls, given: object) -> object:
        """A list of items, or one item, needs no wrapper."""
        if isinstance(given, list):
            return {"items": given}
        return {"items": [given]} if isinstance(given, dict) and "item_id" in given else given


class ItemSearch(Body):
    words: str = Field("", max_length=512)
    where: list[Text] = Field([], max_length=MAX_CONDITIONS)
    count: StrictInt = Field(24, ge=1, le=MAX_CARDS)


class Cards(Body):
    item_ids: list[Id] = Field(max_length=MAX_CARDS)


def first_fault(path: Sequence[str | int], message: str) -> str:
    """In a body, by what pydantic says of it."""
    place = ".".join(str(part) for part in path if "[" not in str(part) and "-" not in str(part))
    return f"{place or 'the body'}: {message}"[:500].encode(errors="replace").decode()
