import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.features.config import FeatureConfig
from brain_decoding.modules import linear, ridge_design, ridge_ensemble, sample_matrix
from brain_decoding.modules.calibration import OutOfFoldCalibrator
from brain_decoding.modules.focus import compute_focused_variants
from brain_decoding.modules.linear_fit import TrainingSet
from brain_decoding.modules.ridge import RidgeClassifier
from brain_decoding.modules.ridge_path import INTERCEPT_VARIANCE, solve_ridge_path
from brain_decoding.networks.linear import LinearNetwork, RegionReadout
from brain_decoding.readers.simulator import SimulationConfig
from brain_decoding.splitting.config import SplitConfig

RECOMMENDED = FeatureConfig(connectivity="log_covariance", spectrum=True)


def create_datamodule(features=RECOMMENDED, **simulation):
    settings = SimulationConfig(
        **{"subjects": 30, "regions": 10, "tasks": 3, "signal": 0.8} | simulation
    )
    split = SplitConfig(val=0, test=0.4)
    return BrainDataModule(simulation=settings, split=split, features=features, window_step=0.5)


def solve_ridge(data, **options):
    network = RegionReadout(regions=data.regions, features=data.node_features, classes=data.classes)
    scalars = RidgeClassifier(network, **options).solve(
        data.graphs("train"), data.split_plan.groups, 32
    )
    return network.requires_grad_(False), scalars


def create_calibrator(labels):
    return OutOfFoldCalibrator(labels, torch.ones(len(labels)).double(), int(labels.max()) + 1)


def compute_accuracy(network, data):
    batch = next(data.graphs("test").iter_batches(10**6))
    return (network(batch.inputs["nodes"]).argmax(1) == batch.targets).float().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("sample_count", [2, 4, 11])
def test_chunked_sample_matrix_operations_match_dense_formulas(monkeypatch, sample_count, dtype):
    monkeypatch.setattr(sample_matrix, "CHUNK_ROW_COUNT", 4)
    monkeypatch.setattr(sample_matrix, "CHUNK_VALUE_COUNT", 3 * sample_count)
    samples, factors = (3 + torch.randn(sample_count, 7)).to(dtype), torch.arange(1.0, 8)
    original, weights = samples.float().clone(), torch.randn(2, 3, sample_count)
    mean, scale = sample_matrix.standardize_columns(samples, factors)
    expected = (original - original.mean(dim=0)) * factors
    expected *= sample_count**0.5 / expected.norm()
    torch.testing.assert_close(samples, expected.to(dtype))
    torch.testing.assert_close((original - mean) * scale, expected)
    exact = samples.float()
    torch.testing.assert_close(sample_matrix.compute_gram(samples), exact @ exact.T)
    torch.testing.assert_close(sample_matrix.combine_rows(weights, samples), weights @ exact)


@pytest.mark.parametrize("model", ["recommended", "linear"])
def test_low_memory_mode_gives_the_same_probabilities(monkeypatch, model):
    data, actual = create_datamodule(regions=20, signal=0.3), []
    batch = next(data.graphs("test").iter_batches(10**6))
    sizes = {"regions": 20, "features": data.node_features, "classes": 3}
    for limit in (2**40, 0):
        monkeypatch.setattr(sample_matrix, "MAX_FLOAT32_VALUE_COUNT", limit)
        module = RidgeClassifier(RegionReadout(**sizes))
        if model == "linear":
            module = linear.LinearClassifier(LinearNetwork(**sizes))
        module.solve(data.graphs("train"), data.split_plan.groups, 7)
        actual.append(module(*map(batch.inputs.get, module.network.input_names)).softmax(1))
    assert 0 < (actual[0] - actual[1]).abs().max() < 0.005


