"""Read NeuroGraph's processed .pt files: collated PyG graphs whose `x` is a correlation matrix."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers import tables
from brain_decoding.readers.folders.participants import assign_families
from brain_decoding.readers.manifest import normalize_manifest
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.scan import check_finite

log = logging.getLogger(__name__)


class Target(NamedTuple):
    """What a data set's `y` is.

    Attributes:
        column: The column of the HCP's open behavioural table that it was taken from, if any.
        classes: The name of each code; none for a measurement. They are in ascending order, as the
            benchmark's stratified split depends on the order of the labels.
    """

    column: str | None
    classes: tuple[str, ...] = ()


TASK_SET = "HCPTask"
TASKS = ("emotion", "gambling", "language", "motor", "relational", "social", "wm")
TARGETS = {
    TASK_SET: Target(None, TASKS),
    "HCPGender": Target("Gender", ("F", "M")),
    "HCPAge": Target("Age", ("22-25", "26-30", "31-35")),
    "HCPFI": Target("PMAT24_A_CR"),
    "HCPWM": Target("ListSort_AgeAdj"),
}
LABEL_TOLERANCE = 0.01
"""For a measurement that a table rounds, or that the file stores as float32."""
PYG_CLASSES = ("data.Data", "data.DataEdgeAttr", "data.DataTensorAttr", "storage.GlobalStorage")
"""Unpickled as stubs that only hold attributes, because importing PyG takes over a second."""


def load_neurograph(source: DataSource, path: Path, options: ReadOptions) -> SampleSet:
    """Return one sample per graph of the file `path`, whose matrices stay memory-mapped."""
    matrices, values = read_neurograph(path)
    graph_count, region_count, _ = matrices.shape
    name = _identify_data_set(path, values)
    metadata = pd.DataFrame({"path": [f"{path.name}#{index}" for index in range(graph_count)]})
    if name != TASK_SET:  # one graph per subject. Indices differ between the data sets.
        metadata["subject"] = [f"{name}-{index:04d}" for index in range(graph_count)]
    elif (subjects := recover_subjects(values)) is not None:
        metadata["subject"] = [f"recovered-{subject:04d}" for subject in subjects]
    metadata["label"] = _format_labels(path, name, values)
    if participants_path := options.get_path("participants"):
        metadata = _join_graph_table(metadata, participants_path, TARGETS[name])
    require(
        participants_path or not options.families,
        f"`data.read.families` needs subject ids, which {source} does not store. Set "
        "`data.read.participants` to a table with the columns graph and subject.",
    )
    metadata = assign_families(metadata, options.get_path("families"))
    if name != TASK_SET and "family" not in metadata:
        log.warning(
            "%s has no family ids, so twins and siblings may be in different splits, which "
            "inflates the scores of heritable traits. To give them, set `data.read.participants`.",
            source,
        )
    for index in matrices.sum(dim=(1, 2)).isfinite().logical_not().nonzero().flatten().tolist():
        check_finite(metadata["path"][index], matrices[index].clone().fill_diagonal_(0).numpy())
    # Not through a collector, which would copy several gigabytes.
    return SampleSet.from_runs(
        [Run(region_count)] * graph_count,
        matrices.flatten(0, 1).numpy(),
        source=source,
        metadata=metadata,
        kind="connectivity",
        space=FeatureSpace(region_count, atlas=f"Schaefer2018_{region_count}Parcels_17Networks"),
        measure="ledoit_wolf",
        is_regression=not TARGETS[name].classes,
    )


def read_neurograph(path: Path) -> tuple[torch.Tensor, np.ndarray]:
    """Memory-map a NeuroGraph file, unpickling only tensors and stubs of `PYG_CLASSES`.

    Args:
        path: The processed file, such as HCPTask.pt.

    Returns:
        Matrices of shape (graphs, regions, regions), and each one's `y`, of shape (graphs,).
    """
    try:
        with _allow_only_stubs():
            data, slices, *_ = torch.load(path, mmap=True, weights_only=True, map_location="cpu")
        data = data if isinstance(data, dict) else data._store._mapping
        rows, values = data["x"], data["y"].flatten().numpy()
        node_counts = set(slices["x"].diff().tolist())
        region_count = rows.shape[1]
    except Exception as error:  # torch raises many exception types for an invalid file
        raise InputError(
            f"{path}: not a valid NeuroGraph file, or it has objects that are unsafe to load. "
            "Use the .pt file in a static data set's zip, or a name such as neurograph:HCPTask."
        ) from error
    require(
        node_counts == {region_count} and len(rows) == len(values) * region_count,
        f"{path}: expected one square matrix and one label per graph, found graphs of "
        f"{sorted(node_counts)[:3]} x {region_count} and {len(values)} labels. Use one of "
        f"NeuroGraph's {', '.join(TARGETS)}.",
    )
    return rows.float().reshape(-1, region_count, region_count), values


def _identify_data_set(path: Path, values: np.ndarray) -> str:
    """Return the data set that the path names or, if the labels are tasks, `TASK_SET`."""
    # PyG stores it as <name>/raw/data.pt and <name>/processed/data.pt.
    text = path.absolute().parent.parent.name if path.stem == "data" else path.stem
    names = [name for name in TARGETS if name.lower() in text.lower()]
    require(
        len(names) == 1 or (np.isin(values, range(len(TASKS))).all() and values.max() > 2),
        f"{path}: its labels, from {np.nanmin(values):g} to {np.nanmax(values):g}, are not the "
        f"seven tasks, and its name does not state what they are. Name it after one of "
        f"{', '.join(TARGETS)}, such as HCPAge.pt.",
    )
    return names[0] if len(names) == 1 else TASK_SET


def _format_labels(path: Path, name: str, values: np.ndarray) -> np.ndarray:
    """Return the class names, or the measurements as text with "" for NaN, (graphs,)."""
    if not (classes := TARGETS[name].classes):
        return np.where(np.isnan(values), "", values.astype(str))
    require(
        np.isin(values, range(len(classes))).all(),
        f"{path}: labels range from {values.min():g} to {values.max():g}, but those of {name} are "
        f"the integers 0 to {len(classes) - 1}. Name the file after its own data set.",
    )
    return np.array(classes)[values.astype(int)]


def _join_graph_table(metadata: pd.DataFrame, path: Path, target: Target) -> pd.DataFrame:
    """Take each graph's subject id and covariates from a table with a `graph` column."""
    table = tables.read_named_columns(path, ("graph", "subject", "path", "label"))
    require(
        {"graph", "subject"} <= set(table),
        f"{path}: found the columns {format_truncated_list(table)}. NeuroGraph stores no subject "
        "ids, so the table needs the columns graph (its index in the file, from 0) and subject.",
    )
    indices = tables.parse_numeric_column(path, table, "graph")
    require(
        np.array_equal(np.sort(indices), range(len(metadata))),
        f"{path}: expected one row for each graph from 0 to {len(metadata) - 1}, found "
        f"{len(table)} rows with graph {format_truncated_list(table['graph'], 3)}. Correct them.",
    )
    table = table.iloc[indices.argsort()].drop(columns=["graph", "label"], errors="ignore")
    table = normalize_manifest(path, table.assign(path=metadata["path"].to_numpy()))
    table["label"] = metadata["label"].to_numpy()
    if column := target.column and tables.find_column(table, target.column):
        if target.classes:
            is_different = table[column] != table["label"]
        else:
            cells, labels = (tables.parse_numeric_column(path, table, c) for c in (column, "label"))
            is_different = pd.Series(abs(cells - labels) > LABEL_TOLERANCE, table.index)
        line = is_different.idxmax()
        require(
            not is_different.any(),
            f"{path}, line {line}: {column} is {table[column][line]!r}, but the label of "
            f"{table['path'][line]} is {table['label'][line]!r}. Check the graph column.",
        )
        table = table.drop(columns=column)  # a copy of the label is no covariate
    columns = dict.fromkeys(["path", "subject", "label", *table])
    return table[list(columns)].reset_index(drop=True)


