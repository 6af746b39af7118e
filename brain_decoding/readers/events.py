"""Convert an events.tsv, FSL EV files or per-frame labels to labelled frame ranges of a run."""

from bisect import bisect_left, bisect_right
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from brain_decoding.core.feature_space import is_number
from brain_decoding.core.samples import MIN_FRAMES
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers.conventions import HCP_RUN_PATTERN
from brain_decoding.readers.delimited import read_rows
from brain_decoding.readers.formats import CONTAINERS
from brain_decoding.readers.frame_labels import read_frame_labels
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.sidecars import SidecarFiles
from brain_decoding.readers.tables import (
    build_table,
    find_column,
    find_header,
    is_missing,
    normalize_unicode,
    parse_numeric_column,
    read_named_columns,
    read_table_rows,
)
from brain_decoding.readers.timing import read_start_time

EVENT_COLUMNS = ("onset", "duration", "trial_type")
MAX_TRIAL_GAP_SECONDS = 4.0
"""Trials of one condition merge across gaps up to this long, which the BOLD response outlasts."""
MAX_OVERRUN_SECONDS = 30.0
"""An onset further past the end of the run indicates a wrong unit or repetition time."""
HCP_CONDITIONS = {
    "EMOTION": ("fear", "neut"),
    "GAMBLING": ("win", "loss"),
    "LANGUAGE": ("math", "story"),
    "MOTOR": ("lf", "lh", "rf", "rh", "t"),
    "RELATIONAL": ("match", "relation"),
    "SOCIAL": ("mental", "ment", "rnd"),
    "WM": tuple(f"{n}bk_{kind}" for n in "02" for kind in ("body", "faces", "places", "tools")),
}
"""Block conditions by task. The HCP's other EV files list cues, or the same trials by outcome."""


class Event(NamedTuple):
    """A labelled interval, in seconds from the start of the acquisition."""

    onset: float
    end: float
    label: str

    @property
    def duration(self) -> float:
        """In seconds."""
        return self.end - self.onset


class Block(NamedTuple):
    """A labelled half-open range of rows in the scan's file."""

    start: int
    stop: int
    label: str


def read_events(
    path: Path, label_column: str | None, classes: list[str], keep_unlabelled: bool = False
) -> list[Event] | None:
    """Return a run's events in the file's order; None if the file has per-frame labels.

    Args:
        path: A table of events, an EV file, or a directory of EV files.
        label_column: The table's column of conditions; trial_type if None or "".
        classes: The selected conditions, which determine the HCP's EV files that are read.
        keep_unlabelled: Also return the rows without a condition, with the label "".
    """
    require(path.exists(), f"{path}: no such file. Paths in a manifest are relative to it.")
    if (event_format := _detect_format(path)) == "table":
        return _read_events_table(path, label_column or "trial_type", keep_unlabelled)
    return _read_ev_files(path, classes) if event_format == "fsl" else None


def select_events(events: list[Event], classes: list[str]) -> list[Event]:
    """Return the events that have an onset and one of `classes`, or any label if none, sorted."""
    return sorted(
        event
        for event in events
        if event.label and not np.isnan(event.onset) and (not classes or event.label in classes)
    )


def check_onsets(
    events_path: Path, scan_path: Path, events: list[Event], times: np.ndarray
) -> None:
    """Reject sorted `events` that continue long after the last of the frame `times`."""
    if events and events[-1].onset > times[-1] + MAX_OVERRUN_SECONDS:
        raise InputError(
            f"{events_path}: the last onset is {events[-1].onset:g} s, but {scan_path.name} "
            f"ends at {times[-1]:g} s. Write onsets in seconds, and check "
            "`data.read.repetition_time`."
        )


