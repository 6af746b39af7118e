"""Whole runs, and samples as views of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xxhash

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource, Kind
from brain_decoding.core.split_plan import GroupColumn
from brain_decoding.core.targets import parse_measurements
from brain_decoding.storage.rows import RowWriter

if TYPE_CHECKING:  # `inspect` does not import torch
    import torch

MIN_FRAMES = 4
"""Correlations of fewer frames are meaningless."""
STRATUM_COUNT, MIN_STRATUM_SIZE = 4, 10


class TrialAcquisition(NamedTuple):
    """The acquisition facts of a trial, which is stored as a `Run` of one row.

    Attributes:
        repetition_time: Seconds per frame of the run that it was estimated from.
        censored_fraction: Of its response's sum of squares, censored or outside that run.
        duration: Of its event, in seconds.
    """

    repetition_time: float
    censored_fraction: float
    duration: float


@dataclass(frozen=True)
class Run:
    """The acquisition facts of one run, or of one supplied matrix.

    Attributes:
        frame_count: Rows in the file, censored ones included.
        censored_frames: Indices of the rows that are excluded, in ascending order.
        absent_frames: Indices, in the acquisition, of the frames that a pipeline removed from the
            file. None if frames were removed without a record.
        repetition_time: Seconds per frame, if known.
        missing_regions: Indices of the regions that are constant or missing throughout.
        steps: The reading and denoising steps that were applied.
        confounds: The regressors that reading removed, other than the trend and the cosines,
            (length, confounds). None if it regressed none.
        cosine_count: Number of drift cosines that it removed with them.
        start_time: The first acquired frame's time on the events' clock, in seconds; None if the
            sidecar's `StartTime` is invalid.
        trial: Set if it is a trial's estimate.
        coverage: The percentage of each region's voxels or vertices that have data, (regions,),
            uint8. None if all are complete, or if reading did not apply an atlas.
    """

    frame_count: int
    censored_frames: list[int] = field(default_factory=list)
    absent_frames: list[int] | None = field(default_factory=list)
    repetition_time: float | None = None
    missing_regions: list[int] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    confounds: np.ndarray | None = field(default=None, compare=False)
    cosine_count: int = 0
    start_time: float | None = 0
    trial: TrialAcquisition | None = None
    coverage: np.ndarray | None = field(default=None, compare=False)

    @property
    def length(self) -> int:
        """Number of uncensored frames, which are the stored ones."""
        return self.frame_count - len(self.censored_frames)

    def get_frame_indices(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return the file's uncensored row indices from `start` to before `stop`."""
        frames = np.arange(start, self.frame_count if stop is None else stop)
        return frames[~np.isin(frames, self.censored_frames)] if self.censored_frames else frames

    def get_frame_times(self) -> np.ndarray:
        """Return each file row's time on the events' clock, in seconds; NaN if unknown."""
        if self.absent_frames is None or self.repetition_time is None or self.start_time is None:
            return np.full(self.frame_count, np.nan)
        return self.start_time + self.get_acquisition_indices() * self.repetition_time

    def get_acquisition_indices(self) -> np.ndarray:
        """Return each file row's index in the acquisition, as far as removals were recorded."""
        absent_frames = self.absent_frames or []
        return np.delete(np.arange(self.frame_count + len(absent_frames)), absent_frames)


