"""Identify each task's block orders from the samples' labels and onsets, never from their values.

`inspect` runs it too, so it imports none of torch, scikit-learn and SciPy.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from brain_decoding.core.samples import SampleSet
from brain_decoding.splitting.runs import parse_trial_onsets
from brain_decoding.splitting.scan_index import compute_segment_ids

MIN_SHARED_FRACTION = 2 / 3
"""Of the blocks of two runs that each lack some, and have one order."""
MAX_TEMPLATE_COUNT = 24
"""An incomplete run is compared with this many of the most frequent orders."""
MIN_DOMINANT_FRACTION = 0.9
"""If this fraction of a task's runs has one order, the others are too few to train on."""
NO_ORDER_SET = -1


class RunBlocks(NamedTuple):
    """A run's blocks in chronological order, and the block of each of its samples."""

    labels: tuple[str, ...]
    onsets: np.ndarray
    sample_indices: np.ndarray
    block_indices: np.ndarray


@dataclass(frozen=True)
class BlockOrder:
    """The runs of one task that have the same order.

    Attributes:
        labels: The label of each block, in the most frequent of those runs' sequences.
        run_count: Number of runs.
        sample_indices: The runs' labelled samples.
    """

    labels: tuple[str, ...]
    run_count: int
    sample_indices: np.ndarray


@dataclass(frozen=True)
class TaskOrders:
    """The runs that share a set of classes.

    Attributes:
        runs: Those runs.
        orders: Their distinct orders, in descending order of `run_count`.
    """

    runs: list[RunBlocks]
    orders: list[BlockOrder]

    @property
    def classes(self) -> list[str]:
        """The classes, sorted."""
        return sorted({label for run in self.runs for label in run.labels})

    @property
    def run_count(self) -> int:
        """Number of runs."""
        return len(self.runs)

    @property
    def sample_indices(self) -> np.ndarray:
        """The runs' labelled samples."""
        return np.concatenate([run.sample_indices for run in self.runs])

    @property
    def has_several_orders(self) -> bool:
        """Whether no order has `MIN_DOMINANT_FRACTION` of the runs."""
        return self.orders[0].run_count < MIN_DOMINANT_FRACTION * self.run_count

    @property
    def is_randomized(self) -> bool:
        """Whether no order is frequent, and the typical run shares its order with no other."""
        is_diverse = len(self.orders) > max(2, self.run_count / 2)
        return is_diverse and self.orders[0].run_count <= max(2, self.run_count / 4)

    def assign_order_sets(self) -> list[int]:
        """Return 0 or 1 for each of `orders`, so that both sets have about equally many runs."""
        run_counts, set_ids = [0, 0], []
        for order in self.orders:
            set_ids.append(set_id := int(run_counts[1] < run_counts[0]))
            run_counts[set_id] += order.run_count
        return set_ids


def find_task_orders(samples: SampleSet, is_included: np.ndarray) -> list[TaskOrders]:
    """Return the tasks of the included, labelled samples; none if no run has two classes."""
    if samples.is_regression:
        return []
    tasks = _group_by_task(_list_run_blocks(samples, is_included))
    return [TaskOrders(runs, _find_orders(runs)) for runs in tasks]


def compute_order_sets(samples: SampleSet, is_included: np.ndarray) -> np.ndarray:
    """Return each sample's order set, 0 or 1; `NO_ORDER_SET` unless its task has several orders.

    Tasks number their sets so that they agree in the manifest's other columns. If set 0 were one
    task's LR runs and another's RL runs, the direction would predict the label in training.
    """
    set_ids = np.full(len(samples), NO_ORDER_SET)
    metadata = samples.metadata.drop(columns=["path", "label", "start", "stop"], errors="ignore")
    cells = [pd.factorize(column, use_na_sentinel=False)[0] for _, column in metadata.items()]
    reference = np.zeros((len(cells), len(samples)))
    for task in find_task_orders(samples, is_included):
        if not task.has_several_orders:
            continue
        for order, set_id in zip(task.orders, task.assign_order_sets(), strict=True):
            set_ids[order.sample_indices] = set_id
        indices = task.sample_indices
        weights = (2 * set_ids[indices] - 1) / np.bincount(set_ids[indices])[set_ids[indices]]
        # Each column value's frequency in set 1 minus that in set 0.
        contrast = np.reshape(
            [np.bincount(codes[indices], weights, len(samples)) for codes in cells], reference.shape
        ).round(9)
        if np.vdot(contrast, reference) < 0:
            set_ids[indices], contrast = 1 - set_ids[indices], -contrast
        reference += contrast
    return set_ids


