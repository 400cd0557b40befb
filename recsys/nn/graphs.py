"""A training step is hundreds of small kernels. Launched one by one, they leave a GPU idle most of the time."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

PLAIN_CALLS = 2  # before the recording; they make whatever is made on first use


class Replayed:
    """`work`, which a GPU records as a CUDA graph for inputs of the largest shape, and then replays.

    So it must not wait for the GPU, and whatever changes between calls must be in tensors that stay where they are.
    """

    def __init__(self, work: Callable[[Tensor], None]) -> None:
        self.work, self.n_calls = work, 0
        self.input: Tensor | None = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, given: Tensor) -> None:
        if given.is_cuda and (self.input is None or len(given) > len(self.input)):
            self.input, self.graph, self.n_calls = torch.empty_like(given), None, 0
        if self.input is None or given.shape != self.input.shape:
            self.work(given)
            return
        self.input.copy_(given)
        self.n_calls += 1
        if self.n_calls <= PLAIN_CALLS:
            _warm_up(self.work, self.input)
            return
        self.graph = self.graph or _record(self.work, self.input)
        self.graph.replay()


def _warm_up(work: Callable[[Tensor], None], given: Tensor) -> None:
    """On the stream that will record, as libraries keep a workspace for each."""
    usual, stream = torch.cuda.current_stream(given.device), _recording_stream(given.device)
    stream.wait_stream(usual)
    with torch.cuda.stream(stream):
        work(given)
    usual.wait_stream(stream)


def _record(work: Callable[[Tensor], None], given: Tensor) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), _recording_stream(given.device)
    with torch.cuda.device(given.device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        work(given)
    return graph


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
