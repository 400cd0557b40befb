"""Requests replayed at a past cut-off, with what their users did next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.data.features import Features
from recsys.data.log import EventLog
from recsys.data.splits import Window
from recsys.data.tensors import lookup, pair_key, scramble, true_at
from recsys.evaluation.compare import Trial
from recsys.evaluation.metrics import Truth
from recsys.retrieval.retriever import Queries

STRANGER_ONE_IN = 32


@dataclass(frozen=True)
class Replay:
    log: EventLog
    user_features: Features
    in_catalogue: Tensor
    repeats: bool
    seed: int

    def trial(self, window: Window, limit: int, only: Tensor | None = None) -> Trial:
        """Up to `limit` users who were active in the window. `only` are items to rank as if they were new."""
        users = window.users()
        return self._trial(window, users, window.start[users], limit, only)

    def lesson(self, window: Window, limit: int, only: Tensor | None = None) -> Trial:
        """A trial to learn from: a few users come again without their history, as new users would."""
        users = window.users()
        strangers = users[scramble(users, self.seed + 1) % STRANGER_ONE_IN == 0]
        known = torch.cat([window.start[users], torch.zeros_like(strangers)])
        return self._trial(window, torch.cat([users, strangers]), known, limit, only)

    def _trial(self, window: Window, users: Tensor, known: Tensor, limit: int, only: Tensor | None) -> Trial:
        allowed = self.in_catalogue if only is None else only
        later = self.log.histories(users, window.start[users], window.stop[users])
        later = later.keep((later.grade > 0) & lookup(allowed, later.item))
        active = true_at(later.lengths > 0)
        chosen = active[scramble(pair_key(users, known)[active], self.seed).argsort(stable=True)[:limit]].sort().values
        history = self.log.histories(users[chosen], stop=known[chosen])
        if only is not None:
            history = history.keep(~lookup(only, history.item))
        queries = Queries(history, self.user_features.take(users[chosen]))
        return Trial(queries, Truth.of(later.histories(chosen)), allowed)
