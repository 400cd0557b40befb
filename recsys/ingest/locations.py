"""Paths, here or on a store such as s3://."""

import os
import re
from pathlib import Path
from typing import Any, TypeAlias

from recsys.errors import InputError

Location: TypeAlias = str | os.PathLike[str]


def is_remote(location: Location) -> bool:
    return bool(re.match(r"[a-z][a-z0-9]+://", os.fspath(location)))


def shown(location: Location) -> str:
    """Without the keys or options that an address may carry."""
    text = os.fspath(location)
    return re.sub(r"(?<=://)[^/]*:[^@]*@|\?.*", "", text) if is_remote(text) else text


def locate(location: Location) -> tuple[Any, str]:
    """The pyarrow file system, and the path within it."""
    from pyarrow import fs

    if not is_remote(location):
        return fs.LocalFileSystem(), Path(location).expanduser().absolute().as_posix()
    try:
        system, path = fs.FileSystem.from_uri(os.fspath(location))
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"{shown(location)} is not an address that pyarrow can open. Check its scheme.") from error
    return system, path.rstrip("/")
