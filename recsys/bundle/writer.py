"""Changing a model folder. Until the pointer is swapped, readers see nothing of it."""

import errno
import hashlib
import json
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recsys.bundle.folder import (
    FILE_THREADS,
    FORMAT,
    LOCK,
    MANIFEST_NAME,
    POINTER,
    STORED_NAME,
    WAIT_FOR_WRITER_SECONDS,
    Generation,
    ModelFolder,
    Pointer,
    StoredFile,
    file_digest,
    generation_id,
)
from recsys.disk import publish, share_like
from recsys.errors import InputError, RefusedError, RetryableError, note, suggest

KEPT_GENERATIONS = 4
_DRAFT, _PARTS = ".recsys-draft-", ("files", "generations")
_ALLOWED_AT_FIRST = (LOCK, _DRAFT, "lost+found")  # a new volume has the last

type Content = Sequence[bytes | memoryview]  # a file, in pieces
type Version = tuple[Any, Mapping[str, Content | Path]]  # a generation's facts, and its new or stored files


def check_writable(folder: ModelFolder) -> None:
    """Refuse now, rather than after the training."""
    path = folder.path
    with _failures(path):
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Name a folder with --model.")
        if (path / POINTER).exists():
            folder.generations()
        elif path.is_dir() and any(not entry.name.startswith(_ALLOWED_AT_FIRST) for entry in path.iterdir()):
            raise RefusedError(f"{path} holds files but no model.\nName a new or empty folder with --model.")
        nearest = next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())
        for place in (nearest, *(part for name in _PARTS if (part := path / name).exists())):
            if not place.is_dir() or not os.access(place, os.W_OK | os.X_OK):
                raise InputError(f"Cannot write a model into {place}. Let this account, or name another with --model.")


@contextmanager
def writing(folder: ModelFolder) -> Iterator["Writer"]:
    """Alone among writers. All that was done takes effect at the end, in one step; or after an error, none of it."""
    check_writable(folder)
    with _failures(folder.path):
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder.path / LOCK, timeout=WAIT_FOR_WRITER_SECONDS):
            writer = Writer(folder)
            try:
                yield writer
                writer.swap_pointer()
            finally:
                _sweep(folder)


@contextmanager
def _failures(path: Path) -> Iterator[None]:
    try:
        yield
    except Timeout as error:
        raise RetryableError(f"Another process is writing to {path}. Run again when it is done.") from error
    except OSError as error:
        kind = InputError if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS) else RetryableError
        raise kind(f"Cannot save to {path}: {error}.\nThe previous model, if any, is unchanged.") from error


