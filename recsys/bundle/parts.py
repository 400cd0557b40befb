"""The files of one generation, by the name of the part that each holds.

A large array that an update changed in a few rows keeps its file, and gets a patch: those rows, and their values.
A large one that holds only zeros, as most logs' event ids do, is stored as its length.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.torch import load, load_file, save
from torch import Tensor

from recsys.bundle.writer import Content

LEAST_PATCHED_BYTES, MOST_PATCHED_SHARE = 2**22, 0.25
BYTES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Parts:
    paths: Mapping[str, Path]
    mapped: bool
    derived: Mapping[str, Any] = field(default_factory=dict)  # arrays that a migration made
    loaded: dict[str, Any] = field(default_factory=dict)  # by name; nothing changes them in place

    def array(self, name: str) -> Any:
        if name in self.derived:
            return self.derived[name]
        array = self._read(name, self.mapped)
        if f"{name}.rows.npy" in self.paths:
            array = _patched(array, self._read(f"{name}.rows", False), self._read(f"{name}.values", False))
        self.loaded[name] = array
        return array

    def _read(self, name: str, mapped: bool) -> Any:
        # Copy-on-write: torch wants a writable array, and the file must never change.
        array = np.asarray(np.load(self.paths[f"{name}.npy"], "c" if mapped else None, allow_pickle=False))
        if f"{name}.length.npy" in self.paths:
            return np.zeros((self._read(f"{name}.length", False).item(), *array.shape[1:]), array.dtype)
        return array

    def content(self, name: str) -> Any:
        return np.memmap(self.paths[name], mode="r") if self.mapped else np.fromfile(self.paths[name], np.uint8)

    def weights(self, name: str) -> dict[str, Tensor]:
        path = self.paths[f"{name}.safetensors"]
        weights = self.loaded[name] = load_file(path) if self.mapped else load(path.read_bytes())
        return weights

    def files_for(self, name: str, array: NDArray[Any]) -> dict[str, Content | Path]:
        """For a later value of an array, with as much of ours as serves."""
        if array.nbytes < LEAST_PATCHED_BYTES:
            return {f"{name}.npy": array_content(array)}
        if name in self.loaded and array.__array_interface__ == self.loaded[name].__array_interface__:
            return self._stored(name, "", ".length", ".rows", ".values")
        if name in self.loaded and (rows := _other_rows(self._read(name, mapped=True), array)) is not None:
            patch = {f"{name}.rows.npy": array_content(rows), f"{name}.values.npy": array_content(array[rows])}
            return self._stored(name, "", ".length") | (patch if len(rows) else {})
        if np.ascontiguousarray(array).view(np.uint8).max():
            return {f"{name}.npy": array_content(array)}
        return {f"{name}.npy": array_content(array[:0]), f"{name}.length.npy": array_content(np.array([len(array)]))}

    def files_for_weights(self, name: str, weights: dict[str, Tensor]) -> dict[str, Content | Path]:
        part = f"{name}.safetensors"
        if weights is self.loaded.get(name):
            return {part: self.paths[part]}
        return {part: [save({key: tensor.contiguous() for key, tensor in weights.items()})]}

    def _stored(self, name: str, *endings: str) -> dict[str, Content | Path]:
        return {part: self.paths[part] for ending in endings if (part := f"{name}{ending}.npy") in self.paths}


NO_PARTS = Parts({}, mapped=False)


def array_content(array: Any) -> Content:
    array, header = np.ascontiguousarray(array.numpy() if isinstance(array, Tensor) else array), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return [header.getvalue(), array.reshape(-1).view(np.uint8).data]


def _patched(array: NDArray[Any], rows: NDArray[np.int64], values: NDArray[Any]) -> NDArray[Any]:
    if (is_new := rows >= len(array)).any():
        array = np.concatenate([array, values[is_new]])
    array[rows] = values
    return array


def _other_rows(old: NDArray[Any], new: NDArray[Any]) -> NDArray[np.int64] | None:
    """Those whose bytes differ, and those that `old` lacks. None if there are too many for a patch."""
    most = MOST_PATCHED_SHARE * len(new)
    if (old.dtype, old.shape[1:]) != (new.dtype, new.shape[1:]) or not 0 <= len(new) - len(old) <= most:
        return None
    row_bytes = new.nbytes // len(new)
    word = next(size for size in (8, 4, 2, 1) if row_bytes % size == 0)
    ours, theirs = (np.ascontiguousarray(rows).reshape(-1).view(f"u{word}") for rows in (old, new[: len(old)]))
    width, found = row_bytes // word, []
    step = max(BYTES_AT_ONCE // row_bytes, 1) * width
    for start in range(0, len(ours), step):
        rows = (start + np.flatnonzero(ours[start : start + step] != theirs[start : start + step])) // width
        found.append(rows[np.diff(rows, prepend=-1) > 0])
        if (most := most - len(found[-1])) < len(new) - len(old):
            return None
    return np.concatenate([*found, np.arange(len(old), len(new))])
