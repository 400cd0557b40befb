"""`train`, and `inspect`, which shows what it would understand."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from recsys.api.live import events_to_add
from recsys.api.options import goal_names
from recsys.api.origin import TRAINING, Origin
from recsys.api.posted_items import posted_items
from recsys.api.recommender import Recommender, load
from recsys.api.replacing import Replaced
from recsys.api.summary import aligned, file_forms, what_was_read
from recsys.bundle.folder import ModelFolder
from recsys.config import Config, ConfigSource, EffortName, config_values, merged, parse_duration, read_config
from recsys.data import growth
from recsys.data.dataset import Dataset
from recsys.data.erasures import Erasures
from recsys.data.prepare import Sources
from recsys.device import pick_device
from recsys.errors import InputError, reporting_memory
from recsys.ingest import text_model
from recsys.ingest.keyed import KeyedTable
from recsys.ingest.reading import TableSource
from recsys.ingest.roles import ITEM, USER
from recsys.ingest.times import wall_clock
from recsys.progress import Progress
from recsys.updating.catalogue import compare_catalogues
from recsys.updating.collapse import Eligible, check_change
from recsys.updating.update import Additions, grown


@reporting_memory()
def train(
    events: TableSource | None,
    items: TableSource | None = None,
    users: TableSource | None = None,
    *,
    config: ConfigSource = None,
    columns: Mapping[str, str] | None = None,
    event_kinds: Mapping[str, str] | None = None,
    goal: str | Sequence[str] | None = None,
    repeats: bool | None = None,
    seed: int | None = None,
    effort: EffortName | None = None,
    time_limit: str | float | None = None,
    start_from: Recommender | str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    force: bool = False,
    device: str = "auto",
    verbose: bool = True,
) -> Recommender:
    """Train a recommender from DataFrames or files.

    `config` is a `recsys.toml` or a dict of the same shape; the other arguments override it.
    `goal` names the types of event that lists are for; `event_kinds` says what a type is, as in {"pv": "view"}.
    `effort` is "quick", "normal" or "thorough". `time_limit` is seconds, or text such as "10m".
    `start_from` is a model whose weights, events and journal the new one starts with; an item table that loses
    over a fifth of its items then needs `force`.
    `model` is the folder that it will be saved to. Its settings, and its tables where none is given, are kept unless
    `fresh`; and the people who were erased there are not learnt from.

    >>> recommender = recsys.train(events, items=items)
    >>> recommender.save("model")
    """
    from recsys.training.budget import Deadline
    from recsys.training.job import train_model

    deadline = Deadline.after(None if time_limit is None else parse_duration(time_limit))
    progress, target = Progress(verbose), pick_device(device)
    reading = {"columns": columns, "event_kinds": event_kinds, "goal": goal_names(goal), "repeats": repeats}
    given = merged(config_values(config), {"data": reading, "seed": seed, "effort": effort})
    folder = Replaced() if model is None else Replaced.of(ModelFolder(model))
    origin, kept = Origin(decisions=folder.decisions, is_forced=force or fresh), folder.afresh() if fresh else folder
    previous, place, item_place, removed = None, 0, 0, kept.decisions.removed
    origin = replace(origin, catalogue_time=0 if items is None else wall_clock())
    if start_from is not None:
        if fresh:
            raise InputError("--from keeps what --fresh drops. Leave one of them out.")
        source = start_from if isinstance(start_from, Recommender) else load(start_from, device="cpu")
        source = Recommender(source.model, "cpu", source.origin)
        settings = _continued_settings(source, read_config(given, source.model.config))
        source.configure(given)
        with text_model.running_on(device):
            posted, item_place = posted_items(source.model, source.origin.journal)
            data, place = _continued_data(source, posted, events, items, users, folder.erasures, settings.seed, force)
        previous, removed = source.model if source.model.networks.ranker else None, source.model.removed
        origin = source.origin.changed_by(TRAINING, force)
    elif events is None:
        raise InputError("Name the events to train on.")
    else:
        with kept.explaining(), text_model.running_on(device):
            settings, sources, data = kept.read(events, items, users, given)
            if lines := aligned([*file_forms(sources), *kept.in_words(sources, data)]):
                progress.say(lines)
            kept.check(settings, data, force)
        del sources
    progress.say(aligned(what_was_read(data)))
    trained = train_model(data, settings, target, deadline, progress, previous)
    return Recommender(replace(trained, journal_place=place, item_place=item_place, removed=removed), device, origin)


def inspect(
    events: TableSource,
    items: TableSource | None = None,
    users: TableSource | None = None,
    *,
    config: ConfigSource = None,
    columns: Mapping[str, str] | None = None,
    event_kinds: Mapping[str, str] | None = None,
    goal: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """What `train` would understand of these tables, as rows of topic and value.

    >>> recsys.inspect(events, items=items)
    """
    reading = {"columns": columns, "event_kinds": event_kinds, "goal": goal_names(goal)}
    sources, data = read_all(events, items, users, merged(config_values(config), {"data": reading}))
    return pd.DataFrame([*file_forms(sources), *what_was_read(data)], columns=["topic", "value"])


def read_all(
    events: TableSource, items: TableSource | None, users: TableSource | None, config: ConfigSource
) -> tuple[Sources, Dataset]:
    settings, sources, data = Replaced().read(events, items, users, config_values(config))
    Eligible.of(settings, data, data.items.in_catalogue)  # it refuses a rule that cannot be applied
    return sources, data


def _continued_settings(source: Recommender, settings: Config) -> Config:
    before = source.model.config
    kept = ("item_features", "user_features", "context_features", "event_kinds", "event_grades", "goal", "text_model")
    if (settings.tower, settings.ranker, settings.effort) != (before.tower, before.ranker, before.effort) or any(
        getattr(settings.data, name) != getattr(before.data, name) for name in kept
    ):
        raise InputError(
            "With --from, the models' settings, effort, types, kinds and goal stay as they were. "
            "To change them, leave it out."
        )
    if settings.data.repeats not in (None, source.model.schema.repeats):
        raise InputError("With --from, whether seen items are recommended stays as it was. To change it, leave it out.")
    return settings


def _continued_data(
    source: Recommender,
    posted: Sequence[KeyedTable],
    events: TableSource | None,
    items: TableSource | None,
    users: TableSource | None,
    erasures: Erasures,
    seed: int,
    force: bool,
) -> tuple[Dataset, int]:
    """The earlier model's data with the given tables and its journal, and its new place in that journal."""
    data, settings = source.model.data, source.model.schema.settings
    item_table = None if items is None else KeyedTable.read(items, ITEM, settings)
    user_table = None if users is None else KeyedTable.read(users, USER, settings)
    exports, place = events_to_add(source.model, source.origin.journal, events, force)
    added = Additions(exports, users=user_table).without(erasures.plus(source.origin.erasures()), data.users.ids)
    data = growth.with_vocabularies(grown(data, Additions(added.events, posted=posted), seed), item_table, added.users)
    data = grown(growth.with_catalogue(data, item_table) if item_table else data, Additions(users=added.users), seed)
    after = source.model.with_tables(data)
    compare_catalogues(source.model, after, force)
    check_change(source.model, after, force)
    return data, place
