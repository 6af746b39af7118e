"""Which labels a permutation test may exchange.

This is multi-level block permutation (Winkler et al. 2015): units are shuffled within the unit
above them, and only with units of the same structure, so dependent samples stay dependent.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import RUN_COLUMN
from brain_decoding.splitting.block_orders import find_task_orders
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.groups import compute_group_names, resolve_group_column
from brain_decoding.splitting.runs import compute_run_names, get_group_values
from brain_decoding.splitting.selection import select_samples

MAX_SINGLE_SAMPLE_FRACTION = 0.25
"""Of the blocks. With more, adjoining samples of one class are trials that repeat by chance."""


class Level(NamedTuple):
    """One level of nesting.

    Attributes:
        name: The noun for its units, such as "family group".
        unit_ids: The unit of this level that contains each leaf, (leaves,).
        structure_ids: That unit's structure: what it contains, at all lower levels, (leaves,).
    """

    name: str
    unit_ids: np.ndarray
    structure_ids: np.ndarray


@dataclass(frozen=True)
class ExchangeabilityTree:
    """Nested units. Its leaves are the largest units of which each has only one label.

    Attributes:
        sample_indices: The labelled samples that are trained or tested on, (samples,).
        levels: From the largest units to the leaves.
        leaf_ids: Each of those samples' leaf, (samples,).
    """

    sample_indices: np.ndarray
    levels: list[Level]
    leaf_ids: np.ndarray

    @classmethod
    def from_samples(
        cls, samples: SampleSet, split: SplitConfig, folds: np.ndarray | None = None
    ) -> Self:
        """Build the tree of the samples that `split` selects.

        Args:
            samples: The data.
            split: Defines the groups, and which samples may train or be tested.
            folds: Each sample's fold, (samples,), if the folds stay fixed under permutation. They
                may be stratified by the observed labels, so each must keep its class proportions.
        """
        for_training, for_testing = select_samples(samples, split)
        is_used = (for_training | for_testing) & (samples.labels != "")
        indices, labels = np.flatnonzero(is_used), samples.labels[is_used]
        keys = [(name, key[indices]) for name, key in _list_unit_keys(samples, split, is_used)]
        if folds is not None and _is_constant_within(folds[indices], keys[0][1]):
            keys.insert(0, ("fold", folds[indices]))
        units = _nest_units(keys, labels)
        leaf_ids = units[-1][1]
        first_rows = np.unique(leaf_ids, return_index=True)[1]
        # Labels stay on their side of `train_on` and `test_on`, whose classes can differ.
        structure_ids = np.zeros(len(first_rows), np.int64)
        np.bitwise_or.at(structure_ids, leaf_ids, (for_training + 2 * for_testing)[indices])
        levels = [Level(units[-1][0], leaf_ids[first_rows], structure_ids)]
        for name, unit_ids in units[-2::-1]:
            levels.insert(0, _create_parent_level(name, unit_ids[first_rows], levels[0]))
        return cls(indices, levels, leaf_ids)

    def draw_permutation(self, rng: np.random.Generator) -> np.ndarray:
        """Return, for each of `sample_indices`, the position in it of the label that it gets."""
        unit_ids = [level.unit_ids for level in self.levels]
        shuffled_ids = [rng.permutation(ids.max() + 1)[ids] for ids in unit_ids]
        source_leaves = np.empty(len(unit_ids[-1]), np.int64)
        source_leaves[self._sort_leaves(unit_ids)] = self._sort_leaves(shuffled_ids)
        return np.unique(self.leaf_ids, return_index=True)[1][source_leaves[self.leaf_ids]]

    def describe(self) -> str:
        """Return a phrase such as "between subjects within each fold, and between whole ..."."""
        *parents, leaves = (level.name for level in self.levels)
        if not parents:
            return f"between {leaves}s"
        within, whole = (
            " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
            for names in (parents[::-1], [f"{name}s" for name in parents[::-1]])
        )
        return f"between {leaves}s within each {within}, and between whole {whole} of equal size"

    def _sort_leaves(self, unit_ids: list[np.ndarray]) -> np.ndarray:
        """Sort depth-first. Any numbering of the units gives the same sequence of structures."""
        pairs = zip(self.levels, unit_ids, strict=True)
        return np.lexsort([key for level, ids in pairs for key in (level.structure_ids, ids)][::-1])


def _list_unit_keys(
    samples: SampleSet, split: SplitConfig, is_used: np.ndarray
) -> list[tuple[str, np.ndarray]]:
    """Return each level's name and its key for each sample, from the groups to the samples."""
    column, subjects = resolve_group_column(samples, split), samples.get_column("subject")
    return [
        (column.unit, compute_group_names(samples, column)),
        *([] if column.divides_subjects else [("subject", compute_group_names(samples))]),
        ("session", subjects + " " + get_group_values(samples, "session")),
        ("run", compute_run_names(samples, RUN_COLUMN)),
        ("file", samples.get_column("path")),
        ("block", _compute_block_ids(samples, is_used)),
        ("sample", np.arange(len(samples))),
    ]


def _compute_block_ids(samples: SampleSet, is_used: np.ndarray) -> np.ndarray:
    """Number the samples, with one id for all of a block if the design has blocks of several."""
    block_ids, sizes = np.arange(len(samples)), []
    for run in (run for task in find_task_orders(samples, is_used) for run in task.runs):
        block_ids[run.sample_indices] = run.sample_indices[run.block_indices]
        sizes += np.bincount(run.block_indices).tolist()
    has_blocks = sizes.count(1) <= MAX_SINGLE_SAMPLE_FRACTION * len(sizes)
    return block_ids if has_blocks else np.arange(len(samples))


def _nest_units(
    keys: list[tuple[str, np.ndarray]], labels: np.ndarray
) -> list[tuple[str, np.ndarray]]:
    """Return the distinct levels' names and zero-based ids, down to the leaves."""
    units: list[tuple[str, np.ndarray]] = []
    parent_ids = np.zeros(len(labels), np.int64)
    for name, key in keys:
        unit_ids = pd.factorize(parent_ids * len(labels) + pd.factorize(key)[0])[0]
        if unit_ids.max() > parent_ids.max():
            is_sample = name in ("file", "block") and unit_ids.max() + 1 == len(labels)
            units.append(("sample" if is_sample else name, parent_ids := unit_ids))
            if _is_constant_within(labels, unit_ids):
                break
        elif units and units[-1][0] == "fold":  # each fold is one group
            units[-1] = name, unit_ids
    return units or [("sample", parent_ids)]


def _create_parent_level(name: str, unit_ids: np.ndarray, child: Level) -> Level:
    children = pd.DataFrame({"id": child.unit_ids, "structure": child.structure_ids}, unit_ids)
    structures = children.drop_duplicates().sort_values("structure")["structure"]
    structure_ids = pd.factorize(structures.groupby(level=0).agg(tuple))[0]
    return Level(name, unit_ids, structure_ids[unit_ids])


def _is_constant_within(values: np.ndarray, unit_ids: np.ndarray) -> bool:
    return bool((pd.Series(values).groupby(unit_ids).nunique() == 1).all())
