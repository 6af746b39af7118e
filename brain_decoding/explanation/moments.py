"""Single-pass moments of the inputs, and their covariance with the targets and the logits."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from brain_decoding.explanation.inputs import PackedNetwork
from brain_decoding.explanation.windows import HeldOutWindows

MIN_RELATIVE_VARIANCE = 1e-5
"""A variance below this fraction of the mean square is the rounding error of a constant."""


@dataclass(frozen=True)
class Moments:
    """Weighted sums of packed inputs over windows. No window's inputs are kept.

    Attributes:
        responses: Each window's one-hot class, then its sample's logits, (windows, 2 * classes).
        weights: (windows,).
        sums: Sums of the inputs, (regions, columns).
        products: Sums of the inputs times each response, (2 * classes, regions, columns).
        squares: Sums of the squared inputs, (regions, columns).
    """

    responses: Tensor
    weights: Tensor
    sums: Tensor
    products: Tensor
    squares: Tensor

    @classmethod
    def from_half(cls, model: PackedNetwork, windows: HeldOutWindows, half: int) -> Self:
        """Accumulate the moments of all windows in `half`, which is 0 or 1."""
        responses = windows.compute_responses().to(model.device)
        weights = windows.compute_weights(np.arange(len(responses))).sum(dim=1).to(model.device)
        order = np.flatnonzero(windows.halves == half)
        shape = model.region_count, len(model.column_kinds)
        sums, squares = weights.new_zeros(shape), weights.new_zeros(shape)
        products = weights.new_zeros(responses.shape[1], *shape)
        for indices, batch in model.iter_batches(windows.dataset, order):
            sums.flatten().addmv_(batch.flatten(1).T, weights[indices])
            products.flatten(1).addmm_(responses[indices].T * weights[indices], batch.flatten(1))
            squares.flatten().addmv_(batch.flatten(1).square().T, weights[indices])
        return cls(responses[order], weights[order], sums, products, squares)

    def __add__(self, other: Self) -> Self:
        return type(self)(
            torch.cat([self.responses, other.responses]),
            torch.cat([self.weights, other.weights]),
            self.sums + other.sums,
            self.products + other.products,
            self.squares + other.squares,
        )

    @property
    def mean(self) -> Tensor:
        """The mean input, (regions, columns)."""
        return self.sums / self.weights.sum()

    @property
    def variance(self) -> Tensor:
        """The variance of each input, (regions, columns)."""
        return (self.squares / self.weights.sum() - self.mean.square()).clamp(min=0)

    @property
    def mean_logits(self) -> Tensor:
        """The mean of the centered logits, (classes,)."""
        return (self.weights @ self.responses).chunk(2)[1] / self.weights.sum()

    @property
    def class_means(self) -> Tensor:
        """Each class's mean input, (classes, regions, columns); NaN for an absent class."""
        class_weights = (self.weights @ self.responses).chunk(2)[0]
        return self.products.chunk(2)[0] / class_weights[:, None, None]

    @property
    def own_logits(self) -> Tensor:
        """Each class's mean of its own centered logit, (classes,); NaN for an absent class."""
        one_hot, logits = self.responses.chunk(2, dim=1)
        return self.weights @ (one_hot * logits) / (self.weights @ one_hot)

    @property
    def is_absent(self) -> Tensor:
        """Whether each of the model's classes has no window, (classes,)."""
        return (self.weights @ self.responses).chunk(2)[0] == 0

    def choose_center(self, reference: Self) -> Self:
        """Prefer the own mean, which cancels the subjects' offsets, unless it lacks a class."""
        return reference if self.is_absent.any() else self

    def compute_offsets(self, center: Self) -> Tensor:
        """Return each class's mean input minus that of `center`, (classes, regions, columns)."""
        return self.class_means - center.mean

    def compute_contrast(self, responses: Tensor) -> Tensor:
        """Return the factors that make a mean of centered values an offset, (windows,)."""
        return responses.new_ones(len(responses))

    def convert_to_correlations(self, offsets: Tensor) -> Tensor:
        """Return the correlations with the classes that their `offsets` from the mean imply.

        With k classes of equal weight, that is the offset in standard deviations / sqrt(k - 1).
        Unlike a correlation within other samples, this is linear in them, and defined for one.
        """
        inverse_std = _compute_inverse_std(self.squares / self.weights.sum(), self.mean)
        return offsets * inverse_std / (len(offsets) - 1) ** 0.5

    def compute_correlations(self) -> tuple[Tensor, Tensor]:
        """Return the inputs' correlations with targets and logits, (classes, regions, columns).

        The second is the activation pattern of Haufe et al. (2014), "On the interpretation of
        weight vectors of linear models in multivariate neuroimaging", on standardised inputs.
        """
        total, mean = self.weights.sum(), self.mean
        response_means = (self.weights @ self.responses / total)[:, None, None]
        response_squares = (self.weights @ self.responses.square() / total)[:, None, None]
        correlations = self.products / total - response_means * mean
        correlations *= _compute_inverse_std(self.squares / total, mean)
        correlations *= _compute_inverse_std(response_squares, response_means)
        is_absent = self.is_absent[:, None, None]
        with_target, with_logit = (
            c.masked_fill(is_absent, torch.nan) for c in correlations.chunk(2)
        )
        return with_target, with_logit

    def compute_pattern(self) -> Tensor:
        """Return the inputs' covariance with the standardised logits, (classes, regions, columns).

        For a linear model, that is the inputs' covariance matrix times the weights, up to a factor.
        """
        return self.compute_correlations()[1] * self.variance.sqrt()


class RegressionMoments(Moments):
    """The moments for one output, whose `responses` are the standardised target and prediction.

    An input's slope on the target takes the place of a class's offset from the mean.
    """

    @property
    def target_mean(self) -> Tensor:
        """The mean of the standardised target, a scalar."""
        return self.weights @ self.responses[:, 0] / self.weights.sum()

    @property
    def target_variance(self) -> Tensor:
        """The variance of the standardised target, a scalar."""
        deviations = self.responses[:, 0] - self.target_mean
        return self.weights @ deviations.square() / self.weights.sum()

    @property
    def is_absent(self) -> Tensor:
        return self.weights.sum()[None] == 0

    def choose_center(self, reference: Self) -> Self:
        """Return `reference`, as a small test set does not determine the target's variance."""
        return reference

    def compute_offsets(self, center: Self) -> Tensor:
        """Return the inputs' slopes on the target, (1, regions, columns).

        The means and the variance are those of `center`, so that one sample is enough.
        """
        covariance = self.products[:1] / self.weights.sum() - self.target_mean * center.mean
        covariance -= center.target_mean * (self.mean - center.mean)
        return covariance / center.target_variance

    def compute_contrast(self, responses: Tensor) -> Tensor:
        return (responses[:, 0] - self.target_mean) / self.target_variance

    def convert_to_correlations(self, offsets: Tensor) -> Tensor:
        """Return the correlations with the target that the slopes `offsets` imply."""
        inverse_std = _compute_inverse_std(self.squares / self.weights.sum(), self.mean)
        return offsets * inverse_std * self.target_variance.sqrt()


def _compute_inverse_std(mean_square: Tensor, mean: Tensor) -> Tensor:
    variance = mean_square - mean.square()
    return torch.where(variance > MIN_RELATIVE_VARIANCE * mean_square + 1e-12, variance.rsqrt(), 0)
