"""Recognise samples whose connectivity is unlike the training data's, whatever the model.

A sample is compared with the mean connectivity of the training samples. It is novel if their
similarity is low, as for noise or another atlas, or if it is higher in another region order.
Hemispheres are so alike that only the second test can show that they are swapped.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from brain_decoding.core.provenance import Kind
from brain_decoding.core.samples import MIN_FRAMES, SampleSet
from brain_decoding.core.split_plan import TRAINING_SPLITS, SplitPlan
from brain_decoding.features.threads import iter_in_threads

MIN_REGIONS = 4
MAX_REGIONS = 128
MIN_SUBJECTS = 5
"""The mean of fewer would be close to one person's connectivity, and give no usable threshold."""
MAX_TRAINING_SAMPLES = 160
MAX_SEGMENTS = 4
MAX_BATCH_ROWS = 2**12
LENGTH_RATIO = 4
"""The largest ratio between consecutive lengths at which thresholds are fitted."""
TAIL_PROBABILITY = 0.001
"""The nominal false-positive rate of each score."""


@dataclass(frozen=True)
class NoveltyDetector:
    """A summary of the training samples, against which each new sample is compared on its own.

    Attributes:
        regions: The indices of the regions that are compared.
        template: The mean of the training samples' edge vectors, (edges,).
        lengths: The frame counts at which thresholds were fitted, in ascending order.
        thresholds: The lowest accepted scores, (lengths, scores).
    """

    regions: np.ndarray
    template: np.ndarray
    lengths: np.ndarray
    thresholds: np.ndarray

    @classmethod
    def fit(cls, samples: SampleSet, plan: SplitPlan, window: int | None) -> Self | None:
        """Summarise the training samples of `plan`; None with too few regions or subjects."""
        if (
            samples.kind == "activation"
            or samples.space.is_dense
            or (window or np.inf) < MIN_FRAMES
        ):
            return None  # there is no connectivity to compare
        indices = _select_samples(samples, plan.get_indices(*TRAINING_SPLITS))
        # Unlike `plan.groups`, these are people even if the split is by scan.
        names = samples.get_column("subject")[indices]
        names = np.where(names == "", plan.groups[indices].astype(str), names)
        subjects = np.unique(names, return_inverse=True)[1]
        if samples.space.size < MIN_REGIONS or len(set(subjects)) < MIN_SUBJECTS:
            return None
        regions = _select_regions(samples.space.size)
        lengths = _select_lengths(samples.lengths[indices], samples.kind, window)
        rng = np.random.default_rng(0)

        def draw_segment(index: int, length: int) -> np.ndarray:
            start = rng.integers(max(0, samples.lengths[index] - length) + 1)
            return samples.get_values(index)[start : start + length]

        edges = np.empty((len(lengths), len(indices), math.comb(len(regions), 2)), np.float32)
        for rows, length in zip(edges, lengths, strict=True):
            segments = [draw_segment(index, length) for index in indices]
            np.concatenate(list(_iter_edges(segments, regions, samples.kind)), out=rows)
        template = edges[-1].mean(axis=0)
        orders = _list_edge_orders(regions, samples.space.size)
        scores = np.empty((len(lengths), len(indices), len(orders)))
        for subject in set(subjects):  # against the other subjects alone, as a new subject is
            is_own = subjects == subject
            others = len(indices) * template - edges[-1, is_own].sum(axis=0)
            scores[:, is_own] = edges[:, is_own] @ _compute_score_weights(others, orders)
        thresholds = np.array([_fit_thresholds(rows, len(set(subjects))) for rows in scores])
        return cls(regions, template.astype(np.float16), lengths, thresholds)

    def find_novel_samples(self, samples: SampleSet, indices: np.ndarray) -> np.ndarray:
        """Return whether each of these aligned samples is unlike the training data."""
        if not len(indices):
            return np.zeros(0, bool)
        orders = _list_edge_orders(self.regions, samples.space.size)
        weights = _compute_score_weights(self.template.astype(np.float32), orders)
        # Longer samples have no threshold, so their segments' scores are averaged.
        lengths = samples.lengths[indices].clip(max=self.lengths[-1])
        counts = (samples.lengths[indices] // lengths).clip(max=MAX_SEGMENTS)
        segments = [
            part[:length]
            for index, length, count in zip(indices, lengths, counts, strict=True)
            for part in np.array_split(samples.get_values(index), count)
        ]
        batches = _iter_edges(segments, self.regions, samples.kind)
        # Unlike `@`, einsum starts no BLAS threads, which would compete with those of the batches.
        segment_scores = np.hstack([np.einsum("se,be->sb", weights.T, edges) for edges in batches])
        scores = np.add.reduceat(segment_scores, counts.cumsum() - counts, axis=1) / counts
        thresholds = [
            np.interp(np.log(lengths), np.log(self.lengths), row) for row in self.thresholds.T
        ]
        return (scores < thresholds).any(axis=0)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as tensors."""
        return {name: torch.from_numpy(array) for name, array in vars(self).items()}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(**{name: tensor.cpu().numpy() for name, tensor in saved.items()})


def _select_samples(samples: SampleSet, indices: np.ndarray) -> np.ndarray:
    """Return at most `MAX_TRAINING_SAMPLES` of `indices`, with rare classes represented."""
    if len(indices) <= MAX_TRAINING_SAMPLES:
        return indices
    strata = samples.get_strata(indices)
    _, classes, counts = np.unique(strata, return_inverse=True, return_counts=True)
    probabilities = 1 / (counts[classes] * len(counts))
    return np.random.default_rng(0).choice(indices, MAX_TRAINING_SAMPLES, False, probabilities)


def _select_lengths(sample_lengths: np.ndarray, kind: Kind, window: int | None) -> np.ndarray:
    """Return lengths from the shortest that can be scored to the median of `sample_lengths`."""
    longest = int(np.median(sample_lengths))
    shortest = min(longest, max(MIN_FRAMES, (window or 0) // 2)) if kind == "series" else longest
    count = 1 + int(np.ceil(np.log(longest / shortest) / np.log(LENGTH_RATIO)))
    return np.geomspace(shortest, longest, count).round().astype(int)


def _list_region_orders(region_count: int) -> list[np.ndarray]:
    """Return the reversed order, and swapped hemispheres as blocks and as alternating regions."""
    order = np.arange(region_count)
    swaps = [] if region_count % 2 else [np.roll(order, region_count // 2), order ^ 1]
    return [order[::-1], *swaps]


def _select_regions(region_count: int) -> np.ndarray:
    """Return at most `MAX_REGIONS` indices: random ones, with their images in the other orders."""
    regions = np.random.default_rng(0).permutation(region_count)[:, None]
    for order in _list_region_orders(region_count):
        regions = np.hstack([regions, order[regions]])
    return np.sort(list(dict.fromkeys(regions.ravel().tolist()))[:MAX_REGIONS])


def _list_edge_orders(regions: np.ndarray, region_count: int) -> np.ndarray:
    """Return the edge permutations of the given order and each other order, (orders, edges)."""
    positions = np.arange(len(regions))
    rows, columns = np.triu_indices(len(regions), 1)
    edge_indices = np.zeros((len(regions), len(regions)), int)
    edge_indices[rows, columns] = edge_indices[columns, rows] = np.arange(len(rows))
    edge_orders = [np.arange(len(rows))]
    for order in _list_region_orders(region_count):
        images = order[regions]  # a region whose image is not compared keeps its position
        moved = np.where(np.isin(images, regions), regions.searchsorted(images), positions)
        edge_orders.append(edge_indices[moved[rows], moved[columns]])
    return np.array(edge_orders)


def _iter_edges(
    segments: list[np.ndarray], regions: np.ndarray, kind: Kind
) -> Iterator[np.ndarray]:
    """Yield `_compute_edges` of consecutive batches of `segments`."""
    batch_size = max(1, MAX_BATCH_ROWS // max(MAX_REGIONS, *map(len, segments)))
    compute_edges = partial(_compute_edges, regions=regions, kind=kind)
    return iter_in_threads(compute_edges, batched(segments, batch_size))


def _compute_edges(segments: Sequence[np.ndarray], regions: np.ndarray, kind: Kind) -> np.ndarray:
    """Return connectivity as centred unit vectors, (segments, edges); 0 for missing `regions`."""
    if kind == "series":
        selected = (segment.take(regions, axis=1).astype(float) for segment in segments)
        centered = [torch.from_numpy(series - series.mean(axis=0)) for series in selected]
        values = pad_sequence(centered, batch_first=True)  # zero frames change no correlation
        values /= values.square().sum(dim=1, keepdim=True).sqrt().clamp(min=1e-300)
    else:
        matrix_indices = np.ix_(regions, regions)
        values = torch.from_numpy(np.array([matrix[matrix_indices] for matrix in segments], float))
        values.diagonal(dim1=1, dim2=2).zero_()
    is_present = values.any(dim=1)
    region_counts = is_present.sum(dim=1)
    # The matrix square root reduces the global signal and other strong components, which vary
    # most between scans. The smallest eigenvalue replaces the unknown diagonal of supplied ones.
    if kind == "series" and values.shape[1] <= region_counts.min():
        eigenvalues, eigenvectors = torch.linalg.eigh(values @ values.mT)  # singular: the same root
        factor = values.mT @ (eigenvectors * eigenvalues.clamp(min=1e-12)[:, None] ** -0.25)
    else:
        matrices = values.mT @ values if kind == "series" else values
        matrices.diagonal(dim1=1, dim2=2).zero_()
        eigenvalues, eigenvectors = torch.linalg.eigh(matrices)
        factor = eigenvectors * (eigenvalues - eigenvalues[:, :1])[:, None] ** 0.25
    factor = factor.float() * is_present[:, :, None]
    upper = np.flatnonzero(~np.tri(len(regions), dtype=bool))
    # NumPy gathers several times as fast as torch.
    edges = torch.from_numpy((factor @ factor.mT).flatten(1).numpy().take(upper, axis=1))
    edge_counts = region_counts * (region_counts - 1) // 2
    edges -= (edges.sum(dim=1) / edge_counts.clamp(min=1))[:, None]
    if not is_present.all():
        edges *= (is_present[:, None] & is_present[:, :, None]).flatten(1)[:, upper]
    return normalize(edges).numpy()


def _compute_score_weights(template: np.ndarray, edge_orders: np.ndarray) -> np.ndarray:
    """Return weights (edges, scores): of the similarity, and its excess over other orders'."""
    weights = _normalize(template)[edge_orders]
    weights[1:] = weights[0] - weights[1:]
    return weights.T


def _fit_thresholds(scores: np.ndarray, subject_count: int) -> np.ndarray:
    """Return a lower prediction limit for each column of `scores`, (samples, scores)."""
    from scipy.special import stdtrit

    median = np.median(scores, axis=0)
    # The scores are skewed, so only their lower half estimates the scale.
    scale = np.sqrt(2 * np.mean(np.minimum(scores - median, 0) ** 2, axis=0))
    quantile = stdtrit(min(subject_count - 1, len(scores) // 2), TAIL_PROBABILITY)
    limits = median + quantile * scale * np.sqrt(1 + 1 / subject_count)
    # Another site may be below the limits, so a novel sample must also be nearer to no similarity
    # than to the training samples', or more similar in another order.
    ceilings = np.zeros_like(limits)
    ceilings[0] = max(0, median[0] / 2)
    return np.minimum(limits, ceilings) - 1e-4  # rounding must not mark a score equal to its limit


def _normalize(values: np.ndarray) -> np.ndarray:
    """Scale a vector, or each column of a matrix, to unit norm; zeros stay zeros."""
    norms = np.linalg.norm(values, axis=0)
    return values / np.where(norms > 0, norms, 1)
