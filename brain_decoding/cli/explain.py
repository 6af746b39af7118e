"""The `explain` command."""

from dataclasses import fields
from functools import partial
from pathlib import Path

from jsonargparse import ArgumentParser

from brain_decoding.checkpoints.checkpoint import load_checkpoint
from brain_decoding.checkpoints.run_directory import is_study_directory
from brain_decoding.cli.command_line import CommandLine, add_text_arguments
from brain_decoding.cli.scoring_options import (
    add_scoring_arguments,
    load_named_checkpoint,
    load_scoring_samples,
    resolve_scoring_config,
)
from brain_decoding.errors import InputError, require
from brain_decoding.inference.predictor import InferenceConfig, Predictor
from brain_decoding.reports.explanation.commands import (
    ExplainOptions,
    check_output_directory,
    run_explanation,
)
from brain_decoding.studies.fold_checkpoints import find_fold_checkpoints


def add_arguments(parser: ArgumentParser, command: str) -> None:
    """Define the options of `explain`."""
    parser.description = (
        "Report which regions, voxels, connections and frequencies carry each class or a "
        "measurement, on held-out samples. --ckpt_path can also be a crossval or study "
        "directory."
    )
    add_text_arguments(
        parser,
        output="The directory for the report, its tables, figures and maps.",
        condition="A model of a crossval or study directory. Default: the cross-validated one.",
    )
    parser.add_class_arguments(ExplainOptions, instantiate=False)
    add_scoring_arguments(parser)


def run_command(command_line: CommandLine) -> None:
    """Explain a checkpoint, or every fold of a cross-validation."""
    given, output = command_line.options, command_line.output_path
    if output is None:
        raise InputError("Pass --output: a directory for the report, its tables and figures.")
    options = ExplainOptions(**{field.name: given[field.name] for field in fields(ExplainOptions)})
    if is_study_directory(location := command_line.checkpoint_location):
        name, paths = find_fold_checkpoints(location, given.condition)
        checkpoint = load_checkpoint(next(iter(paths.values())))  # folds differ only in their split
    else:
        require(
            not given.condition,
            f"--condition selects from a crossval or study directory, which {location} is not. "
            "Omit it.",
        )
        checkpoint = load_named_checkpoint(command_line)
        name, paths = "/".join(checkpoint.path.parts[-3:]), {"": checkpoint.path}
    check_output_directory(output)
    state = checkpoint.load_data_state()
    data, config = resolve_scoring_config(command_line, checkpoint, state)
    samples = load_scoring_samples(data, state)
    loaders: dict = {fold: partial(_load_predictor, path, config) for fold, path in paths.items()}
    report = run_explanation(f"What {name} uses", loaders, samples, data, options, output)
    print(report.format_summary(output))


def _load_predictor(path: Path, config: InferenceConfig) -> Predictor:
    return Predictor.from_checkpoint(load_checkpoint(path), config)
