"""Settings, and their form in `recsys.toml`. The defaults serve every data set."""

import math
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import StrictBool, StrictFloat, StrictInt

from recsys.encoding import decoded
from recsys.errors import InputError, suggest
from recsys.parsing import Text, parse, within

FeatureType = Literal["number", "date", "category", "list", "text", "vector", "ignore"]
DateOrder = Literal["day-first", "month-first", "year-first"]
DecimalMark = Literal[".", ","]
Kind = Literal["shown", "view", "intent", "conversion", "rejection", "undo", "other"]
Seen = Literal["show", "auto", "hide"]  # each hides all that the one before does
EffortName = Literal["quick", "normal", "thorough"]
Independence = Literal["parameters", "combinations", "orders"]
CanSize = Annotated[int, within(1, 64)]
MAX_LAYERS = 16
MAX_CAN_PAIRS = 32


@dataclass(frozen=True)
class DataConfig:
    columns: dict[Text, Text] = field(default_factory=dict)  # role -> column name
    item_features: dict[Text, FeatureType] = field(default_factory=dict)
    user_features: dict[Text, FeatureType] = field(default_factory=dict)
    context_features: dict[Text, FeatureType] = field(default_factory=dict)
    event_kinds: dict[Text, Kind] = field(default_factory=dict)
    goal: tuple[Text, ...] = ()
    event_grades: dict[Text, StrictFloat] = field(default_factory=dict)
    headers: dict[Text, tuple[Text, ...]] = field(default_factory=dict)  # table -> names, for a file that has none
    separators: dict[Text, Text] = field(default_factory=dict)  # table -> what is between its fields
    rating_scale: tuple[StrictFloat, StrictFloat] | None = None  # a value outside it means "not rated"
    skip_bad_rows: Annotated[int, within(0, 10**9)] = 0  # per table
    date_order: DateOrder | None = None
    decimal_mark: DecimalMark | None = None
    code_page: Text | None = None
    missing_ids: dict[Text, tuple[Text, ...]] = field(default_factory=dict)  # by role; () says that every id is real
    repeats: StrictBool | None = None
    text_model: Text | None = None
    sample_events: Annotated[int, within(1000, 10**12)] = 5_000_000  # of a longer log, that are held in memory

    def __post_init__(self) -> None:
        tables = ("events", "items", "users", "pairs")
        keys = {"headers": tables, "separators": tables, "missing_ids": ("user_id", "item_id")}
        for setting, choices in keys.items():
            for key in set(getattr(self, setting)) - set(choices):
                raise InputError(f'data.{setting} takes no "{key}". {suggest(str(key), choices)}')
        if not all(0 <= grade <= 1 for grade in self.event_grades.values()):
            raise InputError("Each of data.event_grades must lie between 0 and 1.")
        if not all(re.fullmatch(r'::|[^"\r\n\x80-\U0010ffff]', separator) for separator in self.separators.values()):
            raise InputError('Each of data.separators must be "::" or one ASCII character, such as ";" or "\\t".')
        if self.rating_scale and not -math.inf < self.rating_scale[0] < self.rating_scale[1] < math.inf:
            raise InputError("data.rating_scale is the lowest rating and then the highest, such as [1, 5].")


@dataclass(frozen=True)
class Rules:
    """Standing rules, which every list obeys."""

    where: tuple[Text, ...] = ()
    max_per: dict[Text, StrictInt] = field(default_factory=dict)
    only_items: tuple[Text, ...] | None = None
    exclude_items: tuple[Text, ...] = ()
    seen: Seen | None = None
    boost: tuple[Text, ...] = ()
    value: Text | None = None
    pin: tuple[Text, ...] = ()
    diversity: Annotated[float, within(0, 1)] | None = None
    explore: Annotated[float, within(0, 1)] | None = None
    offset: Annotated[int, within(0, 9999)] = 0


@dataclass(frozen=True)
class TowerConfig:
    width: Annotated[int, within(8, 1024)] = 64
    layers: Annotated[int, within(1, 12)] = 2
    history: Annotated[int, within(2, 1024)] = 48
    dropout: Annotated[float, within(0, 0.9)] = 0.3
    id_dropout: Annotated[float, within(0, 1)] = 0.1
    negatives: Annotated[int, within(16, 65_536)] = 2048
    loss: Literal["softmax", "binary"] = "softmax"
    learning_rate: Annotated[float, within(1e-6, 1)] = 0.003
    max_epochs: Annotated[int, within(1, 10_000)] = 100

    def __post_init__(self) -> None:
        if self.width % 8:
            raise InputError(f"tower.width must be a multiple of 8, not {self.width}.")


