"""Refusing a run whose lists are far fewer or shorter than those that they would replace."""

from recsys.batch.output import LIST_COLUMNS, Output, Record
from recsys.errors import RefusedError

LEAST_SHARE = 0.5  # of the users, and of a list's length, under the same options
WHOLE = "1/1"


def check_kind(output: Output, earlier: Record | None, key: str = LIST_COLUMNS[0]) -> None:
    """Lists for users, and each kind of list for items, never replace one another. `key` is their first column."""
    if earlier and earlier.get("key", LIST_COLUMNS[0]) != key:
        raise output.taken_error()


def check_shard(output: Output, earlier: Record | None, shard: str) -> None:
    """A shard's file holds only its own users."""
    before = (earlier or {}).get("shard", shard)
    if shard != WHOLE and (before == WHOLE or before.partition("/")[0] != shard.partition("/")[0]):
        holds = "every user's lists" if before == WHOLE else f"shard {before}"
        raise RefusedError(
            f"{output.name} holds {holds}, which shard {shard} would replace.\n"
            "Give each shard a file of its own, or all of them one folder. To replace it anyway, add --force."
        )


def check_lists(output: Output, earlier: Record | None, record: Record) -> None:
    if earlier is not None and _collapses(earlier, record):
        noun = _noun(record)
        before = f"{earlier['rows']:,} rows for {earlier[noun]:,} {noun}" if noun in earlier else "earlier lists"
        raise RefusedError(
            f"This run has {record['rows']:,} rows for {record[noun]:,} {noun}, so {output.name} keeps its "
            f"{before}.\nCheck the rules and the tables that they name. If it is right, add --force."
        )


def _collapses(earlier: Record, record: Record) -> bool:
    noun = _noun(record)
    users, rows, options = record[noun], record["rows"], record["options"] | {"at": None}
    if earlier.get("rows") == 0:
        return False
    if earlier.get("options", {}) | {"at": None} != options or earlier.get("shard") != record.get("shard"):
        return bool(users and not rows)
    # A table of users may well be another each night.
    has_lost_users = users < (1 if "users" in options else LEAST_SHARE * earlier[noun])
    return bool(has_lost_users or rows / users < LEAST_SHARE * earlier["rows"] / earlier[noun])


def _noun(record: Record) -> str:
    return "items" if "key" in record else "users"
