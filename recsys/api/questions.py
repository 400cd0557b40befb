"""One refusal for all that is unclear about the tables, in place of one for each run."""

from collections.abc import Callable
from textwrap import indent
from typing import Any

from recsys.config import merged
from recsys.errors import AmbiguousInputError, InputError, collecting_notes

MAX_QUESTIONS = 12


def asking_all_at_once[Result](read: Callable[[dict[str, Any]], Result], given: dict[str, Any]) -> Result:
    """`read(given)`. After a question it reads on under a likely answer, but only to find the other questions."""
    try:
        return read(given)
    except AmbiguousInputError as error:
        questions: list[InputError] = [error]
    while isinstance(last := questions[-1], AmbiguousInputError) and len(questions) < MAX_QUESTIONS:
        given = merged(given, {"data": last.assumed})
        try:
            with collecting_notes():
                read(given)
            break
        except InputError as error:
            if str(error) in map(str, questions):
                break
            if "skip_bad_rows" in last.assumed and "skip_bad_rows" in getattr(error, "assumed", {}):
                last.args = (str(last).partition("\n")[0],)  # the later count holds this one
            questions.append(error)
    if len(questions) == 1:
        raise questions[0]
    numbered = (f"{at}. {indent(str(question), '   ').lstrip()}" for at, question in enumerate(questions, start=1))
    raise InputError(
        f"{len(questions)} things must be settled. Each was found by taking a likely answer to those before it.\n"
        + "\n".join(numbered)
    )
