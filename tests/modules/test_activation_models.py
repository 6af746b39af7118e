"""The recommended model's discriminants, networks and their blend. All data are simulated."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support.commands import read_checkpoint, run_command
from support.files import read_probabilities
from torch.nn.functional import cross_entropy

from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.features import relevance
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.features.threads import limit_threads
from brain_decoding.inference.predictor import Predictor
from brain_decoding.modules import activation_ensemble, discriminant, factored_training, ridge
from brain_decoding.modules.calibration import OutOfFoldCalibrator
from brain_decoding.networks.factored import FactoredNetwork, NoiseInvariance
from brain_decoding.networks.linear import RegionReadout
from brain_decoding.readers.simulator import SimulationConfig
from brain_decoding.splitting.config import SplitConfig

RECOMMENDED = FeatureConfig("log_covariance", spectrum=True, activation="auto")
RESULTS = Path("logs/recommended/version_0")


@pytest.fixture
def small_networks(monkeypatch):
    monkeypatch.setattr(activation_ensemble, "MIN_NETWORK_WINDOWS", 100)
    monkeypatch.setattr(factored_training, "MIN_STEP_COUNT", 60)


def create_calibrator(labels):
    return OutOfFoldCalibrator(labels, torch.ones(len(labels)).double(), int(labels.max()) + 1)


def fit_discriminants(values, labels):
    folds = torch.arange(len(labels)) * 5 // len(labels)
    weight, bias, logits = discriminant.fit_discriminants(
        values, create_calibrator(labels), folds, [lambda values: values]
    )
    return lambda new: new.flatten(1).double() @ weight.flatten(1).double().T + bias, logits


def create_datamodule(**simulation):
    settings = {"design": "blocks", "subjects": 16, "runs": 2, "tasks": 3} | simulation
    data = BrainDataModule(
        simulation=SimulationConfig(**settings),
        split=SplitConfig(val=0, test=0.4),
        features=RECOMMENDED,
        window="longest",
    )
    data.input_names = RegionReadout.input_names
    return data


def solve_and_test(data, **options):
    """Return the network, the solver's scalars, and the test windows' probabilities and targets."""
    torch.manual_seed(0)
    network = RegionReadout(regions=data.regions, features=data.node_features, classes=data.classes)
    module = ridge.RidgeClassifier(network, **options)
    scalars = module.solve(data.graphs("train"), data.split_plan.groups, 32)
    batch = next(data.graphs("test").iter_batches(10**6))
    return network, scalars, network(batch.inputs["nodes"]).softmax(1).detach(), batch.targets


def compute_accuracy(scores, targets):
    return float((scores.argmax(dim=1) == targets).float().mean())


def test_discriminant_approaches_scikit_learn_with_many_samples_and_unequal_priors():
    torch.manual_seed(0)
    labels = torch.multinomial(torch.tensor([0.6, 0.3, 0.1]), 6000, replacement=True)
    means, mixing = 0.5 * torch.randn(3, 8), torch.eye(8) + 0.1 * torch.randn(8, 8)
    values = 5 + means[labels] + torch.randn(6000, 8) @ mixing
    expected = LinearDiscriminantAnalysis().fit(values, labels).predict_proba(values)
    predict, _ = fit_discriminants(values.view(-1, 2, 4), labels)
    assert abs(predict(values).softmax(1).numpy() - expected).mean() < 0.02


def test_dual_solution_equals_the_primal_formula(monkeypatch):
    monkeypatch.setattr(relevance, "VARIANCE_PRIOR_COUNT", 0)
    values, labels = torch.randn(12, 1, 30).double(), torch.arange(12) % 3
    values -= values.mean(dim=0)
    means = torch.stack([values[labels == label, 0].mean(dim=0) for label in range(3)])
    residuals = values[:, 0] - means[labels]
    scatter = residuals.T @ residuals
    expected = torch.linalg.solve(scatter + 30 / 12 * scatter.diagonal().diag(), means.T).T
    settings = [discriminant.Setting(None, exponent=0, shrinkage=1)]
    [[actual]] = discriminant._iter_solutions(values, torch.eye(3).double()[labels], settings)
    torch.testing.assert_close(actual, expected / expected.norm(), rtol=0.02, atol=0.005)


def test_dropping_negligible_settings_saves_solves_and_keeps_the_probabilities(monkeypatch):
    torch.manual_seed(0)
    labels = torch.arange(1500) % 3
    values = torch.randn(1500, 2, 200)
    values[:, 0, :3] += 2 * torch.eye(3)[labels]
    probabilities, solve_counts = [], []
    for min_weight in (discriminant.MIN_SETTING_WEIGHT, 0):
        monkeypatch.setattr(discriminant, "MIN_SETTING_WEIGHT", min_weight)
        with patch("torch.cholesky_solve", wraps=torch.cholesky_solve) as solve:
            predict, logits = fit_discriminants(values, labels)
        probabilities.append(torch.cat([predict(values), logits]).softmax(dim=1))
        solve_counts.append(solve.call_count)
    assert solve_counts[0] < 0.75 * solve_counts[1]
    torch.testing.assert_close(*probabilities, rtol=0, atol=0.01)


def test_discriminant_finds_few_informative_voxels_without_favoring_the_large_class():
    torch.manual_seed(0)
    labels = (torch.arange(1100) % 5 == 0).long()
    values = torch.randn(1100, 1, 3000)
    values[:, 0, :10] += 1.5 * labels[:, None]
    predict, _ = fit_discriminants(values[:100], labels[:100])
    predicted = predict(values[100:]).argmax(dim=1)
    assert min((predicted[labels[100:] == label] == label).float().mean() for label in (0, 1)) > 0.8


def test_discriminant_of_two_samples_per_class_approaches_the_nearest_mean():
    torch.manual_seed(0)
    labels, means = torch.arange(408) % 4, 0.5 * torch.randn(4, 1, 200)
    values = means[labels] + torch.randn(408, 1, 200)
    predict, _ = fit_discriminants(values[:8], labels[:8])
    distances = torch.cdist(values[8:, 0], (values[:4, 0] + values[4:8, 0]) / 2)
    expected = compute_accuracy(-distances, labels[8:])
    assert compute_accuracy(predict(values[8:]), labels[8:]) > expected - 0.1 > 0.8


def test_out_of_fold_logits_are_at_chance_on_noise():
    torch.manual_seed(0)
    labels, scores = torch.arange(200) % 4, []
    for values in torch.randn(8, 200, 2, 150):
        predict, logits = fit_discriminants(values, labels)
        confidence = predict(torch.randn_like(values)).softmax(1).amax(1).mean()
        scores.append((compute_accuracy(logits, labels), confidence))
    assert (np.mean(scores, axis=0) < 0.3).all()


def test_discriminant_of_one_sample_per_class_claims_no_confidence():
    predict, _ = fit_discriminants(torch.randn(2, 1, 10), torch.arange(2))
    assert predict(torch.randn(50, 1, 10)).softmax(1).max() < 0.6


def test_cross_fitted_calibration_does_not_fit_noise():
    torch.manual_seed(0)
    scores, labels = torch.randn(400, 20).double(), torch.arange(400) % 20
    scores += 0.5 * torch.eye(20)[labels]
    calibrator = create_calibrator(labels)
    mixing, offsets = calibrator.calibrate(scores, per_class=True)
    logits = calibrator.calibrate_out_of_fold(scores, torch.arange(400) // 100)
    true_loss = cross_entropy(0.5 * scores, labels)
    assert cross_entropy(scores @ mixing + offsets, labels) < true_loss - 0.02
    assert cross_entropy(logits, labels) > true_loss - 0.02


def test_blend_of_independent_evidence_beats_either_model_and_ignores_noise():
    torch.manual_seed(0)
    labels = torch.arange(3000) % 3
    first, second = (torch.eye(3)[labels] + torch.randn(3000, 3).double() for _ in range(2))
    calibrator = create_calibrator(labels)
    blend = calibrator.fit_blend(first, second)
    blended = blend.first * first + blend.second * second + blend.offsets
    assert cross_entropy(blended, labels) < 1.02 * cross_entropy(first + second, labels)
    assert calibrator.fit_blend(first, torch.randn_like(first)).second_share < 0.05


@pytest.mark.parametrize(
    ("cue", "invariance", "is_learned"),
    [
        ("power", NoiseInvariance.NONE, True),
        ("power", NoiseInvariance.POWER, False),
        ("product", NoiseInvariance.POWER, True),
        ("product", NoiseInvariance.ALL, False),
        ("mean", NoiseInvariance.ALL, True),
    ],
)
def test_factored_network_learns_what_its_invariance_allows(
    monkeypatch, cue, invariance, is_learned
):
    torch.manual_seed(0)
    labels, signs = torch.arange(1200) % 2, torch.randn(1200, 1).sign()
    values, polarities = 0.3 * torch.randn(1200, 2, 12), 2.0 * labels[:, None] - 1
    if cue == "power":
        values[:, 0] *= 3**polarities
    else:
        values[:, 0, :6] += signs
        values[:, 1, 6:] += polarities * (signs if cue == "product" else 1)
    values = 20 * values + (50 if cue == "mean" else 0)  # the first layers must undo this
    monkeypatch.setattr(factored_training, "MIN_STEP_COUNT", 150)
    masks = torch.arange(1200)[None] < 800
    [network] = factored_training.train_factored_networks(values, labels, masks, 2, invariance)
    accuracy = compute_accuracy(network(values[800:].mT), labels[800:])
    assert accuracy > 0.75 if is_learned else accuracy < 0.65


@pytest.mark.parametrize("simulation", [{}, {"design": "trials"}, {"voxels": 400}])
def test_recommended_model_decodes_activation_and_is_at_chance_without_it(simulation):
    _, scalars, probabilities, targets = solve_and_test(create_datamodule(**simulation))
    assert compute_accuracy(probabilities, targets) > 0.8
    assert scalars["activation_share"] > 0.5
    *_, probabilities, targets = solve_and_test(create_datamodule(signal=0, **simulation))
    assert compute_accuracy(probabilities, targets) < 0.47
    assert probabilities.amax(1).mean() < 0.45


@pytest.mark.parametrize("has_connectivity_effect", [True, False])
def test_pilot_keeps_connectivity_only_if_it_adds_to_activation(
    monkeypatch, has_connectivity_effect
):
    monkeypatch.setattr(ridge, "PILOT_VALUE_COUNT", 1)
    monkeypatch.setattr(ridge, "PILOT_CLASS_SIZE", 25)
    data = create_datamodule(subjects=40, signal=0 if has_connectivity_effect else 0.45)
    labels, rng = np.unique(data.samples.labels, return_inverse=True)[1], np.random.default_rng(0)
    for index, label in enumerate(labels if has_connectivity_effect else ()):
        values = data.samples.get_values(index)
        values[:, 4 * label : 4 * label + 4] += 3 * rng.normal(size=(len(values), 1))
    network, scalars, probabilities, targets = solve_and_test(data)
    connection_weights = network.head.weight.unflatten(1, (21, -1))[..., :21]
    assert bool(connection_weights.any()) == has_connectivity_effect
    assert (scalars["activation_share"] < 0.5) == has_connectivity_effect
    assert compute_accuracy(probabilities, targets) > 0.8


def test_sharded_discriminants_retain_accuracy(monkeypatch):
    data = create_datamodule(subjects=30, voxels=300)
    expected = compute_accuracy(*solve_and_test(data)[2:])
    monkeypatch.setattr(activation_ensemble, "MAX_VALUE_COUNT", 120 * 900)
    assert compute_accuracy(*solve_and_test(data)[2:]) > expected - 0.06 > 0.75


def fit_blocks(*options):
    simulation = {"design": "blocks", "subjects": 12, "runs": 2, "tasks": 3, "regions": 10}
    source = [f"--data.simulation.{key}={value}" for key, value in simulation.items()]
    run_command("fit", "--config=recommended", *source, *options)


def test_model_with_networks_repeats_resumes_and_reloads(working_directory, small_networks):
    fit_blocks()
    fit_blocks()
    first, second = (
        read_checkpoint(f"checkpoints/recommended/version_{version}/best.ckpt")["state_dict"]
        for version in (0, 1)
    )
    assert any("branches.2" in name for name in first)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    expected = read_probabilities(RESULTS / "predictions.csv")
    assert json.loads((RESULTS / "metrics.json").read_text())["accuracy"] > 0.7
    run_command("fit", "--ckpt_path=checkpoints/recommended/version_0")
    np.testing.assert_array_equal(read_probabilities(RESULTS / "predictions.csv"), expected)


def test_refit_trains_on_validation_subjects_and_validates_out_of_fold(working_directory):
    null = "--data.simulation.signal=0", "--data.simulation.voxels=500"
    fit_blocks(*null, "--data.split.val=0.3")
    fit_blocks(*null, "--data.split.val=0")
    weights = [
        read_checkpoint(f"checkpoints/recommended/version_{version}/best.ckpt")["state_dict"]
        for version in (0, 1)
    ]
    torch.testing.assert_close(*weights)
    run_command("validate", "--ckpt_path=checkpoints/recommended/version_0", "--output=val")
    predictions = pd.read_csv("val/predictions.csv")
    assert len(predictions) > 30
    assert (predictions["predicted"] == predictions["label"]).mean() < 0.55  # 1 if it were seen


@pytest.mark.usefixtures("small_networks")
def test_concurrent_networks_equal_sequential_ones():
    values, labels = torch.randn(300, 2, 12), torch.arange(300) % 3
    masks, states = torch.arange(300) % 10 != torch.arange(3)[:, None], []
    for thread_count in (1, 2, 2):
        torch.manual_seed(0)
        with limit_threads(thread_count):
            networks = factored_training.train_factored_networks(
                values, labels, masks, 3, NoiseInvariance.NONE
            )
        states.append([network.state_dict() for network in networks])
    torch.testing.assert_close(states[1], states[2], rtol=0, atol=0)
    torch.testing.assert_close(states[0], states[1], rtol=0, atol=1e-3)
    assert not torch.equal(states[0][0]["output.weight"], states[0][1]["output.weight"])


def test_prediction_omits_connectivity_only_if_its_weights_are_zero(monkeypatch):
    data = create_datamodule(subjects=6)
    network = RegionReadout(regions=data.regions, features=data.node_features, classes=3).eval()
    cosine_count = data.state.pipeline.cosine_count
    network.branches.append(FactoredNetwork(data.regions, cosine_count, 3, 4, 4).eval())
    predictor, dataset = Predictor(network, data.state, Path()), data.graphs("test")
    nodes = next(dataset.iter_batches(len(dataset))).inputs["nodes"]
    for is_pruned in (False, True):
        if is_pruned:
            network.head.weight.data.view(3, data.regions, -1)[..., :-cosine_count] = 0
            monkeypatch.delattr(FeaturePipeline, "compute_connectivity")
        actual = predictor.compute_window_logits(data.matched_samples, dataset.windows)
        torch.testing.assert_close(actual, network(nodes))
