"""`recsys train` as one of the processes that `torchrun` started."""

from collections.abc import Callable

from recsys.api.recommender import Recommender
from recsys.device import pick_device
from recsys.errors import InputError
from recsys.nn import ranks
from recsys.nn.optimiser import share_steps


def with_other_ranks(train: Callable[[], Recommender], device: str) -> Recommender | None:
    """`train()`, in the first process or the only one. Any other helps it, and gets None."""
    if not ranks.is_launched_with_others():
        return train()
    if ":" in device:
        raise InputError("Under torchrun, each process takes its own GPU. Use --device cuda, and CUDA_VISIBLE_DEVICES.")
    with ranks.joined(target := pick_device(device)):
        if ranks.is_first():
            return train()
        share_steps(target)
    return None
