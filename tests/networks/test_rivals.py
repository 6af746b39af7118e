"""Each rival against its paper's equations, written with loops over samples, windows and heads."""

import math
from itertools import combinations

import pytest
import torch
from torch.nn.functional import cross_entropy, gelu, leaky_relu

from brain_decoding.errors import InputError
from brain_decoding.features.threads import limit_threads
from brain_decoding.modules import micro_batches
from brain_decoding.modules.classifier import Classifier
from brain_decoding.networks import dropout_attention
from brain_decoding.networks.bnt import BrainNetworkTransformer, FeedForward
from brain_decoding.networks.bolt import BolT
from brain_decoding.networks.dropout import Dropout
from brain_decoding.networks.dropout_attention import compute_attention
from brain_decoding.networks.residual_gnn import ResidualGNN

SMALL_BOLT = {"regions": 7, "classes": 3, "heads": 2, "head_width": 3}


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def randomize_parameters(network):
    """Leave no bias at zero and no gain at one, where an omission would not show."""
    for parameter in network.double().parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return network


def apply_linear(layer, values):
    return values @ layer.weight.T + layer.bias


def apply_norm(layer, values, dim=-1):
    centered = values - values.mean(dim, keepdim=True)
    std = (centered.square().mean(dim, keepdim=True) + 1e-5).sqrt()
    return centered / std * layer.weight + layer.bias


def attend_per_head(queries, keys, values, head_count, bias=None):
    outputs = []
    for head, (q, k, v) in enumerate(
        zip(*(part.chunk(head_count, dim=1) for part in (queries, keys, values)), strict=True)
    ):
        scores = q @ k.T / math.sqrt(q.shape[1]) + (0 if bias is None else bias[..., head])
        outputs.append(scores.softmax(dim=1) @ v)
    return torch.cat(outputs, dim=1)


def assert_same_outputs_and_gradients(network, actual, expected):
    torch.testing.assert_close(actual, expected)
    parameters = list(network.parameters())
    gradients = [torch.autograd.grad(out.square().sum(), parameters) for out in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("region_count", "feature_count"), [(7, 7), (7, 10), (2, 2)])
def test_residual_gnn_matches_its_equations(region_count, feature_count):
    network = ResidualGNN(regions=region_count, features=feature_count, classes=3, dropout=0)
    randomize_parameters(network)
    nodes = torch.randn(5, region_count, feature_count).double()
    upper = (torch.rand(5, region_count, region_count) < 0.3).double().triu(1)
    rows = []
    for features, edges in zip(nodes, upper + upper.mT, strict=True):
        looped = edges + torch.eye(region_count)
        scale = torch.diag(looped.sum(dim=1) ** -0.5)
        parts = [features.flatten()]
        if feature_count == region_count:
            parts = [features[pair][None] for pair in combinations(range(region_count), 2)]
        for layer in network.convolutions:
            features = (scale @ looped @ scale @ features @ layer.lin.weight.T + layer.bias).tanh()
            parts.append(features.mean(dim=0))
        rows.append(torch.cat(parts))
    hidden = apply_norm(network.input_norm, torch.stack(rows), dim=0)
    for linear, norm, *_ in network.mlp:
        hidden = apply_norm(norm, apply_linear(linear, hidden), dim=0).relu()
    assert [layer[0].out_features for layer in network.mlp] == [64, 32, 32]
    expected = apply_linear(network.head, hidden)
    assert_same_outputs_and_gradients(network, network(nodes, upper + upper.mT), expected)


def compute_bnt_logits(network, tokens):
    for layer in network.layers:
        attended = attend_per_head(*apply_linear(layer.qkv, tokens).chunk(3, dim=1), network.heads)
        tokens = apply_norm(layer.attention_norm, tokens + apply_linear(layer.merge, attended))
        hidden = apply_linear(layer.feed_forward[0], tokens).relu()
        update = apply_linear(layer.feed_forward[-1], hidden)
        tokens = apply_norm(layer.feed_forward_norm, tokens + update)
    clusters = torch.zeros_like(network.centers)
    for token in tokens:
        similarities = torch.stack([token.dot(center).exp() for center in network.centers])
        clusters = clusters + (similarities / similarities.sum())[:, None] * token
    hidden = leaky_relu(apply_linear(network.readout[0], clusters)).flatten()
    for linear in (network.readout[3], network.readout[5]):
        hidden = leaky_relu(apply_linear(linear, hidden))
    return apply_linear(network.head, hidden)


