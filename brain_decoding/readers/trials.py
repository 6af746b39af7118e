"""Recognise event-related designs, and convert a run's events to one activation map each."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from brain_decoding.core.samples import MIN_FRAMES, TrialAcquisition
from brain_decoding.errors import require
from brain_decoding.readers.events import Event, check_onsets, merge_trials, select_events
from brain_decoding.readers.scan import Scan, check_finite
from brain_decoding.readers.targets import is_measurement
from brain_decoding.readers.trials_glm import estimate_trials

TRIAL_STEP = "trial GLM"
"""The element of `Run.steps` that marks a trial's estimate."""
MIN_BLOCK_SPACING_SECONDS = 8.0
"""The responses to events that begin closer together overlap too much to be cut apart."""
MIN_BLOCK_FRACTION = 0.9
"""Of a block condition's merged events. In a random order, some trials merge by chance."""
MIN_TRIAL_SECONDS = 4.0
"""A shorter trial counts as this long, which is about the width of its response."""
MAX_EVENT_COUNT, MAX_DESIGN_VALUE_COUNT = 5000, 2**25


def is_event_related(runs: Iterable[tuple[list[Event], float]], classes: list[str]) -> bool:
    """Return whether the selected conditions spend more time in trials than in blocks.

    Comparing times keeps the cues and key presses of a block design from deciding, and the
    instructions of an event-related one.

    Args:
        runs: Each run's events and repetition time.
        classes: The selected conditions; all if empty.
    """
    merged_runs, flags = [], defaultdict(list)
    for all_events, repetition_time in runs:
        events = select_events(merge_trials(select_events(all_events, [])), classes)
        merged_runs.append(events)
        blocks = _find_separable_events(events, repetition_time)
        for event in events:
            flags[event.label].append(event in blocks)
    if is_measurement(event.label for events in merged_runs for event in events):
        # Its values are one condition. Judged singly, each separable trial would be a block.
        is_block = np.concatenate(list(flags.values())).mean() >= MIN_BLOCK_FRACTION
        block_labels = set(flags) if is_block else set()
    else:
        block_labels = {label for label in flags if np.mean(flags[label]) >= MIN_BLOCK_FRACTION}
    block_seconds = trial_seconds = 0.0
    for events in merged_runs:
        block_end = -np.inf
        for event in sorted(events, key=lambda event: (event.onset, -event.end)):
            if event.label in block_labels:
                block_seconds += event.duration
                block_end = max(block_end, event.end)
            elif event.end > block_end:
                trial_seconds += max(event.duration, MIN_TRIAL_SECONDS)
    return trial_seconds > block_seconds


def _find_separable_events(events: list[Event], repetition_time: float) -> set[Event]:
    """Return the sorted `events` that last `MIN_FRAMES`, and that no other follows too closely."""
    long_events = [e for e in events if e.duration > MIN_FRAMES * repetition_time - 1e-3]
    return set(long_events) - {
        event
        for event, successor in pairwise(long_events)
        if max(successor.onset, event.end) - event.onset < MIN_BLOCK_SPACING_SECONDS
    }


def extract_trials(
    events_path: Path,
    scan_path: Path,
    scan: Scan,
    times: np.ndarray,
    events: list[Event],
    classes: list[str],
    high_pass: float | None = None,
) -> tuple[list[tuple[Event, Scan]], list[str]]:
    """Estimate the activation of each selected event of a run.

    Args:
        events_path: The events' file, for error messages.
        scan_path: The run's file, for error messages.
        scan: The run.
        times: The time of each of its frames on the events' clock, in seconds.
        events: All its events. Those without a label or outside `classes` are modelled too.
        classes: The selected conditions; all if empty.
        high_pass: The cutoff in Hz, if the run was filtered.

    Returns:
        The trials in chronological order, each with a scan of shape (1, features); and one label
        per selected event that has no valid estimate.
    """
    assert scan.censored is not None
    assert scan.repetition_time
    selected = select_events(events, classes)
    check_onsets(events_path, scan_path, selected, times)
    if not selected or (~scan.censored).sum() < MIN_FRAMES:
        return [], [event.label for event in selected]
    for first, second in pairwise(selected):
        require(
            first[:2] != second[:2],
            f"{events_path}: {first.label} and {second.label} have the same onset, "
            f"{first.onset:g} s, and duration, so one estimate would have two labels. List each "
            "trial once, or select conditions with `data.read.classes`.",
        )
    intervals = sorted({event[:2] for event in events if not np.isnan(event.onset)})
    require(
        len(intervals) <= min(MAX_EVENT_COUNT, MAX_DESIGN_VALUE_COUNT // len(times)),
        f"{events_path}: {len(intervals)} events in {len(times)} frames are past the limit of "
        f"{MAX_EVENT_COUNT} events and {MAX_DESIGN_VALUE_COUNT} events x frames. Split the run.",
    )
    check_finite(scan_path, scan.values[~scan.censored] if scan.censored.any() else scan.values)
    onsets, ends = np.array(intervals).T
    estimates, is_valid, lost = estimate_trials(scan, times, onsets, ends - onsets, high_pass)
    indices = {interval: index for index, interval in enumerate(intervals)}
    template = replace(
        scan,
        kind="activation",
        repetition_time=None,
        censored=None,
        frame_numbers=None,
        kept=None,
        confounds=None,
        cosine_count=0,
        steps=(*scan.steps, TRIAL_STEP),
    )
    trials, excluded_labels = [], []
    for event in selected:
        if is_valid[index := indices[event[:2]]]:
            # Rounded, or the confound analysis would rank rounding errors.
            facts = round(float(lost[index]), 2), round(event.duration, 3)
            trial = TrialAcquisition(float(scan.repetition_time), *facts)
            trials.append((event, replace(template, values=estimates[index][None], trial=trial)))
            template = replace(template, warnings=())  # they concern the run
        else:
            excluded_labels.append(event.label)
    return trials, excluded_labels


def format_onset(seconds: float) -> str:
    """Return the `onset` cell of a trial's manifest row."""
    return np.format_float_positional(seconds + 0.0, 6, trim="-")
