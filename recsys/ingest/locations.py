"""Paths, here or on a store such as s3://, and the addresses of databases."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from recsys.errors import InputError, RecsysError, RetryableError

type Location = str | os.PathLike[str]
_DATABASES = {"postgresql": "postgres", "postgres": "postgres", "redis": "redis", "rediss": "redis"}

# Arrow raises OSError for all of these, with the store's own words.
_DENIED = re.compile(
    r"(?i)(access|permission)[_ ]?denied|invalid_?access_?key|signature_?does_?not_?match|expired_?token"
    r"|unauthenticated|forbidden|http status 40[13]"
)
_NO_BUCKET = re.compile(r"(?i)no_?such_?bucket|invalid_?bucket_?name|(bucket|container)\b.*(not found|not exist)")


def is_remote(location: Location) -> bool:
    return bool(re.match(r"[a-z][a-z0-9]+://", os.fspath(location)))


def database_of(location: Location) -> str | None:
    """The name of the extra that opens it, if it is a database's address."""
    return _DATABASES.get(os.fspath(location).partition("://")[0]) if is_remote(location) else None


def address_and_name(location: Location, noun: str) -> tuple[str, str]:
    """What comes before and after the # of a database's address."""
    address, mark, name = os.fspath(location).rpartition("#")
    if not mark or not name or "@" in name or "\0" in name:
        raise InputError(f"{shown(location)} names no {noun.lower()}. End it with #{noun}, and put it in quotes.")
    return address, unquote(name)


def shown(location: Location) -> str:
    """Without the keys or options that an address may carry."""
    text = os.fspath(location)
    if database_of(text):  # a password may hold any character
        return re.sub(r"(?s)(?<=://).*@", "", re.sub(r"(?s)\?\w+=(?:(?!#[^#]*$).)*", "", text))
    return re.sub(r"(?<=://)[^/]*:[^@]*@|\?.*", "", text) if is_remote(text) else text


def without_password(message: object, location: Location) -> str:
    """A driver may quote the address that it was given, or the part of it that it could not read."""
    text, found = str(message), re.findall(r"(?s)://[^:]*:(.*)@|password=([^&#]*)", os.fspath(location))
    for password in filter(None, (part for parts in found for part in parts)):
        for piece in (password, unquote(password), *re.findall(r"[^@/?#:]{3,}", password)):
            text = text.replace(piece, "***")
    return text


def locate(location: Location) -> tuple[Any, str]:
    """The pyarrow file system, and the path within it."""
    from pyarrow import fs

    if not is_remote(location):
        return fs.LocalFileSystem(), Path(location).expanduser().absolute().as_posix()
    try:
        system, path = fs.FileSystem.from_uri(os.fspath(location))
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"{shown(location)} is not an address that pyarrow can open. Check its scheme.") from error
    except OSError as error:  # it asks for the bucket's region
        raise store_failure(f"Cannot open {shown(location)}", error) from error
    return system, path.rstrip("/")


def store_failure(problem: str, error: OSError) -> RecsysError:
    """Only a store that failed is worth another try."""
    if isinstance(error, PermissionError) or _DENIED.search(str(error)):
        return InputError(f"{problem}: {error}\nAccess is denied. Check the credentials and what they may do.")
    if _NO_BUCKET.search(str(error)):
        return InputError(f"{problem}: {error}\nCheck the bucket's name.")
    return RetryableError(f"{problem}: {error}.\nRun again.")
