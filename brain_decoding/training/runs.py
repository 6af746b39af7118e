"""Describe a run, and create or reopen its directory."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import yaml

from brain_decoding.checkpoints.description import (
    RESUPPLIABLE_PREFIXES,
    RunDescription,
    compute_source_digest,
)
from brain_decoding.checkpoints.run_directory import RunDirectory
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.storage.files import write_text
from brain_decoding.storage.locks import lock_directory
from brain_decoding.storage.settings import compute_entry_digest
from brain_decoding.storage.tables import write_table
from brain_decoding.training.experiment import Experiment
from brain_decoding.training.resume import ResumeState

log = logging.getLogger(__name__)


def describe_run(experiment: Experiment, resume: ResumeState) -> RunDescription:
    """Return the description for the run's directory and its checkpoints."""
    config, samples = experiment.config.with_absolute_paths(), experiment.datamodule.samples
    run_id, redacted_keys = compute_entry_digest(samples.fingerprint, config.to_dict()), []
    if previous := resume.description:
        run_id = (resume.directory and previous.run_id) or run_id  # a new version gets its own
        redacted_keys = [
            k for k in previous.redacted_keys if not k.startswith(RESUPPLIABLE_PREFIXES)
        ]
    digests = resume.config_digests, compute_source_digest(config.data.source)
    return RunDescription(run_id, config, samples.source.name, *digests, redacted_keys)


@contextmanager
def open_run_directory(
    experiment: Experiment, resume: ResumeState, description: RunDescription
) -> Iterator[tuple[RunDirectory | None, bool]]:
    """Launch any DDP processes, and lock and prepare one directory for all of them.

    Yields:
        The directory, and whether this is the process of rank zero, which holds the lock and
        writes. Other processes get None for the directory if rank zero failed to open it.
    """
    trainer = experiment.create_trainer([], logger=False, **experiment.model.trainer_overrides)
    if resume.checkpoint and not resume.checkpoint.is_pretraining:
        epoch_count, max_epochs = resume.checkpoint.epoch_count, trainer.max_epochs or -1
        require(
            not 0 < max_epochs < epoch_count,
            f"`trainer.max_epochs` is {max_epochs}, but the run has done {epoch_count}. Use at "
            "least that.",
        )
    strategy = trainer.strategy
    if strategy.launcher is not None:
        require(
            hasattr(strategy.launcher, "cluster_environment"),
            "`trainer.strategy`: spawned processes cannot run two stages. Use ddp.",
        )
        strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
    if not strategy.is_global_zero:
        yield strategy.broadcast(None), False
        return
    with ExitStack() as stack:
        try:
            run_directory = resume.directory or RunDirectory.create(str(experiment.config.name))
            stack.enter_context(lock_directory(run_directory.checkpoints))
            _prepare_directory(run_directory, experiment, resume, description)
        except Exception:
            strategy.broadcast(None)  # the other processes would wait until their timeout
            raise
        yield strategy.broadcast(run_directory), True


def _prepare_directory(
    run_directory: RunDirectory,
    experiment: Experiment,
    resume: ResumeState,
    description: RunDescription,
) -> None:
    if resume.directory:
        position = "its last checkpoint" if resume.checkpoint else "its first epoch"
        log.info("Resuming %s from %s.", run_directory.checkpoints, position)
        for partial_file in run_directory.checkpoints.rglob(".*.partial"):
            partial_file.unlink()
    elif last := resume.checkpoint:
        log.info("Continuing from the checkpoint as a new run, %s.", run_directory.checkpoints)
        if resume.best_checkpoint is None:  # the last checkpoint is then the best so far
            last.callback_state["best"] = last.callback_state["latest"]
        directory = run_directory.pretrain if last.is_pretraining else run_directory.checkpoints
        best = (resume.best_checkpoint or last).without_user_callbacks()
        for name, checkpoint in (("best.ckpt", best), ("last.ckpt", last)):
            replace(checkpoint, description=description).save(directory / name)
    write_text(run_directory.description_path, json.dumps(description.to_dict(), indent=2))
    write_text(
        run_directory.logs / "config.yaml",
        yaml.safe_dump(description.config.to_dict(), sort_keys=False),
    )
    samples, state = experiment.datamodule.samples, experiment.datamodule.state
    write_table(run_directory.logs / "split.csv", samples.metadata.assign(split=state.splits))
    log.info(
        "%s: %d %s; %s; %d train, %d val and %d test samples (%s).",
        samples.source,
        state.space.size,
        state.space.unit,
        "regression"
        if state.target_spec.is_regression
        else f"classes {format_truncated_list(state.target_spec.classes, 10)}",
        *((state.splits == split).sum() for split in ("train", "val", "test")),
        state.protocol if state.has_test_set else state.protocol.describe_input(),
    )
