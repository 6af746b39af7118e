"""Decide which of the configured features the training samples can give."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from brain_decoding.core.batch import RUN_GRAPH_INPUTS, InputName
from brain_decoding.core.samples import MIN_FRAMES, SampleSet
from brain_decoding.core.split_plan import SplitPlan
from brain_decoding.data.acquisition.variables import are_blocks
from brain_decoding.errors import require
from brain_decoding.features.config import FeatureConfig
from brain_decoding.readers.scan import MAX_REGIONS

MAX_ACTIVATION_WINDOW = 64
"""Longer windows of whole runs average over many blocks, and have no common onset."""


def resolve_features(
    config: FeatureConfig,
    samples: SampleSet,
    plan: SplitPlan,
    window: int | None,
    input_names: Sequence[InputName],
) -> FeatureConfig:
    """Return `config` with every automatic choice made, or refuse what cannot be computed."""
    if {"activation", *RUN_GRAPH_INPUTS} & set(input_names):
        require(
            samples.kind != "connectivity",
            f"The network takes activation, and {samples.source} holds only connectivity matrices. "
            "Supply series, or use a config such as gcjepa or recommended.",
        )
        config = replace(config, activation=True)
    config = config.resolve_for(samples.kind)
    if cause := explain_missing_connectivity(samples, window):
        require(
            not config.has_descriptors or "adjacency" in input_names,
            f"{samples.source} has {cause}, which give no `data.features.statistics` or "
            "embedding. Omit those.",
        )
        is_needed = "adjacency" in input_names or not config.activation
        is_dense_series = set(input_names) == {"series"} and (window or 0) >= MIN_FRAMES
        require(
            is_dense_series or not is_needed,
            f"{samples.source} has {cause}, so this model cannot compute connectivity. Use the "
            "config recommended or linear_activation, which decode activation.",
        )
        if not is_dense_series:
            config = replace(config, rows=False, spectrum=False, activation=True)
    elif config.activation == "auto":
        is_short = (window or np.inf) <= MAX_ACTIVATION_WINDOW
        is_useful = is_short or are_blocks(samples, plan.get_indices("train"))
        config = replace(config, activation=is_useful or config.has_only_activation)
    require(
        not config.whitening.subject or (config.activation and not samples.space.is_dense),
        "`data.features.whitening.subject` applies to the activation of an atlas's regions. Set "
        "`data.features.activation` to true and use no mask, or set it to 0.",
    )
    return config


def explain_missing_connectivity(samples: SampleSet, window: int | None) -> str | None:
    """Return what the samples are, if they cannot give connectivity; otherwise None."""
    if samples.kind == "activation":
        return "activation estimates"
    if samples.space.is_dense or samples.space.size > MAX_REGIONS:
        return "voxels or grayordinates"
    return f"samples of under {MIN_FRAMES} frames" if window and window < MIN_FRAMES else None
