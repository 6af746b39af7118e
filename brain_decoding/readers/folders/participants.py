"""Join tables of subjects or sessions to a manifest, and assign labels from a column."""

import logging
from collections.abc import Collection
from itertools import chain, count
from pathlib import Path

import pandas as pd

from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers.conventions import parse_name
from brain_decoding.readers.folders import abide, adhd200
from brain_decoding.readers.manifest import FILE_COLUMNS, KNOWN_COLUMNS, normalize_subject_id
from brain_decoding.readers.tables import (
    find_column,
    get_fuzzy_key,
    is_missing,
    read_named_columns,
    remove_formula_escapes,
)

log = logging.getLogger(__name__)

ID_COLUMNS = (
    *("file_id", "participant_id", "subject", "subject_id", "participant", "sub_id"),
    *("scandir_id", "scandirid", "id"),
)
RUN_COLUMNS = {
    "ses": ("session_id", "session", "ses"),
    "task": ("task",),
    "run": ("run", "run_id"),
}
"""The names of the columns that distinguish one subject's rows, by BIDS entity."""
RESERVED_COLUMNS = (*FILE_COLUMNS, "subject", "start", "stop")
ORIGINAL_LABEL_COLUMN = "original_label"


def join_participants(
    manifest: pd.DataFrame, paths: list[Path], fillable_columns: Collection[str] = ()
) -> pd.DataFrame:
    """Left-join a table on the subject, and on the session, task or run if it has rows for those.

    Args:
        manifest: String cells, with a `subject` column.
        paths: The table's files, such as one per site or one per subject.
        fillable_columns: Columns of `manifest` whose empty cells the table fills.

    Returns:
        `manifest` with the columns that it lacked, which are empty for scans without a row.
    """
    source = format_truncated_list(paths, 1)
    require(
        "subject" in manifest,
        f"{source}: cannot be joined, because the scans have no subject ids. Add a 'subject' "
        "column to the manifest, or a {subject} field to the pattern.",
    )
    subjects = manifest["subject"].map(normalize_subject_id)
    table = pd.concat([_read_table(path, subjects) for path in paths]).fillna("")
    table = table[~table.assign(_id=table.index).duplicated()]
    scan_keys, row_keys = [_match_ids(source, subjects, table.index)], [table.index]
    descriptions = manifest["subject"]
    for entity, names in RUN_COLUMNS.items():
        column = next(filter(None, (find_column(table, name) for name in names)), None)
        is_ambiguous = pd.MultiIndex.from_arrays(row_keys).has_duplicates
        if column and (is_ambiguous or column == "session_id"):
            values = _get_entity_values(manifest, entity)
            if (values != "").any():
                scan_keys.append(_normalize_entity(values, entity))
                row_keys.append(_normalize_entity(table.pop(column), entity))
                descriptions = descriptions + f" {entity}-" + scan_keys[-1]
    scan_index, table.index = map(pd.MultiIndex.from_arrays, (scan_keys, row_keys))
    table = table[table.index.isin(scan_index)]
    duplicates = (" ".join(key) for key in table.index[table.index.duplicated()].unique())
    require(
        table.index.is_unique,
        f"{source}: {format_truncated_list(duplicates, 3)} has several rows that differ. Keep one "
        "row per subject, or give both the table and the scans a session, task or run column.",
    )
    if absent := sorted(set(descriptions[~scan_index.isin(table.index)])):
        log.warning("%s has no row for %s.", source, format_truncated_list(absent))
    covariates = table.reindex(scan_index, fill_value="").set_axis(manifest.index)
    shared = [column for column in fillable_columns if column in covariates]
    filled = {c: manifest[c].mask(manifest[c] == "", covariates[c]) for c in shared}
    is_new = ~covariates.columns.isin([*manifest, *RESERVED_COLUMNS])
    return pd.concat([manifest.assign(**filled), covariates.loc[:, is_new]], axis=1)


