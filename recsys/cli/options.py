"""Options that several commands share."""

import csv
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import recsys
from recsys.errors import InputError
from recsys.progress import Progress, printable

if TYPE_CHECKING:
    from recsys import Recommender
    from recsys.api.options import Options
    from recsys.ingest.tables import Table
    from recsys.pipeline.request import UserBatch


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


class SeenChoice(StrEnum):
    auto = "auto"
    hide = "hide"
    show = "show"


DEFAULT_MODEL = Path("model")
Repeated = list[str] | None

ModelOption = Annotated[Path, Option("--model", metavar="DIR", help="The model folder.")]
DeviceOption = Annotated[
    str, Option("--device", metavar="auto|cpu|cuda[:N]", help="auto takes a CUDA GPU for large jobs, if there is one.")
]
FormatOption = Annotated[Format, Option("--format", help="How to print the results.")]
ReportOption = Annotated[Path | None, Option("--report", metavar="FILE.html", help="Also write a page with charts.")]
ExamplesOption = Annotated[
    int, Option("--report-examples", min=0, max=50, help="Put this many users' histories and lists in the report.")
]

# Tables are named by text, since a Path would fold the slashes of s3://.
ItemsOption = Annotated[str | None, Option("--items", metavar="FILE", help="item_id and any features.")]
UsersOption = Annotated[str | None, Option("--users", metavar="FILE", help="user_id and any features.")]
ConfigOption = Annotated[Path | None, Option("--config", metavar="FILE", help="Settings, such as recsys.toml.")]
ColumnOption = Annotated[Repeated, Option("--column", metavar="ROLE=NAME", help="Name a column's role. Repeatable.")]
HeaderOption = Annotated[
    Repeated, Option("--header", metavar="TABLE=A,B,C", help="Column names for a file that has none. Repeatable.")
]
DateOrderOption = Annotated[
    str | None, Option("--date-order", metavar="ORDER", help="day-first, month-first or year-first.")
]
MissingIdOption = Annotated[
    Repeated, Option("--missing-id", metavar="ROLE=ID", help='An id that means "missing": user_id=guest. Repeatable.')
]
SkipOption = Annotated[
    int | None, Option("--skip-bad-rows", min=0, metavar="N", help="Drop and count up to N damaged rows of a table.")
]
ScaleOption = Annotated[
    str | None, Option("--rating-scale", metavar="LOW,HIGH", help='Such as 1,5. Other values mean "not rated".')
]

KindOption = Annotated[
    Repeated,
    Option(
        "--event-kind",
        metavar="NAME=KIND",
        help="shown, view, intent, conversion, rejection, undo or other. Repeatable.",
    ),
]
GoalOption = Annotated[
    str | None,
    Option("--goal", metavar="TYPE[,TYPE]", help="The events that lists are for. Default: the strongest kind."),
]

SeenOption = Annotated[
    SeenChoice | None,
    Option(
        "--seen", help="auto hides what a user has finished with; hide, all that they have seen; show, only rejections."
    ),
]
ForceOption = Annotated[bool, Option("--force", help="Go on even if it looks like an accident.")]
UserOption = Annotated[str | None, Option("--user", metavar="ID", help="Leave it out for a visitor.")]
SessionOption = Annotated[
    str | None, Option("--session", metavar="ID", help="An anonymous id. After a login, its list is that user's.")
]
HistoryOption = Annotated[
    str | None, Option("--history", metavar="A,B,C", help="More items for the history, oldest first.")
]
FeatureOption = Annotated[Repeated, Option("--feature", metavar="NAME=VALUE", help="A user feature. Repeatable.")]
KOption = Annotated[int, Option("-k", help="Items per list.")]
OnlyOption = Annotated[str | None, Option("--only-items", metavar="FILE", help="A table of the only items to show.")]
ExcludeOption = Annotated[
    str | None,
    Option("--exclude-items", metavar="FILE", help="A table of items never to show; with user_id, to that user."),
]
WhereOption = Annotated[Repeated, Option("--where", metavar="CONDITION", help='Such as "price<20". Repeatable.')]
MaxPerOption = Annotated[
    Repeated, Option("--max-per", metavar="COLUMN=N", help="At most N items with one value. Repeatable.")
]
ContextOption = Annotated[
    Repeated, Option("--context", metavar="NAME=VALUE", help="The request's circumstances. Repeatable.")
]
AtOption = Annotated[
    str | None, Option("--at", metavar="TIME|now", help="The request's time. Default: the model's latest event.")
]
BoostOption = Annotated[
    Repeated, Option("--boost", metavar="CONDITION:FACTOR", help='Multiply odds: "brand=Acme:1.5". Repeatable.')
]
ValueOption = Annotated[str | None, Option("--value", metavar="COLUMN", help="Rank by chance times this item column.")]
PinOption = Annotated[Repeated, Option("--pin", metavar="ID:POSITION", help="Put an item at that rank. Repeatable.")]
DiversityOption = Annotated[float | None, Option("--diversity", help="From 0 to 1: trade score for unlike items.")]
ExploreOption = Annotated[float | None, Option("--explore", help="The share of slots for items with few events.")]
OffsetOption = Annotated[int | None, Option("--offset", metavar="N", help="Skip the first N, for the next page.")]
RerankOption = Annotated[bool, Option("--rerank/--no-rerank", help="Without the ranker, lists keep retrieval's order.")]


