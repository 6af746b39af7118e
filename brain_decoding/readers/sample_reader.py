"""Turn the rows that a source lists into samples: open files and stacks, and apply events."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from brain_decoding.core.progress import create_progress_bar
from brain_decoding.core.provenance import Kind
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers.collector import SampleCollector
from brain_decoding.readers.event_samples import EventSampler, Row, Sample
from brain_decoding.readers.events import Event, read_events
from brain_decoding.readers.folders.discovery import MANIFEST, DiscoveredSource
from brain_decoding.readers.formats import ScanFile
from brain_decoding.readers.gifti import list_atlas_files
from brain_decoding.readers.manifest import parse_repetition_times, resolve_path
from brain_decoding.readers.options import ReadOptions, split_option_list
from brain_decoding.readers.prefetching import prefetch_files
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.sidecars import SidecarFiles, SidecarFinder, check_events_unambiguous
from brain_decoding.readers.trials import is_event_related

SERIES_OPTIONS = ("detrend", "high_pass", "low_pass", "max_displacement")


@dataclass(frozen=True)
class InputFile:
    """A file, with everything that determines how it is read."""

    path: Path
    sidecars: SidecarFiles
    repetition_time: float | None


class SampleReader:
    """Reads the samples of a discovered source. The constructor only locates the files.

    Args:
        discovery: The source's rows.
        kind: What the arrays are, if the format does not define it.
        options: How to read them.
        for_training: Whether the labels and events that `options` name must be present.
    """

    def __init__(
        self, discovery: DiscoveredSource, kind: Kind, options: ReadOptions, for_training: bool
    ):
        self.discovery, self.kind, self.options = discovery, kind, options
        self.for_training, self.classes = for_training, split_option_list(options.classes)
        self.entries: list[tuple[Row, InputFile, str]] = []  # the string is the path's #fragment
        self._sampler = EventSampler(options, discovery.event_column)
        finder, located, table = SidecarFinder(options), {}, discovery.table
        needs_timing = options.needs_timing or "events_file" in table
        times = parse_repetition_times(discovery.source, table) if needs_timing else None
        columns = table.columns.tolist()
        for index, cells in enumerate(table.to_numpy(object).tolist()):  # `to_dict` is slow
            row = dict(zip(columns, cells, strict=True))
            is_labelled_by_events = self._uses_events(row) and discovery.event_column is not None
            is_other_class = self.classes and row.get("label", "") not in ("", *self.classes)
            if is_other_class and not is_labelled_by_events:
                continue
            repetition_time = (times and times[index]) or options.repetition_time
            key = row["path"], row.get("confounds_file"), row.get("events_file"), repetition_time
            if key not in located:
                located[key] = self._locate_file(row, finder, repetition_time)
            self.entries.append((row, *located[key]))
        events = [
            (file.path, file.sidecars.events, bool(row.get("events_file")))
            for row, file, _ in self.entries
            if self._uses_events(row)
        ]
        check_events_unambiguous(events, options.get_path("events"))

    def list_paths(self) -> list[Path]:
        """Return every file that will be read, once."""
        files = dict.fromkeys(file for _, file, _ in self.entries)
        paths = [path for file in files for path in (file.path, *file.sidecars.list_files())]
        atlas = self.options.get_path("atlas")
        return list(dict.fromkeys([*paths, *(list_atlas_files(atlas) if atlas else [])]))

    def read_into(self, collector: SampleCollector) -> list[str]:
        """Add each sample to `collector`, in order. Return warnings about what was excluded."""
        self._sampler = EventSampler(self.options, self.discovery.event_column)
        has_events = any(file.sidecars.events for _, file, _ in self.entries)
        needs_events = any(self._uses_events(row) for row, _, _ in self.entries)
        require(
            has_events or not (needs_events and self.for_training),
            f"`data.read.events`: found no events.tsv or EVs directory for "
            f"{self.discovery.directory}. Set it to the raw BIDS directory, or list the files in a "
            "manifest's events_file column.",
        )
        self._sampler.uses_trials, entries = self._uses_trials, []
        for row, file, fragment in self.entries:
            if has_events and self._uses_events(row) and not file.sidecars.events:
                self._sampler.paths_without_samples.append(row["path"])
            else:
                entries.append((row, file, fragment))
        remaining_counts, open_files = Counter(file for _, file, _ in entries), {}
        tasks = [(file.path, partial(self._open_file, file)) for file in remaining_counts]
        progress = create_progress_bar("Reading", len(entries), iterable=entries, unit="scan")
        with closing(prefetch_files(tasks, self.options)) as openers:
            for row, file, fragment in progress:
                if file not in open_files:
                    open_files[file] = next(openers)
                with collector.catch_errors():
                    self._add_samples(row, file, fragment, open_files[file](), collector)
                remaining_counts[file] -= 1
                if not remaining_counts[file]:
                    del open_files[file]
        if not collector.errors:
            with collector.catch_errors():
                self._require_samples(collector.rows)
        warnings = self._sampler.list_exclusions()
        if needs_events and not has_events:
            warnings.append("Found no events, so each run is one sample.")
        return warnings

    @cached_property
    def _uses_trials(self) -> bool:
        """Whether samples are trials. One decision covers the source, as samples have one kind."""
        options, entries = self.options, self.entries
        uses_events = [self._uses_events(row) for row, _, _ in entries]
        is_implied = self._lists_trials() or (self.kind == "activation" and any(uses_events))
        if not (options.trials or is_implied):
            # A model of trials has the kind activation, so any other model was trained on blocks.
            is_automatic = options.trials is None and self.for_training and all(uses_events)
            return is_automatic and is_event_related(self._iter_events(), self._sampler.classes)
        require(
            options.trials is not False,
            "`data.read.trials` is false, but events with `data.kind` activation, and rows with "
            "an onset, are trials. Omit it or, if the files are activation maps, their events.",
        )
        paths = [
            row["path"] for (row, _, _), uses in zip(entries, uses_events, strict=True) if not uses
        ]
        require(
            not paths,
            f"{format_truncated_list(dict.fromkeys(paths), 2)}: trials need each run's events, and "
            "no start or stop. Set `data.read.events` or fill the manifest's events_file column "
            "or, if the files are activation maps, set `data.read.trials` to false.",
        )
        require(
            not entries or any(file.sidecars.events for _, file, _ in entries),
            f"{self.discovery.source}: found no events, which trials need. Set `data.read.events` "
            "to the raw BIDS directory or, if the files are activation maps, set it and "
            "`data.read.trials` to false.",
        )
        return True

    def _lists_trials(self) -> bool:
        """Return whether a scan is listed at several onsets, which no covariate would be."""
        rows = [row for row, _, _ in self.entries if not (row.get("start") or row.get("stop"))]
        keys = {(row["path"], row["onset"]) for row in rows if row.get("onset")}
        return len(keys) > len(dict(keys))

    def _iter_events(self) -> Iterator[tuple[list[Event], float]]:
        """Yield each run's events and repetition time. One scan per task is read for the latter."""
        column, classes = self.discovery.event_column, self._sampler.classes
        times_by_task: dict[str, float | None] = {}
        for row, file, fragment in self.entries:
            with suppress(InputError, OSError):  # reading the run reports it
                if not (
                    file.sidecars.events
                    and (events := read_events(file.sidecars.events, column, classes))
                ):
                    continue
                if not (file.repetition_time or times_by_task.get(task := row.get("task", ""))):
                    opened = self._open_file(file)
                    name = next(iter(opened.select_scans(fragment).values()))
                    times_by_task[task] = opened.read_scan(name).repetition_time
                if repetition_time := file.repetition_time or times_by_task[task]:
                    yield events, repetition_time

    def _open_file(self, file: InputFile) -> ScanFile:
        options = replace(self.options, repetition_time=file.repetition_time)
        kind = "series" if self._sampler.uses_trials else self.kind
        return ScanFile(file.path, kind, options, file.sidecars)

    def _add_samples(
        self, row: Row, file: InputFile, fragment: str, opened: ScanFile, collector: SampleCollector
    ) -> None:
        for scan_fragment, scan_name in opened.select_scans(fragment).items():
            path = row["path"].removesuffix(f"#{fragment}")
            scan_row = row | {"path": f"{path}#{scan_fragment}" if scan_fragment else path}
            with collector.catch_errors():
                scan = self._flag_ignored_options(opened.read_scan(scan_name))
                for sample_row, sample_scan, frames in self._list_samples(scan_row, file, scan):
                    # Each trial is stored as a run of its own.
                    run_key = len(collector.rows) if self._uses_trials else (file, scan_name)
                    collector.add_sample(sample_row, sample_scan, run_key, frames)

    def _flag_ignored_options(self, scan: Scan) -> Scan:
        """Add a warning to a matrix or a map if options that only apply to a series are set."""
        if scan.kind == "series" or not self.for_training:
            return scan
        names = [name for name in SERIES_OPTIONS if getattr(self.options, name)]
        names += [] if self.options.confounds in ("auto", "none") else ["confounds"]
        noun = "a matrix" if scan.kind == "connectivity" else "an activation map"
        warnings = [f"`data.read.{name}` cannot be applied to {noun}." for name in names]
        return replace(scan, warnings=(*scan.warnings, *warnings))

    def _locate_file(
        self, row: Row, finder: SidecarFinder, repetition_time: float | None
    ) -> tuple[InputFile, str]:
        resolve = partial(resolve_path, self.discovery.directory)
        path, fragment = resolve(row["path"]), ""
        if "#" in row["path"] and not path.exists():
            file_name, _, fragment = row["path"].rpartition("#")
            path = resolve(file_name)
        events_path = resolve(cell) if (cell := row.get("events_file")) else None
        sidecars = finder.find_sidecars(path, events_path)
        if cell := row.get("confounds_file"):
            sidecars = replace(sidecars, confounds=resolve(cell))
        return InputFile(path, sidecars, repetition_time), fragment

    def _uses_events(self, row: Row) -> bool:
        is_requested = self.options.events or row.get("events_file")
        return bool(is_requested) and not (row.get("start") or row.get("stop"))

    def _list_samples(self, row: Row, file: InputFile, scan: Scan) -> list[Sample]:
        """Return the samples that `row` stands for."""
        if self._uses_events(row) and file.sidecars.events:
            if self._uses_trials and row.get("onset") and self.discovery.layout == MANIFEST:
                return self._sampler.select_trial(row, file.path, scan, file.sidecars)
            return self._sampler.list_samples(row, file.path, scan, file.sidecars)
        if not (row.get("start") or row.get("stop")):
            return [(row, scan, None)]
        noun = "a connectivity matrix" if scan.kind == "connectivity" else "an activation map"
        require(
            scan.kind == "series", f"{row['path']}: start and stop cannot cut {noun}. Remove them."
        )
        frame_count = len(scan.values)
        start, stop = int(row.get("start") or 0), int(row.get("stop") or frame_count)
        require(
            start < stop <= frame_count,
            f"{row['path']}: start {start} and stop {stop} do not fit its {frame_count} "
            "frames. Frames count from 0, and stop is exclusive.",
        )
        return [(row, scan, (start, stop))]

    def _require_samples(self, rows: list) -> None:
        if not rows:
            self._sampler.explain_no_samples(self.discovery.source)
        labels = {row.get("label", "") for row in rows}
        absent = [name for name in self.classes if name not in labels]
        if self.for_training:
            self._sampler.explain_absent_classes(absent)
        conditions = self._sampler.conditions
        known = sorted(conditions or set(self.discovery.table.get("label", [])) - {""} or labels)
        reference = f" against {format_truncated_list(known, 10)}" if known else ""
        require(
            not absent or (rows and not self.for_training),
            f"`data.read.classes`: no sample has the label {format_truncated_list(absent)}. Check "
            f"its spelling{reference}, or set the option to null.",
        )
        require(rows, f"{self.discovery.directory}: its events have no labels. Check them.")