@pytest.mark.parametrize(("region_count", "clusters"), [(12, 5), (17, 100), (3, 100)])
def test_bnt_matches_its_equations(region_count, clusters):
    network = BrainNetworkTransformer(
        regions=region_count, features=region_count, classes=3, clusters=clusters, feed_forward=9
    )
    randomize_parameters(network).eval()
    matrices = torch.stack([torch.randn(region_count, 30).double().corrcoef() for _ in range(2)])
    expected = torch.stack([compute_bnt_logits(network, matrix) for matrix in matrices])
    nodes = matrices * (1 - torch.eye(region_count))  # as `FeaturePipeline` gives them
    assert_same_outputs_and_gradients(network, network(nodes), expected)


@pytest.mark.parametrize(("region_count", "cluster_count"), [(17, 17), (157, 100), (360, 100)])
def test_bnt_centers_are_orthonormal_and_fixed(region_count, cluster_count):
    network = BrainNetworkTransformer(regions=region_count, features=region_count, classes=2)
    torch.testing.assert_close(network.centers @ network.centers.T, torch.eye(cluster_count))
    assert not network.centers.requires_grad


def build_window_bias(attention, query_frames, key_frames, fringe):
    """Return (class token and queries, class token and keys, heads)."""
    start, max_offset = query_frames[0], len(query_frames) + fringe - 1
    rows = [attention.class_query_bias[[0, *(1 + key - start + fringe for key in key_frames)]]]
    for query in query_frames:
        by_offset = attention.offset_bias[[key - query + max_offset for key in key_frames]]
        rows.append(torch.cat([attention.class_key_bias[[query - start]], by_offset]))
    return torch.stack(rows)


def compute_bolt_class_tokens(network, frames, starts):
    frame_count, length = len(frames), min(20, len(frames))
    class_tokens = torch.stack([network.class_token for _ in starts])
    for index, layer in enumerate(network.layers):
        fringe = round(index * (1 - 0.4) * 20 * 2)  # m (1 - alpha) W beta
        attention, class_updates, frame_updates = layer.attention, [], [[] for _ in frames]
        for start, class_token in zip(starts, class_tokens, strict=True):
            base = list(range(start, start + length))
            field = [t for t in range(frame_count) if start - fringe <= t < start + length + fringe]
            queries, keys = (
                apply_norm(layer.attention_norm, torch.cat([class_token[None], frames[indices]]))
                for indices in (base, field)
            )
            attended = attend_per_head(
                apply_linear(attention.query, queries),
                apply_linear(attention.key, keys),
                apply_linear(attention.value, keys),
                network.heads,
                build_window_bias(attention, base, field, fringe),
            )
            class_update, *updates = apply_linear(attention.merge, attended)
            class_updates.append(class_update)
            for frame, update in zip(base, updates, strict=True):
                frame_updates[frame].append(update)
        frames = frames + torch.stack([sum(updates) / len(updates) for updates in frame_updates])
        class_tokens = class_tokens + torch.stack(class_updates)
        norm, first, _, _, second = layer.feed_forward
        frames, class_tokens = (
            tokens + apply_linear(second, gelu(apply_linear(first, apply_norm(norm, tokens))))
            for tokens in (frames, class_tokens)
        )
    return apply_norm(network.norm, class_tokens)


@pytest.mark.parametrize(
    ("frame_count", "starts"),
    [(4, [0]), (20, [0]), (22, [0, 2]), (60, range(0, 41, 8)), (149, [*range(0, 129, 8), 129])],
)
def test_bolt_matches_its_equations(frame_count, starts):
    network = randomize_parameters(BolT(**SMALL_BOLT, features=frame_count)).eval()
    series = torch.randn(2, frame_count, 7).double()
    class_tokens = torch.stack([compute_bolt_class_tokens(network, s, starts) for s in series])
    expected = apply_linear(network.head, class_tokens.mean(dim=1))
    assert_same_outputs_and_gradients(network, network(series), expected)


def test_bolt_loss_adds_the_cross_window_term():
    network = BolT(**SMALL_BOLT, features=36, dropout=0, cross_window_weight=0.7)
    randomize_parameters(network)
    series, targets = torch.randn(2, 36, 7).double(), torch.tensor([2, 0])
    losses = []
    for frames, target in zip(series, targets, strict=True):
        tokens = compute_bolt_class_tokens(network, frames, [0, 8, 16])
        mean = tokens.mean(dim=0)
        penalty = sum((token - mean).square().sum() for token in tokens) / (3 * 7)
        losses.append(cross_entropy(apply_linear(network.head, mean), target) + 0.7 * penalty)
    actual = Classifier(network).compute_loss(series, targets)
    assert_same_outputs_and_gradients(network, actual, sum(losses) / 2)


