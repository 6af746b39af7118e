"""Validate scans against each other, and collect them as runs and samples."""

import logging
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from brain_decoding.core.feature_space import (
    SAME_REGIONS_REMEDY,
    FeatureSpace,
    are_numeric_ids,
    are_text_names,
    is_index_sequence,
    match_region_names,
)
from brain_decoding.core.geometry import Geometry, describe_geometry, match_geometry
from brain_decoding.core.provenance import DataSource, Kind
from brain_decoding.core.samples import (
    Run,
    SampleSet,
    compute_digest,
    format_sample_name,
    reorder_regions,
)
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers.layout import LayoutEvidence
from brain_decoding.readers.sample_metadata import SampleMetadata, encode_run
from brain_decoding.readers.scan import MAX_CONSTANT_FRACTION, Scan, check_finite
from brain_decoding.storage.rows import RowWriter

log = logging.getLogger(__name__)

SHARED_ATTRIBUTES = ("kind", "atlas", "template", "measure")
"""The attributes of `Scan` that must be equal in all scans that have them."""

Margins = tuple[int, int]
"""Empty columns to the left and right of a text file's numbers."""


class SampleCollector:
    """Puts each scan's regions in one order, writes its values once, and records its samples.

    Args:
        writer: The destination of the values.
        region_count: The expected number of regions, which decides whether a text file's empty
            edge columns are margins or missing regions.
        margins: The empty edge columns that every file has.
        collect_errors: Record each error in `errors` and continue, instead of raising the first.
    """

    def __init__(
        self,
        writer: RowWriter,
        region_count: int | None = None,
        margins: Margins = (0, 0),
        collect_errors: bool = False,
    ):
        self.writer, self.region_count, self.margins = writer, region_count, margins
        self.collect_errors = collect_errors
        self.rows: list[Mapping[str, str]] = []
        self.errors: list[str] = []
        self._views: list[tuple[int, int, int]] = []
        self._digests: list[str] = []
        self._runs: list[Run] = []
        self._region_counts: list[int] = []
        self._run_indices: dict[Hashable, int] = {}
        self._names_by_size: dict[int, list[str]] = {}
        self._ids_by_size: dict[int, list[str]] = {}
        self._shape_counts: Counter[tuple[int, Margins]] = Counter()
        self._first_examples: dict[str, dict] = {name: {} for name in SHARED_ATTRIBUTES}
        self._layout_evidence = LayoutEvidence()
        self._are_all_named = True
        self._last_names: list[str] | None = None
        self._last_order: list[int] | None = None
        self._first_geometry: tuple[Geometry, str] | None = None
        self._missing_sets: dict[bytes, list[int]] = {}
        self._paths_by_warning: dict[str, list[str]] = {}

    @contextmanager
    def catch_errors(self) -> Iterator[None]:
        """Record an error that the block raises if `collect_errors` is set; else propagate it."""
        try:
            yield
        except (InputError, OSError) as error:
            if not self.collect_errors:
                raise
            self.errors.append(str(error))

    def add_sample(
        self,
        row: Mapping[str, str],
        scan: Scan,
        run_key: Hashable,
        frames: tuple[int, int] | None = None,
    ) -> None:
        """Validate and record one sample.

        Args:
            row: Its manifest row.
            scan: Its whole run.
            run_key: Equal for all samples of one run, which is then stored once.
            frames: Its start and stop among the scan's frames; None for all of them.
        """
        name, (start, stop) = format_sample_name(row), frames or (0, len(scan.values))
        scan = self._restore_edge_regions(scan)
        stop = stop if scan.kind == "series" else len(scan.values)
        if not scan.region_names or scan.region_names is not self._last_names:
            self._last_order = self._find_region_order(name, scan)
        self._last_names, order = scan.region_names, self._last_order  # a file's samples share them
        values = _select_frames(scan, slice(start, stop), order)
        require(
            len(values) >= min(2, stop - start),
            f"{name}: nearly all its frames are censored. Leave it out.",
        )
        check_finite(name, values)
        # One frame of a series cannot show which regions are constant, but its run can.
        is_frame = len(values) == 1 < len(scan.values)
        compared = _select_frames(scan, slice(None), order) if is_frame else values
        constant_regions, region_count = _find_constant_regions(compared), values.shape[1]
        if scan.missing is not None and values.any():  # in a table, 0 is a value
            constant_regions = np.flatnonzero(scan.missing[order] if order else scan.missing)
        unit = FeatureSpace(region_count, geometry=scan.geometry).unit
        require(
            len(constant_regions) <= MAX_CONSTANT_FRACTION * region_count,
            f"{name}: {len(constant_regions)} of {region_count} {unit} are constant or missing; "
            f"the limit is {MAX_CONSTANT_FRACTION:.0%}. Check its coverage, or leave it out.",
        )
        self._shape_counts[region_count, scan.blank_edges] += 1
        for attribute, examples in self._first_examples.items():
            if value := getattr(scan, attribute):
                examples.setdefault(value.lower(), (value, name))
        self.rows.append(row)
        self._digests.append(compute_digest(values))
        if run_key not in self._run_indices:
            if stop - start < len(scan.values):
                values = _select_frames(scan, slice(None), order)
                constant_regions = _find_constant_regions(values)
            self._run_indices[run_key] = len(self._runs)
            self._runs.append(_describe_run(scan, self._intern_regions(constant_regions), order))
            self._region_counts.append(region_count)
            self.writer.append(values)
            # A model's region count already identifies the axis.
            if scan.stored_values is not None and region_count != self.region_count:
                self._layout_evidence.add_scan(scan.stored_values)
            for warning in scan.warnings:
                self._paths_by_warning.setdefault(warning, []).append(row["path"])
        self._views.append((self._run_indices[run_key], start, stop))

    def list_warnings(self) -> list[str]:
        """Return each distinct warning of the scans once, with the files that it concerns."""
        return [
            f"{format_truncated_list(paths, 2)}: {warning}"
            for warning, paths in self._paths_by_warning.items()
        ]

    def resolve_margins(self) -> tuple[int, Margins] | None:
        """Return the `region_count` and `margins` to reread with, if empty edge columns differ."""
        distinct_edges = {edges for _, edges in self._shape_counts}
        if self.region_count or len(distinct_edges) < 2:
            return None
        lefts, rights = zip(*distinct_edges, strict=True)
        margins = min(lefts), min(rights)
        widths: Counter[int] = Counter()
        for (region_count, edges), count in self._shape_counts.items():
            if sum(edges) == min(map(sum, distinct_edges)):
                widths[region_count + sum(edges) - sum(margins)] += count
        return widths.most_common(1)[0][0], margins

    def finalize(self, default_kind: Kind, are_files: bool = True) -> SampleMetadata:
        """Run the checks that need all scans, and return what was collected."""
        shared = {}
        for attribute, examples in self._first_examples.items():
            shared[attribute] = next((value for value, _ in examples.values()), None)
            with self.catch_errors():
                self._require_one_value(attribute)
        kind, atlas = shared["kind"] or default_kind, shared["atlas"]
        sizes = [self._region_counts[run_index] for run_index, _, _ in self._views]
        size = Counter(sizes).most_common(1)[0][0] if sizes else 0
        with self.catch_errors():
            self._require_frames_in_rows(are_files)
            self._check_region_counts(sizes, size, kind, are_files)
        # An atlas name distinguishes atlases, which the ids 1 to n would not.
        names = self._names_by_size.get(size) or (None if atlas else self._ids_by_size.get(size))
        first = self._first_geometry
        geometry = first[0] | {"template": shared["template"]} if first else None
        space = vars(FeatureSpace(size, names, atlas, geometry))
        missing_sets = list(self._missing_sets.values())
        set_indices = {id(regions): index for index, regions in enumerate(missing_sets)}
        runs = [encode_run(run, set_indices[id(run.missing_regions)]) for run in self._runs]
        samples = self.rows, self._views, self._digests, runs, self._region_counts
        return SampleMetadata(*samples, kind, space, shared["measure"], missing_sets)

    def _intern_regions(self, regions: np.ndarray) -> list[int]:
        """Return `regions` as a list, which all runs with the same ones share."""
        if (key := regions.tobytes()) not in self._missing_sets:
            self._missing_sets[key] = regions.tolist()
        return self._missing_sets[key]

    def _find_voxel_order(self, name: str, geometry: Geometry) -> list[int] | None:
        expected, first_name = self._first_geometry = self._first_geometry or (geometry, name)
        if geometry == expected:
            return None
        if (order := match_geometry(geometry, expected)) is None:
            raise InputError(
                f"{name}: `data.read.mask` selects {describe_geometry(geometry)}, which are not at "
                f"the locations of the {describe_geometry(expected)} of {first_name}. Resample "
                "all images to one grid."
            )
        return order

    def _require_frames_in_rows(self, are_files: bool) -> None:
        if self._layout_evidence.is_transposed(len(self._runs)):
            run, remedy = self._runs[0], "Transpose each array"
            remedy = "Set `data.read.layout` to regions_by_frames" if are_files else remedy
            raise InputError(
                f"{format_truncated_list(dict.fromkeys(row['path'] for row in self.rows), 2)}: the "
                "scans appear to be regions x frames, because adjacent columns correlate like "
                f"frames and adjacent rows do not. {remedy}. If the first scan does have "
                f"{run.length} frames and {self._region_counts[0]} regions, set `data.read.layout` "
                "to frames_by_regions."
            )

    def _check_region_counts(
        self, sizes: list[int], expected_size: int, kind: Kind, are_files: bool
    ) -> None:
        lengths = {run.length for run in self._runs}
        for row, (run_index, _, _), size in zip(self.rows, self._views, sizes, strict=True):
            if size != expected_size:
                remedy = "Parcellate all scans with one atlas."
                is_swapped = self._runs[run_index].length == expected_size
                if kind == "series" and (is_swapped or len(lengths) == 1):
                    remedy = "If it is regions x frames, transpose it"
                    remedy += " (if all files are, set `data.read.layout`)." if are_files else "."
                    remedy += "" if is_swapped else " Otherwise use one atlas for all scans."
                with self.catch_errors():
                    raise InputError(
                        f"{format_sample_name(row)}: found {size} regions where most have "
                        f"{expected_size}. {remedy}"
                    )

    def _find_region_order(self, name: str, scan: Scan) -> list[int] | None:
        """Return the permutation to the first scan's region order, or None if none is needed."""
        if scan.geometry:
            self._are_all_named = False
            return self._find_voxel_order(name, scan.geometry)
        names, size = scan.region_names, scan.values.shape[1]
        if names and are_numeric_ids(names):
            if (expected_ids := self._ids_by_size.setdefault(size, names)) != names:
                match_region_names(name, names, expected_ids)
            names = None if is_index_sequence(names) else names  # 1 to n contradict only other ids
        self._are_all_named &= are_text_names(names)
        if names and (expected := self._names_by_size.setdefault(size, names)) != names:
            return match_region_names(name, names, expected)
        return None

    def _require_one_value(self, attribute: str) -> None:
        examples = list(self._first_examples[attribute].values())
        if len(examples) > 1 and not (attribute == "atlas" and self._are_all_named):
            (first_value, first_name), (value, name) = examples[:2]
            is_optional = attribute in ("atlas", "template")
            alternative = f" or, {SAME_REGIONS_REMEDY}" if is_optional else ""
            raise InputError(
                f"{name}: its {attribute} is {value}, and that of {first_name} is {first_value}. "
                f"Use files of one {attribute}{alternative}."
            )

    def _restore_edge_regions(self, scan: Scan) -> Scan:
        """Pad with zeros where empty edge columns are missing regions and not margins."""
        left, right = map(operator.sub, scan.blank_edges, self.margins)
        deficit = (self.region_count or 0) - scan.values.shape[1]
        if not 0 < deficit <= left + right or (left and right and deficit < left + right):
            return scan
        columns = min(left, deficit), min(right, deficit)
        rows = columns if scan.kind == "connectivity" else (0, 0)
        return replace(scan, values=np.pad(scan.values, (rows, columns)))


