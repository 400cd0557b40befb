"""The model folder: immutable generations behind one pointer that is swapped atomically.

recsys-model.json        the pointer: the format, the kept generations (current first), and the file of erasures
generations/ID.json      a manifest; ID is the start of its own SHA-256
files/SHA256.SUFFIX      contents, shared by the generations that list them
journal.sqlite           events that arrived live, until every kept generation holds them
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from recsys.disk import is_file, share_like
from recsys.errors import InputError, RetryableError, UnsupportedModelError, reporting_memory
from recsys.parsing import parse

FORMAT = 2
POINTER, JOURNAL, LOCK = "recsys-model.json", "journal.sqlite", ".recsys-lock"
QUICK_CHECK_BYTES = 2**22  # a quick load still verifies files up to this size
FILE_THREADS = 4  # checksums and writes leave the interpreter free
WAIT_FOR_WRITER_SECONDS = 60
STORED_NAME = re.compile(r"[0-9a-f]{64}\.(npy|safetensors|arrow|faiss)")
MANIFEST_NAME = re.compile(r"[0-9a-f]{16}\.json")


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


@dataclass(frozen=True)
class Pointer:
    generations: list[Generation]
    erased: StoredFile | None = None  # it belongs to no generation, so that no rollback can undo it
    format: int = FORMAT


class ModelFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def generations(self) -> list[Generation]:
        """Current first; none where no model was saved yet."""
        return self.pointer().generations

    def pointer(self) -> Pointer:
        with reading(self.path):
            if not is_file(self.path / POINTER):
                return Pointer([])
        for name in (POINTER, LOCK, JOURNAL, f"{JOURNAL}-journal", "files", "generations"):
            if (self.path / name).is_symlink():
                raise InputError(f"{self.path / name} is a link, and a model must not reach outside its folder.")
        with reading(self.path / POINTER):
            pointer = parse(Pointer, _versioned(self.path / POINTER, (self.path / POINTER).read_bytes()))
            for generation in pointer.generations:
                datetime.fromisoformat(generation.created)
            if pointer.erased and not STORED_NAME.fullmatch(pointer.erased.name):
                raise ValueError("it names a file outside the model")
            return pointer

    def holds_real_model(self) -> bool:
        """Nothing need be kept of the demo's."""
        makers = {generation.made_by for generation in self.generations()}
        return bool(makers) and ("train" in makers or "demo" not in makers)

    def current(self) -> Generation:
        if not (generations := self.generations()):
            raise InputError(
                f"There is no model in {self.path}.\nMake one with `recsys train`, or name it with --model."
            )
        return generations[0]

    def share(self, path: Path) -> None:
        """A new file is as private, or as shared, as the owner has left the folder of files."""
        if (self.path / "files").is_dir():
            share_like(path, self.path / "files")

    def manifest_path(self, generation: Generation) -> Path:
        return self.path / "generations" / f"{generation.id}.json"

    def open(self, generation: Generation, verify: bool) -> tuple[Any, dict[str, Path]]:
        """The manifest, and the path of each of its files."""
        manifest, files = self.manifest(generation)
        with ThreadPoolExecutor(FILE_THREADS) as pool:
            paths = (pool.map if verify else map)(partial(self.checked_path, verify=verify), files.values())
            return manifest, dict(zip(files, paths, strict=True))

    def size(self) -> int:
        """Of the current generation, in bytes."""
        return sum(file.size for file in self.manifest(self.current())[1].values())

    def checked_path(self, file: StoredFile, verify: bool) -> Path:
        with reading(path := self.path / "files" / file.name):
            if path.is_symlink() or not is_file(path):
                raise ValueError("it is missing, or is a link")
            if path.stat().st_size != file.size:
                raise ValueError("its size is not the saved one")
            if (verify or file.size <= QUICK_CHECK_BYTES) and file_digest(path) != path.stem:
                raise ValueError("its checksum is not the saved one")
        return path

    def manifest(self, generation: Generation) -> tuple[Any, dict[str, StoredFile]]:
        path = self.manifest_path(generation)
        with reading(path):
            if not MANIFEST_NAME.fullmatch(f"{generation.id}.json") or path.is_symlink() or not is_file(path):
                raise ValueError("there is no such generation in this folder")
            content = path.read_bytes()
            if generation_id(content) != generation.id:
                raise ValueError("its checksum is not the saved one")
            manifest = _versioned(path, content)
            files = {part: parse(StoredFile, entry) for part, entry in manifest["files"].items()}
            if not all(STORED_NAME.fullmatch(file.name) for file in files.values()):
                raise ValueError("it names a file outside the model")
            return manifest, files


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong in here, that file of a model is at fault."""
    try:
        with reporting_memory():
            yield
    except (UnsupportedModelError, RetryableError):
        raise
    except PermissionError as error:
        raise InputError(
            f"Cannot read {path}: a model is private until its owner shares it, as with chmod -R g+rX."
        ) from error
    except Exception as error:
        raise InputError(
            f"{path} is damaged: {str(error)[:300]}.\nRestore the folder from a copy, or use `recsys rollback`."
        ) from error


def _versioned(path: Path, content: bytes) -> Any:
    document = json.loads(content)
    if document["format"] > FORMAT:
        raise UnsupportedModelError(
            f"{path} has format {document['format']}, and this recsys reads up to {FORMAT}. Upgrade recsys."
        )
    return document


def generation_id(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
