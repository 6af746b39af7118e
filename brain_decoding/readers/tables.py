"""Read tables with named columns: manifests, participants, events, confounds and region names."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brain_decoding.errors import InputError, convert_parse_errors, format_truncated_list, require
from brain_decoding.readers.delimited import Row, read_rows

log = logging.getLogger(__name__)

MISSING_CODES = ("-9999", "-999")
"""ABIDE's and ADHD-200's. In a column of measurements, they are saved with its decimals."""
ZERO_FRACTIONS = tuple(separator + "0" * count for separator in ".," for count in range(1, 7))
MISSING_VALUES = (
    *("", "n/a", "#n/a", "<na>", "nan", "null", "#null!", "~"),
    *(code + fraction for code in MISSING_CODES for fraction in ("", *ZERO_FRACTIONS)),
)
"""In lower case."""
FAMILY_COLUMNS = ("family", "family_id")
"""Equivalent names. The HCP's restricted table has Family_ID."""
WORKBOOK_SUFFIX = ".xlsx"
THOUSANDS_PATTERN = r"-?[1-9]\d{0,2}[.,]\d{3}"
MAX_TITLE_ROWS = 20


def is_missing(column: pd.Series) -> pd.Series:
    """Return a mask of the missing values in a column of strings."""
    return column.str.lower().isin(MISSING_VALUES) | (column == "NA")


def read_named_columns(path: Path, keys: Collection[str] = ()) -> pd.DataFrame:
    """Read every cell as a string, which preserves ids such as 007 and labels such as None.

    Args:
        path: A delimited text file or an Excel workbook.
        keys: Expected column names, as returned by `normalize_column_name`. The first row that
            contains one is the header, and title rows above it are skipped.

    Returns:
        The table, indexed by line number.
    """
    return build_table(path, read_table_rows(path, keys)[0], keys)


def read_table_rows(path: Path, keys: Collection[str] = ()) -> tuple[list[Row], str]:
    """Return the rows and the delimiter of a text file, or of a workbook's sheet with `keys`."""
    if path.suffix.lower() != WORKBOOK_SUFFIX:
        return read_rows(path, column_names=keys)
    sheets = read_sheets(path)
    require(sheets, f"{path}: the workbook is empty. Export it again.")
    names = [name for name in sheets if find_header(sheets[name], keys) is not None] or list(sheets)
    if names[1:]:
        ignored = format_truncated_list(names[1:])
        log.warning("%s: read the sheet %s, and ignored %s.", path, names[0], ignored)
    return sheets[names[0]], "\t"


def read_sheets(path: Path) -> dict[str, list[Row]]:
    """Return the nonempty rows of each nonempty sheet of a workbook, with every cell as text."""
    with (
        convert_parse_errors(path, "Excel workbook", "Save it as .xlsx or as CSV UTF-8."),
        pd.ExcelFile(path, "openpyxl", engine_kwargs={"read_only": False}) as workbook,
    ):
        tables = pd.read_excel(workbook, None, header=None, dtype=str, keep_default_na=False)
        for name, table in tables.items():  # only the first of merged rows stores their value
            for cells in workbook.book[name].merged_cells.ranges:
                rows, column = slice(cells.min_row - 1, cells.max_row), cells.min_col - 1
                if rows.start < len(table) and column < table.shape[1]:
                    table.iloc[rows, column] = table.iloc[rows.start, column]
    sheets: dict[str, list[Row]] = {}
    for name, table in tables.items():
        for index, *cells in table.fillna("").itertuples():
            if any(cells := [cell.strip() for cell in cells]):
                sheets.setdefault(name, []).append((index + 1, cells))
    return sheets


def find_header(rows: list[Row], keys: Collection[str]) -> int | None:
    """Return the index of the first row that has a column name in `keys`, or None."""
    names = (map(normalize_column_name, cells) for _, cells in rows[:MAX_TITLE_ROWS])
    return next((index for index, cells in enumerate(names) if set(cells) & set(keys)), None)


