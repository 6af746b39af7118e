"""The training, validation and test splits."""

import logging

import numpy as np
import pandas as pd

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import GroupColumn, SplitPlan
from brain_decoding.core.targets import parse_measurements
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.folds import assign_folds
from brain_decoding.splitting.groups import (
    compute_group_ids,
    compute_group_names,
    describe_linked_subjects,
    describe_unit,
    find_included_samples,
    resolve_group_column,
)
from brain_decoding.splitting.runs import get_group_values
from brain_decoding.splitting.selection import select_samples
from brain_decoding.splitting.stratification import (
    SPLIT_STRATUM_COUNT,
    draw_nested_order,
    draw_partitions,
)
from brain_decoding.splitting.within import require_one_within_value

log = logging.getLogger(__name__)

SPLIT_DTYPE = "U8"


def create_split_plan(samples: SampleSet, config: SplitConfig) -> SplitPlan:
    """Assign each sample to train, val, test, pretrain or unused, keeping groups whole."""
    require_one_within_value(samples, config)
    labels, is_included = samples.labels, find_included_samples(samples, config)
    is_labelled = is_included & (labels != "")
    classes = np.unique(labels[is_labelled])
    found = f"only the class {classes[0]}" if len(classes) else "no labels"
    require(
        len(classes) >= 2,
        f"{samples.source}: found {found}. Training needs at least two classes or values in the "
        "manifest's 'label' column.",
    )
    groups, splits = compute_group_ids(samples, config), _get_predefined_splits(samples, config)
    if config.is_final:  # overrides a split column and the benchmark's split
        is_overridden = np.isin(splits, ["test"] if config.validation_fraction else ["test", "val"])
        splits[is_overridden] = "train"
        if count := (is_overridden & is_included).sum():
            log.warning("`data.split.test` is 0: training on %d samples marked as held out.", count)
    splits[~is_included] = "unused"
    _require_disjoint_groups(samples, config, groups, splits)
    group_count, unit = _count_distinct(groups[is_labelled]), describe_unit(samples, config)

    def assign_splits(pool: np.ndarray, remainder_split: str, counts: dict[str, int]) -> None:
        counts = {remainder_split: _count_distinct(groups[pool]) - sum(counts.values())} | counts
        remedy = "hold out smaller fractions"
        if group_count < 3 and config.within:
            remedy = "set `data.split.val` to 0" if group_count == 2 else "exclude these samples"
        elif group_count < 3:
            remedy = _get_remedy(unit)
            if unit == "subject":
                remedy = f"hold out runs with `data.split.within` subject, or {remedy}"
        require(
            counts[remainder_split] > 0,
            f"{samples.source}: {group_count} {unit}(s) are too few to split; training, validation "
            f"and testing each need their own. Add {unit}s, or {remedy}.",
        )
        strata = samples.get_strata(pool, SPLIT_STRATUM_COUNT)
        partitions = draw_partitions(groups[pool], strata, [*counts.values()], config.seed)
        splits[pool] = np.array(list(counts))[partitions]

    if config.fold is not None and config.val_from_fold and config.validation_fraction:
        is_in_fold = is_labelled & (splits == "test")
        size = _count_distinct(groups[is_in_fold])
        validation_count = max(1, min(size - 1, round(config.val_from_fold * size)))
        assign_splits(is_in_fold, "test", {"val": validation_count})
    # Fractions are of all groups, of which the manifest may have held some out already.
    fractions = {"val": config.validation_fraction, "test": config.test}
    counts = {name: max(1, round(part * group_count)) for name, part in fractions.items() if part}
    unassigned = {name: count for name, count in counts.items() if name not in splits}
    assign_splits(is_labelled & np.isin(splits, ["", "train"]), "train", unassigned)

    # After the groups are assigned, so that every selection holds out the same ones.
    selection = select_samples(samples, config)
    if config.selection_options:
        is_selected = np.where(splits == "test", selection.for_testing, selection.for_training)
        splits[~is_selected] = "unused"
        classes = np.unique(labels[is_labelled & selection.for_training])
        _require_selected_splits(samples, config, splits[is_labelled])
        if "val" in counts and "val" not in splits:  # its groups have no selected sample
            pool = is_labelled & (splits == "train")
            count = round(config.validation_fraction * _count_distinct(groups[pool]))
            assign_splits(pool, "train", {"val": max(1, count)})

    is_held_out = np.isin(groups, groups[np.isin(splits, ["val", "test"])])
    is_unlabelled, is_pretrained = is_included & ~is_labelled, selection.for_training & ~is_held_out
    splits[is_unlabelled] = np.where(is_pretrained, "pretrain", "unused")[is_unlabelled]
    training = np.flatnonzero(splits == "train")
    order = draw_nested_order(groups[training], samples.get_strata(training), config.seed)
    labelled_groups = order[: max(1, round(config.label_share * len(order)))]
    splits[training[~np.isin(groups[training], labelled_groups)]] = "pretrain"

    missing = sorted(set(classes) - set(labels[splits == "train"]))
    if samples.is_regression:
        require(
            len(np.unique(parse_measurements(samples.labels[splits == "train"]))) > 1,
            f"{samples.source}: all training samples have one value of the label. Add {unit}s.",
        )
    else:
        hint = " If the labels are a measurement, set `data.target_type` to regression."
        require(
            not missing,
            f"{samples.source}: too few {unit}s have the class {format_truncated_list(missing)} to "
            f"leave one for training. Add {unit}s, or remove the class."
            f"{'' if np.isnan(parse_measurements(classes)).any() else hint}",
        )
    for name in counts:
        require(
            name in splits,
            f"{samples.source}: no {name} sample has a label. Fill in their 'label' cells.",
        )
    return SplitPlan(splits, groups)


