"""The JSON that the API gives, as its own page describes it."""

from pydantic import BaseModel, Field


class Reason(BaseModel):
    kind: str = Field(description="item, feature or context")
    name: str
    title: str | None
    effect: float
    text: str


class Move(BaseModel):
    kind: str = Field(description="ranker, boost, value, pin, diversity, explore or cap")
    name: str
    rank_without: int | None = Field(description="Null if it would be far down.")
    text: str


class Row(BaseModel):
    user_id: str | int | None = None
    similar_to: str | int | None = None
    related_to: str | int | None = None
    item_id: str | int
    rank: int | None = None
    score: float
    source: str | None = None
    title: str | None = None
    image: str | None = None
    unknown: str | None = None
    retrieval_rank: int | None = None
    reasons: list[Reason] | None = None
    moves: list[Move] | None = None


class Rows(BaseModel):
    items: list[Row]
    model: str
    notes: list[str] = Field(description="Parts of the request that matched nothing.")


class Stored(BaseModel):
    stored: int
    held_already: int = Field(description="Sent before, by their event_id or their timestamp.")
    dropped: int = Field(description="As a file's rows would be. The notes say why.")
    notes: list[str]


class StoredItems(BaseModel):
    stored: int
    added: int = Field(description="Those that were not in the catalogue.")


class Refusal(BaseModel):
    error: str = Field(description="What is wrong, and what to do.")
