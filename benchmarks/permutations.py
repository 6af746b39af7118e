"""Measure how often the ridge permutation test rejects, on simulated data with dependent samples.

python benchmarks/permutations.py
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.modules.permuted_ridge import PermutedRidge
from brain_decoding.reports.permutation import compute_p_value
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.exchangeability import ExchangeabilityTree, Level
from brain_decoding.splitting.folds import assign_folds
from brain_decoding.splitting.groups import compute_group_ids
from brain_decoding.splitting.selection import select_samples
from brain_decoding.studies.null_scores import NullScorer
from brain_decoding.studies.permutation import create_tuning_folds

FEATURE_COUNT = 30
Generator = np.random.Generator


class Design(NamedTuple):
    """A cohort's manifest, with a numeric `label`, and the units that share a random effect."""

    table: pd.DataFrame
    clusters: np.ndarray
    is_regression: bool = False
    split: SplitConfig = SplitConfig()
    covariates: np.ndarray | None = None


def draw_clusters(rng: Generator, count: int) -> np.ndarray:
    """Return the cluster of each member of `count` clusters of 1 to 4."""
    return np.repeat(range(count), rng.integers(1, 5, count))


def create_diagnoses(rng: Generator) -> Design:
    """Subjects with 1 to 4 runs and one diagnosis, which 30% have."""
    subjects = draw_clusters(rng, 40)
    labels = (rng.permutation(40) < 12)[subjects].astype(int)
    return Design(pd.DataFrame({"subject": subjects, "label": labels}), subjects)


def create_families(rng: Generator, is_regression: bool) -> Design:
    """Families of 1 to 4 subjects, whose labels are correlated."""
    families = draw_clusters(rng, 40)
    values = rng.normal(size=40)[families] + 0.5 * rng.normal(size=len(families))
    labels = values if is_regression else (values > np.quantile(values, 0.7)).astype(int)
    table = pd.DataFrame({"subject": range(len(families)), "family": families, "label": labels})
    return Design(table, families, is_regression)


def create_visits(rng: Generator) -> Design:
    """A measurement that changes little between a subject's 1 to 4 sessions."""
    subjects = draw_clusters(rng, 40)
    labels = rng.normal(size=40)[subjects] + 0.1 * rng.normal(size=len(subjects))
    table = pd.DataFrame({"subject": subjects, "label": labels})
    return Design(table.assign(session=table.groupby("subject").cumcount()), subjects, True)


