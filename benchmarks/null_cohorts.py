"""Simulated two-class cohorts whose classes differ in one acquisition variable and nothing else."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import butter, lfilter, sosfiltfilt

RUN_LENGTHS = (176, 405)
NETWORK_COUNT = 4
PLANTED_REGIONS = slice(8, 12)
FAST_REPETITION_TIME = 0.72


@dataclass
class Subject:
    """One simulated person. `label` is 0 or 1; `effect` couples four regions in class 1."""

    label: int
    loadings: np.ndarray
    effect: float
    rng: np.random.Generator

    def simulate_run(self, frame_count: int, has_effect: bool | None = None) -> np.ndarray:
        """Return slow network signals plus faster regional noise, (frames, regions)."""
        networks, noise = (
            self._simulate_process(frame_count, column_count, decay)
            for column_count, decay in zip(self.loadings.shape, (0.9, 0.5), strict=True)
        )
        values = networks @ self.loadings + noise
        if self.label if has_effect is None else has_effect:
            values[:, PLANTED_REGIONS] += self.effect * self._simulate_process(frame_count, 1, 0.7)
        return values

    def simulate_motion(self, frame_count: int) -> pd.DataFrame:
        """Return fMRIPrep's six motion columns."""
        names = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
        return pd.DataFrame(self.rng.normal(size=(frame_count, 6)).cumsum(axis=0), columns=names)

    def _simulate_process(self, frame_count: int, column_count: int, decay: float) -> np.ndarray:
        innovations = self.rng.normal(size=(frame_count, column_count))
        innovations[1:] *= np.sqrt(1 - decay**2)
        return lfilter([1], [1, -decay], innovations, axis=0)


@dataclass
class Recording:
    """One file, with its manifest rows and any confounds table."""

    values: np.ndarray
    rows: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    confounds: pd.DataFrame | None = None
    id_suffix: str = ""


def _filter_band(values: np.ndarray) -> np.ndarray:
    sections = butter(3, [0.01, 0.15], "band", fs=1 / FAST_REPETITION_TIME, output="sos")
    return sosfiltfilt(sections, values, axis=0)


def _record_with_motion(subject: Subject, rows: list[dict[str, Any]]) -> Recording:
    frame_count = RUN_LENGTHS[subject.label]
    return Recording(subject.simulate_run(frame_count), rows, subject.simulate_motion(frame_count))


def record_whole_runs(subject: Subject) -> Iterator[Recording]:
    """Runs of 176 or 405 frames, denoised on reading."""
    yield _record_with_motion(subject, [{}])


def record_trimmed_runs(subject: Subject) -> Iterator[Recording]:
    """The same, cut to 176 frames after denoising."""
    yield _record_with_motion(subject, [{"start": 0, "stop": RUN_LENGTHS[0]}])


def record_blocks(subject: Subject) -> Iterator[Recording]:
    """Three blocks of 40 frames from the same runs."""
    yield _record_with_motion(subject, [{"start": t, "stop": t + 40} for t in (15, 70, 125)])


