"""Read activation vectors from arrays and tables that have one sample per row."""

import math
import re
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from brain_decoding.core.feature_space import is_number
from brain_decoding.errors import convert_parse_errors, format_truncated_list, require
from brain_decoding.readers import tables, text
from brain_decoding.readers.arrays import Entries, Stored, StoredScan
from brain_decoding.readers.columns import SUMMARY_NAMES, is_covariate_name
from brain_decoding.readers.delimited import Row
from brain_decoding.readers.manifest import KNOWN_COLUMNS
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.scan import Scan, check_size

KEY_COLUMNS = (*KNOWN_COLUMNS, "run", "session", "family")
EVIDENCE_ROW_COUNT, MIN_EVIDENCE_ROW_COUNT = 50, 4


class FeatureTable(NamedTuple):
    """A table whose rows are samples, split into the columns that describe them and the features.

    Attributes:
        metadata: String cells, indexed by line number.
        names: The headings of the features.
        rows: The features' cells, unparsed.
        code_columns: The metadata columns that only their integer values identify as such.
    """

    metadata: pd.DataFrame
    names: list[str]
    rows: list[Row]
    code_columns: list[str]


def read_feature_table(path: Path, options: ReadOptions) -> FeatureTable | None:
    """Return a table that has a subject or label column and numeric columns, or else None."""
    keys = {"subject", "label", tables.normalize_column_name(options.label or "label")}
    rows, delimiter = tables.read_table_rows(path, keys)
    head = takewhile(lambda row: not text.has_fractions(row[1][:EVIDENCE_ROW_COUNT]), rows)
    if (header_index := tables.find_header(list(head), keys)) is None:
        return None
    header = rows[header_index][1]
    rows = [row for row in rows[header_index + 1 :] if any(row[1])]
    header = header[: max(index for index, name in enumerate(header) if name) + 1]
    for line, cells in rows:
        require(
            len(cells) >= len(header) and not any(cells[len(header) :]),
            f"{path}, line {line}: found {len(cells)} cells for {len(header)} columns. Complete "
            "the row, and quote cells that contain the delimiter.",
        )
    subset = [cells for _, cells in rows[:: 1 + len(rows) // EVIDENCE_ROW_COUNT]]
    columns = zip(header, zip(*subset, strict=False), strict=False)
    types = [_classify_column(name, cells, keys) for name, cells in columns]
    # Among fractional features, a column of integers holds codes, such as the label's.
    is_code = types.count("fraction") > types.count("integer")
    is_code &= len(rows) >= MIN_EVIDENCE_ROW_COUNT
    feature_types = ("fraction", "zero") if is_code else ("fraction", "zero", "integer")
    features = [index for index, name in enumerate(types) if name in feature_types]
    if len(features) < 2:
        return None
    others = [index for index, name in enumerate(types) if name not in feature_types]
    cells_by_line = [(line, [cells[i] for i in others]) for line, cells in [(0, header), *rows]]
    for line, cells in cells_by_line[1:]:
        require(
            any(cells) and not re.fullmatch(SUMMARY_NAMES, next(filter(None, cells)), re.I),
            f"{path}, line {line}: the row has no subject or label, or is a summary. Remove it, or "
            "for an unlabelled sample, write n/a.",
        )
    metadata = tables.build_table(path, cells_by_line, (*KEY_COLUMNS, *keys))
    rows = [(line, [cells[index] for index in features]) for line, cells in rows]
    if delimiter != ",":
        text.convert_decimal_commas(path, [(0, [""]), *rows])
    code_columns = [header[index] for index in others if types[index] == "integer"]
    return FeatureTable(metadata, [header[index] for index in features], rows, code_columns)


def read_table_vectors(path: Path, options: ReadOptions) -> Scan:
    """Read a text file or a workbook as values of shape (samples, features)."""
    if table := read_feature_table(path, options):
        check_size(path, len(table.rows), len(table.names), is_dense=True)
        names = format_truncated_list(table.code_columns)
        warnings = (f"Read the integer columns {names} as covariates.",) if names else ()
        values = text.parse_values(path, table.rows)
        return Scan(values, table.names, steps=("table",), warnings=warnings)
    require(
        path.suffix.lower() != tables.WORKBOOK_SUFFIX,
        f"{path}: found no label or subject column beside numeric columns. Add one, or save the "
        "sheet as CSV UTF-8.",
    )
    scan = text.read_text(path, options, is_activation=True)
    require(
        scan.values.shape[1] != 2 or scan.region_names or (scan.values % 1 != 0).any(),
        f"{path}: its rows may be pairs of integers, or numbers with a decimal comma. Save it with "
        "decimal points.",
    )
    return scan


def read_array_vectors(path: Path, arrays: Entries, options: ReadOptions) -> dict[str, Stored]:
    """Return the selected vectors and (samples, features) arrays of a container, by name."""
    candidates = {
        name: array
        for name, array in arrays.items()
        if not isinstance(array, StoredScan)
        and array.dtype.kind in "fiu"
        and math.prod(array.shape) >= 2
    }
    require(candidates, f"{path}: found no array of real numbers. Save each map as a vector.")
    pattern = options.variable if "" not in candidates else None
    matches = {
        name: array
        for name, array in candidates.items()
        if fnmatchcase(name, pattern or "*") or fnmatchcase(name, f"{pattern}/*")
    }
    require(
        matches,
        f"{path} contains the arrays {format_truncated_list(candidates, 8)}. Set "
        "`data.read.variable` to one of them, or to a pattern such as 'sub*' to read several.",
    )
    return matches


def count_vectors(path: Path, array: Stored, options: ReadOptions) -> int:
    """Return the number of samples in an array, without reading its values."""
    shape = [length for length in array.shape if length > 1]
    require(
        len(shape) <= 2,
        f"{path}: found the shape {array.shape}, but `data.kind` activation expects a vector or "
        "samples x features. Reshape the array, or save volumes as NIfTI.",
    )
    shape = shape[::-1] if options.layout == "regions_by_frames" else shape
    count = shape[0] if shape[1:] else 1
    check_size(path, count, shape[-1], is_dense=True)
    return count


def load_vectors(path: Path, array: Stored, options: ReadOptions) -> Scan:
    """Read an array that `count_vectors` accepts, as values of shape (samples, features)."""
    with convert_parse_errors(path, "file of arrays"):
        values = np.asarray(array[...]).squeeze()
    is_transposed = options.layout == "regions_by_frames"
    return Scan(np.atleast_2d(values.T if is_transposed else values), steps=("array",))


def _classify_column(name: str, cells: tuple[str, ...], keys: set[str]) -> str:
    """Return metadata, integer, fraction, or zero for a column that is missing or always 0."""
    if is_covariate_name(name) or tables.normalize_column_name(name) in keys:
        return "metadata"
    present = [cell.replace(",", ".") for cell in cells if cell.lower() not in text.NAN_STRINGS]
    if text.has_fractions(present[:1]):
        return "fraction"
    numbers = list(filter(is_number, present))
    if len(numbers) < len(present) / 2:  # text among numbers is rejected when they are parsed
        return "metadata"
    if text.has_fractions(numbers):
        return "fraction"
    return "integer" if np.nan_to_num(np.array(numbers, float)).any() else "zero"
