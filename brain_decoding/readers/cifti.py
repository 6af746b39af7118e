"""Read CIFTI files: parcellated ones, and dense ones through a dlabel atlas or a mask."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from brain_decoding.core.geometry import encode_structure
from brain_decoding.errors import convert_parse_errors, format_truncated_list, require
from brain_decoding.readers.conventions import parse_name
from brain_decoding.readers.masks import Mask, binarize_mask, check_mask_size, extract_features
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.parcels import (
    MAX_CHUNK_VALUES,
    Chunk,
    build_label_weights,
    check_image_size,
    extract_map_signals,
    extract_region_ids,
    extract_signals,
    silence_nibabel,
)
from brain_decoding.readers.scan import ACTIVATION_HINT, Scan, check_size
from brain_decoding.storage.cache import compute_file_fingerprint

CIFTI_EXTENSION_CODE = 32
PARCELS, SERIES, DENSE, LABELS = "PARCELS", "SERIES", "BRAIN_MODELS", "LABELS"
SCALARS, SURFACE_MODEL = "SCALARS", "CIFTI_MODEL_TYPE_SURFACE"

type Grids = dict[str, tuple[str, int, np.ndarray, np.ndarray]]
"""(description, size, data columns, grid indices) for each surface and the volume."""


def read_cifti(path: Path, options: ReadOptions, is_activation: bool = False) -> Scan:
    """Read a CIFTI file. Its type is taken from the header, not from the file name.

    Args:
        path: A ptseries, pconn or dtseries file or, for maps, also a pscalar or dscalar file.
        options: Supplies `atlas` and `atlas_map`, or `mask`, for a dense file.
        is_activation: Whether the rows are independent maps, and not frames.

    Returns:
        A scan of shape (frames, regions), or (regions, regions) for a pconn.
    """
    with convert_parse_errors(path, "CIFTI file"):
        data, matrix, axes = _open_cifti(path)
        row_types = (SERIES, SCALARS) if is_activation else (SERIES,)
        is_matrix = axes == (PARCELS, PARCELS) and not is_activation
        remedy = f"Use a ptseries, a pconn or a dtseries. {ACTIVATION_HINT}"
        require(
            is_matrix or (axes[0] in row_types and axes[1:] in ((PARCELS,), (DENSE,))),
            f"{path}: its axes are {' x '.join(axes).lower()}, so it is not a scan. "
            f"{'Use a pscalar or a dscalar.' if is_activation else remedy}",
        )
        index_map = matrix.get_index_map(1)
        step = f"CIFTI {'d' if axes[1] == DENSE else 'p'}"
        step += {SERIES: "tseries", SCALARS: "scalar", PARCELS: "conn"}[axes[0]]
        if axes[1] == PARCELS:
            check_size(path, *data.shape)
            scan = Scan(data[:], [parcel.name for parcel in index_map.parcels], steps=(step,))
        elif mask := options.get_path("mask"):
            scan = replace(_apply_mask(path, data, index_map, mask), steps=(f"{step}, masked",))
        else:
            scan = _parcellate_dense(path, data, index_map, options, is_activation)
            scan = replace(scan, steps=(f"{step}, parcellated",))
        if is_matrix or is_activation:
            return replace(scan, kind="connectivity" if is_matrix else "activation")
        time_axis = matrix.get_index_map(0)
        interval = time_axis.series_step * 10.0**time_axis.series_exponent
        repetition_time = interval if time_axis.series_unit == "SECOND" else None
        return replace(scan, kind="series", repetition_time=repetition_time)


def read_map_names(path: Path) -> list[str]:
    """Return the name of each map of a pscalar or dscalar file; "" for an unnamed one."""
    with convert_parse_errors(path, "CIFTI file"):
        named_maps = _open_cifti(path)[1].get_index_map(0).named_maps
        return [(item.map_name or "").strip() for item in named_maps]


def _open_cifti(path: Path) -> tuple[Any, Any, tuple[str, ...]]:
    """Return the array proxy, the CIFTI matrix element and the index type of each axis."""
    from nibabel import Nifti2Image

    # Opened as NIfTI: nibabel 5.5's CIFTI class rejects the zero voxel sizes of published atlases.
    silence_nibabel()
    image: Any = Nifti2Image.from_filename(path, mmap=False)
    [extension] = [e for e in image.header.extensions if e.get_code() == CIFTI_EXTENSION_CODE]
    matrix, shape = extension.get_content().matrix, image.shape[4:]
    types = (matrix.get_index_map(axis).indices_map_to_data_type for axis in range(len(shape)))
    axes = tuple(index_type.removeprefix("CIFTI_INDEX_TYPE_") for index_type in types)
    return image.dataobj.reshape(shape), matrix, axes


def _apply_mask(path: Path, data: Any, index_map: Any, mask_path: Path) -> Scan:
    require(
        parse_name(mask_path.name).image_type == "cifti",
        f"{path} is a CIFTI file. Set `data.read.mask` to a .dscalar.nii or .dlabel.nii file.",
    )
    check_image_size(path, *data.shape)
    mask, mask_grids = _load_mask(mask_path, compute_file_fingerprint(mask_path))
    # Aligning the feature numbers like labels gives each column's feature.
    numbers = _align_labels(path, index_map, data.shape[1], mask_grids, mask.indices + 1, "mask")
    indices = np.full(mask.indices.max() + 1, -1)
    indices[numbers[numbers > 0] - 1] = np.flatnonzero(numbers)
    chunks = _list_chunks(*data.shape)
    values = extract_features(path, indices, lambda c: data[c[::-1]].T, chunks, data.shape[0])
    return Scan(values, geometry=mask.geometry)


@lru_cache(maxsize=1)
def _load_mask(path: Path, _fingerprint: object) -> tuple[Mask, Grids]:
    """Return the mask and its grids. `indices` is each mask column's feature, or -1."""
    with convert_parse_errors(path, "CIFTI mask"):
        data, matrix, axes = _open_cifti(path)
        require(
            axes[1:] == (DENSE,) and data.shape[0] == 1,
            f"`data.read.mask` {path}: found {data.shape[0]} rows of {axes[-1].lower()}. Use a "
            "dscalar or dlabel file with one map.",
        )
        check_image_size(path, *data.shape)
        values = read_dlabel(path, None)[0] if axes[0] == LABELS else data[0]
        is_selected, index_map = binarize_mask(path, values), matrix.get_index_map(1)
        check_mask_size(path, int(is_selected.sum()), "grayordinates")
        structures, ordered_columns, volume = [], [], index_map.volume
        for model in index_map.brain_models:
            columns, indices = _locate_model(model, index_map)
            if (is_inside := is_selected[columns]).any():
                is_surface = model.model_type == SURFACE_MODEL
                vertex_count = model.surface_number_of_vertices if is_surface else None
                check_image_size(path, 1, vertex_count or int(np.prod(volume.volume_dimensions)))
                columns, indices = columns[is_inside], indices[is_inside]
                structures.append(encode_structure(model.brain_structure, indices, vertex_count))
                ordered_columns += columns[indices.argsort()].tolist()
        features = np.full(len(is_selected), -1)
        features[ordered_columns] = np.arange(len(ordered_columns))
        geometry = {
            "structures": structures,
            "shape": volume and list(map(int, volume.volume_dimensions)),
            "affine": volume and _get_affine(volume).tolist(),
            "template": None,
        }
        return Mask(features, geometry), collect_grids(index_map)