def assign_families(manifest: pd.DataFrame, path: Path | None) -> pd.DataFrame:
    """Return `manifest` with its family ids, or those of the table at `path`, named `family`."""
    column = find_column(manifest, "family")
    manifest = manifest.rename(columns={column: "family"}) if column else manifest
    if not path:
        return manifest
    joined = join_participants(manifest.drop(columns="family", errors="ignore"), [path])
    column = find_column(joined, "family")
    require(
        column,
        f"`data.read.families`: {path} has no family or Family_ID column. For the HCP, use the "
        "table of restricted data.",
    )
    require(
        not is_missing(joined[column]).all(),
        f"`data.read.families`: {path} has no family for any of the subjects "
        f"{format_truncated_list(manifest['subject'].unique(), 3)}. Use the same ids in both.",
    )
    return manifest.assign(family=joined[column].to_numpy())


def assign_labels(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return `table` with `column` as its `label` column. Missing values become empty labels.

    A `label` column that it replaces becomes the covariate `ORIGINAL_LABEL_COLUMN`.
    """
    labels = table[column].mask(is_missing(table[column]), "")
    if column == abide.DIAGNOSIS_COLUMN:
        labels = labels.replace(abide.DIAGNOSIS_LABELS)
    elif column in adhd200.UNRELEASED_COLUMNS:
        labels = labels.mask(labels.isin(adhd200.UNRELEASED_DIAGNOSES), "")
    table = table.drop(columns=column)
    names = (f"{ORIGINAL_LABEL_COLUMN}_{number}" for number in count(2))
    unused_name = next(n for n in chain([ORIGINAL_LABEL_COLUMN], names) if n not in table)
    table = table.rename(columns={"label": unused_name})
    table.insert(2 if "subject" in table else 1, "label", labels)
    return table


def _read_table(path: Path, subjects: pd.Series) -> pd.DataFrame:
    """Return a table indexed by its id column that matches the most `subjects`."""
    table = remove_formula_escapes(read_named_columns(path, (*ID_COLUMNS, "session_id")))
    name = parse_name(path.name)
    if name.bids_suffix == "sessions.tsv" and "sub" in name.entities:
        table["participant_id"] = name.entities["sub"]
    ids = {key: table[key].map(normalize_subject_id) for key in ID_COLUMNS if key in table}
    columns = format_truncated_list(table)
    require(ids, f"{path}: found the columns {columns}. Add a 'participant_id' column.")

    def count_matches(key: str) -> tuple[int, int]:
        is_similar = subjects.map(get_fuzzy_key).isin(ids[key].map(get_fuzzy_key))
        return subjects.isin(ids[key]).sum(), is_similar.sum()

    key = max(ids, key=count_matches) if len(ids) > 1 else next(iter(ids))
    table = table.drop(columns=key).set_axis(pd.Index(ids[key]))
    table = table.rename(columns=lambda c: c.lower() if c.lower() in KNOWN_COLUMNS else c)
    return table.loc[:, ~table.columns.duplicated()]


def _match_ids(source: str, subjects: pd.Series, table_ids: pd.Index) -> pd.Series:
    """Return the table's spelling of each subject, which a spreadsheet may have altered."""
    scan_ids, row_ids = set(subjects), set(table_ids)
    spellings: dict[str, set[str]] = {}
    for name in scan_ids | row_ids:
        spellings.setdefault(get_fuzzy_key(name), set()).add(name)
    replacements = {}
    for subject in sorted(scan_ids - row_ids):
        similar_ids = spellings[get_fuzzy_key(subject)]
        if candidates := similar_ids - scan_ids:
            require(
                len(similar_ids) == 2,
                f"{source} and the scans have the ids {format_truncated_list(sorted(similar_ids))}"
                ", which differ only in leading zeros or case. Make each subject's ids identical.",
            )
            replacements[subject] = candidates.pop()
    if replacements:
        pairs = format_truncated_list((f"{b} as {a}" for a, b in replacements.items()), 2)
        log.info("%s: matched ids regardless of leading zeros and case: %s", source, pairs)
    return subjects.map(lambda subject: replacements.get(subject, subject))


def _get_entity_values(manifest: pd.DataFrame, entity: str) -> pd.Series:
    """Return each scan's session, task or run, from its column or else from its file's name."""
    for name in RUN_COLUMNS[entity]:
        if column := find_column(manifest, name):
            return manifest[column]
    names = (Path(cell.replace("\\", "/")).name for cell in manifest["path"])
    return pd.Series([parse_name(name).entities.get(entity, "") for name in names], manifest.index)


def _normalize_entity(values: pd.Series, entity: str) -> pd.Series:
    return values.map(lambda value: get_fuzzy_key(value.lower().removeprefix(f"{entity}-")))
