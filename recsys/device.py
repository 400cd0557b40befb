"""Where the work runs, and in which precision."""

import torch

from recsys.errors import InputError

CPU = torch.device("cpu")


def pick_device(name: str = "auto") -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f'There is no device "{name}". Choose from: auto, cpu, cuda.')
    if name == "cpu":
        return CPU
    if torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise InputError("PyTorch finds no CUDA GPU on this machine. Use --device auto or --device cpu.")
    return CPU


def training_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
