"""The `fit` command."""

import sys
from pathlib import Path

from jsonargparse import ArgumentParser

from brain_decoding.cli.command_line import CommandLine, add_text_arguments
from brain_decoding.config import RunConfig
from brain_decoding.core.samples import SampleSet
from brain_decoding.errors import require
from brain_decoding.evaluation.analysis import ConfoundAnalysis
from brain_decoding.parsing.config_files import format_shipped_configs
from brain_decoding.parsing.run_parser import RunParser
from brain_decoding.reports.block_order import iter_order_warnings
from brain_decoding.reports.compose import compose_report
from brain_decoding.reports.console import format_final_model, format_scores
from brain_decoding.reports.covariates import add_covariate_scores
from brain_decoding.reports.page import Report
from brain_decoding.reports.results import ConditionResult, RunResult
from brain_decoding.reports.run_outputs import write_test_results
from brain_decoding.reports.short_samples import list_short_categories
from brain_decoding.runtime import require_interpreter_teardown
from brain_decoding.storage.settings import compute_config_digests
from brain_decoding.training.experiment import Experiment
from brain_decoding.training.resume import ResumeState, find_resume_state
from brain_decoding.training.stages import FitResult, fit_and_test


def add_arguments(parser: ArgumentParser, command: str) -> None:
    """Define the options of `fit` that are not settings of the run."""
    add_text_arguments(
        parser,
        name="The run's name. Default: the first config's stem.",
        ckpt_path="A checkpoint or run directory to resume, or `last` for this name's newest run.",
        output="Not accepted: fit writes under logs/<name>.",
    )


def run_command(command_line: CommandLine) -> None:
    """Start a run or resume one, and print where its results are."""
    resume, parser = _parse_run(command_line)
    config = parser.run_config
    if config.user_class_paths:  # teardown flushes the files that they leave open
        require_interpreter_teardown()
    try:
        experiment = parser.build_experiment(None, resume.checkpoint)
        with fit_and_test(experiment, resume) as result:
            if result:
                _write_results(result, experiment)
    except SystemExit:  # how Lightning ends on Ctrl-C
        directory = resume.directory
        path = directory.checkpoints if directory else Path("checkpoints", str(config.name))
        print(f"\nTo resume: brain-decoding fit --ckpt_path {path}", file=sys.stderr)
        raise KeyboardInterrupt from None


def _write_results(result: FitResult, experiment: Experiment) -> None:
    write_test_results(result)
    config = experiment.config
    run_directory, samples = result.directory, experiment.datamodule.samples
    analysis = ConfoundAnalysis.compute(samples, config.data.split)
    if result.predictions is None:
        summary, files = format_final_model(experiment.datamodule.state), "config.yaml, split.csv"
    else:
        condition = ConditionResult(
            {"model": str(config.name)}, [RunResult.read(run_directory.logs, config, samples)]
        )
        title = f"{config.name}, {run_directory.logs.name}"
        compose_report(title, samples, [condition], analysis=analysis).write(run_directory.logs)
        summary = f"Test of the best checkpoint\n{format_scores(result.predictions)}"
        summary += "".join(f"\n  {line}" for line in _list_score_qualifications(samples, condition))
        files = "report.html, predictions.csv, metrics.json, split.csv"
    lines = [str(confound) for confound in analysis.confounds if confound.predicts_label]
    order_warnings = iter_order_warnings(analysis.designs)
    if (corrections := experiment.datamodule.state.list_corrections()) or lines:
        lines.append(f"Corrections: {'; '.join(corrections) or 'none'}.")
    summary += "".join(f"\n  {line}" for line in (*lines, *order_warnings))
    print(
        f"\n{summary}\n"
        f"  checkpoints  {run_directory.checkpoints}\n"
        f"  results      {run_directory.logs} ({files})\n"
        f"  curves       tensorboard --logdir {run_directory.logs.parents[1]}"
    )


def _list_score_qualifications(samples: SampleSet, condition: ConditionResult) -> list[str]:
    """Return the report's sentences on how sites and covariates affect the test score."""
    add_covariate_scores(report := Report("", {}), samples, [condition])
    categories = list_short_categories(samples, condition)
    return [*report.findings, *(text for category in categories for text in category.warnings)]


def _parse_run(command_line: CommandLine) -> tuple[ResumeState, RunParser]:
    options, name = command_line.options, command_line.run_name
    base: RunConfig | None = None
    if options.ckpt_path and not command_line.requests_help:
        resume = find_resume_state(command_line.checkpoint_location)
        assert resume.description is not None
        base = resume.description.config
        arguments = command_line.get_run_arguments(resume.description)
        name = command_line.parse_options(resume.description).name or base.name or name
    else:
        require(
            name or command_line.requests_help,
            f"Pass --config: a YAML file, or one of {format_shipped_configs()}.",
        )
        resume = ResumeState(compute_config_digests(c for _, c in command_line.config_files))
        arguments = command_line.get_run_arguments()
    parser = RunParser([f"--name={name}", *arguments], base)
    require(not options.output, "fit writes under logs/<name>. Use --name, not --output.")
    # A development run must not pass for the name's newest model.
    suffix = "_dev_run" if parser.run_config.trainer["fast_dev_run"] else ""
    parser.run_config = parser.run_config.override({"name": f"{name}{suffix}"})
    resume.require_resumable(parser.run_config)
    return resume, parser
