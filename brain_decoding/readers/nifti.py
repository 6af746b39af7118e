"""Read NIfTI and Analyze images through a mask, or an atlas of labels or probabilistic maps."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from brain_decoding.core.geometry import VOLUME, encode_structure
from brain_decoding.errors import convert_parse_errors, require
from brain_decoding.readers.conventions import PAIR_SUFFIXES, parse_name
from brain_decoding.readers.masks import Mask, binarize_mask, check_mask_size, extract_features
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.parcels import (
    build_label_weights,
    check_image_size,
    extract_map_signals,
    extract_region_ids,
    extract_signals,
    silence_nibabel,
)
from brain_decoding.readers.scan import (
    ACTIVATION_HINT,
    MAX_REGIONS,
    Scan,
    check_size,
    check_unpacked,
)
from brain_decoding.readers.sidecars import SidecarFiles
from brain_decoding.storage.cache import compute_file_fingerprint

TIME_UNIT_MASK, UNKNOWN_UNIT = 0x38, 0
SECONDS_PER_UNIT = {UNKNOWN_UNIT: 1, 8: 1, 16: 1e-3, 24: 1e-6}
"""Keyed by NIfTI time unit code."""
MAX_CHUNK_VALUES = 2**20
"""A whole run can be many GiB. Chunks that fit the CPU's cache also decompress faster."""

_ATLAS_LOCK = threading.Lock()
"""Threads that read runs wait for one copy of the atlas."""


class _Grid(NamedTuple):
    """The geometry of an image, in hashable types."""

    shape: tuple[int, ...]
    affine: tuple[tuple[float, ...], ...]
    has_orientation: bool


class _Atlas(NamedTuple):
    """An atlas on an image's grid. See `extract_signals` for `weights` and `field_coverage`."""

    weights: Any
    field_coverage: np.ndarray
    region_names: list[str] | None
    name: str


