"""Groups: the sets of samples that are not independent, and are held out together."""

import numpy as np
import pandas as pd

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import RUN_COLUMN, GroupColumn
from brain_decoding.errors import format_count, format_truncated_list, require
from brain_decoding.readers.tables import find_column, normalize_column_name
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.runs import compute_run_names, get_group_values, list_person_ids
from brain_decoding.splitting.scan_index import find_same_scan_pairs, pair_with_first
from brain_decoding.splitting.subject_ids import parse_person_id

SUBJECT_COLUMN = GroupColumn()


def resolve_group_column(samples: SampleSet, config: SplitConfig) -> GroupColumn:
    """Return the metadata columns that `config.group` and `config.within` stand for."""
    within = _find_option_column(samples, "within", config.within) if config.within else None
    if within and _has_one_person_per_value(samples, within):
        is_run = normalize_column_name(config.group or RUN_COLUMN) == RUN_COLUMN
        name = RUN_COLUMN if is_run else _find_option_column(samples, "group", str(config.group))
        return GroupColumn(name, within, divides_subjects=True)
    if config.group:
        return GroupColumn(_find_option_column(samples, "group", config.group), within)
    family = find_column(samples.metadata, "family")
    return GroupColumn(family if family and family != within else "subject", within)


def list_held_out_columns(samples: SampleSet, config: SplitConfig) -> list[str]:
    """Return the columns that confound nothing: new in each test set, or constant in a model."""
    has_fold_column = config.fold is not None and isinstance(config.folds, str)
    column = resolve_group_column(samples, config)
    names = column.name, column.within, str(config.folds) if has_fold_column else None
    return [find_column(samples.metadata, name) or name for name in names if name]


def get_within_values(samples: SampleSet, column: str) -> np.ndarray:
    """Return each sample's value of `column`, or "". A person has their first id, (samples,)."""
    values = get_group_values(samples, column)
    if column != "subject":
        return values
    return np.where(values == "", "", compute_group_names(samples))


def compute_group_names(samples: SampleSet, column: GroupColumn = SUBJECT_COLUMN) -> np.ndarray:
    """Return each sample's group, named after its first subject or run, (samples,).

    Samples are in one group if a chain of equal persons, equal values of `column` or copies of one
    scan links them. A sample without a subject counts as its own subject. If `column` divides
    subjects, files take the role of persons, and values link only the samples of one model.
    """
    if column not in samples.group_names:
        samples.group_names[column] = _link_samples(samples, column)
    return samples.group_names[column].copy()


def _link_samples(samples: SampleSet, column: GroupColumn) -> np.ndarray:
    if column.divides_subjects:
        prefixes = get_within_values(samples, str(column.within)) + ": "
        run_names = prefixes + compute_run_names(samples, column.name)
        names, groups = np.unique(run_names, return_inverse=True)
        keys = [prefixes + samples.get_column("path")]
    else:
        own_names = np.char.add("sample ", np.arange(len(samples)).astype(str))
        subjects, values = samples.get_column("subject"), get_group_values(samples, column.name)
        subjects = np.where(subjects == "", own_names, subjects)
        names, groups = np.unique(subjects, return_inverse=True)
        persons = np.array(list(map(parse_person_id, names.tolist())))[groups]
        keys = [persons, np.where(values == "", own_names, values)]
    pairs = groups[np.vstack([*map(pair_with_first, keys), find_same_scan_pairs(samples)])]
    return names[_find_component_minima(pairs, len(names))[groups]]


def describe_linked_subjects(samples: SampleSet) -> list[str]:
    """Return a message for each reason why distinct subject ids count as one person."""
    subjects, messages = samples.get_column("subject"), []
    names = np.unique(subjects[subjects != ""])
    sessions = names[pair_with_first(np.array(list(map(parse_person_id, names.tolist()))))]
    if len(sessions):
        examples = format_truncated_list(map(" and ".join, sessions), 3)
        messages.append(
            f"Subject ids that differ only in a session or run count as one person: {examples}. "
            "If they are different people, rename them."
        )
    pairs = find_same_scan_pairs(samples)
    pairs = pairs[subjects[pairs[:, 0]] != subjects[pairs[:, 1]]]
    pairs = pairs[~pd.DataFrame(np.sort(subjects[pairs])).duplicated().to_numpy()]
    if len(pairs):
        examples = "; ".join(
            " and ".join(f"{samples.get_name(index)} ({subjects[index]})" for index in pair)
            for pair in pairs[:2]
        )
        messages.append(
            f"Found one scan under two subject ids, perhaps in other units or another frame range "
            f"({format_count(len(pairs), 'pair')}): {examples}. Each pair counts as one person."
        )
    return messages


def compute_group_ids(samples: SampleSet, config: SplitConfig) -> np.ndarray:
    """Return each sample's group id, or its own index if splits ignore groups, (samples,)."""
    if config.by != "subject":
        return np.arange(len(samples))
    column = resolve_group_column(samples, config)
    has_no_value = get_group_values(samples, column.name) == ""
    is_unknown = (samples.get_column("subject") == "") & has_no_value
    names = format_truncated_list(map(samples.get_name, np.flatnonzero(is_unknown)[:3]))
    require(
        column.divides_subjects or not is_unknown.any(),
        f"{samples.source}: no subject is known for {names}. Give every row a 'subject', or accept "
        "a subject in several splits with `data.split.by` scan (or benchmark, for NeuroGraph).",
    )
    return np.unique(compute_group_names(samples, column), return_inverse=True)[1]


def find_included_samples(samples: SampleSet, config: SplitConfig) -> np.ndarray:
    """Return whether each sample is in the selected subjects and value, and not marked unused."""
    is_included, subjects = samples.get_column("split") != "unused", samples.get_column("subject")
    if config.within_value is not None:
        values = get_within_values(samples, str(resolve_group_column(samples, config).within))
        require(
            str(config.within_value) in values,
            f"`data.split.within_value` is {config.within_value}, but {config.within} has the "
            f"values {format_truncated_list(np.unique(values[values != '']))}. Choose one.",
        )
        is_included &= values == str(config.within_value)
    if config.subjects is None:
        return is_included
    unknown = format_truncated_list(sorted(set(config.subjects) - set(subjects)))
    require(not unknown, f"`data.split.subjects`: {samples.source} has no subject {unknown}.")
    return is_included & np.isin(subjects, config.subjects)


def describe_unit(samples: SampleSet, config: SplitConfig) -> str:
    """Return the noun for what `config` never divides, such as "subject" or "family group"."""
    return resolve_group_column(samples, config).unit if config.by == "subject" else "sample"


def _find_option_column(samples: SampleSet, option: str, name: str) -> str:
    column = find_column(samples.metadata, name)
    require(
        column or name == "subject",
        f"`data.split.{option}` is {name}, but {samples.source} has only the columns "
        f"{format_truncated_list(samples.metadata, 12)}. Name one of them.",
    )
    return column or name


def _has_one_person_per_value(samples: SampleSet, column: str) -> bool:
    if column == "subject":
        return True
    values = get_group_values(samples, column)
    return bool(pd.Series(list_person_ids(samples)).groupby(values).nunique().max() == 1)


def _find_component_minima(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Return the smallest node that the edges `pairs`, (edges, 2), connect each node to."""
    minima = np.arange(node_count)
    while (roots := minima[pairs]).size and np.ptp(roots, axis=1).any():
        np.minimum.at(minima, roots.max(axis=1), roots.min(axis=1))
        while (minima != minima[minima]).any():
            minima = minima[minima]
    return minima
