"""What the covariates predict: the label, and each of a network's inputs."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import TargetSpec
from brain_decoding.data.covariates.design import Covariate, fit_covariates
from brain_decoding.errors import require

MAX_EXPLAINED_VARIANCE = 0.98


@dataclass(frozen=True)
class CovariateModel:
    """Linear models of the covariates, fitted on training samples.

    Attributes:
        covariates: The columns.
        slopes: Of the label's z-score or of its classes' logits, (terms, outputs).
        intercepts: Likewise, (outputs,).
        effects: By input name: `mean` (values,), `slopes` (terms, values) and, with a site among
            the covariates, `log_scales` (terms, values).
    """

    covariates: list[Covariate]
    slopes: Tensor
    intercepts: Tensor
    effects: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    @classmethod
    def fit(cls, samples: SampleSet, option: str, indices: np.ndarray, spec: TargetSpec) -> Self:
        """Fit the model of the label to the labelled training samples at `indices`."""
        covariates = fit_covariates(samples, option, indices)
        design = np.hstack([covariate.encode(samples)[indices] for covariate in covariates])
        targets = spec.encode_for_training(samples.labels[indices])
        columns = targets[:, None] if spec.is_regression else np.eye(spec.output_count)[targets]
        slopes = np.linalg.lstsq(design, centered := columns - columns.mean(axis=0), 1e-9)[0]
        require(
            (design @ slopes).var(axis=0).sum()
            < MAX_EXPLAINED_VARIANCE * centered.var(axis=0).sum(),
            f"{samples.source}: `data.adjust_for` {option} determines the label, so nothing would "
            "remain to decode. Omit that covariate.",
        )
        intercepts = np.zeros(1)
        if not spec.is_regression:
            slopes, intercepts = _fit_logistic_regression(design, targets)
        return cls(covariates, torch.from_numpy(slopes), torch.from_numpy(intercepts))

    @property
    def names(self) -> list[str]:
        """The covariates' columns."""
        return [covariate.name for covariate in self.covariates]

    def encode(self, samples: SampleSet, indices: np.ndarray) -> np.ndarray:
        """Return all samples' terms (samples, terms); those at `indices` must have every value."""
        for covariate in self.covariates:
            covariate.require_values(samples, indices)
        return np.hstack([covariate.encode(samples) for covariate in self.covariates])

    def predict_logits(self, design: np.ndarray) -> Tensor:
        """Return the covariates' own prediction of the label, (samples, outputs)."""
        return torch.from_numpy(design) @ self.slopes + self.intercepts

    def compute_soft_targets(self, design: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Return probabilities (samples, classes) whose mean given the covariates is the prior.

        They are the prior plus the largest multiple of the residuals that keeps them non-negative.
        """
        predicted = self.predict_logits(design).softmax(dim=1).numpy()
        indicators = np.eye(predicted.shape[1])[classes]
        priors, residuals = indicators.mean(axis=0), indicators - predicted
        return (priors + residuals / (-residuals / priors).max().clip(min=1)).astype(np.float32)

    def adjust_input(self, name: str, values: Tensor, design: Tensor) -> Tensor:
        """Remove from an input (batch, ...) the effects of its samples' terms (batch, terms)."""
        if name not in self.effects:
            return values
        self.effects[name] = effect = {
            k: v.to(values.device) for k, v in self.effects[name].items()
        }
        adjusted = torch.addmm(values.flatten(1), design, effect["slopes"], alpha=-1)
        if "log_scales" in effect:
            factors = (-design @ effect["log_scales"]).exp()
            adjusted = torch.addcmul(effect["mean"], adjusted - effect["mean"], factors)
        return adjusted.view_as(values)

    def describe(self) -> str:
        """Return a clause for the log and the Methods text."""
        terms = [
            f"{each.name} (to degree {each.degree})" if each.degree > 1 else each.name
            for each in self.covariates
        ]
        text = f"{', '.join(terms)} were" if terms[1:] else f"{terms[0]} was"
        is_scaled = any("log_scales" in effect for effect in self.effects.values())
        return (
            f"{text} regressed out of the features with coefficients from the training samples"
            f"{', and variances were equalised over sites as in ComBat' if is_scaled else ''}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return plain values and CPU tensors."""
        effects = {n: {k: v.cpu() for k, v in each.items()} for n, each in self.effects.items()}
        return vars(self) | {"covariates": list(map(asdict, self.covariates)), "effects": effects}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        covariates = [Covariate(**each) for each in saved["covariates"]]
        return cls(covariates, saved["slopes"], saved["intercepts"], saved["effects"])


def _fit_logistic_regression(design: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return slopes (terms, classes) and intercepts. The default penalty keeps them finite."""
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(solver="newton-cg").fit(design, classes)
    coding = np.array([[-0.5], [0.5]]) if len(model.coef_) == 1 else np.eye(len(model.coef_))
    return (coding @ model.coef_).T, coding @ model.intercept_
