"""The simulator's voxel mask, and spatially smooth maps within it."""

import numpy as np

from brain_decoding.core.geometry import VOLUME, Geometry, encode_structure

VOXEL_SIZE_MM = 2.0
AXIS_RATIOS = np.array([0.8, 1.0, 0.7])
"""The mask's width, length and height relative to each other, as in a brain."""
SMOOTHING_SIGMA_VOXELS = 1.0
RESPONSIVE_FRACTION = 0.25
"""Of the voxels. They form one posterior cluster."""
REFERENCE_VOXEL_COUNT, AMPLITUDE_EXPONENT = 130, -0.34
"""More voxels respond more weakly, so that the difficulty depends little on their number."""


class VoxelGrid:
    """An ellipsoid of exactly `voxel_count` voxels, centred on the origin.

    Attributes:
        mask: Whether each voxel of the grid is a feature.
        geometry: As in `FeatureSpace`.
        response_weights: The relative amplitude of each voxel's task response, (voxels,).
    """

    def __init__(self, voxel_count: int):
        radii = AXIS_RATIOS * np.cbrt(voxel_count / (4 / 3 * np.pi * AXIS_RATIOS.prod()))
        center = np.ceil(radii).astype(int) + 1
        shape = 2 * center + 1
        offsets = np.indices(shape).reshape(3, -1).T - center
        distances = ((offsets / radii) ** 2).sum(axis=1)
        indices = np.sort(np.argsort(distances, kind="stable")[:voxel_count])
        self.mask = np.isin(np.arange(shape.prod()), indices).reshape(shape)
        affine = np.diag([VOXEL_SIZE_MM] * 3 + [1])
        affine[:3, 3] = -VOXEL_SIZE_MM * center
        self.geometry: Geometry = {
            "structures": [encode_structure(VOLUME, indices, None)],
            "shape": shape.tolist(),
            "affine": affine.tolist(),
            "template": None,
        }
        focus_distances = ((offsets[indices] - radii * [0, -0.5, 0]) ** 2).sum(axis=1)
        ranks = focus_distances.argsort(kind="stable").argsort()
        amplitude = (voxel_count / REFERENCE_VOXEL_COUNT) ** AMPLITUDE_EXPONENT
        self.response_weights = np.float32(amplitude) * (ranks < RESPONSIVE_FRACTION * voxel_count)

    def draw_maps(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw smooth Gaussian random fields of unit variance, (count, voxels)."""
        from scipy.ndimage import gaussian_filter

        def smooth_volume(volume: np.ndarray) -> np.ndarray:
            return gaussian_filter(volume, SMOOTHING_SIGMA_VOXELS, mode="wrap", truncate=2)

        impulse = np.zeros(self.mask.shape, np.float32)
        impulse[0, 0, 0] = 1
        scale = np.linalg.norm(smooth_volume(impulse))
        maps = np.empty((count, self.mask.sum()), np.float32)
        for row in maps:
            row[:] = smooth_volume(rng.standard_normal(self.mask.shape, np.float32))[self.mask]
        maps /= scale
        return maps
