"""The locations of voxels and grayordinates, in plain values that a checkpoint can hold.

A geometry is a dictionary with these keys:

- `structures`: the parts of the mask, in column order. Each has a `name`, which is `VOLUME` or a
  CIFTI structure; a `vertex_count`, which is None for voxels; and its compressed `bits`.
- `shape` and `affine`: the voxel grid; None if there are only surfaces.
- `template`: the space that the file names state, or None.

Within a structure, columns are in ascending order of vertex or of C-order voxel index. For a
volume, that is the order of `array[mask]` and of nilearn's maskers.
"""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Any

import numpy as np

type Geometry = dict[str, Any]

VOLUME = "volume"
"""The name of a NIfTI mask's only structure."""
VOXEL_TOLERANCE = 0.01
"""In voxels. Headers store affines in single precision."""


def encode_structure(name: str, indices: np.ndarray, vertex_count: int | None) -> dict[str, Any]:
    """Return an element of `structures` for the vertices or flat voxel `indices`."""
    is_selected = np.zeros(indices.max() + 1, bool)
    is_selected[indices] = True
    bits = b64encode(zlib.compress(np.packbits(is_selected).tobytes())).decode()
    return {"name": name, "vertex_count": vertex_count, "bits": bits}


def iter_structures(geometry: Geometry) -> Iterator[tuple[str, np.ndarray, int | None]]:
    """Yield each structure's name, its vertices or flat voxel indices, and its `vertex_count`."""
    for structure in geometry["structures"]:
        packed = np.frombuffer(zlib.decompress(b64decode(structure["bits"])), np.uint8)
        yield structure["name"], np.flatnonzero(np.unpackbits(packed)), structure["vertex_count"]


def is_volume(geometry: Geometry) -> bool:
    """Return whether the columns are voxels of a NIfTI image, and not CIFTI grayordinates."""
    return geometry["structures"][0]["name"] == VOLUME


def describe_geometry(geometry: Geometry) -> str:
    """Return the number of columns with their grid or structures, for messages."""
    count = sum(len(indices) for _, indices, _ in iter_structures(geometry))
    suffix = f" in {geometry['template']}" if geometry["template"] else ""
    if not is_volume(geometry):
        return f"{count} grayordinates of {len(geometry['structures'])} structures{suffix}"
    shape = " x ".join(map(str, geometry["shape"]))
    sizes = np.linalg.norm(np.array(geometry["affine"])[:3, :3], axis=0)
    size_text = " x ".join(f"{size:.3g}" for size in sizes)
    return f"{count} voxels of {size_text} mm on a {shape} grid{suffix}"


def match_geometry(geometry: Geometry, expected: Geometry) -> list[int] | None:
    """Return the column in `geometry` of each `expected` column; None if their locations differ.

    Voxels are compared by their coordinates, so a flipped or cropped grid matches.
    """
    templates = {str(item["template"]).lower() for item in (geometry, expected) if item["template"]}
    structures, offset = {}, 0
    for name, indices, vertex_count in iter_structures(geometry):
        structures[name] = indices, vertex_count, offset
        offset += len(indices)
    order: list[int] = []
    for name, expected_indices, expected_vertex_count in iter_structures(expected):
        if name not in structures:
            return None
        indices, vertex_count, start = structures[name]
        if vertex_count != expected_vertex_count:
            return None
        if vertex_count is None:
            indices = _convert_voxel_indices(indices, geometry, expected)
        if not np.array_equal(np.sort(indices), expected_indices):
            return None
        order += (start + indices.argsort()).tolist()
    return order if len(order) == offset and len(templates) < 2 else None


def _convert_voxel_indices(indices: np.ndarray, source: Geometry, target: Geometry) -> np.ndarray:
    """Return flat indices on the grid of `target`; -1 where no voxel has the same centre."""
    transform = np.linalg.solve(target["affine"], source["affine"])
    voxels = transform[:3, :3] @ np.unravel_index(indices, source["shape"]) + transform[:3, 3:]
    nearest = voxels.round().astype(int)
    is_inside = (nearest >= 0) & (nearest < np.array(target["shape"])[:, None])
    is_match = (is_inside & (np.abs(voxels - nearest) < VOXEL_TOLERANCE)).all(axis=0)
    return np.where(is_match, np.ravel_multi_index(tuple(nearest), target["shape"], "clip"), -1)
