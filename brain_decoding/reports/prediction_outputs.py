"""The files that validate, test and predict write where the user says: checks and writers."""

import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from brain_decoding.checkpoints.run_directory import is_study_directory
from brain_decoding.errors import require
from brain_decoding.evaluation.prediction_files import get_predictions_name, join_metadata
from brain_decoding.readers.manifest import is_predictions_file
from brain_decoding.reports.output_protection import require_replaceable
from brain_decoding.storage.files import open_atomic
from brain_decoding.storage.tables import write_table

TABLE_SUFFIXES = (".csv", ".tsv")
ID_COLUMNS = ("path", "subject", "label", "start", "stop", "onset")
TRACE_FIGURE_SIGNATURE = "brain_decoding trace"
TRACE_FIGURE_FORMATS = ("png", "svg", "pdf")
MAX_FIGURE_BYTES = 2**26


def check_predictions_path(path: Path, source: Path, has_labels: bool) -> None:
    """Allow replacing earlier predictions and their metrics, but no input and no run's results."""

    def is_replaceable(file: Path) -> bool:
        is_input = source.exists() and file.samefile(source)
        return not file.stat().st_size or (is_predictions_file(file) and not is_input)

    option, directory = f"--output {path}", path.parent
    require(path.name != "metrics.json", f"{option}: the metrics take that name. Use a .csv file.")
    require_replaceable(option, [path], is_replaceable, "a table of predictions, or is an input")
    is_run = all((directory / name).exists() for name in ("split.csv", "config.yaml"))
    require(
        not (is_run or is_study_directory(directory))
        or not (has_labels or path.name == "predictions.csv"),
        f"{option}: {directory} holds a run's or a study's results. Write to another directory.",
    )
    if has_labels:
        metrics_paths = [directory / "metrics.json"]
        require_replaceable(
            option, metrics_paths, get_predictions_name, "the metrics of predictions"
        )


def check_embeddings_path(path: Path) -> None:
    """Allow replacing earlier embeddings, and no other file."""

    def is_embeddings_file(file: Path) -> bool:
        if not zipfile.is_zipfile(file):
            return _has_signature("embedding_0", file)
        with zipfile.ZipFile(file) as archive:
            return {"embeddings.npy", "path.npy"} <= set(archive.namelist())

    option = f"--embeddings {path}"
    require(path.suffix in (*TABLE_SUFFIXES, ".npz"), f"{option}: use a .csv, .tsv or .npz file.")
    require_replaceable(option, [path], is_embeddings_file, "a file of embeddings")


def check_trace_path(path: Path) -> None:
    """Allow replacing an earlier trace and its figures, and no other file."""
    require(path.suffix in TABLE_SUFFIXES, f"--trace {path}: use a .csv or .tsv file.")
    option, figures = f"--trace {path}", [path.with_suffix(f".{s}") for s in TRACE_FIGURE_FORMATS]
    require_replaceable(option, [path], partial(_has_signature, "window_stop"), "a trace")
    # A PDF has its metadata at the end.
    is_figure = partial(_has_signature, TRACE_FIGURE_SIGNATURE, byte_count=MAX_FIGURE_BYTES)
    require_replaceable(option, figures, is_figure, "a trace")


def write_embeddings(path: Path, metadata: pd.DataFrame, embeddings: np.ndarray) -> None:
    """Write embeddings (samples, size), with the metadata columns that identify each sample."""
    ids = metadata.filter(ID_COLUMNS)
    if path.suffix == ".npz":
        arrays: dict = {name: ids[name].to_numpy(str) for name in ids}
        with open_atomic(path) as file:
            np.savez(file, embeddings=embeddings, **arrays)
    else:
        write_table(path, join_metadata(ids, pd.DataFrame(embeddings).add_prefix("embedding_")))


def identify_windows(metadata: pd.DataFrame, trace: pd.DataFrame) -> pd.DataFrame:
    """Return a trace that is indexed by sample, after the columns that identify its samples."""
    ids = metadata.filter(ID_COLUMNS).iloc[trace.index]
    return join_metadata(ids, trace).set_index(trace.index)


def write_trace(path: Path, table: pd.DataFrame, title: str) -> None:
    """Write the result of `identify_windows`, and beside it its figure in each format."""
    from brain_decoding.reports.figure_files import render_figure  # matplotlib is slow to import
    from brain_decoding.reports.trace_figure import plot_trace

    write_table(path, table)
    figure = plot_trace(table, title)
    for suffix, content in render_figure(
        figure, TRACE_FIGURE_FORMATS, creator=TRACE_FIGURE_SIGNATURE
    ).items():
        with open_atomic(path.with_suffix(f".{suffix}")) as file:
            file.write(content)


def _has_signature(signature: str, path: Path, byte_count: int = 256) -> bool:
    with path.open("rb") as file:
        return signature.encode() in file.read(byte_count)
