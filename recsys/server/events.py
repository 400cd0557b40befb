"""Storing what is sent to /events and /items."""

import re
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import islice

from recsys.api.posted_items import store_items
from recsys.api.receiving import Row, checked_rows, store_rows
from recsys.api.recommender import Recommender
from recsys.data.erasures import Erasures
from recsys.errors import collecting_notes
from recsys.model.model import Model
from recsys.server.answers import Answer, attempt
from recsys.server.bodies import Event, NewEvents, NewItems

type Checked = tuple[list[Row], list[str]]  # a request's usable rows, and its notes
_PLAIN_TIME = re.compile(r"0000-00-00.*|0{10}|0{13}|")  # with its digits as 0; other forms are read by their company


def store_events(recommender: Recommender, bodies: Sequence[NewEvents]) -> list[Answer | Exception]:
    """One write to the disk serves every request that was waiting."""
    model, journal, erasures = recommender.model, recommender.origin.journal, recommender.origin.erasures()
    assert journal
    together, check = _checked_together(model, erasures, bodies), partial(_checked, model, erasures)
    checked = [together.get(at) or attempt(check, body.events) for at, body in enumerate(bodies)]
    rows = [row for outcome in checked if not isinstance(outcome, Exception) for row in outcome[0]]
    is_new = iter(store_rows(model, journal, rows) if rows else [])

    def answer(body: NewEvents, usable: list[Row], notes: list[str]) -> Answer:
        stored, dropped = sum(islice(is_new, len(usable))), len(body.events) - len(usable)
        return {"stored": stored, "held_already": len(usable) - stored, "dropped": dropped, "notes": notes}

    return [
        outcome if isinstance(outcome, Exception) else answer(body, *outcome)
        for body, outcome in zip(bodies, checked, strict=True)
    ]


def store_new_items(recommender: Recommender, body: NewItems) -> Answer:
    model, journal = recommender.live.current.model, recommender.origin.journal
    assert journal
    added = store_items(model, journal, [item.model_dump() for item in body.items]) if body.items else 0
    return {"stored": len(body.items), "added": added}


def _checked(model: Model, erasures: Erasures, events: Sequence[Event], are_apart: bool = False) -> Checked:
    with collecting_notes() as notes:
        return checked_rows(model, erasures, list(map(vars, events)), are_apart) if events else [], notes


def _checked_together(model: Model, erasures: Erasures, bodies: Sequence[NewEvents]) -> dict[int, Checked]:
    """By their places, requests of one event that were checked with others of the same form, at the cost of one.

    If there is anything to say about a group, it is left out, so that each request hears only of its own event.
    """
    groups: dict[Hashable, dict[int, Event]] = {}
    for at, body in enumerate(bodies):
        if len(body.events) == 1 and (form := _form(body.events[0])):
            groups.setdefault(form, {})[at] = body.events[0]
    done: dict[int, Checked] = {}
    for group in (group for group in groups.values() if len(group) > 1):
        outcome = attempt(partial(_checked, model, erasures, are_apart=True), list(group.values()))
        if not isinstance(outcome, Exception) and len(outcome[0]) == len(group) and not outcome[1]:
            done |= {at: ([row], []) for at, row in zip(group, outcome[0], strict=True)}
    return done


def _form(event: Event) -> Hashable:
    """Its fields and how its time is written; or None where other events could change how it is read."""
    time = re.sub(r"\d", "0", "" if event.timestamp is None else str(event.timestamp))
    given = tuple(name for name, value in vars(event).items() if value is not None)
    return (given, time) if _PLAIN_TIME.fullmatch(time) and not event.context else None
