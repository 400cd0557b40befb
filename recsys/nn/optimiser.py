"""AdamW over dense and sparse parameters, with a running average of the weights."""

import math
from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor, nn

from recsys.tensors.ragged import lookup

WARM_UP_STEPS = 20
AVERAGED_WEIGHTS_PER_STEP = 1_000_000
BETAS, EPSILON = (0.9, 0.98), 1e-8
# Momentum spreads a lone gradient over the steps that follow. In sum it moves a weight this many undamped steps.
MOMENTUM_SUM = (1 - BETAS[0]) / (1 - BETAS[0] / math.sqrt(BETAS[1]))


class SparseAdamW:
    """What AdamW does to a large table, at the cost of the rows that have a gradient.

    A row catches up on the decay of its weights and of its second moment when it is next touched. torch's
    SparseAdam does neither: its tables overfit, and a rare row learns at a tenth of the dense rate.
    """

    def __init__(self, table: Tensor, decay: float) -> None:
        self.table, self.decay = table, decay
        self.squares = torch.zeros_like(table)
        self.last_step = table.new_zeros(len(table), dtype=torch.long)
        self.log_shrinkage = 0.0  # of a row that has never had a gradient
        self.applied = table.new_zeros(len(table), dtype=torch.float64)  # the part of that which each row has had

    @torch.no_grad()
    def step(self, step: int, learning_rate: float) -> None:
        if self.table.grad is None:
            return
        self.log_shrinkage += math.log1p(-min(learning_rate * self.decay, 0.99))
        summed, self.table.grad = self.table.grad.coalesce(), None
        rows, gradient = summed.indices()[0], summed.values()
        fading = BETAS[1] ** (step - lookup(self.last_step, rows))
        squares = lookup(self.squares, rows).mul_(fading[:, None]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        self.squares.index_copy_(0, rows, squares)
        self.last_step.index_fill_(0, rows, step)

        weights = lookup(self.table, rows).mul_(self._due(lookup(self.applied, rows)))
        scale = squares.div_(1 - BETAS[1] ** step).sqrt_().add_(EPSILON)
        self.table.index_copy_(0, rows, weights.addcdiv_(gradient, scale, value=-learning_rate * MOMENTUM_SUM))
        self.applied.index_fill_(0, rows, self.log_shrinkage)

    @torch.no_grad()
    def decay_every_row(self) -> None:
        self.table.mul_(self._due(self.applied))
        self.applied.fill_(self.log_shrinkage)

    def _due(self, applied: Tensor) -> Tensor:
        return (self.log_shrinkage - applied).exp_().to(self.table.dtype)[:, None]


class Optimiser[Network: nn.Module]:
    def __init__(self, network: Network, learning_rate: float, decay: Mapping[str, float], memory: float) -> None:
        """`decay` is weight decay by the start of a parameter's name. `memory` is the average's span, in steps."""
        self.network, self.learning_rate, self.memory = network, learning_rate, memory
        self._average = deepcopy(network).eval().requires_grad_(False)
        self.steps = self._averaged_steps = 0
        tables = [part.weight for part in network.modules() if isinstance(part, nn.Embedding) and part.sparse]
        groups: dict[float, list[Tensor]] = {}
        self.sparse: list[SparseAdamW] = []
        for name, weight in network.named_parameters():
            rate = next((rate for start, rate in decay.items() if name.startswith(start)), 0.0)
            if any(weight is table for table in tables):
                self.sparse.append(SparseAdamW(weight, rate))
            else:
                groups.setdefault(rate if weight.dim() > 1 else 0.0, []).append(weight)
        dense = [{"params": weights, "weight_decay": rate} for rate, weights in groups.items()]
        self.dense = torch.optim.AdamW(dense, betas=BETAS, eps=EPSILON, fused=True)
        # Averaging reads every weight, so large networks do it less often.
        self.interval = 1 + sum(weight.numel() for weight in network.parameters()) // AVERAGED_WEIGHTS_PER_STEP

    @property
    def average(self) -> Network:
        """The network to use, as of the last step. It is smoother than any one step's, so no schedule is needed."""
        if self.steps > self._averaged_steps:
            self._update_average()
        return self._average

    def step(self, loss: Tensor) -> None:
        loss.backward()
        self.steps += 1
        rate = self.learning_rate * min(self.steps / WARM_UP_STEPS, 1)
        for group in self.dense.param_groups:
            group["lr"] = rate
        self.dense.step()
        self.dense.zero_grad()
        for solver in self.sparse:
            solver.step(self.steps, rate)
        if self.steps - self._averaged_steps >= self.interval:
            self._update_average()

    @torch.no_grad()
    def _update_average(self) -> None:
        for solver in self.sparse:
            solver.decay_every_row()
        share = min((self.steps - self._averaged_steps) / min(self.memory, 1 + self.steps / 4), 1)
        torch._foreach_lerp_(list(self._average.parameters()), list(self.network.parameters()), share)
        self._averaged_steps = self.steps
