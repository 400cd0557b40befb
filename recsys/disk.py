"""Putting finished files in place, so that a crash leaves the old one or the new one."""

import ctypes
import hashlib
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE


def cache_for(topic: str, key: str) -> Path:
    """A folder in this account's cache, which need not exist."""
    root = os.environ.get("RECSYS_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "recsys")
    return Path(root, topic, hashlib.sha256(key.encode()).hexdigest()[:16])


def is_file(path: Path) -> bool:
    """Unlike `Path.is_file`, it does not take a lack of permission for a missing file."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def publish(draft: Path, path: Path) -> Path:
    flush(draft)
    draft.replace(path)
    flush(path.parent)
    return path


def exchange(draft: Path, path: Path) -> None:
    """Swap two folders: in one step on Linux's local file systems, and otherwise in three."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if not rename or rename(_CURRENT_FOLDER, bytes(draft), _CURRENT_FOLDER, bytes(path), _EXCHANGE):
        aside = path.rename(draft.with_name(f"{draft.name}-previous"))
        draft.rename(path)
        aside.rename(draft)
    flush(path.parent)


def share_like(path: Path, example: Path) -> None:
    """Give it that owner, group and mode, as far as this account may. A file is never made executable."""
    if sys.platform == "win32":
        return
    wanted, handle = example.stat(), os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        for owner, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
            with suppress(OSError):
                os.fchown(handle, owner, group)
        mode = stat.S_IMODE(wanted.st_mode) if path.is_dir() else wanted.st_mode & 0o666
        with suppress(OSError):  # some volumes have no modes
            os.fchmod(handle, mode if os.fstat(handle).st_gid == wanted.st_gid else mode & ~stat.S_IRWXG)
    finally:
        os.close(handle)
