"""Errors that are meant for users. Each kind has its own exit code."""

from collections.abc import Iterable
from difflib import get_close_matches


class RecsysError(Exception):
    """A problem whose message says what is wrong and what to do next."""

    exit_code = 1


class InputError(RecsysError, ValueError):
    """A file, option or setting is wrong. Running again will not help."""

    exit_code = 2


class RefusedError(RecsysError):
    """A guard stopped something that looks like an accident."""

    exit_code = 3


class RetryableError(RecsysError):
    """The machine failed, not the input: a full disk, or another writer."""

    exit_code = 75  # EX_TEMPFAIL


class RecsysWarning(UserWarning):
    """The result is right, but part of the request matched nothing."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the closest choice, or else lists them."""
    choices = list(choices)
    if close := get_close_matches(word, choices, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."
