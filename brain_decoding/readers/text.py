"""Read scans from delimited text, with or without a header row and an index column."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd

from brain_decoding.core.feature_space import is_index_sequence, is_number
from brain_decoding.errors import InputError, require
from brain_decoding.readers.columns import find_non_region_names
from brain_decoding.readers.delimited import Row, read_rows
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.scan import Scan, check_size

NAN_STRINGS = {"", "n/a", "na", "#n/a"}
INDEX_NAMES = {"", "index", "unnamed: 0", "node", "sub-brick"}
ROISTATS_NAME = re.compile(r"([A-Za-z]+)_\d+")
SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
DECIMAL_PREFIX = re.compile(r"\W?\d[\d,]*\.\d")
MAX_CHUNK_CELLS = 2**18


def read_text(path: Path, options: ReadOptions, is_activation: bool = False) -> Scan:
    """Read a table of numbers. Titles, comments and index columns are dropped.

    Args:
        path: A delimited text file, optionally gzip-compressed.
        options: Supplies `layout`, `header` and `index`.
        is_activation: Whether rows are maps, and a single column is one map.

    Returns:
        A scan of shape (frames, regions) or (regions, regions), with NaN for missing cells.
    """
    rows, delimiter = read_rows(path)
    if is_activation and all(len(cells) == 1 for _, cells in rows):
        _check_single_column(path, rows, options)
    rows, comment, margins = _trim_table(path, rows)
    is_transposed = options.layout == "regions_by_frames"
    shape = len(rows) - 1, len(rows[0][1]) - 1  # allowing for a header and an index
    is_column = is_activation and shape[1] <= 1
    check_size(
        path, *(shape[::-1] if is_transposed or is_column else shape), is_dense=is_activation
    )
    if delimiter != ",":
        convert_decimal_commas(path, rows)

    header = comment  # as numpy.savetxt and C-PAC write it
    if options.header is not False and (_has_header(rows) or (options.header and not header)):
        header = rows.pop(0)[1]
    require(rows, f"{path}: found a header and no numbers. Export the scan again.")
    header = header and [name.lstrip("#") for name in header]
    if header and header[:2] == ["File", "Sub-brick"]:
        header = _select_roistats_means(header, rows)
    non_region_indices = find_non_region_names(path, header or [])
    row_names = None
    if _has_index(header, rows) if options.index is None else options.index:
        row_names = [cells.pop(0) for _, cells in rows]
        header, margins = header and header[1:], (0, margins[1])
    if options.match_regions and not is_transposed:
        for index in (index - bool(row_names) for index in non_region_indices):
            _blank_text_column(rows, index)

    values = parse_values(path, rows)
    detected = {"text": True, "header": header, "index column": row_names}
    if is_activation and 1 in values.shape:
        is_transposed = len(values) > 1
    if is_transposed:
        values, header = values.T, row_names
    return Scan(
        values,
        header or None,
        blank_edges=(0, 0) if header or is_transposed else margins,
        steps=tuple(step for step in detected if detected[step]),
    )


def _check_single_column(path: Path, rows: list[Row], options: ReadOptions) -> None:
    """Keep a vector's first values from being skipped as titles, which would shift the others."""
    require(
        options.header is not None or rows[0][1] != ["0"],
        f"{path}: its first line, 0, may be a value or the heading that pandas writes. Set "
        "`data.read.header` to true or false.",
    )
    for line, cells in rows:
        cells[0] = "nan" if cells[0].lower() in NAN_STRINGS else cells[0]
        require(
            not SPREADSHEET_ERROR.match(cells[0]),
            f"{path}, line {line}: '{cells[0][:40]}' is not a number. If it is missing, use nan.",
        )
    lines = [line for line, cells in rows if is_number(cells[0])]
    require(
        len(set(np.diff(lines))) < 2 and not (rows[0][0] > 1 and is_number(rows[0][1][0])),
        f"{path}: a line without a number may be a missing value. Write nan on it, or remove it.",
    )


def _select_roistats_means(header: list[str], rows: list[Row]) -> list[str]:
    """Keep one index column and one mean per region of AFNI's 3dROIstats. Return their header."""
    statistics = [match[1] if (match := ROISTATS_NAME.fullmatch(n)) else "" for n in header]
    mean = next((name for name in ("NZMean", "Mean") if name in statistics), None)
    indices = [1, *(i for i in range(2, len(header)) if not mean or statistics[i] in (mean, ""))]
    for _, cells in rows:
        cells[:] = [cells[index] for index in indices]
    return [header[index] for index in indices]


