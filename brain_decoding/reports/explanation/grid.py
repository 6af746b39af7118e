"""The names of voxels and grayordinates, and figures of slices through a mask."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.geometry import VOLUME, Geometry, iter_structures
from brain_decoding.readers.feature_image import create_feature_image
from brain_decoding.reports.explanation.figures import MAX_NAME_LENGTH, create_symmetric_norm

MAX_SLICE_COUNT = 7
MAX_PANEL_COUNT = 24
FIGURE_WIDTH, MAX_PANEL_HEIGHT = 10, 2.2
"""In inches."""
SLICE_WIDTH = 1.3
"""The minimum, in inches."""
DIRECTIONS = "left to right", "posterior to anterior", "inferior to superior"


def list_feature_locations(geometry: Geometry) -> tuple[list[str], list[str]]:
    """Return each feature's name, which is its vertex or coordinates, and its structure."""
    from nibabel.affines import apply_affine

    names, structures = [], []
    for name, indices, vertex_count in iter_structures(geometry):
        structure = name.removeprefix("CIFTI_STRUCTURE_")
        structures += [structure] * len(indices)
        if vertex_count:
            names += [f"{structure} vertex {index}" for index in indices.tolist()]
            continue
        voxels = np.column_stack(np.unravel_index(indices, geometry["shape"]))
        points = apply_affine(np.array(geometry["affine"]), voxels).round(1) + 0.0  # not -0
        prefix = "" if name == VOLUME else f"{structure} "
        names += [f"{prefix}({x:g}, {y:g}, {z:g}) mm" for x, y, z in points.tolist()]
    return names, structures


class SliceLayout:
    """Slices through a mask, on plain axes that imply no template. All figures share them.

    They are axial unless the mask is a slab in another plane. Its extent is divided into at most
    `MAX_SLICE_COUNT` parts, each of which shows its most important slice.

    Args:
        space: Voxels of a NIfTI mask.
        importance: (voxels,).

    Attributes:
        columns: Each pixel's feature index, or -1, with the slices side by side.
        labels: Each slice's coordinate.
        aspect: A pixel's height divided by its width.
        orientation: A sentence that gives the directions of the axes.
    """

    def __init__(self, space: FeatureSpace, importance: np.ndarray) -> None:
        from nibabel import as_closest_canonical
        from nibabel.affines import apply_affine, voxel_sizes
        from scipy.ndimage import find_objects

        numbers = np.arange(1, space.size + 1)
        image = as_closest_canonical(create_feature_image(space, numbers[None], [""]))
        image = image.slicer[find_objects((image.get_fdata() > 0).astype(int))[0]]
        extents = np.array(image.shape)
        is_slab = extents.min() < min(MAX_SLICE_COUNT, extents[2] / 2)
        axis = int(extents.argmin()) if is_slab else 2
        horizontal, vertical = (other for other in range(3) if other != axis)
        slices = np.moveaxis(image.get_fdata().astype(int) - 1, axis, 0).mT
        totals = np.append(importance.clip(min=0), 0)[slices].sum(axis=(1, 2))
        occupied = np.flatnonzero((slices >= 0).any(axis=(1, 2)))
        parts = np.array_split(occupied, min(MAX_SLICE_COUNT, len(occupied)))
        indices = [part[totals[part].argmax()] for part in parts]
        self.columns = np.hstack(
            list(np.pad(slices[indices], [(0, 0), (1, 1), (1, 1)], "constant", constant_values=-1))
        )
        centers = np.tile((extents - 1) / 2, (len(indices), 1))
        centers[:, axis] = indices
        positions = apply_affine(image.affine, centers)[:, axis]
        self.labels = [f"{'xyz'[axis]} = {round(position)} mm" for position in positions]
        sizes = voxel_sizes(image.affine)
        self.aspect = sizes[vertical] / sizes[horizontal]
        self.orientation = (
            f"By the image's header, a slice runs from {DIRECTIONS[horizontal]} across the page, "
            f"and from {DIRECTIONS[vertical]} up the page."
        )

    def plot_maps(self, maps: np.ndarray, titles: list[str], label: str, colormap: str) -> Figure:
        """Plot the first `MAX_PANEL_COUNT` of `maps` (maps, voxels) on one scale around zero."""
        maps, (height, width) = maps[:MAX_PANEL_COUNT], self.columns.shape
        max_column_count = min(4, int(FIGURE_WIDTH / (SLICE_WIDTH * len(self.labels))))
        row_count = -(-len(maps) // max_column_count)
        column_count = -(-len(maps) // row_count)
        panel_height = FIGURE_WIDTH / column_count * height * self.aspect / width
        size = FIGURE_WIDTH + 1, row_count * (min(panel_height, MAX_PANEL_HEIGHT) + 0.3) + 0.6
        figure, norm = Figure(figsize=size, layout="constrained"), create_symmetric_norm(maps)
        colors = colormaps[colormap].with_extremes(bad="#bbbbbb")
        ticks = (np.arange(len(self.labels)) + 0.5) * width / len(self.labels) - 0.5
        for index, (title, values) in enumerate(zip(titles, maps, strict=False)):
            axes = figure.add_subplot(row_count, column_count, index + 1, frame_on=False)
            pixels = np.append(values, np.nan)[self.columns]
            image = axes.imshow(
                pixels, colors, norm, aspect=self.aspect, origin="lower", interpolation="nearest"
            )
            axes.set_title(title[:MAX_NAME_LENGTH], parse_math=False, fontsize=10)
            axes.set_xticks(ticks, self.labels, fontsize=8)
            axes.set_yticks([])
            axes.tick_params(length=0, labelbottom=index + column_count >= len(maps))
        shrink = min(1, 3 / size[1])
        figure.colorbar(image, ax=figure.axes, label=label, shrink=shrink, pad=0.01)
        return figure
