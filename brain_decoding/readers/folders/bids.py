"""Find BIDS derivatives of XCP-D, giga_connectome, HALFpipe, C-PAC and fMRIPrep."""

import re
from dataclasses import replace
from pathlib import Path

from brain_decoding.readers.conventions import (
    RUN_ENTITIES,
    SPACE_ENTITIES,
    detect_convention,
    get_right_hemisphere,
    parse_name,
)
from brain_decoding.readers.folders.variants import Found

COLUMN_NAMES = {"sub": "subject", "ses": "session", "dir": "direction"}
PARCELLATED_FORMATS = (".tsv", ".csv", ".1d", ".npy", ".ptseries.nii", ".pconn.nii")
NON_REGION_PATTERN = re.compile("confounds|aroma|melodic|^ica|physio|motion", re.IGNORECASE)
CPAC_NON_REGION_PATTERN = re.compile(r"(Voxel|SpatReg)[-\d]*")
DEFAULT_TAGS = ("", "mean", "correlation", "pearsoncorrelation", "Mean", "PearsonNilearn")
CONCATENATED_COLUMNS = ("run", "direction", "acq")


def find_bids(paths: list[Path]) -> list[Found]:
    """Return the series, matrices and BOLD images in `paths`, except concatenations of runs."""
    files = list(filter(None, map(_parse_scan_path, paths)))
    xcpd_files = [file for file in files if _is_xcpd_candidate(file.path)]
    runs: dict[tuple, set[tuple]] = {}
    for file in xcpd_files:
        runs.setdefault(_get_session_task_key(file), set()).add(file.run)
    excluded = {f.path for f in xcpd_files if _is_concatenation(f, runs[_get_session_task_key(f)])}
    excluded.update(filter(None, (get_right_hemisphere(file.path) for file in files)))
    return _distinguish_cohorts([file for file in files if file.path not in excluded])


def _distinguish_cohorts(files: list[Found]) -> list[Found]:
    """Add the cohort to the space of parcellated files, if one run has several cohorts.

    Otherwise the subjects of all cohorts are comparable, unlike their images.
    """
    names = {file.path: parse_name(file.path.name) for file in files}
    cohorts = {
        p: n.entities["cohort"]
        for p, n in names.items()
        if "cohort" in n.entities and not n.is_image
    }
    pairs = {(file.run, cohorts[file.path]) for file in files if file.path in cohorts}
    if len(pairs) == len({run for run, _ in pairs}):
        return files
    return [
        replace(f, space=f"{f.space}_cohort-{cohorts[f.path]}") if f.path in cohorts else f
        for f in files
    ]


def _parse_scan_path(path: Path) -> Found | None:
    name = parse_name(path.name)
    entities, suffix = name.entities, name.bids_suffix.partition(".")[0]
    if not path.name.startswith("sub-"):
        return None
    convention = detect_convention(path)
    if name.is_image:
        is_scan = suffix == "bold" and entities.get("part", "mag") == "mag"
    else:
        is_series = suffix == "timeseries" or name.format == ".ptseries.nii"
        is_scan = name.format in PARCELLATED_FORMATS and bool(convention.kind or is_series)
    is_brain_data = name.is_image or convention.atlas
    if not is_scan or (not is_brain_data and NON_REGION_PATTERN.search(entities.get("desc", ""))):
        return None
    if CPAC_NON_REGION_PATTERN.fullmatch(entities.get("desc", "")):
        return None
    if "reg" in entities and "desc" in entities:  # C-PAC also numbers each strategy's outputs
        entities["desc"] = entities["desc"].rstrip("-0123456789")

    columns = {COLUMN_NAMES.get(key, key): entities[key] for key in RUN_ENTITIES if key in entities}
    columns["subject"] = f"sub-{entities['sub']}"
    kind = convention.kind or "series"
    tags = [entities.get(key, "") for key in ("feature", "setting", "reg", "filt", "desc", "stat")]
    tags += [f"echo-{entities['echo']}"] if "echo" in entities else []
    denoising = "_".join(tag for tag in tags if tag not in DEFAULT_TAGS)
    space = entities.get("space", "native" if name.is_image else "")
    if name.is_image:
        space += "".join(f"_{key}-{entities[key]}" for key in SPACE_ENTITIES[1:] if key in entities)
    return Found(path, columns, kind, convention.atlas or "", denoising, space)


def _get_session_task_key(file: Found) -> tuple:
    """Include the kind: in abcd and hbcd modes, XCP-D's only matrix is the concatenated one."""
    return file.kind, *(item for item in file.run if item[0] not in CONCATENATED_COLUMNS)


def _is_xcpd_candidate(path: Path) -> bool:
    """Return whether XCP-D, the only pipeline that concatenates runs, may have written `path`."""
    name = parse_name(path.name)
    description = name.entities.get("desc", "")
    if name.is_image:
        return description.startswith(("denoised", "interpolated", "residual"))
    return "stat" in name.entities or not (description or "feature" in name.entities)


def _is_concatenation(file: Found, runs: set[tuple]) -> bool:
    parts = [run for run in map(dict, runs) if _is_part_of(run, file.columns)]
    # If the only other file is a later run, the unnumbered file is run 1.
    return len(parts) > 1 or any(run.get("run", "1") == "1" for run in parts)


def _is_part_of(run: dict[str, str], whole: dict[str, str]) -> bool:
    """Return whether `whole` has the entities of `run`, except for its run or direction."""
    return whole.items() < run.items() and bool({"run", "direction"} & (set(run) - set(whole)))
