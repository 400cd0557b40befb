"""Ids such as "guest", which would be learnt as one very busy user."""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from recsys.errors import AmbiguousInputError
from recsys.ingest.events import Events
from recsys.ingest.ids import canonical
from recsys.ingest.roles import ITEM, USER
from recsys.ingest.tables import MISSING_WORDS

WORDS = (*MISSING_WORDS, "guest", "anonymous", "anon", "unknown", "undefined", "missing", "(not set)")
NUMBERS = ("0", "-1", "00000000-0000-0000-0000-000000000000")
LEAST_SHARE, LEAST_ROWS = 0.05, 20
# How many times the busiest other id's events it takes. Numbering often starts at 0, with the most popular.
LEADS = dict.fromkeys(WORDS, 1.5) | dict.fromkeys(NUMBERS, 5)


def refuse_placeholders(events: Events, columns: Mapping[str, str], is_real: Callable[[str, pa.Array], bool]) -> None:
    """`is_real` says whether a table or the model vouches for an id, by its role."""
    for role, ids in ((USER, events.user), (ITEM, events.item)):
        if events.table.settings.missing_ids.get(role) == ():
            continue
        text = canonical(ids.dictionary)
        counts = np.bincount(ids.indices.drop_null().to_numpy(), minlength=len(text))
        busy = np.flatnonzero(counts >= max(LEAST_SHARE * len(ids), LEAST_ROWS))
        named = zip(busy, text.take(busy).to_pylist(), strict=True)
        suspects = {at: id for at, id in named if id.lower() in LEADS}
        busiest_other = np.delete(counts, list(suspects)).max(initial=0)
        for at, id in suspects.items():
            if counts[at] > LEADS[id.lower()] * busiest_other and not is_real(role, text[at : at + 1]):
                raise AmbiguousInputError(
                    f'In {events.table.where(columns.get(role) or columns["session_id"])}, "{id}" holds '
                    f"{counts[at] / len(ids):.0%} of the events, and looks like a placeholder.\n"
                    f'If it means "missing", add --missing-id "{role}={id}". In recsys.toml, the setting is '
                    f'missing_ids = {{ {role} = ["{id}"] }} under [data]. If it is a real id, leave that list empty.',
                    missing_ids={role: [*events.table.settings.missing_ids.get(role, ()), id]},
                )
