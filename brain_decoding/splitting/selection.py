"""Train on some samples and test on others: by column values, or by block order."""

from typing import NamedTuple

import numpy as np

from brain_decoding.core.samples import SampleSet
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers.tables import find_column
from brain_decoding.splitting.block_orders import NO_ORDER_SET, compute_order_sets
from brain_decoding.splitting.config import SplitConfig, parse_selector
from brain_decoding.splitting.groups import find_included_samples


class SampleSelection(NamedTuple):
    """Which samples may be used, given the split of their group.

    Attributes:
        for_training: Whether each sample may train, pretrain or validate, (samples,).
        for_testing: Whether each sample may be tested, (samples,).
    """

    for_training: np.ndarray
    for_testing: np.ndarray


def select_samples(samples: SampleSet, config: SplitConfig) -> SampleSelection:
    """Apply `train_on`, `test_on` and `held_out_order` to the samples that `config` includes."""
    is_included = find_included_samples(samples, config)
    for_training, for_testing = (
        is_included & _match_selector(samples, option, getattr(config, option))
        for option in ("train_on", "test_on")
    )
    if config.held_out_order is not None:
        set_ids = compute_order_sets(samples, for_training | for_testing)
        require(
            (set_ids != NO_ORDER_SET).any(),
            f"`data.split.held_out_order` is {config.held_out_order}, but no task of "
            f"{samples.source} has several block orders. Omit it.",
        )
        for_training &= set_ids == 1 - config.held_out_order
        for_testing &= set_ids == config.held_out_order
    if config.selection_options:
        _require_trainable_classes(samples, config, SampleSelection(for_training, for_testing))
    return SampleSelection(for_training, for_testing)


def exclude_unselected(samples: SampleSet, config: SplitConfig) -> SampleSet:
    """Return `samples` with those that `config` selects for no split marked as unused."""
    if not config.selection_options:
        return samples
    is_selected = np.any(select_samples(samples, config), axis=0)
    return samples.with_columns(split=np.where(is_selected, samples.get_column("split"), "unused"))


def _match_selector(samples: SampleSet, option: str, selector: str | None) -> np.ndarray:
    is_match = np.ones(len(samples), bool)
    for name, values in parse_selector(option, selector).items():
        require(
            column := find_column(samples.metadata, name),
            f"`data.split.{option}` is {selector}, but {samples.source} has only the columns "
            f"{format_truncated_list(samples.metadata, 12)}. Name one of them.",
        )
        cells = samples.get_column(str(column))
        present = np.unique(cells[cells != ""]).tolist()
        require(
            set(values) <= set(present),
            f"`data.split.{option}` is {selector}, but {column} has the values "
            f"{format_truncated_list(present, 12)}. Choose among those.",
        )
        is_match &= np.isin(cells, values)
    return is_match


def _require_trainable_classes(
    samples: SampleSet, config: SplitConfig, selection: SampleSelection
) -> None:
    trained, tested = ({*samples.labels[is_selected].tolist()} - {""} for is_selected in selection)
    prefix = f"{samples.source}: with {config.selection_options},"
    require(
        len(trained) >= 2 and tested,
        f"{prefix} training has {len(trained)} class(es) and testing {len(tested)}. Select at "
        "least two for training and one for testing.",
    )
    require(
        tested <= trained or samples.is_regression,
        f"{prefix} the class {format_truncated_list(sorted(tested - trained))} would be tested but "
        "not trained on. Select the same classes in `data.split.train_on` and "
        "`data.split.test_on`.",
    )
