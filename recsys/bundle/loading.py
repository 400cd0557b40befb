"""Opening a generation of a model folder."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from recsys.bundle.checks import check_model
from recsys.bundle.folder import Generation, ModelFolder, StoredFile, reading
from recsys.bundle.format import model_of, version_of
from recsys.bundle.migration import migrated
from recsys.bundle.parts import Parts
from recsys.bundle.writer import Version
from recsys.errors import InputError
from recsys.model.model import Model


@dataclass(frozen=True)
class Loaded:
    """A model as it was opened, with the files that a changed one can share."""

    model: Model
    generation: Generation
    parts: Parts
    is_verified: bool

    @property
    def is_stored(self) -> bool:
        return all(path.exists() for path in self.parts.paths.values())

    def successor(self, model: Model, folder: ModelFolder) -> Version:
        version = version_of(model, self.parts)
        self.verify(folder, but_for=[file for file in version[1].values() if isinstance(file, Path)])
        return version

    def verify(self, folder: ModelFolder, but_for: Collection[Path] = ()) -> None:
        """Damage to a file must not pass into the one that replaces it, which gets a checksum of its own."""
        for path in () if self.is_verified else set(self.parts.paths.values()).difference(but_for):
            folder.checked_path(StoredFile(path.name, path.stat().st_size), verify=True)


def open_model(folder: ModelFolder, generation: Generation, verify: bool, mapped: bool = True) -> Loaded:
    """Unless `mapped`, it is read whole, so that nothing that happens to its files can reach it."""
    manifest, paths = folder.open(generation, verify)
    # Checksums show that the files are whole, but not that recsys wrote them.
    with reading(folder.manifest_path(generation)):
        stored = Parts({part: path.absolute() for part, path in paths.items()}, mapped)
        facts, parts = migrated(manifest["format"], manifest["facts"], stored)
        model = model_of(facts, parts)
        check_model(model, verify)
    return Loaded(model, generation, parts, verify)


def load_model(folder: ModelFolder, generation: Generation, verify: bool) -> Model:
    return open_model(folder, generation, verify).model


def latest_model(folder: ModelFolder) -> Model | None:
    """The newest one that can be opened. A training must be able to replace one that cannot."""
    for generation in folder.generations():
        with suppress(InputError):
            return load_model(folder, generation, verify=False)
    return None