def create_blocks(rng: Generator) -> Design:
    """One subject's 5 runs of 6 blocks, each of 4 samples; runs are held out."""
    blocks = np.repeat(range(30), 4)
    labels = rng.permuted(np.tile([0, 1, 2], (5, 2)), axis=1).ravel()[blocks]
    table = pd.DataFrame({"subject": 0, "run": blocks // 6, "path": blocks // 6, "label": labels})
    return Design(table, blocks, split=SplitConfig(within="subject"))


def create_single_class_runs(rng: Generator) -> Design:
    """Subjects with 2 runs per class, each of 3 samples; trained on one session."""
    runs = np.repeat(range(48), 3)
    table = pd.DataFrame({"subject": runs // 4, "session": runs // 2 % 2, "path": runs})
    split = SplitConfig(folds=4, train_on="session=0", test_on="session=1")
    return Design(table.assign(label=runs % 2), runs, split=split)


def create_covariates(rng: Generator, is_regression: bool) -> Design:
    """Subjects with 1 to 4 runs, whose age and site affect both the label and the features."""
    subjects = draw_clusters(rng, 60)
    covariates = np.column_stack([rng.normal(size=60), np.arange(60)[:, None] % 3 == [1, 2]])
    values = covariates @ [1, 1, -1] + rng.normal(size=60)
    labels = values if is_regression else (values > np.median(values)).astype(int)
    table = pd.DataFrame({"subject": subjects, "label": labels[subjects]})
    return Design(table, subjects, is_regression, covariates=covariates[subjects])


DESIGNS: dict[str, Callable[[Generator], Design]] = {
    "diagnoses": create_diagnoses,
    "family_classes": lambda rng: create_families(rng, False),
    "family_measurement": lambda rng: create_families(rng, True),
    "visits": create_visits,
    "blocks": create_blocks,
    "single_class_runs": create_single_class_runs,
    "covariate_classes": lambda rng: create_covariates(rng, False),
    "covariate_measurement": lambda rng: create_covariates(rng, True),
}


def simulate_features(design: Design, effect: float, rng: Generator) -> np.ndarray:
    """Return (samples, features), of which one has `effect` times the standardised label."""
    features = rng.normal(size=(design.clusters.max() + 1, FEATURE_COUNT))[design.clusters]
    features += 0.5 * rng.normal(size=features.shape)
    if design.covariates is not None:
        features += design.covariates @ rng.normal(size=(design.covariates.shape[1], FEATURE_COUNT))
    labels = design.table["label"].to_numpy(float)
    features[:, 0] += effect * (labels - labels.mean()) / labels.std()
    return features


def create_samples(design: Design, features: np.ndarray) -> SampleSet:
    """Return one frame per sample, where the consecutive rows of a `path` are one run."""
    table = design.table if "path" in design.table else design.table.assign(path=design.table.index)
    run_ids, frames = pd.factorize(table["path"])[0], table.groupby("path").cumcount()
    return SampleSet.from_runs(
        [Run(int(length)) for length in np.bincount(run_ids)],
        features.astype(np.float32),
        np.column_stack([run_ids, frames, frames + 1]),
        source=DataSource("simulated"),
        metadata=table.astype(str),
        kind="series",
        space=FeatureSpace(FEATURE_COUNT),
        is_regression=design.is_regression,
    )


def compute_p_values(name: str, seed: int, effect: float, count: int) -> tuple[float, float]:
    """Return the test's p-value for one cohort, and that of shuffling all samples freely."""
    design = DESIGNS[name](rng := np.random.default_rng(seed))
    features, split = simulate_features(design, effect, rng), design.split
    samples = create_samples(design, features)
    folds, groups = assign_folds(samples, split), compute_group_ids(samples, split)
    rows, none = np.arange(len(samples)), np.empty((len(samples), 0))
    covariates = none if design.covariates is None else design.covariates
    trees = [
        ExchangeabilityTree.from_samples(samples, split, folds),
        ExchangeabilityTree(rows, [Level("sample", rows, 0 * rows)], rows),
    ]
    scorers = [NullScorer(samples, tree, covariates, count, rng) for tree in trees]
    selection, kernel = select_samples(samples, split), features @ features.T / FEATURE_COUNT
    for fold in np.unique(folds):
        training = np.flatnonzero(selection.for_training & (folds != fold))
        test = np.flatnonzero(selection.for_testing & (folds == fold))
        used, tuning_folds = np.append(training, test), create_tuning_folds(groups[training])
        kernels = [kernel[np.ix_(used, training)]]
        ridge = PermutedRidge.from_kernels(kernels, covariates[used], tuning_folds)
        for scorer in scorers:
            scorer.add_fold(ridge, training, test)
    first, second = (next(iter(scorer.compute_scores().values())) for scorer in scorers)
    return compute_p_value(first), compute_p_value(second)


def main() -> None:
    """Print each design's fraction of cohorts with p <= .05."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--designs", nargs="*", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--cohorts", type=int, default=500)
    parser.add_argument("--permutations", type=int, default=39)
    parser.add_argument("--effect", type=float, default=0, help="size of a planted real effect")
    args = parser.parse_args()
    for name in args.designs:
        p_values = [
            compute_p_values(name, seed, args.effect, args.permutations)
            for seed in range(args.cohorts)
        ]
        rate, free_rate = np.mean(np.array(p_values) <= 0.05, axis=0)
        print(f"{name}: {rate:.3f} (free shuffling: {free_rate:.3f})", flush=True)


if __name__ == "__main__":
    main()
