"""Columns of any type to numbers and times."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recsys.config import DateOrder
from recsys.data.tables import as_text
from recsys.errors import InputError

SECOND = 1_000_000  # times are microseconds since 1970, UTC
DAY = 86_400 * SECOND
MISSING_WORDS = ("na", "n/a", "nan", "nat", "null", "none", "-", "?", "\\n")
NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:inf|infinity))$"
ISO_DATE = r"^\d{4}[-/]\d{1,2}[-/]\d{1,2}($|[ T])"
LOCAL_DATE = r"^(?P<first>\d{1,2})[-/.](?P<second>\d{1,2})[-/.](?P<year>\d{4}|\d{2})(?P<clock>$|[ T,].*)"


def present_text(values: pa.Array) -> pa.Array:
    """As text, with the usual words for "no value" as nulls. Never for ids, where NA is an id."""
    text = as_text(values)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(MISSING_WORDS, text.type)), None, text)


def share_matching(text: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0)


def _is_numeric(values: pa.Array) -> bool:
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(kind(values.type) for kind in kinds)


def to_numbers(values: pa.Array) -> NDArray[np.float64]:
    """NaN stands for anything that is not a finite number."""
    if not _is_numeric(values):
        text = as_text(values)
        values = pc.if_else(pc.match_substring_regex(text, NUMBER), text, None)
    numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def strict_numbers(values: pa.Array, where: str) -> NDArray[np.float64]:
    """Like `to_numbers`, but text that is neither blank nor a number is an error."""
    if not _is_numeric(values):
        values = pc.utf8_lower(present_text(values))
        values = pc.replace_substring(pc.replace_substring(values, "true", "1"), "false", "0")
        if len(unfit := values.filter(pc.invert(pc.match_substring_regex(values, NUMBER)))):
            raise InputError(f'In {where}, "{unfit[0]}" is not a number. Correct it, or leave it blank.')
    return to_numbers(values)


def to_times(values: pa.Array, where: str, order: DateOrder | None) -> tuple[pa.Array, DateOrder | None]:
    """Microseconds, or null where blank; and the date order that was used. No zone means UTC."""
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return values.cast(pa.timestamp("us"), safe=False).cast(pa.int64()), order
    if _is_numeric(values):
        return _from_epoch(to_numbers(values), where), order
    coded = pc.dictionary_encode(present_text(values))
    text = coded.dictionary
    if share_matching(text, NUMBER) == 1:
        return _from_epoch(to_numbers(text), where).take(coded.indices), order
    iso = text
    if share_matching(text, LOCAL_DATE):
        order = order or _date_order(text, where)
        rewrite = r"\3-\2-\1\4" if order == "day-first" else r"\3-\1-\2\4"
        iso = pc.replace_substring_regex(text, LOCAL_DATE, rewrite)
        # Two-digit years turn at 69, as in POSIX.
        iso = pc.replace_substring_regex(iso, r"^(69|[7-9]\d)-", r"19\1-")
        iso = pc.replace_substring_regex(iso, r"^(\d\d)-", r"20\1-")
    return _from_iso(iso, text, where).take(coded.indices), order


def _from_iso(iso: pa.Array, original: pa.Array, where: str) -> pa.Array:
    text = pc.if_else(pc.match_substring_regex(iso, ISO_DATE), iso, None).to_pandas()
    times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    if (rest := times.isna()).any():  # such as "3:05 PM", which only the slow parser reads
        times[rest] = pd.to_datetime(text[rest], format="mixed", utc=True, errors="coerce").dt.as_unit("us")
    if len(unread := original.filter(pa.array(times.isna()))):
        raise InputError(
            f'In {where}, "{unread[0]}" is not a time.\nWrite times like 2024-05-31 14:05:00, or as epoch seconds.'
        )
    return pa.array(times).cast(pa.int64())


def _date_order(text: pa.Array, where: str) -> DateOrder:
    parts = pc.extract_regex(text, LOCAL_DATE).drop_null()
    day_first, month_first = (pc.max(parts.field(at).cast(pa.int8())).as_py() > 12 for at in ("first", "second"))
    if day_first == month_first:
        raise InputError(
            f'In {where}, dates such as "{text[0]}" do not settle whether the day or the month comes first.\n'
            'Under [data] in recsys.toml, set date_order = "day-first" or "month-first", and pass --config.'
        )
    return "day-first" if day_first else "month-first"


def _from_epoch(numbers: NDArray[np.float64], where: str) -> pa.Array:
    blank = np.isnan(numbers)
    known = numbers[~blank]
    if len(known) and known.min() >= 19_000_101 and known.max() <= 21_001_231:
        days = pd.to_datetime(pd.Series(numbers), format="%Y%m%d", errors="coerce")
        if days.count() == len(known):
            return pa.array(days.dt.as_unit("us")).cast(pa.int64())
    # In seconds, 1e11 is the year 5138; in milliseconds, 1973. So a typical value tells the unit.
    typical = np.median(abs(known)) if len(known) else 0
    per_second = 1000 ** int(np.searchsorted([1e11, 1e14, 1e17], typical))
    times = np.round(np.where(blank, 0, numbers) * (SECOND / per_second))
    if (absurd := abs(times) > 2.5e17).any():
        raise InputError(f"In {where}, {numbers[absurd][0]:.0f} is not in the unit of the other times. Correct it.")
    return pa.array(times.astype(np.int64), mask=blank)


def format_time(time: int) -> str:
    return str(np.datetime64(time, "us").astype("datetime64[s]")).replace("T", " ")
