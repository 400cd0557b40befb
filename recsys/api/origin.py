"""Where a model came from, and what has been done to it since."""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from recsys.bundle.decisions import Decisions
from recsys.bundle.erased import read_erasures
from recsys.bundle.folder import Generation, ModelFolder
from recsys.bundle.journal import Journal
from recsys.bundle.loading import Loaded
from recsys.data.erasures import Erasures
from recsys.model.model import Model

TRAINING = "train"


@dataclass(frozen=True)
class Origin:
    path: Path | None = None
    generation: Generation | None = None  # that it was loaded from, or last saved as
    made_by: str | None = TRAINING  # the command behind its unsaved changes
    decisions: Decisions = field(default_factory=Decisions)  # the folder's, when it last read them
    is_forced: bool = False  # the guards were lifted for its unsaved changes
    forgotten: tuple[tuple[pa.Array, Tensor], ...] = ()  # users who are still in the folder, and their sessions
    restored_users: pa.Array | None = None  # whose erasure the folder still records
    catalogue_time: int = 0  # when training read an item table, which overrules the items that were posted before
    loaded: Loaded | None = None  # from its folder

    @cached_property
    def journal(self) -> Journal | None:
        return Journal(self.path) if self.path else None

    def changed_by(self, command: str, force: bool) -> Self:
        made_by = TRAINING if self.made_by == TRAINING else command
        return replace(self, made_by=made_by, is_forced=self.is_forced or force)

    def restoring(self, users: pa.Array) -> Self:
        earlier = [] if self.restored_users is None else [self.restored_users]
        forgotten = tuple((ids.filter(pc.invert(pc.is_in(ids, users))), sessions) for ids, sessions in self.forgotten)
        return replace(self, forgotten=forgotten, restored_users=pa.concat_arrays([*earlier, users]))

    def erasures(self, *others: Path) -> Erasures:
        """Those that its folder and the `others` have by now, with its own unsaved ones."""
        stored = [read_erasures(ModelFolder(path)) for path in {self.path, *others} if path]
        erasures = reduce(Erasures.plus, stored or [Erasures.none()])
        if self.restored_users is not None:
            erasures = erasures.without(self.restored_users)
        return reduce(Erasures.plus, (Erasures.as_of_now(*entry) for entry in self.forgotten), erasures)


def decisions_of(model: Model) -> Decisions:
    return Decisions(model.config.rules, model.removed)


def with_decisions(model: Model, decisions: Decisions) -> Model:
    if decisions == decisions_of(model):
        return model
    return replace(model, config=replace(model.config, rules=decisions.rules), removed=decisions.removed)
