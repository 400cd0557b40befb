"""Staged launches: some items lose their earlier events, so that training has new items even if the log has none."""

from dataclasses import replace

import torch
from torch import Tensor

from recsys.tensors.hashing import scramble
from recsys.training.holdouts import HoldoutSampler

UNSEEN_ONE_IN, LAUNCHED_ONE_IN = 5, 6  # items
NO_EVENTS = -1.0
LAUNCH_AGES = (0.25, 0.75, 1.5, 2.5, 4.0)  # in horizons


def with_unseen_items(sampler: HoldoutSampler, salt: int) -> HoldoutSampler:
    """Some items have no events, and they alone are ranked. That teaches which new item suits whom."""
    chosen = _chosen(sampler, UNSEEN_ONE_IN, salt)
    sampler = _launched(sampler, torch.where(chosen, NO_EVENTS, torch.inf))
    return replace(
        sampler, known=replace(sampler.known, items=replace(sampler.known.items, in_catalogue=chosen)), targets=chosen
    )


def with_recent_launches(sampler: HoldoutSampler, salt: int) -> HoldoutSampler:
    """Some items came lately, and compete with the rest. That teaches where in a list a new item belongs."""
    rows = torch.arange(len(sampler.known.items))
    # Where the log is the catalogue, no item is on offer before its first event.
    choices = torch.tensor((NO_EVENTS,) * sampler.known.schema.has_catalogue + LAUNCH_AGES)
    ages = choices[scramble(rows, sampler.seed - salt) % len(choices)]
    return _launched(sampler, torch.where(_chosen(sampler, LAUNCHED_ONE_IN, salt), ages, torch.inf))


def _chosen(sampler: HoldoutSampler, one_in: int, salt: int) -> Tensor:
    items = sampler.known.items
    return items.in_catalogue & (scramble(torch.arange(len(items)), sampler.seed + salt) % one_in == 0)


def _launched(sampler: HoldoutSampler, ages: Tensor) -> HoldoutSampler:
    known, clock = sampler.known, sampler.window.clock
    items = replace(known.items, listed=known.items.listed.masked_fill(ages.isfinite(), clock.now))
    return replace(
        sampler, known=replace(known.with_store(known.store.since_launch(ages, clock)), items=items), ages=ages
    )
