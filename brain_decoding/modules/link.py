"""A monotone curve from a regression's out-of-fold predictions to the measurement.

Connectivity follows age in childhood more closely than later, so a linear model's predictions
saturate. The curve undoes that, and stays a straight line unless the held-out samples favour it.
"""

import numpy as np

KNOT_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
SMOOTHNESS = 5.0
"""The penalty on differences between adjacent slopes, in samples."""
MIN_LOG_LIKELIHOOD_GAIN = 5.0
"""At which the curve has half of the weight. Without curvature, the gain is about 1."""
MIN_EXPLAINED_VARIANCE = 0.25
"""Below it, predictions are mostly noise. Shorter samples have more of that, and a convex curve
would turn it into higher predictions, and so decode their length."""
EXTRAPOLATION_DISTANCE = 1e3


def fit_link(
    predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> list[list[float]] | None:
    """Return the inputs and the outputs at the knots of a piecewise linear curve, or None.

    Args:
        predictions: Out-of-fold z-scores, (samples,).
        targets: The true z-scores, (samples,).
        weights: Each sample's fraction of an independent observation, (samples,).
    """
    if np.mean((predictions - targets) ** 2) >= (1 - MIN_EXPLAINED_VARIANCE) * targets.var():
        return None
    from scipy.optimize import nnls
    from scipy.special import expit

    knots = np.r_[
        -EXTRAPOLATION_DISTANCE, np.quantile(predictions, KNOT_QUANTILES), EXTRAPOLATION_DISTANCE
    ]
    ramps, at_knots = (np.clip(x[:, None], knots[:-1], knots[1:]) for x in (predictions, knots))
    means, intercept = (np.average(x, axis=0, weights=weights) for x in (ramps, targets))
    penalty = np.diff(np.eye(len(means)), axis=0) * SMOOTHNESS**0.5 * predictions.std()
    slopes = nnls(
        np.vstack([(ramps - means) * weights[:, None] ** 0.5, penalty]),
        np.r_[(targets - intercept) * weights**0.5, np.zeros(len(penalty))],
    )[0]
    line_error, curve_error = (
        weights @ (fitted - targets) ** 2 + 1e-12
        for fitted in (predictions, (ramps - means) @ slopes + intercept)
    )
    share = expit(weights.sum() / 2 * np.log(line_error / curve_error) - MIN_LOG_LIKELIHOOD_GAIN)
    outputs = share * ((at_knots - means) @ slopes + intercept) + (1 - share) * knots
    return [knots.tolist(), outputs.tolist()]
