"""Columns of any type to numbers, however the numbers are written."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recsys.config import DecimalMark
from recsys.errors import AmbiguousInputError, InputError
from recsys.ingest.tables import is_text, matching, present_text

NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:inf|infinity))$"
_DECORATION = r"^\p{Sc}\s*|[\s\x{a0}]*[\p{Sc}%]$"
_BY_MARK = {
    ".": r"^[+-]?(\d+|[1-9]\d{0,2}([,'\x{2019} ]\d{3})+)(\.\d+)?$",
    ",": r"^[+-]?(\d+|[1-9]\d{0,2}([.'\x{2019} ]\d{3})+)(,\d+)?([eE][+-]?\d+)?$",
}


def is_numeric(values: pa.Array) -> bool:
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(kind(values.type) for kind in kinds)


def share_of_numbers(text: pa.Array) -> float:
    return float(pc.mean(matching(_bare(text), "|".join([NUMBER, *_BY_MARK.values()]))).as_py() or 0)


def to_numbers(values: pa.Array, where: str, mark: DecimalMark | None) -> NDArray[np.float64]:
    """NaN stands for anything that is not a finite number."""
    return _read(values, where, mark)[0]


def strict_numbers(values: pa.Array, where: str, mark: DecimalMark | None) -> NDArray[np.float64]:
    """Like `to_numbers`, but text that is neither blank nor a number is an error."""
    numbers, unfit = _read(values, where, mark)
    if unfit is not None:
        raise InputError(f'In {where}, "{unfit[:60]}" is not a number. Correct it, or leave it blank.')
    return numbers


def _read(values: pa.Array, where: str, mark: DecimalMark | None) -> tuple[NDArray[np.float64], str | None]:
    """The numbers, and the first text that is not one."""
    unfit = None
    if pa.types.is_float32(values.type):
        values = values.cast(pa.string()).cast(pa.float64())  # 0.1 must mean what it means in a text file
    if is_text(values) and mark != ",":
        with suppress(pa.ArrowInvalid):
            values = values.cast(pa.float64())
    if pa.types.is_nested(values.type):
        raise InputError(f"{where} holds {values.type}, not numbers.")
    if not is_numeric(values):
        coded = pc.dictionary_encode(present_text(values))
        text = _with_points(_bare(coded.dictionary), where, mark)
        fits = matching(text, NUMBER)
        unfit = next(iter(coded.dictionary.filter(pc.invert(fits))[:1].to_pylist()), None)
        values = pc.if_else(fits, text, None).cast(pa.float64()).take(coded.indices)
    numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(numbers), numbers, np.nan), unfit


def _bare(text: pa.Array) -> pa.Array:
    """Without a currency or per cent sign, and with plain digits, spaces and minus signs."""
    text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\u2212", "-")
    return pc.replace_substring_regex(text, _DECORATION, "")


def _with_points(text: pa.Array, where: str, mark: DecimalMark | None) -> pa.Array:
    for word, number in (("true|yes", "1"), ("false|no", "0")):
        text = pc.replace_substring_regex(text, f"(?i)^({word})$", number)
    pointed, with_comma = pc.or_(matching(text, _BY_MARK["."]), matching(text, NUMBER)), matching(text, _BY_MARK[","])
    for_point, for_comma = pc.and_not(pointed, with_comma).true_count, pc.and_not(with_comma, pointed).true_count
    either = text.filter(pc.and_(pc.and_(pointed, with_comma), matching(text, "[,.]")))
    if bool(for_point) != bool(for_comma):
        mark = "." if for_point else ","
    elif mark is None and len(either) and matching(text, ",").true_count:
        raise AmbiguousInputError(
            f'In {where}, "{either[0]}" could have a decimal mark or a thousands separator.\n'
            'Under [data] in recsys.toml, set decimal_mark = "," or ".", and pass --config.',
            decimal_mark=".",
        )
    as_comma = with_comma if mark == "," else pc.and_not(with_comma, pointed)
    commas = pc.replace_substring(pc.replace_substring_regex(text, r"[.'\x{2019} ]", ""), ",", ".")
    points = pc.if_else(pointed, pc.replace_substring_regex(text, r"[,'\x{2019} ]", ""), text)
    return pc.if_else(as_comma, commas, points)
