"""Commands that start from items: similar, related, rank and audience."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import recsys
from recsys.cli import options
from recsys.cli.options import DEFAULT_MODEL, Format
from recsys.errors import InputError
from recsys.progress import Progress

if TYPE_CHECKING:
    import pyarrow as pa

    from recsys.pipeline.engine import Engine
    from recsys.pipeline.request import Request

say = Progress().say
EveryItemOption = Annotated[
    str | None, Option("--output", metavar="PATH", help="Write a list for every item, to any place that `score` takes.")
]


def similar(
    item: Annotated[str | None, Option(metavar="ID")] = None,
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
    output: EveryItemOption = None,
    force: options.ForceOption = False,
    format: options.FormatOption = Format.table,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Show the items that are most like one item: its alternatives."""
    from recsys.cli.output import print_rows
    from recsys.pipeline import similar as shelf

    _check_one_of(item, output)
    if output is not None:
        return _for_every_item(shelf.KEY, shelf.similar, locals())
    recommender = recsys.load(model, device=device, verify=False)
    engine = recommender.live.catalogue()
    request = options.asked(locals(), recommender).request(engine)
    return print_rows(shelf.similar(engine, _as_typed(engine, [item or ""]), request, titles=True), format)


def related(
    item: Annotated[list[str] | None, Option(metavar="ID", help="Repeat it for a cart.")] = None,
    user: options.UserOption = None,
    session: options.SessionOption = None,
    history: options.HistoryOption = None,
    k: options.KOption = 10,
    only_items: options.OnlyOption = None,
    exclude_items: options.ExcludeOption = None,
    where: options.WhereOption = None,
    max_per: options.MaxPerOption = None,
    seen: options.SeenOption = None,
    boost: options.BoostOption = None,
    value: options.ValueOption = None,
    pin: options.PinOption = None,
    diversity: options.DiversityOption = None,
    explore: options.ExploreOption = None,
    offset: options.OffsetOption = None,
    output: EveryItemOption = None,
    force: options.ForceOption = False,
    format: options.FormatOption = Format.table,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Show what is taken together with an item or a cart: its complements."""
    from recsys.cli.output import print_rows
    from recsys.pipeline import related as shelf
    from recsys.pipeline.request import UserBatch

    _check_one_of(item, output)
    if output is not None:
        if (user, session, history) != (None, None, None):
            raise InputError("With --output the lists are for everybody, so leave --user, --session and --history out.")

        def for_each(engine: "Engine", ids: "pa.Array", request: "Request") -> "pa.Table":
            return shelf.related(engine, ids, UserBatch.visitor(), request, as_cart=False)

        return _for_every_item(shelf.KEY, for_each, locals())
    recommender = recsys.load(model, device=device, verify=False)
    engine, person = recommender.live.latest(), options.person(recommender, user, session, history)
    request = options.asked(locals(), recommender).request(engine)
    return print_rows(shelf.related(engine, _as_typed(engine, item or []), person, request, titles=True), format)


def rank(
    items: Annotated[str, Option(metavar="A,B,C", help="The items to put in order.")],
    user: options.UserOption = None,
    session: options.SessionOption = None,
    history: options.HistoryOption = None,
    feature: options.FeatureOption = None,
    context: options.ContextOption = None,
    at: options.AtOption = None,
    rerank: options.RerankOption = True,
    boost: options.BoostOption = None,
    value: options.ValueOption = None,
    pin: options.PinOption = None,
    diversity: options.DiversityOption = None,
    offset: options.OffsetOption = None,
    format: options.FormatOption = Format.table,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Put given items in one user's order, as for a category page. None is left out."""
    from recsys.cli.output import print_rows
    from recsys.pipeline.rank import ranked

    recommender = recsys.load(model, device=device, verify=False)
    engine, person = recommender.live.latest(), options.person(recommender, user, session, history, feature)
    request = options.asked(locals(), recommender).request(engine)
    print_rows(ranked(engine, person, _as_typed(engine, options.listed(items)), request, titles=True), format)


def audience(
    item: Annotated[str, Option(metavar="ID")],
    k: Annotated[int, Option("-k", help="How many users.")] = 100,
    seen: options.SeenOption = None,
    output: Annotated[str | None, Option(metavar="PATH", help="Write them to a file or to Postgres.")] = None,
    format: options.FormatOption = Format.table,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Show the users who are most likely to convert on an item, each with their chance."""
    from recsys.api.audience import audience_of
    from recsys.batch.places import write_table
    from recsys.cli.output import print_rows
    from recsys.ingest.locations import shown
    from recsys.pipeline.audience import COLUMNS

    def users() -> "pa.Table":
        recommender = recsys.load(model, device=device, verify=output is not None)
        engine = recommender.live.catalogue()
        return audience_of(engine, recommender.users, _as_typed(engine, [item])[0].as_py(), k, seen and str(seen))

    if output is None:
        print_rows(users(), format)
    else:
        say(f"Wrote {write_table(output, [model], COLUMNS, users):,} users to {shown(output)}.")


def _check_one_of(item: object, output: str | None) -> None:
    if (item is None) == (output is None):
        raise InputError("Give either --item, or --output for every item.")


def _as_typed(engine: "Engine", given: list[str]) -> "pa.Array":
    """A command line has only text. Ids that the model lists come back in its type."""
    from recsys.api.inputs import distinct_items

    text, items = distinct_items(engine.model, given), engine.model.items
    rows = items.ids.rows(text.cast("large_string"))
    return items.ids.ids(rows) if (rows >= 0).all() and items.in_catalogue[rows].all() else text


def _for_every_item(
    key: str, lists: Callable[["Engine", "pa.Array", "Request"], "pa.Table"], arguments: Mapping[str, Any]
) -> None:
    from recsys.batch.places import write_item_lists
    from recsys.ingest.locations import shown
    from recsys.tensors.ragged import true_at

    files = {name: arguments[name] for name in ("only_items", "exclude_items") if arguments[name]}

    def make() -> tuple["pa.Table", dict[str, Any]]:
        recommender = recsys.load(arguments["model"], device=arguments["device"])
        engine = recommender.live_for(len(recommender.model.items)).catalogue()
        ids = engine.model.items.ids.ids(true_at(engine.model.on_offer))
        rows = lists(engine, ids, options.asked(arguments, recommender).request(engine))
        asked = {name: value for name, value in vars(options.asked(arguments)).items() if value is not None}
        asked |= {name: shown(path) for name, path in files.items()}
        return rows, {"model": recommender.id, "options": asked, "items": len(ids)}

    n_rows = write_item_lists(arguments["output"], [arguments["model"], *files.values()], key, make, arguments["force"])
    say(f"Wrote {n_rows:,} rows to {shown(arguments['output'])}.")
