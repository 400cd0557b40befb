"""Dropping the journal's events that every kept version holds, so that no rollback or warm start misses them."""

import pyarrow as pa
import torch
from torch import Tensor

from recsys.api.live import numbered_events, row_numbers
from recsys.bundle.folder import ModelFolder
from recsys.bundle.journal import Journal
from recsys.bundle.loading import load_model
from recsys.data.features import FeatureSet
from recsys.data.stored_events import EventRows
from recsys.errors import RecsysError, RetryableError, note
from recsys.ingest.ids import fingerprints
from recsys.model.model import Model

ROWS_AT_ONCE = 200_000


def tidy_journal(folder: ModelFolder, trained: Model | None) -> None:
    """After a save. Searching the versions' own events is costly, and finds more only after a training."""
    journal, n_unused = Journal(folder.path), 0
    if not journal.exists():
        return
    try:
        generations = folder.generations()
        read_by_all = min(folder.manifest(generation)[0]["facts"]["journal_place"] for generation in generations)
        journal.drop(journal.places(0, journal.count(0, read_by_all)))
        if trained:
            older = [load_model(folder, generation, verify=False) for generation in generations[1:]]
            n_unused = _drop_held(journal, [trained, *older])
    except RecsysError as error:  # the model is saved by now
        note(f"The journal keeps its events: {error}")
    if n_unused:
        note(
            f"The journal holds {n_unused:,} events that this training did not use. They still reach their users' "
            "lists. `recsys update` adds them to the model, and `recsys train --from` learns from them."
        )


def _drop_held(journal: Journal, versions: list[Model]) -> int:
    """Returns how many the first version lacks."""
    held, of_sessions, needed_sessions, after, n_lacking = [], [], [], 0, 0
    while places := journal.places(after, ROWS_AT_ONCE):
        rows = journal.read(after, places[-1])
        if rows is None or len(rows) != len(places):
            raise RetryableError("it changed while it was read.")
        place, after = torch.tensor(places), places[-1]
        session = torch.zeros_like(place)
        if "session_id" in rows.column_names:
            session = fingerprints(rows["session_id"].combine_chunks())
        lacks = torch.stack([_lacks(model, journal, rows, session, place > model.journal_place) for model in versions])
        is_needed, n_lacking = lacks.any(dim=0), n_lacking + int(lacks[0].sum())
        held.append(place[~is_needed])
        of_sessions.append(session[~is_needed])
        needed_sessions.append(session[is_needed & (session != 0)])
    if held:  # a login stays with the anonymous events that it claims
        journal.drop(torch.cat(held)[~torch.isin(torch.cat(of_sessions), torch.cat(needed_sessions))].tolist())
    return n_lacking


def _lacks(model: Model, journal: Journal, rows: pa.Table, session: Tensor, is_unread: Tensor) -> Tensor:
    """[rows]. A plain training has read none, but its export may have had the same events."""
    if not is_unread.any():
        return is_unread
    data, events = model.data, numbered_events(model, journal, rows)
    user = data.logins.attributed(data.users.ids.rows(events.user), events.session, events.order)
    item, nothing = data.items.ids.rows(events.item), FeatureSet().blank(len(events))
    is_held = data.store.holds(EventRows.of(events, user, item, nothing), events.clicked, data.schema.timed)
    is_held &= (item >= 0) & ((user >= 0) | ~events.by_someone)
    lacks = (session != 0) & ~torch.isin(session, data.logins.session)  # for the rows that are only logins
    lacks[row_numbers(events)] = ~is_held
    return lacks & is_unread
