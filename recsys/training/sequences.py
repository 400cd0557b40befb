"""The towers' training batches: histories packed end to end, with targets after every step."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.data.context import partly_unknown
from recsys.data.features import Features, FeatureSet
from recsys.data.log import Clock, EventLog
from recsys.data.splits import MAX_EVENTS_AHEAD
from recsys.retrieval.towers import START, Steps
from recsys.tensors.ragged import lookup, spans, true_at

LATER_TARGETS = 3
NEXT_EVENT_SHARE = 0.4  # of a step's loss, at the least; twice that where a list need hold for one event only
FRESH_ROW_ODDS = 8  # in less than an epoch, how much likelier a row with a fresh event is to be chosen


@dataclass(frozen=True)
class SequenceBatch:
    # B rows, L steps, T targets
    user: Tensor  # [B, L]; a row may hold several users
    steps: Steps  # [B, L]
    targets: Tensor  # [B, L, T]
    weights: Tensor  # [B, L, T]
    context: Features | None  # [B * L], of the event that each step predicts


class Sequences:
    """Step e reads event e - 1. It predicts event e, and a sample of what follows the current basket."""

    def __init__(
        self,
        log: EventLog,
        clock: Clock,
        shape: tuple[int, int],
        n_fresh: Tensor,
        worth: Tensor,
        context: tuple[FeatureSet, Features] | None = None,
    ) -> None:
        """`shape` is a batch's rows and steps. Each user's last `n_fresh` events count double."""
        self.log, self.shape, self.context = log, shape, context
        self.n_batches = -(-len(log) // (shape[0] * shape[1]))
        before = Steps.of(log, clock).map(lambda values: values.roll(1))
        self.steps = Steps(
            before.item.masked_fill(log.starts_history, START),
            before.kind.masked_fill(log.starts_history, 0),
            before.action,
        )

        event = torch.arange(len(log), device=log.item.device)
        end = event + log.steps_back + 1
        bounds = torch.cat([true_at(log.starts_basket), event.new_full((2,), len(log))])
        coming = torch.searchsorted(bounds, event)
        # In a user's last basket there is no later one to predict, so the rest of that basket serves.
        self.later = torch.where(bounds[coming] < end, bounds[coming], event)
        self.reach = torch.minimum((bounds[coming + 1] - self.later).clamp(min=MAX_EVENTS_AHEAD), end - self.later)

        self.fresh = log.steps_back < lookup(n_fresh, log.user)
        self.worth = worth * (1 + self.fresh) / (1 + self.fresh.float().mean())
        # The further ahead a list must hold, the less the very next event matters.
        next_share = NEXT_EVENT_SHARE * (1 + 1 / (MAX_EVENTS_AHEAD if clock.timed else clock.horizon))
        self.shares = log.grade.new_tensor([next_share] + [(1 - next_share) / LATER_TARGETS] * LATER_TARGETS)

    def batches(self, count: int) -> Iterator[Tensor]:
        """The events of each, [B, L]."""
        for done in range(0, count, self.n_batches):
            yield from self._epoch(min(count - done, self.n_batches))

    def _epoch(self, count: int) -> Iterator[Tensor]:
        log, (n_rows, length), device = self.log, self.shape, self.log.item.device
        users = true_at(log.lengths > 0)
        users = users[torch.randperm(len(users), device=device)]
        stream = spans(log.offsets[users], log.lengths[users])[1]
        # The stream wraps round to fill its last batch. Its random start moves the cuts in long histories.
        place = torch.arange(self.n_batches * n_rows * length, device=device)
        rows = lookup(stream, (place + torch.randint(len(log), (), device=device)) % len(log)).view(-1, length)
        odds = 1 + (FRESH_ROW_ODDS - 1) * lookup(self.fresh, rows).any(dim=1)
        chosen = (torch.rand(len(rows), device=device).log() / odds).topk(count * n_rows).indices
        for batch in chosen[torch.randperm(len(chosen), device=device)].split(n_rows):
            yield rows[batch]

    def batch(self, event: Tensor) -> SequenceBatch:
        draws = torch.rand(*event.shape, LATER_TARGETS, device=event.device)
        later = lookup(self.later, event)[..., None] + (draws * lookup(self.reach, event)[..., None]).long()
        target, context = torch.cat([event[..., None], later], dim=2), None
        if self.context:
            features, known = self.context
            context, hidden = partly_unknown(features, known.take(event.flatten()))
            theirs = features.hiding(known.take(target.flatten()), hidden.repeat_interleave(target.shape[2], dim=0))
            same = (theirs.tokens.view(len(hidden), target.shape[2], -1) == context.tokens[:, None]).all(dim=2)
            target = torch.where(same.view_as(target), target, event[..., None])  # another context would blur this one
        steps, weights = self.steps.map(lambda values: lookup(values, event)), lookup(self.worth, target) * self.shares
        return SequenceBatch(lookup(self.log.user, event), steps, lookup(self.log.item, target), weights, context)
