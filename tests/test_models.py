"""Each paper's formula against a case worked out by hand, and every setting of the ranker against its reference."""

import math
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from conftest import TINY, slow, train
from torch.testing import assert_close

import recsys
from recsys.api import inputs
from recsys.config import RankerConfig
from recsys.data.features import FeatureSet
from recsys.evaluation.verdict import standing
from recsys.ranking.can import CoAction
from recsys.ranking.coactions import Cartesian, CoActionParts, CoActions, field_pairs
from recsys.ranking.dien import AttentionGatedGru, InterestEvolution
from recsys.ranking.inputs import RankerShape
from recsys.ranking.ranker import Ranker
from recsys.ranking.scorer import Scorer
from recsys.ranking.xdeepfm import Sizes, XDeepFM
from recsys.retrieval.softmax import binary_loss
from recsys.training.objectives import click_loss

PAIRS = (("item_id", "item_id"), ("brand", "item_id"), ("brand", "brand"), ("user.interest", "department"))
EVERYTHING = ("parameters", "combinations", "orders")
SETTINGS = {
    "a deep CIN": {"cin": (3, 4, 2, 3, 2)},
    "the CIN alone": {"dnn": (), "linear": False, "can_orders": 0},
    "the linear part alone": {"dnn": (), "cin": ()},
    "all of CAN": {"can_pairs": PAIRS, "can_orders": 3, "can_biases": True, "can_independence": EVERYTHING},
    "CAN with everything shared": {"can_pairs": PAIRS, "can_biases": True, "can_independence": ()},
    "DIEN and Cartesian": {"can_pairs": PAIRS, "dien": 6, "cartesian": True},
}
NO_FEATURES, SHAPE = FeatureSet(), RankerShape(5, 0, 0, 0)


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def served(recommender):
    engine = recommender.engine
    queries = engine.queries(inputs.people(recommender.model, [*range(1, 40), 9999]))
    with torch.no_grad():
        retrieved = engine.pipeline.retrieve(queries, engine.request(10, True).eligible)
        return engine.pipeline.inputs(retrieved), engine.pipeline.scorer.items


@pytest.mark.parametrize("name", SETTINGS)
@torch.no_grad()
def test_each_setting_is_served_as_its_reference(recommender, served, name):
    model, (requests, items) = recommender.model, served
    config = replace(model.config.ranker, **SETTINGS[name])
    ranker = Ranker(model.schema.item_features, model.schema.query_features, model.networks.ranker.shape, config).eval()
    for weight in ranker.parameters():
        weight.normal_(std=0.2) if weight.requires_grad else None
    assert ranker.xdeepfm.layered == (name == "a deep CIN")
    scores = Scorer(ranker, items, config)(requests)
    assert (scores - requests.base_scores).std() > 1e-3
    assert_close(scores, ranker.reference(requests, items), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [slow(name) if at % 2 else name for at, name in enumerate(SETTINGS)])
def test_each_setting_trains_and_is_saved(shop, tmp_path, name, monkeypatch):
    monkeypatch.setattr("recsys.ranking.coactions.CARTESIAN_ROWS", 4096)
    settings = {
        "tower": {**TINY["tower"], "max_epochs": 1},
        "ranker": {**TINY["ranker"], "max_epochs": 1, **SETTINGS[name]},
    }
    log = shop.events.head(3000).assign(label=lambda rows: rows.index % 4 > 0)
    model = train(log, shop.items, shop.users, settings)
    model.save(tmp_path)
    assert model.model.networks.click_ranker and recsys.load(tmp_path).predict(log).equals(model.predict(log))
    parts = model.model.networks.click_ranker.xdeepfm
    assert parts.linear.any() == SETTINGS[name].get("linear", True)
    assert parts.readout.any() == ("dnn" not in SETTINGS[name])


def test_a_score_does_not_depend_on_who_was_scored_before(recommender, served):
    model, (requests, items) = recommender.model, served
    ranker = deepcopy(model.networks.ranker)
    for weights in ranker.parameters():
        weights.data.normal_(0, 0.3)
    fresh, used = (Scorer(ranker, items, model.config.ranker) for _ in range(2))
    for row in torch.arange(len(requests.candidates)).split(1):
        used(requests.take(row))
    assert torch.equal(fresh(requests), used(requests))


def test_reduced_precision_stays_close(recommender, served):
    model, (requests, items) = recommender.model, served
    exact, reduced = (
        Scorer(model.networks.ranker, items, replace(model.config.ranker, precision=kind))(requests)
        for kind in ("float32", "bfloat16")
    )
    assert 0 < (exact - reduced).abs().max() < 0.05


@torch.no_grad()
def test_xdeepfm_is_the_sum_of_its_three_parts():
    network = XDeepFM(Sizes(1, 1, 1, 0, 0), [1], [1])
    network.linear.copy_(torch.tensor([0.5, 1.0]))
    network.cin.mixers[0].copy_(torch.tensor([[[0.0, 1.0], [0.0, 0.0]]])), network.cin.readouts[0].fill_(2)
    network.first.weight.copy_(torch.tensor([[1.0, -1.0]])), network.first.bias.fill_(4), network.readout.fill_(10)
    user, item, nothing = torch.tensor([[[2.0]]]), torch.tensor([[[3.0]]]), torch.zeros(1, 0)
    # Linear: 1 + 3. CIN: 2 * (2 * 3). DNN: 10 * relu(2 - 3 + 4).
    assert network.reference(user, nothing, item, nothing).item() == 4 + 12 + 30


def coactions(**settings):
    config = RankerConfig(can=(1, 1, 1), **settings)
    return CoActions(field_pairs(NO_FEATURES, NO_FEATURES, config), SHAPE, config)