def pairs(entries: Repeated, option: str) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for entry in entries or []:
        name, equals, value = entry.partition("=")
        if not equals:
            raise InputError(f'{option} takes NAME=VALUE, but got "{entry}".')
        is_another = option == "--column" and name.strip() == "context" and "context" in parsed
        parsed[name.strip()] = f"{parsed['context']},{value}" if is_another else value
    return parsed


def caps(entries: Repeated) -> dict[str, int]:
    try:
        return {name: int(limit) for name, limit in pairs(entries, "--max-per").items()}
    except ValueError as error:
        raise InputError("--max-per takes a column and a whole number, such as brand=2.") from error


def asked(arguments: Mapping[str, Any], recommender: "Recommender | None" = None) -> "Options":
    """A list's options, from those of a command's `arguments` that have their names. Files need a `recommender`."""
    from recsys.api.options import Options

    given = {entry.name: arguments[entry.name] for entry in fields(Options) if arguments.get(entry.name) is not None}
    for name in {"only_items", "exclude_items"} & set(given):
        given[name] = table(recommender, given[name], "items") if recommender else None
    readers: dict[str, Callable[[Any], Any]] = {
        "max_per": caps,
        "context": partial(pairs, option="--context"),
        "seen": str,
    }
    return Options(**{name: readers[name](value) if name in readers else value for name, value in given.items()})


def person(
    recommender: "Recommender", user: str | None, session: str | None, history: str | None, feature: Repeated = None
) -> "UserBatch":
    items = listed(history)
    found = recommender.users.find(user, items or None, pairs(feature, "--feature"), session)
    if (user, session) != (None, None) and recommender.engine.unknown_users(found)[0]:
        who = f'session "{session}"' if user is None else f'user "{user}"'
        basis = "the history and features that you gave" if items or feature else "what is popular now"
        Progress().say(f"note: The model does not know {printable(who)}, so this list comes from {basis}.")
    # A command line has only text.
    return replace(found, ids=recommender.model.users.ids.ids(found.rows)) if found.rows[0] >= 0 else found


def listed(text: str | None) -> list[str]:
    return [entry for row in csv.reader((text or "").splitlines()) for entry in row if entry.strip()]


def settings(
    config: Path | None,
    column: Repeated,
    header: Repeated,
    date_order: str | None,
    missing_id: Repeated = None,
    event_kind: Repeated = None,
    goal: str | None = None,
    rating_scale: str | None = None,
    skip_bad_rows: int | None = None,
) -> dict[str, Any]:
    """The file's settings, with the options laid over them."""
    from recsys.config import config_values, merged

    headers = {table: listed(names) for table, names in pairs(header, "--header").items()}
    missing: dict[str, list[str]] = {}
    for entry in missing_id or []:
        for role, id in pairs([entry], "--missing-id").items():
            missing.setdefault(role, []).append(id)
    data: dict[str, Any] = {
        "columns": pairs(column, "--column"),
        "headers": headers,
        "missing_ids": missing,
        "date_order": date_order,
    }
    data |= {"event_kinds": pairs(event_kind, "--event-kind"), "goal": listed(goal)}
    try:
        data["rating_scale"] = [float(end) for end in listed(rating_scale)]
    except ValueError as error:
        raise InputError("--rating-scale takes the lowest rating and the highest, such as 1,5.") from error
    data = {name: value for name, value in data.items() if value} | {"skip_bad_rows": skip_bad_rows}
    return merged(config_values(config), {"data": data})


def opened(model: Path, device: str, given: dict[str, Any], verify: bool = True) -> "Recommender":
    """A model that reads files as `given` says. Its standing rules stay, as only `train` and `update` set them."""
    recommender = recsys.load(model, device=device, verify=verify)
    if given["data"]:
        recommender.configure({"data": given["data"]})
    return recommender


def table(recommender: "Recommender", path: str | None, purpose: str) -> "Table | None":
    from recsys.ingest.reading import read_table

    return None if path is None else read_table(path, purpose, recommender.model.schema.settings)
