"""Requests as they would have come at a past cut-off, with what their users did next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.data.context import partly_unknown
from recsys.data.dataset import Dataset
from recsys.data.features import Features
from recsys.data.splits import Window
from recsys.data.standing import still_stands
from recsys.evaluation.compare import Holdout
from recsys.evaluation.metrics import Truth
from recsys.ingest.kinds import GOAL, has_bit
from recsys.signals.batch import Queries
from recsys.tensors.hashing import scramble
from recsys.tensors.keys import pair_key
from recsys.tensors.ragged import lookup, spans, true_at

NO_HISTORY_ONE_IN = 32


@dataclass(frozen=True)
class HoldoutSampler:
    """The requests come from `known` alone. The whole log gives only their answers."""

    whole: Dataset
    known: Dataset  # as of the window's cut-off
    window: Window
    targets: Tensor  # [N]: the items whose events count as answers
    seed: int

    def sample(self, limit: int, in_context: bool = False) -> Holdout:
        """Up to `limit` users who were active in the window. Without `in_context`, as a nightly run would ask."""
        users = self.window.users()
        return self._holdout(users, torch.ones_like(users, dtype=torch.bool), limit, in_context)

    def for_training(self, limit: int) -> Holdout:
        """A few users come again without their history, as new users would."""
        users = self.window.users()
        again = users[scramble(users, self.seed + 1) % NO_HISTORY_ONE_IN == 0]
        with_history = torch.arange(len(users) + len(again)) < len(users)
        return self._holdout(torch.cat([users, again]), with_history, limit, in_context=True)

    def _holdout(self, users: Tensor, with_history: Tensor, limit: int, in_context: bool) -> Holdout:
        schema, log, start = self.known.schema, self.whole.log, self.window.cutoff.lengths[users]
        later = log.histories(users, start, self.window.stop[users])
        wanted, context = has_bit(later.code, GOAL) & lookup(self.targets, later.item), None
        if (stands := still_stands(later)) is not None:
            wanted &= stands
        if in_context and (features := schema.context.features):
            # A request has the context of the user's next event, and is answered by the events that share it.
            first, of_events = log.offsets[users] + start, self.whole.store.interactions.details.context
            context, hidden = partly_unknown(features, of_events.take(first))
            theirs = features.hiding(of_events.take(spans(first, later.lengths)[1]), hidden[later.user])
            wanted &= (theirs.tokens == context.tokens[later.user]).all(dim=1)
        later = later.keep(wanted)
        active, order = true_at(later.lengths > 0), scramble(pair_key(users, start * with_history), self.seed)
        chosen = active[order[active].argsort(stable=True)[:limit]].sort().values
        queries = self._queries(users[chosen], with_history[chosen], context.take(chosen) if context else None)
        return Holdout(queries, Truth.of(later.histories(chosen)), self.known.items.in_catalogue)

    def _queries(self, users: Tensor, with_history: Tensor, context: Features | None) -> Queries:
        schema, store = self.known.schema, self.known.store
        # A user table is today's, so nothing was known of a user who had not come yet.
        had_come = (store.interactions.log.lengths + store.unclicked.log.lengths)[users] > 0
        features = self.known.users.features_of(users.masked_fill(~had_come, -1), schema.users.features)
        return Queries.of(
            store, users.masked_fill(~with_history, -1), schema.query(features, context), schema, self.seed
        )
