"""Express windows relative to their runs, which keeps the activation that a window's mean holds."""

from functools import cache, cached_property, lru_cache

import numpy as np
import torch
from numpy.polynomial.legendre import legvander
from torch import Tensor

from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.data.acquisition.variables import count_transient_frames
from brain_decoding.data.windows import Windows
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.features.whitening import compute_partial_whitening

MAX_CACHED_BASES = 64


def count_skipped_frames(run: Run) -> int:
    """Return how many frames at the start of `run` its statistics omit, as a transient."""
    return min(count_transient_frames(run), run.length // 4)


class RunNormalizer:
    """Detrends and z-scores windows by their whole runs, whose statistics it computes on demand.

    Args:
        samples: The data.
        pipeline: Holds what `fit_baseline` returned, and the `whitening.subject` option.
    """

    def __init__(self, samples: SampleSet, pipeline: FeaturePipeline) -> None:
        self.samples, self.pipeline = samples, pipeline
        self._get_run_statistics = cache(self._compute_run_statistics)
        self._get_run_basis = lru_cache(MAX_CACHED_BASES)(self._compute_run_basis)
        self._get_times = cache(self._compute_times)
        self._get_subject_whitening = cache(self._compute_subject_whitening)

    def normalize(self, windows: Windows, signals: Tensor) -> Tensor:
        """Normalise `signals` (batch, frames, regions), which are the frames of `windows`."""
        if hasattr(self.pipeline, "activation_scale"):
            normalized = self._standardize(signals)
        else:
            normalized = self._normalize_by_runs(windows, signals)
        if self.pipeline.config.whitening.subject:
            subjects = self.subjects[windows.sample_indices]
            matrices = map(self._get_subject_whitening, subjects)
            normalized = torch.stack(
                [x @ m.to(x) for x, m in zip(normalized, matrices, strict=True)]
            )
        return normalized

    def normalize_run(self, run_index: int) -> Tensor:
        """Return a run's normalised frames after its initial transient, (frames, regions)."""
        if hasattr(self.pipeline, "trend_degree"):
            return self._fit_trend(run_index)[1] * self._get_run_statistics(run_index)[-1]
        return self._standardize(torch.from_numpy(self.samples.get_run_values(run_index)))

    def _standardize(self, values: Tensor) -> Tensor:
        # Frame scaling would turn the noise of uncentered values into a shift along their mean.
        mean, scale = map(self.pipeline.get_buffer, ("activation_mean", "activation_scale"))
        return (values - mean.to(values)) / scale.to(values)

    def _normalize_by_runs(self, windows: Windows, signals: Tensor) -> Tensor:
        samples, length = self.samples, signals.shape[1]
        run_indices = samples.views[windows.sample_indices, 0].tolist()
        statistics = torch.stack(list(map(self._get_run_statistics, run_indices))).to(signals)
        coefficients, gains = statistics[:, :-1], statistics[:, -1:]
        if samples.file_frames:  # acquisition matching may have masked regions
            gains = gains * signals.any(dim=1, keepdim=True)
        if samples.segment_length:  # and has detrended in segments of one length
            return signals * gains
        pairs = zip(windows.sample_indices.tolist(), windows.starts.tolist(), strict=True)
        times = [self._get_times(index)[start : start + length] for index, start in pairs]
        basis = self._build_trend_basis(np.array(times)).to(signals)
        return torch.baddbmm(signals, basis, coefficients, alpha=-1).mul_(gains)

    def _compute_times(self, index: int) -> np.ndarray:
        """Return the times of a sample's frames, as fractions of its run."""
        return self.samples.get_file_frames(index) / self.samples.get_run(index).frame_count

    def _build_trend_basis(self, times: np.ndarray) -> Tensor:
        """Return polynomials (..., terms) of times that are fractions of a run."""
        degree = int(self.pipeline.get_buffer("trend_degree"))
        return torch.from_numpy(legvander(2 * times - 1, degree)).float()

    def _compute_run_basis(
        self, frame_count: int, censored_frames: tuple[int, ...], skipped_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return the trend's basis (frames, terms), and the pseudoinverse of its fitted frames."""
        frames = Run(frame_count, list(censored_frames)).get_frame_indices()
        basis = self._build_trend_basis(frames / frame_count)
        if len(frames) < self.pipeline.get_buffer("baseline_length"):
            basis[:, 1:] = 0
        # A trend fitted to the initial transient would mark each block with its position.
        return basis, torch.linalg.pinv(basis[skipped_count if basis[:, 1:].any() else 0 :])

    def _fit_trend(self, run_index: int) -> tuple[Tensor, Tensor]:
        """Return a run's trend coefficients (terms, regions) and residuals (frames, regions)."""
        run, values = self.samples.runs[run_index], self.samples.get_run_values(run_index)
        basis, pseudoinverse = self._get_run_basis(
            run.frame_count, tuple(run.censored_frames), count_skipped_frames(run)
        )
        shifted = torch.from_numpy(values - values[0])  # leaves a constant region exactly zero
        first = run.length - pseudoinverse.shape[1]
        coefficients = pseudoinverse @ shifted[first:]
        residuals = shifted.addmm_(basis, coefficients, alpha=-1)[first:]
        coefficients[0] += torch.from_numpy(values[0])
        return coefficients, residuals

    def _compute_run_statistics(self, run_index: int) -> Tensor:
        """Return the trend's coefficients, then the inverse standard deviation, (rows, regions)."""
        coefficients, residuals = self._fit_trend(run_index)
        variance = residuals.square_().mean(dim=0, keepdim=True)
        return torch.cat([coefficients, torch.where(variance > 0, variance.rsqrt(), 0)])

    @cached_property
    def subjects(self) -> np.ndarray:
        """Each sample's subject, (samples,). All must be known."""
        subjects = self.samples.get_column("subject")
        names = map(self.samples.get_name, np.flatnonzero(subjects == ""))
        require(
            all(subjects) and not self.samples.has_inferred_groups,
            "`data.features.whitening.subject` and a subject's graph need every sample's subject: "
            f"{format_truncated_list(names, 2) or self.samples.source}. Add the subject ids.",
        )
        return subjects

    def _compute_subject_whitening(self, subject: str) -> Tensor:
        """Return the partial whitening by all of a subject's runs, (regions, regions)."""
        total = torch.zeros(self.samples.space.size, self.samples.space.size)
        for run_index in np.unique(self.samples.views[self.subjects == subject, 0]).tolist():
            frames = self.normalize_run(run_index)
            total.addmm_(frames.T, frames)
        strength = self.pipeline.config.whitening.subject
        return compute_partial_whitening(total / total.diagonal().mean(), strength)
