"""What `recsys score` was asked to do."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recsys.api.options import Options
from recsys.api.recommender import Recommender
from recsys.batch.run import Run
from recsys.ingest.locations import shown
from recsys.ingest.reading import read_table


@dataclass(frozen=True)
class Job:
    """Plain values, so that it can travel to a worker."""

    model: Path
    output: str
    options: Options
    files: dict[str, str]  # for "users", "only_items" and "exclude_items", where there are any
    device: str = "auto"
    force: bool = False  # lifts the guards

    def run(self, recommender: Recommender, n_shards: int, until: int | None = None) -> Run:
        settings = recommender.model.schema.settings
        tables: dict[str, Any] = {
            name: read_table(path, name.rpartition("_")[2], settings) for name, path in self.files.items()
        }
        return Run(recommender, tables.pop("users", None), replace(self.options, **tables), n_shards, until)

    def described(self) -> dict[str, Any]:
        options = {name: value for name, value in vars(self.options).items() if value is not None}
        return options | {name: shown(path) for name, path in self.files.items()}
