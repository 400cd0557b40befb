"""Columns of any type to times."""

import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recsys.config import DateOrder
from recsys.errors import AmbiguousInputError, InputError
from recsys.ingest.numbers import NUMBER, is_numeric, to_numbers
from recsys.ingest.tables import is_text, matching, present_text, share_matching

type Moment = str | int | float | date
SECOND = 1_000_000  # times are microseconds since 1970, UTC
HOUR, DAY = 3600 * SECOND, 86_400 * SECOND
ALWAYS, NEVER = 2**62, -(2**62)  # later, and earlier, than any time
ISO_DATE = r"^\d{4}[-/.](0?[1-9]|1[0-2])[-/.]\d{1,2}($|[ T,])"
LOCAL_DATE = r"^(?P<first>\d{1,2})[-/.](?P<second>\d{1,2})[-/.](?P<third>\d{4}|\d{2})(?P<clock>$|[ T,].*)"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
WORDED_DATE = rf"(?i)^([a-z]{{3,9}},? )?(\d\d?[ -]{_MONTH}[ -](\d{{4}}|\d\d)|{_MONTH} \d\d?,? \d{{4}})($|[ ,])"
ANY_DATE = f"{ISO_DATE}|{LOCAL_DATE}|({WORDED_DATE})"
_AS_ISO = {"day-first": r"\3-\2-\1\4", "month-first": r"\3-\1-\2\4", "year-first": r"\1-\2-\3\4"}
SPREADSHEET_DAYS, SPREADSHEET_1970 = (30_000, 60_000), 25_569  # from 1982 to 2064
LATEST = 250_000_000_000 * SECOND  # near the year 9999


def to_times(
    values: pa.Array, where: str, order: DateOrder | None, strict: bool = True
) -> tuple[pa.Array, DateOrder | None]:
    """Microseconds, or null where blank; and the date order that was used. No zone means UTC.

    Unless `strict`, text that is not a time is null too.
    """
    if is_text(values):
        values = _cast_if_plain(values)
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return values.cast(pa.timestamp("us"), safe=False).cast(pa.int64()), order
    if is_numeric(values):
        return _from_epoch(to_numbers(values, where, "."), where), order
    if pa.types.is_nested(values.type):
        raise InputError(f"{where} holds {values.type}, not times.")
    coded = pc.dictionary_encode(present_text(values))
    text = iso = coded.dictionary
    if share_matching(text, rf"{NUMBER}|^\d{{5,}},\d+$") == 1:
        numbers = to_numbers(pc.replace_substring(text, ",", "."), where, ".")
        return _from_epoch(numbers, where).take(coded.indices), order
    if share_matching(text, LOCAL_DATE):
        order = order or settled_order(text) or _refuse_order(text, where)
        iso = pc.replace_substring_regex(text, LOCAL_DATE, _AS_ISO[order])
        # Two-digit years turn at 69, as in POSIX.
        iso = pc.replace_substring_regex(iso, r"^(69|[7-9]\d)-(\d)", r"19\1-\2")
        iso = pc.replace_substring_regex(iso, r"^(\d\d)-(\d)", r"20\1-\2")
    times = _parse(iso)
    if strict and len(unread := text.filter(times.is_null())):
        reading = f" (read as {order})" if matching(unread, LOCAL_DATE)[0].as_py() else ""
        raise InputError(
            f'In {where}, "{unread[0].as_py()[:60]}" is not a time{reading}.\n'
            "Write times like 2024-05-31 14:05:00, or as epoch seconds. --skip-bad-rows N drops up to N such rows."
        )
    return times.take(coded.indices), order


