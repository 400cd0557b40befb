"""Small layers that the towers and the ranker share."""

import torch
from torch import Tensor, nn

from recsys.data.features import Features, FeatureSet
from recsys.tensors.hashing import seeded_rows

SPARSE_ABOVE_ROWS = 40_000


class Dropout(nn.Module):
    """Draws eight mask bytes from each random number, as `nn.Dropout` spends most of a CPU step on its draws."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.levels = round(rate * 256)

    def __call__(self, values: Tensor) -> Tensor:
        if not self.training or not self.levels:
            return values
        words = torch.empty((values.numel() + 7) // 8, dtype=torch.int64, device=values.device)
        noise = words.random_(-(2**63), None).view(torch.uint8)[: values.numel()].view(values.shape)
        kept = noise.to(values.dtype).sub_(self.levels - 1).clamp_(0, 1)
        return values * kept.mul_(256 / (256 - self.levels))


def id_table(n_rows: int, width: int, scale: float) -> nn.Embedding:
    """Row 0 is shared by ids that have none of their own. A large table gets sparse gradients."""
    weight = seeded_rows(n_rows, width, int(torch.randint(2**62, (), device="cpu"))).mul_(scale)
    return nn.Embedding(n_rows, width, sparse=n_rows > SPARSE_ABOVE_ROWS, _weight=weight)


class FieldEmbedding(nn.Module):
    """[rows, fields, width]: one vector for each field of a table's features."""

    def __init__(self, features: FeatureSet, width: int, scale: float, slots: slice | None = None) -> None:
        """With `slots`, those alone are read, as one field."""
        super().__init__()
        self.features, self.slots = features, slots
        self.field_starts = [0] if slots else features.field_starts
        self.table = id_table(features.first_tokens[-1], width, scale)

    def forward(self, features: Features) -> Tensor:
        if self.slots:
            features = features.map(lambda values: values[:, self.slots])
        return features.pooled(self.table.weight, self.field_starts, self.table.sparse)


@torch.no_grad()
def inherit(network: nn.Module, smaller: nn.Module) -> None:
    """Start from the weights of a network with fewer ids and smaller vocabularies."""
    places = {
        f"{name}.table.weight": part.features.tokens_of(old.features)
        for (name, part), old in zip(network.named_modules(), smaller.modules(), strict=True)
        if isinstance(part, FieldEmbedding) and isinstance(old, FieldEmbedding)
    }
    for (name, tensor), old in zip(network.state_dict().items(), smaller.state_dict().values(), strict=True):
        tensor[places.get(name, slice(0, len(old)))] = old.to(tensor.device)
