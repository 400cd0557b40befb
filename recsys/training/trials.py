"""Requests replayed at a past cut-off, with what their users did next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.data.features import Features
from recsys.data.log import EventLog
from recsys.data.splits import Window
from recsys.data.tensors import lookup, pair_key, scramble, true_at
from recsys.evaluation.metrics import Truth
from recsys.evaluation.compare import Trial
from recsys.retrieval.retriever import Queries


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
        return self._trial(users, window.start[users], window.start[users], window.stop[users], limit, only)

    def lesson(self, window: Window, limit: int, only: Tensor | None = None) -> Trial:
        """A trial to learn from. It adds users without their history, and users part-way through the window."""
        users = window.users()
        start, stop = window.start[users], window.stop[users]
        strangers = true_at(scramble(users, self.seed + 1) % 32 == 0)
        parts = [
            (users, start, start, stop),
            (users[strangers], 0 * start[strangers], start[strangers], stop[strangers]),
        ]
        return self._trial(*(torch.cat(column) for column in zip(*parts, strict=True)), limit, only)

    def _trial(
        self, users: Tensor, known: Tensor, start: Tensor, stop: Tensor, limit: int, only: Tensor | None
    ) -> Trial:
        allowed = self.in_catalogue if only is None else only
        later = self.log.histories(users, start, stop)
        later = later.keep((later.grade > 0) & lookup(allowed, later.item))
        active = true_at(later.lengths > 0)
        chosen = (
            active[scramble(pair_key(users, stop)[active], self.seed).argsort(stable=True)[:limit]]
            .sort()
            .values
        )
        users = users[chosen]
        history = self.log.histories(users, stop=known[chosen])
        if only is not None:
            history = history.keep(~lookup(only, history.item))
        truth = Truth.of(later.histories(chosen))
        return Trial(users, Queries(history, self.user_features.take(users)), truth, allowed)
