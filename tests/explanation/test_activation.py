"""Patterns, weights and time courses of activation, against planted signals and formulas."""

import contextlib
from copy import deepcopy
from dataclasses import replace

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.fft import idct
from support.commands import run_command

from brain_decoding.checkpoints.checkpoint import load_checkpoint
from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.geometry import VOLUME, encode_structure
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.explanation.explain import AttributionConfig, explain_model
from brain_decoding.explanation.fold_averaging import PooledExplanation
from brain_decoding.inference.predictor import InferenceConfig, Predictor
from brain_decoding.networks.base import Network
from brain_decoding.networks.factored import FactoredNetwork
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.simulator_config import SimulationConfig
from brain_decoding.reports.explanation.activation import ActivationSections
from brain_decoding.reports.explanation.anatomy import Anatomy
from brain_decoding.reports.explanation.compose import compose_explanation_report
from brain_decoding.reports.explanation.grid import SliceLayout
from brain_decoding.reports.explanation.images import list_images, write_image
from brain_decoding.reports.output_protection import OUTPUT_NAME_PATTERN

CLASSES = "abc"
SIMULATION = {"design": "blocks", "subjects": 12, "runs": 2, "tasks": 3, "regions": 12, "signal": 1}


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    """A model of connectivity, spectra and activation, and its simulated blocks."""
    root = tmp_path_factory.mktemp("blocks")
    with contextlib.chdir(root):
        options = [f"--data.simulation.{key}={value}" for key, value in SIMULATION.items()]
        run_command("fit", "--config=recommended", *options)
    checkpoint = load_checkpoint(root / "checkpoints/recommended/version_0/best.ckpt")
    predictor = Predictor.from_checkpoint(checkpoint, InferenceConfig(accelerator="cpu"))
    return predictor, BrainDataModule(
        "simulated", simulation=SimulationConfig(**SIMULATION)
    ).samples


def load_test_batch(predictor, samples):
    state, samples = predictor.state, predictor.align(samples)
    windows = state.create_evaluation_windows(samples, np.flatnonzero(state.splits == "test"))
    dataset = state.create_dataset(samples, windows, ["nodes", "activation"])
    return next(dataset.iter_batches(10_000))


def compute_centered_logits(network, nodes):
    logits = network(nodes)
    return logits - logits.mean(dim=1, keepdim=True)


def keep_activation_weights(predictor):
    network = deepcopy(predictor.network)
    cosine_count = predictor.state.pipeline.cosine_count
    network.head.weight.data.view(3, 12, -1)[..., :-cosine_count] = 0
    return replace(predictor, network=network)


def write_maps(directory, subject_count, signs=(1, 1)):
    """Write 3D maps with one pattern per class, and return the patterns and the mask."""
    rng, rows = np.random.default_rng(0), []
    mask = rng.random((5, 6, 4)) < 0.7
    affine = nibabel.affines.from_matvec(np.diag([-2.0, 2, 3]), [4, 10, -6])
    nibabel.save(nibabel.Nifti1Image(mask.astype(np.uint8), affine), directory / "mask.nii")
    patterns = rng.standard_normal((3, *mask.shape))
    patterns -= patterns.mean(axis=0)
    for subject, run, target in np.ndindex(subject_count, 6, 3):
        values = signs[subject % 2] * patterns[target] + rng.standard_normal(mask.shape)
        name = f"map{len(rows)}.nii"
        nibabel.save(nibabel.Nifti1Image(values.astype(np.float32), affine), directory / name)
        rows.append({"path": name, "subject": f"s{subject}", "run": run, "label": CLASSES[target]})
    pd.DataFrame(rows).to_csv(directory / "scans.csv", index=False)
    return patterns, mask


MAP_OPTIONS = ["--data.source=scans.csv", "--data.kind=activation", "--data.read.mask=mask.nii"]


def test_voxel_maps_recover_planted_pattern_and_reproduce_logits(
    working_directory, get_error_message
):
    patterns, mask = write_maps(working_directory, subject_count=10)
    run_command("fit", "--config=linear_activation", "--name=maps", *MAP_OPTIONS)
    options = "--ckpt_path=checkpoints/maps", "--output=out"
    run_command("explain", *options)

    def read_maps(quantity):
        paths = (f"out/maps/{quantity}_{i}_{name}.nii.gz" for i, name in enumerate(CLASSES, 1))
        return np.array([nibabel.load(path).get_fdata() for path in paths])

    for actual, expected in zip(read_maps("pattern"), patterns, strict=True):
        assert np.corrcoef(actual[mask], expected[mask])[0, 1] > 0.9
        assert not actual[~mask].any()
    checkpoint = load_checkpoint(working_directory / "checkpoints/maps/version_0/best.ckpt")
    predictor = Predictor.from_checkpoint(checkpoint, InferenceConfig(accelerator="cpu"))
    samples = BrainDataModule(
        "scans.csv", kind="activation", read=ReadOptions(mask="mask.nii")
    ).samples
    nodes = load_test_batch(predictor, samples).inputs["nodes"]
    logits = compute_centered_logits(predictor.network, nodes).detach().numpy()
    actual = nodes[..., 0].numpy() @ read_maps("weights")[:, mask].T
    np.testing.assert_allclose(actual - actual[0], logits - logits[0], atol=1e-3)

    importance = nibabel.load("out/maps/importance_1_a.nii.gz")
    peak = np.unravel_index(importance.get_fdata().argmax(), mask.shape)
    x, y, z = nibabel.affines.apply_affine(importance.affine, peak)
    assert pd.read_csv("out/tables/leading.csv")["voxel"][0] == f"({x:g}, {y:g}, {z:g}) mm"
    removal = pd.read_csv("out/tables/removal.csv").iloc[-1]
    assert removal["right_probability_top"] < removal["right_probability_random"]
    assert pd.read_csv("out/tables/stability.csv")["voxels"].min() > 0.5
    assert not (working_directory / "out/tables/regions.csv").exists()
    assert "voxels of a mask" in get_error_message("explain", *options, "--atlas=mask.nii")


