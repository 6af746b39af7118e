"""Compare the features of an encoder's run with those of the run that starts from it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from brain_decoding.core.batch import InputName
from brain_decoding.data.config import DataConfig
from brain_decoding.data.state import DataState
from brain_decoding.errors import InputError
from brain_decoding.readers.resampling import needs_resampling

CORRELATION_MEASURES = {"pearson", "fisher_z", "ledoit_wolf"}
"""They estimate one quantity, so weights that were trained on one suit the others."""


def require_same_inputs(
    path: Path,
    encoder_state: DataState,
    state: DataState,
    input_names: Sequence[InputName],
    has_same_columns: bool,
) -> None:
    """Refuse features that would give the encoder's inputs another size or meaning.

    Args:
        path: The encoder's checkpoint, for messages.
        encoder_state: The data state of the encoder's run.
        state: That of the new run.
        input_names: The network's inputs.
        has_same_columns: Whether both runs have the same regions in the same order.
    """
    for option in _iter_changed_options(encoder_state, state, input_names):
        values = (getattr(each.pipeline.config, option) for each in (encoder_state, state))
        is_scalar = option not in ("statistics", "embedding")
        detail = " ({}, and here {})".format(*values).lower() if is_scalar else ""
        raise InputError(
            f"`pretrain.encoder_from` {path}: it was trained with another `data.features.{option}`"
            f"{detail}, which determines the encoder's inputs. Use that run's value."
        )
    features = state.pipeline.config
    if "nodes" in input_names and features.embedding.method and not has_same_columns:
        raise InputError(
            f"`pretrain.encoder_from` {path}: the axes of a `data.features.embedding` depend on "
            "the regions and their order, which differ here. Pretrain without an embedding."
        )
    if "nodes" in input_names and features.spectrum and _has_other_spectrum(encoder_state, state):
        raise InputError(
            f"`pretrain.encoder_from` {path}: its `data.features.spectrum` is of "
            f"{_describe_window(encoder_state)}, and this run's, of {_describe_window(state)}, has "
            "other frequencies. Use that `data.window` and repetition time, or pretrain without "
            "the spectrum."
        )


def can_share_pipeline(
    encoder_data: DataConfig, encoder_state: DataState, data: DataConfig, state: DataState
) -> bool:
    """Return whether the runs' data differ at most in which training samples have labels.

    Only then are the encoder's fitted features valid for the new run, and only if they have every
    correction that its own have. Any other run fits its own whitening and scaling too, which
    standardise its features as the encoder's were standardised.
    """
    encoder_pipeline, pipeline = encoder_state.pipeline, state.pipeline
    return (
        encoder_state.fingerprint == state.fingerprint
        and np.array_equal(encoder_state.splits == "test", state.splits == "test")
        and not pipeline.cosine_count  # its baseline and restrictions depend on the labels
        and not state.covariates  # their effects were fitted on this run's features
        and encoder_pipeline.config == pipeline.config
        and (encoder_data.window, encoder_data.allow_confounds)
        == (data.window, data.allow_confounds)
        and dict(encoder_pipeline.named_buffers()).keys() >= dict(pipeline.named_buffers()).keys()
    )


def _iter_changed_options(
    encoder_state: DataState, state: DataState, input_names: Sequence[InputName]
) -> Iterator[str]:
    old, new = encoder_state.pipeline.config, state.pipeline.config
    has_nodes = "nodes" in input_names
    if has_nodes:
        for option in ("rows", "spectrum", "activation"):
            if getattr(old, option) != getattr(new, option):
                yield option
        measures = {old.connectivity, new.connectivity}
        if new.rows and len(measures) > 1 and not measures <= CORRELATION_MEASURES:
            yield "connectivity"
        if list(old.calculators.items()) != list(new.calculators.items()):  # also their order
            yield "statistics"
        if old.embedding != new.embedding and (old.embedding.method or new.embedding.method):
            yield "embedding"
    if old.scaling != new.scaling and ("series" in input_names or (has_nodes and new.statistics)):
        yield "scaling"


def _has_other_spectrum(encoder_state: DataState, state: DataState) -> bool:
    grids = [each.pipeline.get_buffer("frequencies").tolist() for each in (encoder_state, state)]
    times = np.array([encoder_state.repetition_time, state.repetition_time], float)
    return grids[0] != grids[1] or bool(needs_resampling(times[0], times[1]))


def _describe_window(state: DataState) -> str:
    frames = f"windows of {state.window} frames" if state.window else "whole runs"
    return f"{frames} at {state.repetition_time:g} s" if state.repetition_time else frames
