"""Where a model came from, and what saving it there involves."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import pyarrow as pa
import torch
from torch import Tensor

from recsys.bundle.folder import Generation, ModelFolder
from recsys.bundle.format import load_model, version_of
from recsys.bundle.journal import Journal
from recsys.bundle.writer import Version, writing
from recsys.errors import RefusedError, RetryableError, note
from recsys.evaluation.verdict import losses
from recsys.model.model import Model
from recsys.updating.update import forget

TRAINING = "train"


@dataclass(frozen=True)
class Origin:
    path: Path | None = None
    generation: Generation | None = None  # that it was loaded from, or last saved as
    made_by: str | None = TRAINING  # the command behind its unsaved changes
    forgotten: tuple[tuple[pa.Array, Tensor], ...] = ()  # users who are still in the folder, and their sessions

    @cached_property
    def journal(self) -> Journal | None:
        return Journal(self.path) if self.path else None

    def changed_by(self, command: str) -> Self:
        return self if self.made_by == TRAINING else replace(self, made_by=command)

    def saved(self, model: Model, folder: ModelFolder, force: bool) -> Self:
        path = folder.path.resolve()
        is_origin, is_unsaved_training = path == self.path, self.made_by == TRAINING
        if is_unsaved_training and not force and (lost := losses(model.record.verdict)) and folder.generations():
            raise RefusedError(
                f"The new model clearly loses to {' and '.join(lost)}, so {folder.path} keeps its current one.\n"
                "Check that the export is whole and recent. To use the new model anyway, add --force."
            )
        users = pa.concat_arrays([pa.array([], pa.large_string()), *(users for users, _ in self.forgotten)])
        sessions = torch.cat([torch.arange(0), *(sessions for _, sessions in self.forgotten)])
        if len(users) and folder.generations():
            sessions = Journal(path).forget(users, sessions)
        # A change must not undo another that finished in the meantime. Saving an unchanged model is a choice of it.
        based_on = self.generation.id if is_origin and self.generation and self.made_by else None
        made_by = self.made_by or (self.generation.made_by if is_origin and self.generation else TRAINING)
        version = version_of(model if is_origin else replace(model, journal_place=0))

        def without_them(kept: Generation) -> Version | None:
            before = load_model(folder, kept, verify=True)
            return None if (after := forget(before, users, sessions)) is before else version_of(after)

        with writing(folder) as writer:
            if based_on and writer.kept and writer.kept[0].id != based_on:
                raise RetryableError(f"The model in {folder.path} changed while this one was made. Run again.")
            writer.add(version, made_by if is_origin else TRAINING, unless_same=bool(based_on))
            if len(users):
                writer.rewrite_older(without_them)
        if is_unsaved_training and (unread := Journal(path).count(model.journal_place if is_origin else 0)):
            note(
                f"The journal holds {unread:,} events that this training did not use. They still reach their users' "
                "lists. `recsys update` adds them to the model, and `recsys train --from` learns from them."
            )

        return type(self)(path, writer.kept[0], None)
