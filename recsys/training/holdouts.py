"""RankerInputs replayed at a past cut-off, with what their users did next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.data.context import partly_unknown
from recsys.data.features import Features
from recsys.data.log import EventLog
from recsys.data.schema import Schema
from recsys.data.splits import Window
from recsys.evaluation.compare import Holdout
from recsys.evaluation.metrics import Truth
from recsys.retrieval.retriever import Queries
from recsys.tensors.hashing import scramble
from recsys.tensors.keys import pair_key
from recsys.tensors.ragged import lookup, spans, true_at

NO_HISTORY_ONE_IN = 32


@dataclass(frozen=True)
class HoldoutSampler:
    schema: Schema
    log: EventLog
    context: Features  # of each event
    user_features: Features
    in_catalogue: Tensor
    seed: int

    def holdout(self, window: Window, limit: int, in_context: bool = False) -> Holdout:
        """Up to `limit` users who were active in the window. Without `in_context`, as a nightly run would ask."""
        users = window.users()
        return self._holdout(window, users, window.start[users], limit, None, in_context)

    def for_training(self, window: Window, limit: int, only: Tensor | None = None) -> Holdout:
        """A holdout to learn from: a few users come again without their history, as new users would.

        `only` are items to rank as if they were new.
        """
        users = window.users()
        as_new = users[scramble(users, self.seed + 1) % NO_HISTORY_ONE_IN == 0]
        known = torch.cat([window.start[users], torch.zeros_like(as_new)])
        return self._holdout(window, torch.cat([users, as_new]), known, limit, only, in_context=True)

    def _holdout(
        self, window: Window, users: Tensor, known: Tensor, limit: int, only: Tensor | None, in_context: bool
    ) -> Holdout:
        allowed = self.in_catalogue if only is None else only
        later = self.log.histories(users, window.start[users], window.stop[users])
        wanted, context = (later.grade > 0) & lookup(allowed, later.item), None
        if in_context and (features := self.schema.context.features):
            # A request has the context of the user's next event, and is answered by the events that share it.
            first = self.log.offsets[users] + window.start[users]
            context, hidden = partly_unknown(features, self.context.take(first))
            theirs = features.hiding(self.context.take(spans(first, later.lengths)[1]), hidden[later.user])
            wanted &= (theirs.tokens == context.tokens[later.user]).all(dim=1)
        later = later.keep(wanted)
        active = true_at(later.lengths > 0)
        chosen = active[scramble(pair_key(users, known)[active], self.seed).argsort(stable=True)[:limit]].sort().values
        history = self.log.histories(users[chosen], stop=known[chosen])
        if only is not None:
            history = history.keep(~lookup(only, history.item))
        asked = self.schema.query(self.user_features.take(users[chosen]), context.take(chosen) if context else None)
        return Holdout(Queries(history, asked), Truth.of(later.histories(chosen)), allowed, users[chosen])
