"""Each event's kind, and how much it counts: from 0 (not a like) to 1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from recsys.config import DataConfig, Kind
from recsys.errors import InputError, note, suggest
from recsys.ingest.ids import coded_ids
from recsys.ingest.kinds import ACTIONS, FINAL, GOAL, GRADES, Action, is_kind, kind_of
from recsys.ingest.numbers import strict_numbers
from recsys.ingest.ratings import DISLIKED_SHARE_OF_SCALE, find_scale, read_ratings
from recsys.ingest.tables import Table, plain
from recsys.ingest.vocabulary import action_named

type Actions = NDArray[np.integer[Any]]
type Numbers = NDArray[np.float64]
MAX_EVENT_TYPES = 200
# A kind can be the goal if it has this many events with the stronger ones, or this share of those that count.
ENOUGH_GOAL_EVENTS, ENOUGH_GOAL_SHARE = 200, 0.1


@dataclass(frozen=True)
class EventType:
    action: Action
    grade: float

    @classmethod
    def named(cls, name: str, settings: DataConfig) -> Self:
        action = action_named(name)
        kind, grade = _setting(settings.event_kinds, name), _setting(settings.event_grades, name)
        if kind is None and grade and kind_of(action) not in GRADES:
            kind = "other"  # the settings say that it counts
        if kind is not None and kind != kind_of(action):
            action = Action.UNDO_INTENT if (kind, kind_of(action)) == ("undo", "intent") else ACTIONS[kind][0]
        usual = GRADES.get(kind_of(action), 0.0)
        return cls(action, grade if grade is not None and usual else usual)


@dataclass(frozen=True)
class Goal:
    """The events that lists are made for and judged on: those of these kinds, and those of these types."""

    kinds: tuple[Kind, ...] = ("conversion",)
    types: tuple[str, ...] = ()
    is_final: bool = False  # they hide their item as a conversion would, since they come in place of conversions

    def __str__(self) -> str:
        return ", ".join((*self.types, *self.kinds))


@dataclass(frozen=True)
class Grading:
    rating_scale: tuple[float, float] | None = None
    full_weight: float | None = None
    event_types: dict[str, EventType] = field(default_factory=dict)  # by name, in lower case
    goal: Goal = field(default_factory=Goal)

    @classmethod
    def fit(cls, table: Table, columns: Mapping[str, str]) -> Self:
        scale, full_weight = find_scale(table, columns["rating"]) if "rating" in columns else None, None
        if "weight" in columns:
            weights = _numbers(table, columns["weight"])
            full_weight = float(np.quantile(weights[weights > 0], 0.9)) if (weights > 0).any() else 1.0
        grading = cls(scale, full_weight).with_types_of(table, columns)
        if table.settings.goal:
            return grading.with_goal(table.settings.goal)
        return replace(grading, goal=_strongest_goal(*grading.read(table, columns))) if grading.event_types else grading

    def with_types_of(self, table: Table, columns: Mapping[str, str], is_export: bool = True) -> Self:
        """With the table's types that it lacks, or that the settings name. Those it does not recognise get a note."""
        if "event_type" not in columns:
            return self
        settings, where = table.settings, table.where(columns["event_type"])
        spellings = sorted(coded_ids(table.column(columns["event_type"]), where).dictionary.drop_null().to_pylist())
        if is_export and len({name.lower() for name in spellings}) > MAX_EVENT_TYPES:
            raise InputError(
                f"{where} has {len(spellings):,} values, too many for types of event.\n"
                "Name the right column with --column event_type=NAME, or none with --column event_type="
            )
        types, is_status = dict(self.event_types), plain(columns["event_type"]).endswith("status")
        for name in reversed(spellings):  # capitals show where words begin, so such a spelling has the last word
            if name.lower() not in self.event_types or _setting(settings.event_kinds, name) is not None:
                found = EventType.named(name, settings)
                is_cancelled = is_status and found.action is Action.UNDO_CONVERSION
                types[name.lower()] = replace(found, action=Action.CANCELLED_LINE) if is_cancelled else found
        return replace(self, event_types=dict(sorted(types.items())))

    def with_goal(self, names: Sequence[str]) -> Self:
        """Each name is a type of event, or else a kind."""
        counting = [name for name, entry in self.event_types.items() if entry.grade]
        types, kinds = [], []
        for name in (name.strip().lower() for name in names):
            if name in counting:
                types.append(name)
            elif name in GRADES:
                kinds.append(name)
            else:
                problem = "never counts as a like" if name in self.event_types else "is no type of event in the log"
                raise InputError(f'The goal "{name[:100]}" {problem}. {suggest(name[:100], counting or GRADES)}')
        converts = "conversion" in [*kinds, *(kind_of(self.event_types[name].action) for name in types)]
        return replace(self, goal=Goal(tuple(kinds), tuple(types), is_final=not converts))

    @property
    def goal_in_words(self) -> str | None:
        """Its types; or None in a log without any."""
        of_kinds = (
            name for name, entry in self.event_types.items() if entry.grade and kind_of(entry.action) in self.goal.kinds
        )
        return ", ".join(sorted({*self.goal.types, *of_kinds})) or None

    def unrecognised(self, settings: DataConfig) -> list[str]:
        others = (name for name, entry in self.event_types.items() if entry.action is Action.OTHER)
        return [name for name in others if _setting(settings.event_kinds, name) is None]

    def read(self, table: Table, columns: Mapping[str, str]) -> tuple[Tensor, Tensor]:
        """Each row's grade and code. Its type must be among ours."""
        action: Actions = np.full(len(table), Action.CONVERSION, np.uint8)
        grade: Numbers = np.broadcast_to(1.0, len(table))
        is_goal_type, is_typed = np.zeros(len(table), bool), np.zeros(len(table), bool)
        if "event_type" in columns:
            coded = event_types(table, columns)
            names, place = coded.dictionary.to_pylist(), coded.indices.to_numpy()
            types = [self.event_types[name] if name else EventType(Action.CONVERSION, 1.0) for name in names]
            action = np.array([entry.action for entry in types], np.uint8)[place]
            grade = np.array([entry.grade for entry in types])[place]
            is_goal_type, is_typed = np.isin(names, self.goal.types)[place], np.array(list(map(bool, names)))[place]
        if "weight" in columns:
            action, grade = self._weighed(action, grade, _numbers(table, columns["weight"]))
        if "rating" in columns:
            # A rated purchase is still one of several purchases, where a rating replaces the one before.
            is_order = (action == Action.CONVERSION) & (is_typed | ("weight" in columns))
            scaled = replace(self, rating_scale=table.settings.rating_scale or self.rating_scale)
            ratings = read_ratings(table, columns["rating"], scaled.rating_scale)
            action, grade = scaled._rated(action, grade, ratings, is_order)
        codes, grades = torch.from_numpy(action.astype(np.uint8)), torch.from_numpy(grade.astype(np.float32))
        return grades, self.marked(codes, grades, torch.from_numpy(is_goal_type))

    def marked(self, actions: Tensor, grades: Tensor, is_goal_type: Tensor) -> Tensor:
        """The actions as codes."""
        is_goal = (is_goal_type | is_kind(actions, *self.goal.kinds)) & (grades > 0)
        is_final = is_kind(actions, "conversion") | (is_goal & self.goal.is_final)
        return actions | is_goal.byte() * GOAL | is_final.byte() * FINAL

    def _weighed(self, action: Actions, grade: Numbers, weight: Numbers) -> tuple[Actions, Numbers]:
        full, converts = self.full_weight or 1.0, np.isin(action, ACTIONS["conversion"])
        # Exports give a view the quantity 0.
        weight = np.where(np.isnan(weight) | ((weight == 0) & ~converts), full, weight)
        size = np.log1p(weight.clip(0, full)) / np.log1p(full)
        taken_back = [converts & (weight < 0), np.isin(action, ACTIONS["intent"]) & (weight < 0), weight == 0]
        action = np.select(taken_back, [Action.UNDO_CONVERSION, Action.UNDO_INTENT, Action.SHOWN], action)
        return action, grade * np.where(weight > 0, 0.5 + size / 2, 0)

    def _rated(
        self, action: Actions, grade: Numbers, rating: Numbers, is_order: NDArray[np.bool_]
    ) -> tuple[Actions, Numbers]:
        low, high = self.rating_scale or (0, 1)
        place = (rating - low) / (high - low) if self.rating_scale else np.where(np.isnan(rating), np.nan, 1)
        is_rated = ~np.isnan(place) & (grade > 0)
        is_bad = is_rated & (place <= DISLIKED_SHARE_OF_SCALE)
        cases = [is_bad & is_order, is_bad, is_rated & ~is_order]
        action = np.select(cases, [Action.REJECTION, Action.BAD_RATING, Action.GOOD_RATING], action)
        return action, grade * np.where(is_bad, 0, np.minimum(np.nan_to_num(place, nan=1) + 0.25, 1).clip(0))

    def describe(self) -> list[str]:
        lines = []
        if self.rating_scale:
            low, high = self.rating_scale
            limit = low + DISLIKED_SHARE_OF_SCALE * (high - low)
            lines.append(
                f"of ratings from {low:g} to {high:g}, one up to {limit:.3g} is a rejection, and a higher one a "
                "conversion; the latest stands"
            )
        if self.full_weight:
            lines.append(
                f"a weight below 0 is an undo, and 0 is not a like; {self.full_weight:.3g} or more counts in full"
            )
        for kind in ACTIONS:
            names = [
                name if entry.grade == GRADES.get(kind, 0) else f"{name} (counts {entry.grade:g})"
                for name, entry in self.event_types.items()
                if kind_of(entry.action) == kind
            ]
            lines += [f"{kind}: {', '.join(names)}"] if names else []
        return lines


