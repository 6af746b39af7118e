"""Determine a scan's repetition time, acquisition frame numbers and censored frames."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from brain_decoding.errors import InputError, convert_parse_errors, require
from brain_decoding.readers.conventions import parse_name
from brain_decoding.readers.options import MAX_REPETITION_TIME, MIN_REPETITION_TIME, ReadOptions
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.sidecars import SidecarFiles
from brain_decoding.readers.tables import parse_numeric_column, read_named_columns

DUMMY_FRAME_KEYS = ("NumberOfVolumesDiscardedByNonsteadyStatesDetector", "DummyScans")
QC_DUMMY_COLUMN = "num_dummy_volumes"
OUTLIER_COLUMNS = ("denoising", "framewise_displacement")
"""In order of preference. XCP-D's `denoising` column is the union of its censoring criteria."""
MIN_NONZERO_REGIONS = 8
"""With this many normally nonzero regions, an all-zero frame cannot be a coincidence."""


def add_timing(path: Path, scan: Scan, sidecars: SidecarFiles, options: ReadOptions) -> Scan:
    """Add timing and censoring information to a time series.

    Args:
        path: The scan's file.
        scan: A scan with values of shape (frames, regions).
        sidecars: Supplies the JSON metadata, outliers and quality control files.
        options: Its `repetition_time` and `dropped_frames` override the files.

    Returns:
        The scan with `repetition_time`, `frame_numbers`, `start_time`, `censored` and `kept` set.
        `frame_numbers` is None if frames were removed without a valid record of their indices.
    """
    metadata = _read_metadata(sidecars.json_files)
    frame_count, steps = len(scan.values), list(scan.steps)
    censored = _find_blank_frames(scan.values)
    is_scrubbed = scan.scrubbed or metadata.get("NumberOfVolumesDiscardedByMotionScrubbing")
    frame_numbers = None if is_scrubbed else np.arange(frame_count)
    if sidecars.outliers and (options.censor or options.events or sidecars.confounds):
        is_outlier = _read_outliers(sidecars.outliers)
        if len(is_outlier) == frame_count:
            censored |= is_outlier
            steps += ["outliers.tsv"] if options.censor else []
        elif (~is_outlier).sum() == frame_count:
            scan, frame_numbers = replace(scan, kept=~is_outlier), np.flatnonzero(~is_outlier)
            steps.append("censored by the pipeline")
        else:
            require(
                not options.censor,
                f"{sidecars.outliers}: found {len(is_outlier)} rows below its header, of which "
                f"{(~is_outlier).sum()} are 0, but {path.name} has {frame_count} frames. Provide a "
                "header and one row per frame, or set `data.read.censor` to false.",
            )
            frame_numbers = None
    if frame_numbers is not None:
        dummy_count = _get_dummy_count(path, frame_count, metadata, sidecars, options)
        frame_numbers = None if dummy_count is None else frame_numbers + dummy_count
    return replace(
        scan,
        repetition_time=options.repetition_time or _get_repetition_time(path, scan, metadata),
        censored=censored & options.censor,
        frame_numbers=frame_numbers,
        start_time=_get_start_time(metadata),
        steps=tuple(steps),
    )


def read_start_time(json_files: tuple[Path, ...]) -> float:
    """Return the first acquired frame's time in seconds, which slice timing correction shifts."""
    if (seconds := _get_start_time(metadata := _read_metadata(json_files))) is None:
        path = next(path for path in json_files if "StartTime" in _read_metadata((path,)))
        raise InputError(
            f"{path}: StartTime is {metadata['StartTime']!r}. Write it in seconds, such as 0.96."
        )
    return seconds


def _get_start_time(metadata: dict[str, Any]) -> float | None:
    """Return `StartTime`, or None if it is invalid, which is an error only with events."""
    seconds = metadata.get("StartTime", 0)
    is_valid = type(seconds) in (int, float) and abs(seconds) <= MAX_REPETITION_TIME
    return seconds if is_valid else None


