"""Read a table of regions: their names, networks and coordinates, in a model's order."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers import parcels
from brain_decoding.readers.coordinates import Axes, is_named_mni
from brain_decoding.readers.tables import (
    is_missing,
    normalize_unicode,
    parse_numeric_column,
    read_named_columns,
)

ID_COLUMNS = (*parcels.ID_COLUMNS, "roi_id", "roi", "region")
NAME_COLUMNS = (*parcels.NAME_COLUMNS, "roi_name", "roi_id", "roi")
NETWORK_COLUMNS = ("network", "network_label", "network_name", "community")
COORDINATE_COLUMNS = (("r", "a", "s"), ("x", "y", "z"), ("mni_x", "mni_y", "mni_z"))


@dataclass(frozen=True)
class RegionTable:
    """The columns of a table of regions. Each is None if the table lacks it.

    Attributes:
        names: The regions' names; the model's own if it has any.
        networks: Their functional networks, with "" for an empty cell.
        points: Their coordinates as written, (regions, 3).
        axes: The orientation that the headers state.
        is_mni: Whether the headers or the file name state MNI space; None if they state no space.
    """

    names: list[str] | None
    networks: list[str] | None
    points: np.ndarray | None = None
    axes: Axes | None = None
    is_mni: bool | None = None


def read_region_table(path: Path, space: FeatureSpace, option: str) -> RegionTable:
    """Read the table that the parameter `option` names, with its rows in the order of `space`."""
    require(path.is_file(), f"`{option}` {path}: no such file. Check the path.")
    known_columns = {*ID_COLUMNS, *NAME_COLUMNS, *NETWORK_COLUMNS}.union(*COORDINATE_COLUMNS)
    table = read_named_columns(path, known_columns)
    require(
        known_columns & set(table),
        f"{path}: found the columns {format_truncated_list(table)}. Use the headers name, "
        "network, x, y and z.",
    )
    table, names = _align_rows(path, table, space, option)
    names, networks = space.names if space.has_text_names else names, None
    if column := next((key for key in NETWORK_COLUMNS if key in table), None):
        networks = table[column].map(_normalize_name).mask(is_missing(table[column]), "").tolist()
    columns = next((keys for keys in COORDINATE_COLUMNS if set(keys) <= set(table)), None)
    if columns is None:
        present = ", ".join(sorted({"x", "y", "z"} & set(table)))
        require(not present, f"{path}: found only the column {present}. Add x, y and z.")
        return RegionTable(names, networks)
    points = np.column_stack([parse_numeric_column(path, table, column) for column in columns])
    if len(lines := table.index[np.isnan(points).any(axis=1)]):
        raise InputError(f"{path}, line {lines[0]}: a coordinate is missing. Fill it in.")
    is_mni = columns[0] == "mni_x" or is_named_mni([path.name])
    return RegionTable(names, networks, points, "RAS" if columns[0] != "x" else None, is_mni)


def _align_rows(
    path: Path, table: pd.DataFrame, space: FeatureSpace, option: str
) -> tuple[pd.DataFrame, list[str] | None]:
    """Return the rows in the model's order, and their names if the table has any.

    Rows are matched by name, else by id, else in the order of their ids or lines.
    """
    is_numeric = {key: table[key].str.fullmatch(r"\d+(?:[.,]0+)?").all() for key in table}
    name_column = next((key for key in NAME_COLUMNS if key in table and not is_numeric[key]), None)
    names, ids = table[name_column].map(_normalize_name) if name_column else None, None
    if id_column := next((key for key in ID_COLUMNS if is_numeric.get(key)), None):
        ids = pd.Series(parse_numeric_column(path, table, id_column), table.index).astype(int)
    if names is not None and space.has_text_names:
        table = _select_rows(
            path, table, names, list(map(_normalize_name, space.names or [])), option
        )
    elif ids is not None and (model_ids := get_region_ids(space)) and model_ids != [*(ids + 1)]:
        table = _select_rows(path, table, ids, model_ids, option)
    else:
        if ids is not None:
            table = _select_rows(path, table, ids, sorted(set(ids)), option)
            has_background_row = len(table) == space.size + 1 and ids.min() == 0
            table = table[1:] if has_background_row else table
        require(
            len(table) == space.size,
            f"{path}: found {len(table)} rows, but the model has {space.size} regions. Set "
            f"`{option}` to a table with one row per region.",
        )
    if names is None:
        return table, None
    names = names[table.index]
    check_network_order(path, names.iloc[0], space)
    if (names == "").any():
        raise InputError(f"{path}, line {(names == '').idxmax()}: the name is empty. Fill it in.")
    return _select_rows(path, table, names, names.tolist(), option), names.tolist()


def _select_rows(
    path: Path, table: pd.DataFrame, keys: pd.Series, expected: list, option: str
) -> pd.DataFrame:
    """Return the row of each `expected` key, which must occur exactly once in `keys`."""
    duplicates = format_truncated_list(keys[keys.duplicated() & keys.isin(expected)])
    require(not duplicates, f"{path} lists the region {duplicates} twice. Remove one.")
    lines = dict(zip(keys, table.index, strict=True))
    missing = [key for key in expected if key not in lines]
    require(
        not missing,
        f"{path} has no row for the model's region {format_truncated_list(missing, 3)}. Set "
        f"`{option}` to the table of the atlas that the model was trained on.",
    )
    return table.loc[[lines[key] for key in expected]]


def _normalize_name(name: str) -> str:
    """Collapse the no-break and repeated spaces that spreadsheets leave."""
    return " ".join(normalize_unicode(name).split())


def get_region_ids(space: FeatureSpace) -> list[int] | None:
    """Return the regions' label values, if their names are numeric."""
    return list(map(int, space.names)) if space.names and not space.has_text_names else None


def check_network_order(path: Path, name: str, space: FeatureSpace) -> None:
    """Refuse a mix of Schaefer's 7- and 17-network versions, which differ in region order."""
    model_atlas = space.atlas or format_truncated_list(space.names or [], 1)
    require(
        len(set(re.findall(r"(1?7)Networks", f"{name} {model_atlas}"))) < 2,
        f"{path} has Schaefer's other order of regions; the model was trained on {model_atlas}. "
        "Use that order's file.",
    )