def _blank_text_column(rows: list[Row], index: int) -> None:
    """Empty a column that is dropped later, if it has text such as class labels."""
    if index >= 0 and not all(is_number(cells[index]) for _, cells in rows):
        for _, cells in rows:
            cells[index] = ""


def _trim_table(path: Path, rows: list[Row]) -> tuple[list[Row], list[str] | None, tuple[int, int]]:
    """Remove title rows, comment lines, and the empty columns on either side.

    Returns:
        The rows, the last comment above them that has one cell per column, and the numbers of
        empty columns on the left and right.
    """
    start = next((i for i, (_, cells) in enumerate(rows) if not _is_title(cells)), len(rows) - 1)
    comments = [cells for _, cells in rows[:start] if cells[0].startswith("#")]
    rows = [rows[start], *(row for row in rows[start + 1 :] if not _is_comment(row[1]))]
    nonempty = [cells for _, cells in rows if any(cells)]
    left_margin = min(0 if row[0] else _count_leading_blanks(row) for row in nonempty)
    width = max(len(row) - (0 if row[-1] else _count_leading_blanks(row[::-1])) for row in nonempty)
    first_line, first_row = rows[0]
    if len(first_row) == width - 1 and not any(map(is_number, first_row)):
        rows = [(first_line, ["", *first_row]), *rows[1:]]  # R omits the index's header cell
    for line, cells in rows:
        if len(cells) < width:
            raise InputError(
                f"{path}, line {line}: found {len(cells)} values where other lines have {width}. "
                "The file may be truncated. Export it again."
            )
    margins = left_margin, max(0, min(map(len, nonempty)) - width)
    for _, cells in rows:
        del cells[width:], cells[:left_margin]
    headers = (list(filter(None, (cell.lstrip("# ") for cell in row))) for row in comments[::-1])
    # Of a row of names and a row of units, the names are the more distinct.
    candidates = [row for row in headers if len(row) == width - left_margin]
    return rows, max(candidates, key=lambda row: len(set(row)), default=None), margins


def _count_leading_blanks(cells: Iterable[str]) -> int:
    return next(index for index, cell in enumerate(cells) if cell)


