"""Making a model the current one of a folder. Every command that changes a folder passes the guards here."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch

from recsys.api.origin import TRAINING, Origin, decisions_of, with_decisions
from recsys.api.tidying import tidy_journal
from recsys.bundle.decisions import Decisions, stored_choices
from recsys.bundle.erased import read_erasures, write_erasures
from recsys.bundle.folder import Generation, ModelFolder
from recsys.bundle.format import version_of
from recsys.bundle.journal import Journal
from recsys.bundle.loading import latest_model, load_model
from recsys.bundle.writer import Version, writing
from recsys.data.erasures import Erasures
from recsys.errors import RefusedError, RetryableError
from recsys.evaluation.verdict import losses
from recsys.model.model import Model
from recsys.updating.collapse import Eligible, check_eligible
from recsys.updating.forgetting import forget
from recsys.updating.replacement import check_replacement


def save(model: Model, origin: Origin, folder: ModelFolder, force: bool) -> tuple[Model, Origin]:
    """Returns the model as it was saved: under the folder's decisions, and without the people who were erased."""
    path, generation = folder.path.resolve(), origin.generation
    is_origin, is_training = path == origin.path, origin.made_by == TRAINING
    made_by = (origin.made_by or (generation.made_by if generation else TRAINING)) if is_origin else TRAINING
    with writing(folder) as writer:
        model = model if is_origin else replace(model, journal_place=0, item_place=_item_place(origin, folder))
        # A change must not undo another that finished in the meantime. Saving an unchanged model is a choice of it.
        is_change = bool(is_origin and origin.made_by and generation and writer.kept)
        if is_change and generation and writer.kept[0].id != generation.id:
            raise RetryableError(f"The model in {folder.path} changed while this one was made. Run again.")
        if has_model := bool(writer.kept) and (is_origin or folder.holds_real_model()):
            known = origin.decisions if is_origin or not origin.path else Decisions()  # another folder's are all news
            model = with_decisions(model, stored_choices(folder)[1].with_changes(known, decisions_of(model)))
        if is_training and writer.kept and not force:
            _check_verdict(model, folder)
        force = force or origin.is_forced
        loaded = origin.loaded if is_origin and origin.loaded and origin.loaded.is_stored else None
        parent = loaded.model if loaded and writer.kept and loaded.generation.id == writer.kept[0].id else None
        current = (parent or latest_model(folder)) if has_model and not force else None
        if current and not is_origin:
            check_replacement(current, model.data, Journal(path).count(0, current.journal_place))
        check_eligible(Eligible.of_model(current) if current else None, Eligible.of_model(model), force)
        erasures = _erased_from_journal(origin, path)
        has_erasures = not all(map(torch.equal, erasures.leaves(), read_erasures(folder).leaves()))
        before = model
        if erasures and (has_erasures or not parent or _may_hold(model, erasures, parent)):
            model = forget(model, erasures)
        if loaded and (has_erasures or model is not before):  # a patch would leave them in the file under it
            loaded.verify(folder)
            loaded = None
        writer.add(loaded.successor(model, folder) if loaded else version_of(model), made_by, unless_same=is_change)
        if has_erasures:
            write_erasures(writer, erasures)
            writer.rewrite_older(partial(_forgetting, folder, erasures))
    tidy_journal(folder, model if is_training else None)
    return model, Origin(path, writer.kept[0], None, decisions_of(model), loaded=loaded)


def _may_hold(model: Model, erasures: Erasures, parent: Model) -> bool:
    """The folder's current model holds nobody who was erased, so only the users who changed since need a look."""
    events = model.data.events
    if events.base is not parent.data.events.base:
        return True
    new = torch.arange(len(parent.users.ids), events.n_users)
    return erasures.name_any(model.users, torch.cat([events.users, new]))


def _item_place(origin: Origin, folder: ModelFolder) -> int:
    """For a model that is new to the folder. Without an item table of its own, it lacks what the last one did."""
    journal = Journal(folder.path)
    if origin.catalogue_time or not journal.last_item_place():
        return journal.last_item_place(origin.catalogue_time)
    return current.item_place if (current := latest_model(folder)) else 0


def _check_verdict(model: Model, folder: ModelFolder) -> None:
    if lost := losses(model.record.verdict):
        raise RefusedError(
            f"The new model clearly loses to {' and '.join(lost)}, so {folder.path} keeps its current one.\n"
            "Check that the export is whole and recent. To use the new model anyway, add --force."
        )


def _erased_from_journal(origin: Origin, path: Path) -> Erasures:
    """All that hold for this folder. Its journal may know of more sessions of those who were just forgotten."""
    if not origin.forgotten:
        return origin.erasures(path)
    users, sessions = zip(*origin.forgotten, strict=True)
    everybody = pa.concat_arrays(users)
    return origin.erasures(path).plus(
        Erasures.as_of_now(everybody, Journal(path).forget(everybody, torch.cat(sessions)))
    )


def _forgetting(folder: ModelFolder, erasures: Erasures, generation: Generation) -> Version | None:
    before = load_model(folder, generation, verify=True)
    return None if (after := forget(before, erasures)) is before else version_of(after)