def _get_predefined_splits(samples: SampleSet, config: SplitConfig) -> np.ndarray:
    """Return the splits that the benchmark, a fold or the manifest fixes; "" for the others."""
    if config.by == "benchmark":
        from brain_decoding.splitting.splitters import split_as_neurograph

        require(
            samples.kind == "connectivity" and config.fold is None and not samples.is_regression,
            "`data.split.by` benchmark is NeuroGraph's one split of classes. Use subject or scan.",
        )
        splits = np.full(len(samples), "train", SPLIT_DTYPE)
        validation_indices, test_indices = split_as_neurograph(samples.labels)
        splits[validation_indices], splits[test_indices] = "val", "test"
        return splits
    if config.fold is None:
        return samples.get_column("split").astype(SPLIT_DTYPE)
    folds = assign_folds(samples, config)
    require(
        str(config.fold) in folds,
        f"`data.split.fold` is {config.fold}, but the folds of {samples.source} are "
        f"{format_truncated_list(np.unique(folds[folds != '']))}. Choose one of those.",
    )
    return np.where(folds == str(config.fold), "test", "").astype(SPLIT_DTYPE)


def _require_selected_splits(samples: SampleSet, config: SplitConfig, splits: np.ndarray) -> None:
    require(
        not (config.is_final and config.test_on),
        f"`data.split.test_on` is {config.test_on}, but `data.split.test` is 0. Omit one of them.",
    )
    for name in ["train"] if config.is_final else ["train", "test"]:
        require(
            name in splits,
            f"{samples.source}: with {config.selection_options}, no {name} sample remains. Select "
            f"more samples, or hold out other {describe_unit(samples, config)}s.",
        )


def _require_disjoint_groups(
    samples: SampleSet, config: SplitConfig, groups: np.ndarray, splits: np.ndarray
) -> None:
    is_used = (splits != "unused") & (samples.labels != "")
    used_splits = pd.Series(np.where(splits == "", "train", splits))[is_used]

    def find_divided(units: np.ndarray) -> pd.Index:
        return used_splits.index[used_splits.groupby(units[is_used]).transform("nunique") > 1]

    if len(divided := find_divided(groups)):
        group_column = resolve_group_column(samples, config)
        _require_whole_runs(samples, group_column, divided)
        column = group_column.name
        # Grouping by subject is no remedy if a subject itself is divided.
        if len(divided_subjects := find_divided(compute_group_names(samples))):
            column, divided = "subject", divided_subjects
        names = format_truncated_list(sorted({*get_group_values(samples, column)[divided]} - {""}))
        problem = (
            f"{samples.source}: its split or fold column puts the {column} {names} in two splits. "
            f"Keep each {column} in one or, to accept the leak, {_get_remedy(column)}."
        )
        raise InputError(" ".join([problem, *describe_linked_subjects(samples)]))


def _require_whole_runs(samples: SampleSet, column: GroupColumn, divided: pd.Index) -> None:
    """Refuse the samples at `divided`, if their groups are runs."""
    files = format_truncated_list(dict.fromkeys(samples.get_column("path")[divided]), 3)
    require(
        not column.divides_subjects,
        f"{samples.source}: the {column.unit} of {files} would be in two splits. A file and its "
        f"copies count as one run. Give each {column.unit} one value in the split or fold column "
        "(`data.split.folds`), remove copies, and save concatenated runs as separate files.",
    )


def _get_remedy(unit: str) -> str:
    is_subject = unit in ("subject", "sample")
    return "use `data.split.by` scan" if is_subject else "use `data.split.group` subject"


def _count_distinct(values: np.ndarray) -> int:
    return len(np.unique(values))
