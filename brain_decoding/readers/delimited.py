"""Split delimited text into rows of cells, for both tables and scans."""

import csv
import gzip
import io
import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from brain_decoding.errors import InputError, convert_parse_errors, require

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".1d", ".netts")
MAX_TEXT_BYTES = 2**28
MAX_LINES = 10**6
MAX_CELLS = 2**25
TOKEN_PATTERN = re.compile(r'(?:"[^"]*"|\S)+')

type Row = tuple[int, list[str]]
"""A line number, starting at 1, and the cells on that line."""


def read_rows(
    path: Path, allow_empty: bool = False, column_names: Collection[str] = ()
) -> tuple[list[Row], str]:
    """Read a delimited UTF-8 file, and detect its delimiter.

    Blank lines are dropped. An interior row of empty cells is kept: it may be a censored frame.

    Args:
        path: The file, optionally gzip-compressed.
        allow_empty: Whether to return no rows for an empty file instead of raising.
        column_names: Expected column names, in lower case. If one of them is alone on a line, the
            file has a single column and its lines are not split at spaces.

    Returns:
        The rows, with stripped cells, and the delimiter.
    """
    contents = read_first_bytes(path, MAX_TEXT_BYTES + 1)
    message = (
        f"{path}: text files are limited to {MAX_TEXT_BYTES >> 20} MiB, {MAX_LINES} lines and "
        f"{MAX_CELLS} values. Save scans as .npy."
    )
    require(len(contents) <= MAX_TEXT_BYTES, message)
    try:
        text = io.TextIOWrapper(io.BytesIO(contents), "utf-8-sig").read()
        lines = text.split("\n", MAX_LINES)
        delimiter = _detect_delimiter(lines)
        if delimiter == " " and any(row.strip('" ').lower() in column_names for row in lines[:20]):
            delimiter = "\t"
        last_line = next((line for line in reversed(lines) if line.strip()), "")
        width = len(last_line.split(delimiter.strip(" ") or None, MAX_LINES))
        cell_count = max(len(lines) * width, _count_delimiters(lines, delimiter))
        require(max(len(lines), width) <= MAX_LINES and cell_count <= MAX_CELLS, message)
        rows = _split_lines(lines, delimiter)
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path}: not a UTF-8 table ({error}). Save it as CSV UTF-8.") from error
    require("\0" not in text, f"{path}: not a UTF-8 table. Save it as CSV UTF-8.")
    nonempty = [index for index, (_, cells) in enumerate(rows) if any(cells)]
    require(nonempty or allow_empty, f"{path}: the file is empty. Export it again.")
    rows = rows[nonempty[0] : nonempty[-1] + 1] if nonempty else []
    return [(number, cells) for number, cells in rows if any(cells) or cells[1:]], delimiter


def read_first_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the first `max_bytes` of a file, decompressed if its name ends in .gz."""
    if path.suffix.lower() != ".gz":
        with path.open("rb") as file:
            return file.read(min(max_bytes, path.stat().st_size))
    with convert_parse_errors(path, "gzip file"), gzip.open(path) as decompressed:
        return decompressed.read(max_bytes)


def _count_delimiters(lines: list[str], delimiter: str) -> int:
    """Count the delimiters of all lines, if there are enough characters to exceed `MAX_CELLS`."""
    if sum(map(len, lines)) <= MAX_CELLS:
        return 0
    if delimiter != " ":
        return sum(line.count(delimiter) for line in lines)
    counts = (len(line.split(None, MAX_LINES)) for line in lines)
    return sum(count if count <= MAX_LINES else MAX_CELLS + 1 for count in counts)


def _split_lines(lines: list[str], delimiter: str) -> list[Row]:
    if delimiter == " ":
        return [(number, _split_at_spaces(line)) for number, line in enumerate(lines, 1)]
    # Most scans have no quotes or padding below the header, and str.split is much faster than csv.
    special_characters = '" \t\xa0'.replace(delimiter, "")
    start = len(lines)  # the first of the trailing lines without special characters
    while start and not any(map(lines[start - 1].__contains__, special_characters)):
        start -= 1
    leading_lines = (f"{line}\n" for line in lines[:start])
    reader = csv.reader(leading_lines, delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, list(map(str.strip, cells))) for cells in reader]
    return rows + [(n, line.split(delimiter)) for n, line in enumerate(lines[start:], start + 1)]


def _split_at_spaces(line: str) -> list[str]:
    """Split outside quotes, unless a spreadsheet has quoted the entire line."""
    tokens = TOKEN_PATTERN.findall(line) if '"' in line else []
    if len(tokens) < 2:
        return line.replace('"', "").split()
    return [token.replace('"', "").strip() for token in tokens]


def _detect_delimiter(lines: list[str]) -> str:
    """Return the first candidate that most lines contain. Commas may be decimal, so come last."""
    last_lines = list(islice((line for line in reversed(lines) if line.strip()), 50))
    for delimiter in "\t;,":
        if sum(delimiter in line for line in last_lines) > len(last_lines) / 2:
            return delimiter
    return " "
