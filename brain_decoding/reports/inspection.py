"""The output of `inspect`: a source's summary, warnings and errors."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from brain_decoding.core.geometry import describe_geometry
from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import TRAINING_SPLITS
from brain_decoding.core.targets import parse_measurements
from brain_decoding.data.windows import choose_window_length
from brain_decoding.errors import InputError, format_count, format_truncated_list
from brain_decoding.evaluation.block_order import TaskDesign, analyze_block_orders
from brain_decoding.evaluation.confounds import analyze_confounds, list_covariates
from brain_decoding.readers.loading import LoadReport
from brain_decoding.readers.resampling import needs_resampling
from brain_decoding.reports.block_order import describe_orders, iter_order_warnings
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.groups import describe_linked_subjects
from brain_decoding.splitting.splits import create_split_plan

MAX_CLASS_COUNT = 30
MAX_DUPLICATE_COUNT = 10
MAX_MESSAGE_COUNT = 50


def format_inspection(report: LoadReport) -> list[str]:
    """Return the lines of the summary, the warnings and the errors; parameters in backticks."""
    lines, warnings, previous_heading = [], list(report.warnings), ""
    if (samples := report.samples) is not None:
        designs = analyze_block_orders(samples, SplitConfig())
        for heading, text in _summarize_samples(samples, designs):
            lines.append(f"  {'' if heading == previous_heading else heading:12} {text}")
            previous_heading = heading
        warnings += _describe_duplicates(samples)
        warnings += [str(c) for c in analyze_confounds(samples, SplitConfig()) if c.predicts_label]
        warnings += iter_order_warnings(designs)
    for title, messages in (("Warnings", warnings), ("Errors", report.errors)):
        if messages:
            lines += ["", title, *(f"  - {message}" for message in messages[:MAX_MESSAGE_COUNT])]
        if len(messages) > MAX_MESSAGE_COUNT:
            lines.append(f"  - and {len(messages) - MAX_MESSAGE_COUNT} more")
    return lines


def _summarize_samples(samples: SampleSet, designs: list[TaskDesign]) -> Iterator[tuple[str, str]]:
    """Yield the heading and the text of each line of the summary."""
    subjects, space, runs = samples.get_column("subject"), samples.space, samples.runs
    subject_count, is_series = len(set(subjects) - {""}), samples.kind == "series"
    kind = "series" if is_series else f"{samples.measure or 'supplied'} matrices"
    if samples.kind == "activation":
        kind = f"activation maps ({samples.measure})" if samples.measure else "activation maps"
    subject_text = format_count(subject_count, "subject") if subject_count else "unknown subjects"
    yield "samples", f"{len(samples)} {kind}, of {subject_text}"
    yield "first", samples.get_name(0)
    for steps, count in Counter(", ".join(run.steps) for run in runs if run.steps).most_common(5):
        yield "read as", f"{steps} ({format_count(count, 'scan')})"
    names = f"named {format_truncated_list(space.names, 3)}" if space.names else "unnamed"
    if space.geometry:
        yield "features", describe_geometry(space.geometry)
    else:
        yield "regions", f"{space.size}, {names}" + (f"; {space.atlas}" if space.atlas else "")
    if any(run.missing_regions for run in runs):
        yield "missing", _describe_missing_regions(samples)
    if is_series:
        times = np.array([run.repetition_time for run in runs if run.repetition_time])
        time_text = f"{_format_range(times)} s" if len(times) else "not known"
        if 0 < len(times) < len(runs):
            time_text += f" (not known for {format_count(len(runs) - len(times), 'scan')})"
        yield "frames", f"{_format_range(samples.lengths)}; repetition time {time_text}"
        if counts := [len(run.censored_frames) for run in runs if run.censored_frames]:
            yield "censored", f"{sum(counts)} frames, in {format_count(len(counts), 'scan')}"

    yield from (
        _summarize_measurement(samples) if samples.is_regression else _summarize_classes(samples)
    )
    for design in designs[:MAX_CLASS_COUNT]:
        yield "block order", describe_orders(design)
    if covariates := list_covariates(samples):
        yield "covariates", format_truncated_list(covariates, 8)
    yield "training", _describe_training(samples)


def _summarize_measurement(samples: SampleSet) -> Iterator[tuple[str, str]]:
    values = pd.Series(parse_measurements(samples.labels))
    moments = f"mean {values.mean():.4g}, SD {values.std():.3g}"
    yield "target", f"a measurement: {moments}, from {values.min():.4g} to {values.max():.4g}"
    if count := values.isna().sum():
        yield "target", f"missing in {format_count(count, 'sample')}"


def _summarize_classes(samples: SampleSet) -> Iterator[tuple[str, str]]:
    subjects = samples.get_column("subject")
    labels = np.where(samples.labels == "", "(no label)", samples.labels)
    classes = np.unique(labels)
    width = max(map(len, classes))
    for label in classes[:MAX_CLASS_COUNT]:
        parts = [format_count((is_member := labels == label).sum(), "sample")]
        if any(subjects):
            parts.append(format_count(len(set(subjects[is_member]) - {""}), "subject"))
        if samples.kind == "series":
            parts.append(f"{_format_range(samples.lengths[is_member])} frames")
        yield "classes", f"{label:{width}}  {', '.join(parts)}"
    if len(classes) > MAX_CLASS_COUNT:
        yield "classes", f"and {len(classes) - MAX_CLASS_COUNT} more"


def _describe_training(samples: SampleSet) -> str:
    """Describe the default split and window lengths, or why there can be none."""
    try:
        plan = create_split_plan(samples, SplitConfig())
    except InputError as error:
        return f"not with the default split. {str(error).removeprefix(f'{samples.source}: ')}"
    counts = [f"{len(plan.get_indices(split))} {split}" for split in ("train", "val", "test")]
    text, times = f"{', '.join(counts)} samples", samples.repetition_times
    if samples.kind != "series":
        return text
    if times is not None and needs_resampling(times, samples.repetition_time or np.nan).any():
        return f"{text}, resampled to one repetition time"
    training = plan.get_indices(*TRAINING_SPLITS)

    def describe_window(longest: bool) -> str:
        length = choose_window_length(
            samples.lengths[training], samples.get_strata(training), longest
        )
        count = (samples.lengths < length).sum()
        suffix = f" (longer than {format_count(count, 'sample')})" if count else ""
        return f"{length} frames{suffix}"

    default, longest = describe_window(False), describe_window(True)
    suffix = "" if longest == default else f"; for recommended and linear, {longest}"
    return f"{text}; windows of {default}{suffix}"


def _describe_missing_regions(samples: SampleSet) -> str:
    run_counts = np.array([len(run.missing_regions) for run in samples.runs])
    worst_path = samples.get_column("path")[run_counts[samples.views[:, 0]].argmax()]
    text = (
        f"{'missing' if samples.kind == 'activation' else 'constant or missing'} "
        f"{'features' if samples.space.is_dense else 'regions'} in "
        f"{format_count((run_counts > 0).sum(), 'scan')}, at most {run_counts.max()} ({worst_path})"
    )
    if samples.space.is_dense:
        return text
    region_counts = Counter(region for run in samples.runs for region in run.missing_regions)
    names = samples.space.names or [f"column {index + 1}" for index in range(samples.space.size)]
    regions = (f"{names[region]} ({count})" for region, count in region_counts.most_common())
    return f"{text}: {format_truncated_list(regions, 4)}"


def _describe_duplicates(samples: SampleSet) -> Iterator[str]:
    """Yield a warning for identical samples, and for ids that count as one person."""
    table = pd.DataFrame({name: samples.get_column(name) for name in ("subject", "label")})
    is_repeated = pd.Index(samples.digests).duplicated(keep=False)
    duplicate_sets = list(table[is_repeated].groupby(samples.digests[is_repeated], sort=False))
    for _, rows in duplicate_sets[:MAX_DUPLICATE_COUNT]:
        names = format_truncated_list(map(samples.get_name, rows.index), 3)
        labels = ", under different labels" if rows["label"].nunique() > 1 else ""
        subjects = ", so their subjects count as one" if rows["subject"].nunique() > 1 else ""
        yield f"Duplicates: {names} are identical{labels}{subjects}."
    if (remainder := len(duplicate_sets) - MAX_DUPLICATE_COUNT) > 0:
        yield f"Duplicates: {remainder} more sets of identical samples."
    yield from describe_linked_subjects(samples)


def _format_range(values: np.ndarray) -> str:
    return f"{values.min():g} to {values.max():g}" if np.ptp(values) else f"{values[0]:g}"
