"""Storing what is sent to /events."""

from collections.abc import Sequence
from itertools import islice

from recsys.api.receiving import checked_rows, store_rows
from recsys.api.recommender import Recommender
from recsys.errors import collecting_notes
from recsys.server.answers import Answer, attempt
from recsys.server.bodies import NewEvents


def store_events(recommender: Recommender, bodies: Sequence[NewEvents]) -> list[Answer | Exception]:
    """One write to the disk serves every request that was waiting."""
    model, journal, erasures = recommender.model, recommender.origin.journal, recommender.origin.erasures()
    assert journal

    def check(body: NewEvents) -> tuple[list[dict[str, str]], list[str]]:
        with collecting_notes() as notes:
            return checked_rows(model, erasures, list(map(vars, body.events))) if body.events else [], notes

    checked = [attempt(check, body) for body in bodies]
    rows = [row for outcome in checked if not isinstance(outcome, Exception) for row in outcome[0]]
    is_new = iter(store_rows(model, journal, rows) if rows else [])

    def answer(body: NewEvents, usable: list[dict[str, str]], notes: list[str]) -> Answer:
        stored, dropped = sum(islice(is_new, len(usable))), len(body.events) - len(usable)
        return {"stored": stored, "held_already": len(usable) - stored, "dropped": dropped, "notes": notes}

    return [
        outcome if isinstance(outcome, Exception) else answer(body, *outcome)
        for body, outcome in zip(bodies, checked, strict=True)
    ]
