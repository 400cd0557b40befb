"""Commands that print from a model."""

import sys
from typing import Annotated

from typer import Argument, Option

import recsys
from recsys.cli import options
from recsys.cli.options import DEFAULT_MODEL, Format
from recsys.progress import Progress

say = Progress().say


def recommend(
    user: options.UserOption = None,
    session: options.SessionOption = None,
    history: options.HistoryOption = None,
    feature: options.FeatureOption = None,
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
    engine, person = recommender.live.latest(), options.person(recommender, user, session, history, feature)
    request = options.asked(locals(), recommender).request(engine)
    answer = explained if explain else Engine.recommend
    rows = answer(engine, person, request, True)
    if len(rows) < k and not request.offset:
        say(f"note: The rules and the user's history leave only {len(rows):,} items.")
    print_rows(rows, format)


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
