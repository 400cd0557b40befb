"""Adam over dense and sparse parameters, with a running average of the weights."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)
WARM_UP_STEPS = 20
AVERAGED_WEIGHTS_PER_STEP = 1_000_000


class Optimiser(Generic[Network]):
    """`average` is the network to use: it is smoother than any one step's, so no schedule is needed."""

    def __init__(self, network: Network, learning_rate: float, decay: Mapping[str, float], memory: float) -> None:
        """`decay` is weight decay by the start of a parameter's name. `memory` is the average's span, in steps."""
        self.network, self.learning_rate, self.memory = network, learning_rate, memory
        self.average = deepcopy(network).eval().requires_grad_(False)
        self.steps = 0
        tables = [part.weight for part in network.modules() if isinstance(part, nn.Embedding) and part.sparse]
        groups: dict[float, list[Tensor]] = {}
        for name, weight in network.named_parameters():
            if not any(weight is table for table in tables):
                rate = next((rate for start, rate in decay.items() if name.startswith(start)), 0.0)
                groups.setdefault(rate if weight.dim() > 1 else 0.0, []).append(weight)
        dense = [{"params": weights, "weight_decay": rate} for rate, weights in groups.items()]
        self.solvers: list[torch.optim.Optimizer] = [torch.optim.AdamW(dense, betas=(0.9, 0.98), fused=True)]
        if tables:
            self.solvers.append(torch.optim.SparseAdam(tables, betas=(0.9, 0.98)))
        # Averaging reads every weight, so large networks do it less often.
        self.interval = 1 + sum(weight.numel() for weight in network.parameters()) // AVERAGED_WEIGHTS_PER_STEP

    def step(self, loss: Tensor) -> None:
        loss.backward()
        self.steps += 1
        for solver in self.solvers:
            for group in solver.param_groups:
                group["lr"] = self.learning_rate * min(self.steps / WARM_UP_STEPS, 1)
            solver.step()
            solver.zero_grad()
        if self.steps % self.interval == 0:
            share = min(self.interval / min(self.memory, 1 + self.steps / 4), 1)
            with torch.no_grad():
                torch._foreach_lerp_(list(self.average.parameters()), list(self.network.parameters()), share)
