"""L2-regularized logistic and ridge regression by iteration, on the device of the samples.

Each iteration reads the samples once, so time is linear in their number and they are not copied.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from brain_decoding.modules.sample_matrix import combine_rows

LBFGS_OPTIONS = {"maxiter": 300, "maxls": 20, "ftol": 1e-9}
GRADIENT_TOLERANCE, TOLERANCE_FEATURE_COUNT = 1e-5, 3000
"""The largest gradient entry at convergence. It is lower beyond that many features."""
RIDGE_TOLERANCE = 1e-5
CHUNK_VALUE_COUNT, MIN_CHUNK_ROW_COUNT = 2**20, 32


def fit_logistic_path(
    samples: Tensor, labels: Tensor, weights: Tensor, strengths: Sequence[float], class_count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Minimise scikit-learn's objective for each C, warm-starting from the previous solution.

    Args:
        samples: (samples, features), float32 or float16.
        labels: Class indices, (samples,).
        weights: Sample weights, (samples,).
        strengths: Values of C, the inverse of the penalty.
        class_count: Number of classes.

    Yields:
        Slopes (classes, features) and intercepts (classes,), in float32.
    """
    from scipy.optimize import minimize

    # Two classes share one row of coefficients, so that C matches the binomial model.
    coding = torch.tensor([[-0.5], [0.5]]) if class_count == 2 else torch.eye(class_count)
    coding, feature_count = coding.to(samples.device, torch.float64), samples.shape[1]
    total_weight = float(weights.sum())
    weights = weights.to(coding) / total_weight
    targets = one_hot(labels.to(samples.device), class_count).T * weights

    def split_coefficients(vector: np.ndarray) -> tuple[Tensor, Tensor]:
        coefficients = coding.new_tensor(vector).view(coding.shape[1], -1)
        return coefficients[:, :-1], coefficients[:, -1:]

    def compute_objective(vector: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        slopes, intercepts = split_coefficients(vector)
        loss, float_slopes = penalty / 2 * slopes.square().sum(), slopes.float()
        d_slopes, d_intercepts = penalty * float_slopes, torch.zeros_like(intercepts)
        for rows, chunk in _iterate_row_chunks(samples):
            # The loss is summed in float64, or its rounding would end the line search early.
            log_probabilities = (coding @ (float_slopes @ chunk.T + intercepts)).log_softmax(dim=0)
            loss -= (targets[:, rows] * log_probabilities).sum()
            residuals = coding.T @ (log_probabilities.exp() * weights[rows] - targets[:, rows])
            d_slopes.addmm_(residuals.float(), chunk)
            d_intercepts += residuals.sum(dim=1, keepdim=True)
        return float(loss), torch.cat([d_slopes, d_intercepts], dim=1).flatten().cpu().numpy()

    tolerance = GRADIENT_TOLERANCE * min(1, TOLERANCE_FEATURE_COUNT / feature_count) ** 0.5
    options = LBFGS_OPTIONS | {"gtol": tolerance}
    vector = np.zeros(coding.shape[1] * (feature_count + 1))
    for strength in strengths:
        penalty = 1 / (strength * total_weight)
        vector = minimize(
            compute_objective, vector, (penalty,), "L-BFGS-B", jac=True, options=options
        ).x
        slopes, intercepts = split_coefficients(vector)
        yield (coding @ slopes).float(), (coding @ intercepts).squeeze(1).float()


def fit_ridge_slopes(samples: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Solve a ridge regression by conjugate gradients.

    Args:
        samples: (samples, features), centered, float32 or float16.
        targets: (samples,), float32.
        penalty: The weight of the slopes' squared norm, against the sum of squared errors.

    Returns:
        The slopes, (features,).
    """
    from scipy.sparse.linalg import LinearOperator, cg

    def multiply_vector(vector: np.ndarray) -> np.ndarray:
        slopes = targets.new_tensor(vector).flatten()
        product = penalty * slopes
        for _, chunk in _iterate_row_chunks(samples):
            product.addmv_(chunk.T, chunk @ slopes)
        return product.cpu().numpy()

    operator = LinearOperator((samples.shape[1],) * 2, multiply_vector, dtype=np.float32)
    moments = combine_rows(targets, samples).cpu().numpy()
    return targets.new_tensor(cg(operator, moments, rtol=RIDGE_TOLERANCE)[0])


def _iterate_row_chunks(samples: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield row slices and their float32 values, which stay in the cache for a second product."""
    row_count = max(MIN_CHUNK_ROW_COUNT, CHUNK_VALUE_COUNT // samples.shape[1])
    for start in range(0, len(samples), row_count):
        yield (rows := slice(start, start + row_count)), samples[rows].float()
