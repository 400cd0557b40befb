"""What is known of the chance that a user converts on an item. It takes no list, so it can be asked of everybody."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.log import Clock, EventLog
from recsys.data.products import Products
from recsys.ingest.kinds import GOAL, has_bit, is_kind
from recsys.shelves.network import SignalNetwork
from recsys.signals.batch import ItemView
from recsys.signals.covisitation import NEAR, Covisitation
from recsys.signals.factors import Factors
from recsys.signals.popularity import BLENDED, Popularity
from recsys.tensors.decay import at_each, half_life_weights
from recsys.tensors.keys import pair_key
from recsys.tensors.ragged import lookup, offsets_of, spans, sum_by

HALF_LIVES = (0.25, 1.0, 4.0, 32.0)  # in horizons
LONG_AGO = 64.0
NEIGHBOURS, RHYTHM_ORDERS = 16, 6
STEPS = ("goal", "intent", "other")
COUNTS = tuple(name for step in STEPS for name in at_each(step, HALF_LIVES))
USER = (*COUNTS, *at_each("orders", HALF_LIVES), "idle", "since_first", "interval", "last_interval")
OWN = (*(f"own_{name}" for name in COUNTS), "own_idle", "own_since_first", "own_orders_since", "own_ends_in_goal")
NEAR_ITEMS = at_each("near_items", HALF_LIVES[1:])
TASTES = ("recent_taste", "lasting_taste", "factors")
ITEM = (*BLENDED, "return_share", "recent_goals")
SIGNALS = (*USER, *OWN, *NEAR_ITEMS, *TASTES, *ITEM, "constant")
STARTING_WEIGHTS = {"goal_4": 0.7, "own_goal_4": 2.0, "own_intent_1": 3.0, "own_other_1": 2.0, "lasting_taste": 2.0}
STARTING_WEIGHTS |= {BLENDED[2]: 1.0, "constant": -7.0}


def audience_network() -> SignalNetwork:
    return SignalNetwork(SIGNALS, STARTING_WEIGHTS)


@dataclass(frozen=True)
class Profiles:
    """Some users' histories, summed up."""

    # U users, E events, P pairs of a user and a product
    view: ItemView
    products: Products
    log: EventLog  # the liked events
    ages: Tensor  # [E]
    signals: Tensor  # [U, USER]
    tastes: tuple[Tensor, ...]  # each is [U, its vectors' width]
    keys: Tensor  # [P + 1], rising
    by_pair: Tensor  # [E]: the events' order
    offsets: Tensor  # [P + 2], into that; the last pair has no events
    recency: Tensor  # [P + 1, NEAR_ITEMS]

    @classmethod
    def of(cls, history: EventLog, view: ItemView, products: Products, clock: Clock) -> Self:
        log = history.keep((history.grade > 0) & ~clock.is_misdated(history.time))
        ages = clock.ages(log)
        weights, goals = half_life_weights(ages, HALF_LIVES), log.goal_events()
        orders = half_life_weights(clock.ages(goals), HALF_LIVES) * goals.starts_basket[:, None]
        sums = [_counts(log.user, log.code, weights, log.n_users), sum_by(goals.user, orders, log.n_users)]
        signals = torch.column_stack([*sums, *_spans(log.user, ages, log.n_users), *_intervals(goals, clock)]).log1p_()
        tastes = tuple(
            functional.normalize(
                functional.embedding_bag(
                    log.item,
                    vectors.float(),
                    log.offsets[:-1],
                    mode="sum",
                    per_sample_weights=weights[:, at] * log.grade,
                )
            ).half()
            for vectors, at in zip(_vectors(view), (1, 3, 3), strict=True)
        )
        keys, pair = pair_key(log.user, lookup(products.row, log.item)).unique(return_inverse=True)
        keys = torch.constant_pad_nd(keys, (0, 1), 2**62)
        recency = sum_by(pair, weights[:, 1:], len(keys)).log1p_()
        return cls(
            view,
            products,
            log,
            ages,
            signals,
            tastes,
            keys,
            pair.argsort(stable=True),
            offsets_of(torch.bincount(pair, minlength=len(keys))),
            recency,
        )

    def of_pairs(self, user: Tensor, item: Tensor, of_items: Tensor) -> Tensor:
        """[pairs, SIGNALS]. `of_items` is what `item_signals` gave."""
        tastes = [
            (lookup(tastes, user).float() * functional.normalize(lookup(vectors, item).float())).sum(dim=1)
            for tastes, vectors in zip(self.tastes, _vectors(self.view), strict=True)
        ]
        parts = [lookup(self.signals, user), self._own(user, item), self._near_items(user, item), *tastes]
        return torch.column_stack([*parts, lookup(of_items, item), torch.ones_like(tastes[0])])

    def _pairs(self, user: Tensor, item: Tensor) -> Tensor:
        """The last one, where the user has no event on any variant of the item."""
        wanted = pair_key(user, lookup(self.products.row, item))
        pair = torch.searchsorted(self.keys, wanted)
        return pair.masked_fill_(lookup(self.keys, pair) != wanted, len(self.keys) - 1)

    def _own(self, user: Tensor, item: Tensor) -> Tensor:
        log, pair = self.log, self._pairs(user, item)
        start, stop = lookup(self.offsets, pair), lookup(self.offsets, pair + 1)
        asked, places = spans(start, stop - start)
        events, has_any = lookup(self.by_pair, places), stop > start
        ages, latest = lookup(self.ages, events), lookup(self.by_pair, stop[has_any] - 1)
        counts = _counts(asked, lookup(log.code, events), half_life_weights(ages, HALF_LIVES), len(pair))
        last_event = counts.new_zeros(len(pair), 2)
        last_event[has_any] = torch.stack([log.baskets_back[latest], has_bit(log.code[latest], GOAL)], dim=1).float()
        return torch.column_stack([counts, *_spans(asked, ages, len(pair)), last_event]).log1p_()

    def _near_items(self, user: Tensor, item: Tensor) -> Tensor:
        """How much each user has had of the items that are taken near this one."""
        table = self.view.statistics[Covisitation]
        neighbours = lookup(table.neighbours[:, :NEIGHBOURS], item).long().clamp_(min=0)
        weights = functional.normalize(lookup(table.strengths[:, :NEIGHBOURS, NEAR], item).float().square(), p=1)
        had = functional.embedding_bag(
            self._pairs(user[:, None], neighbours), self.recency, mode="sum", per_sample_weights=weights
        )
        return had.mul_(10).log1p_()