def convert_decimal_commas(path: Path, rows: list[Row]) -> None:
    """Replace decimal commas in place. The first row may be a header."""
    subset = rows[:2] + rows[:: 1 + len(rows) // 20]  # a comma in another row is rejected later
    if not any("," in "".join(cells) for _, cells in subset):
        return
    point_lines, comma_lines = (
        [line for line, cells in rows[1:] if mark in "".join(cells[1:])] for mark in ".,"
    )
    if point_lines and comma_lines:
        raise InputError(
            f"{path}: line {point_lines[0]} has numbers with points, and line {comma_lines[0]} "
            "with commas. Save them with one decimal mark and no thousands separator."
        )
    for _, cells in rows:
        cells[:] = [cell.replace(",", ".") for cell in cells]


def _is_comment(cells: list[str]) -> bool:
    """Return whether a line between frames is a comment, as in `3dROIstats -1Dformat`."""
    return cells[0].startswith("#") and not SPREADSHEET_ERROR.match(cells[0]) and _is_title(cells)


def _is_title(cells: list[str]) -> bool:
    first, *rest = cells
    if not any(rest):
        return not is_number(first)
    if not first.startswith("#"):
        return False
    is_data = first != "#" and has_fractions(rest) and all(map(is_number, rest))  # "#DIV/0!"
    return not is_data and not all(cell.startswith("#") for cell in rest if cell)


def _has_header(rows: list[Row]) -> bool:
    if (row := rows[0][1]) == ["", "0"]:  # an unnamed pandas Series
        return True
    indices = [index for index, cell in enumerate(row) if cell.lower() not in NAN_STRINGS]
    is_numeric = [is_number(row[index]) for index in indices]
    if indices[1:] and not is_numeric[0] and all(is_numeric[1:]):
        indices = indices[1:]  # skip the name of the index column, or of the row
    candidates = [row[index] for index in indices]
    if not all(map(is_number, candidates)):
        return not has_fractions(candidates)  # text among fractions is a typo in a data row
    return _is_id_sequence(candidates, ([cells[i] for i in indices] for _, cells in rows[1:]))


def _has_index(header: list[str] | None, rows: list[Row]) -> bool:
    column = [cells[0] for _, cells in rows]
    other_columns = ([cells[index] for _, cells in rows] for index in range(1, len(rows[0][1])))
    return (
        (header is not None and header[0].lower() in INDEX_NAMES)
        or (header is None and _is_id_sequence(column, other_columns))
        or is_index_sequence(column)
        or (
            not any(is_number(cell) or cell.lower() in NAN_STRINGS for cell in column)
            and len(set(column)) > 1  # one repeated string is an unknown missing-value marker
            and not all(map(DECIMAL_PREFIX.match, column))  # malformed numbers are not names
        )
    )


def _is_id_sequence(cells: list[str], other_lines: Iterable[list[str]]) -> bool:
    """Return whether a row or column is sequential, or distinct integers unlike `other_lines`."""
    if len(cells) < 2 or not all(is_number(cell) and float(cell).is_integer() for cell in cells):
        return False
    if is_index_sequence(cells) or len(set(cells)) < len(cells):
        return is_index_sequence(cells)
    lines = list(islice(other_lines, 30))
    if has_fractions(chain(*lines)):
        return True
    ids = np.array(cells, dtype=float)
    data = np.array([[c if is_number(c) else "nan" for c in line] for line in lines], dtype=float)
    if len(data) < 5 or ids.min() < 0:
        return False
    with np.errstate(invalid="ignore"):
        # A non-steady-state first frame can be an outlier too, but by less than half of the mean.
        mean = data.mean(axis=0)
        is_outlier = np.abs(ids - mean) > np.maximum(3 * np.ptp(data, axis=0), np.abs(mean) / 2)
        only_ids_sorted = (np.diff(ids) > 0).all() and not (np.diff(data) > 0).all(axis=1).any()
    only_ids_positive = (data < 0).any(axis=1).all() and (data < 0).mean() > 0.3
    is_distinctive = len(ids) >= 20 and (only_ids_sorted or only_ids_positive)
    return bool(is_outlier.mean() > 0.75 or is_distinctive)


def has_fractions(cells: Iterable[str]) -> bool:
    """Return whether any cell is a number with a fractional part."""
    return any(is_number(cell) and float(cell) % 1 > 0 for cell in cells)


def parse_values(path: Path, rows: list[Row]) -> np.ndarray:
    """Parse equally long rows of cells as floats, with NaN for missing ones."""
    size = max(1, MAX_CHUNK_CELLS // max(1, len(rows[0][1])))
    return np.vstack([_parse_chunk(path, rows[i : i + size]) for i in range(0, len(rows), size)])


def _parse_chunk(path: Path, rows: list[Row]) -> np.ndarray:
    values = _parse_with_pandas(rows)
    # pandas can be off by a few ulps, so reparse values near a float32 rounding boundary, and NaN.
    with np.errstate(over="ignore"):
        low, high = (np.float32(values * (1 + shift)) for shift in (-1e-12, 1e-12))
    for row, column in np.argwhere(low != high).tolist():
        line, cell = rows[row][0], rows[row][1][column]
        try:
            values[row, column] = np.nan if cell.lower() in NAN_STRINGS else float(cell)
        except ValueError as error:
            raise InputError(
                f"{path}, line {line}: '{cell[:40]}' is not a number. A scan may contain only "
                "numbers and one row of region names; a manifest needs a column named 'path'."
            ) from error
    return values


def _parse_with_pandas(rows: list[Row]) -> np.ndarray:
    """Parse all cells as one column, which is twice as fast. Return all NaN on failure."""
    shape = len(rows), len(rows[0][1])
    column = "\n".join([*("\n".join(cells) for _, cells in rows), ""])
    try:
        parsed = pd.read_csv(
            io.BytesIO(column.encode()),
            sep="\0",
            names=["value"],
            dtype=float,
            quoting=csv.QUOTE_NONE,
            skip_blank_lines=False,
        )
        return parsed.to_numpy(copy=True).reshape(shape)
    except ValueError:
        return np.full(shape, np.nan)
