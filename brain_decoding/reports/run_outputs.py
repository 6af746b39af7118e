"""The test results of a trained run: TensorBoard, predictions.csv and metrics.json."""

from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger

from brain_decoding.core.predictions import Predictions
from brain_decoding.evaluation.metrics import compute_confusion_matrix
from brain_decoding.evaluation.prediction_files import compute_prediction_metrics, write_predictions
from brain_decoding.training.stages import FitResult


def write_test_results(result: FitResult) -> None:
    """Log the hyperparameters and any test results, and write the latter to the run directory."""
    predictions = result.predictions
    metrics = (
        {f"test/{k}": v for k, v in compute_prediction_metrics(predictions).items()}
        if predictions
        else {}
    )
    for logger in result.loggers:
        if isinstance(logger, TensorBoardLogger):
            if predictions:
                tag, figure = _plot_test_samples(predictions, result.config.data.read.label)
                logger.experiment.add_figure(f"test/{tag}", figure, result.step, close=False)
            settings = {k: v for k, v in result.config.flatten().items() if v is not None}
            logger.log_hyperparams(settings, metrics, result.step)
        elif metrics:
            logger.log_metrics(metrics, result.step)
        logger.finalize("success")
    if predictions:  # last, as metrics.json marks a finished run
        path = result.directory.logs / "predictions.csv"
        write_predictions(predictions, path, training=result.summary.to_dict())


def _plot_test_samples(predictions: Predictions, label_name: str | None) -> tuple[str, Any]:
    """Return a figure with its TensorBoard tag."""
    from brain_decoding.reports import figures, regression_figures  # matplotlib is slow to import

    title = "Test samples (simulated)" if predictions.provenance.is_simulated else "Test samples"
    arrays, spec = (predictions.outputs, predictions.targets), predictions.target_spec
    if spec.is_regression:
        figure = regression_figures.plot_predicted_values(*arrays, label_name or "label", title)
        return "predicted_against_observed", figure
    counts = compute_confusion_matrix(*arrays)
    return "confusion_matrix", figures.plot_confusion_matrix(counts, spec.classes, title)
