"""Where the work runs, and in which precision."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from recsys.errors import InputError, note

CPU = torch.device("cpu")
MAX_WORKERS = 8  # more would queue for the interpreter lock
GPU_SHARE, GPU_BATCH_BYTES = 0.25, 2**32  # of its free memory, for one batch; and more than this gains nothing


def pick_device(name: str = "auto", is_large: bool = True) -> torch.device:
    """For "auto", the first GPU if that works and the job `is_large` enough to repay starting it. Else the CPU."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d{1,2}))?", name)):
        raise InputError(f'There is no device "{name}". Choose from: auto, cpu, cuda, or a number as in cuda:1.')
    if name == "cpu" or (name == "auto" and not is_large):
        return CPU
    own_gpu = os.environ.get("LOCAL_RANK", 0) if "TORCHELASTIC_RUN_ID" in os.environ else 0
    device = torch.device("cuda", int(match[1] or own_gpu))
    if not (problem := problem_with_gpu(device)):
        return device
    if name != "auto":
        raise InputError(f"{problem}\nUse --device auto or --device cpu.")
    if torch.cuda.is_available():
        note(f"{problem} The CPU is used.")
    return CPU


def problem_with_gpu(device: torch.device) -> str | None:
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA GPU on this machine."
    if device.index >= (count := torch.cuda.device_count()):
        return f"There is no {device}. The GPUs are numbered from 0 to {count - 1}."
    try:  # a card that is too old for this PyTorch, full or taken is still listed
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        return f"PyTorch cannot use {device}: {str(error).splitlines()[0].rstrip('.')}."
    return None


def free_memory(gpu: torch.device) -> int:
    """In bytes, with what torch holds for later use."""
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def at_once(on_a_cpu: int, device: torch.device, megabytes: int = 128) -> int:
    """A batch's size. A CPU's takes up to `megabytes`, and a GPU's is as many times that as its memory allows."""
    if device.type == "cpu":
        return on_a_cpu
    return on_a_cpu * max(int(min(GPU_SHARE * free_memory(device), GPU_BATCH_BYTES)) // (megabytes << 20), 1)


def fits_beside_batches(n_bytes: int, device: torch.device) -> bool:
    """Whether a table of that size may be kept there, if it could be done without."""
    return device.type == "cpu" or n_bytes <= GPU_SHARE * free_memory(device)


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
