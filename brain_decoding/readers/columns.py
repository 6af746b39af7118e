"""Find and drop the columns of a scan that are not regions."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers.scan import Scan, select_regions

TIME_NAME = re.compile(r"#?(t|tr|time|time ?point|sec|second|frame|vol|volume)s?([\W_].*)?", re.I)
NON_REGION_NAME = re.compile(
    r"""(
        glob(al)?(mean)?(sig(nal)?)?|gsr?|wholebrain|brainmask  # global signal
        |csf|wm|gm|csfwm|(white|gr[ae]y)matter|([atcwe]?compcor|cosine|aromamotion)\d+  # tissues
        |(trans|rot)[xyz]|roll|pitch|yaw|fd|framewisedisplacement|(std)?dvars|rmsd  # motion
        |(motion|nonsteadystate)outlier\d*|censor(ed)?|outliers?
        |time(point|stamp)?|frame|volume|tr|index|unnamed\d+  # position in the run
        |label|class|target|condition|task|trialtype|onset|duration  # design
        |(sub(j(ect)?)?|participant|ses(sion)?|run)(id)?|group|site
    )(derivative1)?(power2)?""",
    re.VERBOSE,
)
"""Matches a whole name in lower case, without punctuation or spaces."""
SUMMARY_NAMES = "total|sum|mean|average"
COVARIATE_NAME = re.compile(
    r"|id|y|fold|split|family(id)?|age|sex|gender|diagnosis|dx|(trial|block)(id|index|number)?"
    r"|chunks?|labels|targets|rt|(response|reaction)time|accuracy|correct|meanfd"
    f"|{SUMMARY_NAMES}"
)
"""The same for further columns that describe a row, in a table whose rows are samples."""
MIN_EVIDENCE_FRAMES, MAX_EVIDENCE_FRAMES = 5, 32


def find_non_region_names(path: Path, names: Sequence[str]) -> list[int]:
    """Return the indices of nuisance and design columns. Raise if they are the majority."""
    keys = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    indices = [index for index, key in enumerate(keys) if NON_REGION_NAME.fullmatch(key)]
    require(
        len(indices) <= len(names) / 2 and not {"onset", "duration"} <= set(keys),
        f"{path}: its columns {format_truncated_list(names[i] for i in indices)} are confounds or "
        "events, not regions. List the scan itself, or remove those columns from it.",
    )
    return indices


def drop_named_non_regions(path: Path, scan: Scan) -> Scan:
    """Drop the columns that are named like a nuisance signal or a design variable."""
    indices = find_non_region_names(path, scan.region_names or [])
    return _drop_columns(scan, indices, "Dropped columns that are not regions") if indices else scan


def is_covariate_name(name: str) -> bool:
    """Return whether a heading is that of an id, a design variable or a common covariate."""
    key = re.sub(r"[\W_]", "", name.lower())
    return bool(NON_REGION_NAME.fullmatch(key) or COVARIATE_NAME.fullmatch(key))


def drop_covariate_columns(scan: Scan) -> Scan:
    """Drop the columns of an activation map that are named like an id or a covariate."""
    indices = [i for i, name in enumerate(scan.region_names or []) if is_covariate_name(name)]
    return _drop_columns(scan, indices, "Dropped columns that are not regions") if indices else scan


def drop_time_columns(scan: Scan) -> Scan:
    """Drop the increasing columns of a series that have a constant step or a name such as time."""
    values, names = scan.values, scan.region_names
    if len(values) < MIN_EVIDENCE_FRAMES:
        return scan
    indices, is_scrubbed, head = [], False, values[:MAX_EVIDENCE_FRAMES]
    for index in np.flatnonzero((head[1:] > head[:-1]).all(axis=0)).tolist():
        with np.errstate(invalid="ignore", over="ignore"):
            steps = np.diff(values[:, index].astype(float))
            has_time_name = names and TIME_NAME.fullmatch(names[index]) and steps.min() > 0
            if has_time_name or np.ptp(steps) < 0.02 * steps.min():
                indices.append(index)
                is_scrubbed |= bool(steps.max() > 1.75 * steps.min())
    if not 0 < len(indices) <= values.shape[1] / 2:
        return scan
    scan = replace(scan, scrubbed=scan.scrubbed or is_scrubbed)
    return replace(_drop_columns(scan, indices), steps=(*scan.steps, "time column dropped"))


def drop_code_columns(scan: Scan) -> Scan:
    """Drop the first or last column of a series if it holds integer codes, such as labels."""
    values, indices = scan.values, []
    if len(values) < 4 * MIN_EVIDENCE_FRAMES or values.shape[1] < 4:
        return scan
    with np.errstate(invalid="ignore"):
        for index in (0, values.shape[1] - 1):
            column = values[:, index]
            if (column % 1 == 0).all() and 0 < np.count_nonzero(np.diff(column)) < len(column) / 4:
                indices.append(index)
        if not indices or (values[:MAX_EVIDENCE_FRAMES] % 1 > 0).any(axis=0).mean() < 0.5:
            return scan
    return _drop_columns(scan, indices, "Dropped columns of integer codes that are not regions")


def flag_global_signal(scan: Scan) -> Scan:
    """Add a warning if one column of a series is the mean of the other columns."""
    head = scan.values[:MAX_EVIDENCE_FRAMES].astype(float)
    if len(head) < MIN_EVIDENCE_FRAMES or not np.isfinite(head).all():
        return scan
    mean = head.mean(axis=1, keepdims=True)
    indices = np.flatnonzero(np.abs(head - mean).max(axis=0) < 0.01 * mean.std()).tolist()
    if len(indices) != 1:
        return scan
    name = _format_columns(scan, indices)
    warning = f"{name} is the mean of the other columns. If it is the global signal, remove it."
    return replace(scan, warnings=(*scan.warnings, warning))


def _drop_columns(scan: Scan, indices: list[int], warning: str | None = None) -> Scan:
    kept = np.delete(np.arange(scan.values.shape[1]), indices).tolist()
    warnings = [f"{warning}: {_format_columns(scan, indices)}."] if warning else []
    names = scan.region_names and [scan.region_names[index] for index in kept]
    return replace(select_regions(scan, kept, names), warnings=(*scan.warnings, *warnings))


def _format_columns(scan: Scan, indices: list[int]) -> str:
    names = scan.region_names
    return format_truncated_list((names[i] if names else f"column {i + 1}" for i in indices), 10)
