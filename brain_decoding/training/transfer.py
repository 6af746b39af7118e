"""Start from another run's encoder, which may be of another cohort, window length or atlas."""

from pathlib import Path

import numpy as np
from torch import Tensor

from brain_decoding.checkpoints.checkpoint import load_checkpoint
from brain_decoding.checkpoints.run_directory import find_encoder_checkpoint
from brain_decoding.data.state import DataState
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.features.correspondence import resample_parameter
from brain_decoding.networks.base import Network
from brain_decoding.training.experiment import Experiment
from brain_decoding.training.transfer_features import can_share_pipeline, require_same_inputs
from brain_decoding.training.transfer_regions import compute_correspondence, find_region_order
from brain_decoding.training.transfer_subjects import inherit_seen_subjects

type RegionAxes = dict[str, tuple[int, str]]
"""For each key of an encoder's state dict that is indexed by region: the axis, and its role."""


def load_pretrained_encoder(experiment: Experiment, run_path: Path) -> None:
    """Load the encoder, resampled to this run's regions, unless it has seen the test subjects."""
    checkpoint = load_checkpoint(path := find_encoder_checkpoint(run_path))
    config, state = experiment.config, experiment.datamodule.state
    encoder_config, encoder_state = checkpoint.description.config, checkpoint.load_data_state()
    network, weights = experiment.model.network, checkpoint.get_weights("encoder.")
    require(
        weights,
        f"`pretrain.encoder_from` {path}: its network has no encoder. Name a run of this network.",
    )
    order = find_region_order(config.pretrain, encoder_state, state)
    has_same_columns = order == list(range(state.space.size))
    require_same_inputs(path, encoder_state, state, network.input_names, has_same_columns)
    encoder = network.get_submodule("encoder")
    initial = encoder.state_dict()
    axes = {} if has_same_columns else _get_region_axes(network, state)
    _require_same_shapes(path, weights, initial, axes, state.space.size - encoder_state.space.size)
    if axes:
        if order:
            matrix = np.eye(len(order))[:, order]
        else:
            matrix = compute_correspondence(config, state, encoder_config, encoder_state)
        for key, (axis, role) in axes.items():
            weights[key] = resample_parameter(weights[key], initial[key], matrix, axis, role)
    inherit_seen_subjects(experiment, path, checkpoint.description, encoder_state)
    if not (has_own_encoder(state) or experiment.model.freeze_encoder):
        # Weights grow in pretraining, and Adam would then adapt them too slowly to other data.
        for key in getattr(encoder, "rescaled_keys", ()):
            weights[key] = weights[key] * initial[key].norm() / weights[key].norm()
    encoder.load_state_dict(weights)
    if can_share_pipeline(encoder_config.data, encoder_state, config.data, state):
        state.pipeline = encoder_state.pipeline


def has_own_encoder(state: DataState) -> bool:
    """Return whether the run's encoder has seen no other data set than the run's."""
    return all(seen.salt == state.fingerprint for seen in state.seen)


def _get_region_axes(network: Network, state: DataState) -> RegionAxes:
    """Return the encoder's `region_axes`, without weights of connectivity rows that are absent."""
    axes: RegionAxes | None = getattr(network.encoder, "region_axes", None)
    if axes is None:
        raise InputError(
            "`pretrain.encoder_from` was trained on other regions, or in another order, and the "
            f"encoder of {type(network).__name__} has no attribute 'region_axes'. Define it, or "
            "use that run's atlas."
        )
    lacks_rows = "nodes" in network.input_names and not state.pipeline.config.rows
    return {key: entry for key, entry in axes.items() if not (lacks_rows and entry[1] == "weights")}


def _require_same_shapes(
    path: Path,
    weights: dict[str, Tensor],
    initial: dict[str, Tensor],
    axes: RegionAxes,
    added_region_count: int,
) -> None:
    shapes = {key: list(value.shape) for key, value in weights.items()}
    for key in axes.keys() & shapes.keys():
        shapes[key][axes[key][0]] += added_region_count
    expected = {key: list(value.shape) for key, value in initial.items()}
    keys = [key for key in expected | shapes if expected.get(key) != shapes.get(key)]
    require(
        not keys,
        f"`pretrain.encoder_from` {path}: its encoder does not fit this one, in "
        f"{format_truncated_list(keys, 2)}. Use that run's `model.network` settings and, if they "
        "are the same, its `data.window`.",
    )
