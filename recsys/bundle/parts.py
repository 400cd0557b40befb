"""The files of one generation, by the name of the part that each holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load, load_file
from torch import Tensor


@dataclass(frozen=True)
class Parts:
    paths: Mapping[str, Path]
    mapped: bool
    derived: Mapping[str, Any] = field(default_factory=dict)  # arrays that a migration made

    def array(self, name: str) -> Any:
        if name in self.derived:
            return self.derived[name]
        # Copy-on-write: torch wants a writable array, and the file must never change.
        return np.asarray(np.load(self.paths[f"{name}.npy"], "c" if self.mapped else None, allow_pickle=False))

    def content(self, name: str) -> Any:
        return np.memmap(self.paths[name], mode="r") if self.mapped else np.fromfile(self.paths[name], np.uint8)

    def weights(self, name: str) -> dict[str, Tensor]:
        path = self.paths[f"{name}.safetensors"]
        return load_file(path) if self.mapped else load(path.read_bytes())
