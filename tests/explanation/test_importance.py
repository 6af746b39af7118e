"""Importance against a planted signal, and against reference formulas."""

import contextlib
import runpy
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support.commands import SMALL_NETWORK_OPTIONS, run_command

from brain_decoding.checkpoints.checkpoint import load_checkpoint
from brain_decoding.data.controls import ControlConfig, apply_control
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.errors import InputError
from brain_decoding.explanation.attention import AttentionRecorder
from brain_decoding.explanation.explain import AttributionConfig, explain_model
from brain_decoding.explanation.fold_averaging import PooledExplanation
from brain_decoding.inference.predictor import InferenceConfig, Predictor
from brain_decoding.networks.base import Network
from brain_decoding.networks.linear import RegionReadout
from brain_decoding.networks.transformer import GraphTransformer
from brain_decoding.reports.explanation.anatomy import Anatomy
from brain_decoding.reports.explanation.compose import compose_explanation_report
from brain_decoding.splitting.config import SplitConfig

benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "planted.py"))
QUICK = ["--trainer.max_epochs=5", "--data.epoch_size=256", "--data.batch_size=16"]
OPTIONS = {
    "recommended": [],
    "linear": ["--model.strengths=[10]"],
    "transformer": [*QUICK, *SMALL_NETWORK_OPTIONS, "--model.network.feed_forward=32"],
    "gcn": [
        *[*QUICK, "--data.cached_windows=2", "--data.window_step=1", "--trainer.max_epochs=10"],
        *["--model.network.dropout=0.1", "--model.optimizer.lr=0.003"],
    ],
}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The planted regions, the samples, and a function that trains each model once."""
    root = tmp_path_factory.mktemp("planted")
    is_planted = benchmark["write_planted_scans"](
        root / "data", subject_count=24, region_count=20, frame_count=90
    )
    source = str(root / "data" / "scans.csv")

    def train_model(model):
        path = root / "checkpoints" / model / "version_0" / "best.ckpt"
        if not path.exists():
            with contextlib.chdir(root):
                run_command("fit", f"--config={model}", f"--data.source={source}", *OPTIONS[model])
        return Predictor.from_checkpoint(load_checkpoint(path), InferenceConfig(accelerator="cpu"))

    return is_planted, BrainDataModule(source).samples, train_model


def compute_explanation(predictor, samples, **options):
    return explain_model(predictor, samples, AttributionConfig(**options))


def load_test_batch(predictor, samples, input_names=("nodes", "adjacency")):
    state = predictor.state
    windows = state.create_evaluation_windows(samples, np.flatnonzero(state.splits == "test"))
    return next(state.create_dataset(samples, windows, input_names).iter_batches(10_000))


@pytest.mark.parametrize("model", OPTIONS)
def test_planted_features_are_recovered_only_with_trained_weights(planted, model):
    is_planted, samples, train_model = planted
    predictor = train_model(model)
    assert (
        min(
            benchmark["compute_recovery_aurocs"](
                compute_explanation(predictor, samples).maps, is_planted
            )
        )
        >= 0.9
    )
    untrained = (benchmark["randomize_weights"](predictor, seed) for seed in range(5))
    maps = [compute_explanation(item, samples, max_windows=5).maps for item in untrained]
    assert (
        np.mean(
            [benchmark["compute_recovery_aurocs"](item, is_planted) for item in maps], axis=0
        ).max()
        < 0.75
    )


def test_permuted_labels_give_chance_recovery(planted):
    is_planted, samples, train_model = planted
    predictor, scores = train_model("recommended"), []
    for seed in range(10):
        shuffled = apply_control(samples, ControlConfig("permutation", seed), SplitConfig())
        scores.append(
            benchmark["compute_recovery_aurocs"](
                compute_explanation(predictor, shuffled).maps, is_planted
            )
        )
    assert np.abs(np.mean(scores, axis=0) - 0.5).max() < 0.2


def test_patterns_are_correlations_with_the_logits(planted):
    _, samples, train_model = planted
    predictor = train_model("linear")
    result, batch = compute_explanation(predictor, samples), load_test_batch(predictor, samples)
    logits = predictor.network(batch.inputs["nodes"], batch.inputs["adjacency"])
    logit = (logits - logits.mean(dim=1, keepdim=True))[:, 2]
    connection, is_class = batch.inputs["adjacency"][:, 3, 7], batch.targets == 2
    values = np.array([connection, logit, is_class])
    assert result.pattern[2, 3, 7] == pytest.approx(np.corrcoef(values)[0, 1], abs=1e-4)
    subjects = samples.get_column("subject")[batch.sample_indices]
    in_first = np.isin(subjects, list(dict.fromkeys(subjects))[::2])
    first, second = (np.corrcoef(values[:, half])[0, 1:] for half in (in_first, ~in_first))
    assert result.maps.connections[2, 7, 3] == pytest.approx(first @ second[::-1] / 2, abs=1e-4)
    change = connection[is_class].mean() - connection.mean()
    assert result.connectivity_change[2, 3, 7] == pytest.approx(change.item(), abs=1e-5)


@dataclass(eq=False, repr=False, kw_only=True)
class UserNetwork(RegionReadout):
    detached: bool = False

    def forward(self, nodes):
        return self.head((nodes.detach() if self.detached else nodes).flatten(1))


def test_user_network_gets_integrated_gradients(planted):
    _, samples, train_model = planted
    predictor = train_model("recommended")
    network = UserNetwork(**predictor.network.to_dict()["init_args"])
    network.load_state_dict(predictor.network.state_dict())
    result = compute_explanation(replace(predictor, network=network), samples)

    batch, weights = load_test_batch(predictor, samples), network.head.weight
    change = batch.inputs["nodes"][batch.targets == 1].mean(dim=0) - batch.inputs["nodes"].mean(
        dim=0
    )
    expected = ((weights[1] - weights.mean(dim=0)).view_as(change) * change).numpy()
    assert result.pattern is None
    assert result.integration_error < 1e-3
    assert result.maps.connections[1, 2, 5] == pytest.approx(expected[2, 5] + expected[5, 2], 1e-2)
    np.testing.assert_allclose(result.maps.spectrum[1], expected[:, 20:], atol=1e-5)
    assert result.maps.regions[1].sum() == pytest.approx(expected.sum(), 1e-3)
    exact = compute_explanation(predictor, samples).contributions["spectrum"]
    np.testing.assert_allclose(result.contributions["spectrum"], exact, atol=1e-3)

    network.detached = True
    with pytest.raises(InputError, match="no gradient"):
        compute_explanation(replace(predictor, network=network), samples)


def select_test_samples(predictor, selection):
    """Return the model with only the `selection` of its test samples in its test split."""
    splits = predictor.state.splits.astype("U8")
    indices = np.flatnonzero(splits == "test")
    splits[indices], splits[indices[selection]] = "unused", "test"
    return replace(predictor, state=replace(predictor.state, splits=splits))


@pytest.mark.parametrize("sample_count", [1, 2, 4])
def test_small_test_set_uses_pattern_of_training_samples(planted, sample_count):
    _, samples, train_model = planted
    predictor = select_test_samples(train_model("linear"), slice(sample_count))
    result, state = compute_explanation(predictor, samples), predictor.state
    windows = state.create_evaluation_windows(samples, np.flatnonzero(state.splits == "train"))
    train = next(state.create_dataset(samples, windows, ["nodes", "adjacency"]).iter_batches(999))
    logits = predictor.network(*train.inputs.values())
    test = load_test_batch(predictor, samples)
    reference, values = (batch.inputs["adjacency"][:, 3, 7].numpy() for batch in (train, test))
    target = test.targets[0]
    pattern = np.corrcoef(reference, logits[:, target] - logits.mean(dim=1))[0, 1]
    offset = values[0] - (values if sample_count == 4 else reference).mean()
    expected = pattern * offset / reference.std() / 3**0.5
    assert result.maps.connections[target, 3, 7] == pytest.approx(expected, abs=1e-4)
    assert np.isnan(result.maps.regions[:, 0]).sum() == 4 - sample_count
    pooled, anatomy = PooledExplanation([result]), Anatomy.from_space(state.space)
    assert "too few samples" in str(compose_explanation_report("", pooled, anatomy, [""]).findings)


@pytest.mark.parametrize("uses_gradients", [False, True])
def test_one_class_folds_of_unequal_size_pool_to_sample_mean(planted, uses_gradients):
    is_planted, samples, train_model = planted
    predictor = train_model("recommended")
    if uses_gradients:
        network = UserNetwork(**predictor.network.to_dict()["init_args"])
        network.load_state_dict(predictor.network.state_dict())
        predictor = replace(predictor, network=network)
    labels = samples.labels[predictor.state.splits == "test"]
    by_class = [np.flatnonzero(labels == label) for label in np.unique(labels)]

    def pool_folds(selections):
        models = (select_test_samples(predictor, selection) for selection in selections)
        return PooledExplanation([compute_explanation(m, samples, steps=2) for m in models])

    whole = pool_folds(by_class)
    divided = pool_folds([by_class[0][:1], by_class[0][1:], *by_class[1:]])
    np.testing.assert_allclose(divided.maps.regions, whole.maps.regions, atol=1e-4)
    assert min(benchmark["compute_recovery_aurocs"](divided.maps, is_planted)) >= 0.9


def test_small_new_source_is_explained_only_if_importance_is_defined(planted):
    _, samples, train_model = planted
    predictor = train_model("linear")
    indices = np.flatnonzero(predictor.state.splits == "test")

    def explain_first(count):
        labels = np.where(np.isin(np.arange(len(samples)), indices[:count]), samples.labels, "")
        return compute_explanation(predictor, samples.with_columns(label=labels))

    with pytest.raises(InputError, match="are only 2, so every feature"):
        explain_first(2)
    pooled = PooledExplanation([explain_first(4)])
    assert len(np.unique(pooled.maps.regions[0])) == 20
    report = compose_explanation_report("", pooled, Anatomy.from_space(samples.space), [""])
    assert sum("samples are too few" in warning for warning in report.warnings) == 2


def test_neutral_baseline_keeps_importance_positive_for_biased_network(planted):
    _, samples, train_model = planted
    predictor = train_model("recommended")
    mean = load_test_batch(predictor, samples).inputs["nodes"].mean(dim=0)

    class Biased(UserNetwork):
        def forward(self, nodes):
            similarity = (-(nodes - mean).square().mean(dim=(1, 2)) / mean.var()).exp()
            return super().forward(nodes) + 60 * similarity[:, None] * torch.eye(4)[0]

    network = Biased(**predictor.network.to_dict()["init_args"])
    network.load_state_dict(predictor.network.state_dict())
    assert (
        compute_explanation(replace(predictor, network=network), samples).maps.regions.sum(axis=1)
        > 0
    ).all()


def test_shuffled_graph_is_attributed_to_true_connections(planted):
    _, samples, train_model = planted
    predictor, order = train_model("linear"), torch.randperm(20, generator=torch.manual_seed(0))
    pipeline = deepcopy(predictor.state.pipeline)
    pipeline.config = replace(pipeline.config, shuffle_graph=True)
    pipeline.set_buffers(region_permutation=order)

    class Unshuffling(torch.nn.Module):
        regions, classes, separable, input_names = 20, 4, False, ("nodes", "adjacency")

        def forward(self, nodes, adjacency):
            inverse = order.argsort()
            return predictor.network(nodes, adjacency[:, inverse][:, :, inverse])

    state = replace(predictor.state, pipeline=pipeline)
    result = compute_explanation(replace(predictor, network=Unshuffling(), state=state), samples)
    assert min(benchmark["compute_recovery_aurocs"](result.maps, planted[0])) >= 0.9


def test_removing_top_regions_raises_loss_more_than_random_regions(planted):
    _, samples, train_model = planted
    intact, *_, half = compute_explanation(train_model("linear"), samples).removals

    def compute_log_loss(predictions):
        return -np.log(predictions.outputs[np.arange(len(predictions)), predictions.targets]).mean()

    assert (intact.region_count, half.region_count) == (0, 10)
    assert (
        compute_log_loss(intact.top)
        < np.mean([compute_log_loss(draw) for draw in half.random])
        < compute_log_loss(half.top)
    )


@pytest.mark.parametrize("graph_bias", [True, False])
def test_recorded_attention_matches_block_output(graph_bias):
    torch.manual_seed(0)
    sizes = {"regions": 6, "features": 6, "classes": 2, "width": 8, "depth": 1, "heads": 1}
    network = GraphTransformer(**sizes, graph_bias=graph_bias, alpha=0.7).eval()
    block, graph, captured = network.encoder.blocks[0], torch.randn(1, 6, 6), {}
    block.qkv.register_forward_hook(lambda _, args, output: captured.update(qkv=output[0]))
    block.merge.register_forward_pre_hook(lambda _, args: captured.update(attended=args[0][0]))
    recorder = AttentionRecorder(network)
    with torch.no_grad(), recorder.record_batch(torch.tensor([[0.0, 1.0]])):
        network(graph, graph)
    result, (queries, keys, values) = recorder.compute_summary(), captured["qkv"].chunk(3, dim=1)
    np.testing.assert_allclose(result.by_layer[0] @ values.numpy(), captured["attended"], atol=1e-5)
    unbiased = (queries @ keys.T / 8**0.5).softmax(dim=1).numpy()
    moved = np.abs(result.by_class[1] - unbiased).sum(axis=1).mean() / 2
    assert result.graph_term["attention_moved"][0] == pytest.approx(moved, abs=1e-5)
    assert (moved > 0.05) == graph_bias
    assert result.graph_term["alpha"][0] == pytest.approx(0.7 * graph_bias)


@pytest.mark.parametrize(
    "names", [("nodes",), ("adjacency",), ("series",), ("series", "adjacency", "nodes")]
)
def test_any_inputs_match_closed_form_attribution_of_linear_function(planted, names):
    _, samples, train_model = planted
    predictor = train_model("recommended")
    batch = load_test_batch(predictor, samples, names)
    torch.manual_seed(0)
    weights = {name: torch.randn(4, *batch.inputs[name].shape[1:]) / 100 for name in names}

    class LinearFunction(Network):
        input_names = names

        def forward(self, *inputs):
            pairs = zip(inputs, weights.values(), strict=True)
            return sum(values.flatten(1) @ weight.flatten(1).T for values, weight in pairs)

    network = LinearFunction(regions=20, features=0, classes=4)
    result = compute_explanation(replace(predictor, network=network), samples)
    expected = torch.zeros(20)
    for name, inputs in batch.inputs.items():
        change = inputs[batch.targets == 1].mean(dim=0) - inputs.mean(dim=0)
        values = (weights[name][1] - weights[name].mean(dim=0)) * change
        if name == "series":
            expected += values.sum(dim=0)
        else:  # the first 20 columns are connections, which count half for each of their regions
            expected += (values[:, :20] + values[:, :20].T).sum(dim=1) / 2
            expected += values[:, 20:].sum(dim=1)
    np.testing.assert_allclose(result.maps.regions[1], expected, atol=1e-5)
    assert ("series" in result.contributions) == ("series" in names)
    assert (result.maps.connections.size == 0) == (names == ("series",))
    assert (result.maps.spectrum.size > 0) == ("nodes" in names)
