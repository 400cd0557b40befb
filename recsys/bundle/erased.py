"""A folder's erasures, as a file."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from recsys.bundle.folder import ModelFolder, StoredFile, reading
from recsys.bundle.parts import array_content
from recsys.bundle.writer import Writer
from recsys.data.erasures import Erasures
from recsys.errors import InputError


def read_erasures(folder: ModelFolder) -> Erasures:
    while True:
        if not (file := folder.pointer().erased):
            return Erasures.none()
        try:
            return _read(folder.path, file)
        except InputError:
            if folder.pointer().erased == file:  # else a writer replaced it while it was being opened
                raise


@lru_cache(1)  # a server asks with every batch of events
def _read(folder: Path, file: StoredFile) -> Erasures:
    path = ModelFolder(folder).checked_path(file, verify=True)
    with reading(path):
        key, until = torch.from_numpy(np.load(path, allow_pickle=False).astype(np.int64)).view(2, -1)
    return Erasures(key, until)


def write_erasures(writer: Writer, erasures: Erasures) -> None:
    writer.set_erased(array_content(torch.stack([erasures.key, erasures.until])))
