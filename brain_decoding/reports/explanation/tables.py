"""Importance as tables by region name. A per-class column's name ends in the class name."""

import numpy as np
import pandas as pd

from brain_decoding.explanation.fold_averaging import PooledExplanation
from brain_decoding.explanation.results import compute_nanmean
from brain_decoding.reports.explanation.anatomy import Anatomy

TOP_FRACTION = 0.1
TOP_FEATURE_COUNT = 5

Columns = dict[str, np.ndarray]


def tabulate_regions(pooled: PooledExplanation, anatomy: Anatomy) -> pd.DataFrame:
    """Return one row per region, in the model's order. `importance` is the mean over classes."""
    indices = np.arange(len(anatomy.names))
    table = pd.DataFrame({"index": indices, **_build_name_columns(anatomy, indices)})
    if anatomy.coordinates is not None:
        table[["x", "y", "z"]] = anatomy.coordinates
    table["rank"] = _compute_ranks(pooled.maps.regions.mean(axis=0))
    columns = _build_importance_columns(pooled, pooled.maps.regions)
    if pooled.is_cross_validated:
        by_fold = np.array([compute_nanmean(maps.regions) for maps in pooled.replicates])
        columns["sd_over_folds"] = by_fold.std(axis=0, ddof=1)
        top_count = max(1, round(TOP_FRACTION * len(indices)))
        columns["folds_in_top_tenth"] = (_compute_ranks(by_fold) <= top_count).sum(axis=0)
    return table.assign(**columns)


def tabulate_folds(pooled: PooledExplanation, anatomy: Anatomy, names: list[str]) -> pd.DataFrame:
    """Return one row per fold and region, for the folds called `names`."""
    columns = (_build_importance_columns(pooled, maps.regions) for maps in pooled.replicates)
    return pd.concat(
        pd.DataFrame({"fold": name, "region": anatomy.names, **importance})
        for name, importance in zip(names, columns, strict=True)
    )


def tabulate_connections(pooled: PooledExplanation, anatomy: Anatomy) -> pd.DataFrame:
    """Return one row per unordered pair of regions, in descending order of importance."""
    first, second = np.triu_indices(len(anatomy.names), 1)
    order = np.argsort(-pooled.maps.connections[:, first, second].mean(axis=0), kind="stable")
    first, second = first[order], second[order]
    columns = _build_name_columns(anatomy, first, "_a") | _build_name_columns(anatomy, second, "_b")
    columns |= _build_importance_columns(pooled, pooled.maps.connections[:, first, second])
    columns |= build_class_columns(pooled, "change", pooled.connectivity_change[:, first, second])
    if pooled.pattern is not None:
        columns |= build_class_columns(pooled, "pattern", pooled.pattern[:, first, second])
    return pd.DataFrame(columns)


def tabulate_top_features(pooled: PooledExplanation, anatomy: Anatomy) -> pd.DataFrame:
    """Return each class's most important regions and, if there are any, connections."""
    names, rows = anatomy.names, []
    key = "with_higher_prediction" if pooled.is_regression else "in_this_class"
    for index, name in enumerate(pooled.output_names):
        regions, connections = pooled.maps.regions[index], pooled.maps.connections[index]
        top_regions = np.argsort(-regions)[:TOP_FEATURE_COUNT]
        class_rows = [
            {"class": name, "rank": rank, "region": names[region]}
            | {"region_importance": float(regions[region])}
            for rank, region in enumerate(top_regions, 1)
        ]
        if pooled.activation:
            for row, region in zip(class_rows, top_regions, strict=True):
                row["activation_pattern"] = float(pooled.activation.pattern[index, region])
        if pooled.has_connections:
            pairs = np.transpose(np.triu_indices(len(names), 1))
            pairs = pairs[np.argsort(-connections[*pairs.T])]
            class_rows = class_rows[: len(pairs)]
            for row, (first, second) in zip(class_rows, pairs, strict=False):
                row["connection"] = f"{names[first]} with {names[second]}"
                row["connection_importance"] = float(connections[first, second])
                is_higher = pooled.connection_directions[index, first, second] > 0
                row[key] = "higher" if is_higher else "lower"
        rows += class_rows
    return drop_class_column(pooled, pd.DataFrame(rows))


