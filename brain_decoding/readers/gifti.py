"""Read GIFTI surface series, and parcellate them with a GIFTI or FreeSurfer label atlas."""

import math
import mmap
import re
from pathlib import Path
from typing import Any

import numpy as np

from brain_decoding.errors import convert_parse_errors, require
from brain_decoding.readers.options import MAX_REPETITION_TIME, ReadOptions
from brain_decoding.readers.parcels import (
    MAX_CHUNK_VALUES,
    build_label_weights,
    extract_map_signals,
    extract_region_ids,
    extract_signals,
)
from brain_decoding.readers.scan import Scan, check_size, check_unpacked
from brain_decoding.readers.sidecars import SidecarFiles

ATLAS_SUFFIXES = (".label.gii", ".annot")
HEMISPHERE_PATTERN = re.compile(r"(?<![^\W_])(?:[lr]h|[LR]H?|(?i:left|right))(?![^\W_])")
"""Matches a hemisphere as one word of the name of a file or a region."""
OPPOSITE_WORDS = {"l": "r", "lh": "rh", "left": "right", "r": "l", "rh": "lh", "right": "left"}
NON_REGION_PATTERN = re.compile(
    r"\?\?\?|unknown|unlabell?ed|background|medial.?wall|corpus.?callosum|^(none)?$", re.I
)


def read_gifti(
    path: Path, options: ReadOptions, sidecars: SidecarFiles, is_activation: bool = False
) -> Scan:
    """Read one or both hemispheres as the mean time series of each atlas region.

    Args:
        path: One hemisphere's series, with one data array per frame or one of vertices x frames.
        options: Its `atlas` is the label file of either hemisphere.
        sidecars: Supplies the other hemisphere's series.
        is_activation: Whether the data arrays are independent maps, and not frames.

    Returns:
        A scan of shape (frames, regions), with the regions of `path` first.
    """
    atlas = options.get_path("atlas")
    require(
        atlas and atlas.name.lower().endswith(ATLAS_SUFFIXES),
        f"{path} is a GIFTI surface series, which is not parcellated. Set `data.read.atlas` to one "
        "hemisphere's .label.gii or .annot file, with the other's in the same directory.",
    )
    assert atlas
    files = filter(None, (path, sidecars.other_hemisphere))
    left, *others = (_read_hemisphere(file, atlas, is_activation) for file in files)
    for other in others:
        require(
            len(other.values) == len(left.values),
            f"{path} has {len(left.values)} frames, but {sidecars.other_hemisphere} has "
            f"{len(other.values)}. Use both hemispheres of one run.",
        )
    return Scan(
        np.hstack([scan.values for scan in (left, *others)]),
        [name for scan in (left, *others) for name in scan.region_names or []],
        "series",
        left.repetition_time,
        steps=("GIFTI, parcellated",),
        coverage=np.hstack(
            [scan.coverage for scan in (left, *others) if scan.coverage is not None]
        ),
    )


def list_atlas_files(atlas: Path) -> list[Path]:
    """Return an atlas's path and, if it is one hemisphere's, the other hemisphere's path."""

    def swap_hemisphere(match: re.Match[str]) -> str:
        word = OPPOSITE_WORDS[match[0].lower()]
        return word.upper() if match[0].isupper() else word.title() if match[0].istitle() else word

    other = atlas.with_name(HEMISPHERE_PATTERN.sub(swap_hemisphere, atlas.name))
    return [atlas, other] if other != atlas and atlas.name.endswith(ATLAS_SUFFIXES) else [atlas]


def _read_hemisphere(path: Path, atlas: Path, is_activation: bool) -> Scan:
    with convert_parse_errors(path, "GIFTI time series"):
        image = _load_gifti(path)
        values = np.column_stack([array.data for array in image.darrays])
        step = float(image.darrays[0].meta.get("TimeStep") or image.meta.get("TimeStep") or 0)
    hemisphere = _get_hemisphere(path, image.meta.get("AnatomicalStructurePrimary", ""))
    candidates = [file for file in list_atlas_files(atlas) if _get_hemisphere(file) == hemisphere]
    require(
        candidates and candidates[0].is_file(),
        f"`data.read.atlas` {atlas}: found no {hemisphere} hemisphere for {path}. Keep the atlas's "
        "two files in one directory, with names that differ only in lh and rh, or L and R.",
    )
    labels, names = _read_labels(atlas := candidates[0])
    require(
        labels.shape == values.shape[:1],
        f"{path} has {len(values)} vertices, but the atlas {atlas} has {len(labels)}. Set "
        "`data.read.atlas` to an atlas on the scan's surface mesh.",
    )
    ids, frame_count = extract_region_ids(atlas, labels), values.shape[1]
    check_size(path, frame_count, len(ids))
    size = max(1, MAX_CHUNK_VALUES // len(values))
    chunks = [np.s_[:, start : start + size] for start in range(0, frame_count, size)]
    weights = build_label_weights(labels, ids)
    if is_activation:
        signals, coverage = extract_map_signals(weights, values.T)
    else:
        signals, coverage = extract_signals(weights, values.__getitem__, chunks)
    region_names = [  # FreeSurfer's atlases use the same names in both hemispheres
        name if HEMISPHERE_PATTERN.search(name) else f"{hemisphere[0]}h.{name}"
        for name in (names[region_id] for region_id in ids.tolist())
    ]
    seconds = step / 1000 if step > MAX_REPETITION_TIME else step  # FreeSurfer writes milliseconds
    return Scan(signals, region_names, repetition_time=seconds or None, coverage=coverage)


def _load_gifti(path: Path) -> Any:
    """Check the declared sizes, since nibabel decompresses every array as it parses the XML."""
    from nibabel import GiftiImage

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        tags = re.findall(rb"<DataArray\s[^>]*", text)
    sizes = (math.prod(map(int, re.findall(rb"Dim\d=.(\d+)", tag))) for tag in tags)
    check_unpacked(path, 4 * sum(sizes))
    return GiftiImage.from_filename(path)


def _get_hemisphere(path: Path, structure: str = "") -> str:
    """Return left or right, from the file's name or else its anatomical structure."""
    words = HEMISPHERE_PATTERN.findall(path.name) or re.findall("Left|Right", structure)
    require(words, f"{path}: its hemisphere is unknown. Add hemi-L or hemi-R to its name.")
    return "left" if words[-1][0] in "lL" else "right"


def _read_labels(atlas: Path) -> tuple[np.ndarray, dict[int, str]]:
    """Return each vertex's id, which is 0 outside regions, and the name of each id."""
    from nibabel.freesurfer import read_annot

    with convert_parse_errors(atlas, "surface label file"):
        if atlas.suffix.lower() == ".annot":
            keys, _, encoded_names = read_annot(atlas)
            names = dict(enumerate(name.decode() for name in encoded_names))
        else:
            image = _load_gifti(atlas)
            require(
                len(image.darrays) == 1,
                f"`data.read.atlas` {atlas} has {len(image.darrays)} maps. Use a file with one.",
            )
            keys, names = image.darrays[0].data.ravel(), image.labeltable.get_labels_as_dict()
    names = {key: str(key) for key in np.unique(keys).tolist() if key > 0} | names
    names = {key: name for key, name in names.items() if not NON_REGION_PATTERN.search(name)}
    ids = np.where(np.isin(keys, list(names)), keys + 1, 0)  # key 0 can be a region
    return ids, {key + 1: name for key, name in names.items()}
