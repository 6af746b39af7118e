"""A NIfTI atlas, as the source of regions' coordinates and overlaps, and the grid of maps."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers import parcels
from brain_decoding.readers.coordinates import get_space_code
from brain_decoding.readers.nifti import open_image
from brain_decoding.readers.region_table import check_network_order, get_region_ids
from brain_decoding.readers.scan import MAX_REGIONS, check_unpacked

MIN_CORE_WEIGHT = 0.5
"""The voxels that locate a probabilistic map have at least this fraction of its peak."""


@dataclass(frozen=True)
class AtlasVolume:
    """A label image or a probabilistic atlas.

    Attributes:
        image: The file's image. Only its header, shape and affine are used.
        weights: A CSR array (regions, voxels) in C order. Each nonempty row's maximum is 1.
        ids: Each region's label, or None for a probabilistic atlas.
    """

    image: Any
    weights: Any
    ids: list[int] | None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read a 3D label image, in ascending order of labels, or a 4D image of maps."""
        with open_image(path, "NIfTI label image or probabilistic atlas") as image:
            map_count = math.prod(image.shape[3:])
            parcels.check_image_size(path, map_count, math.prod(image.shape[:3]))
            if map_count > 1:
                return cls(image, _read_maps(path, image), None)
            labels = np.nan_to_num(image.get_fdata(caching="unchanged")).round(3).ravel()
        ids = parcels.extract_region_ids(path, labels)
        return cls(image, parcels.build_label_weights(labels, ids).tocsr(), ids.tolist())

    def list_core_points(self) -> list[np.ndarray]:
        """Return the coordinates of each region's voxels above `MIN_CORE_WEIGHT`, (voxels, 3)."""
        from nibabel.affines import apply_affine

        rows = (self.weights[[index]] for index in range(self.weights.shape[0]))
        cores = (row.indices[row.data >= MIN_CORE_WEIGHT] for row in rows)
        if self.ids is None:
            cores = (self._select_largest_cluster(voxels) for voxels in cores)
        indices = (np.transpose(np.unravel_index(core, self.image.shape[:3])) for core in cores)
        return [apply_affine(self.image.affine, voxels) for voxels in indices]

    def create_image(self, values: np.ndarray) -> Any:
        """Return a NIfTI image of the sum of the regions' weights times `values` (regions,)."""
        from nibabel import Nifti1Image

        voxels = (values @ self.weights).astype(np.float32).reshape(self.image.shape[:3])
        image = Nifti1Image(voxels, self.image.affine)
        image.set_sform(self.image.affine, get_space_code(self.image) or "aligned")
        return image

    def _select_largest_cluster(self, voxels: np.ndarray) -> np.ndarray:
        """The centroid of a whole network would lie between its parts."""
        from scipy.ndimage import label

        mask = np.zeros(self.image.shape[:3], bool)
        mask.flat[voxels] = True
        clusters = label(mask)[0].flat[voxels]
        return voxels[clusters == np.bincount(clusters, minlength=1).argmax()]


def read_atlas_volume(path: Path, space: FeatureSpace, option: str) -> AtlasVolume:
    """Read the atlas that the parameter `option` names, with its regions in the order of `space`.

    Regions are matched by id, or else in the order of the labels or maps.
    """
    volume = AtlasVolume.from_file(path)
    remedy = f"Set `{option}` to the image that the scans were parcellated with."
    require(
        volume.weights.shape[0] == space.size,
        f"{path}: found {volume.weights.shape[0]} {'labels' if volume.ids else 'maps'}, but the "
        f"model has {space.size} regions. {remedy}",
    )
    require(volume.weights.nnz, f"{path}: all its maps are zero. {remedy}")
    check_network_order(path, path.name, space)
    if not (volume.ids and (expected_ids := get_region_ids(space))):
        return volume
    missing = format_truncated_list(sorted(set(expected_ids) - set(volume.ids)))
    require(
        set(expected_ids) == set(volume.ids), f"{path} lacks the model's label {missing}. {remedy}"
    )
    rows = np.searchsorted(volume.ids, expected_ids)
    return replace(volume, weights=volume.weights[rows], ids=expected_ids)


def compute_centroid(points: np.ndarray, is_mni: bool) -> np.ndarray:
    """Return the mean of `points` (voxels, 3), or NaN if there are none.

    In MNI space, where the midline is known, a bilateral region is mirrored to the left.
    """
    if not len(points):
        return np.full(3, np.nan)
    centroid = points.mean(axis=0)
    if is_mni and 0.25 <= (points[:, 0] > 0).mean() <= 0.75:
        centroid[0] = -np.abs(points[:, 0]).mean()
    return centroid


def _read_maps(path: Path, image: Any) -> Any:
    """Read magnitudes relative to each map's peak, as a component's sign and unit are arbitrary."""
    from scipy.sparse import csr_array, vstack

    require(
        image.ndim == 4 and image.shape[3] <= MAX_REGIONS,
        f"{path}: found the shape {image.shape}. Use a label image, or a 4D image of at "
        f"most {MAX_REGIONS} maps.",
    )
    rows, byte_count = [], 0
    for index in range(image.shape[3]):  # all maps can be many GiB as a dense array
        values = np.asarray(image.dataobj[..., index], np.float32).reshape(1, -1)
        magnitudes = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
        rows.append(csr_array(magnitudes / (magnitudes.max() or 1)))
        byte_count += rows[-1].data.nbytes + rows[-1].indices.nbytes
        check_unpacked(path, byte_count)
    return vstack(rows, "csr")
