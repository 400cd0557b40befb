"""A long log in parts that fit in memory. Each part has whole histories."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from recsys.data.store import EventStore
from recsys.tensors import spill
from recsys.tensors.hashing import scramble

SAMPLE_SEED = -7  # no model has it, so the sample is unrelated to any that is drawn from it


def shards(store: EventStore) -> Iterator[EventStore]:
    """Ranges of users, each numbered from 0, and then the anonymous events. Nothing is copied."""
    interactions, unclicked, anonymous = store.all
    for first, last in spill.row_ranges(interactions.log.offsets + unclicked.log.offsets):
        yield EventStore(
            interactions.user_range(first, last), unclicked.user_range(first, last), anonymous.between(0, 0)
        )
    nobody = interactions.user_range(0, 0)
    for first in range(0, len(anonymous.log), spill.ROWS_IN_MEMORY):
        yield EventStore(nobody, nobody, anonymous.between(first, first + spill.ROWS_IN_MEMORY))


def user_sample(store: EventStore, n_events: int, turn: int = 0) -> EventStore:
    """About that many events: those of random users, who keep their rows. Turns 0, 1 and so on cover all users."""
    if len(store) <= n_events:
        return store

    def is_drawn(count: int) -> Tensor:
        return scramble(torch.arange(count), SAMPLE_SEED) // (2**31 * n_events // len(store)) == turn

    users = torch.arange(store.n_users).masked_fill_(~is_drawn(store.n_users), -1)
    return replace(store.of_users(users), anonymous=store.anonymous.keep(is_drawn(len(store.anonymous.log))))
