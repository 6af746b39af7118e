"""The identity of a data set's columns, and the alignment of one set of columns with another."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from brain_decoding.core.geometry import Geometry, describe_geometry, is_volume, match_geometry
from brain_decoding.errors import InputError, format_truncated_list, require

log = logging.getLogger(__name__)

SAME_REGIONS_REMEDY = (
    "if they are the same regions in the same order, set `data.read.match_regions` to false"
)


@dataclass(frozen=True)
class FeatureSpace:
    """The regions that the columns of a sample stand for.

    Attributes:
        size: Number of regions.
        names: Their names or numeric ids, if the files give them.
        atlas: The name of the parcellation, if the files give it.
        geometry: Where the columns are, if they are voxels or grayordinates.
    """

    size: int
    names: list[str] | None = None
    atlas: str | None = None
    geometry: Geometry | None = None

    @property
    def is_dense(self) -> bool:
        """Whether the columns are voxels or grayordinates, and too many for a square matrix."""
        return self.geometry is not None

    @property
    def unit(self) -> str:
        """What to call the columns in a message: regions, voxels or grayordinates."""
        if not self.geometry:
            return "regions"
        return "voxels" if is_volume(self.geometry) else "grayordinates"

    @property
    def has_text_names(self) -> bool:
        """Whether `names` identify the atlas, which numeric ids do not."""
        return are_text_names(self.names)

    def find_permutation(
        self, expected: "FeatureSpace", source_name: str, model_name: str
    ) -> list[int] | None:
        """Match these regions to a model's, which must be equally many.

        Args:
            expected: The model's feature space.
            source_name: What to call the data in an error message.
            model_name: What to call the model in an error message.

        Returns:
            The index here of each expected region; the identity if the regions are known to match,
            and None if they can only be assumed to.
        """
        if self.geometry and expected.geometry:
            order = match_geometry(self.geometry, expected.geometry)
            require(
                order,
                f"{source_name}: its {describe_geometry(self.geometry)} are not at the locations "
                f"of the {describe_geometry(expected.geometry)} that {model_name} was trained on. "
                "Use images on the model's grid, with its `data.read.mask`.",
            )
            return order
        if self.is_dense or expected.is_dense:
            require(
                not (self.atlas or expected.atlas),
                f"{source_name} and {model_name} differ: one has the voxels of a mask, and the "
                "other the regions of an atlas. Use the model's `data.read.mask` or atlas.",
            )
            log.warning("Features are matched by position, as only one side has their locations.")
            return None
        names, expected_names, identity = self.names, expected.names, list(range(self.size))
        if not (self.has_text_names and expected.has_text_names):
            self._require_same_atlas(expected, source_name, model_name)
            if expected.has_text_names and self.atlas and self.atlas == expected.atlas:
                return None  # training was given names for this same atlas
        if _has_id_gaps(names) and expected.atlas and not expected_names:
            expected_names = [str(index + 1) for index in identity]
        if not (_has_id_gaps(names) or _has_id_gaps(expected_names)):
            # The ids 1 to n can contradict only other ids.
            names = None if is_index_sequence(names or []) else names
            expected_names = None if is_index_sequence(expected_names or []) else expected_names
        if not names and expected_names and not are_text_names(expected_names):
            sorted_ids = sorted(expected_names, key=int)  # the order of unnamed regions
            names = sorted_ids if is_index_sequence(sorted_ids) else None
        if names and expected_names and names != expected_names:
            return match_region_names(source_name, names, expected_names)
        if bool(names) == bool(expected_names):
            return identity
        if not (self.atlas and expected.atlas):
            owner = "the model's" if names else "the scans'"
            log.warning("Regions are matched by position, as %s have no names.", owner)
        return None

    def is_compatible(self, other: "FeatureSpace") -> bool:
        """Return whether neither the region names nor, without those, the atlases differ.

        Dense spaces must have the same locations in the same order.
        """
        if self.geometry and other.geometry:
            return match_geometry(self.geometry, other.geometry) == list(range(self.size))
        if self.is_dense != other.is_dense:
            return False
        if self.names and other.names and self.has_text_names == other.has_text_names:
            return self.names == other.names
        return None in (self.atlas, other.atlas) or self.atlas == other.atlas

    def _require_same_atlas(
        self, expected: "FeatureSpace", source_name: str, model_name: str
    ) -> None:
        """Compare atlases where names cannot be compared: an equal size proves nothing."""
        atlas, expected_atlas = (
            space.atlas or format_truncated_list(space.names or [], 1) for space in (self, expected)
        )
        # Schaefer's 7- and 17-network versions have the same parcels in different orders.
        network_counts = set(re.findall(r"(1?7)Networks", f"{atlas} {expected_atlas}"))
        differs = self.atlas and expected.atlas and atlas.lower() != expected_atlas.lower()
        require(
            len(network_counts) < 2 and not differs,
            f"{source_name}: its regions are those of {atlas}, but {model_name} was trained on "
            f"{expected_atlas}. Parcellate with that atlas or, {SAME_REGIONS_REMEDY}.",
        )


def match_region_names(source_name: str, names: list[str], expected: list[str]) -> list[int]:
    """Return the index in `names` of each `expected` name. The two must be permutations."""
    if sorted(names) != sorted(set(expected)):
        extra, missing = sorted(set(names) - set(expected)), sorted(set(expected) - set(names))
        cause = f"it has {format_truncated_list(extra, 3) or 'duplicate names'}"
        if missing:
            cause += f", and lacks {format_truncated_list(missing, 3)}"
        raise InputError(
            f"{source_name}: its regions are not the expected ones ({cause}). Parcellate all scans "
            f"with one atlas or, {SAME_REGIONS_REMEDY}."
        )
    indices = {name: index for index, name in enumerate(names)}
    return [indices[name] for name in expected]


def are_text_names(names: list[str] | None) -> bool:
    """Return whether any of `names` is other than an integer id."""
    return names is not None and not all(map(str.isdecimal, names))


def are_numeric_ids(names: list[str] | None) -> bool:
    """Return whether all of `names` are numbers."""
    return names is not None and all(map(is_number, names))


def is_index_sequence(cells: Sequence[str]) -> bool:
    """Return whether `cells` are consecutive integers that start at 0 or 1."""
    if len(cells) < 2 or not is_number(cells[0]) or float(cells[0]) not in (0, 1):
        return False
    numbered = enumerate(cells, int(float(cells[0])))
    return all(is_number(cell) and float(cell) == number for number, cell in numbered)


def is_number(cell: str) -> bool:
    """Return whether `float` accepts `cell`."""
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _has_id_gaps(names: list[str] | None) -> bool:
    return are_numeric_ids(names) and not is_index_sequence(sorted(names or [], key=float))
