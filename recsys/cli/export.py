"""Commands that write a model's results to files."""

import re
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

import recsys
from recsys.cli import options
from recsys.cli.options import DEFAULT_MODEL, pairs
from recsys.errors import InputError
from recsys.progress import Progress

say = Progress().say
OutputOption = Annotated[
    str, Option("--output", metavar="PATH", help="A .parquet, .csv or .jsonl file, or a folder of Parquet parts.")
]


class Runner(StrEnum):
    local = "local"
    ray = "ray"


class Side(StrEnum):
    items = "items"
    users = "users"


def score(
    output: OutputOption,
    users: Annotated[str | None, Option(metavar="FILE", help="A table of the users to score. Default: all.")] = None,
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
    max_age: Annotated[str | None, Option(metavar="36h", help="Refuse if the model's latest event is older.")] = None,
    force: options.ForceOption = False,
    shard: Annotated[str, Option(metavar="I/N", help="Score only the I-th of N disjoint parts, from 1.")] = "1/1",
    engine: Annotated[Runner, Option(help="ray runs the shards on a Ray cluster.")] = Runner.local,
    ray_address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", envvar="RAY_ADDRESS", help="A cluster to join. Default: start one here."),
    ] = None,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Write every user's recommendations. A run that was killed goes on where it stopped."""
    from recsys.batch.job import Job
    from recsys.batch.score import score_users
    from recsys.config import parse_duration
    from recsys.ingest.locations import shown

    if not (numbers := re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard)):
        raise InputError(f'--shard takes I/N, such as 1/4, but got "{shard}".')
    limit, n_shards = None if max_age is None else parse_duration(max_age), int(numbers[2])
    asked = options.asked(locals())
    paths = {"users": users, "only_items": only_items, "exclude_items": exclude_items}
    work = Job(model, output, asked, {name: path for name, path in paths.items() if path is not None}, device, force)
    address = (ray_address or "local") if engine is Runner.ray else None
    outcome = score_users(work, Progress(), (int(numbers[1]), n_shards), limit, address)
    if not (record := outcome.record):
        say(f"Shard {shard} is done. {shown(output)} will be whole when all are: {outcome.finished_shards} so far.")
        return
    if record["unknown_users"]:
        say(f"note: The model does not know {record['unknown_users']:,} of the users. Their source says new_user.")
    rate = f", at {record['users_per_second']:,.0f} users/s per process" if record["users_per_second"] else ""
    say(f"Wrote {record['rows']:,} rows for {record['users']:,} users to {shown(output)}{rate}.")


def predict(
    pairs_file: Annotated[str, Argument(metavar="PAIRS", help="Rows of user_id and item_id, and any context.")],
    output: OutputOption,
    context: options.ContextOption = None,
    at: options.AtOption = None,
    config: options.ConfigOption = None,
    column: options.ColumnOption = None,
    header: options.HeaderOption = None,
    date_order: options.DateOrderOption = None,
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Score given user-item rows, in their order: as probabilities if the log had labels."""
    from recsys.api.predicting import PREDICTION_COLUMNS, predictions
    from recsys.batch.places import write_table
    from recsys.ingest.locations import shown
    from recsys.ingest.reading import read_table

    recommender = options.opened(model, device, options.settings(config, column, header, date_order))
    table, given = read_table(pairs_file, "pairs", recommender.model.schema.settings), pairs(context, "--context")
    n_rows = write_table(
        output,
        [model, pairs_file],
        PREDICTION_COLUMNS,
        lambda: predictions(recommender.live_for(len(table)).latest(), recommender.users, table, given, at),
    )
    kind = "probabilities" if recommender.model.clicks else "scores, which compare only within one user,"
    say(f"Wrote {n_rows:,} {kind} to {shown(output)}.")


def embeddings(
    side: Annotated[Side, Argument(metavar="items|users")],
    output: Annotated[str, Option(metavar="FILE.parquet")],
    model: options.ModelOption = DEFAULT_MODEL,
    device: options.DeviceOption = "auto",
) -> None:
    """Write the towers' vectors, for a vector store of your own. Rank by their dot product."""
    import pyarrow as pa

    from recsys.batch.places import write_table
    from recsys.ingest.locations import shown

    if not shown(output).lower().endswith(".parquet"):
        raise InputError(f"Cannot write {shown(output)}. End the name with .parquet.")
    recommender = recsys.load(model, device=device)
    export = recommender.item_embeddings if side is Side.items else recommender.user_embeddings
    columns = [f"{side[:-1]}_id", "embedding"]
    n_rows = write_table(output, [model], columns, lambda: pa.Table.from_pandas(export(), preserve_index=False))
    say(f"Wrote {n_rows:,} embeddings to {shown(output)}.")