def _read_outliers(path: Path) -> np.ndarray:
    """Return a mask of the frames that a table flags, with one element per row."""
    table = read_named_columns(path, OUTLIER_COLUMNS)
    is_outlier = np.zeros(len(table), bool)
    for column in [name for name in OUTLIER_COLUMNS if name in table][:1] or table:
        flags = np.nan_to_num(parse_numeric_column(path, table, column))
        if (is_invalid := ~np.isin(flags, (0, 1))).any():
            raise InputError(
                f"{path}, line {table.index[is_invalid][0]}: {column} is {flags[is_invalid][0]:g}. "
                "Write one row per frame, with 1 to censor it and 0 to keep it."
            )
        is_outlier |= flags == 1
    return is_outlier


def _read_metadata(json_files: tuple[Path, ...]) -> dict[str, Any]:
    """Merge the non-null entries of JSON files. Earlier files take precedence."""
    metadata: dict[str, Any] = {}
    for path in reversed(json_files):
        with convert_parse_errors(path, "JSON sidecar", "Correct it, or remove it."):
            contents = json.loads(path.read_bytes())
        if isinstance(contents, dict):
            metadata |= {key: value for key, value in contents.items() if value is not None}
    return metadata


def _find_blank_frames(values: np.ndarray) -> np.ndarray:
    """Return a (frames,) mask of frames that are all NaN or, as AFNI censors them, all zero."""
    is_blank, is_zero = np.isnan(values).all(axis=1), ~values.any(axis=1)
    if not is_zero.any():
        return is_blank
    nonzero_count = np.median(np.count_nonzero(values[~is_zero], axis=1).tolist() or 0)
    return is_blank | is_zero if nonzero_count >= MIN_NONZERO_REGIONS else is_blank


def _get_repetition_time(path: Path, scan: Scan, metadata: dict[str, Any]) -> float | None:
    seconds, rate = metadata.get("RepetitionTime"), metadata.get("SamplingFrequency")
    is_halfpipe = "feature" in parse_name(path.name).entities  # its "frequency" may be in seconds
    if seconds is None and isinstance(rate, int | float) and rate > 0 and not is_halfpipe:
        seconds = round(1 / rate, 6)
    if seconds is None:
        seconds = scan.repetition_time or None
    require(
        seconds is None
        or (
            type(seconds) in (int, float) and MIN_REPETITION_TIME <= seconds <= MAX_REPETITION_TIME
        ),
        f"{path}: its header or sidecar gives a repetition time of {seconds!r} seconds. Set "
        "`data.read.repetition_time` to the correct value.",
    )
    return seconds and float(seconds)


def _get_dummy_count(
    path: Path,
    frame_count: int,
    metadata: dict[str, Any],
    sidecars: SidecarFiles,
    options: ReadOptions,
) -> int | None:
    """Return the number of frames that a pipeline removed from the run's start; None if invalid."""
    if options.dropped_frames is not None:
        return options.dropped_frames
    counts = [(key, metadata[key]) for key in DUMMY_FRAME_KEYS if key in metadata]
    if sidecars.quality and QC_DUMMY_COLUMN in (table := read_named_columns(sidecars.quality)):
        values = parse_numeric_column(sidecars.quality, table, QC_DUMMY_COLUMN)[:1]
        counts[:0] = [(QC_DUMMY_COLUMN, value) for value in values[~np.isnan(values)].tolist()]
    key, count = counts[0] if counts else ("", 0)
    is_valid = type(count) in (int, float) and count in range(frame_count + 1)
    require(
        is_valid or not sidecars.events,
        f"{path}: its sidecar gives {key} as {count!r}, so events cannot be aligned. Set "
        "`data.read.dropped_frames` to the number of initial frames that the pipeline removed.",
    )
    return int(count) if is_valid else None