@dataclass(frozen=True)
class SampleSet:
    """All samples of one source. A sample is a frame range of a run, or a supplied matrix.

    The runs' uncensored frames are concatenated in `run_values`, which is memory-mapped if large.
    `values` is that same array until `map_samples` transforms the samples.

    Attributes:
        source: Where the samples come from.
        metadata: The manifest as text, one row per sample.
        kind: Whether rows are frames, or rows of connectivity matrices.
        space: What the columns are.
        runs: The acquisition facts of each run.
        run_values: (rows, regions), float32.
        views: Each sample's run index, and its start and stop as rows of the file, (samples, 3).
        values: (rows, regions), float32; the array that `offsets` and `lengths` index.
        offsets: Each sample's first row in `values`, (samples,).
        lengths: Each sample's row count, (samples,).
        repetition_times: Each sample's current seconds per frame, NaN if unknown, (samples,).
            None if repetition times are to be ignored.
        measure: How matrices were computed or, for a model of matrices, are to be computed.
        notes: What was done to each sample that its prediction should mention, (samples,).
        is_detrended: Whether reading detrended the series; None for matrices and for a mixture.
        has_inferred_groups: Whether the `subject` column holds clusters instead of subject ids.
        segment_length: If set, a longer sample consists of separately denoised segments of this
            many rows, which may overlap in time. No window spans two.
        file_frames: After acquisition matching, the frame in the file of each of a sample's rows.
        is_regression: Whether the labels are a measurement.
        group_names: The cache of `compute_group_names`, which planning one run calls many times.
    """

    source: DataSource
    metadata: pd.DataFrame
    kind: Kind
    space: FeatureSpace
    runs: list[Run]
    run_values: np.ndarray
    views: np.ndarray
    values: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    repetition_times: np.ndarray | None = None
    measure: str | None = None
    notes: np.ndarray | None = None
    is_detrended: bool | None = None
    has_inferred_groups: bool = False
    segment_length: int | None = None
    file_frames: list[np.ndarray | None] | None = None
    is_regression: bool = False
    group_names: dict[GroupColumn, np.ndarray] = field(default_factory=dict, init=False)
    _tensors: dict[torch.device, torch.Tensor] = field(default_factory=dict, init=False)

    @classmethod
    def from_runs(
        cls, runs: list[Run], values: np.ndarray, views: np.ndarray | None = None, **fields: Any
    ) -> Self:
        """Create samples as views of runs.

        Args:
            runs: The acquisition facts.
            values: The runs' uncensored frames, concatenated, (rows, regions).
            views: (samples, 3); by default each run is one sample.
            **fields: `source`, `metadata`, `kind`, `space`, and any optional attribute.
        """
        if views is None:
            views = np.array([(index, 0, run.frame_count) for index, run in enumerate(runs)])
        bounds = views[:, 1:].copy()
        for sample_bounds, run_index in zip(bounds, views[:, 0].tolist(), strict=True):
            if censored_frames := runs[run_index].censored_frames:
                sample_bounds -= np.searchsorted(censored_frames, sample_bounds)
        run_offsets = _compute_offsets([run.length for run in runs])
        repetition_times = np.array([run.repetition_time for run in runs], float)[views[:, 0]]
        return cls(
            runs=runs,
            run_values=values,
            views=views,
            values=values,
            offsets=run_offsets[views[:, 0]] + bounds[:, 0],
            lengths=bounds[:, 1] - bounds[:, 0],
            **{"repetition_times": repetition_times} | fields,
        )

    def __len__(self) -> int:
        return len(self.metadata)

    @property
    def labels(self) -> np.ndarray:
        """Each sample's target as text, or "" if it has none, (samples,)."""
        return self.get_column("label")

    @property
    def repetition_time(self) -> float | None:
        """The 90th percentile of the known repetition times, in seconds."""
        if self.repetition_times is None or np.isnan(self.repetition_times).all():
            return None
        return float(np.nanquantile(self.repetition_times, 0.9, method="higher"))

    @cached_property
    def digests(self) -> np.ndarray:
        """A hash of each sample's values, which identifies it under any name, (samples,)."""
        return np.array([compute_digest(self.get_values(index)) for index in range(len(self))])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the values, subjects, labels and given splits; independent of file paths."""
        columns = [self.digests, *map(self.get_column, ("subject", "label", "split", "fold"))]
        return xxhash.xxh3_128_hexdigest(repr([column.tolist() for column in columns]).encode())

    def get_column(self, name: str) -> np.ndarray:
        """Return a metadata column as text, (samples,); empty strings if it does not exist."""
        if name not in self.metadata:
            return np.full(len(self), "")
        return self.metadata[name].to_numpy(str)

    def get_strata(self, indices: np.ndarray, max_count: int = STRATUM_COUNT) -> np.ndarray:
        """Return the labels at `indices`; of a measurement, its quantile bins among them, as text.

        Bins stand in for classes wherever samples are stratified or confounds are corrected.
        """
        labels = self.labels[indices]
        if not self.is_regression:
            return labels
        values = pd.Series(parse_measurements(labels))
        bin_count = np.clip(values.count() // MIN_STRATUM_SIZE, 2, max_count)
        bins = ((values.rank() - 0.5) * bin_count // max(1, values.count())).fillna(0).astype(int)
        bounds = [values.groupby(bins).transform(name) for name in ("min", "max")]
        names = [f"{low:.12g} to {high:.12g}" for low, high in zip(*bounds, strict=True)]
        return np.where(values.isna(), "", names)

    def get_name(self, index: int | np.integer) -> str:
        """Return the name of a sample for use in messages."""
        return format_sample_name(self.metadata.iloc[index])

    def get_values(self, index: int) -> np.ndarray:
        """Return one sample, (frames, regions) or (regions, regions), without copying."""
        return self.values[self.offsets[index] : self.offsets[index] + self.lengths[index]]

    def get_file_frames(self, index: int) -> np.ndarray:
        """Return the nearest frame in the file to each of a sample's rows, (length,)."""
        if self.file_frames and (frames := self.file_frames[index]) is not None:
            return frames
        frames = self.get_run(index).get_frame_indices(*self.views[index, 1:])
        return frames[np.linspace(0, len(frames) - 1, self.lengths[index]).round().astype(int)]

    def get_run(self, index: int) -> Run:
        """Return the run that the sample at `index` is a view of."""
        return self.runs[self.views[index, 0]]

    def get_run_values(self, run_index: int) -> np.ndarray:
        """Return a whole run's uncensored frames as they were read, (frames, regions)."""
        offset = self._run_offsets[run_index]
        return self.run_values[offset : offset + self.runs[run_index].length]

    def get_tensor(self, device: torch.device) -> torch.Tensor:
        """Return `values` as a tensor: on a GPU if under half its free memory, else on the CPU."""
        import torch

        if device not in self._tensors:
            tensor = torch.from_numpy(self.values)
            fits = device.type == "cuda" and tensor.nbytes < torch.cuda.mem_get_info(device)[0] / 2
            self._tensors[device] = tensor.to(device) if fits else tensor
        return self._tensors[device]

    def with_attributes(self, **attributes: Any) -> Self:
        """Return a copy with attributes other than the values replaced, without hashing again."""
        copy = replace(self, **attributes)
        if "digests" in vars(self):
            vars(copy)["digests"] = self.digests
        return copy

    def with_columns(self, **columns: Any) -> Self:
        """Return a copy with these metadata columns added or replaced."""
        return self.with_attributes(metadata=self.metadata.assign(**columns))

    def map_samples(self, transform: Callable[[int, np.ndarray], np.ndarray]) -> Self:
        """Return a copy whose samples are `transform(index, values)`. The runs are unchanged."""
        writer, lengths = RowWriter(), []
        for index in range(len(self)):
            writer.append(values := transform(index, self.get_values(index)))
            lengths.append(len(values))
        return replace(
            self,
            values=writer.to_array().reshape(-1, self.space.size),
            offsets=_compute_offsets(lengths),
            lengths=np.array(lengths),
        )

    def permute_regions(self, order: list[int]) -> Self:
        """Return a copy whose region `k` is the present region `order[k]`, in runs and samples."""
        writer, runs, inverse = RowWriter(), [], np.argsort(order)
        for run_index, run in enumerate(self.runs):
            writer.append(reorder_regions(self.get_run_values(run_index), order, self.kind))
            missing_regions = sorted(inverse[run.missing_regions].tolist())
            coverage = None if run.coverage is None else run.coverage[order]
            runs.append(replace(run, missing_regions=missing_regions, coverage=coverage))
        run_values = writer.to_array().reshape(-1, self.space.size)
        names = self.space.names and [self.space.names[index] for index in order]
        if self.values is self.run_values:
            permuted = replace(self, values=run_values)
        else:
            permuted = self.map_samples(lambda _, values: reorder_regions(values, order, self.kind))
        space = replace(self.space, names=names)
        return replace(permuted, runs=runs, run_values=run_values, space=space)

    @cached_property
    def _run_offsets(self) -> np.ndarray:
        return _compute_offsets([run.length for run in self.runs])


def compute_digest(values: np.ndarray) -> str:
    """Hash one sample's values."""
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(values, np.float32).data)


def format_sample_name(row: pd.Series | Mapping) -> str:
    """Return a manifest row's path, followed by its frame range or onset if it has one."""
    start, stop = row.get("start", ""), row.get("stop", "")
    if not (start or stop) and (onset := row.get("onset", "")):
        return f"{row['path']} [at {onset} s]"
    return f"{row['path']} [{start}:{stop}]" if start or stop else row["path"]


def reorder_regions(values: np.ndarray, order: list[int], kind: Kind | None) -> np.ndarray:
    """Return a series or a connectivity matrix with its regions in `order`."""
    return values[np.ix_(order, order)] if kind == "connectivity" else values[:, order]


def _compute_offsets(lengths: list[int]) -> np.ndarray:
    return np.cumsum([0, *lengths[:-1]])
