"""Signed maps of activation, and their time courses."""

import numpy as np
import torch
from torch import Tensor

from brain_decoding.explanation.inputs import PackedNetwork
from brain_decoding.explanation.moments import Moments
from brain_decoding.explanation.results import ActivationMaps, compute_nanmean
from brain_decoding.explanation.windows import HeldOutWindows
from brain_decoding.networks.linear import RegionReadout

TIME_COURSE_FRACTION = 0.05
"""Of the regions, over which a time course is averaged."""


def compute_activation_maps(
    model: PackedNetwork,
    windows: HeldOutWindows,
    reference: Moments,
    independent_pairs: list[tuple[Moments, Moments]],
) -> ActivationMaps:
    """Describe the activation inputs of `model`, which must have some.

    Args:
        model: The network.
        windows: The held-out windows.
        reference: The moments that give the pattern.
        independent_pairs: Held-out moments, each with those of other samples, which select the
            regions of its time courses. Selecting on the same samples would turn noise into peaks.
    """
    has_weights = type(model.network) is RegionReadout
    if model.target_spec.is_regression:
        courses = [_compute_slope_courses(model, *pair, reference) for pair in independent_pairs]
    else:
        courses = [_compute_class_courses(model, *pair) for pair in independent_pairs]
    return ActivationMaps(
        pattern=_extract_pattern(model, reference),
        weights=_compute_weights(model, windows) if has_weights else None,
        time_courses=compute_nanmean(courses),
        frame_count=int(np.median(windows.dataset.windows.lengths)),
    )


def _extract_pattern(model: PackedNetwork, moments: Moments) -> np.ndarray:
    return model.extract_activation(moments.compute_pattern())[..., 0].copy()


def _compute_weights(model: PackedNetwork, windows: HeldOutWindows) -> np.ndarray:
    """Return the head's weights plus the branches' mean gradient, (classes, regions, cosines)."""
    network = model.network
    assert isinstance(network, RegionReadout)
    head_weights = network.head.weight.unflatten(1, (model.region_count, -1))
    weights = head_weights[..., -model.pipeline.cosine_count :].clone()
    if network.branches:
        dataset = windows.dataset.with_inputs("activation")
        batches = dataset.iter_batches(model.batch_size, model.device, windows.subset)
        activation = torch.cat([batch.inputs["activation"] for batch in batches])

        def compute_mean_logits(offset: Tensor) -> Tensor:
            logits = [branch(activation + offset) for branch in network.branches]
            return torch.stack(logits).sum(dim=0).mean(dim=0)

        weights += torch.autograd.functional.jacobian(compute_mean_logits, 0 * weights[0])
    return model.center_outputs(weights, dim=0).cpu().numpy() * model.output_scale


def _get_selected_count(model: PackedNetwork) -> int:
    return max(1, round(TIME_COURSE_FRACTION * model.region_count))


def _compute_slope_courses(
    model: PackedNetwork, held_out: Moments, selector: Moments, center: Moments
) -> np.ndarray:
    """Return a regression's `ActivationMaps.time_courses`, in the regions that `selector` ranks."""
    slopes = model.extract_activation(held_out.compute_offsets(center))[0] / model.output_scale
    order, count = np.argsort(-_extract_pattern(model, selector)[0]), _get_selected_count(model)
    return slopes[np.array([order[:count], order[-count:]])].mean(axis=1)[None]


def _compute_class_courses(
    model: PackedNetwork, held_out: Moments, selector: Moments
) -> np.ndarray:
    """Return `ActivationMaps.time_courses` of `held_out`, in the regions that `selector` ranks."""
    means = model.extract_activation(held_out.class_means)
    region_count = _get_selected_count(model)
    courses = np.full((len(means), 2, means.shape[2]), np.nan, np.float32)
    for index, pattern in enumerate(_extract_pattern(model, selector)):
        if not np.isnan(pattern).any():
            by_class = means[:, np.argsort(-pattern)[:region_count]].mean(axis=1)
            courses[index] = by_class[index], compute_nanmean(np.delete(by_class, index, axis=0))
    return courses