def _list_run_blocks(samples: SampleSet, is_included: np.ndarray) -> list[RunBlocks]:
    """Return the runs with two or more classes. Adjoining samples of a class form one block."""
    labels, segments = samples.labels, compute_segment_ids(samples)
    ranges = samples.views[:, 1:]
    if (trial_onsets := parse_trial_onsets(samples)) is not None:  # each is a run of one row
        segments = pd.factorize(samples.get_column("path"))[0]
        ranges = np.column_stack([trial_onsets, trial_onsets])
    indices = np.lexsort((ranges[:, 0], segments))
    indices = indices[(is_included & (labels != ""))[indices]]
    runs = []
    for members in np.split(indices, np.flatnonzero(np.diff(segments[indices])) + 1):
        names, (starts, stops) = labels[members], ranges[members].T
        if not (is_change := names[1:] != names[:-1]).any():
            continue
        is_first = np.append(True, is_change | (starts[1:] > stops[:-1]))
        run = samples.get_run(members[0])
        frames = run.get_acquisition_indices()[starts] if run.absent_frames else starts
        onsets = frames[is_first] * (run.repetition_time or 1.0)
        sequence = tuple(names[is_first].tolist())
        runs.append(RunBlocks(sequence, onsets, members, is_first.cumsum() - 1))
    return runs


def _group_by_task(runs: list[RunBlocks]) -> list[list[RunBlocks]]:
    """A run joins a task that has most of its classes, so a shared baseline joins no two tasks."""
    tasks: dict[frozenset[str], list[RunBlocks]] = {}
    for run in sorted(runs, key=lambda run: -len(set(run.labels))):
        classes = frozenset(run.labels)
        candidates = [task for task in tasks if len(task & classes) > len(classes) / 2]
        task = max(candidates, key=lambda task: len(task & classes), default=classes)
        tasks.setdefault(task, []).append(run)
    return [tasks[task] for task in sorted(tasks, key=sorted)]


def _find_orders(runs: list[RunBlocks]) -> list[BlockOrder]:
    """Cluster runs around templates, which are the most frequent and complete sequences."""
    counts = Counter(run.labels for run in runs)
    clusters: dict[tuple[str, ...], list[RunBlocks]] = {}
    templates: list[RunBlocks] = []
    for run in sorted(runs, key=lambda run: (-counts[run.labels], -len(run.labels), run.labels)):
        template = run
        if run.labels not in clusters:
            template = next((other for other in templates if _is_same_order(run, other)), run)
            if template is run and len(templates) < MAX_TEMPLATE_COUNT:
                templates.append(run)
        clusters.setdefault(template.labels, []).append(run)
    return [
        BlockOrder(labels, len(members), np.concatenate([run.sample_indices for run in members]))
        for labels, members in sorted(clusters.items(), key=lambda item: -len(item[1]))
    ]


def _is_same_order(first: RunBlocks, second: RunBlocks) -> bool:
    """Return whether two runs differ only in missing blocks.

    Blocks are paired by onset, as a short sequence of few classes fits into many longer ones.
    """
    tolerance = min((run.onsets[1:] - run.onsets[:-1]).min() for run in (first, second)) / 2
    nearest = np.searchsorted(second.onsets, first.onsets - tolerance, "right")
    pair_count = 0
    for label, onset, index in zip(first.labels, first.onsets, nearest, strict=True):
        if index < len(second.labels) and second.onsets[index] < onset + tolerance:
            if label != second.labels[index]:
                return False
            pair_count += 1
    shorter, longer = sorted((len(first.labels), len(second.labels)))
    return pair_count == shorter or pair_count >= MIN_SHARED_FRACTION * longer
