"""What Postgres and Redis have in common as outputs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from recsys.batch.output import LIST_COLUMNS, LocalOutput
from recsys.disk import cache_for
from recsys.errors import RefusedError
from recsys.ingest.locations import Location, shown


class DatabaseOutput(LocalOutput):
    """It is written in one step, as a file is. Until then the finished parts wait in this account's cache."""

    def __init__(self, location: Location) -> None:
        super().__init__(cache_for("outputs", shown(location)) / "lists.parquet")
        self.location, self.name = location, shown(location)

    def check(self, inputs: Iterable[Location], columns: Sequence[str] = LIST_COLUMNS) -> None:
        if self.name in map(shown, inputs):
            raise RefusedError(f"The output {self.name} would overwrite an input. Choose another.")
        self.check_place(columns)
        with self.failures():
            Path(self.path.parent).mkdir(mode=0o700, parents=True, exist_ok=True)

    def check_place(self, columns: Sequence[str]) -> None:
        raise NotImplementedError
