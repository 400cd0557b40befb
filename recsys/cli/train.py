"""Commands that make a model."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

import recsys
from recsys.cli import options
from recsys.cli.options import DEFAULT_MODEL, Format
from recsys.errors import InputError, RefusedError
from recsys.progress import Progress, printable

if TYPE_CHECKING:
    from recsys import Recommender
    from recsys.data.synthetic import Shop

say = Progress().say
EVENTS_HELP = "The event log: user_id, item_id and, if you have it, timestamp."


def train(
    events: Annotated[str | None, Argument(help=EVENTS_HELP, show_default=False)] = None,
    items: options.ItemsOption = None,
    users: options.UsersOption = None,
    model: options.ModelOption = DEFAULT_MODEL,
    start_from: Annotated[
        Path | None, Option("--from", metavar="DIR", help="Start from this model's weights, events and journal.")
    ] = None,
    config: options.ConfigOption = None,
    column: options.ColumnOption = None,
    header: options.HeaderOption = None,
    date_order: options.DateOrderOption = None,
    missing_id: options.MissingIdOption = None,
    event_kind: options.KindOption = None,
    goal: options.GoalOption = None,
    rating_scale: options.ScaleOption = None,
    skip_bad_rows: options.SkipOption = None,
    repeats: Annotated[
        bool | None, Option("--repeats/--no-repeats", help="Make --seen show, or hide, the model's default.")
    ] = None,
    seed: Annotated[int | None, Option(help="The same data, seed and CPU give the same model.")] = None,
    effort: Annotated[
        Literal["quick", "normal", "thorough"] | None,
        Option(help="quick for a first look, normal by default, or thorough to train for longer."),
    ] = None,
    time_limit: Annotated[
        str | None, Option(metavar="10m", help="Cut the learning short to end near this time.")
    ] = None,
    fresh: Annotated[
        bool, Option("--fresh", help="Keep no settings, rules, removed items or tables of the folder's model.")
    ] = False,
    force: options.ForceOption = False,
    report: options.ReportOption = None,
    report_examples: options.ExamplesOption = 0,
    device: options.DeviceOption = "auto",
) -> None:
    """Train a model from your files, index included."""
    from recsys.api.summary import aligned, what_was_learnt
    from recsys.api.torchrun import with_other_ranks
    from recsys.bundle.folder import ModelFolder
    from recsys.bundle.writer import check_writable
    from recsys.cli.output import print_verdict
    from recsys.evaluation.report import check_report_path

    def trained() -> "Recommender":
        check_writable(ModelFolder(model))
        if report:
            check_report_path(report)
        given = options.settings(
            config, column, header, date_order, missing_id, event_kind, goal, rating_scale, skip_bad_rows
        )
        return recsys.train(
            events,
            items,
            users,
            config=given,
            repeats=repeats,
            seed=seed,
            effort=effort,
            time_limit=time_limit,
            start_from=start_from,
            model=model,
            fresh=fresh,
            force=force,
            device=device,
        )

    if not (recommender := with_other_ranks(trained, device)):
        return
    say(aligned(what_was_learnt(recommender.model)) + "\n")
    print_verdict(recommender.verdict, sys.stderr)
    try:
        recommender.save(model, force=force)
    finally:
        if report:  # it matters most when the model is refused
            recommender.write_report(report, examples=report_examples)
    _show_next_steps(recommender, model)


def inspect(
    events: Annotated[str, Argument(help=EVENTS_HELP)],
    items: options.ItemsOption = None,
    users: options.UsersOption = None,
    config: options.ConfigOption = None,
    column: options.ColumnOption = None,
    header: options.HeaderOption = None,
    date_order: options.DateOrderOption = None,
    missing_id: options.MissingIdOption = None,
    event_kind: options.KindOption = None,
    goal: options.GoalOption = None,
    rating_scale: options.ScaleOption = None,
    skip_bad_rows: options.SkipOption = None,
    write_config: Annotated[
        Path | None, Option(metavar="recsys.toml", help="Write the findings as settings to edit.")
    ] = None,
    format: options.FormatOption = Format.table,
    model: Annotated[Path, Option(hidden=True)] = DEFAULT_MODEL,
) -> None:
    """Show what `train` would understand of your files."""
    from recsys.api.findings import findings_toml
    from recsys.api.summary import file_forms, what_was_read
    from recsys.api.training import read_all
    from recsys.cli.output import print_lines

    if write_config and write_config.exists():
        raise RefusedError(f"{write_config} exists. Move it, or choose another name.")
    given = options.settings(
        config, column, header, date_order, missing_id, event_kind, goal, rating_scale, skip_bad_rows
    )
    sources, data = read_all(events, items, users, given)
    print_lines([*file_forms(sources), *what_was_read(data)], format)
    if write_config:
        try:
            write_config.write_text(findings_toml(data, given), "utf-8")
        except OSError as error:
            raise InputError(f"Cannot write {write_config}: {error}.") from error
        say(f"Wrote {write_config}. Edit it, and pass it to `recsys train` with --config.")


def demo(
    files: Annotated[
        Path | None, Option(metavar="DIR", help="Only write the shop's CSV files to a new folder.")
    ] = None,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Train on a small synthetic shop, and show a user's recommendations."""
    from recsys.api.summary import aligned, what_was_learnt
    from recsys.bundle.folder import ModelFolder
    from recsys.bundle.format import version_of
    from recsys.bundle.writer import check_writable, writing
    from recsys.cli.output import print_verdict
    from recsys.cli.query import recommend
    from recsys.data.synthetic_funnel import make_funnel

    shop = make_funnel(accessory_share=0.6)
    if files:
        _write_files(shop, files)
        return
    folder = ModelFolder(model)
    check_writable(folder)
    if folder.holds_real_model():
        raise RefusedError(
            f"{model} holds a real model, which the demo never replaces. Name another folder with --model."
        )
    say("This shop is synthetic: its users, items and events are made up, and so are its scores.")
    recommender = recsys.train(shop.events, shop.items, shop.users, device=device)
    with writing(folder) as writer:
        writer.add(version_of(recommender.model), "demo")
    say(aligned(what_was_learnt(recommender.model)) + "\n")
    print_verdict(recommender.verdict, sys.stderr)
    _show_next_steps(recommender, model)
    user = _example_user(recommender)
    own = shop.events[(shop.events["user_id"] == int(user)) & (shop.events["event_type"] != "impression")]
    latest = own.tail(6).merge(shop.items)
    say(f"\nUser {user}'s latest events:\n" + "\n".join("  " + latest["event_type"].str.ljust(18) + latest["title"]))
    say("Their recommendations:")
    recommend(user=user, model=model, device=device, format=Format.table)


def _write_files(shop: "Shop", folder: Path) -> None:
    try:
        folder.mkdir(parents=True)
        for name, table in vars(shop).items():
            table.to_csv(folder / f"{name}.csv", index=False)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Name a new one.") from error
    say(f"Wrote a made-up shop's events.csv, items.csv and users.csv to {folder}.")


def _show_next_steps(recommender: "Recommender", folder: Path) -> None:
    where = [] if folder == DEFAULT_MODEL else ["--model", str(folder)]
    commands = (["recommend", "--user", _example_user(recommender)], ["score", "--output", "recommendations.parquet"])
    say(f"\nSaved to {folder}. Next:")
    for words in commands:
        say("  " + printable(shlex.join(["recsys", *words, *where])))


def _example_user(recommender: "Recommender") -> str:
    model = recommender.model
    return str(model.users.ids.text(model.data.events.lengths.clamp(max=10).argmax()[None])[0])
