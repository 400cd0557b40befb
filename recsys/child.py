"""An object that lives in a process of its own. Calls travel over that process's pipes, and it ends when they close."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from recsys.errors import RetryableError


class ChildEndedError(RetryableError):
    pass


def in_child[Made](make: Callable[..., Made], *arguments: Any, niceness: int = 0) -> Made:
    """A stand-in for `make(*arguments)`. Only its methods can be used."""
    return cast(Made, _StandIn(make, arguments, niceness))


class _StandIn:
    def __init__(self, make: Callable[..., Any], arguments: tuple[Any, ...], niceness: int) -> None:
        # Not multiprocessing, which would import the caller's script, and with it torch.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        if niceness and sys.platform != "win32":
            os.setpriority(os.PRIO_PROCESS, self._process.pid, os.nice(0) + niceness)
        self._lock = threading.Lock()
        weakref.finalize(self, _end, self._process)
        self._call(make, *arguments)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, *message: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
                self._process.stdin.flush()
                result, error = pickle.load(self._process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError) as failure:
                raise ChildEndedError(
                    "A helper process was killed, perhaps for lack of memory. Try again."
                ) from failure
        if error:
            raise error
        return result


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    answers, made = os.fdopen(os.dup(1), "wb"), None
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    with suppress(EOFError, BrokenPipeError), answers:
        while True:
            wanted, *arguments = pickle.load(sys.stdin.buffer)
            result, failure = None, None
            try:
                if made is None:
                    made = wanted(*arguments)
                else:
                    result = getattr(made, wanted)(*arguments)
            except Exception as error:
                failure = error
            pickle.dump((result, failure), answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
