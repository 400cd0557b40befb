"""`load`, and the `Recommender` that it returns."""

import os
from dataclasses import replace
from functools import reduce

import torch

from recsys.api import inputs, saving
from recsys.api.answering import Answering
from recsys.api.inputs import Ids
from recsys.api.live import events_to_add
from recsys.api.origin import Origin, decisions_of
from recsys.api.posted_items import posted_items
from recsys.bundle.folder import Generation, ModelFolder
from recsys.bundle.loading import open_model
from recsys.config import Config, ConfigSource, read_config
from recsys.data import growth
from recsys.device import pick_device
from recsys.errors import InputError
from recsys.ingest import text_model
from recsys.ingest.ids import canonical
from recsys.ingest.keyed import KeyedTable
from recsys.ingest.reading import TableSource
from recsys.ingest.roles import ITEM, USER
from recsys.model.model import Model
from recsys.updating import update as updating
from recsys.updating.catalogue import CatalogueChange, compare_catalogues, reindex
from recsys.updating.collapse import check_change
from recsys.updating.forgetting import count_to_forget, forget, sessions_of
from recsys.updating.update import Additions, Change

ROWS_WORTH_A_GPU = 3_000_000


class Recommender(Answering):
    """A trained model, ready to answer. Get one from `recsys.train` or `recsys.load`.

    Wherever ids are asked for, give one id, a list of them, or a table: a DataFrame or a `Path`.
    """

    @property
    def _counting_device(self) -> torch.device:
        return pick_device(self._device_name, len(self.model.data.events) + len(self.model.items) >= ROWS_WORTH_A_GPU)

    def build_index(self, items: TableSource | None = None, *, force: bool = False) -> CatalogueChange:
        """Embed the catalogue and index it again. `items` replaces the catalogue, with no training.

        Losing over a fifth of the items, or most of those that the rules allow, needs `force`. Call `save` to keep
        the result.
        """
        posted, item_place = posted_items(self.model, self.origin.journal)
        with text_model.running_on(self._device_name):
            data = reduce(growth.with_items, posted, self.model.data)
            if items is not None:
                data = growth.with_catalogue(data, KeyedTable.read(items, ITEM, data.schema.settings))
        model = replace(self.model.with_tables(data), item_place=item_place)
        change, _ = compare_catalogues(self.model, model, force)
        if len(model.data.events.changed):  # an update has put this off
            model = model.recounted(model.data, model.clock, self._counting_device)
        self._become(reindex(model, self._counting_device, retune=True), "build-index", force)
        return change

    def update(
        self,
        events: TableSource | None = None,
        items: TableSource | None = None,
        users: TableSource | None = None,
        *,
        remove_items: Ids | None = None,
        restore_items: Ids | None = None,
        forget_users: Ids | None = None,
        restore_users: Ids | None = None,
        force: bool = False,
    ) -> Change:
        """Add events, and add or change items and users, with no training. The journal's events and items join too.

        Call `save` to keep the result. That also erases `forget_users` from the folder's older versions.
        Removed items and erased people stay out, whatever later tables hold, until they are restored.

        >>> recommender.update(events=next_week, remove_items=["P042"])
        """
        model, origin, settings = self.model, self.origin, self.model.schema.settings
        forgotten, restored = (inputs.id_list(model, ids, USER) for ids in (forget_users, restore_users))
        origin = origin if restored is None else origin.restoring(canonical(restored))
        exports, place = events_to_add(model, origin.journal, events, force)
        posted, item_place = posted_items(model, origin.journal)
        additions = Additions(
            events=exports,
            posted=posted,
            items=None if items is None else KeyedTable.read(items, ITEM, settings, may_be_empty=True),
            users=None if users is None else KeyedTable.read(users, USER, settings, may_be_empty=True),
        ).without(origin.erasures(), model.users.ids)
        removed = inputs.removed_items(model, remove_items, restore_items)
        with text_model.running_on(self._device_name):
            model, change = updating.update(model, additions, removed, self._counting_device, force)
        if forgotten is not None:
            forgotten = model.users.ids.stored_form(forgotten)
            change = replace(change, forgotten_users=count_to_forget(model, forgotten, force))
            origin = replace(origin, forgotten=(*origin.forgotten, (forgotten, sessions_of(model, forgotten))))
            model = forget(model, origin.erasures())
        self._become(replace(model, journal_place=place, item_place=item_place), "update", force, origin)
        return change

    def configure(self, config: ConfigSource) -> None:
        """Take standing rules, and ways of reading files, from a `recsys.toml` or a dict. The rest needs training.

        >>> recommender.configure({"rules": {"where": ["price>0"]}})
        """
        model, stored = self.model, self.model.schema.settings
        given = read_config(config, Config(data=replace(stored, text_model=None), rules=model.config.rules))
        if given.data.text_model:
            text_model.allow(given.data.text_model)
        schema = replace(model.schema, settings=replace(given.data, text_model=stored.text_model))
        model = replace(
            model.with_tables(replace(model.data, schema=schema)), config=replace(model.config, rules=given.rules)
        )
        self._hold(model, self.origin.changed_by("update", False))  # unchecked: a rule's column may come later

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> str:
        """Make this the folder's current model, and return its id. The previous one is kept.

        The folder's rules, removed items and erasures hold, but for those that were changed here. It takes `force`
        to replace a model with one that loses to a baseline, lacks much of its data, or has next to nothing to list.
        """
        self._hold(*saving.save(self.model, self.origin, ModelFolder(folder), force))
        assert self.id
        return self.id

    def _become(self, model: Model, made_by: str, force: bool, origin: Origin | None = None) -> None:
        check_change(self.model, model, force)
        self._hold(model, (origin or self.origin).changed_by(made_by, force))

    def _hold(self, model: Model, origin: Origin) -> None:
        if model is not self.model:
            self.__dict__.pop("engine", None)
        self.model, self.origin = model, origin
        for name in ("live", "_live_for_large_jobs"):  # the folder, and so the journal, may be another
            self.__dict__.pop(name, None)


def load(folder: str | os.PathLike[str] = "model", *, device: str = "auto", verify: bool = True) -> Recommender:
    """Open a saved model. Without `verify`, large files are checked by size alone, which is quicker.

    >>> recommender = recsys.load("model")
    """
    models = ModelFolder(folder)
    while True:
        generation = models.current()
        try:
            return load_version(models, generation, device, verify)
        except InputError:
            if models.current() == generation:  # else a writer replaced it while it was being opened
                raise


def load_version(
    folder: ModelFolder, generation: Generation, device: str, verify: bool, mapped: bool = True
) -> Recommender:
    loaded = open_model(folder, generation, verify, mapped)
    origin = Origin(folder.path.resolve(), generation, None, decisions_of(loaded.model), loaded=loaded)
    return Recommender(loaded.model, device, origin)
