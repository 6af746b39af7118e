"""Integrated gradients of the true class's logit or of a predicted value, from a baseline."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from brain_decoding.errors import require
from brain_decoding.explanation.inputs import PackedNetwork
from brain_decoding.explanation.moments import Moments

BASELINE_STEP_COUNT = 6


def compute_integrated_gradients(
    model: PackedNetwork, inputs: Tensor, targets: Tensor, baseline: Tensor, steps: int
) -> Tensor:
    """Apply Sundararajan et al. (2017), "Axiomatic attribution for deep networks".

    Args:
        model: The network.
        inputs: Packed windows, (batch, regions, columns).
        targets: The index of the output to attribute for each, (batch,).
        baseline: The start of the path, (regions, columns).
        steps: Number of Gauss-Legendre points.

    Returns:
        Each entry's contribution to the logit's change from the baseline, shaped like `inputs`.
    """
    from captum.attr import IntegratedGradients

    attributions = IntegratedGradients(partial(_compute_differentiable_logits, model)).attribute(
        inputs, baseline[None], targets, n_steps=steps, internal_batch_size=len(inputs)
    )
    return _zero_nans(attributions)


def find_neutral_baseline(model: PackedNetwork, moments: Moments) -> Tensor:
    """Return the point nearest to the mean input that gives the mean logits, (regions, columns).

    The mean input is out of distribution. A network may assign it to one class, for which nearly
    all features would then get negative importance. Frames stay at their mean: moving them would
    write the classes' own waveforms into the baseline, and attribute those to the wrong classes.
    """
    is_series = torch.from_numpy(model.column_kinds == "series").to(model.device)
    point, variance = moments.mean, moments.variance.masked_fill(is_series, 0).flatten()
    for _ in range(BASELINE_STEP_COUNT):
        gradients = compute_jacobian(model, point).flatten(1)
        directions = gradients * variance
        residual = moments.mean_logits - model.compute_logits(point[None].clone())[0]
        step = torch.linalg.pinv(gradients @ directions.T, rtol=1e-2, hermitian=True) @ residual
        point = point + (step @ directions).view_as(point) / 2  # a full step can overshoot
    return point


def compute_jacobian(model: PackedNetwork, point: Tensor) -> Tensor:
    """Return each logit's gradient at `point` (regions, columns), (classes, regions, columns)."""
    jacobian = torch.autograd.functional.jacobian(
        lambda inputs: _compute_differentiable_logits(model, inputs[None])[0], point
    )
    return _zero_nans(jacobian)


def _compute_differentiable_logits(model: PackedNetwork, inputs: Tensor) -> Tensor:
    # cuDNN's recurrent layers have no backward pass in evaluation mode.
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.network.modules())
    with torch.backends.cudnn.flags(enabled=False) if is_recurrent else nullcontext():
        logits = model.compute_logits(inputs.clone())  # a user's network may modify its inputs
    require(
        logits.requires_grad,
        f"{model.path}: its network gives no gradient for its inputs, which explain needs. Compute "
        "its logits in torch, without detach or no_grad.",
    )
    return logits


def _zero_nans(gradients: Tensor) -> Tensor:
    """Replace NaN, which is the gradient (0 / 0) of an isolated region's normalised edges."""
    return torch.nan_to_num(gradients.detach().float(), nan=0)
