"""The stages of a run: pretraining, supervised training and the test."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from brain_decoding.checkpoints.checkpoint import Checkpoint, load_checkpoint
from brain_decoding.checkpoints.description import RunDescription
from brain_decoding.checkpoints.run_directory import RunDirectory
from brain_decoding.config import RunConfig
from brain_decoding.core.predictions import Predictions
from brain_decoding.core.split_plan import TRAINING_SPLITS
from brain_decoding.errors import require
from brain_decoding.evaluation.training_summary import ActivationSummary, TrainingSummary
from brain_decoding.inference.hardware import get_device_name
from brain_decoding.inference.predictor import InferenceConfig, Predictor
from brain_decoding.inference.scoring import predict_held_out
from brain_decoding.modules.pretext_tasks import PRETEXT_TASKS
from brain_decoding.modules.task import BaseTask
from brain_decoding.networks.linear import RegionReadout
from brain_decoding.training.callbacks import (
    CheckpointAndEarlyStoppingCallback,
    DefaultSigtermCallback,
    ReseedCallback,
    seed_torch,
)
from brain_decoding.training.config_checks import check_experiment_config
from brain_decoding.training.experiment import Experiment
from brain_decoding.training.progress import StageProgressBar
from brain_decoding.training.resume import ResumeState
from brain_decoding.training.runs import describe_run, open_run_directory
from brain_decoding.training.transfer import has_own_encoder, load_pretrained_encoder

# The user's limits apply to the supervised stage alone.
NO_LIMITS = {"max_steps": -1, "min_steps": None, "min_epochs": None, "max_time": None}


@dataclass(frozen=True)
class FitResult:
    """A trained run, whose test results are yet to be logged and written.

    Attributes:
        directory: The run directory.
        config: The settings as run.json holds them.
        loggers: The supervised stage's loggers.
        step: The global step of the best checkpoint.
        predictions: The best checkpoint's test predictions; None without a test set.
        summary: That checkpoint's epoch, validation loss and hardware.
    """

    directory: RunDirectory
    config: RunConfig
    loggers: list[Logger]
    step: int
    predictions: Predictions | None
    summary: TrainingSummary


@contextmanager
def fit_and_test(experiment: Experiment, resume: ResumeState) -> Iterator[FitResult | None]:
    """Train or resume, and test the best checkpoint. DDP processes above rank zero yield None.

    The run directory stays locked until the end of the block, which writes the results.
    """
    prepare_experiment(experiment, resume)
    description = describe_run(experiment, resume)
    with open_run_directory(experiment, resume, description) as (directory, is_rank_zero):
        if directory:
            run_stages(experiment, directory, description)
        yield _test_run(experiment, directory, description) if directory and is_rank_zero else None


def _test_run(
    experiment: Experiment, directory: RunDirectory, description: RunDescription
) -> FitResult:
    config, best = description.config, load_checkpoint(directory.checkpoints / "best.ckpt")
    inference_config = InferenceConfig(config.data.batch_size, config.trainer["accelerator"])
    predictor, predictions = Predictor.from_checkpoint(best, inference_config), None
    if predictor.state.has_test_set:
        predictions = predict_held_out(predictor, experiment.datamodule.matched_samples, "test")
    loggers, step = experiment.model.trainer.loggers, best.contents["global_step"]
    summary = _summarize_training(experiment, best, predictor)
    return FitResult(directory, config, loggers, step, predictions, summary)


def prepare_experiment(experiment: Experiment, resume: ResumeState) -> None:
    """Validate the experiment, and load another run's encoder unless resuming."""
    check_experiment_config(experiment)
    samples = experiment.datamodule.samples
    require(
        resume.fingerprint in (None, samples.fingerprint),
        f"{samples.source} changed while the study was running. Run the study again.",
    )
    if not resume.checkpoint and (encoder_path := experiment.config.pretrain.encoder_from):
        load_pretrained_encoder(experiment, Path(encoder_path))


