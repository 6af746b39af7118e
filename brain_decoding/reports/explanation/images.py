"""The NIfTI and CIFTI files of an explanation."""

import gzip
from pathlib import Path

import numpy as np

from brain_decoding.explanation.fold_averaging import PooledExplanation
from brain_decoding.readers.feature_image import create_feature_image, get_image_suffix
from brain_decoding.reports.explanation.anatomy import Anatomy
from brain_decoding.reports.page import to_file_stem
from brain_decoding.storage.files import open_atomic

NamedMaps = dict[str, np.ndarray]
"""The maps of one file by name, each (features,)."""


def list_images(pooled: PooledExplanation, anatomy: Anatomy) -> dict[str, NamedMaps]:
    """Return the maps by relative path; none for regions without a NIfTI atlas."""
    space = anatomy.space
    if not space.is_dense and anatomy.volume is None:
        return {}
    images = {"importance": {"importance": pooled.maps.regions.mean(axis=0)}}
    suffixes = [f"{index} {name}" for index, name in enumerate(pooled.output_names, 1)]
    suffixes = [""] if pooled.is_regression else suffixes
    for quantity, maps in _get_class_maps(pooled).items():
        for suffix, (name, values) in zip(suffixes, maps.items(), strict=True):
            images[to_file_stem(f"{quantity} {suffix}")] = {name: values}
    activation = pooled.activation
    if space.is_dense:  # the regions of an atlas have these values in tables
        if activation and activation.weights is not None and activation.cosine_count > 1:
            for suffix, weights in zip(suffixes, activation.weights, strict=True):
                images[to_file_stem(f"cosine weights {suffix}")] = {
                    f"cosine {cosine}": values for cosine, values in enumerate(weights.T)
                }
        for index, (value, part) in enumerate(pooled.by_within.items(), 1):
            for quantity, maps in _get_class_maps(part).items():
                images[to_file_stem(f"within {quantity} {index} {value}")] = maps
    extension = get_image_suffix(space) if space.is_dense else ".nii.gz"
    return {f"maps/{stem}{extension}": maps for stem, maps in images.items()}


def write_image(path: Path, maps: NamedMaps, anatomy: Anatomy) -> None:
    """Write one item of `list_images`."""
    values = np.array(list(maps.values()))
    if anatomy.volume is None:
        image = create_feature_image(anatomy.space, values, list(maps))
    else:
        image = anatomy.volume.create_image(values[0])
    content = image.to_bytes()
    with open_atomic(path) as file:
        file.write(gzip.compress(content, 1, mtime=0) if path.suffix == ".gz" else content)


def _get_class_maps(pooled: PooledExplanation) -> dict[str, NamedMaps]:
    arrays = {"importance": pooled.maps.regions}
    if activation := pooled.activation:
        arrays["pattern"] = activation.pattern
        if activation.weights is not None:
            arrays["weights"] = activation.weights[..., 0]
    return {key: dict(zip(pooled.output_names, rows, strict=True)) for key, rows in arrays.items()}
