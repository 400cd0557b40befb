"""How far to trust a click ranker's correction of the click rates."""

import torch
from torch import Tensor

PRIOR_PRECISION = 10.0  # around 0, so that a few lucky rows prove little
LEAST_WEIGHT = 0.1
NEWTON_STEPS = 8


def correction_weight(base: Tensor, logits: Tensor, labels: Tensor) -> float:
    """The w, at most 1, with which `base + w * (logits - base)` best predicts these held-out rows."""
    base, correction, weight = base.double(), (logits - base).double(), 0.0
    for _ in range(NEWTON_STEPS):
        chance = torch.sigmoid(base + weight * correction)
        slope = ((labels - chance) * correction).sum() - PRIOR_PRECISION * weight
        curvature = (chance * (1 - chance) * correction.square()).sum() + PRIOR_PRECISION
        weight = min(max(weight + float(slope / curvature), LEAST_WEIGHT), 1.0)
    return weight
