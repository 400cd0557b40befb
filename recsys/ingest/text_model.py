"""Item text to vectors, by a pretrained sentence model. A cache on disk holds every text that was encoded."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recsys.device import pick_device
from recsys.disk import cache_for, publish
from recsys.errors import InputError, needs_extra
from recsys.ingest.columns import matrix, vector_column

SUFFIX = " (encoded)"  # of the feature that is made from a text column
MAX_CHARACTERS = 2000  # these models read a few hundred words at most
TEXTS_WORTH_A_GPU = 2000
_device: ContextVar[str] = ContextVar("device", default="cpu")


def cache_folder(model: str) -> Path:
    return cache_for("text", model)


def allow(model: str) -> None:
    """Note that this account named the model itself. A model folder alone must not make us open or fetch one."""
    try:
        cache_folder(model).mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot keep encoded text: {error}. Name a folder with RECSYS_CACHE.") from error


def require_allowed(model: str) -> None:
    if not cache_folder(model).is_dir():
        raise InputError(
            f'This model encodes text with "{model}", which this account has not used.\n'
            "To allow it, pass --config with a recsys.toml that names it as text_model under [data]."
        )


@contextmanager
def running_on(device: str) -> Iterator[None]:
    """Outside it, text is encoded on the CPU."""
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


def encode_text(text: pa.Array, model: str) -> pa.Array:
    from pyarrow import parquet

    require_allowed(model)
    folder = cache_folder(model)
    text = pc.utf8_slice_codeunits(text, 0, MAX_CHARACTERS)
    wanted = pc.unique(text).drop_null()
    parts = [parquet.read_table(path) for path in sorted(folder.glob("*.parquet"))]
    parts = [part.filter(pc.is_in(part["text"], wanted)) for part in parts]
    for part in parts:
        wanted = wanted.filter(pc.invert(pc.is_in(wanted, part["text"].combine_chunks())))
    if len(wanted := wanted.sort()):
        parts.append(
            pa.table({"text": wanted, "vector": vector_column(_run(model, wanted), np.ones(len(wanted), bool))})
        )
        draft = folder / f"{uuid.uuid4().hex}.draft"
        parquet.write_table(parts[-1], draft)
        publish(draft, draft.with_suffix(".parquet"))
    if not parts:
        return pa.nulls(len(text), pa.large_list(pa.float32()))
    known = pa.concat_tables(parts)
    vectors = known["vector"].take(pc.index_in(text, known["text"].combine_chunks())).combine_chunks()
    return vector_column(matrix(vectors), vectors.is_valid().to_numpy(zero_copy_only=False))


def _run(model: str, text: pa.Array) -> NDArray[np.float32]:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # a log gets plain lines
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise needs_extra("text", "text_model") from error
    device = pick_device(_device.get(), is_large=len(text) >= TEXTS_WORTH_A_GPU)
    try:
        encoder = SentenceTransformer(model, device=str(device), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f'Cannot load the text model "{model}": {error}') from error
    return np.asarray(encoder.encode(text.to_pylist(), normalize_embeddings=True, show_progress_bar=False), np.float32)
