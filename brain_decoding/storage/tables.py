"""This package's own CSV and TSV tables, escaped against spreadsheet formula injection."""

import io
from pathlib import Path

import pandas as pd

from brain_decoding.storage.files import write_text

FORMULA = r"^(?![+-]?\d*\.?\d+(?:[eE][+-]?\d+)?$)(?=[=+\-@\t\r])"
"""The start of a cell that a spreadsheet would evaluate; plain numbers do not match."""


def read_table(path: Path) -> pd.DataFrame:
    """Read what `write_table` wrote, as text. A damaged file raises `ValueError`."""
    contents = path.read_bytes()
    if not contents.endswith(b"\n"):  # a truncated last cell would parse
        raise ValueError("it is empty or truncated")
    table = pd.read_csv(io.BytesIO(contents), dtype=str, keep_default_na=False)
    return table.replace(r"^'(?=[=+\-@\t\r])", "", regex=True)


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write a table; a cell that would be a formula gets a leading apostrophe."""
    safe = table.replace(FORMULA, "'", regex=True)
    safe.columns = pd.Index(
        pd.Series(table.columns, dtype=object).replace(FORMULA, "'", regex=True)
    )
    delimiter = "\t" if path.suffix == ".tsv" else ","
    write_text(path, safe.to_csv(index=False, sep=delimiter, lineterminator="\n"))