TOWER_WIDTHS = {"quick": TowerConfig.width, "normal": TowerConfig.width, "thorough": 128}  # by effort


@dataclass(frozen=True)
class IndexConfig:
    exact_up_to: Annotated[int, within(0, 10**10)] = 100_000
    recall: Annotated[float, within(0.1, 1)] = 0.95
    engine: Literal["auto", "faiss"] = "auto"


@dataclass(frozen=True)
class RankerConfig:
    candidates: Annotated[int, within(10, 2000)] = 100
    field_width: Annotated[int, within(2, 128)] = 8
    click_field_width: Annotated[int, within(2, 128)] = 32
    cin: tuple[Annotated[int, within(1, 1024)], ...] = (16, 16)
    dnn: tuple[Annotated[int, within(1, 4096)], ...] = (96, 48)
    linear: StrictBool = True
    history: Annotated[int, within(1, 1024)] = 12
    can: tuple[CanSize, CanSize, CanSize] = (8, 4, 4)
    can_orders: Annotated[int, within(0, 5)] = 2
    can_pairs: tuple[tuple[Text, Text], ...] = (("item_id", "item_id"), ("features", "features"))
    can_biases: StrictBool = False
    can_independence: tuple[Independence, ...] = ("parameters", "combinations")
    cartesian: StrictBool = False
    dien: Annotated[int, within(0, 256)] = 0  # the width of its GRUs
    fused_can: StrictBool = False
    precision: Literal["float32", "bfloat16"] = "float32"
    learning_rate: Annotated[float, within(1e-6, 1)] = 0.003
    max_epochs: Annotated[int, within(1, 10_000)] = 20

    def __post_init__(self) -> None:
        if max(len(self.cin), len(self.dnn)) > MAX_LAYERS or len(self.can_pairs) > MAX_CAN_PAIRS:
            raise InputError(
                f"ranker.cin and ranker.dnn take up to {MAX_LAYERS} widths, and ranker.can_pairs {MAX_CAN_PAIRS} pairs."
            )
        if not (self.cin or self.dnn or self.linear):
            raise InputError("The ranker needs at least one of linear, cin and dnn.")


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    tower: TowerConfig = field(default_factory=TowerConfig)
    index: IndexConfig = field(default_factory=IndexConfig)
    ranker: RankerConfig = field(default_factory=RankerConfig)
    rules: Rules = field(default_factory=Rules)
    seed: Annotated[int, within(0, 2**31 - 1)] = 0
    effort: EffortName = "normal"

    def at_effort(self, effort: EffortName) -> Self:
        """The towers take that effort's width, unless theirs was chosen."""
        width = TOWER_WIDTHS[effort] if self.tower.width == TOWER_WIDTHS[self.effort] else self.tower.width
        return replace(self, effort=effort, tower=replace(self.tower, width=width))


type ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None


def config_values(source: ConfigSource) -> dict[str, Any]:
    """What a `recsys.toml`, or a dict of the same shape, sets."""
    if isinstance(source, Config):
        return asdict(source)
    if not isinstance(source, str | os.PathLike):
        parse(Config, source or {})
        return dict(source or {})
    try:
        return config_values(tomllib.loads(decoded(Path(source).read_bytes())[0].decode()))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot use the settings in {source}: {error}") from error


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """None changes nothing. Rules are replaced whole, or one could never be lifted."""
    values = dict(base)
    for name, value in changes.items():
        if name != "rules" and isinstance(value, Mapping):
            values[name] = merged(values.get(name, {}), value)
        elif value is not None:
            values[name] = value
    return values


def read_config(source: ConfigSource, base: Config | None = None) -> Config:
    """`base`, or else the defaults, with whatever `source` sets."""
    base, given = base or Config(), config_values(source)
    base = base.at_effort(given.get("effort") or base.effort)
    return parse(Config, merged(asdict(base), given))


def parse_duration(text: str | float) -> float:
    """Seconds in "90s", "10m", "1.5h" or "2d". A number is seconds already."""
    text = text if isinstance(text, str) else f"{text:f}s"
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text.strip().lower())
    if not match or float(match[1]) == 0:
        raise InputError(f'"{text}" is not a length of time. Write it like 90s, 10m or 2h.')
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}[match[2]]
