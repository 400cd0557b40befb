"""Where results go. They are written beside their place, and then put in it whole."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout
from pyarrow import fs, parquet

from recsys.batch.formats import write_tables
from recsys.disk import exchange, flush, publish, share_like
from recsys.errors import InputError, RefusedError, RetryableError
from recsys.ingest.locations import Location, database_of, is_remote, locate, shown, store_failure

SUCCESS = "_SUCCESS"
SUFFIXES = ("", ".parquet", ".csv", ".jsonl")
LIST_COLUMNS = ("user_id", "item_id", "rank", "score", "source")
# A part or a shard's record, with its shard, its run and the state of the journal that it saw.
OUR_FILE = re.compile(
    r"(?:part|_shard)-(?P<shard>\d{5})(?:-\d{5})?-(?P<run>[0-9a-f]{12})-(?P<seen>\w+)\.(parquet|json)"
)
WAIT_TO_PUBLISH_SECONDS = 600
_OF_A_FILE = "published.json"  # a file has no room for its record, so that lies in the work folder

type Writer = Callable[[Any], object]
type Record = dict[str, Any]  # as in _SUCCESS


class Output:
    """On a store such as S3, where a file appears whole but nothing can be renamed or locked."""

    def __init__(self, location: Location) -> None:
        self.name = shown(location)
        self.system, self.path = _resolved(location)
        self.suffix = PurePosixPath(self.name).suffix.lower()
        self.work = self.path.parent / f".{self.path.name}.recsys-work"

    def check(self, inputs: Iterable[Location], columns: Sequence[str] = LIST_COLUMNS) -> None:
        """An output may replace an earlier output with these columns, and nothing else."""
        if self.suffix not in SUFFIXES:
            raise InputError(
                f"Cannot write {self.name}. End the name with .parquet, .csv or .jsonl, or with nothing for a folder."
            )
        for source in (source for source in inputs if not database_of(source)):
            path = _resolved(source)[1]
            if self.path.is_relative_to(path) or path.is_relative_to(self.path):
                raise RefusedError(f"The output {self.name} would overwrite the input {shown(source)}. Choose another.")
        with self.failures():
            is_free = self._is_free(columns)
        if not is_free:
            raise self.taken_error()

    def taken_error(self) -> RefusedError:
        return RefusedError(f"{self.name} holds something that this command did not write. Move it, or choose another.")

    def _is_free(self, columns: Sequence[str]) -> bool:
        found = self.system.get_file_info(str(self.path))
        if found.type == fs.FileType.NotFound:
            return True
        if found.type == fs.FileType.Directory:
            names = self.names(self.path)
            return (
                not self.suffix
                and names != [SUCCESS]
                and all(name == SUCCESS or OUR_FILE.fullmatch(name) for name in names)
            )
        if not self.suffix or not found.is_file or not found.size:
            return bool(self.suffix and found.is_file)
        with self.system.open_input_file(str(self.path)) as file, suppress(ValueError, TypeError):
            if self.suffix == ".parquet":
                return parquet.read_schema(file).names == list(columns)  # type: ignore[no-any-return]
            line = file.read(100_000).decode(errors="replace").partition("\n")[0]
            return list(json.loads(line) if self.suffix == ".jsonl" else line.replace('"', "").split(",")) == list(
                columns
            )
        return False

    def names(self, folder: PurePosixPath) -> list[str]:
        return sorted(entry.base_name for entry in self.system.get_file_info(fs.FileSelector(str(folder), True)))

    def exists(self, path: PurePosixPath) -> bool:
        return bool(self.system.get_file_info(str(path)).type != fs.FileType.NotFound)

    def read(self, path: PurePosixPath) -> bytes:
        with self.system.open_input_file(str(path)) as file:
            return bytes(file.read())

    def put(self, path: PurePosixPath, write: Writer) -> None:
        # Closing a stream completes its upload even after a failure, so the file is made here first.
        with tempfile.TemporaryFile() as draft:
            write(draft)
            draft.seek(0)
            with self.system.open_output_stream(str(path), compression=None) as sink:
                shutil.copyfileobj(draft, sink, 2**23)

    def remove(self, path: PurePosixPath) -> None:
        with suppress(FileNotFoundError):
            is_folder = self.system.get_file_info(str(path)).type == fs.FileType.Directory
            (self.system.delete_dir if is_folder else self.system.delete_file)(str(path))

    def lock(self, name: str, wait: bool = False) -> AbstractContextManager[object]:
        return nullcontext()

    def earlier_record(self) -> Record | None:
        """That of the output which is there now. It is empty where that has none."""
        if not self.exists(self.path if self.suffix else self.path / SUCCESS):
            return None
        with suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads(self.read(self.work / _OF_A_FILE if self.suffix else self.path / SUCCESS)))
        return {}

    def write_file(self, tables: Iterable[pa.Table], record: Record | None = None) -> None:
        self.put(self.path, lambda sink: write_tables(sink, self.suffix, tables))
        if record:
            self.put(self.work / _OF_A_FILE, lambda sink: sink.write(json.dumps(record).encode()))

    def write_folder(self, files: Mapping[str, PurePosixPath], record: bytes | None) -> None:
        """The folder comes to hold `files`, by name, and then `record` as its mark of success."""
        present = set(self.names(self.path)) - {SUCCESS}
        tags = {(match["shard"], match["run"]) for name in files if (match := OUR_FILE.fullmatch(name))}
        # Another shard of this run may be adding its own files right now, so those stay.
        stale = [
            name
            for name in present - set(files)
            if (match := OUR_FILE.fullmatch(name))
            and ((match["shard"], match["run"]) in tags or match["run"] not in {run for _, run in tags})
        ]
        if stale or set(files) - present:
            self.remove(self.path / SUCCESS)
        for name in stale:
            self.remove(self.path / name)
        for name in sorted(set(files) - present, reverse=True):  # parts come before their shard's record
            self.system.copy_file(str(files[name]), str(self.path / name))
        if record:
            self.put(self.path / SUCCESS, lambda sink: sink.write(record))

    @contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except Timeout as error:
            raise RetryableError(f"Another run is writing {self.name}. Run again when it is done.") from error
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise InputError(f"Cannot write {self.name}: {error}. Choose another --output.") from error
        except OSError as error:
            raise store_failure(f"Cannot write {self.name}", error) from error


class LocalOutput(Output):
    def put(self, path: PurePosixPath, write: Writer) -> None:
        """The caller holds a lock that covers `path`."""
        folder = Path(self.work if path == self.path else path.parent)
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"draft-{path.name}"
        try:
            with draft.open("wb") as sink:
                write(sink)
            if Path(path).exists():
                share_like(draft, Path(path))
            publish(draft, Path(path))
        finally:
            draft.unlink(missing_ok=True)

    def lock(self, name: str, wait: bool = False) -> AbstractContextManager[object]:
        Path(self.work).mkdir(parents=True, exist_ok=True)
        return FileLock(Path(self.work, f"{name}.lock"), timeout=WAIT_TO_PUBLISH_SECONDS * wait)

    def write_folder(self, files: Mapping[str, PurePosixPath], record: bytes | None) -> None:
        draft, place = Path(self.work, "draft"), Path(self.path)
        for leftover in (draft, draft.with_name("draft-previous")):
            self.remove(PurePosixPath(leftover))
        draft.mkdir()
        for name, source in files.items():
            try:
                os.link(source, draft / name)
            except OSError:  # a file system without links
                flush(shutil.copyfile(source, draft / name))
        if record:
            (draft / SUCCESS).write_bytes(record)
            flush(draft / SUCCESS)
        self.check([])  # someone may have put a file there during the run
        flush(draft)
        if place.exists():
            for path in (*draft.iterdir(), draft):
                share_like(path, place)
            exchange(draft, place)
            shutil.rmtree(draft)
        else:
            publish(draft, place)


def _resolved(location: Location) -> tuple[Any, PurePosixPath]:
    system, path = locate(location if is_remote(location) else Path(location).expanduser().resolve())
    return system, PurePosixPath(path)
