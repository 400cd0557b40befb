"""Items that users take near one another."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.data.schema import Schema
from recsys.signals.arrivals import Arrivals
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.nearby_pairs import Stream
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.tensors import spill
from recsys.tensors.decay import at_each, half_life_weights
from recsys.tensors.keys import pair_key, ranges, split_key
from recsys.tensors.named import NamedColumns
from recsys.tensors.ragged import lookup, sum_by
from recsys.tensors.selection import best_in_groups
from recsys.tensors.slots import Slots

PAIR_BUDGET, NEIGHBOUR_BUDGET = 5_000_000, 4_000_000
RECENT_EVENTS = 24
HALF_LIVES = (0.2, 2.0, 12.0)  # in events: the last one, the last few, and all recent ones
TIES = (*at_each("follows", HALF_LIVES), *at_each("near", HALF_LIVES))
FOLLOWS, NEAR = 0, 1  # the two strengths
REACH, NEIGHBOURS = (2, 20), (16, 64)  # the least and the most, in events and per item; the budgets choose
RARE_ITEM_SHRINKAGE = 3.0  # events
TIE_SCALE = 30  # a tie's logarithm is about linear below one part in this many
NEIGHBOURS_OF_LAST, ITEMS_BEFORE_LAST, NEIGHBOURS_OF_EARLIER = 16, 5, 8


@register
@dataclass(frozen=True)
class Covisitation(SignalGroup):
    name = "covisitation"
    item_references = ("neighbours",)
    formats: ClassVar = {"neighbours": (torch.int32, 2), "strengths": (torch.float16, 3), "counts": (torch.float32, 1)}

    # N items, K neighbours, strongest first
    neighbours: Tensor  # [N, K] int32, filled with -1
    strengths: Tensor  # [N, K, 2] float16: the neighbour comes right after the item; it comes anywhere near
    counts: Tensor  # [N]: the events by which the strengths are normalised

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(blend=TIES)

    @classmethod
    def events(cls, log: EventLog, schema: Schema) -> tuple[EventLog, Tensor | None]:
        """Those that it counts; and unless any may, which of them may make a neighbour."""
        return _each_item_once(log, schema)[0], None

    @classmethod
    def count(cls, observed: Observations) -> Self:
        logs = (cls.events(shard.interactions.log, observed.data.schema) for shard in observed.shards())
        return cls.of(Stream.join([Stream.of(*log) for log in logs]).to(observed.device), observed.n_items)

    @classmethod
    def of(cls, stream: Stream, n_items: int) -> Self:
        counts, reach = torch.bincount(stream.item, minlength=n_items).float(), _reach(len(stream.item))
        width = min(max(NEIGHBOUR_BUDGET // n_items, NEIGHBOURS[0]), NEIGHBOURS[1])
        neighbours = stream.item.new_full((n_items, width), -1)
        table = cls(neighbours, counts.new_zeros(n_items, width, 2, dtype=torch.float16), counts)
        for events, _ in ranges(stream.item, torch.ones_like(stream.is_target), spill.ROWS_IN_MEMORY // reach):
            table._fill(*stream.pairs(events, reach))
        return table

    def caught_up(self, arrivals: Arrivals) -> Self:
        """On a fast catalogue, most of the demand is for items that the count knew little of."""
        if not (arrivals.clock.is_fast or arrivals.is_update):
            return self
        log, is_target = self.events(arrivals.after, arrivals.schema)
        is_new, events = arrivals.is_new(log), torch.arange(len(log), device=log.item.device)
        keys, weights = Stream.of(log, is_target).pairs(events, _reach(int(self.counts.sum())), is_new)
        old_keys, old_weights = self._pairs_of(split_key(keys)[0].unique_consecutive())
        keys, pair = torch.cat([keys, old_keys]).unique(return_inverse=True)
        counts = self.counts + torch.bincount(log.item[is_new], minlength=len(self.counts))
        table = type(self)(self.neighbours.clone(), self.strengths.clone(), counts)
        table._fill(keys, sum_by(pair, torch.cat([weights, old_weights]), len(keys)))
        return table

    def _fill(self, keys: Tensor, weights: Tensor) -> None:
        """Each item's strongest pairs, of which it has at least as many as before, take the place of those."""
        source, target = split_key(keys)
        weights, width = weights / _norms(keys, self.counts), self.neighbours.shape[1]
        kept, rank = best_in_groups(source, weights[:, FOLLOWS] + weights[:, NEAR], width)
        cells = lookup(source, kept) * width + rank
        self.neighbours.view(-1).index_copy_(0, cells, lookup(target, kept).int())
        self.strengths.view(-1, 2).index_copy_(0, cells, lookup(weights, kept).half())

    def _pairs_of(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """Those that were kept for these items, as `Stream.pairs` gave them."""
        row, rank = (lookup(self.neighbours, items) >= 0).nonzero().unbind(1)
        source = lookup(items, row)
        keys = pair_key(source, self.neighbours[source, rank].long())
        return keys, self.strengths[source, rank] * _norms(keys, self.counts)

    def neighbours_of_latest(self, liked: EventLog) -> Tensor:
        """Many neighbours of each user's last item, and a few of each of those before it, filled with -1."""
        last = liked.latest(liked.item, 1 + ITEMS_BEFORE_LAST, -1)
        near = lookup(self.neighbours, last.clamp(min=0))[:, :, :NEIGHBOURS_OF_LAST].masked_fill(
            last[:, :, None] < 0, -1
        )
        return torch.cat([near[:, 0], near[:, 1:, :NEIGHBOURS_OF_EARLIER].flatten(1)], dim=1).long()

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        """Each candidate's ties to the user's recent items."""
        return self._ties(batch.queries.liked, candidates.slots)

    def _ties(self, liked: EventLog, slots: Slots) -> NamedColumns:
        recent = liked.recent(RECENT_EVENTS)
        found, cells = slots.find(recent.user, lookup(self.neighbours, recent.item))
        strengths = lookup(lookup(self.strengths, recent.item).view(-1, 2), found).T
        recency = half_life_weights(recent.steps_back, HALF_LIVES).T.contiguous()
        recency = recency.gather(1, (found // self.neighbours.shape[1]).expand(len(HALF_LIVES), -1))
        ties = (strengths.to(recency.dtype, memory_format=torch.contiguous_format)[:, None] * recency).flatten(0, 1)
        return NamedColumns(TIES, (slots.column_totals(cells, ties) * TIE_SCALE).log1p_().permute(1, 2, 0))


@register
@dataclass(frozen=True)
class ToGoal(Covisitation):
    """From any item that a user showed interest in, to those that they converted on."""

    name = "covisitation_to_goal"

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(pair=TIES if schema.has_funnel else ())

    @classmethod
    def events(cls, log: EventLog, schema: Schema) -> tuple[EventLog, Tensor | None]:
        return _each_item_once(log, schema)

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return self._ties(batch.queries.liked, candidates.slots)


@register
@dataclass(frozen=True)
class AmongGoals(Covisitation):
    """From one item that a user converted on to another."""

    name = "covisitation_of_goals"

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(pair=TIES if schema.has_funnel else ())

    @classmethod
    def events(cls, log: EventLog, schema: Schema) -> tuple[EventLog, Tensor | None]:
        return log.goal_events(), None

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return self._ties(batch.queries.liked.goal_events(), candidates.slots)


def _each_item_once(log: EventLog, schema: Schema) -> tuple[EventLog, Tensor | None]:
    """The liked events. In a funnel, the steps on one item would crowd out the others, so its first stands for all."""
    log = log.keep(log.grade > 0)
    if not schema.has_funnel:
        return log, None
    is_first, reaches_goal = log.first_touches()
    return log.keep(is_first), reaches_goal[is_first]


def _reach(n_events: int) -> int:
    return min(max(PAIR_BUDGET // max(n_events, 1), REACH[0]), REACH[1])


def _norms(keys: Tensor, counts: Tensor) -> Tensor:
    source, target = (lookup(counts, items) + RARE_ITEM_SHRINKAGE for items in split_key(keys))
    return (source * target).sqrt()[:, None]