def test_ridge_path_matches_refitting_without_each_group():
    rng = np.random.default_rng(0)
    samples, targets = rng.normal(size=(30, 50)) / 7, rng.normal(size=(30, 3))
    groups, penalties = rng.integers(4, size=30), [0.1, 3.0]
    arrays = samples @ samples.T, targets, groups, np.array(penalties)
    duals, out_of_fold = solve_ridge_path(*map(torch.tensor, arrays))
    design = np.c_[samples, np.full(30, INTERCEPT_VARIANCE**0.5)]
    for index, penalty in enumerate(penalties):
        for group in range(5):  # the last fit holds no group out
            is_held_out = groups == group
            model = Ridge(penalty, fit_intercept=False)
            model.fit(design[~is_held_out], targets[~is_held_out])
            actual = duals[index, group].numpy().T @ design
            np.testing.assert_allclose(actual, model.coef_, atol=1e-4)
            np.testing.assert_allclose(
                out_of_fold[index][is_held_out], model.predict(design)[is_held_out]
            )


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_single_unfocused_ridge_matches_scikit_learn_up_to_scale(fraction):
    data = create_datamodule(subjects=12, frames=30)
    options = {"focus": False, "calibrated": False}
    network, _ = solve_ridge(data, penalties=(0.3,), dynamics_shares=(fraction,), **options)
    batch = next(data.graphs("train").iter_batches(10**6))
    means = torch.stack(
        [
            batch.inputs["nodes"][batch.sample_indices == index].mean(0)
            for index in batch.sample_indices.unique()
        ]
    )
    blocks = [part.flatten(1).double().numpy() for part in means.split([10, 12], dim=2)]
    samples = np.hstack(
        [
            b * (s / b.var(0).sum()) ** 0.5
            for b, s in zip(blocks, (1 - fraction, fraction), strict=True)
        ]
    )
    labels = data.state.target_spec.encode(data.samples.labels)[batch.sample_indices.unique()]
    expected = Ridge(0.3).fit(samples, np.eye(3)[labels] - 1 / 3).predict(samples)
    actual = network(means).numpy()
    actual -= actual.mean(axis=0)
    np.testing.assert_allclose(actual / actual.std(), expected / expected.std(), atol=1e-3)


def test_ensemble_weights_favor_the_better_predictor_at_any_scale():
    torch.manual_seed(0)
    labels = torch.arange(200) % 2
    good, poor = (
        torch.randn(200, 2).double() + margin * torch.eye(2)[labels] for margin in (2, 0.5)
    )
    assert (
        create_calibrator(labels).compute_ensemble_weights([1000 * poor, good / 1000])[1][1] > 0.99
    )


def test_calibration_recovers_the_true_probabilities_from_skewed_scores():
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 3).double()
    labels = torch.distributions.Categorical(logits=logits).sample()
    scores = logits * torch.tensor([0.1, 0.2, 0.1]) + torch.tensor([0, 0, 0.1])
    errors = {}
    for per_class in (True, False):
        mixing, offsets = create_calibrator(labels).calibrate(scores, per_class)
        errors[per_class] = (
            ((scores @ mixing + offsets).softmax(1) - logits.softmax(1)).abs().mean()
        )
    assert errors[True] < 0.015 < 0.05 < errors[False]


def test_calibration_on_few_correct_samples_is_not_overconfident():
    scores, labels = torch.eye(2).double().repeat(3, 1), torch.arange(6) % 2
    mixing, offsets = create_calibrator(labels).calibrate(scores, per_class=True)
    assert 0.8 < (scores @ mixing + offsets).softmax(1).max() < 0.97


def test_focus_denoises_rank_one_weights():
    torch.manual_seed(0)
    pattern, noise = (torch.arange(40) < 8).float(), torch.randn(1, 40, 40)
    true_weights = torch.outer(pattern, pattern)
    variants = compute_focused_variants(weights := true_weights + 0.3 * (noise + noise.mT))
    similarities = torch.cosine_similarity(variants.flatten(1), true_weights.flatten()[None])
    torch.testing.assert_close(variants[0], weights)
    assert (similarities[1:] > similarities[0] + 0.05).all()
    assert not compute_focused_variants(0 * weights).any()


