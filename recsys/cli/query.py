"""Commands that print from a model."""

import sys
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

import recsys
from recsys.cli import options
from recsys.cli.options import DEFAULT_MODEL, Format, pairs
from recsys.progress import Progress, printable

say = Progress().say


def recommend(
    user: Annotated[str | None, Option(metavar="ID", help="Leave it out for a visitor.")] = None,
    session: Annotated[
        str | None, Option(metavar="ID", help="An anonymous id. After a login, its list is that user's.")
    ] = None,
    history: Annotated[str | None, Option(metavar="A,B,C", help="More items for the history, oldest first.")] = None,
    feature: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="A user feature. Repeatable.")] = None,
    k: options.KOption = 10,
    only_items: options.OnlyOption = None,
    exclude_items: options.ExcludeOption = None,
    where: options.WhereOption = None,
    max_per: options.MaxPerOption = None,
    boost: options.BoostOption = None,
    value: options.ValueOption = None,
    pin: options.PinOption = None,
    diversity: options.DiversityOption = None,
    explore: options.ExploreOption = None,
    offset: options.OffsetOption = None,
    context: options.ContextOption = None,
    at: options.AtOption = None,
    rerank: options.RerankOption = True,
    seen: options.SeenOption = None,
    explain: Annotated[bool, Option("--explain", help="Say what put each item on the list.")] = False,
    format: options.FormatOption = Format.table,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Recommend items for one user or visitor."""
    from recsys.cli.output import print_rows
    from recsys.pipeline.engine import Engine
    from recsys.pipeline.explain import explained

    recommender = recsys.load(model, device=device, verify=False)
    engine, items = recommender.live.latest(), options.listed(history)
    person = recommender.users.find(user, items or None, pairs(feature, "--feature"), session)
    if (user, session) != (None, None) and engine.unknown_users(person)[0]:
        who = f'session "{session}"' if user is None else f'user "{user}"'
        basis = "the history and features that you gave" if items or feature else "what is popular now"
        say(f"note: The model does not know {printable(who)}, so this list comes from {basis}.")
    elif person.rows[0] >= 0:
        person = replace(person, ids=recommender.model.users.ids.ids(person.rows))  # a command line has only text
    request = options.asked(locals(), recommender).request(engine)
    answer = explained if explain else Engine.recommend
    rows = answer(engine, person, request, True)
    if len(rows) < k:
        say(f"note: The rules and the user's history leave only {len(rows):,} items.")
    print_rows(rows, format)


def similar(
    item: Annotated[str, Option(metavar="ID")],
    k: options.KOption = 10,
    only_items: options.OnlyOption = None,
    exclude_items: options.ExcludeOption = None,
    where: options.WhereOption = None,
    max_per: options.MaxPerOption = None,
    boost: options.BoostOption = None,
    value: options.ValueOption = None,
    pin: options.PinOption = None,
    diversity: options.DiversityOption = None,
    explore: options.ExploreOption = None,
    offset: options.OffsetOption = None,
    format: options.FormatOption = Format.table,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Show the items that are nearest to one item."""
    import pyarrow as pa

    from recsys.api.inputs import distinct_items
    from recsys.cli.output import print_rows
    from recsys.pipeline.similar import similar as similar_items

    recommender = recsys.load(model, device=device, verify=False)
    request, ids = options.asked(locals(), recommender).request(recommender.engine), recommender.model.items.ids
    rows = ids.rows(pa.array([item], pa.large_string()))
    is_listed = rows[0] >= 0 and recommender.model.items.in_catalogue[rows[0]]
    wanted = ids.ids(rows) if is_listed else distinct_items(recommender.model, item)
    print_rows(similar_items(recommender.engine, wanted, request, titles=True), format)


def evaluate(
    events: Annotated[str, Argument(help="Events that came after the training data.")],
    recommendations: Annotated[
        str | None, Option(metavar="FILE", help="Other lists to judge: user_id, item_id, and rank or score.")
    ] = None,
    k: options.KOption = 10,
    only_items: options.OnlyOption = None,
    exclude_items: options.ExcludeOption = None,
    where: options.WhereOption = None,
    max_per: options.MaxPerOption = None,
    boost: options.BoostOption = None,
    value: options.ValueOption = None,
    pin: options.PinOption = None,
    diversity: options.DiversityOption = None,
    explore: options.ExploreOption = None,
    offset: options.OffsetOption = None,
    seen: options.SeenOption = None,
    goal: options.GoalOption = None,
    event_kind: options.KindOption = None,
    config: options.ConfigOption = None,
    column: options.ColumnOption = None,
    header: options.HeaderOption = None,
    date_order: options.DateOrderOption = None,
    skip_bad_rows: options.SkipOption = None,
    report: options.ReportOption = None,
    report_examples: options.ExamplesOption = 0,
    format: options.FormatOption = Format.table,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Judge the model against simple baselines on later events."""
    from recsys.cli.output import print_evaluation
    from recsys.evaluation.report import check_report_path

    if report:
        check_report_path(report)
    recommender = options.opened(
        model,
        device,
        options.settings(config, column, header, date_order, event_kind=event_kind, skip_bad_rows=skip_bad_rows),
    )
    evaluation = recommender.judged(events, options.asked(locals(), recommender), recommendations, options.listed(goal))
    if report:
        recommender.write_report(report, evaluation, examples=report_examples)
    print_evaluation(evaluation, format)


def info(model: options.ModelOption = DEFAULT_MODEL, format: options.FormatOption = Format.table) -> None:
    """Show what the model holds, its verdict and its kept versions."""
    from recsys.api.summary import what_was_learnt, what_was_read
    from recsys.bundle.folder import ModelFolder
    from recsys.bundle.journal import Journal
    from recsys.cli.output import print_lines, print_verdict
    from recsys.evaluation.verdict import conclusion

    recommender = recsys.load(model, device="cpu", verify=False)
    lines = [*what_was_read(recommender.model.data), *what_was_learnt(recommender.model)]
    if unread := Journal(model).count(recommender.model.journal_place):
        lines.append(("journal", f"{unread:,} live events, which the next update adds"))
    for age, kept in enumerate(ModelFolder(model).generations()):
        left = ", rolled back from" * kept.abandoned
        lines.append(("kept" if age else "current", f"{kept.id}, from {kept.made_by} at {kept.created}{left}"))
    if format is Format.table:
        print_lines(lines, format)
        print()
        print_verdict(recommender.verdict, sys.stdout)
    else:
        print_lines([*lines, ("verdict", conclusion(recommender.verdict))], format)
