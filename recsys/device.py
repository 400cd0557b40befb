"""Where the work runs, and in which precision."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from recsys.errors import InputError

CPU = torch.device("cpu")
MAX_WORKERS = 8  # more would queue for the interpreter lock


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


@cache
def keep_freed_memory() -> None:
    """Spare each batch the page faults of memory that the one before gave back to the system.

    glibc keeps up to twice the largest block that it has seen freed, if that is under 32 MB. So show it one.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def in_threads[Part, Done](work: Callable[[Part], Done], parts: Sequence[Part], device: torch.device) -> list[Done]:
    """`work` on each part, in order. On a CPU each core takes whole parts, as short operations divide poorly."""
    cores = torch.get_num_threads()
    workers = min(cores, len(parts), MAX_WORKERS)
    if workers < 2 or device.type != "cpu":
        return [work(part) for part in parts]
    try:
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(cores // workers,)) as pool:
            return list(pool.map(work, parts))
    finally:
        torch.set_num_threads(cores)  # the workers also changed the default for later threads
