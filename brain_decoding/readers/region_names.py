"""Read lookup tables and lists of region names, and match them to a scan's regions."""

from pathlib import Path

import numpy as np

from brain_decoding.core.feature_space import is_number
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers.npy import open_npy
from brain_decoding.readers.parcels import ID_COLUMNS, NAME_COLUMNS
from brain_decoding.readers.tables import (
    MAX_TITLE_ROWS,
    build_table,
    normalize_column_name,
    read_table_rows,
)


def read_region_names(path: Path) -> tuple[list[str], list[int] | None]:
    """Return the names in a lookup table or a list with one per line, and their ids if present."""
    if path.suffix == ".npy":  # Neuromatch's regions.npy has the name first in each row
        array = open_npy(path)[""]
        return [str(name) for name in np.reshape(array[...], (array.shape[0], -1))[:, 0]], None
    keys = {*ID_COLUMNS, *NAME_COLUMNS}
    rows, delimiter = read_table_rows(path, keys)
    body = [row for row in rows if any(row[1]) and not row[1][0].startswith("#")]
    if body and all(cells[0].isdecimal() for _, cells in body):
        rows = body  # without the comments of a FreeSurfer table
    if not any(_is_header(cells, delimiter, keys) for _, cells in rows[:MAX_TITLE_ROWS]):
        return _parse_headerless(
            path, [list(filter(None, row)) for _, row in rows if any(row)], delimiter
        )
    table = build_table(path, rows, keys)
    require(len(table), f"{path}: found a header and no regions. List one region per row.")
    is_integer = {key: table[key].str.isdecimal().all() for key in keys if key in table}
    name_column = next((key for key in NAME_COLUMNS if not is_integer.get(key, True)), None)
    id_column = next((key for key in ID_COLUMNS if is_integer.get(key)), None)
    columns = format_truncated_list(table)
    require(name_column, f"{path}: found the columns {columns}. Add a 'name' column.")
    line = (table[name_column] == "").idxmax()
    require(table[name_column][line], f"{path}, line {line}: the region has no name. Add one.")
    return table[name_column].tolist(), list(map(int, table[id_column])) if id_column else None


def _is_header(cells: list[str], delimiter: str, keys: set[str]) -> bool:
    """Distinguish a header from a name such as `Region 1` or `Frontal region`."""
    candidates = cells[:1] if delimiter == " " else cells
    has_key = any(normalize_column_name(cell) in keys for cell in candidates)
    return has_key and not any(map(is_number, cells))


def _parse_headerless(
    path: Path, lines: list[list[str]], delimiter: str
) -> tuple[list[str], list[int] | None]:
    """Return the names and ids of a table whose ids are first, last or absent."""
    if all(cells[0].isdecimal() and cells[1:] for cells in lines):  # FreeSurfer or FSL format
        tokens = [cells[1:] if delimiter == " " else cells[1:2] for cells in lines]
        names = [" ".join(cells) for cells in _strip_trailing_numbers(tokens)]
        return names, [int(cells[0]) for cells in lines]
    texts, ids = _strip_trailing_numbers(lines), None
    numbers = [cells[len(text) :] for cells, text in zip(lines, texts, strict=True)]
    if all(len(cells) == 1 and cells[0].isdecimal() for cells in numbers):
        ids = [int(cells[0]) for cells in numbers]
    if ids and len(set(ids)) < len(ids):  # a network's number, or part of the name
        texts, ids = lines if delimiter == " " else texts, None
    is_pair = all(len(cells) == 2 for cells in texts) and (ids or delimiter == "\t")
    if is_pair and all(len(set(column)) == len(lines) for column in zip(*texts, strict=True)):
        return [name for _, name in texts], ids  # AAL has an abbreviation before each name
    for cells in texts if delimiter != " " else ():  # a name may contain commas, but no id
        require(
            not cells[1:] or not (delimiter == "\t" or any(map(str.isdecimal, cells))),
            f"{path}: cannot tell which of {format_truncated_list(cells)} is the region's name. "
            "Add a header row with the columns 'index' and 'name'.",
        )
    return [delimiter.join(cells) for cells in texts], ids


def _strip_trailing_numbers(lines: list[list[str]]) -> list[list[str]]:
    """Remove the trailing numbers, such as colours or coordinates, that distinguish no names."""
    distinct_count = len(set(map(tuple, lines)))
    while all(tokens[1:] and is_number(tokens[-1]) for tokens in lines):
        truncated = [tokens[:-1] for tokens in lines]
        if len(set(map(tuple, truncated))) < distinct_count:
            break
        lines = truncated
    return lines


def resolve_region_names(path: Path, region_count: int, region_ids: list[int]) -> list[str]:
    """Return the name of each region of a scan.

    Args:
        path: A lookup table or a list of names.
        region_count: The number of regions in the scan.
        region_ids: The scan's region ids, or an empty list. Names are matched by id if both the
            scan and the table have ids, and otherwise by position, after sorting the table by id.
    """
    names, ids = read_region_names(path)
    if ids:
        remedy = "Make it unique, or remove that column."
        require(len(set(ids)) == len(ids), f"{path}: several regions have one index. {remedy}")
        name_by_id = dict(sorted(zip(ids, names, strict=True)))
        ids, names = list(name_by_id), list(name_by_id.values())
    if ids and region_ids:
        unknown = format_truncated_list(sorted(set(region_ids) - set(ids)))
        require(not unknown, f"{path} has no name for the label {unknown}. Add it.")
        return [name_by_id[region_id] for region_id in region_ids]
    has_extra_name = len(names) == region_count + 1
    if has_extra_name and (names[0].lower() == "background" or (ids and not ids[0])):
        return names[1:]
    require(
        len(names) == region_count,
        f"{path}: found {len(names)} names for {region_count} regions. List one name per region in "
        "`data.read.region_names`, or check `data.read.layout`.",
    )
    return names
