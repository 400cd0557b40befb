"""Finding the item and customer columns that an export repeats on every row."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.ingest.events import Events
from recsys.ingest.ids import fingerprints
from recsys.ingest.kinds import is_kind
from recsys.ingest.numbers import to_numbers
from recsys.ingest.roles import ITEM, USER
from recsys.ingest.tables import is_list, present_text
from recsys.ingest.vocabulary import speaks_of
from recsys.tensors.hashing import mixed
from recsys.tensors.ragged import true_at

LEAST_DEPENDENCE = 0.5  # a price changes now and then
LEAST_PAIRS = 5
SAMPLE_ROWS = 300_000


class Owner(NamedTuple):
    role: str  # ITEM or USER
    dependence: float


def column_owners(events: Events, names: Sequence[str], user: Tensor, item: Tensor) -> dict[str, Owner]:
    """For each column whose value mostly follows from one of the ids."""
    step, found = len(events) // SAMPLE_ROWS + 1, {}
    time = events.order
    # Rows of one order share its number and its address, so only different visits are compared.
    samples = {}
    for role, key in ((ITEM, item), (USER, user)):
        rows = true_at((user >= 0) & (key % step == 0))
        rows = rows[mixed(time[rows], user[rows], item[rows]).argsort()]
        rows = rows[key[rows].argsort(stable=True)]
        first, second = rows[:-1], rows[1:]
        differ = (time[first] != time[second]) if role == USER else (user[first] != user[second])
        wanted = (key[first] == key[second]) & differ
        samples[role] = first[wanted], second[wanted]
    for name in names:
        if not pa.types.is_nested((values := events.table.columns[name]).type) and not pa.types.is_large_binary(
            values.type
        ):
            dependence = {role: _dependence(values, *pairs) for role, pairs in samples.items()}
            role = max(dependence, key=lambda role: dependence[role])
            if dependence[role] >= LEAST_DEPENDENCE:
                found[name] = Owner(role, dependence[role])
    return found


def are_sales(events: Events, item: Tensor) -> Tensor:
    """The lines that may describe their item: no returns, and no stock adjustments or gifts, which have no price."""
    table, wanted = events.table, ~is_kind(events.code, "undo")
    for name in [name for name in table.names if speaks_of(name, "price") and not is_list(table.columns[name])][:1]:
        prices = torch.from_numpy(to_numbers(table.column(name), table.where(name), table.settings.decimal_mark or "."))
        is_free = ~torch.isin(item, item[prices > 0])  # always
        wanted &= ~(prices <= 0) | (events.by_someone & is_free)
    return wanted


def _dependence(values: pa.ChunkedArray, first: Tensor, second: Tensor) -> float:
    """From 0, where two rows of one id agree no more than any two rows, to 1, where they always do."""
    left, right = (value_hashes(values.take(rows.numpy()).combine_chunks()) for rows in (first, second))
    both = (left != 0) & (right != 0)
    if both.sum() < LEAST_PAIRS:
        return 0.0
    by_chance = float((left[both].unique(return_counts=True)[1] / both.sum()).square().sum())
    return 0.0 if by_chance > 0.999 else (float((left == right)[both].float().mean()) - by_chance) / (1 - by_chance)


def value_hashes(values: pa.Array) -> Tensor:
    coded = pc.dictionary_encode(present_text(values))
    return fingerprints(
        pa.DictionaryArray.from_arrays(coded.indices, pc.utf8_slice_codeunits(coded.dictionary, 0, 200))
    )
