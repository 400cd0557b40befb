"""A large table must learn as a small one does, and the served average must hold the last step."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from recsys.nn.optimiser import Optimiser


def network(sparse):
    torch.manual_seed(0)
    return nn.ModuleDict({"table": nn.Embedding(400, 4, sparse=sparse), "other": nn.Linear(1, 1)})


def fitted(sparse, decay, interval, steps=600):
    """Rows 0 to 9 are in every batch, rows up to 299 come now and then, and the rest never."""
    optimiser = Optimiser(network(sparse), 0.01, {"table": decay}, memory=100)
    optimiser.interval, targets = interval, 3 * torch.randn(400, 4)
    step = optimiser.steppers([lambda network, rows: (network["table"](rows) - targets[rows]).square().sum()])[0]
    for _ in range(steps):
        step(torch.cat([torch.arange(10), torch.randint(10, 300, (4,))]))
    return optimiser.average["table"].weight


@pytest.mark.parametrize("decay", [0.0, 0.3, 2.0])
@pytest.mark.parametrize("interval", [1, 7])
def test_a_sparse_table_learns_and_decays_as_a_dense_one(decay, interval):
    dense, sparse, start = fitted(False, decay, interval), fitted(True, decay, interval), network(False)["table"].weight
    assert_close(sparse[300:], dense[300:], atol=1e-5, rtol=1e-3)
    assert (sparse[300:].norm() < 0.5 * start[300:].norm()) == (decay > 0)
    for rows in (slice(0, 10), slice(10, 300)):
        assert (sparse[rows] - dense[rows]).norm() < 0.2 * dense[rows].norm()
        assert (sparse[rows] - dense[rows]).norm() < 0.2 * (start[rows] - dense[rows]).norm()


def shrink_five_rows(optimiser):
    optimiser.steppers([lambda network, rows: network["table"](rows).sum()])[0](torch.arange(5))


def test_the_average_of_a_short_run_is_not_the_random_start():
    optimiser = Optimiser(network(True), 0.01, {}, memory=100)
    optimiser.interval = 50  # as for a network of fifty million weights
    for _ in range(10):
        shrink_five_rows(optimiser)
    assert not torch.equal(optimiser.network["table"].weight, network(True)["table"].weight)
    assert_close(optimiser.average["table"].weight, optimiser.network["table"].weight)


def test_a_checkpoint_trains_its_own_tables():
    first = Optimiser(network(True), 0.01, {"table": 1.0}, memory=100)
    second = deepcopy(first)
    shrink_five_rows(second)
    assert torch.equal(first.average["table"].weight, network(True)["table"].weight)
    assert not torch.equal(second.average["table"].weight, first.average["table"].weight)
