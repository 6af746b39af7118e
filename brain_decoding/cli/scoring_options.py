"""The options that validate, test, predict and explain share: a checkpoint, and what to score."""

import logging
from dataclasses import asdict, replace
from typing import Any

from jsonargparse import ArgumentParser

from brain_decoding.checkpoints.checkpoint import Checkpoint, load_checkpoint
from brain_decoding.checkpoints.run_directory import find_checkpoint
from brain_decoding.cli.command_line import CommandLine, add_text_arguments
from brain_decoding.core.samples import SampleSet
from brain_decoding.data.config import DataConfig
from brain_decoding.data.controls import apply_control
from brain_decoding.data.state import DataState
from brain_decoding.errors import require
from brain_decoding.inference.predictor import InferenceConfig
from brain_decoding.readers.sources import SourceConfig, load_samples
from brain_decoding.readers.targets import normalize_measurements

log = logging.getLogger(__name__)

CHANGEABLE_WHEN_SCORING = (
    *("name", "seed_everything", "trainer.", "early_stopping."),
    *("data.source", "data.kind", "data.read.", "data.simulation.", "data.batch_size"),
)


def add_scoring_arguments(parser: ArgumentParser) -> None:
    """Define the shared options. Those of `data` default to the run's, whatever --help shows."""
    add_text_arguments(
        parser,
        ckpt_path="A checkpoint, a run directory such as checkpoints/gcjepa, `best` or `last`.",
        name="The run's name, for `best` and `last`. Default: the first config's stem.",
    )
    parser.add_argument("--trainer.accelerator", type=str, default="auto", help="auto, cpu or gpu.")
    parser.add_argument(
        "--trainer.precision", type=str | int | None, default="32-true", help="As in Lightning."
    )
    parser.add_argument("--data.batch_size", type=int, help="Windows per batch.")
    parser.add_class_arguments(SourceConfig, "data", default={"source": ""}, instantiate=False)
    parser.epilog = "The data options default to those of the checkpoint's run."


def load_named_checkpoint(command_line: CommandLine) -> Checkpoint:
    """Load the checkpoint that `--ckpt_path` stands for."""
    name = "last.ckpt" if command_line.options.ckpt_path == "last" else "best.ckpt"
    return load_checkpoint(find_checkpoint(command_line.checkpoint_location, name))


def resolve_scoring_config(
    command_line: CommandLine, checkpoint: Checkpoint, state: DataState
) -> tuple[DataConfig, InferenceConfig]:
    """Apply the command line to the run's data settings. The run's hardware is not inherited."""
    description = checkpoint.description
    config, given = description.config, command_line.parse_options(description, defaults=False)
    changes: dict[str, Any] = {
        key: value for key, value in given.items() if key.startswith("data.")
    }
    if arguments := command_line.get_run_arguments(description):  # rare, and slow to import
        from brain_decoding.parsing.run_parser import RunParser

        parsed = RunParser(arguments, replace(config, trainer={})).run_config.flatten()
        remedy, saved = "The checkpoint fixes them, so omit them.", config.flatten()
        config.require_unchanged(parsed, CHANGEABLE_WHEN_SCORING, remedy)
        changed = {k: v for k, v in parsed.items() if k.startswith("data.") and v != saved.get(k)}
        changes = changed | changes
    has_default = command_line.command != "predict"
    source = changes.get("data.source", config.data.source if has_default else "")
    reason = "the manifest, directory or scan to score"
    if has_default and "data.source" in description.redacted_keys:
        reason = f"{checkpoint.path} does not store paths, and no run.json of its run was found"
    require(source, f"Pass --data.source: {reason}.")
    defaults: dict[str, Any] = {"data.source": source, "data.kind": state.pipeline.kind}
    if source != config.data.source and not description.is_own_source(source):
        defaults["data.read"] = asdict(state.get_read_options(config.data.read))
    data = config.override(defaults | changes).data
    hardware = {key: value for key, value in given.items() if key.startswith("trainer.")}
    options = {key.removeprefix("trainer."): value for key, value in hardware.items()}
    return data, InferenceConfig(data.batch_size, **options)


def load_scoring_samples(
    data: DataConfig, state: DataState, with_control: bool = True
) -> SampleSet:
    """Load the samples to score, by default under the run's negative control if it had one."""
    # Every model of undetrended series sets detrend to false, which is not worth a message.
    if changes := replace(data.read, detrend=data.read.detrend or None).format_changes():
        log.info("Reading files with %s.", changes)
    samples = load_samples(data, state.space.size, state.space)
    if state.target_spec.is_regression:
        samples = normalize_measurements(samples)
    return apply_control(samples, data.control, data.split) if with_control else samples
