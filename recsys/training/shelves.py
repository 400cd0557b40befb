"""Fitting the networks of `related` and `audience`, on what happened after the backtest's cut-offs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.dataset import Dataset
from recsys.data.orders import Orders
from recsys.data.splits import Cutoff, Window
from recsys.data.standing import standing_events
from recsys.evaluation.metrics import Truth
from recsys.model.networks import ShelfNetworks
from recsys.pipeline.related import FIRST_TIER, RelatedShelf
from recsys.pipeline.stages import Pipeline
from recsys.retrieval.sources import NO_BOUNDS
from recsys.shelves.complements import CartBatch, Carts, Complements
from recsys.shelves.copurchases import Copurchases
from recsys.shelves.network import SignalNetwork
from recsys.shelves.prospects import Profiles, item_signals, recent_goals
from recsys.signals.batch import Queries
from recsys.signals.statistics import Observations
from recsys.tensors.containers import Rows
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.ragged import lookup, true_at
from recsys.training.budget import Deadline
from recsys.training.listwise import gains, listwise_loss

CART_WINDOWS = 2
CARTS, CARTS_AT_ONCE, LEAST_CARTS = 6000, 256, 100
HITS, MISSES_PER_HIT, LEAST_HITS = 30_000, 3, 50
EPOCHS, LEAST_STEPS, WEIGHT_DECAY = 5, 60, 0.05


@dataclass(frozen=True)
class Cut:
    """The system at a window's cut-off."""

    whole: Dataset  # or a sample of its users
    share: float  # of the events, that are in it
    window: Window
    pipeline: Pipeline
    seed: int

    @property
    def known(self) -> Dataset:
        return self.whole.as_of(self.window.cutoff)

    @property
    def device(self) -> torch.device:
        return self.pipeline.retriever.index.vectors.device


@dataclass(frozen=True)
class _CartExamples(Rows):
    per_step, learning_rate = 48, 0.01

    signals: Tensor  # [B, C, S]
    gain: Tensor
    empty: Tensor


@dataclass(frozen=True)
class _PairExamples(Rows):
    per_step, learning_rate = 1024, 0.003  # at a higher rate it learns who happened to order in those windows

    signals: Tensor  # [pairs, S]
    label: Tensor
    offset: Tensor  # the log of how much likelier a hit was to be sampled than a miss


