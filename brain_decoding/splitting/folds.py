"""The cross-validation folds."""

import numpy as np
import pandas as pd

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import RUN_COLUMN
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers.tables import is_missing
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.groups import (
    compute_group_ids,
    describe_unit,
    find_included_samples,
    resolve_group_column,
)
from brain_decoding.splitting.runs import RUN_QUALIFIERS, compute_run_names, get_group_values
from brain_decoding.splitting.stratification import SPLIT_STRATUM_COUNT

DEFAULT_FOLD_COUNT = 5


def assign_folds(samples: SampleSet, config: SplitConfig) -> np.ndarray:
    """Return each sample's fold name, or "" if it is never tested, (samples,)."""
    is_included, folds = find_included_samples(samples, config), resolve_folds(samples, config)
    column = resolve_group_column(samples, config)
    if column.divides_subjects and folds in (RUN_COLUMN, column.name):
        return np.where(is_included, compute_run_names(samples, str(folds)), "")
    if (
        column.divides_subjects
        and isinstance(folds, int)
        and not (config.folds or samples.is_regression)
    ):
        return _assign_single_class_runs(samples, config, folds)
    if isinstance(folds, str):
        require(
            folds in samples.metadata,
            f"`data.split.folds` is {folds}, but {samples.source} has only the columns "
            f"{format_truncated_list(samples.metadata, 12)}. Name one, or give a number.",
        )
        has_fold = is_included & ~is_missing(samples.metadata[folds])
        return np.where(has_fold, samples.get_column(folds), "")
    from brain_decoding.splitting.splitters import StratifiedGroupFolds

    indices = np.flatnonzero(is_included & (samples.labels != ""))
    groups = compute_group_ids(samples, config)[indices]
    group_count = len(np.unique(groups))
    require(
        group_count >= folds,
        f"{samples.source}: {group_count} labelled {describe_unit(samples, config)}(s)"
        f" are too few for {folds} folds. Lower `data.split.folds`.",
    )
    names = np.full(len(samples), "", "U8")
    splitter = StratifiedGroupFolds(folds, config.seed)
    strata = samples.get_strata(indices, SPLIT_STRATUM_COUNT)
    for fold, (_, test) in enumerate(splitter.split(indices, strata, groups)):
        names[indices[test]] = str(fold)
    return names


def resolve_folds(samples: SampleSet, config: SplitConfig) -> int | str:
    """Return `config.folds`, or its default: a number of folds, or a column."""
    if config.folds:
        return config.folds
    if not (column := resolve_group_column(samples, config)).divides_subjects:
        return "fold" if "fold" in samples.metadata else DEFAULT_FOLD_COUNT
    is_used = find_included_samples(samples, config) & (samples.labels != "")
    by_group = pd.Series(samples.labels[is_used]).groupby(
        compute_group_ids(samples, config)[is_used]
    )
    if by_group.nunique().max() != 1:
        return column.name
    if samples.is_regression:  # one held-out value would shift the training mean away from it
        return int(np.clip(by_group.ngroups // 2, 2, DEFAULT_FOLD_COUNT))
    # Holding out a run of one class makes that class rarer in training, so scores fall below
    # chance. Each fold therefore gets a run of every class.
    min_run_count = int(by_group.first().value_counts().min())
    return min_run_count if min_run_count > 1 else column.name


def _assign_single_class_runs(
    samples: SampleSet, config: SplitConfig, fold_count: int
) -> np.ndarray:
    """Put the k-th run of every class in one fold, in the order of session, direction and row.

    Random folds would make the session or the direction predict the class in training.
    """
    table = pd.DataFrame({name: get_group_values(samples, name) for name in RUN_QUALIFIERS})
    table = table.assign(label=samples.labels, group=compute_group_ids(samples, config))
    table = table[find_included_samples(samples, config) & (samples.labels != "")]
    runs = table.drop_duplicates("group").sort_values(list(RUN_QUALIFIERS), kind="stable")
    folds = runs.set_index("group").groupby("label").cumcount() % fold_count
    names = np.full(len(samples), "", "U8")
    names[table.index] = table["group"].map(folds).to_numpy(str)
    return names
