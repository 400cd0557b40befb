"""Commands that change a model without training."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from recsys.cli import options
from recsys.cli.options import DEFAULT_MODEL, Format
from recsys.errors import note
from recsys.progress import printable

if TYPE_CHECKING:
    from recsys.updating.catalogue import CatalogueChange

VERIFIED_BYTES = 2**30  # of a larger model, an update verifies the files that it replaces


def build_index(
    items: Annotated[str | None, Option(metavar="FILE", help="A table that replaces the catalogue.")] = None,
    force: options.ForceOption = False,
    config: options.ConfigOption = None,
    header: options.HeaderOption = None,
    date_order: options.DateOrderOption = None,
    skip_bad_rows: options.SkipOption = None,
    format: options.FormatOption = Format.table,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Embed the catalogue and build its FAISS index, with no training."""
    from recsys.api.summary import describe_index

    recommender = options.opened(
        model, device, options.settings(config, None, header, date_order, skip_bad_rows=skip_bad_rows)
    )
    change = recommender.build_index(items, force=force)
    recommender.save(model)
    index = describe_index(recommender.model.index.facts)
    _report([_catalogue_line(change), f"Index: {index}."], {**asdict(change), "index": index}, format)


def update(
    events: Annotated[str | None, Option(metavar="FILE", help="More events. They may overlap earlier ones.")] = None,
    items: Annotated[str | None, Option(metavar="FILE", help="Items to add, or columns of them to change.")] = None,
    users: Annotated[str | None, Option(metavar="FILE", help="Users to add, or columns of them to change.")] = None,
    remove_items: Annotated[str | None, Option(metavar="FILE", help="Items to keep off every list.")] = None,
    restore_items: Annotated[str | None, Option(metavar="FILE", help="Removed items to offer again.")] = None,
    forget_users: Annotated[
        str | None, Option(metavar="FILE", help="Users to erase from every kept version and the journal.")
    ] = None,
    restore_users: Annotated[
        str | None, Option(metavar="FILE", help="Erased users whose old events later exports may bring back.")
    ] = None,
    force: options.ForceOption = False,
    config: options.ConfigOption = None,
    column: options.ColumnOption = None,
    header: options.HeaderOption = None,
    date_order: options.DateOrderOption = None,
    missing_id: options.MissingIdOption = None,
    event_kind: options.KindOption = None,
    skip_bad_rows: options.SkipOption = None,
    format: options.FormatOption = Format.table,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Add events, items and users, and the journal's events, with no training. --config sets the standing rules."""
    from recsys.api.summary import counted_rows, misdated_in_words
    from recsys.bundle.folder import ModelFolder
    from recsys.ingest.times import format_time

    given = options.settings(config, column, header, date_order, missing_id, event_kind, skip_bad_rows=skip_bad_rows)
    recommender = options.opened(model, device, given, verify=ModelFolder(model).size() <= VERIFIED_BYTES)
    if "rules" in given:
        recommender.configure({"rules": given["rules"]})
    change = recommender.update(
        events,
        items,
        users,
        remove_items=options.table(recommender, remove_items, "items"),
        restore_items=options.table(recommender, restore_items, "items"),
        forget_users=options.table(recommender, forget_users, "users"),
        restore_users=options.table(recommender, restore_users, "users"),
        force=force,
    )
    recommender.save(model)
    latest = format_time(recommender.model.latest_event) if recommender.model.schema.timed else None
    lines = [f"Events: {change.events:,} added, {change.events_held_already:,} held already."]
    if change.events_outside_catalogue:
        lines.append(f"History only: {change.events_outside_catalogue:,} events are on items outside the catalogue.")
    if change.events_misdated:
        lines.append(f"Misdated: {misdated_in_words(change.events_misdated)}.")
    if change.dropped_rows:
        lines.append(f"Dropped: {counted_rows(change.dropped_rows)}.")
    lines += [f"Users: {change.users:,} added, {change.forgotten_users:,} forgotten.", _catalogue_line(change.items)]
    lines.append(f"Model: {recommender.id}{f', with events up to {latest}' if latest else ''}.")
    row = {
        "events_added": change.events,
        "events_held_already": change.events_held_already,
        "events_misdated": change.events_misdated,
        "rows_dropped": sum(change.dropped_rows.values()),
        "users_added": change.users,
        "users_forgotten": change.forgotten_users,
        **{f"items_{what}": count for what, count in asdict(change.items).items()},
    }
    _report(lines, {**row, "model": recommender.id, "latest_event": latest}, format)


def rollback(
    to: Annotated[str | None, Option(metavar="ID", help="A version from `recsys info`. Default: the previous.")] = None,
    format: options.FormatOption = Format.table,
    model: options.ModelOption = DEFAULT_MODEL,
) -> None:
    """Return to a kept version. The journal's events stay."""
    from recsys.bundle.decisions import stored_choices
    from recsys.bundle.folder import ModelFolder
    from recsys.bundle.writer import roll_back

    before = stored_choices(folder := ModelFolder(model))[1]
    current = roll_back(folder, to)
    if changes := before.changes_to(stored_choices(folder)[1]):
        note(f"That version has its own decisions: {' and '.join(changes)}.")
    _report(
        [f"The model is now {current.id}, from {current.made_by} at {current.created}."], {"model": current.id}, format
    )


def _catalogue_line(change: "CatalogueChange") -> str:
    return f"Items: {change.added:,} added, {change.changed:,} changed, {change.removed:,} removed."


def _report(lines: list[str], row: dict[str, object], format: Format) -> None:
    if format is Format.table:
        print(*map(printable, lines), sep="\n")
        return
    import pyarrow as pa

    from recsys.cli.output import print_rows

    print_rows(pa.Table.from_pylist([row]), format)
