"""AdamW over dense and sparse parameters, with a running average of the weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from recsys.nn import ranks
from recsys.nn.graphs import Replayed
from recsys.nn.ranks import Loss
from recsys.tensors.ragged import lookup

WARM_UP_STEPS = 20
AVERAGED_WEIGHTS_PER_STEP = 1_000_000
BETAS, EPSILON = (0.9, 0.98), 1e-8
# Momentum spreads a lone gradient over the steps that follow. In sum it moves a weight this many undamped steps.
MOMENTUM_SUM = (1 - BETAS[0]) / (1 - BETAS[0] / math.sqrt(BETAS[1]))

type Step = Callable[[Tensor], None]  # learns from the batch with these rows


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


class DenseAdamW:
    """torch's fused AdamW, without its `Optimizer`, which asks after the GPU at every step even on a CPU."""

    def __init__(self, weights: list[Tensor], decay: float) -> None:
        self.weights, self.decay = weights, decay
        self.states = [(torch.zeros_like(weight), torch.zeros_like(weight), weight.new_zeros(())) for weight in weights]

    @torch.no_grad()
    def step(self, learning_rate: Tensor) -> None:
        pairs = zip(self.weights, self.states, strict=True)
        if not (used := [(weight, weight.grad, *state) for weight, state in pairs if weight.grad is not None]):
            return
        weights, gradients, means, squares, steps = map(list, zip(*used, strict=True))
        adamw(
            weights,
            gradients,
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=learning_rate,
            weight_decay=self.decay,
            eps=EPSILON,
            maximize=False,
        )
        for weight in weights:
            weight.grad = None


class Optimiser[Network: nn.Module]:
    def __init__(self, network: Network, learning_rate: float, decay: Mapping[str, float], memory: float) -> None:
        """`decay` is weight decay by the start of a parameter's name. `memory` is the average's span, in steps."""
        self.network, self.learning_rate, self.memory = network, learning_rate, memory
        self._average = deepcopy(network).eval().requires_grad_(False)
        self.steps = self._averaged_steps = 0
        first = next(network.parameters())
        self.rate = first.new_zeros((), dtype=torch.float32 if first.is_cuda else torch.float64)  # of this step
        embeddings = [part for part in network.modules() if isinstance(part, nn.Embedding)]
        for part in embeddings:  # a GPU goes through a whole table sooner than it finds the rows with a gradient
            part.sparse &= not first.is_cuda
        groups: dict[float, list[Tensor]] = {}
        self.sparse: list[SparseAdamW] = []
        for name, weight in network.named_parameters():
            rate = next((rate for start, rate in decay.items() if name.startswith(start)), 0.0)
            if any(weight is part.weight and part.sparse for part in embeddings):
                self.sparse.append(SparseAdamW(weight, rate))
            else:
                groups.setdefault(rate if weight.dim() > 1 else 0.0, []).append(weight)
        self.dense = [DenseAdamW(weights, rate) for rate, weights in groups.items()]
        # Averaging reads every weight, so large networks do it less often.
        self.interval = 1 + sum(weight.numel() for weight in network.parameters()) // AVERAGED_WEIGHTS_PER_STEP

    @property
    def average(self) -> Network:
        """The network to use, as of the last step. It is smoother than any one step's, so no schedule is needed."""
        if self.steps > self._averaged_steps:
            self._update_average()
        return self._average

    def steppers(self, losses: Sequence[Loss[Network]]) -> list[Step]:
        """One for each loss, which must suit `Replayed`. They hold until the next call."""
        if ranks.n_ranks() == 1:
            return [
                partial(self._step, Replayed(partial(self._descend, partial(loss, self.network)))) for loss in losses
            ]
        if ranks.is_first():
            ranks.send(_Job(self, losses, int(torch.randint(2**62, ()))))
        shared = ranks.SharedLoss(self.network)

        def step(at: int, rows: Tensor) -> None:
            if ranks.is_first():
                ranks.send((at, rows.clone()))  # a view would bring all that it is a part of
            self._step(partial(self._descend, partial(shared, losses[at])), rows)

        return [partial(step, at) for at in range(len(losses))]

    def _descend(self, loss_of: Callable[[Tensor], Tensor], rows: Tensor) -> None:
        loss_of(rows).backward()
        for solver in self.dense:
            solver.step(self.rate)

    def _step(self, descend: Step, rows: Tensor) -> None:
        self.steps += 1
        self.rate.fill_(rate := self.learning_rate * min(self.steps / WARM_UP_STEPS, 1))
        descend(rows)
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


@dataclass(frozen=True)
class _Job:
    optimiser: Optimiser[Any]
    losses: Sequence[Loss[Any]]
    seed: int


def share_steps(device: torch.device) -> None:
    """All that a rank other than the first does."""
    steppers: list[Step] = []
    while (message := ranks.receive(device)) is not None:
        if isinstance(message, _Job):
            torch.manual_seed(message.seed + torch.distributed.get_rank())
            steppers = message.optimiser.steppers(message.losses)
        else:
            at, rows = message
            steppers[at](rows)
