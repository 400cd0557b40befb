"""TOML or JSON values to typed dataclasses, with pydantic's findings put in our words."""

import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Annotated, Any, get_type_hints

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from recsys.errors import InputError, suggest

# An id or a column's name may be written as an integer.
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
_WANTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "tuple_type": "a list",
    "dict_type": "a table",
    "dataclass_type": "a table",
    "greater_than_equal": "at least {ge:g}",
    "less_than_equal": "at most {le:g}",
}
_adapters: dict[type, TypeAdapter[Any]] = {}


def within(low: float, high: float) -> Any:
    """Strict, so that `true` is not taken for 1."""
    return Field(ge=low, le=high, strict=True)


def parse[Parsed](kind: type[Parsed], values: Any) -> Parsed:
    """An unknown key is an error."""
    if kind not in _adapters:
        _adapters[kind] = TypeAdapter(kind)
    try:
        parsed: Parsed = _adapters[kind].validate_python(values, extra="forbid")
    except ValidationError as error:
        raise InputError(_in_words(kind, error.errors()[0])) from error
    return parsed


def _in_words(kind: type, problem: Mapping[str, Any]) -> str:
    path, value, details = (
        [part for part in problem["loc"] if isinstance(part, str)],
        problem["input"],
        problem.get("ctx", {}),
    )
    key = ".".join(path) or "The settings"
    if problem["type"] == "unexpected_keyword_argument":
        for section in path[:-1]:
            kind = get_type_hints(kind).get(section, object) if is_dataclass(kind) else object
        return f'There is no setting "{key}". {suggest(path[-1], get_type_hints(kind))}'
    if problem["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", details["expected"])
        return f"{key} cannot be {value!r}. {suggest(str(value), choices)}"
    if wanted := _WANTED.get(problem["type"]):
        return f"{key} must be {wanted.format(**details)}, not {value!r}."
    return str(details.get("error") or f"{key}: {problem['msg']}.")
