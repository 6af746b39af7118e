"""Find the tables that describe a source's subjects and sessions, and label its scans."""

import logging
from pathlib import Path

import pandas as pd

from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers.folders import abide, adhd200
from brain_decoding.readers.folders.layouts import ABIDE, ADHD200, BIDS, GLM_LAYOUTS, LAYOUTS
from brain_decoding.readers.folders.participants import (
    assign_families,
    assign_labels,
    join_participants,
)
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.tables import find_column, get_fuzzy_key

log = logging.getLogger(__name__)

DIAGNOSIS_COLUMNS = {ABIDE: abide.DIAGNOSIS_COLUMN, ADHD200: adhd200.DIAGNOSIS_COLUMN}
MAX_PARENT_COUNT = 4


def add_labels(
    source: str,
    layout: str,
    directory: Path,
    table: pd.DataFrame,
    options: ReadOptions,
    needs_labels: bool,
) -> tuple[pd.DataFrame, bool]:
    """Join the participants and sessions tables, and take the labels from the selected column.

    Args:
        source: The value of `data.source`, for messages.
        layout: The display name of the source's layout.
        directory: The directory to which the paths in `table` are relative.
        table: The manifest, as string cells.
        options: Supplies `label`, `participants`, `families` and `events`.
        needs_labels: Whether a `label` that names no column is an error.

    Returns:
        The manifest, and whether a column supplied its labels.
    """
    default_label = "task" if layout in LAYOUTS and not options.events else None
    label = options.label or DIAGNOSIS_COLUMNS.get(layout, default_label)
    explicit_path = options.get_path("participants")
    participants = [explicit_path] if explicit_path else _find_participants(layout, directory)
    if layout in DIAGNOSIS_COLUMNS and needs_labels and not participants:
        log.warning("%s has no phenotype table. Set `data.read.participants`.", directory)
    sessions = _find_sessions(directory, table) if layout == BIDS and "session" in table else []
    # The first table takes precedence: the one that was named, or else the more specific one.
    tables = [participants, sessions] if explicit_path else [sessions, participants]
    scan_columns = table.columns
    for paths in filter(None, tables):
        try:
            table = join_participants(table, paths, table.columns.difference(scan_columns))
        except InputError as error:
            is_label_absent = label and not find_column(table, label)
            if paths == [explicit_path] or (is_label_absent and label != "task"):
                raise
            log.warning("Ignoring a table of subjects or sessions. %s", error)

    table = assign_families(table, options.get_path("families"))
    column = label and find_column(table, label)
    require(
        column or not options.label or options.events or "events_file" in table or not needs_labels,
        f"`data.read.label` is {label}, but {participants[0] if participants else source} has only "
        f"the columns {format_truncated_list(table.columns.drop('path'), 12)}. Choose one of "
        "those, or set `data.read.participants`.",
    )
    if column:
        table = assign_labels(table, column)
        if layout == ADHD200 and not options.label:
            table["label"] = table["label"].map(get_fuzzy_key).replace(adhd200.DIAGNOSIS_LABELS)
    return table, bool(column)


def _find_participants(layout: str, directory: Path) -> list[Path]:
    """Return the files of a pipeline's own participants table."""
    root = directory.resolve()
    parents = list(root.parents)[:MAX_PARENT_COUNT]
    if layout == ABIDE:  # its last table in sort order has the FILE_ID column
        return _glob_nearest([root, *parents], abide.PHENOTYPE_GLOB)[-1:]
    if layout == ADHD200:  # one table per site, or else one for all sites
        site_tables = sorted(root.glob(f"*/{adhd200.PHENOTYPE_GLOB}"))
        return site_tables or _glob_nearest([root, *parents], adhd200.PHENOTYPE_GLOB)
    is_bids = layout in (BIDS, *GLM_LAYOUTS)
    return _glob_nearest(_list_bids_roots(root), "participants.tsv") if is_bids else []


def _find_sessions(directory: Path, table: pd.DataFrame) -> list[Path]:
    """Return each subject's `sub-<id>_sessions.tsv`, or else the data set's `sessions.tsv`."""
    roots, paths = _list_bids_roots(directory.resolve()), []
    for subject, cell in table.groupby("subject")["path"].first().items():
        directories = [parent for parent in (roots[0] / cell).parents if parent.name == subject]
        directories += [root / subject for root in roots]
        paths += _glob_nearest(directories, f"{subject}_sessions.tsv")
    return paths or _glob_nearest(roots, "sessions.tsv")


def _list_bids_roots(root: Path) -> list[Path]:
    """Return `root` and the data sets that it derives from. Other parents may be other studies."""
    ancestors = root, *list(root.parents)[:MAX_PARENT_COUNT]
    return [root, *(path.parent for path in ancestors if path.name == "derivatives")]


def _glob_nearest(directories: list[Path], pattern: str) -> list[Path]:
    """Return the matches in the first of `directories` that has any."""
    matches = (sorted(directory.glob(pattern)) for directory in directories)
    return next(filter(None, matches), [])
