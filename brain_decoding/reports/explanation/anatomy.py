"""The anatomy of a model's regions: names, networks, coordinates and a volume."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.geometry import is_volume
from brain_decoding.errors import require
from brain_decoding.readers.atlas_volume import AtlasVolume, compute_centroid, read_atlas_volume
from brain_decoding.readers.conventions import parse_name
from brain_decoding.readers.coordinates import (
    CENTROID_DEPTH,
    Axes,
    convert_to_ras,
    has_mni_extent,
    has_mni_geometry,
    is_named_mni,
    is_outside_brain,
)
from brain_decoding.readers.region_table import read_region_table
from brain_decoding.reports.explanation.grid import list_feature_locations

NETWORK_NAME_PATTERN = re.compile(r"(?:\d+Networks_)?[LR]H_([A-Za-z]+)(?:_|$)")
UNKNOWN_NETWORK = "other"
NO_OUTLINE_NOTE = "so no brain outline is drawn"


@dataclass(frozen=True)
class Anatomy:
    """A model's regions, in the model's order.

    Attributes:
        space: The regions as the checkpoint describes them.
        names: Their display names.
        networks: The functional network of each, or a grayordinate's structure.
        coordinates: RAS millimetres, (regions, 3); NaN for an empty probabilistic map.
        is_mni: Whether `coordinates` are known to be in MNI space.
        volume: The NIfTI atlas.
        coordinate_note: Where the coordinates come from, or why there are none.
    """

    space: FeatureSpace
    names: list[str]
    networks: list[str] | None = None
    coordinates: np.ndarray | None = None
    is_mni: bool = False
    volume: AtlasVolume | None = None
    coordinate_note: str = "For brain figures, pass --regions with x, y and z columns, or --atlas."

    @classmethod
    def from_space(cls, space: FeatureSpace) -> Self:
        """Create the anatomy that a checkpoint gives. Unnamed regions are numbered from 0."""
        if space.geometry:
            names, structures = list_feature_locations(space.geometry)
            return cls(space, names, None if is_volume(space.geometry) else structures)
        names = space.names or [f"region_{index}" for index in range(space.size)]
        return cls(space, names, _parse_networks(names))

    @property
    def unit(self) -> str:
        """The noun for one feature."""
        if not self.space.geometry:
            return "region"
        return "voxel" if is_volume(self.space.geometry) else "grayordinate"

    def with_table(self, path: Path, axes: Axes | None) -> Self:
        """Return a copy with the names, networks and coordinates of a table of regions.

        Args:
            path: A table with one row per region.
            axes: The orientation of its coordinates; None infers RAS from headers or names.
        """
        table = read_region_table(path, self.space, "regions")
        names = table.names or self.names
        networks = [name or UNKNOWN_NETWORK for name in table.networks or ()]
        anatomy = replace(self, names=names, networks=networks or _parse_networks(names))
        if table.points is None:
            return anatomy
        axes = axes or table.axes
        coordinates = convert_to_ras(path, table.points, names, axes, "axes")
        if coordinates is None:
            note = (
                f"No brain figure is drawn, as {path.name} does not give the orientation of its "
                "axes. Pass --axes RAS if x increases to the right and y to the front, as in MNI "
                "space, or --axes LPS for the opposite, as AFNI writes them."
            )
            return replace(anatomy, coordinate_note=note)
        stated = table.is_mni
        is_mni = has_mni_extent(coordinates, CENTROID_DEPTH) if stated is None else stated
        note = f"Coordinates are from {path.name}, read as {axes or 'RAS'}."
        if stated is False or is_outside_brain(coordinates).any():
            is_mni, note = False, f"{note} They are not in MNI space, {NO_OUTLINE_NOTE}."
        elif not is_mni:
            note += (
                f" They are not known to be in MNI space, {NO_OUTLINE_NOTE}. If they are, use the "
                "headers mni_x, mni_y and mni_z, or add MNI to the file's name."
            )
        return replace(anatomy, coordinates=coordinates, is_mni=is_mni, coordinate_note=note)

    def with_atlas(self, path: Path, scan_names: Iterable[str] = ()) -> Self:
        """Return a copy with a NIfTI atlas and, unless a table's are as good, its coordinates.

        Args:
            path: Its regions are matched by id, or else in the order of its labels or maps.
            scan_names: The file names of images that were parcellated with it, in its space.
        """
        require(path.is_file(), f"--atlas {path}: no such file. Check the path.")
        require(
            not is_surface_atlas(path),
            f"--atlas {path} is a surface atlas, which has neither coordinates nor a grid. Omit "
            "it, and pass --regions with x, y and z columns.",
        )
        volume = read_atlas_volume(path, self.space, "atlas")
        cores = volume.list_core_points()
        verdicts = is_named_mni([path.name]), is_named_mni(scan_names)
        stated = next((verdict for verdict in verdicts if verdict is not None), None)
        is_mni = has_mni_geometry(volume.image, np.vstack(cores)) if stated is None else stated
        if is_outside_brain(np.array([compute_centroid(core, False) for core in cores])).any():
            is_mni = stated = False
        if self.coordinates is not None and (self.is_mni or not is_mni):
            return replace(self, volume=volume)
        kind = "centroids" if volume.ids else "largest clusters above half their peak"
        note = f"Regions are drawn at their {kind} in {path.name}"
        if is_mni:
            note += "; bilateral regions are drawn on the left."
        elif stated is None:
            note += (
                f", which is not known to be in MNI space, {NO_OUTLINE_NOTE}. If it is, add "
                "space-MNI152 to its name."
            )
        else:
            note += f", which is not in MNI space, {NO_OUTLINE_NOTE}."
        points = np.array([compute_centroid(core, is_mni) for core in cores])
        return replace(self, volume=volume, coordinates=points, is_mni=is_mni, coordinate_note=note)


def is_surface_atlas(path: Path) -> bool:
    """Return whether `path` is a CIFTI, GIFTI or FreeSurfer label file."""
    return parse_name(path.name).format in (".dlabel.nii", ".label.gii", ".annot")


def _parse_networks(names: list[str]) -> list[str] | None:
    """Return the networks in Schaefer-style names, or None unless most names have one."""
    matches = map(NETWORK_NAME_PATTERN.match, names)
    networks = [match[1] if match else UNKNOWN_NETWORK for match in matches]
    return networks if networks.count(UNKNOWN_NETWORK) < len(names) / 2 else None
