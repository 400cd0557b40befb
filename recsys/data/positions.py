"""The column of a click log that says where each row was shown."""

from collections.abc import Collection

from torch import Tensor

from recsys.errors import InputError
from recsys.ingest.events import Events
from recsys.ingest.order_lines import column_owners
from recsys.ingest.roles import POSITION, find_column, named_column
from recsys.ingest.tables import as_text, is_list, share_matching

MOST_DEPENDENCE = 0.9  # beyond this it describes the item or the user, and their effects could not be told apart


def position_column(
    events: Events, columns: dict[str, str], context: Collection[str], user: Tensor, item: Tensor
) -> str | None:
    """`columns` and `context` have their roles already."""
    table, taken = events.table, {*columns.values(), *context}
    if (named := table.settings.columns.get(POSITION)) is not None:
        if named and "label" not in columns:
            raise InputError(f"A {POSITION} is used only beside a label, and {table.name} has none. Name it, too.")
        if named and (named := named_column(table, POSITION, named)) in taken:
            raise InputError(f'The column "{named}" cannot be the {POSITION}, as it has another role.')
        return named or None
    if "label" not in columns or not (name := find_column(table, POSITION)) or name in taken:
        return None
    # On a job board, a position is a title.
    if is_list(values := table.column(name)) or share_matching(as_text(values[:10_000]), r"^(\d+(\.0)?)?$") < 0.9:
        return None
    owner = column_owners(events, [name], user, item).get(name)
    return None if owner and owner.dependence > MOST_DEPENDENCE else name
