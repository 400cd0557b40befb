"""From scored candidates to full lists under the rules. Every kind of list is put together here.

A list grows in tiers, whose sizes do not depend on its length, and a tier only adds to its end. So a short list is the
start of a long one, and pages join up.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, count, pairwise
from typing import Protocol

import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.pipeline.lists import EXPLORE, PINNED, Lists
from recsys.pipeline.steering import Exploration, Steering
from recsys.retrieval.retriever import EligibleItems
from recsys.retrieval.sources import Bounds
from recsys.tensors.hashing import mixed, scramble
from recsys.tensors.ragged import true_at
from recsys.tensors.selection import best_first

WIDER_FOR_DIVERSITY = 3  # times as many items are retrieved, or all of them might be alike
TIER_GAP = 1e-3  # a tier's scores are moved down, to at least this far below those before it


@dataclass(frozen=True)
class Pool:
    candidates: Lists  # with the first stage's scores
    final: Callable[[Tensor], Lists]  # these columns of them, with the second stage's


class Shelf(Protocol):
    """One kind of list, for a batch of users or of items."""

    @property
    def vectors(self) -> Tensor:
        """[N, D], by which items are alike."""

    @property
    def unit(self) -> float:
        """The score that stands for a log of odds of 1."""

    def take(self, rows: Tensor) -> "Shelf": ...

    def pool(self, eligible: EligibleItems, breadth: int, bounds: Bounds) -> Pool:
        """At least `breadth` items that each row may get, if there are that many."""

    def given(self, eligible: EligibleItems, items: Tensor) -> Lists:
        """These items [P] for every row, with final scores. Where a row must not get one, its slot is empty."""


@dataclass(frozen=True)
class Assembly:
    eligible: EligibleItems
    steering: Steering
    first_tier: int

    def lists(self, shelf: Shelf, seeds: Tensor, k: int) -> Lists:
        """[B, k]. `seeds` [B] decide what each row explores."""
        pins, caps = self._pins(shelf), self.steering.all_caps
        lists = self._tier(shelf, seeds, self.first_tier, pins, k).fitted(k)
        if caps or self.steering.exploration or k > self.first_tier:
            lists = self._filled(shelf, seeds, lists, pins)
        if pins and self.steering.pins:
            lists = lists.inserting(pins, self.steering.pins.place).fitted(k)
        return lists

    def _pins(self, shelf: Shelf) -> Lists | None:
        """They take their room under the caps before any other item does."""
        if not (pinned := self.steering.pins):
            return None
        pins = replace(self.steering, diversity=0.0).rescored(
            shelf.given(self.eligible, pinned.item), shelf.vectors, shelf.unit
        )
        return self._within_caps(pins, None).marked(PINNED)

    def _filled(self, shelf: Shelf, seeds: Tensor, lists: Lists, pins: Lists | None) -> Lists:
        is_open = (lists.item[:, -1] < 0) & (lists.item[:, 0] >= 0)
        while len(rows := true_at(is_open)):
            lengths = (lists.item[rows] >= 0).sum(dim=1)
            start, end = self._tier_at(int(lengths.min()))
            rows = rows[lengths < end]
            listed = lists.take(rows)
            taken = listed.beside(pins.take(rows)) if pins else listed
            more = self._tier(shelf.take(rows), seeds[rows], end - start, taken, lists.width)
            longer = listed.beside(_below(more, listed)).packed().fitted(lists.width)
            lists = Lists(
                *(old.index_copy(0, rows, new) for old, new in zip(lists.leaves(), longer.leaves(), strict=True))
            )
            is_open[rows] = (longer.item[:, -1] < 0) & (more.item[:, 0] >= 0)
        return lists

    def _tier_at(self, length: int) -> tuple[int, int]:
        """Tiers end at 1, 3, 10, 30, 100... times the size of the first."""
        ends = (self.first_tier * step * 10**power for power in count() for step in (1, 3))
        return next((start, end) for start, end in pairwise(chain([0], ends)) if length < end)

    def _tier(self, shelf: Shelf, seeds: Tensor, size: int, taken: Lists | None, k: int) -> Lists:
        """In order, with the empty slots last."""
        exploration, caps = self.steering.exploration, self.steering.all_caps
        best = self._best(shelf, self.eligible, size, taken, size if caps or exploration else min(size, k))
        if not exploration:
            return self._within_caps(best, taken).packed() if caps else best
        novel = _sampled(self._best(shelf, exploration.eligible, size, taken, size), seeds, shelf.unit)
        novel = novel.fitted(math.ceil(exploration.share * size)).marked(EXPLORE)
        # The two compete for room in the order of their slots. Those that stay then take the slots again.
        both = self._within_caps(_first_copies(_exploring(best, novel, exploration, seeds)), taken)
        is_novel = both.source == EXPLORE
        return _exploring(both.only(~is_novel), both.only(is_novel).packed(), exploration, seeds)

    def _best(self, shelf: Shelf, eligible: EligibleItems, size: int, taken: Lists | None, count: int) -> Lists:
        """The rules act on both stages' scores, so an item that they lift need not have been a candidate without."""
        steering, caps = self.steering, self.steering.all_caps
        full = caps.used_up(taken.item) if caps and taken else None
        bias = None if steering.bias is None else steering.bias * shelf.unit
        bounds = Bounds(EventLog.of_rows(taken.item) if taken else None, full.veto if full else None, bias)
        pool = shelf.pool(eligible, size * (WIDER_FOR_DIVERSITY if steering.diversity else 1), bounds)
        candidates = pool.candidates.only(~full.blocks(pool.candidates.item)) if full else pool.candidates
        candidates = steering.rescored(candidates, shelf.vectors, shelf.unit)
        final = pool.final(columns := best_first(candidates.score, candidates.item, size))
        final = final.only(candidates.item.gather(1, columns) >= 0) if full else final
        return steering.rescored(final, shelf.vectors, shelf.unit).best(count)

    def _within_caps(self, lists: Lists, taken: Lists | None) -> Lists:
        if not (caps := self.steering.all_caps):
            return lists
        items = (taken.beside(lists) if taken else lists).item
        return lists.only(caps.pick(items, items.shape[1])[:, -lists.width :])


