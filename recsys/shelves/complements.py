"""The candidates that may go with a cart, and what is known of each."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.log import Clock, EventLog
from recsys.data.products import Products
from recsys.index.exact import exact_search
from recsys.index.item_index import ItemIndex
from recsys.index.scope import Scope
from recsys.nn.gather import dot_each
from recsys.shelves.copurchases import ORDERS, SHRINKAGE, Copurchases
from recsys.shelves.network import SignalNetwork
from recsys.signals.batch import Queries
from recsys.tensors.decay import at_each, half_life_weights
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.named import NamedColumns
from recsys.tensors.ragged import lookup, sum_by, true_at
from recsys.tensors.selection import best_first, best_items
from recsys.tensors.slots import Slots

CART_LINES, HISTORY_EVENTS = 48, 1000  # the last ones
N_TOGETHER, N_OWN, N_BEST_SELLERS = 110, 50, 40  # proposals
STAND_INS, STAND_IN_NEIGHBOURS, STAND_IN_WEIGHT = 12, 32, 0.2  # like items, whose orders speak for a cart that has few
TIE_SCALE, OWN_SCALE = 100, 10  # a share's logarithm is about linear below one part in this many
MOST_DISCOUNT, RARE_SHARE = 0.8, 0.002  # an item that is in fewer orders is no best seller
OWN_HALF_LIVES = (0.5, 4.0, 32.0)  # in horizons

TIES = ("share", "recent_share", "cosine", "together", "lines_tied", "strong_cosine", "strong_share")
BORROWED = ("stand_in_share", "stand_in_recent_share", "stand_in_cosine")
ITEM = (*ORDERS, "variant_share")
LIKENESS = ("like_cart", "like_any_line", "like_history")
OWN = (*at_each("own_share", OWN_HALF_LIVES), "own_count", "own_variant")
CART = ("lines", "evidence", "history")
SIGNALS = (*TIES, *BORROWED, *OWN, *ITEM, *LIKENESS, *CART)
RECENT_ORDERS = ORDERS[2]
STARTING_WEIGHTS = {"share": 0.5, "recent_share": 0.3, "cosine": 0.5, "stand_in_share": 0.3, ORDERS[1]: 0.3}
STARTING_WEIGHTS |= {"variant_share": 0.5, "like_cart": 1.0, "like_history": 0.5, OWN[1]: 1.0}


def related_network() -> SignalNetwork:
    return SignalNetwork(SIGNALS, STARTING_WEIGHTS)


@dataclass(frozen=True)
class Carts:
    items: EventLog
    users: Queries  # beside each, its user's events; none for a visitor

    def __len__(self) -> int:
        return self.items.n_users

    def take(self, rows: Tensor) -> Self:
        return type(self)(self.items.histories(rows), self.users.take(rows))


@dataclass(frozen=True)
class Complements:
    """As of one moment."""

    table: Copurchases
    products: Products
    index: ItemIndex
    clock: Clock

    @cached_property
    def ordered(self) -> Scope:
        """The products that were in an order with another."""
        return Scope(self.table.neighbours[:, 0] >= 0, self.index.vectors)

    @cached_property
    def best_sellers(self) -> Tensor:
        recent = NamedColumns(ORDERS, self.table.orders)[RECENT_ORDERS][None]
        return best_first(recent, torch.arange(recent.shape[1], device=recent.device)[None], N_BEST_SELLERS)

    @cached_property
    def item_signals(self) -> Tensor:
        """[N, ITEM]: relative to the mean, so that they mean the same as a log grows."""
        orders = lookup(self.table.orders, self.products.row)
        typical = self.table.orders.sum(dim=0).clamp(min=1e-9) / (self.table.orders[:, 0] > 0).sum().clamp(min=1)
        variant_share = ((self.table.own_orders + 0.1) / (orders[:, 1] + 0.1)).clamp(max=1)
        return torch.column_stack([orders / typical + 0.05, variant_share]).log()

    def with_orders(self, items: Tensor) -> Tensor:
        """Their products. For one that was never in an order with another, the most similar one that was."""
        products, ordered = lookup(self.products.row, items), self.ordered
        if len(ordered.items) and len(new := true_at(~lookup(ordered.allowed, products))):
            products[new] = exact_search(self.index.vectors[items[new]], 1, ordered, None).squeeze(1)
        return products

    def variants(self, allowed: Tensor) -> Tensor:
        """[N + 1]: for each product, its allowed variant with the most orders, or -1. The last is for no product."""
        items = true_at(allowed)
        best = best_items(self.products.row[items], items, self.table.own_orders[items], len(allowed) + 1, 1)
        return best.squeeze(1)


class CartBatch:
    # B carts with E lines in all, C candidates, K neighbours

    def __init__(self, known: Complements, carts: Carts) -> None:
        self.known, self.lines, vectors = known, carts.items.recent(CART_LINES), known.index.vectors
        self.product = known.with_orders(self.lines.item)
        self.evidence = lookup(known.table.orders, self.product)[:, 0]  # [E]
        self.vector = _mean_direction(self.lines, vectors, torch.ones_like(self.evidence))
        own = replace(self.lines, item=self.product)
        found = known.index.search(self.vector, STAND_INS, known.ordered, own)
        self.stand_ins = EventLog.of_rows(found)
        liked = carts.users.liked.recent(HISTORY_EVENTS)
        self.taste = _mean_direction(liked, vectors, half_life_weights(known.clock.ages(liked), OWN_HALF_LIVES)[:, 1])
        self.history = carts.users.liked.goal_events().recent(HISTORY_EVENTS)
        self.recency = half_life_weights(known.clock.ages(self.history), OWN_HALF_LIVES)

    def proposals(self) -> Tensor:
        """[B, any number] products, filled with -1."""
        table, n_carts = self.known.table, self.lines.n_users
        parts = []
        for cart, product, width, weight in (
            (self.lines.user, self.product, table.neighbours.shape[1], 1.0),
            (self.stand_ins.user, self.stand_ins.item, STAND_IN_NEIGHBOURS, STAND_IN_WEIGHT),
        ):
            line, rank = ((other := lookup(table.neighbours, product)[:, :width]) >= 0).nonzero().unbind(1)
            parts.append(
                (cart[line], other[line, rank].long(), weight * table.shares[product[line], rank].float().sum(dim=1))
            )
        carts, products, weights = map(torch.cat, zip(*parts, strict=True))
        together = _with_most(carts, products, weights, n_carts, N_TOGETHER)
        own = lookup(self.known.products.row, self.history.item)
        habits = _with_most(self.history.user, own, self.recency[:, 1], n_carts, N_OWN)
        return torch.cat([self.known.best_sellers.expand(n_carts, -1), habits, together], dim=1)

    def signals(self, items: Tensor) -> NamedColumns:
        """[B, C, SIGNALS] for `items`, which are distinct within a row and filled with -1."""
        known, lines, history, rows = self.known, self.lines, self.history, items.clamp(min=0)
        n_items, n_carts = len(known.products.row), len(items)
        products = lookup(known.products.row, rows).masked_fill_(items < 0, -1)
        slots = Slots(products, n_items)
        size, orders = lines.lengths.clamp(min=1)[:, None, None], history.starts_basket[:, None] * self.recency
        ties = self._ties(slots, lines.user, self.product, known.table.neighbours.shape[1])
        borrowed = self._ties(slots, self.stand_ins.user, self.stand_ins.item, STAND_IN_NEIGHBOURS)[:, :, :3]
        counted = torch.constant_pad_nd(self.recency, (0, 1), 1)
        own = slots.spread(history.user, lookup(known.products.row, history.item), counted)
        own[:, :, :-1] *= OWN_SCALE / (sum_by(history.user, orders, n_carts)[:, None] + 0.5)
        shares = [ties[:, :, :3] * (TIE_SCALE / size), ties[:, :, 3:], borrowed * (TIE_SCALE / STAND_INS), own]
        by_product = slots.for_copies(products, torch.cat(shares, dim=2).log1p_())
        own_variant = Slots(items, n_items).spread(history.user, history.item, counted[:, -1:]).clamp_(max=1)
        of_cart = [lines.lengths, sum_by(lines.user, self.evidence, n_carts) / size.flatten(), history.lengths]
        return NamedColumns.join(
            ((*TIES, *BORROWED, *OWN[:-1]), by_product),
            (OWN[-1:], own_variant),
            (ITEM, lookup(known.item_signals, rows)),
            (LIKENESS, self._likeness(rows)),
            (CART, torch.stack(of_cart, dim=1).log1p()[:, None].expand(-1, items.shape[1], -1)),
        )

    def scores(self, items: Tensor, network: SignalNetwork) -> Tensor:
        """[B, C]. An empty cart gets the best sellers."""
        signals = self.signals(items)
        scores = network(signals.tensor) + self._discount(items, signals)
        return torch.where(self.lines.lengths[:, None] > 0, scores, signals[RECENT_ORDERS] + signals["variant_share"])

    def _discount(self, items: Tensor, signals: NamedColumns) -> Tensor:
        """[B, C]: the log of the part of an item's chance that the cart accounts for. Bananas go with everything."""
        usual = lookup(self.known.table.usual_share, lookup(self.known.products.row, items.clamp(min=0)))
        share = torch.maximum(signals["share"].expm1() / TIE_SCALE, usual)
        return (-MOST_DISCOUNT * usual / (share + RARE_SHARE)).log1p()

    def _ties(self, slots: Slots, cart: Tensor, product: Tensor, width: int) -> Tensor:
        """[B, C, TIES], summed over these products of each cart."""
        table = self.known.table
        neighbours = lookup(table.neighbours, product)[:, :width].contiguous()
        found, cells = slots.find(cart, neighbours)
        source, rank = lookup(product, found // neighbours.shape[1]), found % neighbours.shape[1]
        shares = table.shares[source, rank].float()
        ours, theirs = (
            lookup(table.orders, rows)[:, 0] + SHRINKAGE
            for rows in (source, lookup(neighbours.view(-1), found).clamp_(min=0))
        )
        share, cosine = shares[:, 0], shares[:, 0] * (ours / theirs).sqrt()
        # A sum of squares tells one strong tie from many weak ones.
        strong = [TIE_SCALE * cosine.square(), TIE_SCALE * share.square()]
        return slots.totals(cells, torch.column_stack([shares, cosine, share * ours, torch.ones_like(ours), *strong]))

    def _likeness(self, rows: Tensor) -> Tensor:
        vectors, lines = self.known.index.vectors, self.lines
        candidates, latest = lookup(vectors, rows), lines.latest(lines.item, max(lines.longest, 1), -1)
        to_lines = lookup(vectors, latest.clamp(min=0)) @ candidates.transpose(1, 2)
        closest = to_lines.masked_fill_(latest[:, :, None] < 0, 0).amax(dim=1)
        return torch.stack([dot_each(self.vector, candidates), closest, dot_each(self.taste, candidates)], dim=2)


def _mean_direction(log: EventLog, vectors: Tensor, weights: Tensor) -> Tensor:
    sums = functional.embedding_bag(
        log.item, vectors, log.offsets[:-1], mode="sum", per_sample_weights=weights.contiguous()
    )
    return functional.normalize(sums, dim=1)


def _with_most(cart: Tensor, product: Tensor, weight: Tensor, n_carts: int, count: int) -> Tensor:
    """[B, count]: the products whose weights have the largest sums."""
    keys, pair = pair_key(cart, product).unique(return_inverse=True)
    return best_items(*split_key(keys), sum_by(pair, weight, len(keys)), n_carts, count)
