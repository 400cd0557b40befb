"""The towers' training batches: histories packed end to end, with a target after every step."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.data.log import Clock, EventLog
from recsys.data.tensors import lookup, spans, true_at
from recsys.retrieval.towers import START, Steps, X

LATER_TARGETS = X("LT", 3)
NEXT_SHARE = X("NS", 0.5)


@dataclass(frozen=True)
class SequenceBatch:
    # B rows, L steps, T targets
    user: Tensor  # [B, L]; a row may hold several users
    steps: Steps  # [B, L]
    targets: Tensor  # [B, L, T]
    weights: Tensor  # [B, L, T]


class Sequences:
    """Step e reads event e - 1 and predicts event e, and a sample of what follows the current basket."""

    def __init__(self, log: EventLog, clock: Clock, length: int) -> None:
        self.log, self.length = log, length
        opens_history = log.steps_back.roll(1) == 0
        before = Steps.of(log, clock).map(lambda values: values.roll(1))
        self.steps = Steps(
            before.item.masked_fill(opens_history, START), before.kind.masked_fill(opens_history, 0)
        )

        event = torch.arange(len(log), device=log.item.device)
        end = event + log.steps_back + 1
        bounds = torch.cat([true_at(log.starts_basket), event.new_full((2,), len(log))])
        coming = torch.searchsorted(bounds, event)
        # In a user's last basket there is no later one to predict, so the rest of that basket serves.
        self.later = torch.where(bounds[coming] < end, bounds[coming], event)
        reach = (bounds[coming + 1] - self.later).clamp(min=X("REACH", 5))
        self.reach = torch.minimum(reach, end - self.later)
        self.recency = 1 + X("REC", 0.0) * torch.exp2(-clock.ages(log) / X("RH", 2.0))
        self.recency /= self.recency.mean()

    def batches(self, rows_per_batch: int) -> Iterator[SequenceBatch]:
        while True:
            yield from self._epoch(rows_per_batch)

    def _epoch(self, rows_per_batch: int) -> Iterator[SequenceBatch]:
        log, device = self.log, self.log.item.device
        users = torch.randperm(log.n_users, device=device)
        stream = spans(log.offsets[users], log.lengths[users])[1]
        # The stream wraps round to fill its last batch. Its random start moves the cuts in long histories.
        n_batches = self.n_batches(rows_per_batch)
        place = torch.arange(n_batches * rows_per_batch * self.length, device=device)
        rows = stream[(place + torch.randint(len(log), (), device=device)) % len(log)].view(-1, self.length)
        for chosen in torch.randperm(len(rows), device=device).split(rows_per_batch):
            yield self._batch(rows[chosen])

    def n_batches(self, rows_per_batch: int) -> int:
        return -(-len(self.log) // (rows_per_batch * self.length))

    def _batch(self, event: Tensor) -> SequenceBatch:
        draws = torch.rand(*event.shape, LATER_TARGETS, device=event.device)
        later = lookup(self.later, event)[..., None] + (draws * lookup(self.reach, event)[..., None]).long()
        target = torch.cat([event[..., None], later], dim=2)
        shares = draws.new_tensor([NEXT_SHARE] + [(1 - NEXT_SHARE) / LATER_TARGETS] * LATER_TARGETS)
        return SequenceBatch(
            lookup(self.log.user, event),
            self.steps.map(lambda values: lookup(values, event)),
            lookup(self.log.item, target),
            lookup(self.log.grade, target) * lookup(self.recency, target) * shares,
        )
