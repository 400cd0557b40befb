"""DuckDB, which finds a text file's dialect and reads JSON."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def database_with(content: bytes) -> Iterator[tuple[Any, str]]:
    """A connection that fetches no extension, and the path of a file that holds `content`."""
    import duckdb

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "content")).write_bytes(content)
        settings: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        with duckdb.connect(config=settings | {"temp_directory": folder}) as database:
            database.execute("set enable_progress_bar = false")
            try:
                yield database, str(path)
            except duckdb.OutOfMemoryException as error:
                raise MemoryError from error
            except duckdb.Error as error:
                raise ValueError(str(error).replace(str(path), "it")) from error
