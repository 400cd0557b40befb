"""How often two products are in one order."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.data.orders import Orders
from recsys.data.schema import Schema
from recsys.signals.statistics import ItemTables, Observations
from recsys.tensors.decay import at_each, half_life_weights
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.named import Names
from recsys.tensors.ragged import lookup, sum_by, true_at
from recsys.tensors.selection import best_in_groups

HALF_LIVES = (16.0, 1.5, 0.4, 0.1)  # in horizons; pairs are counted at the first two
ORDERS = at_each("orders", HALF_LIVES)
SHRINKAGE = 1.0  # in weighted orders
PAIR_BUDGET, PAIRS_AT_ONCE = 40_000_000, 4_000_000  # the latest orders are counted
MOST_LINES = 200  # a larger order is a wholesaler's stock, and says little of any two of its items
NEIGHBOUR_BUDGET, NEIGHBOURS = 5_000_000, (16, 128)
BEST_SELLER_DAMPING = 0.25  # in choosing the neighbours to keep


@dataclass(frozen=True)
class Copurchases(ItemTables):
    """Products have the row of their first variant. An order weighs less the more lines it has."""

    name, section = "copurchases", "shelves"
    item_references = ("neighbours",)
    formats: ClassVar = {
        "neighbours": (torch.int32, 2),
        "shares": (torch.float16, 3),
        "orders": (torch.float32, 2),
        "own_orders": (torch.float32, 1),
        "usual_share": (torch.float32, 1),
    }

    neighbours: Tensor  # [N, K], strongest first, filled with -1
    shares: Tensor  # [N, K, 2]: of the product's orders, those that have the neighbour too; in the long run, and lately
    orders: Tensor  # [N, half-lives]
    own_orders: Tensor  # [N]: the variant's own
    usual_share: Tensor  # [N]: the share that it has as the neighbour of any line

    @classmethod
    def layout(cls, schema: Schema) -> Names:
        return ORDERS

    @classmethod
    def count(cls, observed: Observations) -> Self:
        orders, n_items = Orders.of(observed.store, observed.clock, observed.data.schema.timed), observed.n_items
        lines = orders.lines
        row, product = split_key(pair_key(lines.user, lookup(observed.data.products.row, lines.item)).unique())
        products = EventLog.of_items(row, product, len(orders))
        weights = half_life_weights(orders.age, HALF_LIVES) * products.lengths[:, None].rsqrt()
        totals = sum_by(product, lookup(weights, row), n_items)
        counted = _within_budget(products.lengths, orders.age)
        neighbours, shares = _strongest(products.histories(counted), weights[counted, :2], totals[:, 0])
        own = sum_by(lines.item, lookup(weights[:, 1], lines.user), n_items)
        by_line = lookup(weights[:, 0], row)
        usual_share = sum_by(product, by_line * (lookup(products.lengths, row) - 1), n_items) / (
            by_line.sum() + SHRINKAGE
        )
        return cls(neighbours, shares, totals, own, usual_share).to(observed.device)


def _within_budget(sizes: Tensor, age: Tensor) -> Tensor:
    latest = (rows := true_at(sizes <= MOST_LINES))[age[rows].argsort(stable=True)]
    return latest[(sizes[latest] * (sizes[latest] - 1)).cumsum(0) <= PAIR_BUDGET]


def _strongest(orders: EventLog, weights: Tensor, popularity: Tensor) -> tuple[Tensor, Tensor]:
    from scipy.sparse import csr_array

    n_items, cells = len(popularity), (orders.item.numpy(), orders.offsets.numpy())
    width = min(max(NEIGHBOUR_BUDGET // n_items, NEIGHBOURS[0]), NEIGHBOURS[1], n_items)
    neighbours, shares = torch.full((n_items, width), -1, dtype=torch.int32), torch.zeros(n_items, width, 2).half()
    line_weights, shape = lookup(weights, orders.user), (orders.n_users, n_items)
    # As complex numbers, both weights go through one product.
    by_item = csr_array((torch.view_as_complex(line_weights.contiguous()).numpy(), *cells), shape).T.tocsr()
    by_order, totals = (
        csr_array((np.ones(len(orders), np.complex64), *cells), shape),
        sum_by(orders.item, line_weights, n_items),
    )
    block = sum_by(orders.item, lookup(orders.lengths, orders.user), n_items).cumsum(0) // PAIRS_AT_ONCE
    damping = (popularity + SHRINKAGE).pow(-BEST_SELLER_DAMPING)
    for items in torch.arange(n_items).split(block.unique_consecutive(return_counts=True)[1].tolist()):
        pairs = (by_item[items.numpy()] @ by_order).tocoo()
        row, other = (torch.from_numpy(side).long() for side in pairs.coords)
        source = lookup(items, row)
        share = torch.view_as_real(torch.from_numpy(pairs.data)) / (lookup(totals, source) + SHRINKAGE)
        strength = share.sum(dim=1) * lookup(damping, other) * (other != source)
        kept, rank = best_in_groups(row, strength, width)
        kept, rank = kept[is_pair := strength[kept] > 0], rank[is_pair]
        neighbours[source[kept], rank], shares[source[kept], rank] = other[kept].int(), share[kept].half()
    return neighbours, shares
