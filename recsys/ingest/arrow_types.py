"""The rarer types of Parquet files and databases, as the few that the rest of recsys reads."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

UUID_BYTES, UUID_DASHES = 16, (8, 12, 16, 20)


def in_usual_type(values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        is_uuid = "uuid" in (kind.extension_name.removeprefix("arrow."), getattr(kind, "type_name", None))
        stored = (values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values).storage
        return _uuid_text(stored) if is_uuid else in_usual_type(stored)
    if pa.types.is_string_view(kind):
        return values.cast(pa.large_string())
    if pa.types.is_run_end_encoded(kind):
        return in_usual_type(pc.run_end_decode(values))
    if pa.types.is_decimal(kind) and kind.scale:
        with suppress(pa.ArrowInvalid):  # warehouses give whole numbers a scale, and 0 would be written as 0E-10
            return values.cast(pa.decimal128(38, 0))
    if _is_binary(kind):
        return _binary_text(values.cast(pa.large_binary()))
    return values


def _is_binary(kind: pa.DataType) -> bool:
    kinds = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view, pa.types.is_fixed_size_binary)
    return any(is_kind(kind) for is_kind in kinds)


def _binary_text(values: pa.Array) -> pa.Array:
    """Text that its writer did not mark as such, or UUIDs. Other bytes stay as they are."""
    with suppress(pa.ArrowInvalid):
        if not pc.any(pc.match_substring(values, "\0")).as_py():
            return values.cast(pa.large_string())
    is_uuid = pc.all(pc.equal(pc.binary_length(values), UUID_BYTES)).as_py()
    return _uuid_text(values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values) if is_uuid else values


def _uuid_text(values: pa.Array) -> pa.Array:
    coded = pc.dictionary_encode(values.cast(pa.large_binary()))
    if not len(coded.dictionary):
        return pa.nulls(len(values), pa.large_string())
    content = coded.dictionary.buffers()[2].to_pybytes()[: UUID_BYTES * len(coded.dictionary)]
    digits = np.frombuffer(content.hex().encode(), np.uint8).reshape(-1, 2 * UUID_BYTES)
    text = np.ascontiguousarray(np.insert(digits, UUID_DASHES, ord("-"), axis=1))
    return pa.array(text.view(f"S{text.shape[1]}").ravel()).cast(pa.large_string()).take(coded.indices)