def _below(more: Lists, listed: Lists) -> Lists:
    lowest = listed.score.masked_fill((listed.item < 0) | (listed.source == EXPLORE), torch.inf).amin(1, keepdim=True)
    return more.plus(-(more.score.amax(dim=1, keepdim=True) - lowest + TIER_GAP).clamp_(min=0))


def _uniform(keys: Tensor) -> Tensor:
    return (scramble(keys, 0) + 0.5).double() / 2**31


def _sampled(lists: Lists, seeds: Tensor, unit: float) -> Lists:
    """In a random order, in which an item comes first as often as its odds say."""
    gumbel = -(-_uniform(mixed(seeds[:, None], lists.item)).log()).log().float()
    return lists.at(best_first(lists.score + unit * gumbel, lists.item, lists.width))


def _exploring(usual: Lists, novel: Lists, exploration: Exploration, seeds: Tensor) -> Lists:
    """Slots are evenly spaced, from a start that differs by row. Those beyond the end of `usual` are left out."""
    phase = _uniform(seeds)[:, None] * (1 - exploration.share)  # so that the first rank is not one of them
    number = torch.arange(novel.width, device=seeds.device)
    places = ((number + 1 - phase) / exploration.share - 1e-9).ceil().clamp(max=2**40).long() - 1
    return usual.inserting(novel.only(places - number <= (usual.item >= 0).sum(dim=1, keepdim=True)), places)


def _first_copies(lists: Lists) -> Lists:
    items, order = lists.item.sort(dim=1, stable=True)
    is_first = items.diff(dim=1, prepend=items[:, :1] - 1) > 0
    return lists.only(torch.empty_like(is_first).scatter_(1, order, is_first))