def test_bolt_attention_memory_is_linear_in_frame_count():
    def count_scores(frame_count):
        network = BolT(**SMALL_BOLT, features=frame_count)
        return sum(layer.attention.bias_rows.numel() for layer in network.layers[:-1])

    assert count_scores(1200) < 2.1 * count_scores(600)


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("is_blocked", [True, False])
def test_attention_dropout_zeroes_and_rescales_the_weights(monkeypatch, is_blocked, has_bias):
    if is_blocked:
        monkeypatch.setattr(dropout_attention, "MAX_SAVED_SCORES", 0)
        monkeypatch.setattr(dropout_attention, "SCORES_PER_BLOCK", 2 * 40 * 30)
    shapes = (2, 3, 40, 30), (2, 3, 30, 30), (2, 3, 30, 30), (1, 3, 40, 30)
    inputs = torch.nn.ParameterList(torch.randn(shape).double() for shape in shapes[: 3 + has_bias])
    queries, keys, values = inputs[:3]
    bias = inputs[3] if has_bias else None
    actual = compute_attention(queries, keys, values, Dropout(0.25), bias)
    is_kept = (actual @ values.inverse()).abs() > 1e-9  # the weights that were applied
    assert is_kept.float().mean() == pytest.approx(0.75, abs=0.03)
    weights = (queries @ keys.mT / math.sqrt(30) + (bias if has_bias else 0)).softmax(dim=-1)
    assert_same_outputs_and_gradients(inputs, actual, weights * is_kept / 0.75 @ values)


def create_module_and_batch(network_class, **settings):
    network = network_class(regions=11, features=36, classes=3, **settings)
    available = {"nodes": torch.randn(6, 11, 36), "adjacency": torch.ones(6, 11, 11)}
    available["series"] = available["nodes"].mT
    return Classifier(network), (*map(available.get, network.input_names), torch.arange(6) % 3)


@pytest.mark.parametrize("network_class", [BrainNetworkTransformer, BolT])
def test_micro_batches_give_the_loss_and_gradients_of_the_batch(monkeypatch, network_class):
    module, batch = create_module_and_batch(network_class, heads=2, dropout=0)
    expected = module.compute_loss(*batch)
    monkeypatch.setattr(micro_batches, "NODES_PER_THREAD", 11)
    assert module.split_batch(*batch).step_count > 1
    assert_same_outputs_and_gradients(module, module.compute_loss(*batch), expected)


@pytest.mark.parametrize("network_class", [BrainNetworkTransformer, BolT])
def test_dropout_on_worker_threads_is_deterministic(monkeypatch, network_class):
    module, batch = create_module_and_batch(network_class, heads=2)
    monkeypatch.setattr(micro_batches, "NODES_PER_THREAD", 11)
    losses = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        with limit_threads(2):
            losses.append(module.compute_loss(*batch).item())
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize("network_class", [ResidualGNN, BrainNetworkTransformer, BolT])
def test_training_step_runs_in_bf16_and_reads_no_value_on_the_host(monkeypatch, network_class):
    monkeypatch.setattr(dropout_attention, "MAX_SAVED_SCORES", 0)
    module, batch = create_module_and_batch(network_class)
    expected = module.eval().compute_loss(*batch).item()
    with torch.autocast("cpu", torch.bfloat16):
        assert module.compute_loss(*batch).item() == pytest.approx(expected, abs=0.05)
        module.train().compute_loss(*batch).backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
    module.zero_grad()
    module.to("meta").compute_loss(*(tensor.to("meta") for tensor in batch)).backward()
    assert all(parameter.grad.is_meta for parameter in module.parameters())


@pytest.mark.parametrize(
    ("network_class", "settings", "option"),
    [
        (BolT, {"stride": 21}, "model.network.stride"),
        (BolT, {"window": 0}, "model.network.window"),
        (BolT, {"fringe_coefficient": -1}, "model.network.fringe_coefficient"),
        (BolT, {"cross_window_weight": -1}, "model.network.cross_window_weight"),
        (BolT, {"regions": 50_000}, "data.source"),
        (BrainNetworkTransformer, {"clusters": 0}, "model.network.clusters"),
        (ResidualGNN, {"hidden": 0}, "model.network.hidden"),
    ],
)
def test_invalid_option_is_named(network_class, settings, option):
    with pytest.raises(InputError, match=f"`{option}`"):
        network_class(**{"regions": 5, "features": 5, "classes": 2} | settings)


def test_bnt_feed_forward_matches_its_layers_under_dropout():
    network, rows = FeedForward(5, 40, 0.3), torch.randn(7, 5, requires_grad=True)
    results = []
    for function in (network, torch.nn.Sequential(*network)):
        torch.manual_seed(0)
        output = function(rows)
        gradients = torch.autograd.grad(output.sin().sum(), [rows, *network.parameters()])
        results.append([output, *gradients])
    torch.testing.assert_close(*results)
