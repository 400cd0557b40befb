"""Commands that make or change a model."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import recsys
from recsys.cli.options import (
    DEFAULT_MODEL,
    Device,
    DeviceOption,
    ExamplesOption,
    Format,
    ModelOption,
    ReportOption,
    pairs,
)
from recsys.errors import RefusedError
from recsys.progress import Progress, printable

if TYPE_CHECKING:
    from recsys import Recommender

say = Progress().say


def train(
    events: Annotated[Path, Argument(help="The event log: user_id, item_id and, if you have it, timestamp.")],
    items: Annotated[Path | None, Option(metavar="FILE", help="The catalogue: item_id and any features.")] = None,
    users: Annotated[Path | None, Option(metavar="FILE", help="user_id and any features.")] = None,
    model: ModelOption = DEFAULT_MODEL,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings, such as recsys.toml.")] = None,
    column: Annotated[list[str] | None, Option(metavar="ROLE=NAME", help="Name a column's role. Repeatable.")] = None,
    repeats: Annotated[
        bool | None, Option("--repeats/--no-repeats", help="Recommend seen items again. Default: read from the log.")
    ] = None,
    seed: Annotated[int | None, Option(help="The same data, seed and CPU give the same model.")] = None,
    time_limit: Annotated[
        str | None, Option(metavar="10m", help="Cut the learning short to end near this time.")
    ] = None,
    report: ReportOption = None,
    report_examples: ExamplesOption = 0,
    device: DeviceOption = Device.auto,
) -> None:
    """Train a model from your files, index included."""
    from recsys.bundle.folder import ModelFolder
    from recsys.evaluation.report import check_report_path

    ModelFolder(model).check_writable()
    if report:
        check_report_path(report)
    recommender = recsys.train(
        events,
        items,
        users,
        config=config,
        columns=pairs(column, "--column"),
        repeats=repeats,
        seed=seed,
        time_limit=time_limit,
        device=device,
    )
    recommender.save(model)
    if report:
        recommender.write_report(report, examples=report_examples)
    _conclude(recommender, model)


def demo(model: ModelOption = DEFAULT_MODEL, device: DeviceOption = Device.auto) -> None:
    """Train on a small synthetic shop, and show a user's recommendations."""
    from recsys.bundle.folder import ModelFolder
    from recsys.bundle.format import save_model
    from recsys.cli.using import recommend
    from recsys.data.synthetic import make_shop

    folder = ModelFolder(model)
    folder.check_writable()
    makers = {generation.made_by for generation in folder.generations()}
    if makers and ("train" in makers or "demo" not in makers):
        raise RefusedError(
            f"{model} holds a real model, which the demo never replaces. Name another folder with --model."
        )
    say("This shop is synthetic: its users, items and events are made up, and so are its scores.")
    shop = make_shop()
    recommender = recsys.train(shop.events, shop.items, shop.users, device=device)
    save_model(recommender.model, folder, "demo")
    _conclude(recommender, model)
    user = _example_user(recommender)
    latest = shop.events[shop.events["user_id"] == int(user)].tail(3).merge(shop.items)
    say(f"\nUser {user} last bought: {', '.join(latest['title'])}. Their recommendations:")
    recommend(user=user, model=model, device=device, format=Format.table)


def build_index(
    items: Annotated[Path | None, Option(metavar="FILE", help="A table that replaces the catalogue.")] = None,
    force: Annotated[bool, Option("--force", help="Accept a catalogue that loses over a fifth of the items.")] = False,
    model: ModelOption = DEFAULT_MODEL,
    device: DeviceOption = Device.auto,
) -> None:
    """Embed the catalogue and build its FAISS index, with no training."""
    from recsys.api.summary import describe_index

    recommender = recsys.load(model, device=device)
    change = recommender.build_index(items, force=force)
    recommender.save(model)
    print(f"Items: {change.added:,} added, {change.changed:,} changed, {change.removed:,} removed.")
    print(f"Index: {describe_index(recommender.model.index.facts)}.")


def _conclude(recommender: "Recommender", folder: Path) -> None:
    from recsys.api.summary import aligned, what_was_learnt
    from recsys.cli.output import print_verdict

    say(aligned(what_was_learnt(recommender.model)) + "\n")
    print_verdict(recommender.verdict, sys.stderr)
    where = [] if folder == DEFAULT_MODEL else ["--model", str(folder)]
    commands = (["recommend", "--user", _example_user(recommender)], ["score", "--output", "recommendations.parquet"])
    say(f"\nSaved to {folder}. Next:")
    for words in commands:
        say("  " + printable(shlex.join(["recsys", *words, *where])))


def _example_user(recommender: "Recommender") -> str:
    model = recommender.model
    return str(model.users.ids.text(model.log.lengths.clamp(max=10).argmax()[None])[0])
