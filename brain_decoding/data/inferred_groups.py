"""Infer groups by clustering, for samples whose subjects are unknown."""

import numpy as np
import pandas as pd
import torch
from scipy.cluster.hierarchy import cut_tree, ward
from sklearn.preprocessing import StandardScaler
from sklearn.utils.extmath import randomized_svd
from torch import Tensor
from torch.nn.functional import normalize

from brain_decoding.core.samples import MIN_FRAMES, SampleSet
from brain_decoding.features.connectivity import compute_covariance, map_eigenvalues, set_diagonal_
from brain_decoding.features.log_covariance import compute_regularized_log
from brain_decoding.features.whitening import normalize_power

GROUP_COUNT = 10
"""Few enough that a group holds several subjects rather than part of one; enough to validate."""
MAX_REGIONS = 128
WHITENING_FLOOR = 0.1
COMPONENT_COUNT = 64
MAX_RELATIVE_VARIANCE = 2
"""Of a principal component, as a multiple of the components' mean variance."""
MAX_CLASS_FRACTION = 0.5
"""Of one class in one group. Above it, a tuning fold would leave too little of the class."""
MAX_CLASS_AGREEMENT = 0.9
"""Balanced accuracy of one cluster per class. Above it, groups would reflect only the classes."""
BATCH_SIZE = 256


def infer_groups(samples: SampleSet) -> SampleSet:
    """Return `samples` with clusters as subjects; a cluster tends to hold whole subjects.

    A subject that spans two clusters lets tuning score a training subject, which makes the model
    overconfident. So do clusters that depend on the labels, so class means are subtracted only if
    the classes are so distinct that they would otherwise be the clusters.
    """
    features = _compute_subject_features(samples)
    labels = samples.get_strata(np.arange(len(samples)))
    tree = _build_tree(features - features.mean(dim=0))
    if _are_classes_the_clusters(tree, labels):
        for label in np.unique(labels):
            features[labels == label] -= features[labels == label].mean(dim=0)
        tree = _build_tree(features)
    names = [f"group {cluster}" for cluster in _cut_tree(tree, GROUP_COUNT)]
    return samples.with_columns(subject=names).with_attributes(has_inferred_groups=True)


def _compute_subject_features(samples: SampleSet) -> Tensor:
    """Return the logarithms of whitened covariance matrices, (samples, features).

    Plain correlations vary mostly along a few strong modes, which change from scan to scan. The
    weak modes identify a subject, and a classifier uses them.
    """
    if samples.kind == "activation" or samples.lengths.min() < MIN_FRAMES:  # no covariance
        means = np.array([samples.get_values(index).mean(axis=0) for index in range(len(samples))])
        # Standardised, or the clusters would be ranges of the feature with the largest unit.
        return torch.from_numpy(StandardScaler(copy=False).fit_transform(means))
    regions = np.sort(np.random.default_rng(0).permutation(samples.space.size)[:MAX_REGIONS])
    matrices = torch.empty(len(samples), len(regions), len(regions))
    for index in range(len(samples)):
        values = torch.from_numpy(samples.get_values(index)[:, regions])
        if samples.kind == "series":
            matrices[index] = compute_covariance(normalize_power(values[None] - values.mean(dim=0)))
        else:
            matrices[index] = values[regions]
    if samples.kind != "series":  # supplied matrices have any scale, and no diagonal
        set_diagonal_(matrices.div_(matrices.norm(torch.inf).clamp(min=1)), 1)
    whitening = map_eigenvalues(matrices.mean(dim=0)[None], lambda x: (x + WHITENING_FLOOR).rsqrt())
    rows, columns = torch.triu_indices(len(regions), len(regions))
    batches = (whitening @ batch @ whitening for batch in matrices.split(BATCH_SIZE))
    return torch.cat([compute_regularized_log(batch, 1)[:, rows, columns] for batch in batches])


def _build_tree(features: Tensor) -> np.ndarray:
    """Return Ward's linkage of the directions of centered `features`.

    The strongest principal components are scaled down, as a ridge regression does. Many subjects
    share them, so they would group scans by arousal or motion.
    """
    points = normalize(features)
    left, singular_values, right = randomized_svd(points.numpy(), COMPONENT_COUNT, random_state=0)
    limit = (MAX_RELATIVE_VARIANCE * len(points) / min(points.shape)) ** 0.5
    points = normalize(points - torch.from_numpy(left * (singular_values - limit).clip(0) @ right))
    return ward(torch.cdist(points, points).numpy()[np.triu_indices(len(points), 1)])


def _cut_tree(tree: np.ndarray, cluster_count: int) -> np.ndarray:
    return cut_tree(tree, min(cluster_count, len(tree) + 1))[:, 0]


def _are_classes_the_clusters(tree: np.ndarray, labels: np.ndarray) -> bool:
    fine, coarse = (
        pd.crosstab(labels, _cut_tree(tree, count), normalize="index").to_numpy()
        for count in (GROUP_COUNT, len(set(labels)))
    )
    return bool(fine.max() > MAX_CLASS_FRACTION or coarse.max(axis=0).mean() > MAX_CLASS_AGREEMENT)