def read_nifti(
    path: Path, options: ReadOptions, sidecars: SidecarFiles, is_activation: bool = False
) -> Scan:
    """Read each volume of an image as the values of an atlas's regions or of a mask's voxels.

    Args:
        path: An image of shape (x, y, z, frames), or one activation map of shape (x, y, z).
        options: Its `atlas` is a label image, or a 4D image with one map per region. That, or its
            `mask`, is resampled to the image's grid.
        sidecars: Supplies the brain mask.
        is_activation: Whether the volumes are independent maps, and not frames.

    Returns:
        A scan of shape (volumes, regions). Labelled regions are sorted and named by their labels.
    """
    with open_image(path, "NIfTI image") as image:
        shape = image.shape
        voxel_count, frame_count = math.prod(shape[:3]), math.prod(shape[3:])
        require(
            len(shape) >= 3 if is_activation else len(shape) == 4 and frame_count > 1,
            f"{path}: shape {shape} is not "
            + ("a volume." if is_activation else f"4D. List the BOLD run. {ACTIVATION_HINT}"),
        )
        selector = options.get_path("atlas") or options.get_path("mask")
        require(
            selector and parse_name(selector.name).image_type == "volume",
            f"{path} is not parcellated. Set `data.read.atlas` to a NIfTI label image, or "
            "`data.read.mask` to a NIfTI mask.",
        )
        assert selector
        check_image_size(path, frame_count, voxel_count)
        grid, data = _get_grid(image), image.dataobj.reshape((voxel_count, frame_count))
        brain_mask = _load_brain_mask(sidecars.brain_mask, grid) if sidecars.brain_mask else None
        size = max(1, MAX_CHUNK_VALUES // voxel_count)
        chunks = [np.s_[:, start : start + size] for start in range(0, frame_count, size)]
        fingerprints = tuple(map(compute_file_fingerprint, list_image_files(selector)))
        if options.mask:
            indices, geometry = _load_mask(selector, grid, fingerprints)
            indices = indices if brain_mask is None else np.where(brain_mask[indices], indices, -1)
            values = extract_features(path, indices, data.__getitem__, chunks, frame_count)
            scan = Scan(values, steps=("NIfTI, masked",), geometry=geometry)
        else:
            with _ATLAS_LOCK:
                weights, in_field, names, name = _load_atlas(selector, grid, fingerprints)
            check_size(path, frame_count, weights.shape[0])
            if is_activation:
                maps = (data[:, index] for index in range(frame_count))
                values, coverage = extract_map_signals(weights, maps, brain_mask, in_field)
            else:
                values, coverage = extract_signals(
                    weights, data.__getitem__, chunks, brain_mask, in_field
                )
            scan = Scan(values, names, atlas=name, steps=("NIfTI, parcellated",), coverage=coverage)
    scan = replace(scan, steps=(*scan.steps, "brain mask")) if sidecars.brain_mask else scan
    if is_activation:
        return scan
    return replace(scan, kind="series", repetition_time=_get_repetition_time(image.header))


def list_image_files(path: Path) -> list[Path]:
    """Return `path` and, for a .img or .hdr file, its partner and SPM's orientation file."""
    if path.suffix.lower() not in PAIR_SUFFIXES:
        return [path]
    return [
        file for suffix in (*PAIR_SUFFIXES, ".mat") if (file := path.with_suffix(suffix)).exists()
    ]


@contextmanager
def open_image(path: Path, expected: str) -> Iterator[Any]:
    """Open an image on a single stream, so that chunked reads decompress it only once.

    Args:
        path: A .nii or .nii.gz file, or either file of a .img and .hdr pair.
        expected: The expected file type, for error messages.
    """
    import nibabel

    silence_nibabel()
    opener: Any = _open_gzip if path.suffix.lower() == ".gz" else open
    with convert_parse_errors(path, expected), opener(path, "rb") as file:
        image: Any = nibabel.load(path)
        yield image if path.suffix.lower() in PAIR_SUFFIXES else image.from_stream(file)
        file.read(2**20)  # gzip verifies its checksum only at the end


def _open_gzip(path: Path, mode: str) -> Any:
    """Use ISA-L, which decompresses twice as fast as zlib, on the platforms that have it."""
    return import_module("isal.igzip" if find_spec("isal") else "gzip").open(path, mode)


@lru_cache(maxsize=1)  # scans usually share a grid, and resampling many maps is slow
def _load_atlas(path: Path, grid: _Grid, _fingerprint: object) -> _Atlas:
    with open_image(path, "NIfTI label image") as image:
        check_image_size(path, math.prod(image.shape[3:]), math.prod(image.shape[:3]))
        if math.prod(image.shape[3:]) > 1:
            return _load_maps(path, image, grid)
        # The header's scale factors can make integer labels inexact.
        labels = np.nan_to_num(image.get_fdata().reshape(image.shape[:3])).round(3)
        ids, labels = extract_region_ids(path, labels), labels.astype(np.int32)
        native_weights = build_label_weights(labels.ravel("F"), ids)
        return _Atlas(
            build_label_weights(_resample_volume(path, labels, image, grid, "nearest"), ids),
            native_weights @ _find_voxels_in_grid(image, grid) / native_weights.sum(axis=1),
            [str(region_id) for region_id in ids],
            # Checkpoints store this name.
            f"the label image {xxhash.xxh3_64_hexdigest(labels.tobytes())[:8]}",
        )


def _load_maps(path: Path, image: Any, grid: _Grid) -> _Atlas:
    """Read one map at a time, since all of them can be many GiB as a dense array."""
    from scipy.sparse import csr_array, vstack

    require(
        image.ndim == 4 and image.shape[3] <= MAX_REGIONS,
        f"`data.read.atlas` {path}: found the shape {image.shape}. Use a label image, or a 4D "
        f"image of at most {MAX_REGIONS} maps.",
    )
    rows, coverage, digest, byte_count = [], [], xxhash.xxh3_64(), 0
    is_in_grid = _find_voxels_in_grid(image, grid)
    for index in range(image.shape[3]):
        volume = np.nan_to_num(
            np.asarray(image.dataobj[..., index], np.float32), posinf=0, neginf=0
        )
        digest.update(volume.tobytes("F"))
        magnitudes = np.abs(volume).ravel("F")
        coverage.append(magnitudes[is_in_grid].sum() / max(magnitudes.sum(), 1e-30))
        rows.append(
            csr_array(_resample_volume(path, volume, image, grid, "linear")[None], dtype=float)
        )
        byte_count += rows[-1].data.nbytes + rows[-1].indices.nbytes
        check_unpacked(path, byte_count)
    name = f"the probabilistic atlas {digest.hexdigest()[:8]}"
    return _Atlas(vstack(rows).tocsc(), np.array(coverage), None, name)


@lru_cache(maxsize=1)
def _load_mask(path: Path, grid: _Grid, _fingerprint: object) -> Mask:
    with open_image(path, "NIfTI mask") as image:
        require(
            math.prod(image.shape[3:]) == 1,
            f"`data.read.mask` {path}: found the shape {image.shape}. Use a single volume.",
        )
        check_image_size(path, 1, math.prod(image.shape))
        volume = binarize_mask(path, np.asarray(image.dataobj).reshape(image.shape[:3]))
        flat = _resample_volume(path, volume.astype(np.int8), image, grid, "nearest")
    indices = np.flatnonzero(flat.reshape(grid.shape, order="F"))
    check_mask_size(path, len(indices))
    geometry = {
        "structures": [encode_structure(VOLUME, indices, None)],
        "shape": list(grid.shape),
        "affine": list(map(list, grid.affine)),
        "template": None,
    }
    voxels = np.unravel_index(indices, grid.shape)
    return Mask(np.ravel_multi_index(voxels, grid.shape, order="F"), geometry)


def _load_brain_mask(path: Path, grid: _Grid) -> np.ndarray:
    with open_image(path, "NIfTI brain mask") as image:
        check_image_size(path, 1, math.prod(image.shape))
        mask = (image.get_fdata().reshape(image.shape[:3]) > 0).astype(np.int8)
        return _resample_volume(path, mask, image, grid, "nearest") > 0


def _get_grid(image: Any) -> _Grid:
    if "sform_code" in image.header:
        has_orientation = bool(image.header["sform_code"] or image.header["qform_code"])
    else:  # an Analyze header does not tell left from right
        has_orientation = Path(image.get_filename()).with_suffix(".mat").is_file()
    return _Grid(
        tuple(map(int, image.shape[:3])), tuple(map(tuple, image.affine.tolist())), has_orientation
    )


def _resample_volume(
    path: Path, volume: np.ndarray, image: Any, grid: _Grid, interpolation: str
) -> np.ndarray:
    """Return a volume of `image` on `grid`, flattened in NIfTI's order of storage."""
    if volume.shape != grid.shape or not np.allclose(image.affine, grid.affine):
        from nibabel import Nifti1Image
        from nilearn.image import resample_img

        require(
            grid.has_orientation and _get_grid(image).has_orientation,
            f"{path} is on another grid than the scan, and one of them has neither a qform nor an "
            "sform to align them by. Restore that header, or use files on one grid.",
        )
        source = Nifti1Image(volume, image.affine)
        volume = resample_img(source, np.array(grid.affine), grid.shape, interpolation).dataobj
    return np.ravel(volume, "F")


def _find_voxels_in_grid(image: Any, grid: _Grid) -> np.ndarray:
    """Return whether each voxel of `image` is inside the field of view of `grid`, flattened."""
    is_inside, (i, j, k) = np.ones(image.shape[:3], bool), np.indices(image.shape[:3], sparse=True)
    for row, length in zip(np.linalg.solve(grid.affine, image.affine), grid.shape, strict=False):
        coordinates = row[0] * i + row[1] * j + row[2] * k + row[3]
        is_inside &= np.abs(coordinates - (length - 1) / 2) <= length / 2
    return is_inside.ravel("F")


def _get_repetition_time(header: Any) -> float | None:
    unit, step = int(header["xyzt_units"]) & TIME_UNIT_MASK, float(header.get_zooms()[3])
    if unit not in SECONDS_PER_UNIT or (unit == UNKNOWN_UNIT and step == 1):  # a placeholder
        return None
    return round(step * SECONDS_PER_UNIT[unit], 6)
