"""Arrays that may outgrow memory. They lie in nameless temporary files, which end with the process."""

import ctypes
import mmap
import os
import platform
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import IO
from weakref import WeakSet

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys.errors import RetryableError
from recsys.tensors.containers import Tensors

ROWS_IN_MEMORY = 4_000_000  # a longer table or log is handled in pieces of about this many rows
_mappings: WeakSet[mmap.mmap] = WeakSet()


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """What is mapped from it outlives the block."""
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise RetryableError(
            f"Cannot write to {tempfile.gettempdir()}: {error}.\nFree some space, or name another folder in TMPDIR."
        ) from error


def mapped(file: IO[bytes]) -> mmap.mmap:
    file.flush()
    _mappings.add(mapping := mmap.mmap(file.fileno(), 0))
    return mapping


def release_memory() -> None:
    """Between the steps of a large job."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":  # it keeps the freed blocks between those in use, which adds up to gigabytes
        ctypes.CDLL(None).malloc_trim(0)
    _release_pages()


def _release_pages() -> None:
    """A mapped page comes back from its file when it is next read."""
    if sys.platform != "win32":
        for mapping in list(_mappings):
            mapping.madvise(mmap.MADV_DONTNEED)


def row_ranges(offsets: Tensor) -> Iterator[tuple[int, int]]:
    """Ragged rows in ranges that fit in memory: each one's first row, and the row after its last."""
    if (size := int(offsets[-1])) <= ROWS_IN_MEMORY:
        yield 0, len(offsets) - 1
        return
    ends = torch.searchsorted(offsets, torch.arange(ROWS_IN_MEMORY, size, ROWS_IN_MEMORY))
    for rows in pairwise([0, *sorted({*ends.tolist(), len(offsets) - 1})]):
        yield rows
        _release_pages()


def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
    """On the CPU. Unlike torch's, they take no memory until they are written to."""
    return torch.from_numpy(np.zeros(shape, torch.empty(0, dtype=dtype, device="cpu").numpy().dtype))


def spilled[Group: Tensors](pieces: Iterable[Group]) -> Group:
    """The pieces, of which there is at least one, joined along each tensor's first axis."""
    with ExitStack() as stack:
        columns: list[_Column] = []
        for piece in pieces:
            columns = columns or [_Column(stack.enter_context(scratch_file()), tensor) for tensor in piece.leaves()]
            for column, tensor in zip(columns, piece.leaves(), strict=True):
                column.append(tensor)
        joined = (column.joined() for column in columns)
        return piece.map(lambda _: next(joined))


class _Column:
    def __init__(self, file: IO[bytes], like: Tensor) -> None:
        self.file, self.dtype, self.row_shape = file, like.dtype, like.shape[1:]
        self.n_rows, self.has_values = 0, False

    def append(self, tensor: Tensor) -> None:
        self.n_rows += len(tensor)
        if tensor.any():
            self.file.write(tensor.contiguous().numpy().data)
            self.has_values = True
        else:  # most logs leave several columns empty
            self.file.seek(tensor.nbytes, os.SEEK_CUR)

    def joined(self) -> Tensor:
        blank = zeros(self.n_rows, *self.row_shape, dtype=self.dtype)
        if not self.has_values:
            return blank
        self.file.truncate()
        return torch.from_numpy(np.frombuffer(mapped(self.file), blank.numpy().dtype).reshape(blank.shape))
