"""The model folder: immutable generations behind one pointer that is swapped atomically.

recsys-model.json        the pointer: the format, and the kept generations, current first
generations/ID.json      a manifest; ID is the start of its own SHA-256
files/SHA256.SUFFIX      contents, shared by the generations that list them
journal.sqlite           events that arrived live, which outlast every generation
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeAlias

from filelock import FileLock, Timeout

from recsys.disk import publish
from recsys.errors import (
    InputError,
    RefusedError,
    RetryableError,
    UnsupportedModelError,
    note,
    reporting_memory,
    suggest,
)
from recsys.parsing import parse

FORMAT = 2
POINTER, JOURNAL = "recsys-model.json", "journal.sqlite"
KEPT_GENERATIONS = 4
QUICK_CHECK_BYTES = 2**22  # a quick load still verifies files up to this size
WAIT_FOR_WRITER_SECONDS = 60
_LOCK, _DRAFT = ".recsys-lock", ".recsys-draft-"
_STORED_NAME = re.compile(r"[0-9a-f]{64}\.(npy|safetensors|arrow|faiss)")
_MANIFEST_NAME = re.compile(r"[0-9a-f]{16}\.json")

Content: TypeAlias = Sequence[bytes | memoryview]  # a file, in pieces
Version: TypeAlias = tuple[Any, Mapping[str, Content]]  # a generation's facts and files


@dataclass(frozen=True)
class Generation:
    id: str
    made_by: str  # the command
    created: str
    abandoned: bool = False  # by a rollback

    @property
    def is_training(self) -> bool:
        return self.made_by in ("train", "demo")


@dataclass(frozen=True)
class StoredFile:
    name: str
    size: int


class ModelFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def generations(self) -> list[Generation]:
        """Current first; none where no model was saved yet."""
        if not (self.path / POINTER).is_file():
            return []
        for name in (POINTER, _LOCK, JOURNAL, f"{JOURNAL}-journal", "files", "generations"):
            if (self.path / name).is_symlink():
                raise InputError(f"{self.path / name} is a link, and a model must not reach outside its folder.")
        with reading(self.path / POINTER):
            pointer = _versioned(self.path / POINTER, (self.path / POINTER).read_bytes())
            generations = [parse(Generation, entry) for entry in pointer["generations"]]
            for generation in generations:
                datetime.fromisoformat(generation.created)
            return generations

    def current(self) -> Generation:
        if not (generations := self.generations()):
            raise InputError(
                f"There is no model in {self.path}.\nMake one with `recsys train`, or name it with --model."
            )
        return generations[0]

    def manifest_path(self, generation: Generation) -> Path:
        return self.path / "generations" / f"{generation.id}.json"

    def open(self, generation: Generation, verify: bool) -> tuple[Any, dict[str, Path]]:
        """The manifest, and the path of each of its files."""
        manifest, files = self._manifest(generation)
        paths = {}
        for part, file in files.items():
            path = paths[part] = self.path / "files" / file.name
            with reading(path):
                if path.is_symlink() or not path.is_file():
                    raise ValueError("it is missing, or is a link")
                if path.stat().st_size != file.size:
                    raise ValueError("its size is not the saved one")
                if (verify or file.size <= QUICK_CHECK_BYTES) and _digest(path) != path.stem:
                    raise ValueError("its checksum is not the saved one")
        return manifest, paths

    def _manifest(self, generation: Generation) -> tuple[Any, dict[str, StoredFile]]:
        path = self.manifest_path(generation)
        with reading(path):
            if not _MANIFEST_NAME.fullmatch(f"{generation.id}.json") or path.is_symlink() or not path.is_file():
                raise ValueError("there is no such generation in this folder")
            content = path.read_bytes()
            if _generation_id(content) != generation.id:
                raise ValueError("its checksum is not the saved one")
            manifest = _versioned(path, content)
            files = {part: parse(StoredFile, entry) for part, entry in manifest["files"].items()}
            if not all(_STORED_NAME.fullmatch(file.name) for file in files.values()):
                raise ValueError("it names a file outside the model")
            return manifest, files

    def check_writable(self) -> None:
        """Refuse now, rather than after the training."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Name a folder with --model.")
        if (self.path / POINTER).exists():
            self.generations()
        elif self.path.is_dir() and any(not path.name.startswith((_LOCK, _DRAFT)) for path in self.path.iterdir()):
            raise RefusedError(f"{self.path} holds files but no model.\nName a new or empty folder with --model.")
        nearest = next(folder for folder in (self.path.absolute(), *self.path.absolute().parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"Cannot write a model into {nearest}. Name another folder with --model.")

    def commit(self, version: Version, made_by: str, based_on: str | None) -> Generation:
        """Add a generation and make it current. Until the last step, readers see the previous one.

        `based_on` is the generation that this one was made from, which must still be current.
        """
        with self._writing() as older:
            if based_on and older and older[0].id != based_on:
                raise RetryableError(f"The model in {self.path} changed while this one was made. Run again.")
            new = Generation(self._store(version), made_by, datetime.now(UTC).isoformat(timespec="seconds"))
            if based_on == new.id:
                return older[0] if older else new  # nothing changed, so the data is no younger
            self._point_to(_worth_keeping([new, *(generation for generation in older if generation.id != new.id)]))
            return new

    def roll_back(self, wanted: str | None) -> Generation:
        """Return to the generation whose id starts with `wanted`, or else to the one before the current one."""
        self.current()
        with self._writing() as (current, *older):
            matches = [entry for entry in [current, *older] if wanted and entry.id.startswith(wanted)]
            if wanted is None:
                matches = [entry for entry in older if not entry.abandoned][:1]
            if len(matches) != 1:
                problem = "no earlier version" if wanted is None else f'no single version "{wanted}"'
                choices = suggest(wanted or "", [entry.id for entry in older])
                raise InputError(f"{self.path} keeps {problem}.\nName one with --to. {choices}")
            target = matches[0]
            self.open(target, verify=True)
            at = (kept := [current, *older]).index(target)
            # The versions that are left behind stay, so that a rollback can be undone.
            left = [replace(entry, abandoned=True) for entry in kept[:at]]
            self._point_to([replace(target, abandoned=False), *left, *kept[at + 1 :]])
            return target

    def rewrite(self, change: Callable[[Generation], Version | None]) -> Generation:
        """Replace every kept generation by `change` of it, where that is not None. Returns the current one."""
        with self._writing() as older:
            kept: dict[str, Generation] = {}
            for generation in older:
                try:
                    version = change(generation)
                except InputError as error:
                    if generation is older[0]:
                        raise
                    note(f"The version {generation.id} cannot be rewritten, so it is deleted: {error}")
                    continue
                if version:
                    generation = replace(generation, id=self._store(version))
                kept.setdefault(generation.id, generation)
            self._point_to(list(kept.values()))
            return next(iter(kept.values()))

    @contextmanager
    def _writing(self) -> Iterator[list[Generation]]:
        self.check_writable()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.path.chmod(0o700)
            with FileLock(self.path / _LOCK, timeout=WAIT_FOR_WRITER_SECONDS, mode=0o600):
                if not (older := self.generations()):
                    self._point_to([])  # claims the folder, so that a first save that is killed can be run again
                for name in ("files", "generations"):
                    (self.path / name).mkdir(mode=0o700, exist_ok=True)
                try:
                    yield older
                finally:
                    self._sweep()
        except Timeout as error:
            raise RetryableError(f"Another process is writing to {self.path}. Run again when it is done.") from error
        except OSError as error:
            raise RetryableError(
                f"Cannot save to {self.path}: {error}.\nThe previous model, if any, is unchanged."
            ) from error

    def _store(self, version: Version) -> str:
        facts, files = version
        stored = {part: asdict(self._store_file(part, content)) for part, content in files.items()}
        manifest = json.dumps({"format": FORMAT, "facts": facts, "files": stored}, sort_keys=True).encode()
        self._place([manifest], self.path / "generations" / f"{_generation_id(manifest)}.json")
        return _generation_id(manifest)

    def _store_file(self, part: str, content: Content) -> StoredFile:
        checksum = hashlib.sha256()
        for piece in content:
            checksum.update(piece)
        path = self.path / "files" / (checksum.hexdigest() + Path(part).suffix)
        if path.is_symlink() or not path.is_file() or _digest(path) != path.stem:
            self._place(content, path)
        return StoredFile(path.name, path.stat().st_size)

    def _point_to(self, kept: list[Generation]) -> None:
        pointer = json.dumps({"format": FORMAT, "generations": [asdict(entry) for entry in kept]}, indent=2)
        self._place([pointer.encode()], self.path / POINTER)

    def _place(self, content: Content, path: Path) -> None:
        handle, draft = tempfile.mkstemp(prefix=_DRAFT, dir=self.path)
        with os.fdopen(handle, "wb") as file:
            file.writelines(content)
        publish(Path(draft), path)

    def _sweep(self) -> None:
        """Delete our own drafts, and whatever no kept generation lists."""
        for draft in self.path.glob(f"{_DRAFT}*"):
            draft.unlink()
        kept = self.generations()
        try:
            wanted = {file.name for generation in kept for file in self._manifest(generation)[1].values()}
        except InputError:
            return  # an old manifest is damaged, so there is no telling what it needs
        wanted |= {f"{generation.id}.json" for generation in kept}
        for folder, ours in (("files", _STORED_NAME), ("generations", _MANIFEST_NAME)):
            for path in (self.path / folder).iterdir():
                if ours.fullmatch(path.name) and path.name not in wanted:
                    path.unlink()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong in here, that file of a model is at fault."""
    try:
        with reporting_memory():
            yield
    except (UnsupportedModelError, RetryableError):
        raise
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: a model is private to the account that saved it.") from error
    except Exception as error:
        raise InputError(
            f"{path} is damaged: {str(error)[:300]}.\nRestore the folder from a copy, or use `recsys rollback`."
        ) from error


def _worth_keeping(generations: list[Generation]) -> list[Generation]:
    """The newest few, and the last two trainings, however many updates came after them."""
    trainings = [generation for generation in generations if generation.is_training and not generation.abandoned][:2]
    return [entry for age, entry in enumerate(generations) if age < KEPT_GENERATIONS or entry in trainings]


def _versioned(path: Path, content: bytes) -> Any:
    document = json.loads(content)
    if document["format"] > FORMAT:
        raise UnsupportedModelError(
            f"{path} has format {document['format']}, and this recsys reads up to {FORMAT}. Upgrade recsys."
        )
    return document


def _generation_id(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()[:16]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
