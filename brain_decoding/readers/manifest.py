"""Read and validate a manifest: a table with one sample per row."""

import logging
import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

from brain_decoding.core.targets import parse_measurements
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers import tables
from brain_decoding.readers.delimited import read_first_bytes
from brain_decoding.readers.options import MAX_REPETITION_TIME, MIN_REPETITION_TIME

log = logging.getLogger(__name__)

MAX_HEADER_BYTES = 2**14
MAX_FRAME_INDEX = 10**9
AMBIGUOUS_LABELS = ("NA", "null")
"""Missing values in other tables, but also plausible names of classes that are not numbers."""
FILE_COLUMNS = ("path", "confounds_file", "events_file")
KNOWN_COLUMNS = (*FILE_COLUMNS, "subject", "label", "start", "stop", "fold", "split")
STOP_SYNONYM = re.compile(r"(end|stop|last|duration|length|n_?frames|frames)(_?(frame|index)s?)?")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "pretrain"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    "test": "test",
    "unused": "unused",
}


def has_column(path: Path, *names: str) -> bool:
    """Return whether a table has a column in `names`. Only the start of a text file is read."""
    if path.suffix.lower() == tables.WORKBOOK_SUFFIX:
        sheets = tables.read_sheets(path).values()
        return any(tables.find_header(rows, names) is not None for rows in sheets)
    # NUL bytes are dropped so that UTF-16 is detected here, and rejected with a message later.
    head = read_first_bytes(path, MAX_HEADER_BYTES).replace(b"\0", b"").lower()
    if not any(name.encode() in head for name in names):
        return False
    lines = head.decode("ascii", "ignore").splitlines()
    cells = {cell.strip('" ') for line in lines for cell in re.split("[,;\t]", line)}
    token_sets = [set(line.replace('"', "").split()) for line in lines]
    is_space_delimited = any("path" in row and row & {"subject", "label"} for row in token_sets)
    return bool(cells & set(names)) or is_space_delimited


def is_predictions_file(path: Path) -> bool:
    """Return whether `path` is a table written by `predict`."""
    with path.open("rb") as file:
        header = file.readline(2**20).replace(b'"', b"").replace(b"\t", b",")
    return b",predicted,p_" in header or b",predicted,predicted_low," in header


def read_manifest(path: Path) -> pd.DataFrame:
    """Return a manifest as strings, indexed by line number, with known columns in lower case."""
    table = tables.read_named_columns(path, (*KNOWN_COLUMNS, "repetition_time"))
    columns = format_truncated_list(table)
    require("path" in table, f"{path}: found the columns {columns}. Add a 'path' column of files.")
    require(len(table), f"{path}: found a header and no scans. Add a row for each scan.")
    table = normalize_manifest(path, tables.remove_formula_escapes(table))
    if labels := sorted(set(table.get("label", ())) & set(AMBIGUOUS_LABELS)):
        message = "%s: the label %s is read as a class. For an unlabelled scan, write n/a."
        log.warning(message, path, labels[0])
    return table


