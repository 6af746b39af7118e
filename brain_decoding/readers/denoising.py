"""Confound regression, detrending and temporal filtering with nilearn."""

import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from brain_decoding.core.feature_space import is_number
from brain_decoding.core.samples import MIN_FRAMES
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers.conventions import ParsedName, parse_name
from brain_decoding.readers.options import ReadOptions, split_option_list
from brain_decoding.readers.parcels import MAX_CHUNK_VALUES
from brain_decoding.readers.scan import Scan, check_finite
from brain_decoding.readers.sidecars import SidecarFiles
from brain_decoding.readers.tables import (
    build_table,
    normalize_column_name,
    parse_numeric_column,
    read_table_rows,
)

MOTION_COLUMNS = ("trans_*", "rot_*", "[xyz]", "rot[xyz]", "motion_[0-9]*")
STRATEGIES = {
    "none": (),
    "motion": MOTION_COLUMNS,
    "auto": (*MOTION_COLUMNS, "csf", "white_matter", "cosine*", "whitematter"),
}
DISPLACEMENT_COLUMNS = (
    "framewise_displacement_filtered",  # XCP-D's, without respiration, which it censors on
    "framewise_displacement",
    "framewisedisplacement",
)
COMMENT_PATTERN = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")
"""Matches the start of a comment, but not a spreadsheet's error value such as #DIV/0!."""
PADDING_FRAMES, BAND_PASS_PADDING_FRAMES = 18, 33
"""SciPy pads by this much for nilearn's fifth-order filters, and requires a longer series."""
DETRENDED = "detrended"
"""The element of `Scan.steps` that marks a series whose linear trend was removed."""
FILTERED = "filtered"
DENOISING_STEPS = ("confounds regressed", DETRENDED, FILTERED)
NO_CONFOUNDS_WARNING = (
    "found no confounds or motion file, so head motion was not regressed out. List one in a "
    "manifest's confounds_file column, or set `data.read.confounds` to none."
)