def build_table(path: Path, rows: list[Row], keys: Collection[str] = ()) -> pd.DataFrame:
    """Build a table from `rows` of the file `path`. See `read_named_columns` for `keys`."""
    header_index = find_header(rows, keys) or 0
    header = rows[header_index][1]
    header = [key if (key := normalize_column_name(name)) in keys else name for name in header]
    columns = [name for name in header if name]
    duplicates = format_truncated_list(sorted(c for c, n in Counter(columns).items() if n > 1))
    require(not duplicates, f"{path}: the column {duplicates} appears twice. Remove one.")

    records, last_index = {}, header.index(columns[-1])
    for line, cells in rows[header_index + 1 :]:
        if not any(cells):
            continue
        if len(cells) <= last_index or any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: found {len(cells)} cells for {len(header)} columns. "
                "Complete the row, and quote cells that contain the delimiter."
            )
        records[line] = [cell for name, cell in zip(header, cells, strict=False) if name]
    return pd.DataFrame(list(records.values()), list(records), columns, dtype=str)


def normalize_column_name(name: str) -> str:
    """Convert a name such as `Trial Type` or `trial-type` to `trial_type`."""
    return re.sub(r"[\s-]+", "_", normalize_unicode(name).lower())


def normalize_unicode(text: str) -> str:
    """Return the NFC form, so that ids with composed and decomposed accents compare equal."""
    return unicodedata.normalize("NFC", text)


def get_fuzzy_key(text: str) -> str:
    """Return an id or label regardless of case, whitespace type, leading zeros and a final .0."""
    return re.sub(r"^0+(?=\d)|[.,]0+$", "", " ".join(text.split())).casefold()


def remove_zero_fraction(text: str) -> str:
    """Return a whole number such as 3.0 or 3,00 as 3, and any other text unchanged."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def remove_formula_escapes(table: pd.DataFrame) -> pd.DataFrame:
    """Remove the apostrophe with which this package's tables escape spreadsheet formulas."""
    return table.replace(r"^'(?=[=+\-@])", "", regex=True)


def find_column(table: pd.DataFrame, name: str) -> str | None:
    """Return the column that equals `name`, exactly or else after normalization, or None."""
    key = normalize_column_name(name)
    keys = (key, *FAMILY_COLUMNS) if key in FAMILY_COLUMNS else (key,)
    matches = (c for key in keys for c in table if normalize_column_name(c) == key)
    return name if name in table else next(matches, None)


def parse_numeric_column(path: Path, table: pd.DataFrame, column: str) -> np.ndarray:
    """Parse a column of strings, with a decimal point or comma.

    Args:
        path: The table's file, for error messages.
        table: String cells, indexed by line number.
        column: The column's name.

    Returns:
        Floats of shape (rows,), which are finite, or NaN for missing values.
    """
    cells = table[column].mask(is_missing(table[column]))
    values = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
    if (is_invalid := ~np.isfinite(values) & cells.notna()).any():
        line = is_invalid.idxmax()
        raise InputError(f"{path}, line {line}: {column} is '{cells[line]}'. Write a number.")
    if (line := find_thousands_separator(cells, values)) is not None:
        raise InputError(
            f"{path}, line {line}: {column} is '{cells[line]}', whose comma may separate "
            "thousands. Write it without a separator, or with a decimal point."
        )
    return values.to_numpy()


def find_thousands_separator(cells: pd.Series, values: pd.Series) -> Any:
    """Return the index of a cell whose comma, a decimal one in `values`, may not be; or None."""
    # With a decimal comma, either all cells have one or their numbers of decimals vary.
    has_comma = cells.str.contains(",", regex=False, na=False)
    is_mixed = has_comma.any() and (values[~has_comma].abs() > 0).any()
    is_ambiguous = is_mixed and cells[has_comma].str.fullmatch(THOUSANDS_PATTERN).all()
    return has_comma.idxmax() if is_ambiguous else None


def parse_covariate(column: pd.Series) -> pd.Series | None:
    """Parse a column of strings as a numeric covariate, with a decimal point or comma.

    Returns:
        The numbers, with NaN for missing values, or None if the column is categorical.
    """
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    cells = pd.Series(distinct).mask(is_missing)
    values = pd.to_numeric(cells.str.replace(",", "."), errors="coerce")
    if values.count() < cells.count():
        return None
    return pd.Series(values.to_numpy()[codes], column.index, name=column.name)
