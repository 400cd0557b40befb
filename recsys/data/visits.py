"""Requests in the middle of a visit."""

import torch
from torch import Tensor

from recsys.data.availability import first_times
from recsys.data.log import EventLog
from recsys.ingest.kinds import GOAL, has_bit
from recsys.ingest.times import HOUR
from recsys.tensors.hashing import mixed, scramble
from recsys.tensors.ragged import is_followed, lookup, true_at
from recsys.tensors.selection import best_in_groups

VISIT_GAP = HOUR // 2  # a longer pause starts another visit
ONE_VISIT_SHARE = 0.1  # where fewer of the active users have a history, there is little to judge but their visits


def mid_visit_places(log: EventLog, seed: int) -> Tensor:
    """[users]: a random place in each history at which a visit goes on and a goal event is still to come, or 0."""
    is_goal = has_bit(log.code, GOAL)
    goes_on = log.starts_basket & ~log.starts_history & (log.time - log.time.roll(1) < VISIT_GAP)
    events = true_at(goes_on & (is_goal | is_followed(is_goal, log.user)))
    user = lookup(log.user, events)
    chosen = events[best_in_groups(user, scramble(mixed(log.item[events], log.time[events]), seed), 1)[0]]
    user = lookup(log.user, chosen)
    return torch.zeros_like(log.lengths).index_copy_(0, user, chosen - lookup(log.offsets, user))


def next_goal_basket(later: EventLog) -> Tensor:
    """[events]: each user's goal events of the first moment at which they have any."""
    is_goal = has_bit(later.code, GOAL)
    first = first_times(later.user[is_goal], later.time[is_goal], later.n_users)
    return is_goal & (later.time == lookup(first, later.user))


def are_one_visit_users(known_lengths: Tensor) -> bool:
    """From the length of each active user's history."""
    return bool((known_lengths > 0).float().mean() < ONE_VISIT_SHARE)
