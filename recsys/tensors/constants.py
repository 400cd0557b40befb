"""Small tensors that never change."""

from functools import lru_cache

import torch
from torch import Tensor


@lru_cache(1024)
@torch.inference_mode(False)
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """It is shared, so must not be written to. Making it each time would wait for a GPU."""
    return torch.tensor(values, dtype=dtype, device=device)
