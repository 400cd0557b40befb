from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from recsys.config import IndexConfig
from recsys.data.features import FeatureSet
from recsys.data.log import Clock
from recsys.data.stored_events import EventDetails, EventRows, StoredEvents
from recsys.index.build import build_index, refill_index
from recsys.index.exact import exact_search, top_columns
from recsys.index.scope import Scope
from recsys.ingest.kinds import PLAIN_CODE
from recsys.nn.layers import Dropout
from recsys.retrieval.softmax import NegativeSampler, log_partition, plain_log_partition
from recsys.signals.covisitation import Covisitation
from recsys.signals.nearby_pairs import Stream
from recsys.signals.own_items import UserItems
from recsys.signals.popularity import TRENDING, ItemTotals, Popularity
from recsys.tensors.selection import best_first
from recsys.tensors.slots import Slots, SlotTable, SortedSlots


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def log_of(*events):
    user, item, time = torch.tensor(events).T
    marks = EventDetails(
        torch.zeros_like(user).short(),
        torch.zeros_like(user),
        torch.zeros_like(user).int(),
        FeatureSet().blank(len(user)),
    )
    return StoredEvents.of(
        EventRows(user, item, time, torch.ones(len(user)), torch.full_like(user, PLAIN_CODE).byte(), marks),
        int(user.max()) + 1,
        seed=0,
    ).log


def test_the_fused_softmax_equals_the_plain_one():
    users, items = torch.randn(47, 31, requires_grad=True), torch.randn(123, 31, requires_grad=True)
    arguments, weights = (users, items, torch.randn(123), torch.randint(123, (47, 5))), torch.randn(47)
    fast, plain = log_partition(*arguments), plain_log_partition(*arguments)
    assert_close(fast, plain)
    assert_close(
        *(torch.autograd.grad(result @ weights, (users, items)) for result in (fast, plain)), atol=1e-4, rtol=1e-4
    )


def test_corrected_samples_estimate_the_whole_catalogue():
    counts, values = (1000 / torch.arange(1, 501)).long(), torch.rand(500)
    sampler = NegativeSampler(counts, 64)
    estimates = [
        (values[items] * correction[: len(items)].exp()).sum()
        for items, correction in (sampler.draw() for _ in range(500))
    ]
    assert np.mean(estimates) == pytest.approx(float(values.sum()), rel=0.03)


def test_dropout_drops_its_share_and_keeps_the_mean():
    result = Dropout(0.25)(torch.ones(301, 333))
    assert (result == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert result.mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("width", "k"), [(5, 5), (3001, 7), (20_011, 100)])
def test_grouped_selection_equals_topk(width, k):
    scores = torch.randn(9, width)
    best, columns = top_columns(scores, k)
    assert_close(best, scores.gather(1, columns))
    assert_close(best.sort(descending=True).values, scores.topk(k).values)


def test_best_first_orders_any_scores_and_breaks_ties_by_item():
    scores, items = (torch.tensor([[-1.0, 0.0, -0.0, 2.0, -torch.inf, -3.0]]), torch.tensor([[0, 9, 8, 5, -1, 2]]))
    assert items[0, best_first(scores, items, 6)[0]].tolist() == [5, 8, 9, 0, 2, -1]


@pytest.mark.parametrize("n_items", [12, 50_000])
def test_slots_join_like_a_dense_table(n_items):
    pool = torch.randperm(n_items)[:12]
    candidates = torch.stack([pool[torch.randperm(12)[:6]] for _ in range(4)])
    candidates[1, 2] = -1
    user, item, values = torch.randint(4, (80,)), pool[torch.randint(12, (80,))], torch.rand(80, 1)
    dense = torch.zeros(4, n_items + 1, 1).index_put_((user, item), values, accumulate=True)
    slots, wanted = Slots(candidates, n_items), dense[torch.arange(4)[:, None], candidates]
    assert_close(slots.spread(user, item, values), wanted)
    found, cells = slots.find(user, item[:, None])
    assert_close(slots.column_totals(cells, values[found].T), wanted.permute(2, 0, 1))


def test_sorted_slots_equal_the_table_with_copies_and_empty_slots():
    for shape in [(1, 1), (5, 9), (3, 40)]:
        candidates, user, item = (
            torch.randint(-1, 12, shape),
            torch.randint(shape[0], (50,)),
            torch.randint(-1, 12, (50, 3)),
        )
        table, searched = SlotTable(candidates, 12), SortedSlots(candidates)
        assert torch.equal(searched.occupied, table.occupied)
        assert searched.numbers(user, item.int()).tolist() == table.numbers(user, item).tolist()


def test_an_approximate_index_reaches_its_recall_on_fresh_users():
    centres = torch.randn(60, 16)
    vectors = torch.nn.functional.normalize(centres[torch.randint(60, (20_000,))] + torch.randn(20_000, 16) / 2)
    tuning, fresh = (centres[torch.randint(60, (600,))] + torch.randn(600, 16)).split(300)
    scope = Scope(torch.rand(20_000) < 0.95, vectors)
    index = build_index(vectors, scope.allowed, tuning, IndexConfig(exact_up_to=1000), seed=0)
    assert index.facts.recall >= 0.95 and index.facts.probes < index.facts.n_lists / 3
    found, wanted = index.search(fresh, 200, scope, None), exact_search(fresh, 200, scope, None)
    assert scope.allowed[found].all()
    assert 0.945 < (found[:, :, None] == wanted[:, None]).any(dim=2).float().mean() < 1


def test_an_exact_index_takes_a_tenth_more_items_before_it_is_replaced():
    vectors, config = torch.randn(1101, 8), IndexConfig(exact_up_to=1000)
    index = build_index(vectors[:1000], torch.ones(1000, dtype=torch.bool), vectors[:5], config, seed=0)
    grown = refill_index(index, vectors, torch.arange(1101) < 1100)
    assert (grown.facts.kind, grown.facts.n_items) == ("exact", 1100)
    assert refill_index(grown, vectors, torch.ones(1101, dtype=torch.bool)) is None


def test_covisitation_knows_direction_and_stays_within_a_user():
    table = Covisitation.of(Stream.of(log_of((0, 0, 1), (0, 1, 2), (1, 2, 3), (1, 3, 4)), None), 4)
    assert table.neighbours[:, :2].tolist() == [[1, -1], [0, -1], [3, -1], [2, -1]]
    assert table.strengths[0, 0, 0] > 0 and table.strengths[1, 0, 0] == 0


def test_habits_count_an_item_once_per_basket():
    own_items = UserItems.of(log_of((0, 7, 0), (0, 7, 0), (0, 7, 60), (0, 3, 80)), Clock(True, now=100, horizon=10))
    assert (own_items.item.tolist(), own_items.visits.tolist()) == ([3, 7], [1, 2])
    assert (own_items.last_age.tolist(), own_items.first_age.tolist()) == ([2, 4], [2, 10])


def test_trends_follow_recent_users_and_not_one_bot():
    old, recent = [(user, 0, 0) for user in range(9)], [(user, 1, 99) for user in range(3)]
    log = log_of(*old, *recent, *((9, 2, time) for time in range(100)))
    schema = SimpleNamespace(repeats=True)
    signals = Popularity.of_totals(
        ItemTotals.of(UserItems.of(log, Clock(True, now=100, horizon=10)), 4, schema.repeats), schema
    ).columns(schema)
    assert signals[TRENDING].argsort(descending=True).tolist() == [1, 2, 0, 3]
