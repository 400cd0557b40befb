"""Training in several processes under `torchrun`.

The first rank does all that one process would, and so makes every decision. The others only share its steps: it sends
them a network with its examples, and then each batch's rows.
"""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from recsys.errors import InputError, RetryableError

LONGEST_WAIT = timedelta(days=7)  # for the first rank, which reads and judges alone
_messages: list[Any] = []  # their process group, while there is one

type Loss[Network] = Callable[[Network, Tensor], Tensor]  # a sum over these rows. It can be pickled.


def is_launched_with_others() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def n_ranks() -> int:
    return distributed.get_world_size() if _messages else 1


def is_first() -> bool:
    return not _messages or distributed.get_rank() == 0


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """With the other ranks. The block ends well only if all of them got there."""
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        _messages.append(distributed.new_group(backend="gloo", timeout=LONGEST_WAIT))
        kinds = [device.type] * n_ranks()
        distributed.all_gather_object(kinds, device.type, _messages[0])
        if len(set(kinds)) > 1:
            raise InputError("Only some of the processes have a GPU. Start one per GPU, or add --device cpu.")
        yield
        if is_first():
            send(None)
        distributed.barrier(_messages[0])
        distributed.destroy_process_group()
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error).lower():
            raise
        raise RetryableError("Another process of this training has ended, so nothing was saved. Run again.") from error
    finally:
        _messages.clear()


def send(message: object) -> None:
    """From the first rank to all others."""
    torch.save(message, content := io.BytesIO())
    distributed.broadcast_object_list([content.getvalue()], 0, _messages[0])


def receive(device: torch.device) -> Any:
    content = [b""]
    distributed.broadcast_object_list(content, 0, _messages[0])
    return torch.load(io.BytesIO(content[0]), device, weights_only=False)


class _WithLoss(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, loss: Loss[Any], rows: Tensor) -> Tensor:
        return loss(self.network, rows)


class SharedLoss:
    """Each rank takes some of the rows, and the backward pass leaves all with the whole batch's gradient."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.parallel: nn.Module | None = None

    def __call__(self, loss: Loss[Any], rows: Tensor) -> Tensor:
        self.parallel = self.parallel or self._wrapped(loss, rows[:1])
        own = rows[distributed.get_rank() :: n_ranks()]
        share: Tensor = self.parallel(loss, own if len(own) else rows[:1])
        return share * (n_ranks() if len(own) else 0)  # DDP takes the mean

    def _wrapped(self, loss: Loss[Any], rows: Tensor) -> nn.Module:
        """DDP waits for every weight's gradient, so it must not know of those that have none."""
        loss(self.network, rows).backward()
        unused = [weight for weight in self.network.parameters() if weight.requires_grad and weight.grad is None]
        self.network.zero_grad()
        for weight in unused:
            weight.requires_grad_(False)
        parallel = nn.parallel.DistributedDataParallel(_WithLoss(self.network), init_sync=False)
        for weight in unused:
            weight.requires_grad_(True)
        return parallel