def test_spectrum_decodes_frequency_that_connectivity_cannot():
    actual = {}
    for spectrum in (True, False):
        data = create_datamodule(
            FeatureConfig("log_covariance", spectrum=spectrum), signal=0, frames=90
        )
        for index, label in enumerate(np.unique(data.samples.labels, return_inverse=True)[1]):
            sinusoid = np.sin(2 * np.pi * np.arange(90) / (6 + 2 * label) + index)
            data.samples.get_values(index)[:, :3] += sinusoid[:, None]
        network, scalars = solve_ridge(data)
        actual[spectrum] = compute_accuracy(network, data), scalars["dynamics_share"]
    assert actual[True][0] > 0.9 > 0.5 > actual[False][0]
    assert actual[True][1] > 0.2


def test_subject_identity_does_not_inflate_out_of_fold_accuracy():
    actual = []
    for seed in range(4):
        data = create_datamodule(subjects=40, signal=0, frames=60, seed=seed)
        subjects = data.samples.get_column("subject")
        data.samples.metadata["label"] = [f"group_{int(subject[-3:]) % 2}" for subject in subjects]
        network, scalars = solve_ridge(data)
        batch = next(data.graphs("test").iter_batches(10**6))
        confidence = network(batch.inputs["nodes"]).softmax(1).amax(1).mean()
        actual.append((scalars["left_out_accuracy"], confidence))
    assert (np.mean(actual, axis=0) < 0.65).all()


def test_sharded_solve_keeps_subjects_whole_and_retains_accuracy(monkeypatch):
    data = create_datamodule(subjects=60)
    unsharded_accuracy = compute_accuracy(solve_ridge(data)[0], data)
    monkeypatch.setattr(ridge_ensemble, "MAX_SHARD_SAMPLES", 40)
    subjects = data.samples.get_column("subject")
    training = TrainingSet(data.graphs("train"), data.split_plan.groups, 3)
    shards = training.assign_shards(40)
    shard_subjects = [set(subjects[training.select(shards == k).indices]) for k in shards.unique()]
    assert len(shard_subjects) == 3
    assert sum(map(len, shard_subjects)) == len(set.union(*shard_subjects)) == 36
    assert compute_accuracy(solve_ridge(data)[0], data) > unsharded_accuracy - 0.05 > 0.8


def test_ridge_tuning_folds_keep_groups_whole():
    data = create_datamodule(frames=30)
    families = data.split_plan.groups % 7
    training = TrainingSet(data.graphs("train"), families, 3)
    design = ridge_design.RidgeDesign.from_samples(training, 64, torch.device("cpu"))
    pairs = set(
        zip(families[data.split_plan.get_indices("train")], design.folds.tolist(), strict=True)
    )
    assert len(pairs) == len(dict(pairs)) == len(design.folds.unique()) > 1


def test_large_cohort_solves_only_the_two_dynamics_shares_nearest_to_a_pilot(monkeypatch):
    data, sizes = create_datamodule(subjects=90), []
    expected_share = solve_ridge(data)[1]["dynamics_share"]
    monkeypatch.setattr(ridge_ensemble, "MAX_FULL_GRID_SAMPLES", 100)
    monkeypatch.setattr(
        ridge_ensemble,
        "solve_ridge_path",
        lambda kernel, *args: sizes.append(len(kernel)) or solve_ridge_path(kernel, *args),
    )
    network, scalars = solve_ridge(data)
    sample_count = len(data.split_plan.get_indices("train"))
    assert sizes[4:] == [sample_count] * 2
    assert max(sizes[:4]) < sample_count / 2
    assert scalars["dynamics_share"] == pytest.approx(expected_share, abs=0.15)
    assert compute_accuracy(network, data) > 0.9
