"""Reduce every sample to one acquisition, so that no model can tell how it was acquired."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from brain_decoding.core.provenance import Kind
from brain_decoding.core.samples import MIN_FRAMES, SampleSet
from brain_decoding.data.acquisition import frames as frame_operations
from brain_decoding.data.acquisition.noise_level import NoiseMatcher
from brain_decoding.data.acquisition.variables import are_blocks
from brain_decoding.readers.denoising import DETRENDED
from brain_decoding.readers.resampling import RELATIVE_TOLERANCE, resample_series

SEED_VALUE_COUNT, SEED_STRIDE = 16, 1009
"""Samples with one seed get the same gaps or noise, which must not become a class's signature."""


@dataclass(frozen=True)
class FrameSelection:
    """The frames of a run that remain for one sample. Arrays are (frames,).

    Attributes:
        rows: Their indices among the run's stored frames.
        frames: Their indices in an acquisition at the target repetition time.
        offsets: Each one's distance to its exact sampling time, in the run's frames.
        sample: The slice of them that belongs to the sample.
    """

    rows: np.ndarray
    frames: np.ndarray
    offsets: np.ndarray
    sample: slice


@dataclass(frozen=True)
class AcquisitionMatcher:
    """Applies to each sample the worst acquisition of any training class.

    It uses a sample's own run and never its label, so training, testing and prediction treat a
    sample alike. With the defaults it changes nothing.

    Attributes:
        skipped_frames: A run's first frames are dropped, but at most half of a sample.
        block_frames: Blocks are cut to this range of frames after their start, if it is not empty.
        repetition_time: Faster runs are subsampled to this many seconds per frame.
        censored_fraction: Gaps are added until this fraction of a sample is censored.
        gap_rates: Before that, gaps of each size are added up to this many per frame.
        gap_lengths: The lengths that added gaps are drawn from.
        segment_length: Denoised runs are denoised again in segments of this many frames.
        cosine_count: Number of slow cosines that are removed from each segment.
        masked_regions: Regions that are zeroed in every sample.
        missing_count: More regions are zeroed until this many others are missing.
        missing_candidates: The regions that those are drawn from, with repetition as weight.
        noise: Equalises the sampling noise of supplied matrices.
    """

    skipped_frames: int = 0
    block_frames: list[int] = field(default_factory=list)
    repetition_time: float | None = None
    censored_fraction: float = 0
    gap_rates: list[float] = field(default_factory=list)
    gap_lengths: list[int] = field(default_factory=list)
    segment_length: int | None = None
    cosine_count: int = 0
    masked_regions: list[int] = field(default_factory=list)
    missing_count: int = 0
    missing_candidates: list[int] = field(default_factory=list)
    noise: NoiseMatcher | None = None

    def apply(self, samples: SampleSet) -> SampleSet:
        """Return the matched samples. They keep the digests that identify the originals."""
        if not self.list_steps():
            return samples
        file_frames: list[np.ndarray | None] = []

        def match_sample(index: int, values: np.ndarray) -> np.ndarray:
            frames, regions = None, self.draw_missing_regions(samples, index)
            if self.noise:  # masked first too, or a region's presence would affect the others
                masked = _mask_regions(values, regions, samples.kind)
                values = self.noise.match(masked, _create_generator(samples, index))
            elif self._selects_frames:
                values, frames = self._match_series(samples, index)
            file_frames.append(frames)
            return _mask_regions(values, regions, samples.kind)

        matched = samples.map_samples(match_sample)
        matched = replace(matched, segment_length=self.segment_length, file_frames=file_frames)
        if self.repetition_time and samples.repetition_times is not None:
            matched = replace(matched, repetition_times=np.full(len(samples), self.repetition_time))
        vars(matched)["digests"] = samples.digests
        return matched

    def select_frames(self, samples: SampleSet, index: int) -> FrameSelection:
        """Subsample a sample's run, and add gaps within the sample."""
        run, (_, start, stop) = samples.get_run(index), samples.views[index]
        acquired = frame_operations.get_acquired_frames(run)
        step = self.get_step(samples, index)
        if self.block_frames and are_blocks(samples, np.array([index])):
            offsets = np.round(np.multiply(self.block_frames, step)).astype(int)
            cut = np.minimum(start + offsets, stop)
            start, stop = cut if len(run.get_frame_indices(*cut)) else (start, stop)
        bounds = run.get_frame_indices().searchsorted([start, stop])
        bounds[0] = np.clip(self.skipped_frames, bounds[0], bounds.sum() // 2)
        rows, frames, offsets = frame_operations.subsample_frames(
            acquired, acquired[bounds[0]], max(1, step)
        )
        first, last = rows.searchsorted(bounds)
        is_kept = np.ones(len(rows), bool)
        if self.gap_lengths and last - first > 2:
            targets = self.gap_rates, self.censored_fraction, self.gap_lengths
            rng = _create_generator(samples, index)
            kept = frame_operations.add_gaps(frames[first:last], *targets, rng)
            is_kept[first:last] = np.isin(frames[first:last], kept)
        sample = slice(first, first + is_kept[first:last].sum())
        return FrameSelection(rows[is_kept], frames[is_kept], offsets[is_kept], sample)

    def draw_missing_regions(self, samples: SampleSet, index: int) -> list[int]:
        """Return every region that is to be zero in a sample."""
        missing = {*self.masked_regions, *samples.get_run(index).missing_regions}
        if self.missing_count:
            for region in _create_generator(samples, index).permutation(self.missing_candidates):
                if len(missing) < len(self.masked_regions) + self.missing_count:
                    missing.add(int(region))
        return sorted(missing)

    def list_steps(self, unit: str = "regions") -> list[str]:
        """Return a clause per step, for the log and the Methods text; see `FeatureSpace.unit`."""
        steps = {
            f"the first {self.skipped_frames} frames of each run were dropped": self.skipped_frames,
            f"blocks were cut to their frames {':'.join(map(str, self.block_frames))}": (
                self.block_frames
            ),
            f"faster runs were subsampled to {self.repetition_time} s per frame": (
                self.repetition_time
            ),
            f"frames were censored at random up to {self.censored_fraction:.0%} of each sample": (
                self.censored_fraction
            ),
            "gaps were added at random until all samples had equally many": self.gap_rates,
            f"runs were denoised in segments of {self.segment_length} frames": self.segment_length,
            f"{len(self.masked_regions)} of the {unit} were masked in every sample": (
                self.masked_regions
            ),
            f"{unit} were masked at random until each sample lacked {self.missing_count}": (
                self.missing_count
            ),
            "matrices were given equal sampling noise": self.noise,
        }
        return [step for step, is_applied in steps.items() if is_applied]

    def to_dict(self) -> dict[str, Any]:
        """Return plain values and tensors."""
        import torch

        noise = self.noise and {k: torch.tensor(v) for k, v in asdict(self.noise).items()}
        return vars(self) | {"noise": noise}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        matcher = cls(**saved)
        if noise := saved.get("noise"):
            return replace(matcher, noise=NoiseMatcher(**{k: v.numpy() for k, v in noise.items()}))
        return matcher

    @property
    def _selects_frames(self) -> bool:
        steps = self.skipped_frames, self.block_frames, self.repetition_time, self.gap_lengths
        return any((*steps, self.segment_length))

    def get_step(self, samples: SampleSet, index: int) -> float:
        """Return the target repetition time in frames of a sample's run; 1 if either is unknown."""
        if samples.repetition_times is None or not (own := samples.get_run(index).repetition_time):
            return 1
        step = float((self.repetition_time or samples.repetition_times[index]) / own)
        return step if abs(step - 1) > RELATIVE_TOLERANCE else 1

    def _match_series(self, samples: SampleSet, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return a sample's matched values, and each of their rows' frame in the file."""
        run, selection = samples.get_run(index), self.select_frames(samples, index)
        run_values, sample = samples.get_run_values(samples.views[index, 0]), selection.sample
        if (step := self.get_step(samples, index)) < 1:  # slower than any training class
            return resample_series(run_values[selection.rows[sample]], 1, step), None
        is_denoised = DETRENDED in run.steps or run.confounds is not None
        segments = [sample]
        if self.segment_length:
            bounds = sample.start, sample.stop, len(selection.rows)
            segments = frame_operations.plan_segments(*bounds, self.segment_length)
        parts, part_rows = [], []
        for segment in segments:
            rows = selection.rows[segment]
            part = frame_operations.shift_smooth_component(
                run_values, rows, selection.offsets[segment]
            )
            confounds = np.empty((len(rows), 0)) if run.confounds is None else run.confounds[rows]
            regressor_count = confounds.shape[1] + self.cosine_count
            if self.segment_length and is_denoised and len(rows) > regressor_count + MIN_FRAMES:
                part = frame_operations.regress_confounds(
                    part.astype(float), selection.frames[segment], confounds, self.cosine_count
                )
            own = slice(max(0, sample.start - segment.start), sample.stop - segment.start)
            parts.append(part[own])
            part_rows.append(rows[own])
        return np.concatenate(parts), run.get_frame_indices()[np.concatenate(part_rows)]


def _mask_regions(values: np.ndarray, regions: list[int], kind: Kind) -> np.ndarray:
    masked = values.astype(np.float32)
    masked[:, regions] = 0
    if kind == "connectivity":
        masked[regions] = 0
    return masked


def _create_generator(samples: SampleSet, index: int) -> np.random.Generator:
    """Seed by a few coarse properties of a sample, which units and rounding rarely change."""
    values = samples.get_values(index)
    rows = np.linspace(0, len(values) - 2, SEED_VALUE_COUNT).astype(int)
    columns = np.arange(1, SEED_VALUE_COUNT + 1) * SEED_STRIDE % values.shape[1]
    if samples.kind == "series":
        return np.random.default_rng((values[rows + 1, columns] > values[rows, columns]).tolist())
    return np.random.default_rng((abs(values[rows, columns]) * 50 + 0.25).astype(int))
