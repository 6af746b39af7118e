"""How reports and the console name and format scores."""

from brain_decoding.evaluation.bootstrap import ConfidenceInterval

METRIC_LABELS = {
    "f1_macro": "macro F1",
    "mcc": "MCC",
    "auroc": "AUROC",
    "ece": "ECE",
    "r2": "R²",
    "mae": "MAE",
    "rmse": "RMSE",
}
CLASSIFICATION_METRICS = ("accuracy", "balanced_accuracy", "f1_macro", "mcc", "auroc")
REGRESSION_METRICS = ("r", "r2", "mae", "rmse", "coverage")


def list_reported_metrics(is_regression: bool) -> tuple[str, ...]:
    """Return the metrics that summaries show, with the primary one first."""
    return REGRESSION_METRICS if is_regression else CLASSIFICATION_METRICS


def format_metric(name: str, capitalize: bool = False) -> str:
    """Return the label of a metric or of another column. The symbols r and p keep their case."""
    first, _, rest = name.partition("_")
    label = METRIC_LABELS.get(name, f"{METRIC_LABELS.get(first, first)} {rest.replace('_', ' ')}")
    return (
        label[:1].upper() + label[1:] if capitalize and first not in ("r", "p") else label
    ).strip()


def format_score(score: float | ConfidenceInterval, sign: str = "") -> str:
    """Format to three decimals, or in scientific notation if those would all be zero."""
    numbers = list(score) if isinstance(score, ConfidenceInterval) else [score]
    if not 0 < max(map(abs, numbers)) < 0.001:
        return format(score, sign if numbers[1:] else f"{sign}.3f")
    value, *bounds = (f"{number:{sign}.1e}" for number in numbers if number == number)
    return f"{value} [{', '.join(bounds)}]" if bounds else value