def tabulate_frequencies(pooled: PooledExplanation, anatomy: Anatomy) -> pd.DataFrame:
    """Return one row per region and frequency."""
    regions, bins = np.indices(pooled.maps.spectrum.shape[1:]).reshape(2, -1)
    key = "frequency_hz" if pooled.frequency_unit == "Hz" else "frequency_cycles_a_frame"
    columns = _build_name_columns(anatomy, regions) | {key: pooled.frequencies[bins]}
    columns |= _build_importance_columns(pooled, pooled.maps.spectrum[:, regions, bins])
    if pooled.spectrum_pattern is not None:
        columns |= build_class_columns(pooled, "pattern", pooled.spectrum_pattern[:, regions, bins])
    return pd.DataFrame(columns)


def tabulate_activation(pooled: PooledExplanation, anatomy: Anatomy) -> pd.DataFrame:
    """Return one row per region: its activation's importance, pattern and weights."""
    assert pooled.activation
    columns = _build_name_columns(anatomy, np.arange(len(anatomy.names)))
    columns |= _build_importance_columns(pooled, pooled.maps.activation)
    columns |= build_class_columns(pooled, "pattern", pooled.activation.pattern)
    if pooled.activation.weights is not None:
        columns |= build_class_columns(pooled, "weight", pooled.activation.weights[..., 0])
    return pd.DataFrame(columns)


def tabulate_cosine_weights(
    pooled: PooledExplanation, anatomy: Anatomy, weights: np.ndarray
) -> pd.DataFrame:
    """Return one row per region and cosine of `weights` (classes, regions, cosines)."""
    regions, cosines = np.indices(weights.shape[1:]).reshape(2, -1)
    columns = _build_name_columns(anatomy, regions) | {"cosine": cosines}
    return pd.DataFrame(
        columns | build_class_columns(pooled, "weight", weights[:, regions, cosines])
    )


def tabulate_structures(pooled: PooledExplanation, structures: list[str]) -> pd.DataFrame:
    """Return the mean importance of the grayordinates of each CIFTI structure."""
    table = pd.DataFrame(_build_importance_columns(pooled, pooled.maps.regions), dtype=float)
    return table.groupby(pd.Series(structures, name="structure"), sort=False).mean().reset_index()


def tabulate_pairs(names: list[str], keys: tuple[str, str], matrices: Columns) -> pd.DataFrame:
    """Return one row per ordered pair of `names`: the columns `keys`, and one per square matrix."""
    first, second = np.indices((len(names), len(names))).reshape(2, -1)
    columns = {keys[0]: np.array(names)[first], keys[1]: np.array(names)[second]}
    return pd.DataFrame(columns | {name: matrix.ravel() for name, matrix in matrices.items()})


def average_by_network(
    matrices: np.ndarray, networks: list[str], with_diagonal: bool = False
) -> tuple[np.ndarray, list[str]]:
    """Average over the region pairs of each two networks.

    Args:
        matrices: (..., regions, regions).
        networks: Each region's network.
        with_diagonal: Whether a region forms a pair with itself. If not, the diagonal must be zero.

    Returns:
        The means (..., networks, networks), and the networks' names.
    """
    names = list(dict.fromkeys(networks))
    membership = np.equal.outer(names, networks).astype(np.float32)
    sizes = membership.sum(axis=1)
    counts = np.outer(sizes, sizes) - (0 if with_diagonal else np.diag(sizes))
    return membership @ matrices @ membership.T / np.where(counts > 0, counts, np.nan), names


def build_class_columns(pooled: PooledExplanation, prefix: str, values: np.ndarray) -> Columns:
    """Return each row of `values` (classes, ...) as `<prefix>_<class>`, or as `<prefix>` alone."""
    if pooled.is_regression:
        return {prefix: values[0]}
    return {f"{prefix}_{name}": row for name, row in zip(pooled.output_names, values, strict=True)}


def drop_class_column(pooled: PooledExplanation, table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` without its column `class` if the target is a measurement."""
    return table.drop(columns="class") if pooled.is_regression else table


def _build_importance_columns(pooled: PooledExplanation, values: np.ndarray) -> Columns:
    by_class = build_class_columns(pooled, "importance", values)
    return {"importance": compute_nanmean(values), **by_class}


def _build_name_columns(anatomy: Anatomy, indices: np.ndarray, suffix: str = "") -> Columns:
    lists = {"region": anatomy.names, "network": anatomy.networks}
    return {key + suffix: np.array(names, object)[indices] for key, names in lists.items() if names}


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    return (-values).argsort(axis=-1).argsort(axis=-1) + 1
