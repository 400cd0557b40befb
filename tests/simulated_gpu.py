"""A stand-in for a CUDA GPU. It computes on the CPU, but refuses what CUDA refuses, and notes each wait for it."""

import sys
import threading
import traceback
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import count, islice
from unittest import mock

import torch
from torch.optim.adamw import adamw
from torch.overrides import TorchFunctionMode

from recsys.nn.graphs import PLAIN_CALLS

GPU = torch.device("cuda", 0)
CACHED = type(cache(int))
INDEXING = ("__getitem__", "__setitem__")
NEED_A_RESULT = {
    *("item", "tolist", "__int__", "__float__", "__bool__", "__index__", "equal"),
    *("nonzero", "unique", "unique_consecutive", "masked_select", "bincount", "isin", "coalesce", "linalg_eigh"),
}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage() if tensor.layout == torch.strided else tensor, "on_gpu", False)


def put_on_gpu(result):
    for tensor in tensors_in(result):
        (tensor.untyped_storage() if tensor.layout == torch.strided else tensor).on_gpu = True
    return result


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def names_a_gpu(device):
    return torch.device(device).type == "cuda"


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []  # the lines of recsys at which the host would wait for the GPU
        self.n_calls = self.n_replayed = 0  # operations on the GPU, and calls that a CUDA graph would replay
        self.waits_in_replays = set()

    def replayed(self, work):
        calls = count()

        def noting_waits(rows):
            before = len(self.waits)
            work(rows)
            if next(calls) >= PLAIN_CALLS:
                self.n_replayed += 1
                self.waits_in_replays.update(self.waits[before:])

        return noting_waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        attribute = function.__self__.__name__ if name in ("__get__", "__set__") else None
        if name in ("to", "cpu"):
            return self._moved(function, *args, **kwargs)
        given = tensors_in((*args, *kwargs.values()))
        on_gpu = any(map(is_on_gpu, given))
        if on_gpu and attribute in ("device", "is_cuda", "is_cpu"):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[attribute]
        if kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = names_a_gpu(kwargs["device"]), "cpu"
        elif on_gpu and not attribute and name not in ("copy_", "_has_compatible_shallow_copy_type", "_parse_to"):
            self._check(name, args, kwargs, given)
        if on_gpu and name in ("tensor", "new_tensor"):
            self._wait()
        if name == "_parse_to":
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        self.n_calls += on_gpu and not attribute
        return put_on_gpu(result) if on_gpu and name != "copy_" else result

    def _moved(self, function, tensor, *args, **kwargs):
        device, dtype, *_ = ("cpu", None) if function.__name__ == "cpu" else torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = is_on_gpu(tensor) if device is None else names_a_gpu(device)
        if crosses := to_gpu != is_on_gpu(tensor):
            self._wait()
        result = tensor.to(dtype or tensor.dtype, copy=crosses)
        return put_on_gpu(result) if to_gpu else result

    def _check(self, name, args, kwargs, given):
        if name in ("numpy", "__array__"):
            raise TypeError("a tensor on the GPU cannot become a NumPy array")
        on_cpu = [tensor for tensor in given if not is_on_gpu(tensor) and tensor.dim()]
        is_index = name in INDEXING and is_on_gpu(args[0])  # which CUDA copies over
        if on_cpu and not is_index:
            raise RuntimeError(f"{name} got tensors on both the GPU and the CPU")
        by_mask = is_index and any(index.dtype == torch.bool for index in tensors_in(args[1]))
        if name in NEED_A_RESULT or on_cpu or by_mask or (name == "repeat_interleave" and _is_unsized(args, kwargs)):
            self._wait()
        if name == "matmul" and args[0].layout == torch.sparse_csr:
            matrix = args[0]
            cells = torch.repeat_interleave(matrix.crow_indices().diff()) * matrix.shape[1] + matrix.col_indices()
            if not (cells.diff() > 0).all():
                raise RuntimeError("cuSPARSE takes each cell once, in order")

    def _wait(self):
        frames = ((frame.f_globals["__name__"], line) for frame, line in traceback.walk_stack(sys._getframe()))
        self.waits.append(" < ".join(islice((f"{name}:{line}" for name, line in frames if "recsys." in name), 3)))


def _is_unsized(args, kwargs):
    return isinstance(args[-1], torch.Tensor) and "output_size" not in kwargs


@contextmanager
def simulated_gpu():
    gpu, run = SimulatedGpu(), threading.Thread.run
    with (
        _own_caches(),
        mock.patch("recsys.device.problem_with_gpu", return_value=None),
        mock.patch("recsys.device.free_memory", return_value=2**30),
        mock.patch("recsys.nn.optimiser.Replayed", gpu.replayed),
        mock.patch("torch.cuda.is_bf16_supported", return_value=False),
        mock.patch("torch.nn.RNNBase.flatten_parameters"),
        mock.patch("recsys.nn.optimiser.adamw", _unwatched_adamw),
        mock.patch("torch.random.fork_rng", lambda devices: nullcontext()),
        mock.patch("threading.Thread.run", lambda thread: _within(gpu, run, thread)),
        gpu,
    ):
        yield gpu


@contextmanager
def _own_caches():
    """Small tensors are cached by device, and a real GPU has the same name as this one."""

    def clear():
        for module in [module for name, module in sys.modules.items() if name.startswith("recsys.")]:
            for value in vars(module).values():
                if isinstance(value, CACHED):
                    value.cache_clear()

    clear()
    try:
        yield
    finally:
        clear()


def _unwatched_adamw(*args, **kwargs):
    """It groups tensors by their real device."""
    with torch._C.DisableTorchFunction():
        adamw(*args, **kwargs)


def _within(mode, run, thread):
    with mode:
        run(thread)