class Writer:
    def __init__(self, folder: ModelFolder) -> None:
        self.folder, self.path, pointer = folder, folder.path, folder.pointer()
        self.kept, self.erased = pointer.generations, pointer.erased
        if not self.kept:
            self._claim()
        for name in _PARTS:
            (self.path / name).mkdir(mode=0o700, exist_ok=True)
        folder.share(self.path / LOCK)

    def _claim(self) -> None:
        """A folder that was made for a group stays so. One that is open to all, as `mkdir` leaves it, was no choice."""
        self.swap_pointer()  # so that a first save that is killed can be run again
        if is_open_to_all := self.path.stat().st_mode & stat.S_IRWXO:
            with suppress(OSError):  # a mounted volume may have another owner; what we write in it is private anyway
                self.path.chmod(0o700)
        for name in _PARTS:
            (self.path / name).mkdir(mode=0o700, exist_ok=True)
            if not is_open_to_all:
                share_like(self.path / name, self.path)

    def add(self, version: Version, made_by: str, unless_same: bool = False) -> None:
        """As the current generation. With `unless_same`, one that changes nothing leaves that as old as it is."""
        new = Generation(self._store(version), made_by, datetime.now(UTC).isoformat(timespec="seconds"))
        if not (unless_same and self.kept and self.kept[0].id == new.id):
            self.kept = _worth_keeping([new, *(generation for generation in self.kept if generation.id != new.id)])

    def return_to(self, wanted: str | None) -> None:
        """To the generation whose id starts with `wanted`, or else to the one before the current one."""
        kept, older = self.kept, self.kept[1:]
        matches = [entry for entry in kept if wanted and entry.id.startswith(wanted)]
        if wanted is None:
            matches = [entry for entry in older if not entry.abandoned][:1]
        if len(matches) != 1:
            problem = "no earlier version" if wanted is None else f'no single version "{wanted}"'
            choices = suggest(wanted or "", [entry.id for entry in older])
            raise InputError(f"{self.path} keeps {problem}.\nName one with --to. {choices}")
        at = kept.index(target := matches[0])
        self.folder.open(target, verify=True)
        # The versions that are left behind stay, so that a rollback can be undone.
        left = [replace(entry, abandoned=True) for entry in kept[:at]]
        self.kept = [replace(target, abandoned=False), *left, *kept[at + 1 :]]

    def rewrite_older(self, change: Callable[[Generation], Version | None]) -> None:
        """Replace every generation but the current one by `change` of it, where that is not None."""
        kept = {self.kept[0].id: self.kept[0]}
        for generation in self.kept[1:]:
            try:
                version = change(generation)
            except (InputError, RefusedError) as error:
                note(f"The version {generation.id} cannot be rewritten, so it is deleted: {error}")
                continue
            if version:
                generation = replace(generation, id=self._store(version))
            kept.setdefault(generation.id, generation)
        self.kept = list(kept.values())

    def set_erased(self, content: Content) -> None:
        self.erased = self._store_file("erased.npy", content)

    def swap_pointer(self) -> None:
        pointer = json.dumps(asdict(Pointer(self.kept, self.erased)), indent=2)
        self._place([pointer.encode()], self.path / POINTER)

    def _store(self, version: Version) -> str:
        facts, files = version
        with ThreadPoolExecutor(FILE_THREADS) as pool:
            stored = dict(zip(files, map(asdict, pool.map(self._store_file, files, files.values())), strict=True))
        manifest = json.dumps({"format": FORMAT, "facts": facts, "files": stored}, sort_keys=True).encode()
        self._place([manifest], self.path / "generations" / f"{generation_id(manifest)}.json")
        return generation_id(manifest)

    def _store_file(self, part: str, content: Content | Path) -> StoredFile:
        if isinstance(content, Path):
            return StoredFile(content.name, content.stat().st_size)
        checksum = hashlib.sha256()
        for piece in content:
            checksum.update(piece)
        path = self.path / "files" / (checksum.hexdigest() + Path(part).suffix)
        if path.is_symlink() or not path.is_file() or file_digest(path) != path.stem:
            self._place(content, path)
        return StoredFile(path.name, path.stat().st_size)

    def _place(self, content: Content, path: Path) -> None:
        handle, draft = tempfile.mkstemp(prefix=_DRAFT, dir=self.path)
        with os.fdopen(handle, "wb") as file:
            file.writelines(content)
        self.folder.share(Path(draft))
        publish(Path(draft), path)


def roll_back(folder: ModelFolder, wanted: str | None) -> Generation:
    folder.current()
    with writing(folder) as writer:
        writer.return_to(wanted)
    return writer.kept[0]


def _sweep(folder: ModelFolder) -> None:
    """Delete our own drafts, and whatever no kept generation lists."""
    for draft in folder.path.glob(f"{_DRAFT}*"):
        draft.unlink()
    pointer = folder.pointer()
    kept = pointer.generations
    try:
        wanted = {file.name for generation in kept for file in folder.manifest(generation)[1].values()}
    except InputError:
        return  # an old manifest is damaged, so there is no telling what it needs
    wanted |= {f"{generation.id}.json" for generation in kept} | ({pointer.erased.name} if pointer.erased else set())
    for name, ours in (("files", STORED_NAME), ("generations", MANIFEST_NAME)):
        for path in (folder.path / name).iterdir():
            if ours.fullmatch(path.name) and path.name not in wanted:
                path.unlink()


def _worth_keeping(generations: list[Generation]) -> list[Generation]:
    """The newest few, and the last two trainings, however many updates came after them."""
    trainings = [generation for generation in generations if generation.is_training and not generation.abandoned][:2]
    return [entry for age, entry in enumerate(generations) if age < KEPT_GENERATIONS or entry in trainings]
