"""Columns of ids as text. An id is its text, so the integer 7 joins "7" but not "007"."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from recsys.errors import InputError
from recsys.ingest.arrow_types import in_usual_type
from recsys.ingest.tables import as_text, matching, without
from recsys.tensors.hashing import mixed

MAX_ID_BYTES = 512
FEW_IDS = 1000  # too few to be worth finding the distinct ones first
LONG_ONE_IN, NEVER_LONG = 100, 16  # ids, and bytes
IdType = Literal["int64", "uint64", "string"]
_INTEGER = r"^(0|-?[1-9]\d{0,19})$"
_WHOLE = r"^(-?(?:0|[1-9]\d*))[.,]0+$"  # as a spreadsheet saves an integer
_FRACTION, _ROUNDED = r"^-?\d+[.,]\d*[1-9]", r"^\d([.,]\d+)?[eE]\+\d\d$"


def id_text(values: pa.Array, where: str, missing: tuple[str, ...] | None = None) -> pa.Array:
    """Ids as text, with blanks and those in `missing` as nulls."""
    if pa.types.is_integer(values.type) and not missing:
        return as_text(values)
    values = in_usual_type(values)
    if pa.types.is_temporal(values.type):
        raise InputError(f"Ids must be text or whole numbers, but {where} holds times.")
    try:
        text = as_text(_whole_numbers(values, where) if pa.types.is_floating(values.type) else values)
    except pa.ArrowException as error:
        raise InputError(f"Ids must be text or whole numbers, but {where} holds {values.type}.") from error
    if missing:
        text = without(text, pc.is_in(canonical(text), pa.array(missing, text.type)))
    if (suspect := _is_no_id(text)).true_count:
        raise InputError(
            f"In {where}, the id {text.filter(suspect)[0].as_py()[:40]!r} has a NUL or over {MAX_ID_BYTES} bytes.\n"
            "Check that this is the column of ids."
        )
    if pc.match_substring(text, "+").true_count and len(rounded := text.filter(matching(text, _ROUNDED))):
        raise _lost_digits(rounded[0], where)
    return text


def is_damaged_id(text: pa.Array) -> pa.Array:
    """Those that `id_text` refuses."""
    return pc.or_(_is_no_id(text), matching(text, _ROUNDED))


def _is_no_id(text: pa.Array) -> pa.Array:
    return pc.or_(pc.greater(pc.binary_length(text), MAX_ID_BYTES), pc.match_substring(text, "\0"))


def coded_ids(values: pa.Array, where: str, missing: tuple[str, ...] | None = None) -> pa.DictionaryArray:
    """`id_text` for a long column: each distinct id is checked once."""
    try:
        coded = pc.dictionary_encode(values)
    except pa.ArrowException as error:
        raise InputError(f"Ids must be text or whole numbers, but {where} holds {values.type}.") from error
    return recoded(coded, id_text(coded.dictionary, where, missing))


def recoded(coded: pa.DictionaryArray, text: pa.Array) -> pa.DictionaryArray:
    """With `text` for its dictionary. Entries that are null there become null rows."""
    indices = without(coded.indices, text.is_null().take(coded.indices)) if text.null_count else coded.indices
    return pa.DictionaryArray.from_arrays(indices, text, safe=False)


def canonical(text: pa.Array) -> pa.Array:
    """17850.0 becomes 17850, unless other ids show that the point is part of them, as in 1.0 and 1.1."""
    if not matching(text, _WHOLE).true_count or matching(text, _FRACTION).true_count:
        return text
    return pc.replace_substring_regex(text, _WHOLE, r"\1")


def _whole_numbers(values: pa.Array, where: str) -> pa.Array:
    """pandas turns integers beside a blank into floats. They are safe while a float holds them exactly."""
    numbers = values.to_numpy(zero_copy_only=False)
    blank = np.isnan(numbers)
    unsafe = ~blank & ((numbers != np.round(numbers)) | (abs(numbers) >= 2 ** (np.finfo(numbers.dtype).nmant + 1)))
    if unsafe.any():
        raise _lost_digits(numbers[unsafe][0], where)
    return pa.array(np.where(blank, 0, numbers).astype(np.int64), mask=blank)


def _lost_digits(value: object, where: str) -> InputError:
    return InputError(
        f"In {where}, the id {value} is a floating-point number, which may have lost digits.\n"
        "Store ids as text or as integers. If only a few are damaged, --skip-bad-rows N drops up to N rows."
    )


def id_type(kind: pa.DataType) -> IdType:
    """The Arrow type in which ids of this type are handed back."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_uint64(kind):
        return "uint64"
    return "int64" if pa.types.is_integer(kind) or pa.types.is_floating(kind) else "string"


