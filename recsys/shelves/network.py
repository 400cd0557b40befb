"""A small network over named signals."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from recsys.tensors.named import Names

WIDTH, LEAST_DEVIATION = 48, 0.05


class SignalNetwork(nn.Module):
    """It adds to a weighted sum of the signals, and starts at zero. So even a tiny log gets lists."""

    mean: Tensor
    scale: Tensor
    bounds: Tensor  # [2, S]: what it has learnt says nothing of signals beyond these

    def __init__(self, names: Names, starting_weights: Mapping[str, float]) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.tensor([starting_weights.get(name, 0.0) for name in names]))
        self.register_buffer("mean", torch.zeros(len(names)))
        self.register_buffer("scale", torch.ones(len(names)))
        self.register_buffer("bounds", torch.zeros(2, len(names)))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            last = nn.Linear(WIDTH // 2, 1)
            self.layers = nn.Sequential(
                nn.Linear(len(names), WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH // 2), nn.SiLU(), last
            )
        for parameter in last.parameters():
            nn.init.zeros_(parameter)

    @property
    def is_trained(self) -> bool:
        return bool(self.mean.any())

    def standardise_by(self, signals: Tensor) -> None:
        deviation, self.mean = torch.std_mean(signals, dim=0, correction=0)
        self.scale, self.bounds = 1 / deviation.clamp(min=LEAST_DEVIATION), torch.stack(signals.aminmax(dim=0))

    def forward(self, signals: Tensor) -> Tensor:
        """[...] from [..., S]."""
        learnt: Tensor = self.layers((signals.clamp(*self.bounds) - self.mean) * self.scale).squeeze(-1)
        return signals @ self.weights + learnt
