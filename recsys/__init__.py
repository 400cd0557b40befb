"""From an event log to a two-stage recommender.

>>> import recsys
>>> recommender = recsys.train("events.parquet", items="items.parquet")
>>> recommender.recommend([7, 12], k=5)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recsys.errors import InputError, RecsysError, RecsysWarning, RefusedError, RetryableError

if TYPE_CHECKING:
    from recsys.api.recommender import Recommender, load
    from recsys.api.training import inspect, train

__all__ = [
    "InputError",
    "Recommender",
    "RecsysError",
    "RecsysWarning",
    "RefusedError",
    "RetryableError",
    "inspect",
    "load",
    "train",
]


def __getattr__(name: str) -> Any:
    # torch takes a second to import, and `recsys --help` must not wait for it.
    if name in __all__:
        return getattr(
            import_module(f"recsys.api.{'training' if name in ('inspect', 'train') else 'recommender'}"), name
        )
    raise AttributeError(f"module 'recsys' has no attribute {name!r}")