def _cast_if_plain(text: pa.Array) -> pa.Array:
    """Most logs have ISO or epoch times, which Arrow reads twenty times faster than the general way."""
    for kind in (pa.int64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            text[:100].cast(kind)  # a cast reads on past its first failure
            return text.cast(kind)
    return text


def _parse(text: pa.Array) -> pa.Array:
    dates = pc.if_else(matching(text, f"{ISO_DATE}|({WORDED_DATE})"), text, None).to_pandas()
    warnings.filterwarnings("ignore", "Could not infer format|Parsing dates in")
    times = pd.to_datetime(dates, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    for form in (None, "mixed"):  # the form of the first value left, and then the slow parser that reads any
        if (rest := times.isna() & dates.notna()).any():
            times[rest] = pd.to_datetime(dates[rest], format=form, utc=True, errors="coerce").dt.as_unit("us")
    return pa.array(times).cast(pa.int64())


def settled_order(text: pa.Array) -> DateOrder | None:
    """The one order in which all these dates can be read, if there is just one."""
    parts = pc.extract_regex(text, LOCAL_DATE).drop_null()
    if not len(parts):
        return None
    first, second, third = (parts.field(at).cast(pa.int16()).to_numpy() for at in ("first", "second", "third"))
    # Any day could be a two-digit year, but a column has more different days than years.
    year_first = second.max() <= 12 and third.max() <= 31 and len(np.unique(first)) < len(np.unique(third))
    fits: dict[DateOrder, bool] = {
        "day-first": second.max() <= 12 and first.max() <= 31,
        "month-first": first.max() <= 12,
        "year-first": year_first,
    }
    possible = [order for order, fit in fits.items() if fit]
    return possible[0] if len(possible) == 1 else None


def _refuse_order(text: pa.Array, where: str) -> DateOrder:
    example = text.filter(matching(text, LOCAL_DATE))[0].as_py()[:60]
    short_year = " (or year-first)" * (not matching(pa.array([example]), r"\d{4}")[0].as_py())
    raise AmbiguousInputError(
        f'In {where}, dates such as "{example}" do not settle whether the day or the month comes first.\n'
        f"Add --date-order month-first or --date-order day-first{short_year}. "
        'In recsys.toml, the setting is date_order = "month-first" under [data].',
        date_order="month-first",
    )


def _from_epoch(numbers: NDArray[np.float64], where: str) -> pa.Array:
    blank = np.isnan(numbers)
    known = numbers[~blank] if blank.any() else numbers
    low, high = (known.min(), known.max()) if len(known) else (0, 0)
    for form, digits in (("%Y%m%d", 1), ("%Y%m%d%H%M%S", 10**6)):
        if low >= 19_000_101 * digits and high < 21_001_232 * digits:
            text = pa.array(np.where(blank, 0, numbers).astype(np.int64), mask=blank).cast(pa.string())
            if (dates := pc.strptime(text, form, "us", error_is_null=True)).null_count == blank.sum():
                return dates.cast(pa.int64())
    if SPREADSHEET_DAYS[0] <= low and high <= SPREADSHEET_DAYS[1]:
        numbers = np.round((numbers - SPREADSHEET_1970) * 86_400)
    # In seconds, 1e11 is the year 5138; in milliseconds, 1973. So a typical value tells the unit.
    typical = np.median(abs(known[:: len(known) // 10_000 + 1])) if len(known) else 0
    per_second = 1000 ** int(np.searchsorted([1e11, 1e14, 1e17], typical))
    numbers = np.where(blank, 0, numbers)
    absurd = abs(numbers) > LATEST / SECOND * per_second
    if per_second > 1:  # seconds among milliseconds would pass for January 1970
        absurd |= (numbers > 1e8) & (numbers < 1e7 * per_second)
    if absurd.any():
        raise InputError(f"In {where}, {numbers[absurd][0]:.0f} is not in the unit of the other times. Correct it.")
    return pa.array(np.round(numbers * (SECOND / per_second)).astype(np.int64), mask=blank)


def wall_clock() -> int:
    return time.time_ns() // 1000


def one_time(moment: Moment, where: str, order: DateOrder | None) -> int:
    text = pa.array([moment.isoformat() if isinstance(moment, date) else str(moment)])
    if (found := to_times(text, where, order)[0][0].as_py()) is None:
        raise InputError(f'In {where}, "{moment}" is not a time. Write it like 2024-05-31 14:05:00.')
    return int(found)


def assorted_times(moments: Sequence[Moment | None], where: str, order: DateOrder | None) -> pa.Array:
    """As timestamps. Numbers and dates are read apart, since one entry may have a number and the next a date."""
    text = present_text(pa.array(pd.Series(list(moments), dtype=object).astype("str")))
    is_number = matching(text, NUMBER)
    parts = (pc.if_else(is_number, text, None), pc.if_else(is_number, None, text))
    times = [to_times(part, where, order)[0] for part in parts if part.null_count < len(part)]
    return pc.coalesce(*times, pa.nulls(len(text), pa.int64())).cast(pa.timestamp("us"))


def format_time(time: int) -> str:
    return str(np.datetime64(time, "us").astype("datetime64[s]")).replace("T", " ")


def format_duration(span: int) -> str:
    """Roughly, as in "80 minutes"."""
    units = {"days": DAY, "hours": HOUR, "minutes": 60 * SECOND}
    name = next((name for name, unit in units.items() if span >= 2 * unit), "seconds")
    return f"{span / units.get(name, SECOND):.0f} {name}"