def find_blocks(
    path: Path,
    scan: Scan,
    sidecars: SidecarFiles,
    label_column: str | None,
    classes: list[str],
    delay: float,
) -> tuple[list[Event], list[Block], list[str]]:
    """Find the frames of each block of a run.

    Args:
        path: The scan's file, for error messages.
        scan: The run, with its repetition time, frame numbers and censoring mask.
        sidecars: Supplies the events and the JSON metadata.
        label_column: The column or variable of conditions, if it is not the default.
        classes: The selected conditions; all if empty.
        delay: The haemodynamic delay, in seconds.

    Returns:
        All events; the selected blocks, in chronological order; and one label per selected event
        that was dropped for too few frames.
    """
    events_path = sidecars.events
    assert events_path
    all_events = read_events(events_path, label_column, classes)
    if all_events is None and not delay:  # frame indices suffice as times
        times, repetition_time = np.arange(len(scan.values), dtype=float), 1.0
    else:
        times, repetition_time = get_frame_times(path, scan, sidecars)
    if all_events is None:
        labels = read_frame_labels(events_path, scan, label_column)
        events = all_events = _group_frames(labels, times, repetition_time)
    else:
        events = merge_trials(select_events(all_events, []))
    events = [event for event in events if not classes or event.label in classes]
    check_onsets(events_path, path, events, times)
    return all_events, *_cut_blocks(events_path, events, scan, times - delay, repetition_time)


def _detect_format(path: Path) -> Literal["table", "fsl", "frames"]:
    if path.is_dir():
        return "fsl"
    if path.suffix.lower() in CONTAINERS:
        return "frames"
    is_txt = path.suffix.lower() == ".txt"
    rows = (read_rows(path, allow_empty=True) if is_txt else read_table_rows(path))[0]
    if find_header(rows, EVENT_COLUMNS[:2]) is not None:
        return "table"
    first_cells = [cell.replace(",", ".") for _, cells in rows[:1] for cell in cells if cell]
    is_fsl = not rows or (len(first_cells) == 3 and all(map(is_number, first_cells)))
    return "fsl" if is_txt and is_fsl else "frames"


def get_frame_times(path: Path, scan: Scan, sidecars: SidecarFiles) -> tuple[np.ndarray, float]:
    """Return the time of each frame on the events' clock, and the repetition time, in seconds."""
    if not scan.repetition_time:
        raise InputError(
            f"{path} has no repetition time, which events require. Set `data.read.repetition_time`."
        )
    if scan.frame_numbers is None:
        raise InputError(
            f"{path}: frames were removed without a record of their indices, so events cannot be "
            "aligned. Use a variant that was not scrubbed."
        )
    times = read_start_time(sidecars.json_files) + scan.frame_numbers * scan.repetition_time
    return times, scan.repetition_time


def _group_frames(labels: np.ndarray, times: np.ndarray, repetition_time: float) -> list[Event]:
    """Return one event for each sequence of frames with the same nonempty label."""
    events = []
    for label, group in groupby(range(len(labels)), lambda index: str(labels[index])):
        if label and (indices := list(group)):
            events.append(Event(times[indices[0]], times[indices[-1]] + repetition_time, label))
    return events


def _cut_blocks(
    events_path: Path, events: list[Event], scan: Scan, times: np.ndarray, repetition_time: float
) -> tuple[list[Block], list[str]]:
    """Return the blocks, and the labels of short events. `times` is the frames' minus the delay."""
    assert scan.censored is not None
    blocks: list[Block] = []
    dropped_labels, previous = [], None
    for event in events:
        # Subtract a millisecond, so that rounding does not move a boundary that falls on a frame.
        bounds = np.array([event.onset, event.end]) - 1e-3
        start, stop = np.searchsorted(times, bounds).tolist()
        start, duration = max(start, blocks[-1].stop) if blocks else start, event.duration
        if previous and duration >= (MIN_FRAMES - 1) * repetition_time:
            require(
                event.onset > previous.end - repetition_time,
                f"{events_path}: {previous.label} and {event.label} overlap at {event.onset:g} s, "
                "so frames would have two labels. Select conditions with `data.read.classes`.",
            )
        # A model cannot score a block that lost over half its frames to censoring or the run's end.
        min_frame_count = max(MIN_FRAMES, min(duration / repetition_time, len(times)) / 2)
        if (~scan.censored[start:stop]).sum() < min_frame_count:
            dropped_labels.append(event.label)
        else:
            blocks.append(Block(start, stop, event.label))
            previous = event
    return blocks, dropped_labels


