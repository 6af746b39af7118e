"""The paragraph on the samples: their number, regions, timing and denoising."""

from pathlib import Path

import numpy as np

from brain_decoding import __version__
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.core.targets import parse_measurements
from brain_decoding.errors import format_count
from brain_decoding.readers.denoising import DENOISING_STEPS
from brain_decoding.readers.manifest import has_column
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.resampling import needs_resampling
from brain_decoding.reports.methods.phrases import (
    format_range,
    join_phrases,
    join_sentences,
    qualify_statement,
)
from brain_decoding.reports.references import cite
from brain_decoding.reports.results import ConditionResult
from brain_decoding.splitting.groups import compute_group_names

MAX_LISTED_CLASSES = 10
CONTROL_DESCRIPTIONS = {
    None: "",
    "noise": "As a negative control, every sample was replaced by white noise of its length.",
    "acquisition": "As a negative control, every run was replaced by noise that was acquired and "
    "denoised like it.",
    "permutation": "As a negative control, the labels were permuted.",
}
CONFOUND_DESCRIPTIONS = {
    "auto": "head motion, white matter and CSF, as far as the confounds file had them",
    "motion": "head motion",
}
MATRIX_MEASURES = {
    "pearson": "Pearson correlation",
    "ledoit_wolf": "Ledoit-Wolf correlation",
    "partial": "partial correlation",
}


def describe_data(samples: SampleSet, result: ConditionResult) -> str:
    """Describe the samples that any of the condition's models used."""
    is_used = np.any([run.splits != "unused" for run in result.runs], axis=0)
    indices, options = np.flatnonzero(is_used), result.config.data.read
    runs = _list_runs(samples, indices)
    has_frames = samples.kind == "series" or bool(runs[0].trial)
    return join_sentences(
        _describe_target(samples, result, is_used),
        CONTROL_DESCRIPTIONS[result.source.control],
        _describe_space(samples, options, runs),
        _describe_samples(samples, result, indices, runs),
        _describe_repetition_time(samples, indices, runs) if has_frames else "",
        _describe_denoising(samples, options, runs) if has_frames else "",
        _describe_censoring(options, runs) if has_frames else "",
    )


def _list_runs(samples: SampleSet, indices: np.ndarray) -> list[Run]:
    """Return one `Run` per acquisition; each trial is stored as a `Run` of its own."""
    keys = samples.get_column("path") if samples.runs[0].trial else samples.views[:, 0]
    return list(map(samples.get_run, indices[np.unique(keys[indices], return_index=True)[1]]))


def _describe_target(samples: SampleSet, result: ConditionResult, is_used: np.ndarray) -> str:
    is_labelled = is_used & (samples.labels != "")
    labels, has_id = samples.labels[is_labelled], samples.get_column("subject") != ""
    subject_count = len(set(compute_group_names(samples)[is_labelled & has_id]))
    cohort = format_count(
        len(labels), "simulated sample" if result.source.is_simulated else "sample"
    )
    cohort += f" of {format_count(subject_count, 'subject')}" if subject_count else ""
    if result.is_regression:
        values = parse_measurements(labels)
        text = (
            f"We predicted {result.config.data.read.label or 'a continuous label'} (mean "
            f"{values.mean():.4g}, SD {values.std(ddof=1):.3g}, range {values.min():.4g} to "
            f"{values.max():.4g}) in {cohort}"
        )
    else:
        classes, counts = np.unique(labels, return_counts=True)
        sizes = f"{format_range(counts, 'sample')} each"
        if len(classes) <= MAX_LISTED_CLASSES and not np.ptp(counts):
            sizes = f"{', '.join(classes)}; {sizes}"
        elif len(classes) <= MAX_LISTED_CLASSES:
            sizes = "; ".join(f"{name}, n = {n}" for name, n in zip(classes, counts, strict=True))
        text = f"We classified {cohort} into {len(classes)} classes ({sizes})"
    text += f" with brain_decoding {__version__}."
    if count := (is_used & ~is_labelled).sum():
        text += f" The data also had {format_count(count, 'unlabelled sample')}."
    if count := (~is_used).sum():
        text += (
            f" Another {format_count(count, 'sample')} of the source entered none of these models."
        )
    return text


def _describe_space(samples: SampleSet, options: ReadOptions, runs: list[Run]) -> str:
    space, steps = samples.space, " ".join(step for run in runs for step in run.steps)
    features = f"{space.size} {space.unit}"
    if options.atlas and "parcellated" in steps:
        return f"The images were reduced to {features} with the atlas {Path(options.atlas).name}."
    if options.mask:
        return f"The features were the {features} within the mask {Path(options.mask).name}."
    return f"The data had {features}{f' (atlas: {space.atlas})' if space.atlas else ''}."


