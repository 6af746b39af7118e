"""Read a file with one label per frame: a vector in an array file, or a column of text."""

from pathlib import Path

import numpy as np
import pandas as pd

from brain_decoding.core.feature_space import is_number
from brain_decoding.errors import convert_parse_errors, format_truncated_list, require
from brain_decoding.readers.arrays import INDEX_PATTERN, StoredScan
from brain_decoding.readers.formats import CONTAINERS
from brain_decoding.readers.scan import MAX_FRAMES, Scan
from brain_decoding.readers.tables import (
    build_table,
    find_header,
    is_missing,
    normalize_column_name,
    normalize_unicode,
    read_table_rows,
)

LABEL_COLUMNS = ("trial_type", "label", "labels", "condition", "target", "targets")


def read_frame_labels(path: Path, scan: Scan, name: str | None) -> np.ndarray:
    """Return the label of each frame of `scan`, (frames,), with "" for missing values.

    Args:
        path: The file. It may also have labels for the frames that a pipeline removed.
        scan: The run.
        name: The variable or column, if the file has several.
    """
    frame_count = len(scan.values)
    lengths = {frame_count: np.arange(frame_count)}
    if scan.kept is not None:
        lengths[len(scan.kept)] = np.flatnonzero(scan.kept)
    if scan.frame_numbers is not None:
        lengths.setdefault(scan.frame_numbers[-1] + 1, scan.frame_numbers)
    is_array = path.suffix.lower() in CONTAINERS
    vectors = _read_vectors(path) if is_array else _read_columns(path, name)
    if name in vectors:
        vectors = {name: vectors[name]}
    matches = [key for key, cells in vectors.items() if len(cells) in lengths]
    sizes = format_truncated_list(f"{len(cells)} values" for cells in vectors.values())
    require(
        matches,
        f"{path}: found {sizes or 'no label column or vector'}, expected one label for each of the "
        f"{frame_count} frames, or a table with the columns onset, duration and trial_type. If the "
        "labels are in another column, set `data.read.label`.",
    )
    require(
        len(matches) == 1,
        f"{path}: {format_truncated_list(matches)} all have one value per frame. Set "
        "`data.read.label` to one of them.",
    )
    labels = pd.Series(vectors[matches[0]], dtype=str).map(_format_label)
    return labels.mask(is_missing(labels), "").to_numpy(str)[lengths[len(labels)]]


def _read_vectors(path: Path) -> dict[str, list[str]]:
    """Return the vectors of an array file by name. A MATLAB cell array is one vector."""
    vectors: dict[str, list[str]] = {}
    for name, array in CONTAINERS[path.suffix.lower()](path).items():
        if isinstance(array, StoredScan) or sum(size > 1 for size in array.shape) > 1:
            continue
        if array.dtype.kind in "biufSU" and max(array.shape, default=0) <= MAX_FRAMES:
            with convert_parse_errors(path, "file of labels"):
                cells = np.asarray(array[...]).astype(str).ravel().tolist()
            vectors.setdefault(INDEX_PATTERN.sub("", name), []).extend(cells or [""])
    return vectors


def _read_columns(path: Path, name: str | None) -> dict[str, list[str]]:
    """Return the label columns of a table by name, or the labels of a file without a header."""
    keys = [normalize_column_name(name)] if name else LABEL_COLUMNS
    rows, delimiter = read_table_rows(path, keys)
    if find_header(rows, keys) is not None:
        table = build_table(path, rows, keys)
        return {key: list(table[key]) for key in keys if key in table}
    if len(rows) == 1:
        return {"": rows[0][1]}
    if delimiter != " " and len(rows[0][1]) > 1:
        return {}
    labels = [" ".join(cells) for _, cells in rows]
    has_header = not is_number(labels[0]) and all(map(is_number, labels[1:]))
    return {"": labels[has_header:]}


def _format_label(cell: str) -> str:
    """Return a whole number without its fraction, so that 1.0 and 1 are one class."""
    is_whole = is_number(cell) and not cell.isdecimal() and float(cell).is_integer()
    return str(int(float(cell))) if is_whole else normalize_unicode(cell.strip())