def collect_scans(
    source: DataSource, rows: Iterable[Mapping[str, str]], scans: Iterable[Scan], kind: Kind
) -> SampleSet:
    """Create a `SampleSet` with one sample per scan; raise `InputError` on an invalid one."""
    collector = SampleCollector(writer := RowWriter())
    for index, (row, scan) in enumerate(zip(rows, scans, strict=True)):
        collector.add_sample(row, replace(scan, kind=kind), index)
    metadata = collector.finalize(kind, are_files=False)
    for warning in collector.list_warnings():
        log.warning("%s", warning)
    return metadata.create_sample_set(source, writer.to_array())


def _select_frames(scan: Scan, frames: slice, order: list[int] | None) -> np.ndarray:
    """Return the uncensored `frames`, with their regions in `order`."""
    values = scan.values[frames]
    if scan.censored is not None and scan.censored[frames].any():
        values = values[~scan.censored[frames]]
    return values if order is None else reorder_regions(values, order, scan.kind)


def _find_constant_regions(values: np.ndarray) -> np.ndarray:
    if len(values) == 1:  # a trial's estimate is 0 where its run is constant
        return np.flatnonzero(values[0] == 0)
    is_constant = values[0] == values[-1]
    if is_constant.any():  # rarely, so most samples need no pass over their frames
        is_constant = values.min(axis=0) == values.max(axis=0)
    return np.flatnonzero(is_constant)


def _describe_run(scan: Scan, missing_regions: list[int], order: list[int] | None) -> Run:
    censored_frames = [] if scan.censored is None else np.flatnonzero(scan.censored).tolist()
    absent_frames = None
    if (numbers := scan.frame_numbers) is not None:
        absent_frames = np.delete(np.arange(numbers[-1] + 1), numbers).tolist()
    facts = censored_frames, absent_frames, scan.repetition_time, missing_regions
    denoising = list(scan.steps), scan.confounds, scan.cosine_count
    coverage = None
    if scan.coverage is not None and scan.coverage.min() < 100:
        coverage = scan.coverage[0, order or slice(None)]
    return Run(len(scan.values), *facts, *denoising, scan.start_time, scan.trial, coverage)
