"""`train`, `load` and the `Recommender` that they return."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from recsys.api import inputs
from recsys.api.inputs import Ids
from recsys.api.summary import aligned, what_was_learnt, what_was_read
from recsys.bundle.folder import ModelFolder
from recsys.bundle.format import load_model, save_model
from recsys.config import Config, parse, parse_duration, read_config
from recsys.data.dataset import read_dataset
from recsys.data.entities import KeyedTable
from recsys.data.roles import ITEM
from recsys.data.tables import TableSource, read_table
from recsys.device import pick_device
from recsys.evaluation import later
from recsys.pipeline.engine import Engine, Request
from recsys.pipeline.model import Model
from recsys.pipeline.record import Evaluation
from recsys.progress import Progress
from recsys.updating.catalogue import CatalogueChange, reindex, replace_catalogue


class Recommender:
    """A trained model, ready to answer. Get one from `recsys.train` or `recsys.load`.

    Wherever ids are asked for, give one id, a list of them, or a table: a DataFrame or a `Path`.
    """

    def __init__(self, model: Model, device: str = "auto", origin: tuple[Path, str] | None = None) -> None:
        self.model, self.device = model, pick_device(device)
        self._origin = origin  # the folder and generation that it was loaded from, or last saved as
        self._made_by = "train"

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.model, self.device)

    @property
    def verdict(self) -> Evaluation | None:
        """How the model did against the baselines on the log's held-out latest window."""
        return self.model.record.verdict

    def recommend(
        self,
        users: "Ids | None" = None,
        k: int = 10,
        *,
        history: "Ids | None" = None,
        features: Mapping[str, Any] | None = None,
        only_items: "Ids | None" = None,
        exclude_items: "Ids | None" = None,
        rerank: bool = True,
        titles: bool = False,
    ) -> pd.DataFrame:
        """The best `k` items for each user, as rows of user_id, item_id, rank, score and source.

        `history` (oldest first) and `features` add to what is known of one user, or of a visitor if
        `users` is None. Nothing is stored.

        >>> recommender.recommend([7, 12], k=5)
        >>> recommender.recommend(history=["B0042", "B0007"], features={"country": "France"})
        """
        if users is None or history is not None or features:
            people = inputs.one_person(self.model, users, history, features or {})
        else:
            people = inputs.people(self.model, users)
        rows = self.engine.recommend(people, self.request(k, rerank, only_items, exclude_items), titles)
        frame: pd.DataFrame = rows.to_pandas(use_threads=False)
        return frame

    def request(self, k: int, rerank: bool, only_items: "Ids | None", exclude_items: "Ids | None") -> Request:
        return self.engine.request(
            k, rerank, *(inputs.item_ids(self.model, ids) for ids in (only_items, exclude_items))
        )

    def evaluate(
        self,
        events: TableSource,
        k: int = 10,
        *,
        recommendations: "TableSource | None" = None,
        only_items: "Ids | None" = None,
        exclude_items: "Ids | None" = None,
    ) -> Evaluation:
        """Judge the model, the baselines and any other `recommendations` on events that came after training.

        >>> pd.DataFrame(recommender.evaluate("next_week.parquet").results)
        """
        supplied = None if recommendations is None else read_table(recommendations, "recommendations")
        request = self.request(k, True, only_items, exclude_items)
        return later.evaluate(self.engine, read_table(events, "events"), request, supplied)

    def write_report(
        self, path: str | os.PathLike[str], evaluation: Evaluation | None = None, *, examples: int = 0
    ) -> None:
        """Write one self-contained HTML page on `evaluation`, or else on the training's verdict.

        It holds nothing about any one user, unless `examples` asks for some users' histories and lists.
        """
        from recsys.evaluation.report import write_report

        facts = [*what_was_read(self.model.data), *what_was_learnt(self.model)]
        write_report(Path(path), self.engine, evaluation or self.verdict, facts, examples)

    def build_index(self, items: "TableSource | None" = None, *, force: bool = False) -> CatalogueChange:
        """Embed the catalogue and index it again. `items` replaces the catalogue, with no training.

        Losing over a fifth of the items needs `force`. Call `save` to keep the result.
        """
        model, change = self.model, CatalogueChange()
        if items is not None:
            model, change = replace_catalogue(model, KeyedTable.read(items, ITEM, model.schema.columns[ITEM]), force)
        self.model = reindex(model, self.device)
        self.__dict__.pop("engine", None)
        if self._origin:
            self._made_by = "build-index"
        return change

    def save(self, folder: str | os.PathLike[str]) -> str:
        """Make this the folder's current model, and return its id. The previous one is kept."""
        path = Path(folder).resolve()
        # A new index must not undo a training that finished in the meantime.
        based_on = self._origin[1] if self._origin and self._origin[0] == path and self._made_by != "train" else None
        generation = save_model(self.model, ModelFolder(folder), self._made_by, based_on)
        self._origin = (path, generation.id)
        return generation.id

    @property
    def id(self) -> str | None:
        """The id under which the model was loaded or last saved."""
        return self._origin[1] if self._origin else None


def train(
    events: TableSource,
    items: "TableSource | None" = None,
    users: "TableSource | None" = None,
    *,
    config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    columns: Mapping[str, str] | None = None,
    repeats: bool | None = None,
    seed: int | None = None,
    time_limit: str | float | None = None,
    device: str = "auto",
    verbose: bool = True,
) -> Recommender:
    """Train a recommender from DataFrames or files.

    `config` is a `recsys.toml` or a dict of the same shape; `columns`, `repeats` and `seed` override it.
    `time_limit` is seconds, or text such as "10m".

    >>> recommender = recsys.train("events.parquet", items="items.parquet")
    >>> recommender.save("model")
    """
    from recsys.training.budget import Deadline
    from recsys.training.job import train_model

    deadline = Deadline.after(None if time_limit is None else parse_duration(time_limit))
    settings, progress, target = (_settings(config, columns, repeats, seed), Progress(verbose), pick_device(device))
    data = read_dataset(events, items, users, settings.data, settings.seed)
    progress.say(aligned(what_was_read(data)))
    return Recommender(train_model(data, settings, target, deadline, progress), device)


def load(folder: str | os.PathLike[str] = "model", *, device: str = "auto", verify: bool = True) -> Recommender:
    """Open a saved model. Without `verify`, large files are checked by size alone, which is quicker."""
    models = ModelFolder(folder)
    generation = models.current()
    return Recommender(load_model(models, generation, verify), device, (models.path.resolve(), generation.id))


def _settings(config: Any, columns: Mapping[str, str] | None, repeats: bool | None, seed: int | None) -> Config:
    if isinstance(config, str | os.PathLike):
        config = read_config(Path(config))
    elif not isinstance(config, Config):
        config = parse(Config, config or {})
    data = replace(config.data, columns={**config.data.columns, **(columns or {})})
    data = data if repeats is None else replace(data, repeats=repeats)
    return parse(Config, asdict(replace(config, data=data, seed=config.seed if seed is None else seed)))