def _strongest_goal(grades: Tensor, codes: Tensor) -> Goal:
    codes, kinds = codes[grades > 0], list(GRADES)
    enough = max(min(ENOUGH_GOAL_EVENTS, ENOUGH_GOAL_SHARE * len(codes)), 1)
    count = next(
        (count for count in range(1, len(kinds)) if is_kind(codes, *kinds[:count]).sum() >= enough), len(kinds)
    )
    return Goal(tuple(kinds[:count]), is_final=count > 1 and not is_kind(codes, "conversion").any())


def _setting[Value](chosen: Mapping[str, Value], name: str) -> Value | None:
    return next((value for key, value in chosen.items() if key.lower() == name.lower()), None)


def event_types(table: Table, columns: Mapping[str, str]) -> pa.DictionaryArray:
    coded = coded_ids(table.column(columns["event_type"]), table.where(columns["event_type"]))
    names = pa.concat_arrays([pc.utf8_lower(coded.dictionary).fill_null(""), pa.array([""], pa.large_string())])
    return pa.DictionaryArray.from_arrays(coded.indices.fill_null(len(names) - 1), names)


def _numbers(table: Table, column: str) -> NDArray[np.float64]:
    return strict_numbers(table.column(column), table.where(column), table.settings.decimal_mark)


def note_unrecognised(grading: Grading, earlier: Grading, settings: DataConfig) -> None:
    if names := [name for name in grading.unrecognised(settings) if name not in earlier.event_types]:
        role = "are part of the goal" if "other" in grading.goal.kinds else "are evidence, but never a conversion"
        note(
            f"These types of event are not recognised, so they {role}: {', '.join(name[:60] for name in names)}. "
            f'To say what one is, add --event-kind "{names[0][:60]}=KIND", with a kind from: {", ".join(ACTIONS)}.'
        )
