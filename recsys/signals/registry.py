"""The signal groups and sources that training uses, and that a saved model may ask for by name."""

import pkgutil
import re
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import cast

from recsys.errors import InputError, UnsupportedModelError
from recsys.signals.statistics import ItemTables

ENTRY_POINTS = "recsys.plugins"
_registered: dict[tuple[str, str], type[ItemTables]] = {}


def register[Registered: ItemTables](kind: type[Registered]) -> type[Registered]:
    """A decorator for a `SignalGroup` or a `Source`. Every later training uses it."""
    if not re.fullmatch(r"[a-z][a-z0-9_]*", kind.name):
        raise InputError(f'The name of {kind.__name__} must be like "days_since_cart", not {kind.name!r}.')
    taken = _registered.get((kind.section, kind.name), kind)
    # A notebook defines a class again each time that its cell is run.
    if (taken.__module__, taken.__qualname__) != (kind.__module__, kind.__qualname__):
        raise InputError(f'{taken.__module__} and {kind.__module__} both register "{kind.name}". Rename one.')
    _registered[kind.section, kind.name] = kind
    return kind


def all_registered[Registered: ItemTables](base: type[Registered]) -> list[type[Registered]]:
    """By name, so that a model does not depend on the order of imports."""
    _import_own_groups()
    _import_plugins()
    return [kind for _, kind in sorted(_registered.items()) if issubclass(kind, base)]


def find_registered[Registered: ItemTables](base: type[Registered], name: str) -> type[Registered]:
    _import_own_groups()
    if (base.section, name) not in _registered:
        _import_plugins()  # not before, as looking for them slows every start
    if (base.section, name) not in _registered:
        raise UnsupportedModelError(
            f'The model asks for "{name[:100]}" among its {base.section}, which nothing here provides.\n'
            "Install the package that it was trained with, or import that module first, or upgrade recsys."
        )
    return cast(type[Registered], _registered[base.section, name])


@cache
def _import_own_groups() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        import_module(f"{__package__}.{module.name}")


@cache
def _import_plugins() -> None:
    from importlib.metadata import entry_points

    for plugin in entry_points(group=ENTRY_POINTS):
        try:
            plugin.load()
        except ImportError as error:
            raise UnsupportedModelError(
                f'Cannot import the plugin "{plugin.name}": {error}. Mend or uninstall it.'
            ) from error
