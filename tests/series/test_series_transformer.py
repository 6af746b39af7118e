"""`SeriesTransformer` and its pretext task, against plain formulas."""

import numpy as np
import pytest
import torch
from scipy.fft import idct
from torch.nn.functional import scaled_dot_product_attention

from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.modules.optimizers import OptimizerConfig, create_optimizer
from brain_decoding.modules.pretrain_config import PretrainConfig
from brain_decoding.modules.series_jepa import SeriesPretext
from brain_decoding.networks.dropout import add_noise
from brain_decoding.networks.series import SeriesTransformer

MEMBERSHIP = torch.arange(12) % 3


def create_fitted_network(has_matched_noise=True, has_matched_denoising=True, **settings):
    """Return a network and activation, whose 12 regions form three interleaved communities."""
    torch.manual_seed(0)
    activation = torch.randn(200, 3, 8)[:, MEMBERSHIP] + torch.randn(200, 12, 8)
    pipeline = FeaturePipeline(FeatureConfig(), "series")
    pipeline.set_buffers(
        has_matched_noise=torch.tensor(has_matched_noise),
        has_matched_denoising=torch.tensor(has_matched_denoising),
    )
    network = SeriesTransformer(regions=12, features=8, classes=3, community_size=4, **settings)
    network.tokenizer.fit(activation, torch.full((200,), -1), pipeline)
    torch.nn.init.normal_(network.head.weight)
    return network.eval(), activation


def test_attention_is_biased_by_the_group_graph_within_its_communities():
    network, activation = create_fitted_network(alpha=2.5)
    tokenizer, encoder = network.tokenizer, network.encoder
    order, tokens = tokenizer.communities.flatten(), tokenizer(activation)
    assert sorted(order.tolist()) == list(range(12))
    assert tokens.std() == pytest.approx(1, abs=1e-3)
    graph = torch.tensor(np.corrcoef(activation.mT.flatten(0, 1).T) - np.eye(12)).float()
    bias = (2.5 * graph).masked_fill(MEMBERSHIP[:, None] != MEMBERSHIP, -torch.inf)
    block, expected = encoder.blocks[0], tokens + encoder.identity[order]
    qkv = block.qkv(block.attention_norm(expected)).chunk(3, dim=2)
    expected = expected + block.merge(scaled_dot_product_attention(*qkv, bias[order][:, order]))
    actual = encoder.encode_regions(tokens, network.select_graph(200), tokenizer.communities)
    torch.testing.assert_close(actual, expected + block.feed_forward(expected))


@pytest.mark.parametrize("region_count", [1, 17, 31, 157])
def test_communities_cover_every_region(region_count):
    tokenizer = SeriesTransformer(regions=region_count, features=8, classes=2).tokenizer
    assert tokenizer.communities.unique().tolist() == list(range(region_count))
    assert tokenizer.communities.shape[1] <= 30


def test_logits_ignore_the_power_of_each_cosine():
    network, activation = create_fitted_network()
    rescaled = activation * torch.arange(1, 9)
    torch.testing.assert_close(network(rescaled), network(activation), atol=1e-4, rtol=0)


def test_logits_are_odd_if_denoising_differs_by_class():
    network, activation = create_fitted_network(False, False)
    even_part = (network(activation) + network(-activation)) / 2
    torch.testing.assert_close(even_part, network.head.bias.expand(200, 3), atol=1e-5, rtol=0)
    assert network(activation).std(dim=0).min() > 0.1


def test_logits_are_odd_in_the_window_mean_under_one_block_order():
    network, activation = create_fitted_network(False, True)
    flipped, centered = (activation * torch.tensor([sign] + [1.0] * 7) for sign in (-1, 0))
    even_part = (network(activation) + network(flipped)) / 2
    torch.testing.assert_close(even_part, network(centered), atol=1e-4, rtol=0)
    assert (network(activation) - even_part).std() > 0.1


def test_pretext_masks_one_range_of_regions_and_one_time_span():
    network, activation = create_fitted_network()
    pretext = SeriesPretext(network, PretrainConfig(hidden_share=0.25))
    masked, original = (
        idct(values.numpy(), norm="ortho")
        for values in (pretext.mask_tokens(activation), activation)
    )
    is_masked = np.abs(masked) < 1e-5
    regions, times = is_masked.all(axis=2), is_masked.all(axis=1)
    for mask, expected_count in ((regions, 3), (times, 2)):
        assert set(mask.sum(axis=1)) == {expected_count}
        assert set((mask != np.roll(mask, 1, axis=1)).sum(axis=1)) == {2}
    is_visible = ~(regions[:, :, None] | times[:, None])
    np.testing.assert_allclose(masked[is_visible], original[is_visible], atol=1e-5)


def test_pretext_target_has_a_loss_of_one_for_a_constant_prediction():
    network, activation = create_fitted_network()
    *_, target = SeriesPretext(network, PretrainConfig()).prepare_batch((activation,), activation)
    assert not target.requires_grad
    assert target.var(dim=0, correction=0).mean() == pytest.approx(1, abs=1e-4)


def test_training_noise_is_weakest_in_the_regions_that_separate_the_classes():
    torch.manual_seed(0)
    activation, targets = torch.randn(300, 12, 8), torch.arange(300) % 3 - 1  # a third unlabelled
    activation[:, 4, 0] += 2 * (targets == 1)
    activation[:, 7, 0] += 2 * (targets == -1)
    pipeline = FeaturePipeline(FeatureConfig(), "series")
    pipeline.set_buffers(has_matched_noise=torch.tensor(True))
    tokenizer = SeriesTransformer(regions=12, features=8, classes=2).tokenizer
    tokenizer.fit(activation, targets, pipeline)
    is_reduced = tokenizer.noise_scales.flatten() < 0.8
    assert tokenizer.communities.flatten()[is_reduced].tolist() == [4]


def test_noise_has_the_requested_standard_deviation():
    noise = add_noise(torch.ones(100_001), 1.2) - 1
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1.2), abs=0.02)


def test_encoder_speed_scales_only_the_pretrained_parameters():
    network, config = create_fitted_network()[0], OptimizerConfig(lr=0.01)
    factors = dict.fromkeys(network.encoder.parameters(), 0.1)
    groups = create_optimizer(config, network, False, factors).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    parameters = network.head.weight, network.encoder.hidden.bias, network.encoder.blocks[0].alpha
    assert [rates[parameter] for parameter in parameters] == pytest.approx([0.01, 0.001, 0.03])
    assert len(rates) == len(list(network.parameters()))
