"""What the ranker knows of a user and a candidate, as of the request. Training and serving both call this."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.log import EventLog
from recsys.ranking.inputs import RankerInputs
from recsys.retrieval.retriever import Candidates, Queries, Retrieved, Retriever
from recsys.signals.attributes import Attributes
from recsys.signals.own_items import N_BLENDED_OWN
from recsys.signals.popularity import LIFETIME, N_BLENDED_ITEM_SIGNALS, TRENDING
from recsys.tensors.decay import half_life_weights
from recsys.tensors.ragged import lookup, sum_by
from recsys.tensors.slots import Slots

TASTE_EVENTS = 256
TASTE_HALF_LIVES = (0.3, 4.0, 100.0)  # in events


@dataclass(frozen=True)
class Signals:
    retriever: Retriever
    factors: Tensor  # [N, rank]
    attributes: Attributes
    history_length: int

    def requests(self, queries: Queries, retrieved: Retrieved, given: Candidates | None = None) -> RankerInputs:
        """For the retrieved candidates, or for `given` ones as if they stood among them."""
        # B users, C candidates, E recent events, T half-lives
        candidates = given or retrieved.candidates
        item, empty = candidates.item.clamp(min=0), candidates.item < 0
        recent = queries.liked.recent(TASTE_EVENTS)
        history = recent.latest(recent.item, self.history_length, -1)
        weights = half_life_weights(recent.steps_back, TASTE_HALF_LIVES) * recent.grade[:, None]
        weights /= lookup(sum_by(recent.user, weights, len(queries)), recent.user)  # [E, T]

        scores = candidates.score.masked_fill(empty, 0)
        leading = _leading(candidates)
        best = (_leading(retrieved.candidates) if given else leading).amax(dim=1, keepdim=True)
        pair = [
            candidates.signals,
            leading - best,
            lookup(self.retriever.audience.signals, item)[:, :, N_BLENDED_ITEM_SIGNALS:],
            _closeness(self.retriever.index.vectors, recent, weights, history, item),
            _closeness(self.factors, recent, weights, history, item),
            self.attributes.shared(recent, weights, item),
            self.attributes.ages(item, self.retriever.clock.now),
        ]
        if retrieved.own_items:
            own_items, values = retrieved.own_items
            slots = Slots(candidates.item, len(self.factors))
            pair.append(slots.spread(own_items.user, own_items.item, values[:, N_BLENDED_OWN:]))
        pair_signals = torch.cat(pair, dim=2).masked_fill_(empty[:, :, None], 0)
        user_signals = self._activity(queries.history, recent, weights, retrieved)
        return RankerInputs(
            queries.features, retrieved.user_vectors, history, user_signals, candidates.item, scores, pair_signals
        )

    def _activity(self, history: EventLog, recent: EventLog, weights: Tensor, retrieved: Retrieved) -> Tensor:
        """[B, U]: how active the user is, and how mainstream."""
        ages = self.retriever.clock.ages(history)
        lately = half_life_weights(ages, (0.25, 2.0, 1e9))
        counts = torch.cat([lately, lately * history.starts_basket[:, None]], dim=1)
        popularity = lookup(self.retriever.audience.signals, recent.item)[:, [TRENDING, LIFETIME]]
        parts = [
            sum_by(history.user, counts, history.n_users).log1p(),
            history.latest(ages, 1, 0).log1p(),
            history.lengths[:, None] == 0,
            sum_by(recent.user, (popularity[:, :, None] * weights[:, None]).flatten(1), history.n_users),
        ]
        if retrieved.own_items:
            own_items = retrieved.own_items[0]
            repeated = sum_by(own_items.user, own_items.visits - 1, history.n_users)
            parts.append((repeated / (history.lengths + 3))[:, None])
        return torch.cat(parts, dim=1)


def _leading(candidates: Candidates) -> Tensor:
    """[B, C, 2]: the blend's and the tower's scores."""
    scores = torch.stack([candidates.score, candidates.signals[:, :, 0]], dim=2)
    return scores.masked_fill_(candidates.item[:, :, None] < 0, -1e4)


def _closeness(vectors: Tensor, recent: EventLog, weights: Tensor, history: Tensor, item: Tensor) -> Tensor:
    """[B, C, T + 2]: each candidate's dot product with the user's tastes, and with their closest latest item."""
    had = lookup(vectors, recent.item).float()
    tastes = sum_by(recent.user, weights[:, :, None] * had[:, None, :], len(item))  # [B, T, D]
    latest = lookup(vectors, history.clamp(min=0)) * (history >= 0)[:, :, None]
    probes = torch.cat([tastes, latest], dim=1)
    products = probes @ lookup(vectors, item).float().transpose(1, 2)  # [B, T + H, C]
    to_tastes, to_latest = products.split_with_sizes([tastes.shape[1], history.shape[1]], dim=1)
    closest = [to_latest.amax(dim=1, keepdim=True), to_latest[:, :2].amin(dim=1, keepdim=True)]
    return functional.softsign(torch.cat([to_tastes, *closest], dim=1) / 2).transpose(1, 2)
