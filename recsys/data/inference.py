"""What type of feature each column is. Columns are judged as text, so every file form gives one answer."""

import re
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from recsys.config import DateOrder, FeatureType
from recsys.data.features import Feature, FeatureSet
from recsys.data.roles import plain
from recsys.data.tables import Table, is_list
from recsys.data.values import ISO_DATE, LOCAL_DATE, NUMBER, present_text, share_matching
from recsys.errors import InputError, suggest

MAX_FEATURES = 200
_CODE_NAME = re.compile(r"(^|[\W_])(?i:id|code|zip|zipcode|postcode|sku)$|[a-z](Id|ID|Code)$")
_CONTACT_NAME = re.compile(r"^(user|customer|contact)?(email|phone|telephone|mobile)(address|number|no)?$")
_CONTACT_VALUE = r"^[^@\s]+@[^@\s]+\.[^@\s]+$|^\+\d[\d ().-]{7,}$|^\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}$"


def fit_features(
    table: Table, key: str, chosen: Mapping[str, FeatureType], order: DateOrder | None
) -> tuple[FeatureSet, dict[str, str]]:
    """The table's features, and why each other column is not one."""
    for name in chosen:
        if name not in table.names:
            raise InputError(f'{table.name} has no column "{name}" to give a type. {suggest(name, table.names)}')
    features, unused = [], {}
    for name in sorted(set(table.names) - {key}):
        values = table.column(name)
        if reason := "ignored in the settings" if chosen.get(name) == "ignore" else _unusable(name, values):
            unused[name] = reason
            continue
        feature = Feature.fit(name, chosen.get(name) or _infer_type(name, values), values, order)
        if len(feature.quantiles) > 1 or feature.vocabulary:
            features.append(feature)
        else:
            unused[name] = "it never varies" if feature.quantiles else "no two rows share a value"
    if len(features) > MAX_FEATURES:
        raise InputError(f"{table.name} has {len(features)} features; the limit is {MAX_FEATURES}. Drop some.")
    return FeatureSet(tuple(features)), unused


def _unusable(name: str, values: pa.Array) -> str | None:
    entries = pc.list_flatten(values) if is_list(values) else values
    if is_list(values) and pa.types.is_floating(entries.type):
        return "vectors are not supported"
    try:
        text = present_text(entries)
    except pa.ArrowException:
        return f"its type, {values.type}, is not supported"
    if _CONTACT_NAME.match(plain(name)) or share_matching(text, _CONTACT_VALUE) > 0.5:
        return "contact details are never stored"
    return "it is empty" if text.null_count == len(text) else None


def _infer_type(name: str, values: pa.Array) -> FeatureType:
    if is_list(values):
        return "list"
    text = present_text(values).drop_null()
    if share_matching(text, NUMBER) >= 0.95:
        is_code = _CODE_NAME.search(name) or share_matching(text, r"^0\d+$") > 0.01
        return "category" if is_code else "number"
    if share_matching(text, ISO_DATE) + share_matching(text, LOCAL_DATE) == 1:
        return "date"
    mostly_distinct = pc.count_distinct(text).as_py() > len(text) / 2
    is_prose = mostly_distinct and share_matching(text, r"\S\s+\S") > 0.5
    if share_matching(text, r"\|") > (0.5 if is_prose else 0.01):
        return "list"
    return "text" if is_prose else "category"