def merge_trials(events: list[Event]) -> list[Event]:
    """Merge consecutive trials of one condition into blocks. `events` must be sorted."""
    merged: list[Event] = []
    onsets = [event.onset for event in events]
    latest_by_label: dict[str, tuple[int, Event]] = {}
    for event in events:
        index, trial = latest_by_label.get(event.label, (0, None))
        can_merge = False
        if trial and event.onset - (end := merged[index].end) <= MAX_TRIAL_GAP_SECONDS:
            between = events[bisect_right(onsets, trial.onset) : bisect_left(onsets, event.onset)]
            can_merge = not any(other.end > end and _is_trial(other, trial) for other in between)
        if can_merge:
            merged[index] = merged[index]._replace(end=max(end, event.end))
        else:
            index = len(merged)
            merged.append(event)
        latest_by_label[event.label] = index, event
    return merged


def _is_trial(event: Event, reference_trial: Event) -> bool:
    """Return False for a zero-duration event, such as a key press, unless trials have none too."""
    return event.end > event.onset or reference_trial.end == reference_trial.onset


def _read_events_table(path: Path, label_column: str, keep_unlabelled: bool) -> list[Event]:
    table = read_named_columns(path, EVENT_COLUMNS)
    column = find_column(table, label_column)
    problem = f"{path}: found the columns {format_truncated_list(table, 8)}"
    require({"onset", "duration"} <= set(table), f"{problem}. Add onset and duration, in seconds.")
    require(
        column,
        f"{problem}, but no {label_column}. Set `data.read.label` to the column of conditions.",
    )
    labels = table[column].mask(is_missing(table[column]), "")
    if not keep_unlabelled:
        table, labels = table[labels != ""], labels[labels != ""]
    onsets, durations = (parse_numeric_column(path, table, name) for name in ("onset", "duration"))
    return _build_events(path, table.index, onsets, np.nan_to_num(durations), list(labels))


def _read_ev_files(source: Path, classes: list[str]) -> list[Event]:
    """Read FSL's format: one file per condition, with rows of onset, duration and weight."""
    match_run = HCP_RUN_PATTERN.fullmatch
    run = match_run(source.name) or match_run(source.absolute().parent.name)
    hcp_conditions = HCP_CONDITIONS.get(run["task"], ()) if run else ()
    # Conditions outside `classes` are read too, because they still end a block.
    conditions = hcp_conditions if set(classes) <= set(hcp_conditions) else ()
    events = []
    for path in sorted(source.glob("[!.]*.txt")) if source.is_dir() else [source]:
        if path.stem == "Sync" or (conditions and normalize_unicode(path.stem) not in conditions):
            continue
        rows, names = read_rows(path, allow_empty=True)[0], ["onset", "duration", "weight"]
        table = build_table(path, [(0, names), *rows])
        onsets, durations, weights = (parse_numeric_column(path, table, name) for name in names)
        mask = weights != 0
        labels = [path.stem] * mask.sum()
        events += _build_events(path, table.index[mask], onsets[mask], durations[mask], labels)
    return events


def _build_events(
    path: Path, lines: pd.Index, onsets: np.ndarray, durations: np.ndarray, labels: list[str]
) -> list[Event]:
    """Return the events. The onset is NaN where it is missing, which BIDS allows."""
    if (is_invalid := ~(durations >= 0) & ~np.isnan(onsets)).any():
        raise InputError(
            f"{path}, line {lines[is_invalid][0]}: duration is {durations[is_invalid][0]:g}. "
            "Write 0 or more seconds."
        )
    ends = onsets + durations
    return list(map(Event, onsets.tolist(), ends.tolist(), map(normalize_unicode, labels)))