def record_drift_cosines(subject: Subject) -> Iterator[Recording]:
    """Whole runs whose confounds include one drift cosine per 64 frames."""
    recording = _record_with_motion(subject, [{}])
    assert recording.confounds is not None
    time = (np.arange(len(recording.values)) + 0.5) / len(recording.values)
    for index in range(len(time) // 64):
        recording.confounds[f"cosine{index:02d}"] = np.cos(np.pi * (index + 1) * time)
    yield recording


def record_filtered_runs(subject: Subject) -> Iterator[Recording]:
    """Whole runs, also band-pass filtered on reading."""
    yield _record_with_motion(subject, [{"repetition_time": FAST_REPETITION_TIME}])


def record_pipeline_denoising(subject: Subject) -> Iterator[Recording]:
    """Whole runs from which a pipeline regressed 24 motion terms that it did not keep."""
    values = subject.simulate_run(frame_count := RUN_LENGTHS[subject.label])
    positions = subject.simulate_motion(frame_count).to_numpy()
    motion = np.c_[positions, np.diff(positions, axis=0, prepend=0)]
    design = np.c_[motion, motion**2, np.ones(frame_count), np.arange(frame_count)]
    yield Recording(values - design @ np.linalg.lstsq(design, values)[0])


def record_pipeline_filter(subject: Subject) -> Iterator[Recording]:
    """The same, which the pipeline also band-pass filtered."""
    yield Recording(_filter_band(next(record_pipeline_denoising(subject)).values))


def record_censoring(subject: Subject) -> Iterator[Recording]:
    """Filtered runs with one or five censored bursts of three frames."""
    values = _filter_band(subject.simulate_run(180))
    bursts = subject.rng.choice(60, (1, 5)[subject.label], replace=False)
    values[np.isin(np.arange(180) // 3, bursts)] = np.nan
    yield Recording(values)


def record_gap_structure(subject: Subject) -> Iterator[Recording]:
    """Filtered runs that lack 12 frames, in one gap or scattered."""
    values, start = _filter_band(subject.simulate_run(180)), subject.rng.integers(1, 160)
    scattered = 1 + 2 * subject.rng.choice(89, 12, replace=False)
    values[scattered if subject.label else slice(start, start + 12)] = np.nan
    yield Recording(values)


def record_repetition_time(subject: Subject) -> Iterator[Recording]:
    """Runs at 0.72 or 2.16 s per frame."""
    step = (1, 3)[subject.label]
    values = subject.simulate_run(360) + subject.rng.normal(size=(360, subject.loadings.shape[1]))
    yield Recording(values[::step], [{"repetition_time": round(FAST_REPETITION_TIME * step, 2)}])


def record_repetition_time_and_denoising(subject: Subject) -> Iterator[Recording]:
    """Runs of 180 frames at 0.72 or 2.16 s per frame, denoised on reading."""
    step = (1, 3)[subject.label]
    rows = [{"repetition_time": round(FAST_REPETITION_TIME * step, 2)}]
    yield Recording(subject.simulate_run(180 * step)[::step], rows, subject.simulate_motion(180))


def record_close_repetition_times(subject: Subject) -> Iterator[Recording]:
    """Runs of 120 frames at 2 or 2.5 s per frame, whose ratio is not a whole number."""
    step = (4, 5)[subject.label]
    values = _filter_band(subject.simulate_run(1200)[::2])[::step][:120]
    values = values + 0.3 * subject.rng.normal(size=values.shape)
    yield Recording(values, [{"repetition_time": step / 2}])


def record_missing_region(subject: Subject) -> Iterator[Recording]:
    """One region is outside the field of view in class 1."""
    values = subject.simulate_run(120)
    values[:, 3] *= 1 - subject.label
    yield Recording(values)


def record_scattered_missing_regions(subject: Subject) -> Iterator[Recording]:
    """Class 1 lacks two regions, which differ between subjects."""
    values = subject.simulate_run(120)
    values[:, subject.rng.choice(values.shape[1], 2 * subject.label, replace=False)] = 0
    yield Recording(values)


def record_matrices(subject: Subject) -> Iterator[Recording]:
    """Correlation matrices of 60 or 405 frames."""
    yield Recording(np.corrcoef(subject.simulate_run((60, 405)[subject.label]).T))


def record_block_order(subject: Subject) -> Iterator[Recording]:
    """The first of three blocks is always class 1, and the run starts with a transient."""
    values = np.concatenate([subject.simulate_run(40, block == 0) for block in range(3)])
    values += 6 * np.exp(-np.arange(120) / 4)[:, None] * subject.loadings[0]
    rows = [{"start": t, "stop": t + 40, "label": int(t == 0)} for t in (0, 40, 80)]
    yield Recording(values, rows)


def record_sites(subject: Subject) -> Iterator[Recording]:
    """Each of two sites scans 80% of one class, and one site has a shared artefact."""
    site, values = subject.label ^ (subject.rng.random() < 0.2), subject.simulate_run(120)
    values[:, :4] += site * subject.rng.normal(size=(120, 1))
    yield Recording(values, [{"site": "ab"[site]}])


def _individualize(subject: Subject) -> np.ndarray:
    subject.loadings = subject.loadings + subject.rng.normal(0, 0.7, subject.loadings.shape)
    return subject.simulate_run(240)


def record_rescaled_copies(subject: Subject) -> Iterator[Recording]:
    """Each run is listed again under another id, in other units and without its first frames."""
    yield Recording(values := _individualize(subject))
    yield Recording(np.round(500 + 8 * values[4:], 1), id_suffix="copy")


def record_session_ids(subject: Subject) -> Iterator[Recording]:
    """Each person has one id per session."""
    for session, values in enumerate(np.split(_individualize(subject), 2), 1):
        yield Recording(values, id_suffix=f"_ses-{session}")


def record_twins(subject: Subject) -> Iterator[Recording]:
    """Twins share their connectivity and label, and a `family` column links them."""
    family = f"family{subject.rng.integers(2**32)}"
    for twin, values in zip("ab", np.split(_individualize(subject), 2), strict=True):
        yield Recording(values, [{"family": family}], id_suffix=twin)


COHORTS: dict[str, Callable[[Subject], Iterator[Recording]]] = {
    name.removeprefix("record_"): function
    for name, function in list(globals().items())
    if name.startswith("record_")
}
READ_OPTIONS = {
    "filtered_runs": ["--data.read.high_pass=0.01", "--data.read.low_pass=0.15"],
    "matrices": ["--data.kind=connectivity"],
}


def write_cohort(
    directory: Path,
    name: str,
    subject_count: int,
    region_count: int = 17,
    effect: float = 0,
    seed: int = 0,
    label_noise: float = 0,
) -> list[str]:
    """Write the cohort `name` of `COHORTS`, and return the options that read it.

    A `label_noise` above 0 turns the label into a measurement: its class plus noise of that size.
    """
    rng, rows = np.random.default_rng(seed), []
    loadings = rng.normal(0.4, 0.6, (NETWORK_COUNT, region_count))
    directory.mkdir(parents=True)
    for index in range(subject_count):
        for recording in COHORTS[name](Subject(index % 2, loadings, effect, rng)):
            subject_id = f"sub-{index}{recording.id_suffix}"
            np.save(directory / f"{subject_id}.npy", recording.values.astype(np.float32))
            cells = {"path": f"{subject_id}.npy", "subject": subject_id, "label": index % 2}
            if recording.confounds is not None:
                cells["confounds_file"] = f"{subject_id}.csv"
                recording.confounds.to_csv(
                    directory / f"{subject_id}.csv", index=False, float_format="%.4f"
                )
            rows += [cells | row for row in recording.rows]
    table = pd.DataFrame(rows)
    if label_noise:
        cells = table.groupby(["subject", "label"]).ngroup()
        table["label"] += rng.normal(0, label_noise, len(table))[cells]
    table.to_csv(directory / "scans.csv", index=False)
    return [f"--data.source={directory / 'scans.csv'}", *READ_OPTIONS.get(name, [])]