@contextmanager
def _allow_only_stubs() -> Iterator[None]:
    """Replace the allowlist of `weights_only` with inert stubs of the classes that PyG saves."""
    stub_class = type("Stub", (), {})
    stubs: list[Any] = [(stub_class, f"torch_geometric.data.{name}") for name in PYG_CLASSES]
    # Up to PyG 2.4, `slices` is a defaultdict(dict), and `weights_only` cannot fill a defaultdict.
    stubs += [(lambda *_: {}, "collections.defaultdict"), (stub_class, "builtins.dict")]
    # Importing PyG allowlists the real classes, and torch resolves a duplicate name in set order.
    previous_allowlist = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        with torch.serialization.safe_globals(stubs):
            yield
    finally:
        torch.serialization.add_safe_globals(previous_allowlist)


def recover_subjects(labels: np.ndarray) -> np.ndarray | None:
    """Infer subject indices, which the file does not store, from the order of its labels.

    Graphs were written subject by subject in label order, so a new subject starts wherever the
    label does not increase.

    Args:
        labels: Task indices, of shape (graphs,).

    Returns:
        Subject indices of shape (graphs,), or None unless most inferred subjects have every task.
    """
    subjects = np.concatenate([[0], np.cumsum(np.diff(labels) <= 0)])
    is_complete = np.bincount(subjects) == len(np.unique(labels))
    return subjects if is_complete.mean() > 0.5 else None
