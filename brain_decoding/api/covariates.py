"""Separate the covariates of `data.adjust_for` from an estimator's samples.

They are columns of `X`, because scikit-learn's scorers and `cross_val_predict` pass nothing else to
`predict`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from brain_decoding.api.inputs import is_manifest
from brain_decoding.errors import require
from brain_decoding.readers.in_memory import format_column
from brain_decoding.readers.tables import find_column

type Columns = dict[str, list[str]]
"""Each covariate's values as a manifest would hold them."""


def split_covariates(X: Any, names: Sequence[str]) -> tuple[Any, Columns]:
    """Return the samples of `X`, and its covariates `names`. A manifest keeps its own."""
    if is_manifest(X):
        return X, {}
    table = X.rename(columns=str) if isinstance(X, pd.DataFrame) else pd.DataFrame()
    columns = [find_column(table, name) for name in names]
    for name, column in zip(names, columns, strict=True):
        require(
            column,
            f"`data.adjust_for` includes {name}, which is not a column of X. Pass a DataFrame with "
            f'it beside the features or, for arrays, pd.DataFrame({{"scan": list(scans), "{name}": '
            "values}).",
        )
    covariates = {name: _format_cells(table[c]) for name, c in zip(names, columns, strict=True)}
    objects = table.loc[:, table.dtypes.map(pd.api.types.is_object_dtype).astype(bool)]
    array_columns = [cells for _, cells in objects.items() if _has_arrays(cells)]
    require(
        len(array_columns) < 2,
        f"X has {len(array_columns)} columns of arrays. Keep the one that holds the samples.",
    )
    if array_columns:
        return list(array_columns[0]), covariates
    return (table.drop(columns=columns) if names else X), covariates


def _format_cells(cells: pd.Series) -> list[str]:
    """Return text that is "" for a missing value, and the same for 1 and 1.0."""
    return format_column(cells.convert_dtypes().to_numpy(object, na_value=""))


def _has_arrays(cells: pd.Series) -> bool:
    return len(cells) > 0 and isinstance(cells.iloc[0], np.ndarray | pd.DataFrame | list)
