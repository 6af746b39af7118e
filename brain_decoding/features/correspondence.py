"""The correspondence between two atlases: a non-negative matrix (target, source regions).

A row of zeros is a target region without a counterpart, and a column of zeros a source region.
Coordinates are RAS millimetres, (regions, 3).
"""

import numpy as np
import torch
from torch import Tensor

from brain_decoding.readers.coordinates import MIN_BRAIN_LENGTH

MIN_OVERLAP_FRACTION, MIN_CONTAINED_FRACTION = 0.2, 0.5
"""A target region has a counterpart if source regions cover the first fraction of it, or if it
contains the second fraction of one, which may be a small sphere."""
SAME_CENTROID_FRACTION = 0.2
"""Of the spacing. Centroids of one atlas differ less between resolutions and templates."""
MAX_SCALE = 1.5
"""Extents that differ by a larger factor are not those of two whole brains."""
MAX_DISTANCE_RATIO = 0.85
"""Coordinates fit clearly better if `measure_distance` falls below this fraction."""
DISTANCE_SCALES = (10, 20, 40)
"""In mm: the decays with distance that any connectivity has, in every orientation."""


def match_overlaps(
    intersections: np.ndarray, target_sizes: np.ndarray, source_sizes: np.ndarray
) -> np.ndarray:
    """Return the correspondence of regions with these `intersections` (target, source)."""
    is_target = intersections.sum(axis=1) > MIN_OVERLAP_FRACTION * target_sizes
    is_target |= (intersections > MIN_CONTAINED_FRACTION * source_sizes).any(axis=1)
    matched = intersections * is_target[:, None]
    # Otherwise a marginal overlap would receive all of a source region's weights.
    is_source = matched.sum(axis=0) > MIN_OVERLAP_FRACTION * source_sizes
    is_source |= (matched > MIN_OVERLAP_FRACTION * target_sizes[:, None]).any(axis=0)
    return matched * is_source


def match_centroids(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Return a truncated Gaussian kernel whose deviation is half the coarser atlas's spacing.

    If the target's centroids coincide with source centroids, they are matched one to one.
    """
    distances = _compute_distances(target, source)
    target_spacing, source_spacing = _measure_spacing(target), _measure_spacing(source)
    is_same = distances <= SAME_CENTROID_FRACTION * source_spacing
    if is_same.any(axis=1).all():
        return (distances == distances.min(axis=1, keepdims=True)).astype(float)
    kernel = np.exp(-2 * (distances / max(target_spacing, source_spacing)) ** 2)
    return kernel * (distances <= max(target_spacing, 1.5 * source_spacing))


def register_centroids(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Shift and scale `target` onto the extent of `source`, if both are brains in different spaces.

    Atlases differ in how far down they reach, so heights are aligned at the top alone. If that
    does not fit clearly better, `target` itself is returned.
    """
    (low, high), (source_low, source_high) = (
        (np.nanmin(points, axis=0), np.nanmax(points, axis=0)) for points in (target, source)
    )
    extents = np.array([high - low, source_high - source_low])[:, :2]
    is_comparable = (extents.max(axis=0) < MAX_SCALE * extents.min(axis=0)).all()
    if extents[:, 1].min() < MIN_BRAIN_LENGTH or not is_comparable:
        return target
    scales = extents[1] / extents[0]
    registered = (target - high) * np.append(scales, scales.mean()) + source_high
    return registered if fits_better(registered, target, source) else target


def fits_better(first: np.ndarray, second: np.ndarray, source: np.ndarray) -> bool:
    """Return whether `first` lies clearly nearer to `source` than `second` does."""
    return measure_distance(first, source) < MAX_DISTANCE_RATIO * measure_distance(second, source)


def measure_distance(target: np.ndarray, source: np.ndarray) -> float:
    """Return the mean distance from a centroid to the other atlas's nearest, in both directions."""
    distances = _compute_distances(target, source)
    nearest = np.concatenate([distances.min(axis=0), distances.min(axis=1)])
    return float(nearest[np.isfinite(nearest)].mean())


def correlate_connectivity(
    target: np.ndarray, target_edges: np.ndarray, source: np.ndarray, source_edges: np.ndarray
) -> float:
    """Correlate the target's connectivity with the source's, resampled to the target's centroids.

    The dependence on distance, also to the mirror image, is removed from both.

    Args:
        target: The target's centroids.
        target_edges: The upper triangle of their mean connectivity, (edges,).
        source: The source's centroids.
        source_edges: Likewise.

    Returns:
        The partial correlation; 0 if too few regions correspond.
    """
    from scipy.spatial.distance import squareform

    kernel = match_centroids(target, source)
    upper = np.triu_indices(len(target), 1)
    sums = (kernel @ squareform(source_edges.astype(float)) @ kernel.T)[upper]
    totals = (kernel @ (1 - np.eye(len(source))) @ kernel.T)[upper]
    if (is_known := totals > 0).sum() < len(totals) / 4:
        return 0.0
    mirrored = target * (-1, 1, 1) + (2 * np.nanmean(target[:, 0]), 0, 0)
    distances = [_compute_distances(target, other)[upper][is_known] for other in (target, mirrored)]
    decays = [np.exp(-each / scale) for each in distances for scale in DISTANCE_SCALES]
    design = np.column_stack([np.ones(is_known.sum()), *decays])
    values = np.column_stack([target_edges[is_known], sums[is_known] / totals[is_known]])
    first, second = (values - design @ np.linalg.lstsq(design, values)[0]).T
    return float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12))


def resample_parameter(
    source: Tensor, initial: Tensor, correspondence: np.ndarray, axis: int, role: str
) -> Tensor:
    """Resample the regions of a parameter, which are the first entries of `axis`.

    Args:
        source: The trained parameter.
        initial: The target's untrained one, which regions without a counterpart keep.
        correspondence: (target regions, source regions).
        axis: The axis that is indexed by region. Its further entries are copied.
        role: An `embedding` becomes the weighted mean of the source regions' vectors. `weights`
            are summed over regions, so each source region's are divided among its target regions,
            and scaled up to replace the source regions that have none.
    """
    matrix = torch.from_numpy(correspondence).double()
    target_count, source_count = matrix.shape
    totals = matrix.sum(dim=1 if role == "embedding" else 0, keepdim=True)
    gain = 1 if role == "embedding" else source_count / int(totals.count_nonzero())
    matrix = gain * matrix / totals.where(totals > 0, 1)
    source, initial = source.movedim(axis, -1), initial.movedim(axis, -1)
    resampled = (source[..., :source_count].double() @ matrix.T).to(source.dtype)
    regions = resampled.where(matrix.any(dim=1), initial[..., :target_count])
    return torch.cat([regions, source[..., source_count:]], dim=-1).movedim(-1, axis)


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """An empty map, whose centroid is NaN, is infinitely far from every region."""
    from scipy.spatial.distance import cdist

    distances = cdist(first, second)
    return np.where(np.isnan(distances), np.inf, distances)


def _measure_spacing(points: np.ndarray) -> float:
    """Return the median distance from a centroid to the nearest other one."""
    distances = _compute_distances(points, points)
    return float(np.median(distances.min(axis=1, initial=np.inf, where=distances > 0)))
