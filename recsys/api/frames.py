"""Arrow tables to DataFrames."""

from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.internals import create_dataframe_from_blocks

from recsys.ingest.tables import is_text

_TEXT = pd.StringDtype("pyarrow", np.nan)  # type: ignore[call-overload, unused-ignore]


def as_frame(rows: pa.Table) -> pd.DataFrame:
    """`rows.to_pandas()`, whose fixed cost would be a tenth of one user's list."""
    blocks = [(_block(column), np.array([at])) for at, column in enumerate(rows.columns)]
    frame: pd.DataFrame = create_dataframe_from_blocks(
        blocks, pd.RangeIndex(len(rows)), _header(*rows.column_names).view()
    )
    return frame


def _block(column: pa.ChunkedArray) -> Any:
    if is_text(column):
        return pd.arrays.ArrowStringArray(column, dtype=_TEXT)  # type: ignore[call-arg, attr-defined, unused-ignore]
    return np.array(column.to_numpy(), ndmin=2)


@lru_cache(32)
def _header(*names: str) -> "pd.Index[str]":
    return pd.Index(names)
