"""CAN's co-action unit: the candidate supplies the weights of a small network, which reads the history."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from recsys.tensors.ragged import lookup


@dataclass(frozen=True)
class CoAction:
    """The network is inputs -> hidden (tanh) -> outputs, summed over the history and its powers."""

    inputs: int
    hidden: int
    outputs: int
    orders: int

    @property
    def n_weights(self) -> int:
        return self.hidden * (self.inputs + self.outputs)

    def per_pair(self, weights: Tensor, history: Tensor, present: Tensor) -> Tensor:
        """The reference: [R, outputs] from weights [R, n_weights], history [R, H, inputs] and present [R, H]."""
        first, second = self._layers(weights)
        total = weights.new_zeros(len(weights), self.outputs)
        for order in range(1, self.orders + 1):
            hidden = torch.tanh(history**order @ first.transpose(1, 2))
            total = total + ((hidden @ second) * present[:, :, None]).sum(dim=1)
        return total

    def powers(self, history: Tensor, present: Tensor) -> Tensor:
        """[B, orders * H, inputs], once per user. An absent item is zero, and so is its tanh: no mask is needed."""
        history = history * present.unsqueeze(-1)
        return torch.cat([history, *(history**order for order in range(2, self.orders + 1))], dim=-2)

    def per_user(self, weights: Tensor, powers: Tensor) -> Tensor:
        """[B, C, outputs] from weights [B, C, n_weights], with one matrix product for all of a user's candidates.

        B may be several axes, here and in `powers`.
        """
        first, second = self._layers(weights)
        # tanh(x) = 2 sigmoid(2x) - 1, and a CPU's sigmoid is up to ten times faster.
        halves = ((2 * powers) @ first.flatten(-3, -2).transpose(-1, -2)).sigmoid_()  # [B, orders * H, C * hidden]
        hidden = 2 * halves.sum(dim=-2) - powers.shape[-2]
        # The second layer is linear, so it comes after the sum. It is two products, as a CPU is slow over short axes.
        repeating, summing = _repeating_and_summing(self.hidden, self.outputs, weights.device)
        return (hidden.view(first.shape[:-1]) @ repeating * second.flatten(-2)) @ summing

    def gathered(self, table: Tensor, candidates: Tensor, powers: Tensor) -> Tensor:
        """[B, C, U * outputs] for U units, from weights [N, U * n_weights] and powers [B, U, orders * H, inputs]."""
        weights = lookup(table, candidates).unflatten(2, (powers.shape[1], -1)).transpose(1, 2)
        return self.per_user(weights, powers).transpose(1, 2).flatten(2)

    def _layers(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        first, second = weights.split_with_sizes([self.hidden * self.inputs, self.hidden * self.outputs], dim=-1)
        return first.unflatten(-1, (self.hidden, self.inputs)), second.unflatten(-1, (self.hidden, self.outputs))


@cache
@torch.inference_mode(False)
def _repeating_and_summing(hidden: int, outputs: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """[hidden, hidden * outputs] and [hidden * outputs, outputs], of ones and zeros."""
    repeating = torch.eye(hidden, device=device).repeat_interleave(outputs, dim=1)
    return repeating, torch.eye(outputs, device=device).repeat(hidden, 1)
