"""Commands that read a model."""

import csv
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import recsys
from recsys.cli.options import (
    DEFAULT_MODEL,
    Device,
    DeviceOption,
    ExamplesOption,
    ExcludeOption,
    Format,
    FormatOption,
    KOption,
    ModelOption,
    OnlyOption,
    ReportOption,
    RerankOption,
    pairs,
)
from recsys.progress import Progress, printable

say = Progress().say


def recommend(
    user: Annotated[str | None, Option(metavar="ID", help="Leave it out for a visitor.")] = None,
    history: Annotated[str | None, Option(metavar="A,B,C", help="More items for the history, oldest first.")] = None,
    feature: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="A user feature. Repeatable.")] = None,
    k: KOption = 10,
    only_items: OnlyOption = None,
    exclude_items: ExcludeOption = None,
    rerank: RerankOption = True,
    format: FormatOption = Format.table,
    model: ModelOption = DEFAULT_MODEL,
    device: DeviceOption = Device.auto,
) -> None:
    """Recommend items for one user or visitor."""
    from recsys.api import inputs
    from recsys.cli.output import print_rows

    recommender = recsys.load(model, device=device, verify=False)
    items = [item for row in csv.reader((history or "").splitlines()) for item in row if item.strip()]
    person = inputs.one_person(recommender.model, user, items or None, pairs(feature, "--feature"))
    if user is not None and person.rows[0] < 0:
        basis = "the history and features that you gave" if items or feature else "what is popular now"
        say(f'note: The model does not know user "{printable(user)}", so this list comes from {basis}.')
    elif user is not None:
        person = replace(person, ids=recommender.model.users.ids.ids(person.rows))  # a command line has only text
    request = recommender.request(k, rerank, only_items, exclude_items)
    rows = recommender.engine.recommend(person, request, titles=True)
    if len(rows) < k:
        say(f"note: Only {len(rows):,} items are eligible.")
    print_rows(rows, format)


def score(
    output: Annotated[
        Path, Option(metavar="PATH", help="A .parquet, .csv or .jsonl file, or a folder of Parquet parts.")
    ],
    users: Annotated[Path | None, Option(metavar="FILE", help="A table of the users to score. Default: all.")] = None,
    k: KOption = 10,
    only_items: OnlyOption = None,
    exclude_items: ExcludeOption = None,
    rerank: RerankOption = True,
    model: ModelOption = DEFAULT_MODEL,
    device: DeviceOption = Device.auto,
) -> None:
    """Write every user's recommendations, as a nightly job would."""
    from recsys.api import inputs
    from recsys.batch import score as batch
    from recsys.batch.output import check_output

    check_output(output, [path for path in (model, users, only_items, exclude_items) if path])
    recommender = recsys.load(model, device=device)
    people = inputs.people(recommender.model, users) if users else inputs.everybody(recommender.model)
    run = batch.score(
        recommender, people, recommender.request(k, rerank, only_items, exclude_items), output, Progress()
    )
    if run.unknown_users:
        say(
            f"note: The model does not know {run.unknown_users:,} of the users. Their rows have new_user in the source."
        )
    say(f"Wrote {run.rows:,} rows for {run.users:,} users to {output}, at {run.users_per_second:,.0f} users/s.")


def evaluate(
    events: Annotated[Path, Argument(help="Events that came after the training data.")],
    recommendations: Annotated[
        Path | None, Option(metavar="FILE", help="Other lists to judge: user_id, item_id, and rank or score.")
    ] = None,
    k: KOption = 10,
    only_items: OnlyOption = None,
    exclude_items: ExcludeOption = None,
    report: ReportOption = None,
    report_examples: ExamplesOption = 0,
    format: FormatOption = Format.table,
    model: ModelOption = DEFAULT_MODEL,
    device: DeviceOption = Device.auto,
) -> None:
    """Judge the model against simple baselines on later events."""
    from recsys.cli.output import print_evaluation
    from recsys.evaluation.report import check_report_path

    if report:
        check_report_path(report)
    recommender = recsys.load(model, device=device)
    evaluation = recommender.evaluate(
        events, k, recommendations=recommendations, only_items=only_items, exclude_items=exclude_items
    )
    if report:
        recommender.write_report(report, evaluation, examples=report_examples)
    print_evaluation(evaluation, format)


def info(model: ModelOption = DEFAULT_MODEL, format: FormatOption = Format.table) -> None:
    """Show what the model holds, its verdict and its kept versions."""
    import pyarrow as pa

    from recsys.api.summary import aligned, what_was_learnt, what_was_read
    from recsys.bundle.folder import ModelFolder
    from recsys.cli.output import print_rows, print_verdict
    from recsys.evaluation.verdict import conclusion

    recommender = recsys.load(model, device="cpu", verify=False)
    lines = [*what_was_read(recommender.model.data), *what_was_learnt(recommender.model)]
    for age, kept in enumerate(ModelFolder(model).generations()):
        lines.append(("kept" if age else "current", f"{kept.id}, from {kept.made_by} at {kept.created}"))
    if format is Format.table:
        print(aligned(lines) + "\n")
        print_verdict(recommender.verdict, sys.stdout)
    else:
        lines.append(("verdict", conclusion(recommender.verdict)))
        print_rows(pa.Table.from_pylist([{"topic": topic, "value": text} for topic, text in lines]), format)
