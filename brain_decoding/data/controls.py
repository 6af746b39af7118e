"""Negative controls: data without signal, to show what a model scores on those."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from brain_decoding.core.provenance import ControlKind
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.data.acquisition.surrogates import simulate_acquisition
from brain_decoding.errors import require
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.exchangeability import ExchangeabilityTree
from brain_decoding.splitting.folds import resolve_folds
from brain_decoding.splitting.groups import find_included_samples


@dataclass(frozen=True)
class ControlConfig:
    """A negative control.

    Args:
        kind: `noise` replaces each sample by white noise of its length. `acquisition` replaces each
            run by fMRI-like noise with its length, repetition time, censoring, missing regions and
            denoising. `permutation` shuffles labels within each run, subject and group, and
            exchanges those as wholes, as the permutation test of `crossval` does.
        seed: Seed of the noise or the permutation.
        exchange: `subjects` makes a permutation ignore runs, groups and folds. Runs of format 1
            have it, as they recognise their data by the permuted labels.
    """

    kind: ControlKind | None = None
    seed: int = 0
    exchange: Literal["nested", "subjects"] = "nested"


def apply_control(samples: SampleSet, control: ControlConfig, split: SplitConfig) -> SampleSet:
    """Return `samples` under `control`. Labels are permuted among those that `split` selects."""
    if control.kind is None:
        return samples
    rng = np.random.default_rng(abs(control.seed))
    source = replace(samples.source, control=control.kind)
    if control.kind == "permutation":
        labels = samples.labels
        if control.exchange == "subjects":
            rows = np.flatnonzero(find_included_samples(samples, split) & (labels != ""))
            labels[rows] = _permute_by_subject(
                labels[rows], samples.get_column("subject")[rows], rng
            )
        else:
            tree = create_control_tree(samples, split)
            labels[tree.sample_indices] = labels[tree.sample_indices][tree.draw_permutation(rng)]
        return samples.with_columns(label=labels).with_attributes(source=source)
    if control.kind == "acquisition":
        return simulate_acquisition(samples, rng).with_attributes(source=source)
    require(
        samples.kind != "connectivity",
        "`data.control.kind` noise needs run lengths, which matrices lack. Use acquisition.",
    )
    # Each sample becomes a run of its own, so that no real frame remains accessible.
    runs = [Run(int(n), repetition_time=samples.repetition_time) for n in samples.lengths]
    noise = rng.standard_normal((samples.lengths.sum(), samples.space.size), np.float32)
    kept = "metadata", "kind", "space", "repetition_times", "notes", "is_detrended"
    attributes = {
        name: getattr(samples, name) for name in (*kept, "has_inferred_groups", "is_regression")
    }
    return SampleSet.from_runs(runs, noise, source=source, **attributes)


def create_control_tree(samples: SampleSet, split: SplitConfig) -> ExchangeabilityTree:
    """Return the scheme of the control `permutation`. A number of folds is drawn again after it."""
    folds = resolve_folds(samples, split)
    fixed_folds = samples.get_column(folds) if isinstance(folds, str) else None
    return ExchangeabilityTree.from_samples(samples, split, fixed_folds)


def _permute_by_subject(
    labels: np.ndarray, subjects: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Shuffle each subject's labels, and then those of single-label subjects among them."""
    permuted, uniform = labels.copy(), []
    for rows in (np.flatnonzero(subjects == subject) for subject in np.unique(subjects)):
        if len(set(labels[rows])) == 1:
            uniform.append(rows)
        else:
            permuted[rows] = rng.permutation(labels[rows])
    for rows, donor in zip(uniform, rng.permutation(len(uniform)), strict=True):
        permuted[rows] = labels[uniform[donor][0]]
    return permuted