def recent_goals(log: EventLog, clock: Clock, n_items: int) -> Tensor:
    """[N]. Those of different users add up."""
    goals = log.keep(has_bit(log.code, GOAL) & (log.grade > 0) & ~clock.is_misdated(log.time))
    return sum_by(goals.item, half_life_weights(clock.ages(goals), HALF_LIVES)[:, 1], n_items)


def item_signals(view: ItemView, recent: Tensor) -> Tensor:
    """[N, ITEM], from all users' `recent_goals`."""
    popularity = view.statistics[Popularity].columns(view.schema)
    returning = popularity.get("return_share", torch.zeros_like(recent))
    return torch.column_stack([popularity.select(BLENDED), returning, (recent + 0.1).log()])


def _vectors(view: ItemView) -> tuple[Tensor, ...]:
    return view.item_vectors, view.item_vectors, view.statistics[Factors].vectors


def _counts(group: Tensor, code: Tensor, weights: Tensor, n_groups: int) -> Tensor:
    """[groups, COUNTS]."""
    step = torch.where(has_bit(code, GOAL), 0, torch.where(is_kind(code, "intent"), 1, 2))
    return sum_by(group * len(STEPS) + step, weights, n_groups * len(STEPS)).view(n_groups, len(COUNTS))


def _spans(group: Tensor, ages: Tensor, n_groups: int) -> tuple[Tensor, Tensor]:
    """The age of each group's last event, and of its first."""
    last = ages.new_full((n_groups,), LONG_AGO).scatter_reduce_(0, group, ages, "amin")
    return last, ages.new_zeros(n_groups).scatter_reduce_(0, group, ages.clamp(max=LONG_AGO), "amax")


def _intervals(goals: EventLog, clock: Clock) -> tuple[Tensor, Tensor]:
    """The time between a user's orders: the mean of the latest few, and the last."""
    orders = goals.keep(goals.starts_basket)
    ages = orders.latest(clock.ages(orders), RHYTHM_ORDERS, 0)
    n_gaps = (orders.lengths - 1).clamp(0, RHYTHM_ORDERS - 1)
    return (ages.amax(dim=1) - ages[:, 0]) / n_gaps.clamp(min=1), (ages[:, 1] - ages[:, 0]).clamp(min=0)
