"""The permutation tests of `crossval`: of the model, or of ridge regression on its features."""

from pathlib import Path

import numpy as np
import pandas as pd

from brain_decoding.checkpoints.checkpoint import load_checkpoint
from brain_decoding.config import RunConfig
from brain_decoding.core.progress import create_progress_bar
from brain_decoding.core.samples import SampleSet
from brain_decoding.data.controls import create_control_tree
from brain_decoding.evaluation.prediction_files import compute_prediction_metrics
from brain_decoding.inference.predictor import Predictor
from brain_decoding.modules.permuted_ridge import PermutedRidge
from brain_decoding.modules.sample_kernels import compute_sample_kernels
from brain_decoding.networks.base import Network, import_class
from brain_decoding.networks.linear import LinearNetwork, RegionReadout
from brain_decoding.reports.permutation import PermutationTest, RidgeRefit
from brain_decoding.reports.results import ConditionResult
from brain_decoding.splitting.exchangeability import ExchangeabilityTree
from brain_decoding.splitting.folds import assign_folds
from brain_decoding.splitting.groups import compute_group_ids
from brain_decoding.studies.null_scores import NullScorer
from brain_decoding.studies.plan import Planner
from brain_decoding.studies.runner import Job

MAX_SAMPLE_COUNT = 3000
"""Of a fold's training set, and of its test set. A permutation takes quadratic time."""
TUNING_FOLD_COUNT = 10


def can_reuse_features(config: RunConfig) -> bool:
    """Return whether the model is solved on features that are computed without the labels."""
    network_class = import_class(config.model.network_class_path, Network)
    is_linear = network_class in (LinearNetwork, RegionReadout)
    return config.model.is_solved and is_linear and not config.data.features.select


def run_ridge_test(
    jobs: list[Job], root: Path, planner: Planner, permutation_count: int
) -> PermutationTest:
    """Test kernel ridge regression on the features and folds of a model's finished `jobs`.

    Args:
        jobs: One per fold, and per value of `data.split.within`.
        root: The output directory.
        planner: Holds the samples.
        permutation_count: Number of permutations.
    """
    data, jobs_by_value = jobs[0].config.data, dict[str, list[Job]]()
    for job in jobs:
        jobs_by_value.setdefault(str(job.config.data.split.within_value or ""), []).append(job)
    rng, scores, schemes = np.random.default_rng(abs(data.control.seed)), {}, []
    is_unchanged, is_subsampled, kernel_count = np.ones(permutation_count, bool), False, 0
    with create_progress_bar("Permutations", len(jobs), unit="fold") as progress:
        for value, own_jobs in jobs_by_value.items():
            split, scorer = own_jobs[0].config.data.split, None
            samples = planner.get_controlled_samples(own_jobs[0].config)
            tree = ExchangeabilityTree.from_samples(samples, split, assign_folds(samples, split))
            for job in own_jobs:
                fold = _Fold(job, root, samples)
                scorer = scorer or NullScorer(
                    samples, tree, fold.covariates, permutation_count, rng
                )
                scorer.add_fold(ridge := fold.create_ridge(), *fold.indices)
                is_subsampled, kernel_count = is_subsampled or fold.is_subsampled, len(ridge.paths)
                progress.update()
            assert scorer
            scores[value] = pd.DataFrame(scorer.compute_scores())
            labels = np.unique(samples.labels[tree.sample_indices], return_inverse=True)[1]
            is_unchanged &= [(labels[row] == labels).all() for row in scorer.permutations[1:]]
            schemes.append(tree.describe())
    refit = RidgeRefit(TUNING_FOLD_COUNT, kernel_count, MAX_SAMPLE_COUNT if is_subsampled else None)
    return PermutationTest(
        scores, schemes[0], int(is_unchanged.sum()), bool(data.adjust_for), refit
    )


def summarize_refits(
    model: ConditionResult, permuted: list[ConditionResult], samples: SampleSet
) -> PermutationTest:
    """Test the first seed of `model` against its reruns on permuted `samples`."""
    metrics = ["r"] if samples.is_regression else ["balanced_accuracy", "accuracy"]
    scores = {
        value: pd.DataFrame(
            compute_prediction_metrics(result.by_within_value[value].predictions[0])
            for result in [model, *permuted]
        )
        .reindex(columns=metrics)
        .fillna(0)  # constant predictions have no r
        for value in model.by_within_value
    }
    unchanged_count = sum(
        np.array_equal(predictions.metadata["label"], samples.labels[predictions.sample_indices])
        for predictions in (result.predictions[0] for result in permuted)
    )
    tree = create_control_tree(samples, model.runs[0].config.data.split)
    return PermutationTest(
        scores,
        tree.describe(),
        unchanged_count,
        bool(model.config.data.adjust_for),
    )


class _Fold:
    """A finished run's samples and features.

    Attributes:
        indices: Those of the training samples, and those of the test samples.
        is_subsampled: Whether either are a random subset, drawn regardless of the labels.
        covariates: (all samples, terms).
    """

    def __init__(self, job: Job, root: Path, samples: SampleSet) -> None:
        checkpoint = load_checkpoint(job.get_directory(root).checkpoints / "best.ckpt")
        predictor, self._data = Predictor.from_checkpoint(checkpoint), job.config.data
        state, self._network, rng = predictor.state, predictor.network, np.random.default_rng(0)
        splits = [np.flatnonzero(state.splits == name) for name in ("train", "test")]
        self.indices = [np.sort(rng.permutation(part)[:MAX_SAMPLE_COUNT]) for part in splits]
        self.is_subsampled = max(map(len, splits)) > MAX_SAMPLE_COUNT
        self._groups = compute_group_ids(samples, self._data.split)[self.indices[0]]
        samples = state.matcher.apply(samples)
        windows = state.create_evaluation_windows(samples, np.union1d(*self.indices))
        self._dataset = state.create_dataset(samples, windows, self._network.input_names)
        self.covariates = np.empty((len(samples), 0))
        if self._dataset.covariates is not None:  # samples that no run uses may lack values
            self.covariates = np.nan_to_num(self._dataset.covariates)

    def create_ridge(self) -> PermutedRidge:
        """Compute the features, and decompose their kernels."""
        assert isinstance(self._network, LinearNetwork | RegionReadout)
        training, test = self.indices
        kernels = compute_sample_kernels(
            self._network, self._dataset, training, test, self._data.batch_size
        )
        covariates = self.covariates[np.concatenate(self.indices)]
        return PermutedRidge.from_kernels(kernels, covariates, create_tuning_folds(self._groups))


def create_tuning_folds(groups: np.ndarray) -> list[np.ndarray]:
    """Return each fold's positions in `groups`. They must not depend on the labels."""
    from brain_decoding.splitting.splitters import create_group_kfold_indices

    groups = groups if np.ptp(groups) else np.arange(len(groups))  # a single training run
    return [held_out for _, held_out in create_group_kfold_indices(groups, TUNING_FOLD_COUNT)]
