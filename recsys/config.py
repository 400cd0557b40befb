"""Settings, and their form in `recsys.toml`. The defaults serve every data set."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import NoneType
from typing import Any, Literal, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

from recsys.encoding import decoded
from recsys.errors import InputError, suggest

Settings = TypeVar("Settings")
FeatureType = Literal["number", "date", "category", "list", "text", "vector", "ignore"]
DateOrder = Literal["day-first", "month-first", "year-first"]
DecimalMark = Literal[".", ","]
Independence = Literal["parameters", "combinations", "orders"]
MAX_LAYERS = 16
MAX_CAN_PAIRS = 32


def _within(default: Any, low: float, high: float) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class DataConfig:
    columns: dict[str, str] = field(default_factory=dict)  # role -> column name
    item_features: dict[str, FeatureType] = field(default_factory=dict)
    user_features: dict[str, FeatureType] = field(default_factory=dict)
    context_features: dict[str, FeatureType] = field(default_factory=dict)
    event_grades: dict[str, float] = field(default_factory=dict)
    headers: dict[str, tuple[str, ...]] = field(default_factory=dict)  # table -> names, for a file that has none
    date_order: DateOrder | None = None
    decimal_mark: DecimalMark | None = None
    code_page: str | None = None
    missing_ids: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by role; () says that every id is real
    repeats: bool | None = None
    text_model: str | None = None

    def __post_init__(self) -> None:
        keys = {"headers": ("events", "items", "users", "pairs"), "missing_ids": ("user_id", "item_id")}
        for setting, choices in keys.items():
            for key in set(getattr(self, setting)) - set(choices):
                raise InputError(f'data.{setting} takes no "{key}". {suggest(str(key), choices)}')
        if not all(0 <= grade <= 1 for grade in self.event_grades.values()):
            raise InputError("Each of data.event_grades must lie between 0 and 1.")


@dataclass(frozen=True)
class Rules:
    """Standing rules, which every list obeys."""

    where: tuple[str, ...] = ()
    max_per: dict[str, int] = field(default_factory=dict)
    only_items: tuple[str, ...] | None = None
    exclude_items: tuple[str, ...] = ()


@dataclass(frozen=True)
class TowerConfig:
    width: int = _within(64, 8, 1024)
    layers: int = _within(2, 1, 12)
    history: int = _within(48, 2, 1024)
    dropout: float = _within(0.3, 0, 0.9)
    id_dropout: float = _within(0.1, 0, 1)
    negatives: int = _within(2048, 16, 65_536)
    loss: Literal["softmax", "binary"] = "softmax"
    learning_rate: float = _within(0.003, 1e-6, 1)
    max_epochs: int = _within(100, 1, 10_000)

    def __post_init__(self) -> None:
        if self.width % 8:
            raise InputError(f"tower.width must be a multiple of 8, not {self.width}.")


@dataclass(frozen=True)
class IndexConfig:
    exact_up_to: int = _within(100_000, 0, 1e10)
    recall: float = _within(0.95, 0.1, 1)
    engine: Literal["auto", "faiss"] = "auto"


@dataclass(frozen=True)
class RankerConfig:
    candidates: int = _within(100, 10, 2000)
    field_width: int = _within(8, 2, 128)
    cin: tuple[int, ...] = _within((16, 16), 1, 1024)
    dnn: tuple[int, ...] = _within((96, 48), 1, 4096)
    linear: bool = True
    history: int = _within(12, 1, 1024)
    can: tuple[int, int, int] = _within((8, 4, 4), 1, 64)
    can_orders: int = _within(2, 0, 5)
    can_pairs: tuple[tuple[str, str], ...] = (("item_id", "item_id"), ("features", "features"))
    can_biases: bool = False
    can_independence: tuple[Independence, ...] = ("parameters", "combinations")
    cartesian: bool = False
    dien: int = _within(0, 0, 256)  # the width of its GRUs
    fused_can: bool = False
    precision: Literal["float32", "bfloat16"] = "float32"
    learning_rate: float = _within(0.003, 1e-6, 1)
    max_epochs: int = _within(20, 1, 10_000)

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
    seed: int = _within(0, 0, 2**31 - 1)


ConfigSource: TypeAlias = "Config | Mapping[str, Any] | str | os.PathLike[str] | None"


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
    return parse(Config, merged(asdict(base or Config()), config_values(source)))


def parse(kind: type[Settings], values: Any, key: str = "") -> Settings:
    """Build nested dataclasses from TOML or JSON values, checking names, types and ranges."""
    parsed: Settings = _parse(kind, values, key)
    return parsed


def _parse(kind: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if NoneType in arguments:
        return None if value is None else _parse(arguments[0], value, key)
    if origin is Literal:
        if value not in arguments:
            raise InputError(f"{key} cannot be {value!r}. {suggest(str(value), arguments)}")
        return value
    if is_dataclass(kind) and isinstance(value, Mapping):
        return _parse_section(kind, value, key)
    if origin is dict and isinstance(value, Mapping):
        return {name: _parse(arguments[1], entry, f"{key}.{name}") for name, entry in value.items()}
    if origin is tuple and isinstance(value, list | tuple):
        if ... not in arguments and len(value) != len(arguments):
            raise InputError(f"{key} needs {len(arguments)} values, not {len(value)}.")
        if all(type(entry) is arguments[0] for entry in value):  # a vocabulary may be long
            return tuple(value)
        return tuple(_parse(arguments[0], entry, key) for entry in value)
    if type(value) is kind or (kind in (float, str) and type(value) is int and abs(value) < 2**64):
        return kind(value)
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text", tuple: "a list"}
    raise InputError(f"{key} must be {wanted.get(origin or kind, 'a table')}, not {value!r}.")


def _parse_section(kind: Any, values: Mapping[str, Any], key: str) -> Any:
    hints = get_type_hints(kind)
    ranges = {entry.name: entry.metadata.get("range") for entry in fields(kind)}
    parsed = {}
    for name, value in values.items():
        full_name = f"{key}.{name}".lstrip(".")
        if name not in ranges:
            raise InputError(f'There is no setting "{full_name}". {suggest(str(name), ranges)}')
        parsed[name] = _parse(hints[name], value, full_name)
        if bounds := ranges[name]:
            numbers = value if isinstance(value, list | tuple) else [value]
            if not all(bounds[0] <= number <= bounds[1] for number in numbers):
                raise InputError(f"{full_name} must lie between {bounds[0]:g} and {bounds[1]:g}, not {value}.")
    return kind(**parsed)


def parse_duration(text: str | float) -> float:
    """Seconds in "90s", "10m", "1.5h" or "2d". A number is seconds already."""
    text = text if isinstance(text, str) else f"{text:f}s"
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text.strip().lower())
    if not match or float(match[1]) == 0:
        raise InputError(f'"{text}" is not a length of time. Write it like 90s, 10m or 2h.')
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}[match[2]]
