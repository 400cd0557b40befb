"""Each fast form against its plain reference."""

import pytest
import torch
from torch.testing import assert_close

from recsys.api import inputs
from recsys.data.log import EventLog
from recsys.nn.gather import gather_dot, plain_gather_dot
from recsys.ranking import cin
from recsys.ranking.can import CoAction
from recsys.ranking.ranker import Ranker
from recsys.ranking.scorer import Scorer
from recsys.signals.taste import Taste
from recsys.tensors.ragged import sum_by


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_layered_cin_matches_a_case_worked_by_hand():
    network = cin.CompressedInteractions(1, 1, [1, 1])
    with torch.no_grad():
        network.mixers[0].copy_(torch.tensor([[[1.0, 2.0], [0.0, -1.0]]]))
        network.mixers[1].copy_(torch.tensor([[[1.0, 1.0]]]))
        network.readouts[0].fill_(1), network.readouts[1].fill_(0.5)
    # With fields a and b, layer 1 is aa + 2ab - bb = (1, 14), and layer 2 is that times a + b = (3, 56).
    assert network(torch.tensor([[[1.0, 3.0], [2.0, 1.0]]])).item() == 15 + 0.5 * 59


@pytest.mark.parametrize(
    ("n_user", "n_item", "widths"), [(1, 1, [3]), (3, 5, [7, 2]), (4, 2, [5, 3, 6]), (12, 12, [128] * 3)]
)
def test_the_folded_cin_equals_the_layered_one(n_user, n_item, widths):
    network = cin.CompressedInteractions(n_user, n_item, widths)
    for readout in network.readouts:
        torch.nn.init.normal_(readout, std=0.1)
    fields = (torch.randn(7, n_user + n_item, 5) / 2).requires_grad_()
    folded = network.fold()
    fast = (cin.user_vectors(folded, fields[:, :n_user]) * cin.item_vectors(folded, fields[:, n_user:])).sum(dim=1)
    plain, wanted = network(fields), [fields, *network.parameters()]
    assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    assert_close(
        torch.autograd.grad(fast.sum(), wanted), torch.autograd.grad(plain.sum(), wanted), atol=1e-4, rtol=1e-4
    )


def test_coaction_matches_a_case_worked_by_hand():
    weights, history = torch.tensor([[0.5, 2.0]]), torch.tensor([[[2.0], [9.0]]])
    result = CoAction(1, 1, 1, orders=2).per_pair(weights, history, torch.tensor([[True, False]]))
    assert result.item() == pytest.approx(2 * (0.761594 + 0.964028))  # tanh(0.5 * 2) and tanh(0.5 * 4)


@pytest.mark.parametrize(("n_users", "n_candidates"), [(1, 1), (3, 7)])
def test_coaction_per_user_equals_per_pair(n_users, n_candidates):
    unit = CoAction(16, 8, 4, orders=3)
    weights = torch.randn(n_users, n_candidates, unit.n_weights, requires_grad=True)
    history, present = torch.randn(n_users, 5, 16) / 2, torch.rand(n_users, 5) < 0.7
    fast = unit.per_user(weights, unit.powers(history, present)).flatten(0, 1)
    plain = unit.per_pair(
        weights.flatten(0, 1), *(part.repeat_interleave(n_candidates, 0) for part in (history, present))
    )
    assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    assert_close(*(torch.autograd.grad(result.sum(), weights) for result in (fast, plain)), atol=1e-4, rtol=1e-4)


def test_gather_dot_equals_its_reference_with_repeated_unsorted_candidates():
    users, items, candidates = torch.randn(47, 123), torch.randn(90, 123), torch.randint(90, (47, 61))
    assert_close(gather_dot(users, items, candidates), plain_gather_dot(users, items, candidates), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("weights", ["trained", "random", "signals alone"])
@pytest.mark.parametrize("users", [[5], [*range(1, 120), 9999]])
@torch.no_grad()
def test_the_served_ranker_equals_its_reference(recommender, weights, users):
    model, engine = recommender.model, recommender.engine
    ranker, items = model.networks.ranker, engine.pipeline.scorer.items
    if weights != "trained":  # large random weights, so that no part can hide behind a small read-out
        ranker = Ranker(
            model.schema.item_features, model.schema.query_features, ranker.shape, model.config.ranker
        ).eval()
        for weight in ranker.parameters():
            weight.normal_(std=0.3)
    if weights == "signals alone":
        ranker.xdeepfm.mute_all_but_signals(ranker.shape.pair_signals)
        for weight in (ranker.xdeepfm.linear, *ranker.xdeepfm.cin.readouts):
            weight.zero_()
    assert weights == "trained" or Scorer(ranker, items, model.config.ranker).needs_fields == (weights == "random")
    queries = engine.queries(inputs.people(model, users))
    retrieved = engine.pipeline.retrieve(queries, engine.request(10, True).eligible)
    requests = engine.pipeline.inputs(retrieved)
    served = Scorer(ranker, items, model.config.ranker)(requests)
    assert (served - requests.base_scores).std() > 1e-3
    assert_close(served, ranker.reference(requests, items), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("users", [[2], [0, 1, 2, 3]])
def test_a_taste_is_the_weighted_mean_of_the_history(users):
    log = EventLog.of_items(torch.tensor([0] * 3 + [2] * 9), torch.randint(20, (12,)), 4).histories(torch.tensor(users))
    taste, vectors, items = Taste.of_events(log, 4), torch.randn(20, 7), torch.randint(20, (len(users), 5))
    means = sum_by(log.user, taste.weights[:, :, None] * vectors[log.item][:, None], len(users))
    plain = torch.nn.functional.softsign(vectors[items] @ means.transpose(1, 2) / 2)
    assert_close(taste.closeness(vectors, items).tensor[:, :, : means.shape[1]], plain)
