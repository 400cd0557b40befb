"""Columns that look like a role, but were not taken for it. Passed over, they would make likes of skips."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.errors import AmbiguousInputError
from recsys.ingest.kinds import Action
from recsys.ingest.numbers import share_of_numbers, to_numbers
from recsys.ingest.order_lines import Owner
from recsys.ingest.roles import ITEM, TIME, USER
from recsys.ingest.tables import Table, present_text, share_matching
from recsys.ingest.times import ANY_DATE
from recsys.ingest.vocabulary import HINTS, action_named, speaks_of, words_of

SAMPLE_ROWS = 20_000
FIXED = 0.95  # a column that follows this closely from the item or the user describes that, and not the event
MOST_TYPES = 50
_EPOCH = r"^[12]\d{9}(\d{3}){0,3}(\.\d+)?$"
_MEANINGS = {
    TIME: "the event's time",
    "event_type": "the type of event",
    "rating": "a rating",
    "label": "whether the item was clicked or liked",
    "weight": "a quantity",
    USER: "the person behind the sessions",
}


def ask_about_columns(
    table: Table, columns: Mapping[str, str], spare: Sequence[str], owners: Mapping[str, Owner]
) -> None:
    """`columns` have a role and `spare` ones have none."""
    rating, fixed = columns.get("rating", ""), {name for name, owner in owners.items() if owner.dependence >= FIXED}
    if "rating" not in table.settings.columns and rating in fixed and owners[rating].role == ITEM:
        raise AmbiguousInputError(
            f"Each item always has the same value in {table.where(rating)}, so it may be the item's own rating.\n"
            f'If so, add --column rating=. If it is what each user gave, add --column "rating={rating}".',
            columns={"rating": ""},
        )
    # A person's id follows from each of their sessions, which stand in for users so far.
    open_to_doubt = [name for name in spare if name not in fixed or (USER not in columns and speaks_of(name, "id"))]
    for role, name, examples in lookalikes(table, columns, open_to_doubt):
        raise AmbiguousInputError(
            f'In {table.name}, "{name}" looks like {_MEANINGS[role]}: it holds {examples}.\n'
            f'To use it, add --column "{role}={name}". To go without, add --column {role}=',
            columns={role: name},
        )


def lookalikes(table: Table, columns: Mapping[str, str], spare: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Roles that nobody has settled, each with a column that could play it and some of its values."""
    rows, samples = np.arange(0, len(table), len(table) // SAMPLE_ROWS + 1), {}
    for name in spare:
        if not pa.types.is_nested(kind := table.columns[name].type) and not pa.types.is_large_binary(kind):
            samples[name] = present_text(table.columns[name].take(rows).combine_chunks()).drop_null()
    samples = {name: text for name, text in samples.items() if pc.count_distinct(text).as_py() > 1}
    says_nothing = not {"event_type", "rating", "label"} & set(columns)
    checks: dict[str, Callable[[str, pa.Array, bool], bool]] = {
        TIME: _could_be_times,
        "event_type": _could_be_types,
        "label": lambda name, text, is_hinted: _could_be_labels(name, text, is_hinted, says_nothing),
        "rating": _could_be_ratings,
        "weight": lambda name, text, is_hinted: is_hinted and share_of_numbers(text) == 1,
        USER: lambda name, text, _: _could_be_people(table, name, columns["session_id"]),
    }
    for role, check in checks.items():
        if role not in table.settings.columns and (role not in columns or _is_meaningless(table, role, columns, rows)):
            hinted = {name for name in samples if words_of(name) & HINTS.get(role, set())}
            for name in sorted(samples, key=lambda name: name not in hinted):
                if check(name, samples[name], name in hinted):
                    yield role, name, ", ".join(f'"{value[:30]}"' for value in pc.unique(samples[name])[:4].to_pylist())
                    break


def _is_meaningless(table: Table, role: str, columns: Mapping[str, str], rows: np.ndarray) -> bool:
    """As with a "status" of "ok" or "active", which was taken for the type."""
    return role == "event_type" and not _known_share(present_text(table.column(columns[role]).take(rows)).drop_null())


def _known_share(text: pa.Array) -> float:
    counts = pc.value_counts(text).to_pylist() if pc.count_distinct(text).as_py() <= MOST_TYPES else []
    return float(
        sum(entry["counts"] for entry in counts if action_named(entry["values"]) != Action.OTHER) / max(len(text), 1)
    )


def _could_be_times(name: str, text: pa.Array, is_hinted: bool) -> bool:
    is_epoch = share_matching(text, _EPOCH) == 1 and (is_hinted or not speaks_of(name, "id"))
    return is_epoch or share_matching(text, ANY_DATE) >= FIXED or (is_hinted and share_matching(text, r"^\d{8,}$") == 1)


def _could_be_types(name: str, text: pa.Array, is_hinted: bool) -> bool:
    return _known_share(text) > (0 if is_hinted else 0.5)


def _could_be_labels(name: str, text: pa.Array, is_hinted: bool, says_nothing: bool) -> bool:
    """A flag under any name could be one, where no other column tells a like from a skip."""
    if share_matching(text, r"(?i)^(-?[01](\.0+)?|true|false|yes|no)$") == 1:
        return is_hinted or (says_nothing and not speaks_of(name, "ordinal"))
    return is_hinted and share_of_numbers(text) == 1 and share_matching(text, r"^0(\.0+)?$") > 0


def _could_be_ratings(name: str, text: pa.Array, is_hinted: bool) -> bool:
    if share_of_numbers(text) < 1:
        return False
    values = np.unique(to_numbers(text, name, "."))
    is_scale = len(values) >= 3 and values[0] >= -1 and values[-1] in (5, 10) and not (2 * values % 1).any()
    is_other = speaks_of(name, "ordinal") or speaks_of(name, "id") or bool(words_of(name) & HINTS["weight"])
    return is_hinted or bool(is_scale and not is_other)


def _could_be_people(table: Table, name: str, sessions: str) -> bool:
    """Each session has one value of it, and many values have several sessions."""
    if not speaks_of(name, "id"):
        return False
    pairs = table.columns.select([sessions, name]).drop_null().group_by([sessions, name]).aggregate([])
    n_sessions, n_values = (pc.count_distinct(values.cast("large_string")).as_py() for values in pairs.columns)
    return bool(n_sessions >= FIXED * len(pairs) and n_sessions / 1000 < n_values < FIXED * n_sessions)