def test_within_subject_maps_keep_opposite_patterns_apart(working_directory):
    patterns, mask = write_maps(working_directory, subject_count=2, signs=(1, -1))
    options = ["--data.split.within=subject", "--data.split.folds=3", "--baselines=false"]
    run_command(
        "crossval",
        "--config=linear_activation",
        *MAP_OPTIONS,
        *options,
        "--workers=1",
        "--output=cv",
    )
    run_command("explain", "--ckpt_path=cv", "--output=out")
    first, second = (
        nibabel.load(f"out/maps/within_pattern_{name}.nii.gz").get_fdata()[mask][:, 1]
        for name in ("1_s0", "2_s1")
    )
    assert np.corrcoef(first, patterns[1, mask])[0, 1] > 0.8
    assert np.corrcoef(second, patterns[1, mask])[0, 1] < -0.8
    mean = nibabel.load("out/maps/pattern_2_b.nii.gz").get_fdata()[mask]
    np.testing.assert_allclose(mean, (first + second) / 2, atol=1e-5)
    maps = (nibabel.load(f"out/maps/within_importance_{name}.nii.gz") for name in ("1_s0", "2_s1"))
    expected = np.corrcoef([image.get_fdata()[mask][:, 1] for image in maps])[0, 1]
    stability = pd.read_csv("out/tables/stability.csv")
    assert stability["voxels_across_subject"][1] == pytest.approx(expected, abs=1e-3)


def test_pattern_is_input_covariance_matrix_times_weights(blocks):
    predictor, samples = keep_activation_weights(blocks[0]), blocks[1]
    result = explain_model(predictor, samples, AttributionConfig())
    activation = load_test_batch(predictor, samples).inputs["activation"].numpy()
    covariance = np.cov(activation.reshape(len(activation), -1).T, bias=True)
    weights = result.activation.weights[1].ravel()
    expected = covariance @ weights / np.sqrt(weights @ covariance @ weights)
    np.testing.assert_allclose(
        result.activation.pattern[1], expected.reshape(12, -1)[:, 0], atol=1e-4
    )
    assert not result.maps.connections.any()
    np.testing.assert_allclose(result.maps.regions, result.maps.activation, atol=1e-6)


def test_time_course_is_class_mean_in_regions_selected_on_other_half(blocks):
    predictor, samples = blocks
    pooled = PooledExplanation([explain_model(predictor, samples, AttributionConfig())])
    batch = load_test_batch(predictor, samples)
    activation, targets = batch.inputs["activation"].numpy(), batch.targets.numpy()
    logits = compute_centered_logits(predictor.network, batch.inputs["nodes"]).detach().numpy()
    subjects = samples.get_column("subject")[batch.sample_indices]
    in_first = np.isin(subjects, list(dict.fromkeys(subjects))[::2])
    cosines = []
    for half in (in_first, ~in_first):
        region = np.cov(logits[~half, 0], activation[~half, :, 0].T)[0, 1:].argmax()
        cosines.append(activation[half & (targets == 0), region].mean(axis=0))
    window = predictor.state.window
    expected = idct(np.mean(cosines, axis=0), n=window, norm="ortho") * window**0.5

    report = compose_explanation_report("", pooled, Anatomy.from_space(samples.space), [""])
    tables = {k: v for s in report.sections for k, v in (s.tables | s.long_tables).items()}
    course = tables["time_courses"][:window]
    np.testing.assert_allclose(course["this_class"], expected, atol=1e-4)
    assert course["seconds"].tolist() == [2 * frame for frame in range(window)]
    assert "activation" in tables["feature_kinds"]["features"].tolist()
    assert pooled.maps.connections.any()


def test_branches_enter_weights_and_contributions(blocks):
    predictor, samples = blocks
    network, cosine_count = deepcopy(predictor.network), predictor.state.pipeline.cosine_count
    torch.manual_seed(0)
    network.branches.append(FactoredNetwork(12, cosine_count, 3, 48, 256).eval())
    network.branches[0].output.weight.data *= 50
    result = explain_model(replace(predictor, network=network), samples, AttributionConfig())
    batch = load_test_batch(predictor, samples)
    nodes = batch.inputs["nodes"].requires_grad_()
    logits = compute_centered_logits(network, nodes)[:, 2]
    expected = torch.autograd.grad(logits.sum(), nodes)[0].mean(dim=0)[:, -cosine_count:]
    np.testing.assert_allclose(result.activation.weights[2], expected, atol=1e-4)
    change = logits[batch.targets == 2].mean() - logits.mean()
    assert sum(result.contributions.values())[2] == pytest.approx(change.item(), abs=1e-3)


