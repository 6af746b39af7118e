"""Read the ROI series of the CONN toolbox, `ROI_Subject*_Condition*.mat` and `*_Session*.mat`.

`data` has one cell per ROI, of frames x components, whose first component is the ROI's mean. The
ROIs are three tissue masks, then the regions of each atlas, named `<atlas>.<region>`. The file of
one condition ends with the first-level covariates, whose `xyz` is NaN.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers.arrays import Stored, StoredScan
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.scan import Scan, check_size

TISSUE_NAMES = ("Grey Matter", "White Matter", "CSF")
DEFAULT_ATLASES = {"atlas", "networks"}
"""The two that a new CONN project has. They overlap, and only the first covers the brain."""
UNNAMED_ATLAS = "rois"
"""The name for all ROIs that have no atlas prefix."""


@dataclass(frozen=True)
class _ConnScan(StoredScan):
    """The frames of one session, or of one condition in it."""

    path: Path
    cells: list[tuple[str, Stored]]
    is_selected: np.ndarray
    warnings: tuple[str, ...]

    def read_scan(self, options: ReadOptions) -> Scan:
        atlases: dict[str, list[tuple[str, Stored]]] = {}
        for name, cell in self.cells:
            prefix, dot, _ = name.partition(".")
            atlases.setdefault(prefix if dot else UNNAMED_ATLAS, []).append((name, cell))
        atlas, warnings = options.atlas, self.warnings
        if not atlas and set(atlases) == DEFAULT_ATLASES:
            atlas = "atlas"
            warnings += ("Ignored CONN's networks ROIs. `data.read.atlas` networks selects them.",)
        require(
            atlas in atlases if atlas else len(atlases) == 1,
            f"{self.path}: this CONN file has the ROI sets {format_truncated_list(atlases, 8)}. "
            "Set `data.read.atlas` to one of them.",
        )
        cells, frame_indices = atlases[atlas or next(iter(atlases))], self.is_selected.nonzero()[0]
        check_size(self.path, len(frame_indices), len(cells))
        values = np.zeros((len(frame_indices), len(cells)), np.float32)
        for index, (name, cell) in enumerate(cells):
            if all(cell.shape):  # an ROI without voxels is a missing region
                require(
                    cell.shape[0] == len(self.is_selected),
                    f"{self.path}: the CONN ROI {name} has {cell.shape[0]} frames, expected "
                    f"{len(self.is_selected)}. Run CONN's denoising step again.",
                )
                values[:, index] = cell[:, 0][frame_indices]
        return Scan(
            values,
            [name for name, _ in cells],
            "series",
            scrubbed=bool((np.diff(frame_indices) > 1).any()),
            steps=("CONN ROIs without tissue signals",),
            warnings=warnings,
        )


def is_conn_file(arrays: Mapping[str, Stored]) -> bool:
    """Return whether the arrays of a MATLAB file are CONN's ROI series."""
    return {"data/0", "names/0", "xyz/0"} <= arrays.keys() and arrays["names/0"].dtype.kind == "U"


def list_conn_scans(path: Path, arrays: Mapping[str, Stored]) -> dict[str, StoredScan]:
    """Return a scan named `<condition>/<session>` for each session in which a condition occurs."""
    cells = []
    for index in takewhile(lambda index: f"names/{index}" in arrays, count()):
        name = _get_text(arrays, f"names/{index}")
        is_covariate = "conditionname" in arrays and np.isnan(arrays[f"xyz/{index}"][...]).all()
        if name not in TISSUE_NAMES and ("." in name or not is_covariate):
            cells.append((name, arrays[f"data/{index}"]))
    require(cells, f"{path}: this CONN file has only tissue ROIs. Add an atlas in CONN's Setup.")
    frame_count = max(cell.shape[0] for _, cell in cells)
    sessions = np.ones(frame_count, int)
    if "data_sessions" in arrays:
        sessions = arrays["data_sessions"][...].ravel().astype(int)
    warnings: tuple[str, ...] = ()
    if not (conditions := _find_condition_frames(arrays)):
        conditions = {"data": np.ones(frame_count, bool)}
    if "_Session" in path.name:
        warnings = ("CONN's Session files are not denoised. Its Condition files are.",)
    elif not all(mask.all() for mask in conditions.values()):
        warnings = ("Read only frames that have at least half of their condition's peak weight.",)
    scans: dict[str, StoredScan] = {
        f"{condition}/{session}": _ConnScan(path, cells, is_selected, warnings)
        for condition, in_condition in conditions.items()
        for session in np.unique(sessions)
        if (is_selected := in_condition & (sessions == session)).any()
    }
    require(
        scans,
        f"{path}: no frame belongs to the CONN condition {format_truncated_list(conditions)}. "
        "Exclude the file.",
    )
    return scans


def _find_condition_frames(arrays: Mapping[str, Stored]) -> dict[str, np.ndarray]:
    """Return a mask of each condition's frames: those with half of its maximum weight or more."""
    keys = {"conditionname": "conditionweights/0"}
    for index in takewhile(lambda index: f"conditionsnames/{index}" in arrays, count()):
        keys[f"conditionsnames/{index}"] = f"conditionsweights/{index}/0"
    masks = {}
    for name_key, weights_key in keys.items():
        if weights_key in arrays:
            # These weights are the condition's blocks, convolved with the haemodynamic response.
            weights = np.nan_to_num(arrays[weights_key][...].ravel())
            name = _get_text(arrays, name_key).replace("/", "_")
            masks[name] = (weights > 0) & (weights >= weights.max() / 2)
    return masks


def _get_text(arrays: Mapping[str, Stored], key: str) -> str:
    return "".join(arrays[key][...].ravel())
