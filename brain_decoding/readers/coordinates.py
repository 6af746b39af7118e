"""The orientation of region coordinates, and the evidence that they are in MNI space."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from brain_decoding.errors import require
from brain_decoding.readers.conventions import parse_name

Axes = Literal["RAS", "LPS"]

HEMISPHERE_PATTERN = re.compile(r"(?:^|[_ -])(LH|RH|left|right)(?:[_ -]|$)", re.IGNORECASE)
BRAIN_BOUNDS = np.array([[-75, -110, -75], [75, 76, 88]])
"""The bounding box of the MNI brain, in RAS mm."""
MIN_BRAIN_LENGTH, MAX_BRAIN_LENGTH = 110, 200
"""The anterior-posterior extent of a whole brain's regions, in mm."""
MNI_NAME_PATTERN = re.compile(r"(?:(?<![a-z])|(?<=fsl))(?:mni|icbm)(?!infant|pediatric)", re.I)
NATIVE_NAME_PATTERN = re.compile(r"native|mni(?:152)?[_-]?(?:to|2(?!mm))[_-]?[a-z]", re.I)
"""Matches an atlas that was transformed out of MNI space, such as aal_mni2func."""
MNI_HEADER_CODE, TALAIRACH_HEADER_CODE = 4, 3
MNI_GRIDS = np.array(
    [
        [[-90, -126, -72], [90, 90, 108]],  # FSL, SPM's templates and MNI152NLin6Asym
        [[-96, -132, -78], [96, 96, 114]],  # 2009c
        [[-98, -134, -72], [98, 98, 116]],  # 2009a and b
        [[-78, -112, -70], [78, 76, 85]],  # SPM's normalised images
    ]
)
"""The bounding boxes of the voxel centres of the standard templates, in RAS mm."""
MNI_EXTENT = np.array([-71, -105, 71, 71, 80])
"""The left, posterior, right, anterior and superior limits of the MNI cortex, in RAS mm."""
GRID_TOLERANCE, EXTENT_TOLERANCE = 3, 7
"""In mm. A grid's bounds vary with its resolution, and an atlas's with its mask."""
CENTROID_DEPTH = 9
"""How far the outermost centroids of a whole-brain atlas lie inside `MNI_EXTENT`, in mm."""


def convert_to_ras(
    path: Path, points: np.ndarray, names: list[str], axes: Axes | None, option: str
) -> np.ndarray | None:
    """Convert a table's coordinates to RAS.

    The values cannot show the orientation: under a scanner's origin, a brain fits the bounds best
    when reversed. Names with a hemisphere can, as RAS and LPS also differ in x.

    Args:
        path: The table, for messages.
        points: Its coordinates in mm, (regions, 3).
        names: The regions' names.
        axes: The orientation, if known.
        option: The parameter that states the orientation, for messages.

    Returns:
        The coordinates (regions, 3), or None if the orientation is unknown.
    """
    hemispheres = _parse_hemispheres(names)
    if not axes and not hemispheres.any():
        return None
    is_whole_brain = MIN_BRAIN_LENGTH <= np.ptp(points[:, 1]) <= MAX_BRAIN_LENGTH
    are_indices = (points >= 0).all() and not (axes and is_whole_brain)
    points = points * (-1, -1, 1) if axes == "LPS" else points
    is_outside = is_outside_brain(points).any(axis=0)
    require(
        10 < np.ptp(points, axis=0).max() <= MAX_BRAIN_LENGTH
        and not (are_indices and is_outside.any()),
        f"{path}: read as {axes or 'RAS'}, its coordinates do not lie in a brain. Give "
        "millimetres, not voxel indices.",
    )
    midline = (points[:, 0].min() + points[:, 0].max()) / 2 if is_outside[0] else 0
    require(
        hemispheres @ np.sign(points[:, 0] - midline) >= 0,
        f"{path}: read as {axes or 'RAS'}, regions named left lie on the right. Check "
        f"`{option}`, or change the sign of x.",
    )
    return points


def is_named_mni(file_names: Iterable[str]) -> bool | None:
    """Return whether all names that state a space state an adult MNI template; None if none do."""
    verdicts = []
    for name in file_names:
        entities = parse_name(name).entities
        space = entities.get("space") or entities.get("tpl")
        if space:
            verdicts.append(bool(MNI_NAME_PATTERN.match(space)))
        elif NATIVE_NAME_PATTERN.search(name):
            verdicts.append(False)
        elif "sub" not in entities and MNI_NAME_PATTERN.search(name):  # not a subject MNI01
            verdicts.append(True)
    return all(verdicts) if verdicts else None


def has_mni_geometry(image: Any, points: np.ndarray) -> bool:
    """Return whether a NIfTI header, its grid or the extent of its regions shows MNI space.

    Most tools write the codes for "scanner" or "aligned" in any space, so those show nothing.

    Args:
        image: The atlas.
        points: The coordinates of its regions' voxels, (voxels, 3).
    """
    from nibabel.affines import apply_affine

    code = get_space_code(image)
    if code in (0, TALAIRACH_HEADER_CODE, MNI_HEADER_CODE):  # with 0, the affine is a guess
        return code == MNI_HEADER_CODE
    corners = apply_affine(image.affine, [[0, 0, 0], np.subtract(image.shape[:3], 1)])
    grid_errors = np.abs(MNI_GRIDS - np.sort(corners, axis=0)).max(axis=(1, 2))
    return bool(grid_errors.min() <= GRID_TOLERANCE) or has_mni_extent(points)


def has_mni_extent(points: np.ndarray, depth: float = 0) -> bool:
    """Return whether `points` (points, 3) end `depth` mm inside each limit of `MNI_EXTENT`."""
    extent = np.append(points.min(axis=0)[:2], points.max(axis=0))
    depths = (MNI_EXTENT - extent) * np.sign(MNI_EXTENT)
    return bool(np.abs(depths - depth).max() <= EXTENT_TOLERANCE)


def get_space_code(image: Any) -> int:
    """Return the NIfTI code of the space that the image's affine maps to; 0 for Analyze."""
    return int(image.header.get("sform_code") or image.header.get("qform_code") or 0)


def is_outside_brain(points: np.ndarray) -> np.ndarray:
    """Return whether each coordinate of `points` exceeds `BRAIN_BOUNDS`, (regions, 3)."""
    return (points < BRAIN_BOUNDS[0]) | (points > BRAIN_BOUNDS[1])


def _parse_hemispheres(names: list[str]) -> np.ndarray:
    """Return the sign of x that each name implies: -1 for left, 1 for right, and else 0."""
    matches = map(HEMISPHERE_PATTERN.search, names)
    return np.array([0 if not match else -1 if match[1][0] in "Ll" else 1 for match in matches])