def test_user_network_of_activation_matches_closed_form_attribution(blocks):
    predictor, samples = blocks
    batch = load_test_batch(predictor, samples)
    activation = batch.inputs["activation"]
    weights = torch.randn(3, *activation.shape[1:], generator=torch.manual_seed(0))

    class LinearFunction(Network):
        input_names = ("activation",)

        def forward(self, activation):
            return activation.flatten(1) @ weights.flatten(1).T

    network = LinearFunction(regions=12, features=0, classes=3)
    result = explain_model(replace(predictor, network=network), samples, AttributionConfig())
    change = activation[batch.targets == 1].mean(dim=0) - activation.mean(dim=0)
    expected = ((weights[1] - weights.mean(dim=0)) * change).sum(dim=1)
    np.testing.assert_allclose(result.maps.activation[1], expected, atol=1e-4)
    assert result.activation.weights is None


def test_regions_get_atlas_maps_and_a_table_per_subject(blocks, working_directory):
    predictor, samples = blocks
    fold = explain_model(predictor, samples, AttributionConfig())
    pattern = fold.activation.pattern
    other = replace(fold, activation=replace(fold.activation, pattern=3 * pattern))
    pooled = PooledExplanation(
        [replace(fold, within_value="s1"), replace(other, within_value="s2")] * 2
    )
    labels = np.arange(1, 13, dtype=np.int16).reshape(2, 3, 2)
    nibabel.save(nibabel.Nifti1Image(labels, np.diag([9.0, 9, 9, 1])), "atlas.nii")
    anatomy = Anatomy.from_space(samples.space).with_atlas(working_directory / "atlas.nii")
    name = "maps/pattern_1_condition_1.nii.gz"
    write_image(working_directory / name, list_images(pooled, anatomy)[name], anatomy)
    np.testing.assert_allclose(nibabel.load(name).get_fdata().ravel(), 2 * pattern[0], atol=1e-6)
    sections = ActivationSections(pooled, pooled.activation, anatomy, None).compose_sections()
    table = sections[0].long_tables["activation_within"].set_index("within")
    np.testing.assert_allclose(table["pattern_condition_1"]["s2"], 3 * pattern[0], atol=1e-6)


def test_grayordinate_maps_are_written_as_cifti(blocks, working_directory):
    predictor, samples = keep_activation_weights(blocks[0]), blocks[1]
    expected = explain_model(predictor, samples, AttributionConfig())
    structures = [
        encode_structure(f"CIFTI_STRUCTURE_CORTEX_{side}", np.arange(6) * 2, 20)
        for side in ("LEFT", "RIGHT")
    ]
    geometry = {"structures": structures, "shape": None, "affine": None, "template": None}
    pooled, anatomy = (
        PooledExplanation([expected]),
        Anatomy.from_space(FeatureSpace(12, None, None, geometry)),
    )
    images = list_images(pooled, anatomy)
    assert all(map(OUTPUT_NAME_PATTERN.fullmatch, images))
    for name, values in {
        "maps/pattern_2_condition_2.dscalar.nii": expected.activation.pattern[1:2],
        "maps/cosine_weights_2_condition_2.dscalar.nii": expected.activation.weights[1].T,
    }.items():
        write_image(working_directory / name, images[name], anatomy)
        np.testing.assert_array_equal(nibabel.load(name).get_fdata(), values)
    assert anatomy.names[7] == "CORTEX_RIGHT vertex 2"
    table = compose_explanation_report("", pooled, anatomy, [""]).sections[0].tables["structures"]
    assert table["importance"][1] == pytest.approx(expected.maps.regions[:, 6:].mean(), 1e-4)


@pytest.mark.parametrize(("shape", "label"), [((9, 8, 14), "z = 9 mm"), ((1, 8, 14), "x = 0 mm")])
def test_slices_include_peak_in_neurological_orientation(shape, label):
    size = int(np.prod(shape))
    structures = [encode_structure(VOLUME, np.arange(size), None)]
    affine = np.diag([-2.0, 2, 3, 1]).tolist()
    space = FeatureSpace(
        size, geometry={"structures": structures, "shape": shape, "affine": affine}
    )
    peak = np.ravel_multi_index((0, 5, 3), shape)
    layout = SliceLayout(space, np.arange(size) == peak)
    [[row, column]] = np.argwhere(layout.columns == peak)
    index, offset = divmod(column, layout.columns.shape[1] // len(layout.labels))
    assert layout.labels[index] == label
    # After one pixel of padding. The first voxel along x is the rightmost under this affine.
    assert (row, offset) == ((6, 9) if shape[0] > 1 else (4, 6))
