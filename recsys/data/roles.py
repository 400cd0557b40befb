"""Which column plays which role."""

import re
from collections.abc import Mapping, Sequence

from recsys.data.tables import Table
from recsys.errors import InputError, suggest

USER, ITEM, TIME = "user_id", "item_id", "timestamp"

_USERS = ("user", "customer", "visitor", "client", "member", "household", "account", "reviewer")
_ITEMS = ("item", "product", "movie", "article", "book", "track", "song", "video", "content", "game")

# Spellings without case or punctuation. An earlier group wins; two columns in one group are ambiguous.
SPELLINGS: dict[str, Sequence[Sequence[str]]] = {
    USER: [["userid"], [f"{word}id" for word in _USERS], [*_USERS, "uid"]],
    ITEM: [["itemid"], [f"{word}id" for word in _ITEMS], ["stockcode", "sku", "asin", "isbn"], _ITEMS],
    TIME: [
        ["timestamp"],
        ["datetime", "eventtime", "eventtimestamp", "transactiontimestamp", "invoicedate", "ts"],
        ["date", "eventdate", "orderdate", "purchasedate", "transactiondate", "createdat", "unixreviewtime"],
        ["time"],
    ],
    "rating": [["rating"], ["stars"]],
    "weight": [["weight"], ["quantity", "qty"]],
    "event_type": [["eventtype"], ["event", "action", "behavior", "behaviour"]],
    "label": [["label"], ["clicked", "isclick"]],
    "session_id": [["sessionid"], ["session"]],
    "event_id": [["eventid"]],
    "title": [["title"], ["name", *(word + end for word in _ITEMS for end in ("title", "name"))], ["description"]],
}
EVENT_ROLES = tuple(role for role in SPELLINGS if role != "title")


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def check_roles(named: Mapping[str, str]) -> None:
    for role in named:
        if role not in SPELLINGS:
            raise InputError(f'There is no column role "{role}". {suggest(role, SPELLINGS)}')


def find_column(table: Table, role: str, preferred: str | None = None) -> str | None:
    if preferred in table.names:
        return preferred
    for group in SPELLINGS[role]:
        matches = [name for name in table.names if plain(name) in group]
        if len(matches) > 1 and role != "title":
            raise InputError(
                f'In {table.name}, both "{matches[0]}" and "{matches[1]}" could be {role}.\n'
                f'Choose one with --column "{role}={matches[0]}".'
            )
        if matches:
            return min(matches)
    return None


def id_column(table: Table, role: str, preferred: str | None = None) -> str:
    """The key of a table of items or users, which may also be called just "id"."""
    if table.names == [role]:
        return role
    bare = next((name for name in table.names if plain(name) == "id"), None)
    if column := find_column(table, role, preferred) or bare:
        return column
    raise _missing(table, role, f"Rename the column of ids to {role}.")


def event_columns(table: Table, named: Mapping[str, str]) -> dict[str, str]:
    """Role to column name. Columns that the user named come before any guess."""
    columns = {role: name for role, name in named.items() if role in EVENT_ROLES}
    for role, name in columns.items():
        if name and name not in table.names:
            raise InputError(f'{table.name} has no column "{name}" for {role}. {suggest(name, table.names)}')
    for role in EVENT_ROLES:
        if role not in columns and (guess := find_column(table, role)) and guess not in columns.values():
            columns[role] = guess
    columns = {role: name for role, name in columns.items() if name}  # an empty name turns a guess off
    if USER not in columns and "session_id" not in columns:
        raise _missing(table, USER, f"Name it with --column {USER}=NAME.")
    if ITEM not in columns:
        raise _missing(table, ITEM, f"Name it with --column {ITEM}=NAME.")
    return columns


def _missing(table: Table, role: str, remedy: str) -> InputError:
    return InputError(f"{table.name} has no {role} column. Its columns are: {', '.join(table.names)}.\n{remedy}")