def denoise_scan(path: Path, scan: Scan, sidecars: SidecarFiles, options: ReadOptions) -> Scan:
    """Censor, detrend, filter and regress confounds out of a time series.

    Args:
        path: The scan's file. Its name determines the defaults.
        scan: The result of `add_timing`, with values of shape (frames, regions).
        sidecars: Supplies the confounds or motion file.
        options: The denoising options.

    Returns:
        A scan of the same shape. Censored frames keep their rows and are marked in `censored`.
    """
    assert scan.censored is not None
    name, censored, regressors = parse_name(path.name), scan.censored, None
    is_cosine = np.array([], bool)
    is_filtered = bool(options.high_pass or options.low_pass)
    if file := sidecars.confounds or sidecars.motion:
        table = _read_confounds(path, file, scan)
        censored = censored | _find_outlier_frames(file, table, options)
        if sidecars.confounds:
            selected, warnings = _select_confounds(file, table, options.confounds)
            scan = replace(scan, warnings=(*scan.warnings, *warnings))
            if len(selected.columns):
                regressors = _fill_regressors(file, selected, censored, is_filtered)
                is_cosine = selected.columns.str.startswith("cosine")
    else:
        allowed = ("none",) if _is_fmriprep_image(name) else ("none", "auto")
        require(
            options.confounds in allowed and not options.max_displacement,
            f"{path}: found no confounds file in its directory. Add one, list it in a manifest's "
            "confounds_file column, or set `data.read.confounds` to none"
            f"{' and omit `data.read.max_displacement`' if options.max_displacement else ''}.",
        )
    if name.is_raw_image and not sidecars.confounds and options.confounds == "auto":
        scan = replace(scan, warnings=(*scan.warnings, NO_CONFOUNDS_WARNING))
    default_detrend = name.format == ".nii" or regressors is not None
    detrend = default_detrend if options.detrend is None else options.detrend
    if not (detrend or is_filtered or regressors is not None):
        return replace(scan, censored=censored)

    uncensored_count = int((~censored).sum())
    if is_filtered:
        _check_filter(path, scan.repetition_time, uncensored_count, options)
    confound_count = 0 if regressors is None else regressors.shape[1]
    require(
        uncensored_count >= confound_count + MIN_FRAMES,
        f"{path}: {uncensored_count} uncensored frames are too few to clean with {confound_count} "
        "confounds. Exclude the run, or select fewer with `data.read.confounds`.",
    )
    values = np.where(censored[:, None], 0, scan.values)
    check_finite(path, values)
    clean = _create_cleaner(censored, regressors, detrend, scan, options)
    size = max(1, MAX_CHUNK_VALUES // len(values)) if scan.geometry else values.shape[1]
    for start in range(0, values.shape[1], size):
        chunk = values[:, start : start + size]
        is_constant = np.ptp(chunk[~censored], axis=0) == 0
        chunk[~censored] = clean(chunk.astype(np.float64))
        chunk[:, is_constant] = 0  # otherwise rounding errors would be treated as signal
    steps = (*scan.steps, *compress(DENOISING_STEPS, (confound_count, detrend, is_filtered)))
    if regressors is not None:  # recorded as they were subtracted, for acquisition matching
        confounds = (regressors := regressors[:, ~is_cosine])[~censored]
        if is_filtered and confounds.size:
            confounds = _clean_values(regressors, censored, None, detrend, scan, options)
        confounds = (confounds - confounds.mean(axis=0)).astype(np.float32)
        scan = replace(scan, confounds=confounds, cosine_count=int(is_cosine.sum()))
    return replace(
        scan, values=values.astype(np.float32, copy=False), censored=censored, steps=steps
    )


def _is_fmriprep_image(name: ParsedName) -> bool:
    """Return whether fMRIPrep wrote it: desc-preproc, or an fsLR dtseries without a desc."""
    is_dense = name.bids_suffix == "bold.dtseries.nii" and name.entities.get("space") == "fsLR"
    description = name.entities.get("desc", "preproc" if is_dense else "")
    return name.is_raw_image and description == "preproc"


def _check_filter(
    path: Path, repetition_time: float | None, uncensored_count: int, options: ReadOptions
) -> None:
    require(
        repetition_time,
        f"{path} has no repetition time, which filters require. Set `data.read.repetition_time`.",
    )
    cutoff = options.low_pass or options.high_pass
    assert repetition_time
    assert cutoff
    require(
        cutoff < 0.5 / repetition_time,
        f"{path}: the cutoff of {cutoff} Hz is not below the Nyquist frequency at "
        f"{repetition_time} s per frame. Lower `data.read.low_pass` or `data.read.high_pass`.",
    )
    padding = BAND_PASS_PADDING_FRAMES if options.low_pass and options.high_pass else PADDING_FRAMES
    require(
        uncensored_count > padding,
        f"{path}: {uncensored_count} uncensored frames are too few to filter; the minimum is "
        f"{padding + 1}. Exclude the run, or omit `data.read.low_pass` and `data.read.high_pass`.",
    )


def _create_cleaner(
    censored: np.ndarray,
    regressors: np.ndarray | None,
    detrend: bool,
    scan: Scan,
    options: ReadOptions,
) -> Callable[[np.ndarray], np.ndarray]:
    """Return `_clean_values` as a function of the values, or for voxels a faster equivalent."""

    def clean(values: np.ndarray) -> np.ndarray:
        return _clean_values(values, censored, regressors, detrend, scan, options)

    frame_count, column_count = scan.values.shape
    is_filtered = options.high_pass or options.low_pass
    if scan.geometry and is_filtered and frame_count < column_count:
        # nilearn filters column by column. Cleaning is linear, so one matrix does all of it.
        return clean(np.eye(frame_count)).__matmul__
    if scan.geometry and not is_filtered and regressors is None:
        # Importing nilearn takes longer than reading a small data set.
        basis = np.linalg.qr(np.vander(_list_frame_indices(censored, scan, options), 2))[0]
        return lambda values: values[~censored] - basis @ (basis.T @ values[~censored])
    return clean


def _list_frame_indices(censored: np.ndarray, scan: Scan, options: ReadOptions) -> np.ndarray:
    """Return the uncensored frames' indices, in which frames that a pipeline removed are gaps."""
    indices = np.flatnonzero(~censored)
    return (
        np.flatnonzero(scan.kept)[indices] if scan.kept is not None and options.censor else indices
    )


def _clean_values(
    values: np.ndarray,
    censored: np.ndarray,
    regressors: np.ndarray | None,
    detrend: bool,
    scan: Scan,
    options: ReadOptions,
) -> np.ndarray:
    """Return the uncensored frames, cleaned. The values of censored frames are never used."""
    from nilearn.signal import clean

    is_filtered = bool(options.high_pass or options.low_pass)
    clean_contiguous = partial(
        clean,
        detrend=detrend,
        standardize=None,
        filter="butterworth" if is_filtered else False,
        low_pass=options.low_pass,
        high_pass=options.high_pass,
        t_r=scan.repetition_time,
    )
    if censored.any():
        values = values[~censored]
        regressors = None if regressors is None else regressors[~censored]
    frame_indices = _list_frame_indices(censored, scan, options)
    if not (is_filtered or detrend) or (np.diff(frame_indices) == 1).all():
        return clean_contiguous(values, confounds=regressors)
    if not is_filtered:  # nilearn's `detrend` assumes consecutive frames, so time is a regressor
        times = frame_indices.astype(float)
        design = np.column_stack([times] if regressors is None else [times, regressors])
        return clean_contiguous(values - values.mean(axis=0), detrend=False, confounds=design)

    values = _filter_with_gaps(values, frame_indices, clean_contiguous)
    if regressors is None:
        return values
    # Filtered like the signals, or the regression would reintroduce the removed frequencies.
    regressors = _filter_with_gaps(regressors, frame_indices, clean_contiguous)
    return clean(values, detrend=False, standardize=None, confounds=regressors, filter=False)


def _filter_with_gaps(
    values: np.ndarray, frame_indices: np.ndarray, apply_filter: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Interpolate between the rows at `frame_indices`, filter, and return those rows.

    This replaces the `sample_mask` of `nilearn.signal.clean`. In release 0.14.1,
    `_interpolate_volumes` applies `~` to integer indices, so frames t and n - 1 - t are not
    interpolated if both are censored. Its cubic spline also overshoots in long gaps, which linear
    interpolation cannot. Extrapolation is unreliable, so the run's censored ends are dropped:
    https://github.com/nilearn/nilearn/issues/4024.
    """
    offsets = frame_indices - frame_indices[0]
    grid = np.arange(offsets[-1] + 1)
    interpolated = np.column_stack([np.interp(grid, offsets, column) for column in values.T])
    return apply_filter(interpolated)[offsets]


def _read_confounds(scan_path: Path, path: Path, scan: Scan) -> pd.DataFrame:
    """Return the confounds table as text, with one row per frame and normalized column names."""
    require(path.is_file(), f"{path}: no such file. Paths in a manifest are relative to it.")
    rows = [row for row in read_table_rows(path)[0] if not COMMENT_PATTERN.match(row[1][0])]
    first_row = rows[0][1] if rows else ["0"]
    if all(is_number(cell.replace(",", ".")) for cell in first_row if cell):  # no header
        rows.insert(0, (0, [cell and f"motion_{index}" for index, cell in enumerate(first_row)]))
    table = build_table(path, rows, ("trans_x", "csf", "framewise_displacement"))
    if scan.kept is not None and len(table) == len(scan.kept):
        table = table[scan.kept]
    require(
        len(table) == len(scan.values),
        f"{path}: found {len(table)} rows for the {len(scan.values)} frames of {scan_path.name}. "
        "Use that run's confounds, and remove the same frames from both files.",
    )
    table = table.rename(columns=normalize_column_name)
    return table.loc[:, ~table.columns.duplicated()]


def _find_outlier_frames(path: Path, table: pd.DataFrame, options: ReadOptions) -> np.ndarray:
    """Return a (frames,) mask of non-steady-state frames and those above `max_displacement`."""
    is_outlier = np.zeros(len(table), bool)
    for column in table.filter(regex="^non_?steady_?state_?outlier"):
        is_outlier |= (parse_numeric_column(path, table, str(column)) > 0) & options.censor
    if options.max_displacement:
        columns = [column for column in DISPLACEMENT_COLUMNS if column in table]
        remedy = "Add it, or omit `data.read.max_displacement`."
        require(columns, f"{path} has no framewise_displacement. {remedy}")
        is_outlier |= parse_numeric_column(path, table, columns[0]) > options.max_displacement
    return is_outlier


def _select_confounds(
    path: Path, table: pd.DataFrame, selection: str
) -> tuple[pd.DataFrame, list[str]]:
    """Return the selected columns as numbers, and warnings about those that are unavailable."""

    def match_columns(patterns: tuple[str, ...]) -> list[str]:
        return [name for name in table if any(fnmatchcase(name, glob) for glob in patterns)]

    columns, warnings = [], []
    for item in split_option_list(selection):
        patterns = STRATEGIES.get(item, (item.lower(), normalize_column_name(item)))
        require(
            (matches := match_columns(patterns)) or not patterns,
            f"`data.read.confounds` includes {item}, but {path} has only the columns "
            f"{format_truncated_list(table, 8)}. Select among those, or '*' for all.",
        )
        columns += matches
    if selection == "auto" and not match_columns(MOTION_COLUMNS):
        warnings.append(
            "its confounds have no motion columns such as trans_x, so only "
            f"{format_truncated_list(columns)} were regressed out. Set `data.read.confounds`."
        )
    numbers = {name: parse_numeric_column(path, table, name) for name in columns}
    # fMRIPrep writes n/a in every row if a run's tissue mask is empty.
    if empty_columns := [name for name in numbers if np.isnan(numbers[name]).all()]:
        names = format_truncated_list(empty_columns)
        require(
            len(empty_columns) < len(numbers),
            f"{path}: {names} has no values. Exclude the run, or change `data.read.confounds`.",
        )
        warnings.append(f"omitted {names} from its confounds, because every value is missing.")
    return pd.DataFrame(numbers, table.index).drop(columns=empty_columns), warnings


def _fill_regressors(
    path: Path, regressors: pd.DataFrame, censored: np.ndarray, is_filtered: bool
) -> np.ndarray:
    """Return (frames, confounds) values without missing ones in uncensored frames."""
    # A derivative has no first value. Frame 1 supplies it, as in nilearn's `load_confounds`, but a
    # filter would spread a censored frame's spike, so then the first uncensored frame does.
    fill_index = 1 + int(np.argmin(censored[1:])) if is_filtered else 1
    regressors.iloc[0] = regressors.iloc[0].fillna(regressors.iloc[fill_index])
    if (is_missing := regressors[~censored].isna()).any(axis=None):
        raise InputError(
            f"{path}, line {is_missing.any(axis=1).idxmax()}: "
            f"{format_truncated_list(regressors.columns[is_missing.any()])} has missing values. "
            "Fill them, or select other columns with `data.read.confounds`."
        )
    return regressors.to_numpy()
