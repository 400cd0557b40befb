"""How the tables were read. Later commands reuse it instead of guessing again."""

from dataclasses import dataclass
from functools import cached_property

import torch

from recsys.config import DataConfig, Seen
from recsys.data.features import Features, FeatureSet
from recsys.data.layout import Layout
from recsys.data.turnover import Turnover
from recsys.ingest.grading import Grading
from recsys.ingest.roles import PARENT, POSITION, TIME


@dataclass(frozen=True)
class Schema:
    settings: DataConfig  # for reading later files: the user's, with what the first ones settled
    columns: dict[str, str]  # of the events, by role
    grading: Grading
    repeats: bool  # users come back to items that they have converted on
    seen: Seen  # unless a rule or a request says otherwise
    has_funnel: bool  # besides the goal's events, the log has weaker ones or impressions
    items: Layout
    users: Layout
    context: Layout
    display: dict[str, str]  # the item columns for "title" and "image", where there are any
    order_lines: dict[str, str]  # event columns that describe an item or a user, and which of the two
    has_catalogue: bool  # else any item with an event may be recommended
    launch_column: str | None = None  # the items' date that says when each became available
    parent_column: str | None = None
    position_column: str | None = None  # it is stored as the last feature of the context
    turnover: Turnover | None = None  # None without timestamps, or where the same items stay popular
    fits_click_priors: bool = True  # else its click ranker was trained with the weakest

    @property
    def roles(self) -> dict[str, str]:
        """The columns of the events and of the items that have one."""
        others = {PARENT: self.parent_column, POSITION: self.position_column}
        return self.columns | self.display | {role: name for role, name in others.items() if name}

    @property
    def timed(self) -> bool:
        return TIME in self.columns

    @property
    def offers_own_items(self) -> bool:
        return self.repeats or (self.has_funnel and self.seen != "hide")

    @property
    def labelled(self) -> bool:
        return "label" in self.columns

    @property
    def item_features(self) -> FeatureSet:
        return self.items.features

    @cached_property
    def request_context(self) -> FeatureSet:
        """The context but for the position, which a list has yet to decide."""
        return FeatureSet(self.context.features.features[: -1 if self.position_column else None])

    @cached_property
    def query_features(self) -> FeatureSet:
        """A user's features and then the context's, which the models read as one."""
        return FeatureSet(self.users.features.features + self.request_context.features)

    def query(self, user: Features, context: Features | None = None) -> Features:
        """Rows of `query_features`. No `context` means an unknown one."""
        if not self.request_context:
            return user
        if context is None:
            context = self.request_context.blank(len(user.tokens), user.tokens.device)
        context = self.without_position(context)
        tokens = torch.cat([user.tokens, context.tokens + self.users.features.first_tokens[-1]], dim=1)
        return Features(tokens, torch.cat([user.weights, context.weights], dim=1))

    def without_position(self, context: Features) -> Features:
        return context.map(lambda values: values[:, : self.request_context.first_slots[-1]])

    def position(self, context: Features) -> Features:
        """In tokens of its own."""
        slot, token = self.request_context.first_slots[-1], self.request_context.first_tokens[-1]
        return Features(context.tokens[:, slot:].long() - token, context.weights[:, slot:])
