"""Convert values of voxels or grayordinates back to a NIfTI or CIFTI image."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.geometry import Geometry, is_volume, iter_structures
from brain_decoding.readers.options import ReadOptions


def create_feature_image(space: FeatureSpace, values: np.ndarray, names: Sequence[str]) -> Any:
    """Create an image of maps, to be saved with the suffix from `get_image_suffix`.

    Args:
        space: A dense feature space.
        values: (maps, features).
        names: The name of each map. Only CIFTI stores them.

    Returns:
        A `Cifti2Image` of dense scalars, or a `Nifti1Image` that is 0 outside the mask. The latter
        is three-dimensional for one map, and (x, y, z, maps) for several.
    """
    from nibabel import Cifti2Image, Nifti1Image
    from nibabel.cifti2 import ScalarAxis

    geometry, values = space.geometry, np.asarray(values, np.float32)
    if geometry is None or values.shape != (len(names), space.size):
        raise ValueError(
            f"expected a dense space and values of shape {(len(names), space.size)}, found "
            f"is_dense={space.is_dense} and {values.shape}"
        )
    image: Any
    if not is_volume(geometry):
        image = Cifti2Image(values, (ScalarAxis(list(names)), _create_brain_axis(geometry)))
        image.nifti_header.set_intent("ConnDenseScalar", name="ConnDenseScalar")
        return image
    [(_, indices, _)] = iter_structures(geometry)
    volumes = np.zeros((*geometry["shape"], len(values)), np.float32)
    volumes.reshape(-1, len(values))[indices] = values.T
    image = Nifti1Image(volumes if names[1:] else volumes[..., 0], np.array(geometry["affine"]))
    image.header.set_xyzt_units("mm")
    return image


def get_image_suffix(space: FeatureSpace) -> str:
    """Return the file suffix for the result of `create_feature_image`."""
    assert space.geometry
    return ".nii.gz" if is_volume(space.geometry) else ".dscalar.nii"


@contextmanager
def restore_mask(options: ReadOptions, space: FeatureSpace | None) -> Iterator[ReadOptions]:
    """Yield `options`, with a temporary copy of a model's mask if they name no existing one."""
    has_mask = options.mask and Path(options.mask).expanduser().exists()
    if space is None or not space.is_dense or has_mask or options.atlas:
        yield options
        return
    with TemporaryDirectory() as directory:
        path = Path(directory, f"model_mask{get_image_suffix(space)}")
        create_feature_image(space, np.ones((1, space.size)), ["mask"]).to_filename(path)
        yield replace(options, mask=str(path))


def _create_brain_axis(geometry: Geometry) -> Any:
    from nibabel.cifti2 import BrainModelAxis

    axes = []
    for name, indices, vertex_count in iter_structures(geometry):
        if vertex_count:
            axes.append(BrainModelAxis.from_surface(indices, vertex_count, name))
            continue
        shape, affine = tuple(geometry["shape"]), np.array(geometry["affine"])
        voxels = np.column_stack(np.unravel_index(indices, shape))
        axes.append(BrainModelAxis(name, voxels, affine=affine, volume_shape=shape))
    return sum(axes[1:], axes[0])