def normalize_manifest(source: Path | str, table: pd.DataFrame) -> pd.DataFrame:
    """Validate the known columns of a manifest, and normalize their values.

    Args:
        source: The origin of the table, for error messages.
        table: String cells, indexed by line number or by path.

    Returns:
        A normalized copy of `table`.
    """

    def check_column(column: str, is_valid: pd.Series, expected: str) -> None:
        if not is_valid.all():
            row = is_valid.idxmin()
            location = row if isinstance(row, str) else f"line {row}"
            value = columns[column][~is_valid].iloc[0]
            raise InputError(f"{source}, {location}: {column} is {value!r}. Write {expected}.")

    # Each distinct cell is processed once, under the index of its first row.
    columns = {name: table[name].drop_duplicates() for name in KNOWN_COLUMNS if name in table}
    check_column("path", columns["path"] != "", "the scan's file")
    for column in table.columns.intersection(["start", "stop", "split", *FILE_COLUMNS[1:]]):
        columns[column] = columns[column].mask(tables.is_missing(columns[column]), "")
    if "label" in table:
        columns["label"] = _normalize_labels(columns["label"])
    for column in sorted({"subject", "label"} & set(table)):
        columns[column] = columns[column].map(tables.normalize_unicode)
        keys = columns[column].map(tables.get_fuzzy_key if column == "label" else str.casefold)
        first_spellings = columns[column].groupby(keys).transform("first")
        if not (is_same := columns[column] == first_spellings).all():
            first = first_spellings[~is_same].iloc[0]
            check_column(column, is_same, f"it and {first!r} in the same case and spelling")
    if "subject" in table:
        ids = columns["subject"].str.casefold().map(normalize_subject_id)
        is_consistent = columns["subject"] == columns["subject"].groupby(ids).transform("first")
        check_column("subject", is_consistent, "sub- in all its rows or none, or use a distinct id")
    for column in sorted({"start", "stop"} & set(table)):
        cells = columns[column]
        numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
        is_index = numbers.between(0, MAX_FRAME_INDEX) & (numbers % 1 == 0)
        is_index &= ~cells.str.fullmatch(tables.THOUSANDS_PATTERN)  # 1.000 may be a thousand
        expected = "a frame index, starting at 0, or leave it empty"
        check_column(column, is_index | (cells == ""), expected)
        columns[column] = cells.mask(is_index, numbers.fillna(0).astype(int).astype(str))
    if "split" in table:
        splits = columns["split"].str.lower().map(SPLIT_NAMES | {"": ""})
        check_column("split", splits.notna(), "train, val or test")
        columns["split"] = splits
    codes = {name: pd.factorize(table[name], use_na_sentinel=False)[0] for name in columns}
    return table.assign(**{name: cells.array[codes[name]] for name, cells in columns.items()})


def _normalize_labels(labels: pd.Series) -> pd.Series:
    """Return `labels` with "" for missing values, and one spelling of each whole number."""
    is_unlabelled = tables.is_missing(labels)
    if is_unlabelled.all() or np.isnan(parse_measurements(labels[~is_unlabelled])).any():
        is_unlabelled &= ~labels.isin(AMBIGUOUS_LABELS)
    labels = labels.mask(is_unlabelled, "")
    return labels.groupby(labels.map(tables.remove_zero_fraction).to_numpy()).transform("first")


def check_stop_column(source: str, table: pd.DataFrame) -> None:
    """Reject a misnamed `stop` column, which would extend every sample to the end of its file."""
    synonyms = [c for c in table if STOP_SYNONYM.fullmatch(tables.normalize_column_name(c))]
    require(
        "stop" in table or "start" not in table or not synonyms,
        f"{source}: found start and {format_truncated_list(synonyms)}, but no stop. Add a 'stop' "
        "column with the first frame to exclude, or an empty one to read each file to its end.",
    )


def normalize_subject_id(subject: str) -> str:
    """Return a subject id in Unicode NFC form, without the BIDS prefix `sub-`."""
    return tables.normalize_unicode(subject).removeprefix("sub-")


def resolve_path(directory: Path, cell: str) -> Path:
    """Resolve a manifest path against `directory`, allowing backslashes and NFC or NFD Unicode."""
    path = directory / Path(cell.replace("\\", "/")).expanduser()
    if cell.isascii() or path.exists():
        return path
    candidates = (Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))
    return next((candidate for candidate in candidates if candidate.exists()), path)


def parse_repetition_times(source: Path, table: pd.DataFrame) -> list[float | None]:
    """Return the seconds per frame of each row of `table`, or None where it is not given."""
    if "repetition_time" not in table:
        return [None] * len(table)
    times = tables.parse_numeric_column(source, table, "repetition_time")
    is_invalid = (times < MIN_REPETITION_TIME) | (times > MAX_REPETITION_TIME)
    require(
        not is_invalid.any(),
        f"{source}, line {table.index[is_invalid.argmax()]}: repetition_time is "
        f"{times[is_invalid.argmax()]:g}. Write it in seconds.",
    )
    return [float(time) if time > 0 else None for time in times]
