"""Ensemble weighting and probability calibration on out-of-fold scores."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from brain_decoding.core.lazy_imports import defer_compiler_import

LOGIT_STD_GRID = torch.logspace(-2, 1.5, 72, dtype=torch.float64)
"""Candidate standard deviations of the logits, with a uniform prior over the grid."""
ENSEMBLE_TEMPERATURE = 2.0
"""Temperature of the softmax that converts summed losses to ensemble weights."""
MAX_ITERATIONS = 100
TYPICAL_LOGIT_SCALE = 5.0
CHUNK_VALUE_COUNT = 2**19
BLEND_SHARES = (0, 0.2, 0.4, 0.6, 0.8, 1)
MIN_VARIANCE = 1e-6


class Blend(NamedTuple):
    """Calibrated logits of two models a and b: first * a + second * b + offsets.

    Attributes:
        loss: Their summed loss.
        second_share: The second model's fraction of the two terms' standard deviations.
    """

    first: float
    second: float
    offsets: Tensor
    loss: float
    second_share: float


@dataclass(frozen=True)
class OutOfFoldCalibrator:
    """Fits ensemble weights and a calibration map to scores of held-out subjects.

    Attributes:
        labels: Class indices, (samples,).
        weights: Weight of each sample as a fraction of an independent observation, (samples,).
        class_count: Number of classes, some of which may have no sample.
        centers_scores: Whether each class's mean score is subtracted. Logits need that mean.
    """

    labels: Tensor
    weights: Tensor
    class_count: int
    centers_scores: bool = True

    @cached_property
    def log_prior(self) -> Tensor:
        """The centered logarithms of the classes' frequencies, (classes,)."""
        log_counts = (self.labels.bincount(self.weights, self.class_count) + 0.5).log()
        return log_counts - log_counts.mean()

    def select_samples(self, is_selected: Tensor) -> Self:
        """Return the calibrator of some samples, given a mask (samples,)."""
        return replace(self, labels=self.labels[is_selected], weights=self.weights[is_selected])

    def compute_loss(self, logits: Tensor) -> Tensor:
        """Return the weighted sum of cross-entropies, with label smoothing of one pseudo-sample.

        The smoothing prevents overconfidence when a small sample is classified without error.

        Args:
            logits: (..., samples, classes).

        Returns:
            Losses with the leading shape (...) of `logits`.
        """
        smoothing = 1 / (float(self.weights.sum()) + 1)
        labels = self.labels.expand(logits.shape[:-1]).flatten()
        rows = logits.flatten(0, -2)
        losses = cross_entropy(rows, labels, reduction="none", label_smoothing=smoothing)
        return losses.view(logits.shape[:-1]) @ self.weights

    def fit_scale(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Estimate the factor that converts scores to logits.

        The estimate is the posterior mean, which overfits small samples less than the best fit.

        Args:
            scores: (samples, classes).

        Returns:
            The factor and the minimum loss over `LOGIT_STD_GRID`, both scalars.
        """
        # A class bias would dominate the variance of least-squares scores.
        centered = scores - scores.mean(dim=0 if self.centers_scores else 1, keepdim=True)
        std = centered.std()
        scales = LOGIT_STD_GRID / std if std > 1e-9 else 0 * LOGIT_STD_GRID
        chunks = scales[:, None, None].split(max(1, CHUNK_VALUE_COUNT // scores.numel()))
        losses = torch.cat([self.compute_loss(x * centered + self.log_prior) for x in chunks])
        return (-losses).softmax(dim=0) @ scales, losses.min()

    def compute_ensemble_weights(
        self, candidates: list[Tensor], other_losses: Tensor | float = 0
    ) -> tuple[Tensor, Tensor]:
        """Compute ensemble weights as a softmax of the candidates' negative losses.

        Args:
            candidates: Scores of each ensemble member, each (samples, classes).
            other_losses: Added to their losses, (candidates,).

        Returns:
            The coefficients that combine the candidates into logits, and the ensemble weights,
            which sum to 1. Both are (candidates,).
        """
        scales, losses = map(torch.stack, zip(*map(self.fit_scale, candidates), strict=True))
        weights = (-(losses + other_losses) / ENSEMBLE_TEMPERATURE).softmax(dim=0)
        return weights * scales, weights

    def compute_blend_losses(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the loss of each of `BLEND_SHARES`, as the `other_losses` of another blend."""
        calibrator = replace(self, centers_scores=False)
        return torch.stack([calibrator.fit_scale(x)[1] for x in self._mix_logits(first, second)])

    def fit_blend(self, first: Tensor, second: Tensor, other_losses: Tensor | float = 0) -> Blend:
        """Weigh two models by their logits, each (samples, classes), which include `log_prior`."""
        shares, candidates = first.new_tensor(BLEND_SHARES), self._mix_logits(first, second)
        calibrator = replace(self, centers_scores=False)
        factors, _ = calibrator.compute_ensemble_weights(list(candidates), other_losses)
        loss = self.compute_loss(torch.tensordot(factors, candidates, 1) + self.log_prior)
        weights = torch.stack([factors @ (1 - shares), factors @ shares])
        axis = 2 if self.class_count > 1 else 1
        spreads = weights * candidates[[0, -1]].std(dim=axis).flatten(1).mean(dim=1) + 1e-12
        offsets, share = (1 - weights.sum()) * self.log_prior, spreads[1] / spreads.sum()
        return Blend(float(weights[0]), float(weights[1]), offsets, float(loss), float(share))

    def calibrate_out_of_fold(self, scores: Tensor, folds: Tensor) -> Tensor:
        """Return logits whose per-class calibration excluded each sample's fold, (samples,).

        With many classes, the mixing matrix would otherwise make a model look better than it is.
        """
        logits = torch.empty_like(scores)
        for fold in folds.unique():
            is_used = folds != fold
            mixing, offsets = self.select_samples(is_used).calibrate(
                scores[is_used], per_class=True
            )
            logits[~is_used] = scores[~is_used] @ mixing + offsets
        return logits

    @defer_compiler_import()
    def calibrate(self, scores: Tensor, per_class: bool) -> tuple[Tensor, Tensor]:
        """Fit logits = scores @ mixing + offsets, regularized towards a single scale factor.

        Least squares biases scores towards some classes, which a scale alone cannot correct. Based
        on Kull et al. (2019), "Beyond temperature scaling".

        Args:
            scores: (samples, classes).
            per_class: Fit the full mixing matrix and offsets. If false, fit only the scale.

        Returns:
            The mixing matrix (classes, classes) and the offsets (classes,).
        """
        class_count, scale = self.class_count, self.fit_scale(scores)[0]
        correction = scores.new_zeros(class_count + 1, class_count, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [correction], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe"
        )

        def compute_affine_map() -> tuple[Tensor, Tensor]:
            mixing = scale * (torch.eye(class_count) + correction[1:] / TYPICAL_LOGIT_SCALE)
            return mixing, self.log_prior + correction[0] - scores.mean(dim=0) @ mixing

        def compute_objective() -> Tensor:
            optimizer.zero_grad()
            mixing, offsets = compute_affine_map()
            loss = self.compute_loss(scores @ mixing + offsets) + correction.square().sum() / 2
            loss.backward()
            return loss

        if per_class:
            optimizer.step(compute_objective)
        mixing, offsets = compute_affine_map()
        return mixing.detach(), offsets.detach()

    def _mix_logits(self, first: Tensor, second: Tensor) -> Tensor:
        return first.lerp(second, first.new_tensor(BLEND_SHARES)[:, None, None]) - self.log_prior


@dataclass(frozen=True)
class RegressionCalibrator(OutOfFoldCalibrator):
    """The same for a measurement: `labels` are z-scores, and logits are their predictions."""

    @cached_property
    def log_prior(self) -> Tensor:
        """The prediction without features, (1,)."""
        return self.labels.double().mean(dim=0, keepdim=True)

    def compute_loss(self, logits: Tensor) -> Tensor:
        """Return the Gaussian negative log-likelihood at the best variance, up to a constant."""
        squares = (logits[..., 0] - self.labels).square() @ self.weights
        return self.weights.sum() / 2 * (squares / self.weights.sum() + MIN_VARIANCE).log()

    def fit_scale(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior mean of a slope that is known to be positive, and the least loss."""
        centered = (scores - scores.mean())[:, 0]
        if (precision := centered.square() @ self.weights) < 1e-18:
            return precision * 0, self.compute_loss(0 * scores + self.log_prior)
        slope = (centered * self.weights) @ (self.labels - self.log_prior) / precision
        loss = self.compute_loss(slope.clamp(min=0) * centered[:, None] + self.log_prior)
        error = ((2 * loss / self.weights.sum()).exp() / precision).sqrt()
        # The mean of a normal distribution that is truncated at 0.
        mills_ratio = (2 / torch.pi) ** 0.5 / torch.special.erfcx(-slope / error / 2**0.5)
        return slope + error * mills_ratio, loss

    def calibrate(self, scores: Tensor, per_class: bool) -> tuple[Tensor, Tensor]:
        return super().calibrate(scores, per_class=False)
