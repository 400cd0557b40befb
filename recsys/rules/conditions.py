"""`--where`: a column, an operator and a value. It is parsed, never evaluated."""

import csv
import operator
import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from recsys.config import DateOrder, parse_duration
from recsys.data.dataset import Dataset
from recsys.errors import InputError, note, suggest
from recsys.ingest.columns import Column, words
from recsys.ingest.numbers import share_of_numbers, strict_numbers, to_numbers
from recsys.ingest.roles import ITEM
from recsys.ingest.tables import Table, plain
from recsys.ingest.times import LATEST, SECOND, one_time

MAX_CONDITIONS, MAX_JOINED, MAX_CONDITION_LENGTH = 100, 8, 20_000
_OPERATOR = re.compile(r"<=|>=|!=|<>|==|=|<|>|(?<=\s)(?:not\s{1,9})?(?:in|has|contains)(?=[\s(\[])", re.IGNORECASE)
# A word that joins, before what starts like a condition.
_JOIN = re.compile(
    r"\s(and|or|&&?|\|\|?)\s{1,9}(?=\w[\w .-]{0,60}(?:[<>=]|!=)|[\w.]{1,60} (?:not )?(?:in|has|contains)[ (\[])",
    re.IGNORECASE,
)
_RELATIVE_TIME = re.compile(r"now(?: ?([+-]) ?(.+))?", re.IGNORECASE)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SPELLINGS = {"==": "=", "<>": "!=", "contains": "has", "not contains": "not has"}


