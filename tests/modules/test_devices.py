"""Device placement tests that need no GPU.

Meta tensors have no values, so a step fails on the meta device if it reads a value on the host or
mixes in a CPU tensor.
"""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.edges import Edges
from brain_decoding.inference import hardware
from brain_decoding.modules.classifier import Classifier
from brain_decoding.modules.pretext_tasks import PRETEXT_TASKS
from brain_decoding.modules.pretrain_config import PretrainConfig
from brain_decoding.networks.gcn import GCN
from brain_decoding.networks.linear import LinearNetwork, RegionReadout
from brain_decoding.networks.transformer import GraphTransformer
from brain_decoding.readers.simulator import SimulationConfig

CPU, META = torch.device("cpu"), torch.device("meta")
GCN_FEATURES = FeatureConfig("fisher_z", Edges(share=0.2), rows=False, statistics="paper")
MODELS = {
    "transformer": (GraphTransformer, FeatureConfig()),
    "connectivity": (GraphTransformer, FeatureConfig()),
    "masked": (GraphTransformer, FeatureConfig()),
    "gcn": (GCN, GCN_FEATURES),
    "linear": (LinearNetwork, FeatureConfig("tangent")),
    "recommended": (RegionReadout, FeatureConfig("log_covariance", spectrum=True, activation=True)),
}


@pytest.mark.parametrize("model", MODELS)
def test_features_and_training_step_stay_on_device(monkeypatch, model):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    network_class, features = MODELS[model]
    data = BrainDataModule(
        simulation=SimulationConfig(subjects=6, regions=9, tasks=3), features=features
    )
    assert hasattr(data.state.pipeline, "connectivity_nuisance_directions")
    network = network_class(regions=9, features=data.node_features, classes=3)
    module = Classifier(network)
    if model in PRETEXT_TASKS:
        module = PRETEXT_TASKS[model](network, PretrainConfig())
    module.to(META).setup("fit")
    batch = next(data.graphs("train").with_inputs(*network.input_names).iter_batches(4, META))
    module.compute_loss(*batch.inputs.values(), batch.targets).backward()
    assert all(
        parameter.grad.is_meta for parameter in module.parameters() if parameter.requires_grad
    )


@pytest.mark.parametrize(
    ("capabilities", "network_class", "region_count", "expected"),
    [
        ({"avx512_bf16": True}, GraphTransformer, 400, "bf16-mixed"),
        ({"amx_bf16": True}, GraphTransformer, 100, "bf16-mixed"),
        ({"avx512_f": True, "avx512_bf16": False}, GraphTransformer, 400, "32-true"),
        ({"avx512_bf16": True}, GraphTransformer, 17, "bf16-mixed"),
        ({"avx512_bf16": True}, GraphTransformer, 7, "32-true"),
        ({"avx512_bf16": True}, GCN, 400, "bf16-mixed"),
        ({"avx512_bf16": True}, GCN, 17, "32-true"),
        ({"avx512_bf16": True}, partial(GCN, convolution="GATConv"), 400, "32-true"),
    ],
)
def test_cpu_uses_bf16_only_with_hardware_support_and_large_layers(
    monkeypatch, capabilities, network_class, region_count, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    network = network_class(regions=region_count, features=region_count, classes=2)
    assert hardware.select_fastest_precision(CPU, network) == expected
