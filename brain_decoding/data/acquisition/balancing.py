"""Balance the training classes within sites and other categories that cannot be matched."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from brain_decoding.core.samples import SampleSet
from brain_decoding.data.acquisition.association import TrainingLabels
from brain_decoding.data.acquisition.variables import (
    find_initial_samples,
    is_site_column,
    list_categories,
    require_separable,
)

MIN_EFFECT, SIGNIFICANCE_LEVEL = 0.2, 0.01
"""Stricter than for matching, as balancing discards training samples."""
MIN_KEPT_FRACTION = 0.15


def find_unbalanced_initial_samples(
    samples: SampleSet, training: TrainingLabels, allowed: Collection[str]
) -> dict[str, np.ndarray]:
    """Return the training samples that begin a run, if those are a minority of some classes.

    Excluding them costs less than matching, which would shorten every window.
    """
    is_initial = find_initial_samples(samples)[training.indices]
    is_minority = not training.compute_worst_quantile(is_initial, 0.5)
    if "run_start" in allowed or not (is_minority and training.is_associated(is_initial)):
        return {}
    return {"run_start": training.indices[is_initial]}


def find_unbalanced_samples(
    samples: SampleSet, training: TrainingLabels, allowed: Collection[str]
) -> dict[str, np.ndarray]:
    """Return the training samples to exclude so that no category predicts the label, by cause.

    Sites recruit such different ranges of a measurement that few samples would remain, so a
    regression is scored within sites instead.

    Raises:
        InputError: If too few samples would remain, as when each site has only one class.
    """
    categories = {
        name: values[training.indices]
        for name, values in list_categories(samples).items()
        if name not in allowed
        and not (samples.is_regression and is_site_column(name))
        and training.is_associated(values[training.indices], MIN_EFFECT, SIGNIFICANCE_LEVEL)
    }
    if not categories:
        return {}
    strata = pd.MultiIndex.from_arrays(list(categories.values())).factorize()[0]
    targets = pd.factorize(training.labels)[0]
    counts = np.zeros((strata.max() + 1, targets.max() + 1))
    np.add.at(counts, (strata, targets), 1)
    proportions = counts.sum(axis=0) / counts.sum()
    quotas = np.round((counts / proportions).min(axis=1, keepdims=True) * proportions)
    # Whole groups are kept first, so that the excluded samples belong to few of them.
    priorities = np.random.default_rng(0).permutation(training.groups.max() + 1)[training.groups]
    ranks = pd.Series(priorities).groupby([strata, targets]).rank(method="first").to_numpy()
    is_kept, names = ranks <= quotas[strata, targets], ",".join(categories)
    stratum, target = np.unravel_index(
        (counts / counts.sum(axis=1)[:, None]).argmin(), counts.shape
    )
    value = " ".join(values[strata == stratum][0] or "none" for values in categories.values())
    require_separable(
        is_kept.mean() >= MIN_KEPT_FRACTION,
        samples,
        names,
        f"balancing the classes over it would keep {is_kept.sum()} of {len(is_kept)} training "
        f"samples: {counts[stratum, target]:.0f} of the {counts[stratum].sum():.0f} with the value "
        f"'{value}' have the label {training.labels[targets == target][0]}. Select classes that "
        "were acquired alike with `data.read.classes`",
    )
    return {names: training.indices[~is_kept]}
