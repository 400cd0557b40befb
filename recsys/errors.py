"""Errors that are meant for users. Each kind has its own exit code."""

import errno
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches


class RecsysError(Exception):
    """A problem whose message says what is wrong and what to do next."""

    exit_code = 1


class InputError(RecsysError, ValueError):
    """A file, option or setting is wrong. Running again will not help."""

    exit_code = 2


class AmbiguousInputError(InputError):
    """A table can be read in several ways. Reading can go on with the `assumed` data settings, to find what else is."""

    def __init__(self, message: str, **assumed: object) -> None:
        super().__init__(message)
        self.assumed = assumed


class UnsupportedModelError(InputError):
    """A model is whole, but needs a newer recsys or a plugin."""


class DeniedError(InputError):
    """The account lacks a right. To a server's client, that is no fault of the request."""


class RefusedError(RecsysError):
    """A guard stopped something that looks like an accident."""

    exit_code = 3


class RetryableError(RecsysError):
    """The machine failed, not the input: a full disk, too little memory, or another writer."""

    exit_code = 75  # EX_TEMPFAIL


class RecsysWarning(UserWarning):
    """The result is right, but part of the request matched nothing."""


# PyTorch, FAISS and Python's threads report it as a plain RuntimeError.
_NO_MEMORY = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc", "can't start new thread")
OUT_OF_MEMORY = "The machine or its GPU ran out of memory. Free some, or use less data, and run again."


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether that is its cause, whatever it was reported as."""
    return error is not None and (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY))
        or is_out_of_memory(error.__cause__)
    )


@contextmanager
def reporting_memory() -> Iterator[None]:
    """A lack of memory must not pass for a damaged file, or end in a traceback. It is also a decorator."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise RetryableError(OUT_OF_MEMORY) from error
        raise


_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def note(message: str) -> None:
    """A `RecsysWarning`, unless the caller is collecting them."""
    if (notes := _notes.get()) is None:
        warnings.warn(message, RecsysWarning, stacklevel=2)
    else:
        notes.append(message)


@contextmanager
def collecting_notes() -> Iterator[list[str]]:
    """Unlike `warnings.catch_warnings`, this is safe among threads."""
    token = _notes.set(notes := list[str]())
    try:
        yield notes
    finally:
        _notes.reset(token)


def needs_extra(extra: str, name: str) -> InputError:
    return InputError(f'{name} needs the {extra} extra. In the recsys clone, run: pip install ".[{extra}]"')


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the closest choice, or else lists them."""
    choices = list(choices)
    if close := get_close_matches(word, choices, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."
