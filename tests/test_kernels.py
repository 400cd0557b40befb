"""The Triton kernels against their references: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

KERNEL_CHECK = """
import torch
from recsys.ranking.can import CoAction
from recsys.ranking.can_kernel import fused_coaction
from recsys.ranking.xdeepfm import Sizes, XDeepFM
from recsys.ranking.xdeepfm_kernel import fused_pairs

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
cases = [(CoAction(8, 4, 4, 2), 1, 1, 1, 12), (CoAction(19, 3, 5, 3), 3, 77, 2, 13)]
for unit, n_users, n_candidates, n_units, length in cases:
    table, candidates = torch.randn(50, n_units * unit.n_weights), torch.randint(50, (n_users, n_candidates))
    powers = unit.powers(torch.randn(n_users, n_units, length, unit.inputs) / 2, torch.rand(n_users, 1, length) < 0.8)
    fused, plain = fused_coaction(unit, table, candidates, powers), unit.gathered(table, candidates, powers)
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)

for dnn, n_signals, n_users, n_candidates in [((3, 2), 1, 1, 1), ((70, 19), 45, 3, 31), ((5, 4, 3), 2, 2, 2)]:
    network = XDeepFM(Sizes(3, 4, 5, 2, n_signals), (6, 3), dnn).requires_grad_(False)
    for weight in network.parameters():
        weight.normal_(std=0.3)
    folded = network.fold()
    users = network.users(folded, torch.randn(n_users, 3, 5), torch.randn(n_users, 2))
    pairs = torch.randint(50, (n_users, n_candidates)), torch.randn(n_users, n_candidates, n_signals)
    arguments = users, network.items(folded, torch.randn(50, 4, 5)), *pairs
    torch.testing.assert_close(fused_pairs(network, *arguments), network(*arguments), atol=1e-4, rtol=1e-4)
"""


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_the_kernels_equal_their_references():
    interpreted = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", KERNEL_CHECK], env=os.environ | interpreted, check=True)
