"""Convert an estimator's `X`, `y` and `groups` to a `SampleSet`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.utils import check_array

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource, Kind
from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import TargetType
from brain_decoding.errors import InputError, format_count, require
from brain_decoding.readers.in_memory import MAP_REMEDY, format_column, read_arrays, validate_column
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.sources import SourceConfig, load_samples

ESTIMATOR_NAMES = {"classification": "BrainClassifier", "regression": "BrainRegressor"}
PATH_COLUMNS = ("path", "confounds_file", "events_file")
SPLIT_COLUMNS = ("split", "fold")
"""Ignored: scikit-learn's splitters decide which rows an estimator gets."""


def is_manifest(X: Any) -> bool:
    """Return whether `X` is a table of files, and not of values."""
    return isinstance(X, pd.DataFrame) and "path" in X.columns


def prepare_container(X: Any) -> Any:
    """Return `X` in a form that has a length, and that can be read more than once."""
    require(not issparse(X), "X is sparse, which is not supported. Pass X.toarray().")
    if isinstance(X, Iterator):
        return list(X)
    return np.asarray(X) if hasattr(X, "__array__") and not hasattr(X, "__len__") else X


def infer_kind(X: Any, configured_kind: Kind) -> Kind:
    """Return "activation" if each sample of `X` is a vector of numbers, else `configured_kind`."""
    if configured_kind != "series" or is_manifest(X):
        return configured_kind
    has_vectors = getattr(X, "ndim", None) == 2
    if isinstance(X, Sequence | pd.Series) and not isinstance(X, str) and len(X):
        first = next(iter(X))
        has_vectors = np.asarray(first, object).ndim == 1
    return "activation" if has_vectors else configured_kind


def read_training_samples(
    X: Any, y: ArrayLike, groups: ArrayLike | None, source: SourceConfig, directory: Path
) -> tuple[SampleSet, np.ndarray]:
    """Return the samples with their labels and any subjects, and `y` as validated.

    Args:
        X: A prepared container of samples.
        y: Their labels, (samples,).
        groups: Their subjects, (samples,).
        source: How to read them, and whether the labels are classes or a measurement.
        directory: Where to write a manifest.
    """
    require(y is not None, "fit requires y to be passed, but the target y is None. Pass labels.")
    samples = None
    if not is_manifest(X):
        samples = _read_values(X, source, _read_mask(source.read), for_training=True)
    sample_count = len(samples or X)
    is_regression = source.target_type == "regression"
    validate_labels = _validate_measurements if is_regression else _validate_classes
    labels = validate_labels(validate_column("y", y, sample_count))
    columns = {"label": format_column(labels)}
    if groups is not None:
        columns["subject"] = format_column(validate_column("groups", groups, sample_count))
    samples = samples or _read_manifest(X.assign(**columns), source, None, directory)
    return samples.with_columns(**columns).with_attributes(is_regression=is_regression), labels


def read_new_samples(
    X: Any, source: SourceConfig, space: FeatureSpace, directory: Path, name: str | None = None
) -> SampleSet:
    """Return the prepared `X` as samples for a model of `space`. `name` is a single scan's."""
    if is_manifest(X):
        return _read_manifest(X.drop(columns="label", errors="ignore"), source, space, directory)
    return _read_values(X, source, space, for_training=False, name=name)


def _read_values(
    X: Any,
    source: SourceConfig,
    space: FeatureSpace | None,
    for_training: bool,
    name: str | None = None,
) -> SampleSet:
    if source.kind == "activation" and not isinstance(X, pd.DataFrame):
        X = _validate_table(X, None if for_training else space, source.target_type)
    samples = read_arrays(X, source.kind, source.read, name, for_training, space)
    if samples.kind == "activation":  # in files NaN becomes 0, which suits only betas
        for index, run in enumerate(samples.runs):
            require(
                not run.missing_regions,
                f"X[{index}] has NaN in {len(run.missing_regions)} of its features. Impute them "
                "or, for voxels outside an analysis mask, set them to 0.",
            )
    if space and for_training:
        require(
            samples.space.size == space.size,
            f"X has {samples.space.size} features, but `data.read.mask` selects {space.size}. "
            "Extract them with that mask, on its own grid, or omit it.",
        )
    return samples


def _validate_table(X: Any, space: FeatureSpace | None, target_type: TargetType) -> np.ndarray:
    """Return (samples, features), with the error messages that scikit-learn specifies."""
    try:
        table = check_array(
            X, ensure_all_finite=False, allow_nd=True, ensure_min_features=1 if space else 2
        )
    except ValueError as error:
        cause = re.sub(r"\n(array=)?\[.*\]\.?\n", " ", str(error), flags=re.DOTALL)  # the values
        raise InputError(f"X: {cause} {MAP_REMEDY}") from error
    if space and table.ndim == 2:
        require(
            table.shape[1] == space.size,
            f"X has {table.shape[1]} features, but {ESTIMATOR_NAMES[target_type]} is expecting "
            f"{space.size} features as input. Use the atlas or mask of its training data.",
        )
    return table


def _read_mask(options: ReadOptions) -> FeatureSpace | None:
    """Return the locations that `data.read.mask` selects, by reading it as its own map."""
    if not (path := options.get_path("mask")):
        return None
    source = SourceConfig(str(path), "activation", ReadOptions(mask=str(path)))
    return load_samples(source, model_region_count=1).space  # as for scoring: without labels


def _read_manifest(
    table: pd.DataFrame, source: SourceConfig, space: FeatureSpace | None, directory: Path
) -> SampleSet:
    table = table.drop(columns=list(SPLIT_COLUMNS), errors="ignore").convert_dtypes()
    for column in table.columns.intersection(PATH_COLUMNS):
        table[column] = table[column].map(
            lambda cell: cell and Path(str(cell)).expanduser().absolute(), na_action="ignore"
        )
    table.to_csv(path := directory / "X.csv", index=False)
    try:
        config = replace(source, source=str(path))
        samples = load_samples(config, space.size if space else None, space)
    except InputError as error:
        raise InputError(str(error).replace(str(path), "X")) from error
    require(
        len(samples) == len(table),
        f"X has {len(table)} rows, which give {len(samples)} samples. List one sample per row, as "
        "brain-decoding inspect --output does.",
    )
    return samples.with_attributes(source=DataSource("the manifest given"))


def _validate_classes(labels: np.ndarray) -> np.ndarray:
    """Return `labels` with one spelling for equal values, such as 1 and 1.0."""
    try:
        classes, targets = np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise InputError("y mixes text and numbers. Give all labels one type.") from error
    require(
        labels.dtype.kind != "f" or (np.isfinite(classes) & (classes == classes.round())).all(),
        "y holds fractions or infinity, as a continuous target does. Use BrainRegressor for a "
        "measurement, or else class names or integers.",
    )
    require(len(classes) > 1, f"y holds only one class, {classes[0]}. Training needs two or more.")
    return classes[targets]


def _validate_measurements(labels: np.ndarray) -> np.ndarray:
    """Return `labels` as float64."""
    remedy = "Use real numbers or, for classes, BrainClassifier."
    require(not np.iscomplexobj(labels), f"y is complex. {remedy}")
    try:
        values = labels.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"y is not numeric ({error}). {remedy}") from error
    index = np.isfinite(values).argmin()
    require(
        np.isfinite(values[index]), f"y[{index}] is {values[index]}. Give it, or drop the sample."
    )
    require(
        np.ptp(values) > 0,
        f"y is {values[0]:g} in {format_count(len(values), 'sample')}, and has no other value. "
        "Training needs two or more.",
    )
    return values
