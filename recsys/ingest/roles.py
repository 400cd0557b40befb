"""Which column plays which role."""

import shlex
from collections.abc import Mapping, Sequence

from recsys.config import DataConfig
from recsys.errors import AmbiguousInputError, InputError, suggest
from recsys.ingest.tables import Table, leaf, plain
from recsys.ingest.vocabulary import SPELLINGS, WORDS, speaks_of

USER, ITEM, TIME = "user_id", "item_id", "timestamp"
PARENT = "parent_id"  # of an item: the product that a size or colour belongs to
POSITION = "position"  # of a shown row, on its page
CONTEXT = "context"  # any number of columns, with commas between their names

# A nested field plays these by its own name. A "rating" or a "status" in there may well be the product's.
NESTED_ROLES = (USER, ITEM, TIME, "order_id", "title", "image")
DISPLAY_ROLES = ("title", "image")
EVENT_ROLES = tuple(role for role in SPELLINGS if role not in (*DISPLAY_ROLES, PARENT, POSITION))


def check_roles(named: Mapping[str, str]) -> None:
    for role in named:
        if role not in (roles := [*SPELLINGS, CONTEXT]):
            raise InputError(f'There is no column role "{role}". {suggest(role, roles)}')


def is_key_name(name: str, settings: DataConfig) -> bool:
    return plain(name) in ("id", *WORDS["keys"]) or _plays(name, (USER, ITEM), settings)


def is_role_name(name: str, settings: DataConfig) -> bool:
    return is_key_name(name, settings) or _plays(name, EVENT_ROLES, settings)


def _plays(name: str, roles: Sequence[str], settings: DataConfig) -> bool:
    named = [plain(settings.columns[role]) for role in roles if settings.columns.get(role)]
    return plain(name) in named or any(plain(name) in group for role in roles for group in SPELLINGS[role])


def find_column(table: Table, role: str, preferred: str | None = None) -> str | None:
    if found := table.find(preferred):
        return found
    if role in table.roles:
        return table.roles[role] or None
    for spelt in (plain, leaf) if role in NESTED_ROLES else (plain,):
        for group in SPELLINGS[role]:
            matches = [name for name in table.names if spelt(name) in group]
            if len(matches) > 1 and role not in DISPLAY_ROLES:
                raise AmbiguousInputError(
                    f'In {table.name}, both "{matches[0]}" and "{matches[1]}" could be {role}.\n'
                    f'Choose one with --column "{role}={matches[0]}".',
                    columns={role: matches[0]},
                )
            if matches:
                return min(matches)
    return None


def id_column(table: Table, role: str) -> str:
    """The key of a table of items or users, which may also be called just "id"."""
    if table.names == [role]:
        return role
    if column := find_column(table, role, table.settings.columns.get(role)) or table.find("id"):
        return column
    raise _missing(table, role, f"Rename the column of ids to {role}.")


def named_column(table: Table, role: str, name: str) -> str:
    if found := table.find(name):
        return found
    raise InputError(f'{table.name} has no column "{name}" for {role}. {suggest(name, table.names)}')


def context_columns(table: Table) -> list[str]:
    names = table.settings.columns.get(CONTEXT, "").split(",")
    return list(dict.fromkeys(named_column(table, CONTEXT, name.strip()) for name in names if name.strip()))


def event_columns(table: Table) -> dict[str, str]:
    """Role to column name. Columns that the user named come before any guess, and an empty name turns one off."""
    named = {role: name for role, name in table.settings.columns.items() if role in EVENT_ROLES}
    columns = {role: named_column(table, role, name) for role, name in named.items() if name}
    for role in EVENT_ROLES:
        if role not in named and (guess := find_column(table, role)) and guess not in columns.values():
            columns[role] = guess
    return _complete(table, columns)


def later_event_columns(table: Table, trained: Mapping[str, str]) -> dict[str, str]:
    """The roles that a model was trained with, under the names that they had then or else their usual ones."""
    named = table.settings.columns
    roles = [
        role
        for role in EVENT_ROLES
        if role in trained or named.get(role, role in (USER, "event_id", "event_type", "session_id"))
    ]
    roles = [role for role in roles if named.get(role) != ""]
    found = {role: find_column(table, role, table.find(named.get(role)) or trained.get(role)) for role in roles}
    return _complete(table, {role: name for role, name in found.items() if name})


def _complete(table: Table, columns: dict[str, str]) -> dict[str, str]:
    for role in (ITEM,) if "session_id" in columns else (USER, ITEM):
        if role not in columns:
            ids = [name for name in table.names if speaks_of(name, "id") and name not in columns.values()]
            # Where neither is known, the user's usually comes first.
            guess = next((name for name in ids if speaks_of(name, role.removesuffix("_id"))), next(iter(ids), None))
            error = _missing(table, role, f"Name it with --column {shlex.quote(role + '=' + (guess or 'NAME'))}.")
            raise AmbiguousInputError(str(error), columns={role: guess}) if guess else error
    return columns


def _missing(table: Table, role: str, remedy: str) -> InputError:
    names = ", ".join(name[:40] for name in table.names[:30])
    headless = "\nIf that is not a header but data, name the columns with --header." * ("text" in table.form)
    return InputError(f"{table.name} has no {role} column. Its columns are: {names}.\n{remedy}{headless}")
