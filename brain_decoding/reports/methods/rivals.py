"""The Methods text's descriptions of other authors' networks, from their fields."""

from collections.abc import Callable, Mapping
from typing import Any

from brain_decoding.errors import format_count
from brain_decoding.reports.references import cite, format_citation

Fields = Mapping[str, Any]


def _describe_residual_gnn(network: Fields) -> str:
    convolutions = format_count(network["depth"], f"{network['convolution']} convolution")
    return (
        f"NeuroGraph's residual GNN {cite('said2023')}: {convolutions} of width "
        f"{network['width']}, whose mean-pooled outputs and input features entered an MLP "
        f"({network['hidden']} units in its first layer, dropout {network['dropout']})"
    )


def _describe_bnt(network: Fields) -> str:
    return (
        f"the Brain Network Transformer ({format_citation('kan2022')}; "
        f"{_describe_layers(network)}), with a "
        f"readout over up to {network['clusters']} orthonormal cluster centres"
    )


def _describe_bolt(network: Fields) -> str:
    weight = network["cross_window_weight"]
    loss = f"a cross-window loss of weight {weight:g}" if weight else "no cross-window loss"
    return (
        f"BolT ({format_citation('bedel2023')}; {_describe_layers(network)}), a transformer "
        "over frames with "
        f"fused attention windows of up to {network['window']} frames (stride {network['stride']}, "
        f"fringe coefficient {network['fringe_coefficient']}) and {loss}"
    )


def _describe_layers(network: Fields) -> str:
    layers, heads = format_count(network["depth"], "layer"), format_count(network["heads"], "head")
    return f"{layers}, {heads}, dropout {network['dropout']}"


RIVAL_DESCRIBERS: dict[str, Callable[[Fields], str]] = {
    "brain_decoding.networks.residual_gnn.ResidualGNN": _describe_residual_gnn,
    "brain_decoding.networks.bnt.BrainNetworkTransformer": _describe_bnt,
    "brain_decoding.networks.bolt.BolT": _describe_bolt,
}
