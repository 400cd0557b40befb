"""When each item could first be recommended, and which of a table's dates were written after the fact.

An item table is today's. Offered at a past cut-off, an item without events would be one that is about to be launched,
and a model would learn that such items are sure to get some.
"""

import re

import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.entities import Items
from recsys.data.layout import Layout, Values
from recsys.data.store import EventStore
from recsys.ingest.tables import plain
from recsys.ingest.times import ALWAYS, DAY, NEVER

LEAST_DATED_ITEMS = 10
LAUNCHED_BEFORE_FIRST_EVENT = 0.95  # of the items
PROMPTLY = 0.05  # of the log's span: the typical time from a launch to the first event
CHANGED_SINCE_FIRST_EVENT = 0.2  # of the rows
_RECORDS_A_CHANGE = re.compile(r"updat|modif|edited|changed|synced|latest|^last")


def first_times(key: Tensor, time: Tensor, n_rows: int) -> Tensor:
    """[n_rows]: the time of each row's first event, or ALWAYS. Key -1 is no row."""
    return torch.full((n_rows + 1,), ALWAYS).scatter_reduce_(0, key + 1, time, "amin")[1:]


def existing_items(items: Items, store: EventStore, launch_column: str | None, time: int) -> Tensor:
    """[N]: the items that had an event in `store`, or whose launch during the log was at or before `time`."""
    logs = [stored.log for stored in store.all if len(stored.log)]
    existed = torch.zeros_like(items.in_catalogue)
    for log in logs:
        existed.index_fill_(0, log.item, True)
    if launch_column and logs:
        launch = _launch_times(items.attributes[launch_column])
        # An older date, such as a film's, does not say when the item came into this catalogue.
        existed |= (launch >= min(int(log.time.min()) for log in logs)) & (launch <= time)
    return existed


def listing_times(items: Items, launch_column: str | None) -> Tensor:
    """[N]: when each item came into the catalogue, or NEVER where nothing says."""
    launched = _times(items.attributes[launch_column]) if launch_column else items.listed
    return torch.where(items.listed > NEVER, items.listed, launched)


def find_launch_column(layout: Layout, items: Items, first: Tensor, span: tuple[int, int]) -> str | None:
    """The date that items' first events follow most closely, if any does. `span` is the log's."""
    delays = {}
    for column in layout.columns:
        if column.type == "date":
            date = _times(items.attributes[column.name])
            delay = (first - date)[(date >= span[0]) & (first < ALWAYS)]
            # A day's slack, as the table and the log may be in different zones.
            if len(delay) >= LEAST_DATED_ITEMS and (delay > -DAY).float().mean() >= LAUNCHED_BEFORE_FIRST_EVENT:
                delays[column.name] = abs(int(delay.median()))
    name = min(delays, key=lambda name: delays[name], default=None)
    return name if name and delays[name] <= max(PROMPTLY * (span[1] - span[0]), DAY) else None


def hindsight_columns(layout: Layout, values: Values, first: Tensor) -> list[str]:
    """Dates such as `updated_at` and `last_sold`, which would tell a past cut-off what happened after it."""
    found = []
    for feature in layout.features.features:
        if feature.type == "date" and _RECORDS_A_CHANGE.search(plain(feature.name)):
            date = _times(values[feature.name])
            later = (date > first + DAY)[(date > NEVER) & (first < ALWAYS)]
            if later.float().mean() > CHANGED_SINCE_FIRST_EVENT:
                found.append(feature.name)
    return found


def _times(dates: pa.Array) -> Tensor:
    return torch.tensor(dates.fill_null(NEVER).to_numpy())


def _launch_times(dates: pa.Array) -> Tensor:
    """A date without a time of day is certain only once that day is over."""
    times = _times(dates)
    return times + DAY * (times % DAY == 0)
