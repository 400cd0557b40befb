"""Who would take an item, by its features alone: ridge regression from the items' tokens to their users.

With F the tokens of the items that have users, and p the sum of those of a user's whole history, an item with
tokens f scores p' (F'F + λI)^-1 f. A constant token carries what is true of every item.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.features import Features, FeatureSet
from recsys.data.schema import Schema
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.content_regression import Regression
from recsys.signals.factors import ITEM_SHRINKAGE, RANK, factorised, liked_pairs
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.tensors.constants import constant
from recsys.tensors.keys import distinct, split_key
from recsys.tensors.named import NamedColumns, Names
from recsys.tensors.ragged import lookup, needed, sum_by, true_at

TOKENS = 8192  # the commonest
MATCH_SHARES = (0.2, 0.4, 0.4)  # of their mean
HISTORY_EVENTS = 2048
CONSTANT = 0  # its column
MATCHES = ("match", "match_by_factors", "match_by_other_tokens")
OF_PAIR = (*MATCHES[1:], "mean_match", "mean_match_root", "popularity_if_new_user")
FromMatches = Callable[[Tensor, Features, Tensor], Tensor]  # signals from some candidates' users, features and matches


@register
@dataclass(frozen=True)
class ContentMatch(SignalGroup):
    """Its signals are 0 for an item that the towers have learnt."""

    name = "content"
    formats: ClassVar = {
        "column": (torch.int32, 1),
        "is_list": (torch.bool, 1),
        "joint": (torch.float32, 2),
        "crossed": (torch.float32, 2),
        "alone": (torch.float32, 1),
        "to_factors": (torch.float32, 2),
        "to_popularity": (torch.float32, 1),
        "factors": (torch.float16, 2),
    }

    # K columns, J of them joint, R factors. All but `factors` are scaled so that an average item scores about 1.
    column: Tensor  # [tokens]; -1 for one that is too rare
    is_list: Tensor  # [slots]
    joint: Tensor  # [J, J]: (F'F + λI)^-1
    alone: Tensor  # [K - J]: the rest of its diagonal
    crossed: Tensor  # [J, J]: from a history's tokens to those of the user's other items
    to_factors: Tensor  # [K, R]: the regression to the low-rank model, which also knows what goes with a user's items
    to_popularity: Tensor  # [K]
    factors: Tensor  # [N, R]: what each item adds to its user's side of that model

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(MATCHES[:1], OF_PAIR) if schema.item_features else SignalNames()

    @classmethod
    def count(cls, observed: Observations) -> Self:
        (factors, n_users), known = observed.once(factorised), observed.data.schema.item_features
        items = true_at(n_users > 0)
        features, n_items = observed.data.items.features.to(observed.device).take(items), max(len(items), 1)
        slots = [feature.type == "list" for feature in known.features for _ in range(feature.slots)]
        column, is_list = _columns(features, known), torch.tensor(slots, device=observed.device)
        regression = Regression.of(_design(features, column, is_list), int((column >= 0).sum()) + 1)
        user, item = split_key(observed.once(liked_pairs))
        root, users = (n_users + ITEM_SHRINKAGE).sqrt()[:, None], n_users[items] * n_items / max(len(user), 1)
        tables = {
            "joint": regression.joint * n_items,
            "crossed": regression.crossed(user, torch.searchsorted(items, item)) * n_items,
            "alone": regression.alone * n_items,
            "to_factors": regression.weights((factors * root * RANK)[items]),
            "to_popularity": regression.weights(users[:, None])[:, 0],
        }
        solved = {name: torch.from_numpy(table).float().to(observed.device) for name, table in tables.items()}
        return cls(column=column, is_list=is_list, factors=(factors / root).half(), **solved)

    def padded(self, n_items: int, schema: Schema) -> Self:
        return replace(self, factors=functional.pad(self.factors, (0, 0, 0, n_items - len(self.factors))))

    def has_rows_for(self, n_items: int) -> bool:
        n_columns = len(self.joint) + len(self.alone)
        fits = (
            len(self.to_factors) == len(self.to_popularity) == n_columns > self.column.max() >= self.column.min() >= -1
        )
        return len(self.factors) == n_items and bool(fits)

    def design(self, features: Features) -> Features:
        return _design(features, self.column, self.is_list)

    def popularity(self, features: Features) -> Tensor:
        """[rows]: the log of the users that they predict, over those of an average item."""
        design = self.design(features)
        return ((lookup(self.to_popularity, design.tokens) * design.weights).sum(dim=1).clamp_(min=0) + 0.1).log()

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return self._of_unlearnt(
            MATCHES[:1], MATCHES[:1], batch, candidates, lambda user, features, match: match.asinh()
        )

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        def signals(user: Tensor, features: Features, matches: Tensor) -> Tensor:
            mean = matches @ constant(MATCH_SHARES, matches.dtype, matches.device)
            # A match holds it already. Given apart, it would let the ranker tell hidden items by heart.
            popularity = self.popularity(features) * (lookup(batch.queries.liked.lengths, user) == 0)
            return torch.column_stack([matches[:, 1:].asinh(), mean.asinh(), mean.clamp(min=0).sqrt(), popularity])

        return self._of_unlearnt(OF_PAIR, MATCHES, batch, candidates, signals)

    def _of_unlearnt(
        self, names: Names, by: Names, batch: Batch, candidates: CandidateItems, compute: FromMatches
    ) -> NamedColumns:
        """On a CPU, only a batch that has such a candidate costs anything."""
        rows = candidates.rows.flatten()
        signals = batch.item_vectors.new_zeros(len(rows), len(names))
        is_wanted = ~lookup(batch.learnt, rows) & (candidates.item.flatten() >= 0)
        if len(cells := needed(is_wanted)):
            user, features = cells // candidates.rows.shape[1], batch.item_features.take(lookup(rows, cells))
            design = self.design(features)
            columns, place = self.columns_of(design)
            entries, profiles = place + (user * len(columns))[:, None], batch.once(Profiles.of)
            matches = [(self.taste(name, profiles, columns).take(entries) * design.weights).sum(dim=1) for name in by]
            signals[cells] = compute(user, features, torch.stack(matches, dim=1)) * lookup(is_wanted, cells)[:, None]
        return NamedColumns(names, signals.view(*candidates.rows.shape, -1))

    def columns_of(self, design: Features) -> tuple[Tensor, Tensor]:
        """The columns that it uses, or on a GPU all, in rising order; and where each of its entries is among them."""
        if design.tokens.is_cuda:
            return torch.arange(len(self.to_popularity), device=design.tokens.device), design.tokens
        return design.tokens.unique(return_inverse=True)  # type: ignore[no-any-return]

    def taste(self, match: str, profiles: "Profiles", columns: Tensor) -> Tensor:
        """[B, columns]: what each of these columns adds to a match."""
        if match == "match_by_factors":
            return profiles.factors @ lookup(self.to_factors, columns).T
        n_joint = len(self.joint)
        common, rare = columns.tensor_split([n_joint if columns.is_cuda else int((columns < n_joint).sum())])
        tokens = profiles.tokens[:, :n_joint]
        if match == "match_by_other_tokens":
            return functional.pad(tokens @ lookup(self._crossed_by_column, common).T, (0, len(rare)))
        alone = profiles.tokens.index_select(1, rare) * lookup(self.alone, rare - n_joint)
        return torch.cat([tokens @ lookup(self.joint, common).T, alone], dim=1)

    @cached_property
    def _crossed_by_column(self) -> Tensor:
        return self.crossed.T.contiguous()


def content_matches(batch: Batch, items: Tensor, by: Names = MATCHES) -> Tensor:
    """[B, items]: the sum of these matches, for every user and each of these items."""
    content, profiles = batch.statistics[ContentMatch], batch.once(Profiles.of)
    design = content.design(batch.item_features.take(items))
    columns, place = content.columns_of(design)
    tastes = torch.stack([content.taste(name, profiles, columns) for name in by]).sum(dim=0)
    return Features(place, design.weights).pooled(tastes.T.contiguous(), [0]).squeeze(1).T.contiguous()


@dataclass(frozen=True)
class Profiles:
    """The mean of each user's whole history."""

    tokens: Tensor  # [B, K]
    factors: Tensor  # [B, R]

    @classmethod
    def of(cls, batch: Batch) -> Self:
        content, liked = batch.statistics[ContentMatch], batch.queries.liked.recent(HISTORY_EVENTS)
        n_columns = len(content.to_popularity)
        share = liked.grade / lookup(sum_by(liked.user, liked.grade, liked.n_users), liked.user)
        items, place = distinct(liked.item)
        had = content.design(batch.item_features.take(items)).take(place)
        cells = (had.tokens + (liked.user * n_columns)[:, None]).flatten()
        tokens = sum_by(cells, (had.weights * share[:, None]).flatten(), liked.n_users * n_columns)
        factors = functional.embedding_bag(
            place, lookup(content.factors, items).float(), liked.offsets[:-1], mode="sum", per_sample_weights=share
        )
        return cls(tokens.view(-1, n_columns), factors)


def _columns(features: Features, known: FeatureSet) -> Tensor:
    counts = torch.bincount(features.tokens[features.weights != 0], minlength=known.first_tokens[-1])
    common = counts.argsort(descending=True, stable=True)[: min(int((counts > 0).sum()), TOKENS - 1)]
    numbers = torch.arange(CONSTANT + 1, len(common) + 1, dtype=torch.int32, device=counts.device)
    return numbers.new_full(counts.shape, -1).index_copy_(0, common, numbers)


def _design(features: Features, column: Tensor, is_list: Tensor) -> Features:
    """Rows of F. Each entry of a list counts as 1, so that a film with three genres is as much of each."""
    columns = lookup(column, features.tokens).long()
    weights = torch.where(is_list, features.weights.sign(), features.weights) * (columns >= 0)
    return Features(
        functional.pad(columns.clamp_(min=0), (0, 1), value=CONSTANT), functional.pad(weights, (0, 1), value=1)
    )