def _describe_samples(
    samples: SampleSet, result: ConditionResult, indices: np.ndarray, runs: list[Run]
) -> str:
    if samples.kind == "connectivity":
        measure = MATRIX_MEASURES.get(str(samples.measure), "connectivity")
        return f"Each sample was a supplied {measure} matrix."
    if runs[0].trial:
        return (
            f"Each sample was a trial's response in one of {format_count(len(runs), 'run')}, "
            "estimated without labels by one ridge-penalised GLM per run, with a regressor per "
            "event convolved with SPM's haemodynamic response."
        )
    if samples.kind == "activation":
        return f"The samples were the supplied {samples.measure or 'activation'} maps."
    lengths = np.ptp(samples.views[indices, 1:], axis=1)
    if (lengths == [samples.get_run(index).frame_count for index in indices]).all():
        return f"Each sample was a run of {format_range(lengths, 'frame')}."
    text = (
        f"Each sample was a block of {format_range(lengths, 'frame')} from one of "
        f"{format_count(len(runs), 'run')}"
    )
    if not _are_cut_by_events(samples, result):
        return f"{text}, at the frames that the source specified."
    delay = result.config.data.read.delay
    shift = (
        f"shifted by a haemodynamic delay of {delay:g} s" if delay else "with no haemodynamic delay"
    )
    return f"{text}, at the times of its events, {shift}."


def _are_cut_by_events(samples: SampleSet, result: ConditionResult) -> bool:
    """Return whether reading cut the blocks. A manifest's `start` takes precedence over events."""
    data = result.config.data
    uses_events = data.read.events or any(samples.get_column("events_file"))
    source = Path(data.source).expanduser()
    is_manifest = source.is_file() and has_column(source, "path")
    return bool(uses_events) and not (is_manifest and has_column(source, "start", "stop"))


def _describe_repetition_time(samples: SampleSet, indices: np.ndarray, runs: list[Run]) -> str:
    all_times = [run.trial.repetition_time if run.trial else run.repetition_time for run in runs]
    if not (times := [round(time, 4) for time in all_times if time]):
        return "The repetition time was not given."
    text = f"The repetition time was {format_range(times)} s"
    if count := len(runs) - len(times):
        text += f", and was not given for {format_count(count, 'run')}"
    if (target := samples.repetition_time) and samples.kind == "series":
        own_times = np.array([samples.get_run(index).repetition_time for index in indices], float)
        if count := needs_resampling(own_times, target).sum():
            text += f"; we resampled {format_count(count, 'sample')} to {target:g} s"
    return f"{text}."


def _describe_denoising(samples: SampleSet, options: ReadOptions, runs: list[Run]) -> str:
    is_regressed, is_detrended, is_filtered = (
        [step in run.steps for run in runs] for step in DENOISING_STEPS
    )
    if not any(is_regressed + is_detrended + is_filtered):
        return "We applied no confound regression, detrending or filter to the series."
    regressed = [run for run in runs if run.confounds is not None]  # trials do not keep them
    counts = [run.confounds.shape[1] for run in regressed if run.confounds is not None]
    confounds = format_range(counts, "confound") if counts else "confounds"
    confounds += f" ({CONFOUND_DESCRIPTIONS.get(options.confounds, options.confounds)})"
    if any(cosine_counts := [run.cosine_count for run in regressed]):
        confounds += f" with {format_range(cosine_counts, 'drift cosine')}"
    high, low = options.high_pass, options.low_pass
    band = f"high-pass, {high} Hz" if high else f"low-pass, {low} Hz"
    band = f"band-pass, {high} to {low} Hz" if high and low else band
    steps = join_phrases(
        qualify_statement(text, applies, "runs")
        for text, applies in (
            ("linear detrending", is_detrended),
            (f"a fifth-order Butterworth filter ({band})", is_filtered),
            (f"regression of {confounds}", is_regressed),
        )
    )
    uses_nilearn = not samples.space.is_dense or any(is_regressed + is_filtered)
    software = f", with nilearn {cite('abraham2014')}" if uses_nilearn else ""
    return f"Each run was denoised by {steps}{software}."


def _describe_censoring(options: ReadOptions, runs: list[Run]) -> str:
    sentences = []
    if count := sum(len(run.censored_frames) for run in runs):
        fraction = count / sum(run.frame_count for run in runs)
        sentences.append(f"We censored {format_count(count, 'frame')} ({fraction:.1%}).")
    if options.max_displacement:
        sentences.append(
            "The censoring threshold was a framewise displacement of "
            f"{options.max_displacement:g} mm."
        )
    if count := sum(len(run.absent_frames or ()) for run in runs):
        sentences.append(f"The preprocessing pipeline had removed {format_count(count, 'frame')}.")
    return join_sentences(*sentences)
