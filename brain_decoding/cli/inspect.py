"""The `inspect` command. For scans in files, it imports neither torch nor Lightning."""

import os
from dataclasses import replace
from pathlib import Path

import pandas as pd
from jsonargparse import ArgumentParser

from brain_decoding.cli.command_line import CommandLine, add_text_arguments
from brain_decoding.errors import InputError, format_count, require
from brain_decoding.parsing.diagnostics import format_flags
from brain_decoding.readers.manifest import FILE_COLUMNS, resolve_path
from brain_decoding.readers.sources import SourceConfig, read_source
from brain_decoding.readers.targets import apply_target_type
from brain_decoding.reports.inspection import format_inspection
from brain_decoding.storage.schema import load_dataclass
from brain_decoding.storage.tables import write_table


def add_arguments(parser: ArgumentParser, command: str) -> None:
    """Define the options of `inspect`."""
    parser.description = "Report what a source holds, how it is read, and what is wrong with it."
    add_text_arguments(parser, output="Write the manifest to this new .csv or .tsv file.")
    parser.add_class_arguments(SourceConfig, "data", default={"source": ""}, instantiate=False)


def run_command(command_line: CommandLine) -> None:
    """Print a source's summary and all its errors, and write its manifest if requested."""
    config = load_dataclass(
        SourceConfig, command_line.options.data.clone(with_meta=False).as_dict()
    )
    output = command_line.output_path
    require(config.source, "Pass --data.source: a manifest, a directory, a pattern or a scan.")
    if output:
        require(not config.is_packaged, f"--output: {config.source} has no files to list. Omit it.")
        require(
            output.suffix in (".csv", ".tsv") and not output.exists(),
            f"--output {output} exists, or is not a .csv or .tsv file. Name a new one.",
        )
    report, discovery = read_source(config, collect_errors=True)
    try:
        if report.samples is not None:
            report = replace(report, samples=apply_target_type(report.samples, config.target_type))
    except InputError as error:  # only training needs the type
        report.warnings.append(str(error))
    print(f"{config.source} ({discovery.layout})" if discovery else config.source)
    print(format_flags("\n".join(format_inspection(report))))
    if output and discovery:
        # With errors, every file as it was found: those are the rows to fix or delete.
        table = report.samples.metadata if report.samples and not report.errors else discovery.table
        write_table(output, _rebase_paths(table, discovery.directory, output.parent))
        print(f"\nWrote the manifest {output}.")
    count = format_count(len(report.errors), "error")
    require(not report.errors, f"{config.source}: found {count}, listed above. Fix them first.")


def _rebase_paths(table: pd.DataFrame, old_directory: Path, new_directory: Path) -> pd.DataFrame:
    """Return the manifest with its paths relative to `new_directory`."""

    def rebase_path(cell: str) -> str:
        path = resolve_path(old_directory.resolve(), cell)
        return cell and Path(os.path.relpath(path, new_directory.resolve())).as_posix()

    table = table.assign(**{c: table[c].map(rebase_path) for c in FILE_COLUMNS if c in table})
    return table.assign(**{name: "" for name in ("subject", "label") if name not in table})
