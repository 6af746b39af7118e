"""Turn each run's events into samples, and keep count of the events that yield none."""

from collections import Counter
from pathlib import Path

import numpy as np

from brain_decoding.core.feature_space import is_number
from brain_decoding.core.samples import MIN_FRAMES
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers.events import Event, find_blocks, get_frame_times, read_events
from brain_decoding.readers.options import ReadOptions, split_option_list
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.sidecars import SidecarFiles
from brain_decoding.readers.tables import get_fuzzy_key, remove_zero_fraction
from brain_decoding.readers.targets import is_measurement
from brain_decoding.readers.trials import extract_trials, format_onset

type Row = dict[str, str]
type Sample = tuple[Row, Scan, tuple[int, int] | None]
"""A manifest row, the scan that holds its values, and its frames unless it has all of them."""

ONSET_TOLERANCE_SECONDS = 1e-3
SHORT_BLOCK = f"under {MIN_FRAMES} frames, or under half of its frames"
UNOBSERVED_TRIAL = "over half of its response censored or outside the run, or spans the whole run"


class EventSampler:
    """Cuts runs into blocks, or estimates their trials.

    Args:
        options: The read options.
        label_column: The column of conditions; "" for trial_type. None also reads trial_type, but
            means that samples inherit the scan's label, so `options.classes` does not filter them.

    Attributes:
        uses_trials: Whether samples are trials, and not blocks.
        classes: The selected conditions; all if empty.
        dropped_counts: The number of selected events with too few frames, by label.
        paths_without_samples: The runs that yielded no sample.
    """

    def __init__(self, options: ReadOptions, label_column: str | None):
        self.options, self.label_column, self.uses_trials = options, label_column, False
        self.classes = [] if label_column is None else split_option_list(options.classes)
        self.dropped_counts: Counter[str] = Counter()
        self.paths_without_samples: list[str] = []
        self._untimed_counts: Counter[str] = Counter()
        self._spellings: dict[str, tuple[str, Path]] = {}  # of labels, by fuzzy key
        self._first_labels: dict[str, str] = {}  # by their spelling without a zero fraction
        self._latest_trials: tuple[Scan, list[Sample]] | None = None

    @property
    def conditions(self) -> set[str]:
        """The labels of all events so far, whether selected or not."""
        return {label for label, _ in self._spellings.values()}

    def list_samples(
        self, row: Row, path: Path, scan: Scan, sidecars: SidecarFiles
    ) -> list[Sample]:
        """Return the blocks or trials of the run that `row` lists, which is read from `path`."""
        assert sidecars.events
        _require_series(path, scan)
        extract = self._estimate_trials if self.uses_trials else self._cut_blocks
        events, samples, dropped_labels = extract(path, scan, sidecars)
        if self.label_column is not None:
            self._check_spellings(sidecars.events, [event.label for event in events if event.label])
        self.dropped_counts.update(dropped_labels)
        self._untimed_counts.update(
            label
            for onset, _, label in events
            if label and np.isnan(onset) and (not self.classes or label in self.classes)
        )
        if not samples:
            self.paths_without_samples.append(row["path"])
        return [(row | cells, sample_scan, frames) for cells, sample_scan, frames in samples]

    def select_trial(
        self, row: Row, path: Path, scan: Scan, sidecars: SidecarFiles
    ) -> list[Sample]:
        """Return the trial at the `onset` of `row`; nothing if its label is not selected."""
        _require_series(path, scan)
        if self.classes and row.get("label", "") not in ("", *self.classes):
            return []
        if not self._latest_trials or self._latest_trials[0] is not scan:
            self._latest_trials = scan, self._estimate_trials(path, scan, sidecars)[1]
        cell = row["onset"].replace(",", ".")
        onset = float(cell) if is_number(cell) else np.nan
        matches = [
            (cells, estimate)
            for cells, estimate, _ in self._latest_trials[1]
            if abs(float(cells["onset"]) - onset) < ONSET_TOLERANCE_SECONDS
        ]
        matches = [
            match for match in matches if match[0].get("label") == row.get("label")
        ] or matches
        require(
            len(matches) == 1,
            f"{row['path']}: onset is {row['onset']}, but {len(matches)} selected trials with an "
            f"estimate begin then in {sidecars.events}. Write one trial's onset in seconds or, if "
            "the column means something else, rename it.",
        )
        [(cells, estimate)] = matches
        label = {"label": row["label"]} if row.get("label") else {}
        return [(row | cells | label, estimate, None)]

    def explain_no_samples(self, source: Path) -> None:
        """Raise `InputError` if excluded events are why `source` has no samples."""
        require(
            not self.dropped_counts,
            f"`data.read.events`: every trial has {UNOBSERVED_TRIAL}. Check the onsets, and "
            "`data.read.repetition_time`."
            if self.uses_trials
            else f"`data.read.events`: no event lasts {MIN_FRAMES} frames and keeps half of its "
            "frames after censoring, which a block must. Train with `data.read.trials` true, or "
            "omit the option to decode whole runs.",
        )
        require(
            not self._untimed_counts,
            f"{source}: every selected event lacks its onset. Check its events.",
        )

    def explain_absent_classes(self, absent_classes: list[str]) -> None:
        """Raise `InputError` if all events of one of `absent_classes` were excluded."""
        names = format_truncated_list(c for c in absent_classes if c in self.dropped_counts)
        require(
            not names,
            f"`data.read.classes`: every trial of {names} has {UNOBSERVED_TRIAL}. Select other "
            "classes."
            if self.uses_trials
            else f"`data.read.classes`: every block of {names} has {SHORT_BLOCK}. Select other "
            "classes, or set `data.read.trials` to true.",
        )

    def list_exclusions(self) -> list[str]:
        """Return a warning for each reason why runs or events were excluded."""
        warnings, unit = [], "trials" if self.uses_trials else "blocks"
        if paths := self.paths_without_samples:
            names = format_truncated_list(paths, 2)
            warnings.append(f"Excluded {len(paths)} runs without {unit}: {names}")
        reason = f"with under {MIN_FRAMES} frames, or under half of their frames"
        if self.uses_trials:
            reason = "whose response is mostly censored or outside the run, or spans all of it"
        for description, counts in (
            (f"{unit} {reason}", self.dropped_counts),
            ("events without an onset", self._untimed_counts),
        ):
            labels = format_truncated_list(f"{n} of {name}" for name, n in counts.items())
            if labels:
                is_total = is_measurement(self.conditions)
                warnings.append(f"Excluded {description}: {counts.total() if is_total else labels}")
        return warnings

    def _cut_blocks(
        self, path: Path, scan: Scan, sidecars: SidecarFiles
    ) -> tuple[list[Event], list[Sample], list[str]]:
        events, blocks, dropped_labels = find_blocks(
            path, scan, sidecars, self.label_column, self.classes, self.options.delay
        )
        samples: list[Sample] = [
            (self._build_cells(label, start=str(start), stop=str(stop)), scan, (start, stop))
            for start, stop, label in blocks
        ]
        return events, samples, dropped_labels

    def _estimate_trials(
        self, path: Path, scan: Scan, sidecars: SidecarFiles
    ) -> tuple[list[Event], list[Sample], list[str]]:
        assert sidecars.events
        events = read_events(sidecars.events, self.label_column, self.classes, keep_unlabelled=True)
        if events is None:
            raise InputError(
                f"{sidecars.events}: trials need a table with the columns onset, duration and "
                "trial_type, or FSL EV files. Per-frame labels do not separate consecutive trials "
                "of one condition. Supply such a table, or set `data.read.trials` to false."
            )
        times = get_frame_times(path, scan, sidecars)[0]
        trials, dropped_labels = extract_trials(
            sidecars.events, path, scan, times, events, self.classes, self.options.high_pass
        )
        samples: list[Sample] = [
            (self._build_cells(event.label, onset=format_onset(event.onset)), estimate, None)
            for event, estimate in trials
        ]
        return events, samples, dropped_labels

    def _build_cells(self, label: str, **cells: str) -> Row:
        column = "condition" if self.label_column is None else "label"
        return {column: self._unify_label(label)} | cells

    def _unify_label(self, label: str) -> str:
        """Return the first spelling of a whole number. pandas writes 3.0 if a run has an n/a."""
        if self.classes:  # events were selected by their own spelling
            return label
        return self._first_labels.setdefault(remove_zero_fraction(label), label)

    def _check_spellings(self, path: Path, labels: list[str]) -> None:
        """Reject two spellings of a selected condition, unless `data.read.classes` lists both."""
        selected_keys = set(map(get_fuzzy_key, self.classes))
        for label in map(self._unify_label, dict.fromkeys(labels)):
            key = get_fuzzy_key(label)
            first, first_path = self._spellings.setdefault(key, (label, path))
            is_selected = key in selected_keys or not self.classes
            if label != first and is_selected and not {label, first} <= set(self.classes):
                raise InputError(
                    f"{path} has the label {label!r}, and {first_path.name} has {first!r}. Use one "
                    "spelling or, if they are two conditions, list both in `data.read.classes`."
                )


def _require_series(path: Path, scan: Scan) -> None:
    require(scan.kind == "series", f"{path}: a matrix has no events. Omit `data.read.events`.")