@dataclass(frozen=True)
class Condition:
    text: str
    column: str
    operator: str
    values: tuple[str, ...]
    also: "Condition | None" = None  # what follows an "and"

    @classmethod
    def parse(cls, text: str) -> Self:
        if len(text) > MAX_CONDITION_LENGTH:
            raise InputError(f"A condition may have {MAX_CONDITION_LENGTH:,} characters. Use a table of items instead.")
        if join := next((join for join in _JOIN.finditer(text) if _joins_conditions(text, join.start())), None):
            if join[1].lower() not in ("and", "&", "&&"):
                raise InputError(
                    f'{text[:100]!r} has two conditions with "{join[1]}". For one of several values, write '
                    '"brand in a,b". If it is all one value, put that in double quotes.'
                )
            if len(_JOIN.findall(text)) >= MAX_JOINED:
                raise InputError(f'"and" joins up to {MAX_JOINED} conditions. Give the others apart.')
            return replace(cls.parse(text[: join.start()]), text=text, also=cls.parse(text[join.end() :]))
        found = list(_OPERATOR.finditer(text)) if text.replace("\u00a0", " ").replace("\t", " ").isprintable() else []
        # A column may be called "days in stock", so a symbol comes before a word.
        first = next((match for match in found if not match[0][0].isalpha()), found[0] if found else None)
        column, value = (text[: first.start()].strip(), text[first.end() :].strip()) if first else ("", "")
        if not first or not column or not value or value[0] in "<>=":
            raise InputError(
                f"{text[:100]!r} is not a condition. Write a column, an operator and a value, "
                'such as "price<20", "brand in a,b" or "published>now-48h".'
            )
        name = " ".join(first[0].lower().split())
        values = [_unquoted(value)]
        if name.endswith("in"):
            value = value[1:-1] if value[0] + value[-1] in ("()", "[]") else value
            values = [_unquoted(entry.strip()) for entry in next(csv.reader([value], skipinitialspace=True), [])]
        return cls(text, _unquoted(column), _SPELLINGS.get(name, name), tuple(values))

    def passes(self, data: Dataset, now: int) -> Tensor:
        """[N]. A missing value fails."""
        if self.also:
            return replace(self, also=None).passes(data, now) & self.also.passes(data, now)
        if plain(self.column) == plain(ITEM) and self.operator not in _ORDERINGS:
            rows = data.items.ids.rows(pa.array(self.values, pa.large_string()))
            listed = torch.zeros(len(data.items), dtype=torch.bool).index_fill_(0, rows[rows >= 0], True)
            return ~listed if self._negated else listed
        column, values = attribute(data, self.column)
        is_quantity = column.type in ("number", "date") or self.operator in _ORDERINGS
        return torch.from_numpy(
            self._compare(column, values, data, now) if is_quantity else self._match(column, values)
        )

    @property
    def mentions_now(self) -> bool:
        return any(map(_RELATIVE_TIME.fullmatch, self.values)) or bool(self.also and self.also.mentions_now)

    @property
    def _negated(self) -> bool:
        return self.operator.startswith(("!", "not"))

    def _compare(self, column: Column, values: pa.Array, data: Dataset, now: int) -> NDArray[np.bool_]:
        where = f'the condition "{self.text}"'
        bounds: NDArray[np.number]
        if column.type == "date":
            order = column.date_order or data.schema.settings.date_order
            bounds = np.array([_time(value, now, where, order) for value in self.values])
            numbers = values.fill_null(0).to_numpy()
        elif column.type == "number" or (column.type == "category" and share_of_numbers(values) > 0.5):
            bounds = strict_numbers(pa.array(self.values, pa.string()), where, None)
            numbers = to_numbers(values, where, None)
            if np.isnan(bounds).any():
                raise InputError(f"In {where}, the value is not a number. An item without one fails every condition.")
        else:
            raise InputError(f"In {where}, {column.name} holds words, so it takes =, !=, in, not in or has.")
        present = values.is_valid().to_numpy(zero_copy_only=False) & ~np.isnan(numbers)
        if self.operator in _ORDERINGS:
            return np.asarray(present & _ORDERINGS[self.operator](numbers, bounds[0]))
        return np.asarray(present & (np.isin(numbers, bounds) != self._negated))

    def _match(self, column: Column, values: pa.Array) -> NDArray[np.bool_]:
        given = Table("the condition", pa.table({"": pa.array(self.values, pa.string())}))
        wanted = words(Column("", "category").read(given, ""), "category")[1]
        row, entries = words(values, "category")
        if pc.string_is_ascii(pa.chunked_array([wanted, entries])).combine_chunks().false_count:  # full-width letters
            wanted, entries = (pc.utf8_normalize(text, "NFKC") for text in (wanted, entries))
        if self.operator.endswith("has") and column.type != "list" and len(wanted):
            hits = pc.match_substring(entries, wanted[0].as_py())
        else:
            hits = pc.is_in(entries, wanted)
            if len(unknown := wanted.filter(pc.invert(pc.is_in(wanted, entries.filter(hits))))):
                note(f'No item has the {column.name} "{unknown[0]}".')
        found = np.bincount(row[hits.to_numpy(zero_copy_only=False)], minlength=len(values)) > 0
        return np.asarray(values.is_valid().to_numpy(zero_copy_only=False) & (found != self._negated))


def attribute(data: Dataset, name: str) -> tuple[Column, pa.Array]:
    column, attributes = data.schema.items.column(name), data.items.attributes
    if column is None or column.name not in attributes:
        raise InputError(f'The items have no column "{name[:100]}". {suggest(name[:100], attributes)}')
    return column, attributes[column.name]


def _joins_conditions(text: str, at: int) -> bool:
    """Whether a whole condition ends there, and no quote is open."""
    found = _OPERATOR.search(text, 0, at)
    value = text[found.end() : at].strip() if found else ""
    return bool(value) and value.count('"') % 2 == 0 and (value[0] != "'" or value[-1] == "'")


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _time(text: str, now: int, where: str, order: DateOrder | None) -> int:
    if not (relative := _RELATIVE_TIME.fullmatch(text)):
        return one_time(text, where, order)
    shift = min(round(parse_duration(relative[2]) * SECOND), LATEST) if relative[1] else 0
    return now - shift if relative[1] == "-" else now + shift