@pytest.mark.parametrize(
    ("independence", "weights", "biases", "wanted"),
    [
        # One unit, 3 tanh(0.5 x + 1) + 7, is fed x = 2 and its square.
        ((), [0.5, 1, 3], [7], [3 * math.tanh(2) + 7 + 3 * math.tanh(3) + 7]),
        # The square has a unit of its own, 2 tanh(-x) + 5.
        (("orders",), [0.5, 1, 3, -1, 0, 2], [7, 5], [3 * math.tanh(2) + 7, 2 * math.tanh(-4) + 5]),
    ],
)
def test_coaction_with_biases_and_independent_orders(independence, weights, biases, wanted):
    can = coactions(can_biases=True, can_independence=("parameters", *independence))
    fed = can.fed(torch.tensor([2.0, 9.0]).view(1, 2, 1, 1), torch.tensor([[True, False]]), None, None)
    parts = CoActionParts(None, torch.tensor([weights]), torch.tensor([biases]).float())
    assert can(*fed, parts, torch.tensor([[0]]), CoAction.gathered).flatten().tolist() == pytest.approx(
        wanted, abs=1e-5
    )


def test_each_kind_of_independence_adds_its_own_parameters():
    def size(*kinds):
        return sum(
            weight.numel() for weight in coactions(can_pairs=(PAIRS[0],) * 2, can_independence=kinds).parameters()
        )

    # An item has one input and two weights. Without a table of their own, they are read off its 8 main numbers.
    assert [size(), size("parameters"), size(*EVERYTHING[:2]), size(*EVERYTHING)] == [
        8 * 3,
        5 * 3,
        2 * 5 * 3,
        2 * 5 * 5,
    ]


def test_a_cartesian_feature_knows_only_its_own_combination():
    feature = Cartesian(field_pairs(NO_FEATURES, NO_FEATURES, RankerConfig()), 1)
    keys, table = torch.arange(5)[:, None, None].expand(-1, 1, 2), feature.table.weight
    feature(keys, torch.tensor([[1, -1]]), None, torch.tensor([[2]])).sum().backward()
    table.data = table.grad.to_dense()
    crossed = feature(keys, torch.tensor([[1, -1], [2, -1], [3, 1]]), None, torch.tensor([[2, 3], [1, 2], [2, 1]]))
    assert crossed.flatten().tolist() == pytest.approx([1, 0, 0, 0, 0.5**0.5, 0])


@torch.no_grad()
def test_the_attention_gated_gru():
    cell = AttentionGatedGru(1, 1)
    cell.from_input.weight.copy_(torch.tensor([[1.0], [2.0], [3.0]])), cell.from_input.bias.zero_()
    cell.from_state.weight.fill_(0.5), cell.from_state.bias.zero_()
    first = 0.8 * sigmoid(2) * math.tanh(3)
    reset, update = sigmoid(-1 + first / 2), 0.2 * sigmoid(-2 + first / 2)
    second = (1 - update) * first + update * math.tanh(-3 + reset * first / 2)
    states = cell(torch.tensor([[[1.0], [-1.0]]]), torch.tensor([[[0.8, 0.2], [0.8, 0.0], [0.0, 0.0]]]))
    assert states.flatten().tolist() == pytest.approx([second, first, 0], abs=1e-6)


@torch.no_grad()
def test_dien_attends_to_the_candidate_and_predicts_the_next_item():
    dien = InterestEvolution(1, 1)
    for weight in dien.extract.parameters():
        weight.zero_()
    dien.extract.weight_ih_l0[2], dien.as_interest.weight[0] = 1, 2
    # Both gates are a half, so an interest is the mean of the one before and tanh of the item.
    older = math.tanh(1) / 2
    newer = (older + math.tanh(-2)) / 2
    history, present = torch.tensor([[[-2.0], [1.0], [50.0]]]), torch.tensor([[True, True, False]])  # newest first
    share = sigmoid(2 * 3 * (older - newer))
    final = dien.evolve(torch.tensor([[[older], [newer]]]), torch.tensor([[[share, 1 - share]]])).item()
    assert dien(history, present, torch.tensor([[[3.0]]])).flatten().tolist() == pytest.approx(
        [final, 6 * final], abs=1e-6
    )
    loss = -math.log(sigmoid(older * 2 * -2)) - math.log(1 - sigmoid(older * 2 * 0.5))
    assert dien.auxiliary_loss(history, present, torch.full((1, 3, 1), 0.5)).item() == pytest.approx(loss, abs=1e-6)


def test_the_two_binary_losses():
    assert binary_loss(torch.tensor(1.0), torch.tensor(2.0)).item() == pytest.approx(
        -math.log(sigmoid(1) * sigmoid(-2))
    )
    loss = click_loss(
        torch.tensor([[1.0, 2.0, 9.0]]), torch.tensor([[1.0, 0, 0]]), torch.tensor([[False, False, True]])
    )
    assert loss.item() == pytest.approx(-math.log(sigmoid(1) * sigmoid(-2)))


@pytest.mark.slow
def test_the_towers_learn_by_the_classic_loss_too(shop, recommender):
    model = train(shop.events, shop.items, shop.users, {"tower": {**TINY["tower"], "loss": "binary"}})
    assert model.model.record.tower_curve != recommender.model.record.tower_curve
    assert standing(next(result for result in model.verdict.overall if "popularity" in result.recommender)) == "ahead"


def test_a_pair_with_an_unknown_field_is_named(shop):
    with pytest.raises(recsys.InputError, match='Did you mean "brand"'):
        train(shop.events, shop.items, config={"ranker": {"can_pairs": [["brnd", "item_id"]]}})