def fit_shelves(cuts: Sequence[Cut], deadline: Deadline) -> ShelfNetworks:
    """`cuts` end with the latest. With too few examples, a network keeps its starting weights."""
    networks = ShelfNetworks.untrained()
    latest = cuts[-CART_WINDOWS:]  # each needs the orders counted
    carts = [part for cut in latest for part in _cart_examples(cut, CARTS // len(latest), deadline.share(0.3))]
    if sum(len(part.gain) for part in carts) >= LEAST_CARTS:
        _fit(networks.related, _CartExamples.join(carts), _cart_loss, deadline.share(0.5))
    pairs = [part for cut in cuts if (part := _pair_examples(cut, HITS // len(cuts)))]
    if sum(int(part.label.sum()) for part in pairs) >= LEAST_HITS:
        _fit(networks.audience, _PairExamples.join(pairs), _pair_loss, deadline)
    return networks


def _fit[Examples: (_CartExamples, _PairExamples)](
    network: SignalNetwork, examples: Examples, loss: Callable[[SignalNetwork, Examples], Tensor], deadline: Deadline
) -> None:
    signals, size = examples.signals, examples.per_step
    sample = signals[:: len(signals) // (16 * size) + 1]
    network.to(signals.device).requires_grad_().standardise_by(sample.flatten(0, -2))
    n_steps = max(EPOCHS * len(signals) // size, LEAST_STEPS)
    optimiser = torch.optim.AdamW(network.parameters(), examples.learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
    for step in range(n_steps):
        if deadline.passed and step >= LEAST_STEPS:
            break
        optimiser.param_groups[0]["lr"] = examples.learning_rate * min((step + 1) / 20, 1 - step / n_steps)
        optimiser.zero_grad()
        loss(network, examples.take(torch.randint(len(signals), (size,), device=signals.device))).backward()
        optimiser.step()
    network.cpu().requires_grad_(False)


def _cart_loss(network: SignalNetwork, batch: _CartExamples) -> Tensor:
    return listwise_loss(network(batch.signals), batch.gain, batch.empty).mean()


def _pair_loss(network: SignalNetwork, batch: _PairExamples) -> Tensor:
    return functional.binary_cross_entropy_with_logits(network(batch.signals) + batch.offset, batch.label)


@torch.no_grad()
def _cart_examples(cut: Cut, count: int, deadline: Deadline) -> Iterator[_CartExamples]:
    """Part of a later order is the cart, and the rest the answer. Half have one line, and half have no user."""
    known, pipeline, orders = cut.known, cut.pipeline, _later_orders(cut)
    if not len(usable := true_at(orders.lines.lengths > 1)):
        return
    orders = orders.take(usable[torch.randint(len(usable), (min(count, 4 * len(usable)),))])
    lines, is_single, is_visitor = orders.lines, *(torch.rand(2, len(orders)) < 0.5)
    n_given = torch.where(is_single, 1, 1 + (torch.rand(len(orders)) * (lines.lengths - 1)).long())
    shuffled = replace(lines, item=lines.item[pair_key(lines.user, torch.randint(2**31, (len(lines),))).argsort()])
    given, rest = shuffled.keep(is_given := lines.steps_back < n_given[lines.user]), shuffled.keep(~is_given)
    users = orders.user.masked_fill(is_visitor, -1)
    queries = Queries.of(
        known.store, users, known.users.features_of(users, known.schema.users.features), known.schema, cut.seed
    )
    carts, truth = Carts(given.to(cut.device), queries.to(cut.device)), Truth.of(rest).to(cut.device)

    table = Copurchases.count(Observations(known, pipeline.clock, cut.seed, cut.device))
    complements = Complements(table, known.products.to(cut.device), pipeline.retriever.index, pipeline.clock)
    shelf = RelatedShelf(complements, ShelfNetworks.untrained().related, pipeline.retriever, carts)
    eligible = pipeline.retriever.eligible(known.items.in_catalogue.to(cut.device))
    for rows in torch.arange(len(carts), device=cut.device).split(CARTS_AT_ONCE):
        part = shelf.take(rows)
        items = part.candidates(batch := CartBatch(complements, part.carts), eligible, FIRST_TIER, NO_BOUNDS)
        gain = gains(truth.hits(items, rows), truth.counts[rows])
        yield _CartExamples(batch.signals(items).tensor, gain, items < 0).take(true_at(gain.any(dim=1)))
        if deadline.passed:
            return


def _later_orders(cut: Cut) -> Orders:
    store, window = cut.whole.store, cut.window
    log, guests = store.interactions.log, store.anonymous.log
    place = lookup(log.lengths, log.user) - 1 - log.steps_back
    is_later = (place >= lookup(window.cutoff.lengths, log.user)) & (place < lookup(window.stop, log.user))
    later = replace(
        store,
        interactions=store.interactions.keep(is_later & ~log.is_excess).standing(),
        anonymous=store.anonymous.keep((guests.time > window.cutoff.times[-1]) & (guests.time <= window.end)),
    )
    return Orders.of(later, window.clock, cut.whole.schema.timed)


@torch.no_grad()
def _pair_examples(cut: Cut, n_hits: int) -> _PairExamples | None:
    """Pairs are sampled at known rates, so that the fitted chances hold for all of them."""
    known, log, clock = cut.known, cut.whole.log, cut.window.clock
    stop = Cutoff.at_time(log, clock.now + clock.horizon).lengths if clock.is_fast else cut.window.stop
    later = standing_events(log.histories(torch.arange(log.n_users), cut.window.cutoff.lengths, stop))
    history, hits = standing_events(known.log), later.goal_events().liked_pairs()
    users, offered = true_at(history.lengths > 0), known.items.in_catalogue
    hit_user, hit_item = split_key(hits)
    if not len(hits := hits[(history.lengths[hit_user] > 0) & offered[hit_item]]):
        return None
    hit_rate, own = min(n_hits / len(hits), 1), history.liked_pairs()
    n_misses = math.ceil(MISSES_PER_HIT * hit_rate * len(hits))
    # Misses are pairs that have met, and any user with an item by its popularity.
    own_rate, weights = min(n_misses / max(len(own), 1), 1), (history.users_per_item(len(offered)) + 0.5) * offered
    drawn = torch.searchsorted((weights.double() / weights.sum()).cumsum(0)[:-1], torch.rand(n_misses).double())
    misses = torch.cat(
        [own[torch.rand(len(own)) < own_rate], pair_key(users[torch.randint(len(users), (n_misses,))], drawn)]
    )
    hits, misses = (
        hits[torch.rand(len(hits)) < hit_rate],
        misses[~torch.isin(misses, hits) & offered[split_key(misses)[1]]],
    )
    user, item = split_key(keys := torch.cat([hits, misses]))
    miss_rate = own_rate * torch.isin(keys, own) + n_misses * weights[item] / weights.sum() / len(users)

    view, device = cut.pipeline.retriever.view, cut.device
    asked, user = user.unique(return_inverse=True)
    profiles = Profiles.of(history.histories(asked).to(device), view, known.products.to(device), clock)
    demand = item_signals(view, recent_goals(history, clock, len(offered)).to(device) / cut.share)
    signals = profiles.of_pairs(user.to(device), item.to(device), demand)
    label = torch.arange(len(keys)) < len(hits)
    return _PairExamples(signals, label.float().to(device), (hit_rate / miss_rate).log().to(device))
