"""FRESH feature selection."""

import warnings

import numpy as np
import torch
from torch import Tensor

from brain_decoding.errors import require


def select_relevant(
    features: Tensor | np.ndarray, labels: Tensor | np.ndarray, fdr: float = 0.05
) -> Tensor:
    """Select the columns that vary with a measurement, or with at least one class, using tsfresh.

    Christ et al. (2016), "Distributed and parallel time series feature extraction for industrial
    big data applications". For each class, every column is tested and the Benjamini-Yekutieli
    procedure is applied. Use training samples only.

    Args:
        features: (samples, columns), finite, on the CPU.
        labels: Class labels, or the floats of a measurement, (samples,).
        fdr: The false discovery rate allowed for each class.

    Returns:
        Boolean mask of the relevant columns, (columns,). It may be all false.
    """
    import pandas as pd
    from tsfresh.feature_selection.relevance import calculate_relevance_table

    require(0 < fdr <= 1, f"The false discovery rate is {fdr}; use one in (0, 1], such as 0.05.")
    classes, targets = np.unique(np.asarray(labels), return_inverse=True)
    require(len(classes) > 1, f"Feature selection needs two classes or more; got {len(classes)}.")
    is_regression = classes.dtype.kind == "f"  # its test depends only on the ranks
    table = pd.DataFrame(np.asarray(features)).rename(columns=str)
    with warnings.catch_warnings(action="ignore"):
        relevance = calculate_relevance_table(
            table,
            pd.Series(targets),
            ml_task="regression" if is_regression else "classification",
            multiclass=len(classes) > 2 and not is_regression,
            fdr_level=fdr,
            hypotheses_independent=False,
            n_jobs=0,
        )
    return torch.tensor(relevance["relevant"].loc[table.columns].to_numpy(dtype=bool))
