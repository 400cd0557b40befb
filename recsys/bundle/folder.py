"""The model folder: immutable generations behind one pointer that is swapped atomically.

recsys-model.json        the pointer: the format, and the kept generations, current first
generations/ID.json      a manifest; ID is the start of its own SHA-256
files/SHA256.SUFFIX      contents, shared by the generations that list them
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recsys.config import parse
from recsys.disk import publish
from recsys.errors import InputError, RefusedError, RetryableError

FORMAT = 1
POINTER = "recsys-model.json"
KEPT_GENERATIONS = 4
QUICK_CHECK_BYTES = 2**22  # a quick load still verifies files up to this size
WAIT_FOR_WRITER_SECONDS = 60
_LOCK, _DRAFT = ".recsys-lock", ".recsys-draft-"
_STORED_NAME = re.compile(r"[0-9a-f]{64}\.(npy|safetensors|arrow|faiss)")
_MANIFEST_NAME = re.compile(r"[0-9a-f]{16}\.json")

Writer = Callable[[Path], object]


@dataclass(frozen=True)
class Generation:
    id: str
    made_by: str  # the command
    created: str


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
        with self._reading(self.path / POINTER):
            pointer = _versioned(self.path / POINTER, (self.path / POINTER).read_bytes())
            return [parse(Generation, entry) for entry in pointer["generations"]]

    def current(self) -> Generation:
        if not (generations := self.generations()):
            raise InputError(
                f"There is no model in {self.path}.\nMake one with `recsys train`, or name it with --model."
            )
        return generations[0]

    def open(self, generation: Generation, verify: bool) -> tuple[Any, dict[str, Path]]:
        """The manifest's facts, and the path of each of its files."""
        facts, files = self._manifest(generation)
        paths = {}
        for part, file in files.items():
            path = paths[part] = self.path / "files" / file.name
            with self._reading(path):
                if path.is_symlink() or path.stat().st_size != file.size:
                    raise ValueError("its size is not the saved one")
                if (verify or file.size <= QUICK_CHECK_BYTES) and _digest(path) != path.stem:
                    raise ValueError("its checksum is not the saved one")
        return facts, paths

    def _manifest(self, generation: Generation) -> tuple[Any, dict[str, StoredFile]]:
        path = self.path / "generations" / f"{generation.id}.json"
        with self._reading(path):
            if not _MANIFEST_NAME.fullmatch(f"{generation.id}.json"):
                raise ValueError("that is not the name of a generation")
            content = path.read_bytes()
            if _generation_id(content) != generation.id:
                raise ValueError("its checksum is not the saved one")
            manifest = _versioned(path, content)
            files = {part: parse(StoredFile, entry) for part, entry in manifest["files"].items()}
            if not all(_STORED_NAME.fullmatch(file.name) for file in files.values()):
                raise ValueError("it names a file outside the model")
            return manifest["facts"], files

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except _NewerFormatError:
            raise
        except PermissionError as error:
            raise InputError(f"Cannot read {path}: a model is private to the account that saved it.") from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path} is damaged: {error}.\nRestore the folder from a copy, or train into a new one."
            ) from error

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

    def commit(self, facts: Any, files: Mapping[str, Writer], made_by: str, based_on: str | None) -> Generation:
        """Add a generation and make it current. Until the last step, readers see the previous one.

        `based_on` is the generation that this one was made from, which must still be current.
        """
        self.check_writable()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.path.chmod(0o700)
            with FileLock(self.path / _LOCK, timeout=WAIT_FOR_WRITER_SECONDS, mode=0o600):
                older = self.generations()
                if based_on and older and older[0].id != based_on:
                    raise RetryableError(f"The model in {self.path} changed while this one was made. Run again.")
                if not older:
                    self._point_to([])  # claims the folder, so that a first save that is killed can be run again
                for name in ("files", "generations"):
                    (self.path / name).mkdir(mode=0o700, exist_ok=True)
                try:
                    return self._commit(facts, files, made_by, older)
                finally:
                    self._sweep()
        except Timeout as error:
            raise RetryableError(f"Another process is writing to {self.path}. Run again when it is done.") from error
        except OSError as error:
            raise RetryableError(
                f"Cannot save to {self.path}: {error}.\nThe previous model, if any, is unchanged."
            ) from error

    def _commit(self, facts: Any, files: Mapping[str, Writer], made_by: str, older: list[Generation]) -> Generation:
        stored = {part: asdict(self._store(part, write)) for part, write in files.items()}
        content = json.dumps({"format": FORMAT, "facts": facts, "files": stored}, sort_keys=True).encode()
        new = Generation(_generation_id(content), made_by, datetime.now(UTC).isoformat(timespec="seconds"))
        self._place(lambda draft: draft.write_bytes(content), lambda _: Path("generations", f"{new.id}.json"))
        self._point_to(_worth_keeping([new, *(generation for generation in older if generation.id != new.id)]))
        return new

    def _point_to(self, kept: list[Generation]) -> None:
        pointer = json.dumps({"format": FORMAT, "generations": [asdict(entry) for entry in kept]}, indent=2)
        self._place(lambda draft: draft.write_text(pointer), lambda _: Path(POINTER))

    def _store(self, part: str, write: Writer) -> StoredFile:
        path = self._place(write, lambda draft: Path("files", _digest(draft) + Path(part).suffix))
        return StoredFile(path.name, path.stat().st_size)

    def _place(self, write: Writer, name: Callable[[Path], Path]) -> Path:
        handle, draft_name = tempfile.mkstemp(prefix=_DRAFT, dir=self.path)
        os.close(handle)
        write(draft := Path(draft_name))
        draft.chmod(0o600)
        return publish(draft, self.path / name(draft))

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


class _NewerFormatError(InputError):
    pass


def _worth_keeping(generations: list[Generation]) -> list[Generation]:
    """The newest few, and the last two trainings, however many new indexes came after them."""
    trainings = [generation for generation in generations if generation.made_by in ("train", "demo")][:2]
    return [entry for age, entry in enumerate(generations) if age < KEPT_GENERATIONS or entry in trainings]


def _versioned(path: Path, content: bytes) -> Any:
    document = json.loads(content)
    if document["format"] > FORMAT:
        raise _NewerFormatError(
            f"{path} has format {document['format']}, and this recsys reads up to {FORMAT}. Upgrade recsys."
        )
    return document


def _generation_id(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()[:16]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