def run_stages(
    experiment: Experiment, run_directory: RunDirectory, description: RunDescription
) -> None:
    """Run the stages of a prepared experiment, resuming from the checkpoints in `run`."""
    model, pretrain = experiment.model, experiment.config.pretrain
    if pretrain.is_enabled and not (run_directory.checkpoints / "last.ckpt").exists():
        seed_torch(experiment.config.seed_everything)
        task = PRETEXT_TASKS[str(pretrain.pretext)](model.network, pretrain)
        limits = NO_LIMITS | {"max_epochs": pretrain.max_epochs}
        _run_stage(
            experiment,
            task,
            run_directory.pretrain,
            run_directory.logs / "pretrain",
            description,
            limits,
        )
        model.network.load_state_dict(
            load_checkpoint(run_directory.pretrain / "best.ckpt").get_weights()
        )
    model.encoder_speed = _choose_encoder_speed(experiment)
    _run_stage(
        experiment,
        model,
        run_directory.checkpoints,
        run_directory.logs,
        description,
        model.trainer_overrides,
    )


def _choose_encoder_speed(experiment: Experiment) -> float:
    """Few labels would undo the pretraining. Another data set's encoder must be free to adapt."""
    state = experiment.datamodule.state
    if not (experiment.config.pretrain.has_pretrained_encoder and has_own_encoder(state)):
        return 1
    unlabelled_fraction = np.mean(
        state.splits[np.isin(state.splits, TRAINING_SPLITS)] == "pretrain"
    )
    return float(1 - (1 - experiment.model.optimizer_config.encoder_speed) * unlabelled_fraction)


def _run_stage(
    experiment: Experiment,
    task: BaseTask,
    checkpoint_directory: Path,
    log_directory: Path,
    description: RunDescription,
    overrides: dict[str, Any],
) -> None:
    options, data = experiment.trainer_options, experiment.datamodule
    callbacks = experiment.get_trainer_objects("callbacks")
    if not task.needs_labels:  # a user's monitors name the classifier's metrics
        callbacks = [callback for callback in callbacks if not hasattr(callback, "monitor")]
    has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    callbacks += [
        ReseedCallback(experiment.config.seed_everything),
        DefaultSigtermCallback(),
        CheckpointAndEarlyStoppingCallback(checkpoint_directory, description),
    ]
    if options["enable_progress_bar"] is not False and not has_progress_bar:
        title = "Training" if task.needs_labels else "Pretraining"
        suffix = " on simulated data" if data.samples.source.is_simulated else ""
        callbacks.append(StageProgressBar(title + suffix))
    overrides = overrides | {"default_root_dir": checkpoint_directory}
    if options["logger"] in (None, True):
        overrides["logger"] = TensorBoardLogger(log_directory, "", "", default_hp_metric=False)
    if "val" not in data.state.splits:
        overrides["limit_val_batches"] = 0
    trainer = experiment.create_trainer(callbacks, **overrides)
    # Not `ResumeState.checkpoint`, which was read before the lock and may have been superseded.
    last_path = checkpoint_directory / "last.ckpt"
    trainer.fit(task, data, ckpt_path=last_path if last_path.exists() else None, weights_only=True)
    trainer.strategy.barrier()


def _summarize_training(
    experiment: Experiment, best: Checkpoint, predictor: Predictor
) -> TrainingSummary:
    loss, trainer = best.callback_state["latest"][-1], experiment.model.trainer
    return TrainingSummary(
        best_epoch=best.epoch_count,
        validation_loss=loss if np.isfinite(loss) else None,
        window=predictor.state.window,
        corrections=predictor.state.list_corrections(),
        hardware=f"{get_device_name(trainer.strategy.root_device)}, {trainer.precision}",
        watched={name: value.item() for name, value in predictor.network.watched().items()},
        activation=_summarize_activation(predictor),
        is_refitted=predictor.state.is_refitted,
    )


def _summarize_activation(predictor: Predictor) -> ActivationSummary | None:
    network, pipeline = predictor.network, predictor.state.pipeline
    if not (cosine_count := pipeline.cosine_count):
        return None
    uses_connectivity, network_count = pipeline.uses_connectivity(network.input_names), 0
    has_weights = True
    if isinstance(network, RegionReadout):  # its solver leaves out what does not help
        is_used = network.find_used_features()
        uses_connectivity = bool(is_used[:-cosine_count].any())
        has_weights, network_count = bool(is_used[-cosine_count:].any()), len(network.branches)
    if uses_connectivity and not (has_weights or network_count):
        return None
    degree = getattr(pipeline, "trend_degree", None)
    trend_degree = None if degree is None else int(degree)
    return ActivationSummary(
        cosine_count, trend_degree, uses_connectivity, has_weights, network_count
    )
