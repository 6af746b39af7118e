"""The `crossval` and `study` commands."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace

from brain_decoding.cli.command_line import CommandLine, add_text_arguments
from brain_decoding.errors import require
from brain_decoding.parsing.config_files import format_shipped_configs
from brain_decoding.studies import commands
from brain_decoding.studies.cluster_config import ClusterConfig
from brain_decoding.studies.config import StudyConfig
from brain_decoding.studies.crossval import CrossvalOptions


def add_arguments(parser: ArgumentParser, command: str) -> None:
    """Define the options of `crossval` or `study`."""
    parser.description = "Every option of fit applies to each run: see brain-decoding fit --help."
    add_text_arguments(
        parser,
        output="The directory for the runs, the tables and the report.",
        name="The model's name in crossval's report. Default: the first config's stem.",
        ckpt_path=f"Not accepted: {command} resumes by itself.",
    )
    if command == "study":
        parser.add_class_arguments(StudyConfig, "study", instantiate=False, skip={"cluster"})
    else:
        parser.add_class_arguments(CrossvalOptions, instantiate=False, skip={"cluster"})
    # At the top level in both commands, so that one config file describes a site's cluster.
    parser.add_class_arguments(ClusterConfig, instantiate=False)


def run_command(command_line: CommandLine) -> None:
    """Cross-validate one config, or run the study that one of the configs describes."""
    command, given = command_line.command, command_line.options
    arguments = command_line.get_run_arguments()
    has_study = any("study" in contents for _, contents in command_line.config_files)
    prints_config = "--print_config" in arguments
    if command == "study":
        shipped = format_shipped_configs("studies/")
        require(has_study, f"Pass --config: a file with a 'study:' section, or one of {shipped}.")
    else:
        require(not has_study, "That config describes a study. Run it with brain-decoding study.")
    require(
        given.output or prints_config,
        "Pass --output: a directory for the runs, the tables and the report.",
    )
    require(not given.ckpt_path, f"{command} resumes by itself. Omit --ckpt_path.")
    output = command_line.output_path or Path()
    cluster = ClusterConfig(given.cluster, given.slurm)
    if command == "study":
        config = StudyConfig(**_select_fields(StudyConfig, given.study), cluster=cluster)
        if prints_config:  # for crossval, `RunParser` prints the runs' config
            values = asdict(config)
            cluster_values = values.pop("cluster")
            print(yaml.safe_dump({"study": values} | cluster_values, sort_keys=False), end="")
            raise SystemExit(0)
        report, failure_count = commands.run_study(
            commands.create_design(config, arguments), output
        )
    else:
        name = command_line.run_name
        require(name, f"Pass --config: a YAML file, or one of {format_shipped_configs()}.")
        options = CrossvalOptions(**_select_fields(CrossvalOptions, given), cluster=cluster)
        report, failure_count = commands.run_crossval(str(name), options, arguments, output)
    print(report.format_summary(output))
    require(
        not failure_count, f"{failure_count} run(s) failed. The same command retries only those."
    )


def _select_fields(config_class: type, given: Namespace) -> dict[str, Any]:
    return {f.name: given[f.name] for f in fields(config_class) if f.name != "cluster"}
