"""Requests as they would have come at a past cut-off, with what their users did next."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from recsys.data.context import partly_unknown
from recsys.data.dataset import Dataset
from recsys.data.features import Features
from recsys.data.log import EventLog
from recsys.data.splits import Cutoff, Window
from recsys.data.standing import still_stands
from recsys.data.visits import are_one_visit_users, mid_visit_places, next_goal_basket
from recsys.evaluation.holdout import Holdout
from recsys.evaluation.metrics import Truth
from recsys.signals.batch import Queries
from recsys.tensors import spill
from recsys.tensors.containers import Rows
from recsys.tensors.hashing import scramble
from recsys.tensors.keys import pair_key
from recsys.tensors.ragged import lookup, spans, true_at

NO_HISTORY_ONE_IN = 32
MID_VISIT_ONE_IN = 2
LEAST_INTEREST_QUERIES = 1000  # of users who went on to weaker events alone; else there are as many as reach the goal


@dataclass(frozen=True)
class PastRequests(Rows):
    user: Tensor
    start: Tensor  # the place in the user's history at which the answers begin
    length: Tensor  # of the history that comes with the request


@dataclass(frozen=True)
class HoldoutSampler:
    """Items and users' features come from `known`. The whole log gives each user's own events up to the request."""

    whole: Dataset
    known: Dataset  # as of the window's cut-off
    window: Window
    targets: Tensor  # [N]: the items whose events count as answers
    seed: int
    ages: Tensor | None = None  # [N]: where launches are staged, events older than this are left out of the histories

    @cached_property
    def within_visits(self) -> bool:
        """Whether users come only once, so that all there is to predict is the next item of a visit."""
        return are_one_visit_users(self._nightly().length) and len(self._mid_visit().user) > 0

    def sample(self, limit: int, in_context: bool = False) -> Holdout:
        """Up to `limit` users with a goal event in the window. Without `in_context`, as a nightly run would ask."""
        return self._holdout(
            self._mid_visit() if self.within_visits else self._nightly(), limit, in_context, with_interest=False
        )

    def for_towers(self, limit: int) -> Holdout:
        """In a funnel, they are judged on any interest in a new item, as reminders are no work of theirs."""
        requests = self._mid_visit() if self.within_visits else self._nightly()
        holdout = self._holdout(requests, limit, in_context=True, with_interest=not self.known.schema.repeats)
        return replace(holdout, truth=holdout.interest or holdout.truth)

    def for_training(self, limit: int, mid_visit: bool = False) -> Holdout:
        """A few users come again with no history, as new ones would; and some in mid-visit, if asked or in a funnel."""
        nightly = self._nightly()
        if self.within_visits:
            return self._holdout(
                PastRequests.join([self._mid_visit(), self._some(nightly, NO_HISTORY_ONE_IN)]),
                limit,
                in_context=True,
                with_interest=True,
            )
        again = self._some(nightly, NO_HISTORY_ONE_IN)
        parts = [nightly, replace(again, length=torch.zeros_like(again.length))]
        if mid_visit or self.known.schema.has_funnel:
            parts.append(self._some(self._mid_visit(), MID_VISIT_ONE_IN))
        return self._holdout(PastRequests.join(parts), limit, in_context=True, with_interest=True)

    def for_any_time(self, limit: int) -> Holdout:
        """For targets whose events are all hidden. Such an item suits whoever took it at any point of their history.

        Where items turn over, only the last turnover counts, or old items would seem the better ones.
        """
        users, turnover = true_at(self.window.cutoff.lengths > 0), self.known.schema.turnover
        length = self.window.cutoff.lengths[users]
        start = torch.zeros_like(length)
        if turnover and self.window.clock.timed:
            start = Cutoff.at_time(self.whole.log, self.window.clock.now - turnover.time).lengths[users]
        return self._holdout(
            self._in_memory(PastRequests(users, start, length)), limit, in_context=False, with_interest=True
        )

    def _nightly(self) -> PastRequests:
        start = self.window.cutoff.lengths[users := self.window.users()]
        return self._in_memory(PastRequests(users, start, start))

    def _in_memory(self, requests: PastRequests) -> PastRequests:
        """Those of random users, if their answers would be too many to read at once."""
        n_answers = int((self.window.stop[requests.user] - requests.start).sum())
        one_in = n_answers // spill.ROWS_IN_MEMORY + 1
        return requests if one_in == 1 else requests.take(true_at(scramble(requests.user, self.seed + 2) % one_in == 0))

    def _mid_visit(self) -> PastRequests:
        """As live events reach a server: in the user's history, but in no statistics."""
        nightly = self._nightly()
        later = self.whole.log.histories(nightly.user, nightly.start, self.window.stop[nightly.user])
        place = mid_visit_places(later, self.seed) * self.window.clock.timed
        return PastRequests(nightly.user, nightly.start + place, nightly.start + place).take(true_at(place > 0))

    def _some(self, requests: PastRequests, one_in: int) -> PastRequests:
        return requests.take(true_at(scramble(requests.user, self.seed + 1) % one_in == 0))

    def _holdout(self, requests: PastRequests, limit: int, in_context: bool, with_interest: bool) -> Holdout:
        schema, log = self.known.schema, self.whole.log
        later = log.histories(requests.user, requests.start, self.window.stop[requests.user])
        wanted, context = (later.grade > 0) & lookup(self.targets, later.item), None
        if (stands := still_stands(later)) is not None:
            wanted &= stands
        if in_context and (features := schema.request_context):
            # A request has the context of the user's next event, and is answered by the events that share it.
            first, of_events = (
                log.offsets[requests.user] + requests.start,
                schema.without_position(self.whole.store.interactions.details.context),
            )
            context, hidden = partly_unknown(features, of_events.take(first))
            theirs = features.hiding(of_events.take(spans(first, later.lengths)[1]), hidden[later.user])
            wanted &= (theirs.tokens == context.tokens[later.user]).all(dim=1)
        later = later.keep(wanted)
        is_next = self.within_visits and bool((requests.start >= requests.length).all())
        answers = later.keep(next_goal_basket(later)) if is_next else later.goal_events()

        order = scramble(pair_key(requests.user, requests.length), self.seed).argsort(stable=True)
        chosen = order[answers.lengths[order] > 0][:limit]
        if with_interest := with_interest and schema.has_funnel:
            room = min(max(len(chosen), LEAST_INTEREST_QUERIES), limit - len(chosen))
            chosen = torch.cat([chosen, order[((answers.lengths == 0) & (later.lengths > 0))[order]][:room]])
        chosen = chosen.sort().values
        queries = self._queries(requests.take(chosen), context.take(chosen) if context else None)
        interest = _new_interest(later.histories(chosen), queries.history) if with_interest else None
        return Holdout(queries, Truth.of(answers.histories(chosen)), self.known.items.in_catalogue, interest)

    def _queries(self, requests: PastRequests, context: Features | None) -> Queries:
        schema, known, cutoff = self.known.schema, self.known.store, self.window.cutoff
        store = self.whole.store.of_users(requests.user)
        by_place = Cutoff.at_lengths(store.interactions.log, requests.length)
        is_nightly = torch.constant_pad_nd(requests.length == cutoff.lengths[requests.user], (0, 1), True)
        times = torch.where(is_nightly, cutoff.times[torch.constant_pad_nd(requests.user, (0, 1), -1)], by_place.times)
        store = store.as_of(Cutoff(requests.length, times))
        if self.ages is not None:
            store = store.since_launch(self.ages, self.window.clock)
        # A user table is today's, so nothing was known of a user who had not come yet.
        had_come = known.sizes[requests.user] > 0
        features = self.known.users.features_of(requests.user.masked_fill(~had_come, -1), schema.users.features)
        features, rows = schema.query(features, context), torch.arange(len(requests.user))
        return Queries.of(store, rows, features, schema, self.seed, known_as=requests.user)


def _new_interest(later: EventLog, history: EventLog) -> Truth:
    keys = later.liked_pairs()
    return Truth.of_pairs(keys[~torch.isin(keys, pair_key(history.user, history.item))], later.n_users)
