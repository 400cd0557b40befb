"""What was understood of the tables, as a `recsys.toml` to edit."""

from collections.abc import Mapping
from typing import Any

from recsys.data.dataset import Dataset
from recsys.data.layout import Layout
from recsys.ingest.kinds import kind_of
from recsys.ingest.tables import plain

INTRODUCTION = "# What `recsys inspect` understood. Edit it, and pass it with --config.\n"


def findings_toml(data: Dataset, given: dict[str, Any]) -> str:
    """`given` are the settings that were in force, which it keeps."""
    import tomli_w

    schema, settings = data.schema, data.schema.settings
    section = {
        "date_order": settings.date_order,
        "repeats": settings.repeats,
        "columns": settings.columns | schema.roles,
        "item_features": _types(schema.items, settings.item_features),
        "user_features": _types(schema.users, settings.user_features),
        "context_features": _types(schema.context, settings.context_features),
        "event_kinds": {name: kind_of(entry.action) for name, entry in schema.grading.event_types.items()},
    }
    found = {name: value for name, value in section.items() if value not in (None, {})}
    return INTRODUCTION + tomli_w.dumps(given | {"data": given.get("data", {}) | found})


def _types(layout: Layout, chosen: Mapping[str, str]) -> dict[str, str]:
    kept = {plain(name) for name in chosen}
    found = {column.name: column.type for column in layout.columns if column.name in layout.features.names}
    return {**{name: kind for name, kind in found.items() if plain(name) not in kept}, **chosen}
