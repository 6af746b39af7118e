"""Explanations of a measurement, against planted effects and reference formulas."""

import contextlib
import json
import re
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from planted import randomize_weights
from planted_trait import FALLING, RISING, score_explanation, write_planted_trait
from scipy.stats import linregress
from support.commands import SMALL_NETWORK_OPTIONS, run_command

from brain_decoding.checkpoints.checkpoint import load_checkpoint
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.errors import InputError
from brain_decoding.explanation.explain import AttributionConfig, explain_model
from brain_decoding.explanation.fold_averaging import PooledExplanation
from brain_decoding.inference.predictor import InferenceConfig, Predictor
from brain_decoding.networks.base import Network
from brain_decoding.reports.explanation.anatomy import Anatomy
from brain_decoding.reports.explanation.compose import compose_explanation_report

SHORT_TRAINING = ["--trainer.max_epochs=5", "--data.epoch_size=256", "--data.batch_size=16"]
MODEL_OPTIONS = {
    "recommended": [],
    "linear": [],
    "cpm": [],
    "transformer": [*SHORT_TRAINING, *SMALL_NETWORK_OPTIONS, "--model.network.feed_forward=32"],
}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The samples, and a function that trains each model once."""
    root = tmp_path_factory.mktemp("planted_trait")
    write_planted_trait(root / "data", subject_count=100, frame_count=80)
    source = str(root / "data/scans.csv")

    def train_model(model):
        path = root / "checkpoints" / model / "version_0/best.ckpt"
        options = [f"--data.source={source}", "--data.split.test=0.4", *MODEL_OPTIONS[model]]
        if not path.exists():
            with contextlib.chdir(root):
                run_command("fit", f"--config={model}", *options)
        return Predictor.from_checkpoint(load_checkpoint(path), InferenceConfig(accelerator="cpu"))

    return BrainDataModule(source).samples, train_model


def compute_explanation(predictor, samples, **options):
    return explain_model(predictor, samples, AttributionConfig(**options))


def load_split(predictor, samples, split, input_names=("nodes", "adjacency")):
    """Return the inputs by name, and the labels, of a split with one window per sample."""
    state, indices = predictor.state, np.flatnonzero(predictor.state.splits == split)
    windows = state.create_evaluation_windows(samples, indices)
    batch = next(state.create_dataset(samples, windows, input_names).iter_batches(10_000))
    return batch.inputs, samples.labels[batch.sample_indices].astype(float)


def assert_no_classification_terms(directory):
    page = re.sub(
        r"<style>.*</style>|<[^>]*>", " ", (directory / "report.html").read_text(), flags=re.S
    )
    headers = [path.read_text().partition("\n")[0] for path in directory.glob("tables/*.csv")]
    figures = [path.read_text() for path in directory.glob("figures/*.svg")]
    for text in (page, *headers, *figures, (directory / "explanation.json").read_text()):
        assert not re.findall(r"(?i)class(?!=)|accura|logit|probabilit", text)
    assert figures
    assert not any(str(directory.parent) in text or "scans.csv" in text for text in figures)


@pytest.mark.parametrize("model", MODEL_OPTIONS)
def test_planted_connections_and_signs_are_recovered_only_with_trained_weights(planted, model):
    samples, train_model = planted
    predictor = train_model(model)
    result = compute_explanation(predictor, samples)
    assert min(score_explanation(result)[1:]) > 0.9
    untrained = (randomize_weights(predictor, seed) for seed in range(8))
    scores = [score_explanation(compute_explanation(p, samples, steps=2)) for p in untrained]
    assert np.mean(scores, axis=0).max() < 0.8
    intact, *_, half = result.removals
    np.testing.assert_allclose(intact.top.outputs, result.predictions.outputs, atol=1e-3)
    random_error = np.mean([draw.sample_scores for draw in half.random])
    assert intact.top.sample_scores.mean() < random_error < half.top.sample_scores.mean()


def test_pattern_importance_and_change_match_their_definitions(planted):
    samples, train_model = planted
    predictor = train_model("linear")
    result = compute_explanation(predictor, samples)
    inputs, labels = load_split(predictor, samples, "test")
    predicted = predictor.network(*inputs.values())[:, 0]
    values = np.array([inputs["adjacency"][:, 4, 6], predicted, labels])
    assert result.pattern[0, 4, 6] == pytest.approx(np.corrcoef(values)[0, 1], abs=1e-4)
    first, second = (
        np.corrcoef(values[:, labels.argsort(kind="stable")[i::2]])[0, 1:] for i in (0, 1)
    )
    assert result.maps.connections[0, 6, 4] == pytest.approx(first @ second[::-1] / 2, abs=1e-4)
    slope = linregress(labels, values[0]).slope
    assert result.connectivity_change[0, 4, 6] == pytest.approx(slope, rel=1e-3)
    slope = linregress(labels, result.predictions.outputs[:, 0]).slope
    assert result.contributions["adjacency"] == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("name", ["nodes", "adjacency", "series"])
def test_gradient_importance_is_slope_of_contribution_on_target(planted, name):
    samples, train_model = planted
    predictor = train_model("recommended")
    inputs, labels = load_split(predictor, samples, "test", [name])
    weights = torch.randn(inputs[name].shape[1:], generator=torch.manual_seed(0)) / 100

    class LinearFunction(Network):
        input_names = (name,)

        def forward(self, values):
            return values.flatten(1) @ weights.reshape(-1, 1)

    network = LinearFunction(regions=20, features=0, classes=1)
    result = compute_explanation(replace(predictor, network=network), samples)
    contributions = (inputs[name] * weights).numpy() * predictor.state.target_spec.scale
    slopes = np.polyfit(labels, contributions.reshape(len(labels), -1), 1)[0].reshape(weights.shape)
    expected = slopes.sum(axis=0)
    if name != "series":  # the first 20 columns are connections, which count half for each region
        expected = (slopes[:, :20] + slopes[:, :20].T).sum(axis=1) / 2 + slopes[:, 20:].sum(axis=1)
    np.testing.assert_allclose(result.maps.regions[0], expected, atol=1e-5)
    assert result.integration_error < 1e-3


def test_folds_of_one_sample_pool_to_covariance_around_training_means(planted):
    samples, train_model = planted
    predictor, folds = train_model("linear"), []
    state = predictor.state
    for index in np.flatnonzero(state.splits == "test")[:6]:
        splits = np.where(state.splits == "test", "unused", state.splits)
        splits[index] = "test"
        folds.append(
            compute_explanation(replace(predictor, state=replace(state, splits=splits)), samples)
        )
    (train, train_labels), (test, labels) = (
        load_split(predictor, samples, split) for split in ("train", "test")
    )
    reference, values = (inputs["adjacency"][:, 4, 6].numpy() for inputs in (train, test))
    pattern = np.corrcoef(reference, predictor.network(*train.values())[:, 0])[0, 1]
    products = (values - reference.mean()) * (labels - train_labels.mean())
    expected = pattern * products[:6].mean() / reference.std() / train_labels.std()
    pooled = PooledExplanation(folds)
    assert pooled.maps.connections[0, 4, 6] == pytest.approx(expected, abs=1e-4)
    report = compose_explanation_report("", pooled, Anatomy.from_space(state.space), list("abcdef"))
    assert "too few samples" in str(report.findings)


def test_unrelated_labels_are_reported_as_noise_and_constant_ones_refused(planted):
    samples, train_model = planted
    predictor, anatomy = train_model("linear"), Anatomy.from_space(samples.space)
    for labels, is_noise in ((samples.labels, False), (np.roll(samples.labels, 1), True)):
        pooled = PooledExplanation(
            [compute_explanation(predictor, samples.with_columns(label=labels))]
        )
        warnings = compose_explanation_report("", pooled, anatomy, [""]).warnings
        assert ("not significantly above 0" in str(warnings)) == is_noise
    with pytest.raises(InputError, match="fewer than two values"):
        compute_explanation(predictor, samples.with_columns(label="7.5"))


def test_supplied_matrices_give_planted_connections_and_signs(working_directory):
    write_planted_trait(working_directory / "data", subject_count=60, frame_count=80)
    for path in working_directory.glob("data/*.npy"):
        np.save(path, np.corrcoef(np.load(path).T))
    options = ["--data.kind=connectivity", "--data.split.test=0.4"]
    run_command("fit", "--config=linear", "--data.source=data/scans.csv", *options)
    checkpoint = load_checkpoint(Path("checkpoints/linear/version_0/best.ckpt"))
    samples = BrainDataModule("data/scans.csv", kind="connectivity").samples
    result = compute_explanation(Predictor.from_checkpoint(checkpoint), samples)
    assert min(score_explanation(result)) > 0.9


def test_crossval_report_gives_directions_and_scores_without_classes(working_directory):
    write_planted_trait(working_directory / "data", subject_count=45, frame_count=80)
    regions = pd.DataFrame({"network": np.repeat(list("abcde"), 4)})
    regions[["R", "A", "S"]] = np.random.default_rng(0).uniform(-30, 30, (20, 3))
    regions.to_csv("data/regions.csv", index=False)
    options = ["--data.source=data/scans.csv", "--data.split.folds=3", "--workers=1"]
    run_command("crossval", "--config=recommended", *options, "--baselines=false", "--output=cv")
    run_command("explain", "--ckpt_path=cv", "--output=out")

    output = working_directory / "out"
    assert_no_classification_terms(output)
    written = {str(path.relative_to(output)) for path in output.glob("**/*.*")}
    assert written == {
        "explanation.json",
        *json.loads(Path("out/explanation.json").read_text())["files"],
    }
    assert {f"figures/brain.{suffix}" for suffix in ("png", "svg")} < written
    top_regions = pd.read_csv("out/tables/regions.csv").nsmallest(8, "rank")["index"]
    assert set(top_regions) == {*RISING, *FALLING}
    networks = pd.read_csv("out/tables/networks.csv", index_col=[0, 1])[["change", "pattern"]]
    assert (networks.loc["a", "a"] > 0).all()
    assert (networks.loc["b", "b"] < 0).all()
    leading = pd.read_csv("out/tables/leading.csv")
    is_rising = leading["connection"].str.extract(r"(\d+)")[0].astype(int).isin(RISING)
    assert (is_rising == (leading["with_higher_prediction"] == "higher")).all()
    peaks = pd.read_csv("out/tables/frequencies.csv").nlargest(8, "importance")
    is_rising = peaks["region"].str.removeprefix("region_").astype(int).isin(RISING)
    assert (is_rising == (peaks["pattern"] > 0)).all()
    scores = pd.read_csv("cv/tables/scores.csv").iloc[0]
    removal = pd.read_csv("out/tables/removal.csv")
    np.testing.assert_allclose(
        removal.loc[0, ["r_top", "mae_top"]].tolist(), scores[["r", "mae"]].tolist(), rtol=1e-3
    )
    assert removal["difference_low"].iloc[-1] > 0


def test_voxel_maps_give_planted_signs_and_weights_in_the_unit_of_the_target(working_directory):
    rng, mask = np.random.default_rng(0), np.ones((4, 4, 3), np.uint8)
    effect, ratings = rng.normal(size=mask.shape), rng.normal(size=60)
    maps = (effect[..., None] * ratings + rng.normal(size=(*mask.shape, 60))).astype(np.float32)
    nibabel.save(nibabel.Nifti1Image(mask, np.eye(4)), "mask.nii")
    for index in range(60):
        nibabel.save(nibabel.Nifti1Image(maps[..., index], np.eye(4)), f"{index}.nii")
    table = pd.DataFrame({"subject": range(60), "label": 50 + 10 * ratings})
    table.assign(path=[f"{index}.nii" for index in range(60)]).to_csv("scans.csv", index=False)
    options = ["--data.source=scans.csv", "--data.kind=activation", "--data.read.mask=mask.nii"]
    run_command("fit", "--config=linear_activation", *options, "--data.split.test=0.4")
    run_command("explain", "--ckpt_path=checkpoints/linear_activation", "--output=out")

    assert_no_classification_terms(working_directory / "out")
    pattern, weights = (
        nibabel.load(f"out/maps/{name}.nii.gz").get_fdata().ravel()
        for name in ("pattern", "weights")
    )
    assert np.corrcoef(pattern, effect.ravel())[0, 1] > 0.9
    checkpoint = load_checkpoint(Path("checkpoints/linear_activation/version_0/best.ckpt"))
    predictor = Predictor.from_checkpoint(checkpoint)
    data = checkpoint.description.config.data
    samples = predictor.align(BrainDataModule.from_config(data, None).samples)
    actual = load_split(predictor, samples, "test", ["nodes"])[0]["nodes"][..., 0].numpy() @ weights
    expected = pd.read_csv("logs/linear_activation/version_0/predictions.csv")["predicted"]
    np.testing.assert_allclose(actual - actual[0], expected - expected[0], atol=1e-2)


def test_within_subject_blocks_give_time_courses_and_r_without_subject_means(working_directory):
    rng, rows = np.random.default_rng(0), []
    response = np.sin(np.linspace(0, np.pi, 8))
    for subject, run in np.ndindex(2, 3):
        series, ratings = rng.normal(size=(192, 10)), rng.normal(size=12)
        for start, rating in zip(range(4, 192, 16), ratings, strict=True):
            series[start : start + 8, :2] += np.outer(response, [2 * rating, -2 * rating])
            rows.append(
                (f"{subject}_{run}.npy", subject, run, start, start + 8, rating + 100 * subject)
            )
        np.save(rows[-1][0], series)
    columns = ["path", "subject", "run", "start", "stop", "label"]
    pd.DataFrame(rows, columns=columns).to_csv("scans.csv", index=False)
    options = ["--data.source=scans.csv", "--data.split.within=subject", "--data.split.folds=run"]
    options += ["--baselines=false", "--workers=1", "--output=cv"]
    run_command("crossval", "--config=linear_activation", *options)
    run_command("explain", "--ckpt_path=cv", "--output=out")

    assert_no_classification_terms(working_directory / "out")
    pattern = pd.read_csv("out/tables/activation.csv")["pattern"]
    assert (pattern.idxmax(), pattern.idxmin()) == (0, 1)
    courses = pd.read_csv("out/tables/time_courses.csv")
    correlations = courses[["highest_pattern", "lowest_pattern"]].corrwith(pd.Series(response))
    np.testing.assert_allclose(correlations, [1, -1], atol=0.1)
    # The subjects' means, which each model knows, would alone give r above 0.99.
    assert abs(pd.read_csv("out/tables/removal.csv")["r_top"].iloc[-1]) < 0.5
