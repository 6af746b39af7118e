"""Detect which pipeline wrote a directory."""

import os
from pathlib import Path

from brain_decoding.core.provenance import Kind
from brain_decoding.errors import require
from brain_decoding.readers.folders.abide import find_abide
from brain_decoding.readers.folders.adhd200 import find_adhd200
from brain_decoding.readers.folders.bids import find_bids
from brain_decoding.readers.folders.glm import FSL, SPM, STATMAPS, find_glm_maps
from brain_decoding.readers.folders.hcp import find_hcp, find_neuromatch
from brain_decoding.readers.folders.variants import Found
from brain_decoding.readers.formats import is_scan_candidate

BIDS, ABIDE, ADHD200 = "BIDS derivatives", "ABIDE", "ADHD-200"
LAYOUTS = {
    BIDS: find_bids,
    "HCP results": find_hcp,
    "Neuromatch's HCP files": find_neuromatch,
    ABIDE: find_abide,
    ADHD200: find_adhd200,
}
"""The finder of each pipeline layout, by display name."""
GLM_LAYOUTS = (SPM, FSL, STATMAPS)
EXCLUDED_NAMES = ("sourcedata", "work", "nipype", "figures", "anat", "EVs", "T1w", "unprocessed")
"""Directories that are not searched for scans."""
MAX_DEPTH = 8


def detect_layout(directory: Path, kind: Kind, statistic: str | None) -> dict[str, list[Found]]:
    """Search `directory` recursively, and return its scans by layout name (at most one)."""
    paths, root = [], directory.resolve()
    excluded_suffixes = (".gfeat", ".ica") if kind == "activation" else (".feat", ".ica")
    for current, subdirectories, names in os.walk(root, followlinks=True):
        parent = Path(current)
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if len(parent.parts) - len(root.parts) < MAX_DEPTH
            and not (name.startswith(".") or name.endswith(excluded_suffixes))
            and name not in EXCLUDED_NAMES
            and not ((link := parent / name).is_symlink() and parent.is_relative_to(link.resolve()))
        ]
        paths += [parent / n for n in sorted(names) if n[0] != "." and is_scan_candidate(n, kind)]
    if kind == "activation":
        layouts = find_glm_maps(root, paths, statistic)
    else:
        layouts = {layout: files for layout, find in LAYOUTS.items() if (files := find(paths))}
    detected = " and ".join(layouts)
    require(len(layouts) <= 1, f"{directory} contains {detected}. Pass the directory of only one.")
    return layouts
