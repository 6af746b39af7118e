"""Read where an atlas's regions are, from a NIfTI atlas, a CIFTI label file or a table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.errors import InputError, convert_parse_errors, require
from brain_decoding.readers import cifti, gifti, parcels
from brain_decoding.readers.atlas_volume import AtlasVolume, compute_centroid, read_atlas_volume
from brain_decoding.readers.conventions import PAIR_SUFFIXES
from brain_decoding.readers.coordinates import Axes, convert_to_ras, get_space_code, is_named_mni
from brain_decoding.readers.options import ATLAS_SUFFIXES
from brain_decoding.readers.region_table import check_network_order, read_region_table

type Overlap = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The intersections (regions, other regions), and the sizes of each side's regions, in one unit."""


@dataclass(frozen=True)
class RegionLocations:
    """The locations of a model's regions, in the model's order.

    Attributes:
        path: The file, for messages.
        centroids: RAS millimetres, (regions, 3); NaN for an empty map. None for a CIFTI file.
        is_mni: Whether the file states that they are in MNI space.
        volume: The NIfTI atlas.
        structures: Of a CIFTI file, each structure's grid description and its sparse membership
            matrix (regions, vertices or voxels).
    """

    path: Path
    centroids: np.ndarray | None
    is_mni: bool = False
    volume: AtlasVolume | None = None
    structures: dict[str, tuple[str, Any]] | None = None

    def compute_overlap(self, other: "RegionLocations") -> Overlap | None:
        """Return the overlap with `other`'s regions; None unless both are images of one type."""
        if self.volume and other.volume:
            volumes = self.volume, other.volume
            require(
                all(get_space_code(volume.image) for volume in volumes)
                or np.allclose(self.volume.image.affine, other.volume.image.affine),
                f"{self.path} and {other.path} are on different grids, and one has neither a qform "
                "nor an sform to align them by. Restore that header, or use files on one grid.",
            )
            return _intersect_volumes(*volumes)
        if not (self.structures and other.structures):
            return None
        sizes, other_sizes = (
            np.sum([matrix.sum(axis=1) for _, matrix in structures.values()], axis=0)
            for structures in (self.structures, other.structures)
        )
        intersections = np.zeros((len(sizes), len(other_sizes)))
        for name in self.structures.keys() & other.structures.keys():
            (grid, matrix), (other_grid, other_matrix) = (
                self.structures[name],
                other.structures[name],
            )
            require(
                grid == other_grid,
                f"{self.path}: its {name} has {grid}, but that of {other.path} has {other_grid}. "
                "Use the atlases' versions on one mesh.",
            )
            intersections += (matrix @ other_matrix.T).toarray()
        return intersections, sizes, other_sizes


def read_region_locations(
    path: Path,
    space: FeatureSpace,
    options: tuple[str, str],
    axes: Axes | None = None,
    map_number: int | None = None,
) -> RegionLocations:
    """Read the locations of the regions of `space`.

    Args:
        path: A NIfTI label image or probabilistic atlas, a dlabel file or a table of coordinates.
        space: The regions, which are matched by name, by id or else in the file's order.
        options: The parameters that give `path` and `axes`, for messages.
        axes: The orientation of a table; None infers RAS from its headers or names.
        map_number: The map of a dlabel file that has several, from 1.
    """
    (option, axes_option), name = options, path.name.lower()
    require(path.is_file(), f"`{option}` {path}: no such file. Check the path.")
    require(
        not name.endswith(gifti.ATLAS_SUFFIXES),
        f"{path} holds one hemisphere's labels. Set `{option}` to a .dlabel.nii file, or to a "
        "table with the columns x, y and z.",
    )
    if name.endswith(".dlabel.nii"):
        structures = _read_structures(path, space, option, map_number)
        return RegionLocations(path, None, structures=structures)
    if name.endswith((*ATLAS_SUFFIXES, *PAIR_SUFFIXES)):
        volume = read_atlas_volume(path, space, option)
        centroids = [compute_centroid(core, False) for core in volume.list_core_points()]
        return RegionLocations(path, np.array(centroids), bool(is_named_mni([path.name])), volume)
    table = read_region_table(path, space, option)
    if table.points is None:
        raise InputError(f"`{option}` {path} has no coordinates. Add the columns x, y and z.")
    names = table.names or [""] * space.size
    points = convert_to_ras(path, table.points, names, axes or table.axes, axes_option)
    require(
        points is not None,
        f"`{option}` {path} does not give the orientation of its axes. Set `{axes_option}` to RAS "
        "if x increases to the right and y to the front, as in MNI space, or to LPS for the "
        "opposite, as AFNI writes them.",
    )
    return RegionLocations(path, points, bool(table.is_mni))


def _intersect_volumes(first: AtlasVolume, second: AtlasVolume) -> Overlap:
    """Resample the coarser atlas to the finer one's grid, by nearest neighbours."""
    from nibabel.affines import apply_affine

    affine = np.linalg.solve(second.image.affine, first.image.affine)
    if (voxel_ratio := abs(np.linalg.det(affine))) > 1 + 1e-6:
        intersections, second_sizes, first_sizes = _intersect_volumes(second, first)
        return intersections.T, first_sizes, second_sizes
    voxels, shape = np.unique(first.weights.indices), second.image.shape[:3]
    indices = np.transpose(np.unravel_index(voxels, first.image.shape[:3]))
    nearest = np.floor(apply_affine(affine, indices) + 0.5).astype(int)
    is_inside = ((nearest >= 0) & (nearest < shape)).all(axis=1)
    resampled = second.weights.tocsc()[:, np.ravel_multi_index(nearest[is_inside].T, shape)]
    intersections = (first.weights.tocsc()[:, voxels[is_inside]] @ resampled.T).toarray()
    return intersections, first.weights.sum(axis=1), second.weights.sum(axis=1) / voxel_ratio


def _read_structures(
    path: Path, space: FeatureSpace, option: str, map_number: int | None
) -> dict[str, tuple[str, Any]]:
    with convert_parse_errors(path, "CIFTI label file"):
        labels, names, index_map = cifti.read_dlabel(path, map_number)
        ids, grids = parcels.extract_region_ids(path, labels), cifti.collect_grids(index_map)
        region_names = [names[region_id] for region_id in ids.tolist()]
    check_network_order(path, region_names[0], space)
    rows = list(range(len(ids)))
    if space.has_text_names and region_names != space.names:
        indices = {name: index for index, name in enumerate(region_names)}
        rows = [indices[name] for name in space.names or () if name in indices]
    require(
        len(rows) == space.size,
        f"{path}: found {len(rows)} labels for the model's {space.size} regions. Set `{option}` to "
        "the file that the scans were parcellated with.",
    )
    structures = {}
    for name, (description, size, columns, grid_indices) in grids.items():
        parcels.check_image_size(path, 1, size)
        grid_labels = np.zeros(size, np.int64)
        grid_labels[grid_indices] = labels[columns]
        structures[name] = description, parcels.build_label_weights(grid_labels, ids).tocsr()[rows]
    return structures