def _list_chunks(frame_count: int, column_count: int) -> list[Chunk]:
    size = max(1, MAX_CHUNK_VALUES // frame_count)  # a vertex's frames are contiguous on disk
    return [np.s_[start : start + size, :] for start in range(0, column_count, size)]


def _parcellate_dense(
    path: Path, data: Any, index_map: Any, options: ReadOptions, is_activation: bool
) -> Scan:
    """Return the region means, of shape (frames, regions), with their names and coverage."""
    atlas = options.get_path("atlas")
    require(
        atlas and atlas.name.lower().endswith(".dlabel.nii"),
        f"{path} is not parcellated. Set `data.read.atlas` to a .dlabel.nii file, or "
        "`data.read.mask` to a CIFTI mask.",
    )
    assert atlas
    frame_count, column_count = data.shape
    check_image_size(path, frame_count, column_count)
    with convert_parse_errors(atlas, "CIFTI label file"):
        labels, names, atlas_index_map = read_dlabel(atlas, options.atlas_map)
        ids = extract_region_ids(atlas, labels)
        region_names = [names[region_id] for region_id in ids.tolist()]
    check_size(path, frame_count, len(ids))
    labels = _align_labels(path, index_map, column_count, collect_grids(atlas_index_map), labels)
    weights, chunks = build_label_weights(labels, ids), _list_chunks(frame_count, column_count)
    if is_activation:
        check_size(path, frame_count, column_count, is_dense=True)
        values, coverage = extract_map_signals(weights, data[:])
    else:
        values, coverage = extract_signals(weights, lambda chunk: data[chunk[::-1]].T, chunks)
    return Scan(values, region_names, coverage=coverage)


def read_dlabel(atlas: Path, map_number: int | None) -> tuple[np.ndarray, dict[int, str], Any]:
    """Return the labels, the name of each label and the index map. `map_number` starts at 1."""
    data, matrix, axes = _open_cifti(atlas)
    require(axes == (LABELS, DENSE), f"`data.read.atlas` {atlas}: not a dlabel file. Use one.")
    check_image_size(atlas, *data.shape)
    maps = list(matrix.get_index_map(0).named_maps)
    choices = format_truncated_list(f"{n} ({item.map_name})" for n, item in enumerate(maps, 1))
    require(
        map_number <= len(maps) if map_number else len(maps) == 1,
        f"{atlas} contains the maps {choices}. Set `data.read.atlas_map` to one of these numbers.",
    )
    map_index = (map_number or 1) - 1
    names = {int(key): label.label for key, label in maps[map_index].label_table.items()}
    labels = data[map_index]
    unlabelled = [key for key, name in names.items() if name == "???"]
    return np.where(np.isin(labels, unlabelled), 0, labels), names, matrix.get_index_map(1)


def _align_labels(
    path: Path,
    index_map: Any,
    column_count: int,
    atlas_grids: Grids,
    atlas_labels: np.ndarray,
    option: str = "atlas",
) -> np.ndarray:
    """Return the atlas label of each scan column. The two files may omit different vertices."""
    labels = np.zeros(column_count, np.int64)
    for structure, (grid, size, columns, indices) in collect_grids(index_map).items():
        if structure not in atlas_grids:
            continue
        atlas_grid, _, atlas_columns, atlas_indices = atlas_grids[structure]
        require(
            grid == atlas_grid,
            f"{path}: its {structure} has {grid}, but that of the {option} has {atlas_grid}. Use "
            f"the {option}'s version in the scan's space.",
        )
        check_image_size(path, 1, size)
        lookup = np.zeros(size, np.int64)
        lookup[atlas_indices] = atlas_labels[atlas_columns]
        labels[columns] = lookup[indices]
    return labels


def collect_grids(index_map: Any) -> Grids:
    """Return the voxel grid or surface size of each structure in a CIFTI index map."""
    grids: Grids = {}
    for model in index_map.brain_models:
        columns, indices = _locate_model(model, index_map)
        if model.model_type == SURFACE_MODEL:
            name = model.brain_structure.removeprefix("CIFTI_STRUCTURE_").lower()
            size = model.surface_number_of_vertices
            grids[name] = f"{size} vertices", size, columns, indices
            continue
        shape = tuple(index_map.volume.volume_dimensions)
        affine = _get_affine(index_map.volume)[:3]
        description = f"{shape} voxels at {(np.round(affine, 2) + 0.0).tolist()}"
        if "volume" in grids:
            columns = np.append(grids["volume"][2], columns)
            indices = np.append(grids["volume"][3], indices)
        grids["volume"] = description, int(np.prod(shape)), columns, indices
    return grids


def _locate_model(model: Any, index_map: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return a brain model's data columns, and their vertices or flat voxel indices."""
    columns = np.arange(model.index_count) + model.index_offset
    if model.model_type == SURFACE_MODEL:
        return columns, np.array(list(model.vertex_indices))
    voxels = tuple(np.array(list(model.voxel_indices_ijk)).T)
    return columns, np.ravel_multi_index(voxels, tuple(index_map.volume.volume_dimensions))


def _get_affine(volume: Any) -> np.ndarray:
    return np.array(volume.transformation_matrix_voxel_indices_ijk_to_xyz.matrix)
