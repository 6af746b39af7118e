"""Whether the order of a task's blocks predicts the label.

`inspect` runs it too, so it imports none of torch, scikit-learn and SciPy.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from brain_decoding.core.samples import SampleSet
from brain_decoding.evaluation.confounds import ConfoundResult, analyze_confounds
from brain_decoding.splitting.block_orders import RunBlocks, TaskOrders, find_task_orders
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.groups import find_included_samples, list_held_out_columns

MIN_RANDOMIZED_EFFECT = 0.1
"""The fraction of the range above chance that a randomised design's lower bound must exceed. Any
few random orders are somewhat unbalanced, but a design can also fix some of its positions."""


@dataclass(frozen=True)
class TaskDesign(TaskOrders):
    """A task's orders, and their test as a confound.

    Attributes:
        confounds: How well position and the preceding condition predict the label within this
            task.
    """

    confounds: list[ConfoundResult]

    @property
    def predicts_label(self) -> bool | None:
        """Whether any of `confounds` predicts the label; None with too few groups."""
        verdicts = list(map(self.get_verdict, self.confounds))
        return None if None in verdicts else any(verdicts)

    def get_verdict(self, confound: ConfoundResult) -> bool | None:
        """Return whether one of `confounds` predicts the label; None with too few groups."""
        effect = (confound.score.low - confound.chance) / (1 - confound.chance)
        is_negligible = self.is_randomized and effect < MIN_RANDOMIZED_EFFECT
        return confound.predicts_label and not is_negligible


def analyze_block_orders(samples: SampleSet, split: SplitConfig) -> list[TaskDesign]:
    """Find the block orders of each task, and test them as confounds.

    Args:
        samples: The data. Only the labelled samples that `split` includes are used.
        split: Defines the groups that are held out.

    Returns:
        One design per task; none if no run has two classes.
    """
    return [
        TaskDesign(task.runs, task.orders, _test_order(samples, split, task.runs))
        for task in find_task_orders(samples, find_included_samples(samples, split))
    ]


def _test_order(
    samples: SampleSet, split: SplitConfig, runs: list[RunBlocks]
) -> list[ConfoundResult]:
    """Run the confound analysis on one task, as either variable can identify the task itself."""
    labels, preceding = np.full((2, len(samples)), "", object)
    for run in runs:
        names = np.array([*run.labels, ""])
        labels[run.sample_indices] = names[run.block_indices]
        preceding[run.sample_indices] = names[run.block_indices - 1]
    columns = {"path", "onset", "subject", "split", *list_held_out_columns(samples, split)}
    metadata = samples.metadata.filter(columns)  # those that define groups; covariates cost time
    # The prefix keeps numeric class names from being binned as a measurement.
    metadata = metadata.assign(label=labels, preceding="after " + preceding)
    results = analyze_confounds(samples.with_attributes(metadata=metadata), split)
    by_name = {result.variable: result for result in results}
    chance = _compute_shuffled_accuracy(runs)
    return [
        by_name["position in the run"],
        replace(by_name["column preceding"], variable="preceding condition", chance=chance),
    ]


def _compute_shuffled_accuracy(runs: list[RunBlocks]) -> float:
    """Return the balanced accuracy of the preceding condition if each run's blocks are shuffled.

    It exceeds 1 / classes: with one block per class, no block follows its own class in any order.
    """
    tallies = [Counter(run.labels) for run in runs]
    classes = sorted(set().union(*tallies))
    counts = np.array([[tally[name] for name in classes] for tally in tallies])
    fractions = counts / counts.sum(axis=1, keepdims=True)
    first_counts = fractions.sum(axis=0)
    pair_counts = counts.T @ fractions - np.diag(first_counts)  # expected; (preceding, class)
    likelihoods = np.vstack([first_counts, pair_counts]) / counts.sum(axis=0)
    return float(likelihoods.max(axis=1).sum() / len(classes))