def as_bytes(text: pa.Array) -> NDArray[np.bytes_]:
    text = text.fill_null("") if text.null_count else text
    if len(text) <= FEW_IDS:
        return np.array(text.cast(pa.large_binary()).to_pylist(), dtype="S")
    width = max(pc.max(pc.binary_length(text)).as_py(), 1)
    return np.frombuffer(pc.ascii_rpad(text, width, "\0").buffers()[2], f"S{width}", len(text))


def fingerprints(text: pa.Array) -> Tensor:
    """A 64-bit hash of each text, and 0 for a blank."""
    if pa.types.is_dictionary(text.type):
        return by_code(text, fingerprints(text.dictionary), 0)
    if len(text) > FEW_IDS and (is_long := pc.greater(byte_lengths(text), usual_width(text))).true_count:
        hashes = fingerprints(without(text, is_long))  # or all would be padded to the longest
        return hashes.masked_scatter_(
            torch.tensor(is_long.to_numpy(zero_copy_only=False)), fingerprints(text.filter(is_long))
        )
    keys = as_bytes(text)
    n_words = -(-keys.itemsize // 8)
    hashes = torch.zeros(len(keys), dtype=torch.long)
    for word in torch.from_numpy(keys.astype(f"S{8 * n_words}").view("<i8").reshape(-1, n_words)).unbind(1):
        hashes = torch.where(word == 0, hashes, mixed(hashes, word))  # padding must not count
    return hashes


def byte_lengths(text: pa.Array) -> pa.Array:
    return pc.binary_length(text).fill_null(0)


def usual_width(text: pa.Array, n_longer: int | None = None) -> int:
    """In bytes: that of the longest id, but for `n_longer`, or else a hundredth of them."""
    lengths = byte_lengths(text).to_numpy()
    n_longer = len(text) // LONG_ONE_IN if n_longer is None else n_longer
    at_least = np.bincount(lengths)[::-1].cumsum()[::-1]  # how many have each length or more
    return max(int((at_least > n_longer).sum()) - 1, NEVER_LONG)


def by_code(coded: pa.DictionaryArray, values: Tensor, blank: int) -> Tensor:
    return torch.from_numpy(np.append(values.numpy(), blank)[coded.indices.fill_null(-1).to_numpy()])


def can_hold(type: IdType, text: pa.Array) -> bool:
    """Whether these ids come back unchanged through that type."""
    try:
        return type == "string" or bool(text.cast(type).cast(text.type).equals(text))
    except pa.ArrowInvalid:
        return False


def fitting(type: IdType, text: pa.Array) -> NDArray[np.bool_]:
    """`can_hold`, for each of them."""
    if can_hold(type, text):
        return np.ones(len(text), bool)
    whole, limits = pa.decimal128(20), np.iinfo(type)
    numbers = pc.if_else(matching(text, _INTEGER), text, None).cast(whole)
    low, high = (pa.scalar(str(limit)).cast(whole) for limit in (limits.min, limits.max))
    fits = pc.and_(pc.greater_equal(numbers, low), pc.less_equal(numbers, high))
    return np.array(fits.fill_null(False), bool)
