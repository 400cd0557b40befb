"""What a training takes over from the folder whose model it is to replace."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

from recsys.api.questions import asking_all_at_once
from recsys.api.summary import Line
from recsys.bundle.decisions import Decisions, stored_choices
from recsys.bundle.erased import read_erasures
from recsys.bundle.folder import ModelFolder
from recsys.bundle.journal import Journal
from recsys.bundle.loading import latest_model
from recsys.config import Config, read_config
from recsys.data.dataset import Dataset
from recsys.data.erasures import Erasures
from recsys.data.prepare import Sources, prepare
from recsys.errors import InputError, note
from recsys.ingest import text_model
from recsys.ingest.reading import TableSource, read_table
from recsys.ingest.roles import EVENT_ROLES, ITEM, USER
from recsys.model.model import Model
from recsys.updating.collapse import Eligible, check_eligible
from recsys.updating.replacement import check_replacement


@dataclass(frozen=True)
class Replaced:
    settings: Config = field(default_factory=Config)
    decisions: Decisions = field(default_factory=Decisions)
    erasures: Erasures = field(default_factory=Erasures.none)
    current: Model | None = None
    n_in_journal: int = 0  # of the current model's events

    @classmethod
    def of(cls, folder: ModelFolder) -> Self:
        if not folder.holds_real_model():
            return cls(erasures=read_erasures(folder))
        (settings, decisions), current = stored_choices(folder), latest_model(folder)
        n_in_journal = Journal(folder.path).count(0, current.journal_place) if current else 0
        settings = replace(settings.at_effort(Config.effort), seed=Config.seed)
        return cls(settings, decisions, read_erasures(folder), current, n_in_journal)

    def afresh(self) -> Self:
        if self.decisions != Decisions():
            note("Starting afresh drops the current model's standing rules and removed items, but for any given now.")
        return type(self)(erasures=self.erasures)

    def read(
        self, events: TableSource, items: TableSource | None, users: TableSource | None, given: dict[str, Any]
    ) -> tuple[Config, Sources, Dataset]:
        """Under the folder's settings, with those that are `given` laid over them."""
        return asking_all_at_once(partial(self._read, events, items, users), given)

    def _read(
        self, events: TableSource, items: TableSource | None, users: TableSource | None, given: dict[str, Any]
    ) -> tuple[Config, Sources, Dataset]:
        settings, kept = read_config(given, self.settings), self.settings.data
        if kept.text_model and settings.data.text_model == kept.text_model != read_config(given).data.text_model:
            text_model.require_allowed(kept.text_model)
        table = read_table(events, "events", settings.data)
        # An update's export may have had other names. A column that is really gone shows in the comparison.
        trained = self.current.schema.columns if self.current else {}
        gone = [role for role, name in kept.columns.items() if role in EVENT_ROLES and name and not table.find(name)]
        columns = {role: name for role, name in kept.columns.items() if role not in gone}
        columns |= {role: name for role in gone if (name := table.find(trained.get(role)))}
        settings = read_config(given, replace(self.settings, data=replace(kept, columns=columns)))
        sources = Sources.read(replace(table, settings=settings.data), items, users, settings.data)
        return (
            settings,
            sources,
            prepare(sources, settings.seed, self.current.data if self.current else None, self.erasures),
        )

    def check(self, settings: Config, data: Dataset, force: bool) -> None:
        """Refuse now, rather than after the training."""
        if self.current and not force:
            check_replacement(self.current, data, self.n_in_journal)
        eligible = Eligible.of(settings, data, data.items.catalogue_without(self.decisions.removed))
        check_eligible(Eligible.of_model(self.current) if self.current else None, eligible, force)

    def in_words(self, sources: Sources, data: Dataset) -> Iterator[Line]:
        kept = [f"{section}.{name}" for section, name in _chosen(self.settings)]
        kept += [f"{len(self.decisions.removed):,} removed items"] * bool(self.decisions.removed)
        kept += ["the item table"] * (data.schema.has_catalogue and not sources.items)
        kept += ["the user table"] * (data.findings.described_users is not None and not sources.users)
        if kept:
            yield "kept", f"from the current model: {', '.join(kept)}"

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """A setting that is not on the command line would be a puzzle in an error."""
        try:
            yield
        except InputError as error:
            if not (chosen := ", ".join(map(".".join, _chosen(self.settings)))):
                raise
            raise InputError(f"{error}\nThe current model's {chosen} still hold. --fresh drops them.") from error


def _chosen(settings: Config) -> list[tuple[str, str]]:
    """Those that are not the defaults, by section and name. The ids' columns are found again anyway."""
    columns = {role: name for role, name in settings.data.columns.items() if role not in (USER, ITEM)}
    values, usual = asdict(replace(settings, data=replace(settings.data, columns=columns))), asdict(Config())
    sections = (section for section in values if isinstance(values[section], dict))
    return [
        (section, name)
        for section in sections
        for name, value in values[section].items()
        if value != usual[section][name]
    ]
