"""Run a documentation page's examples in the working directory, on small simulated files."""

import argparse
import ast
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch import Trainer

from brain_decoding.parsing import run_parser
from brain_decoding.parsing.run_parser import RunParser
from brain_decoding.readers import downloads
from brain_decoding.studies import commands, workers
from brain_decoding.studies.designs import Comparison
from support import pipelines
from support.commands import run_command
from support.files import simulate_arrays, write_dataset, write_neurograph
from support.markdown import ROOT, extract_code_blocks

SIMULATION = {"subjects": 24, "tasks": 2, "frames": 130}
MAX_OPTION_VALUES = {
    "trainer.max_epochs": 1,
    "pretrain.max_epochs": 1,
    "data.epoch_size": 0,
    "data.cached_windows": 1,
    "data.simulation.subjects": 8,
    "data.features.embedding.walk_number": 1,
    "data.features.embedding.steps": 2,
}
MAX_CONDITION_COUNT = 2
SETUP_COMMAND_PATTERN = re.compile(
    r"(python3? -m )?(pip|uv|venv|micromamba|pytest|ruff|mypy)\b|(\.|source|git|cd|\.ci/run)( |$)"
)
BASE_CONFIG = f"--config={ROOT}/configs/gcjepa.yaml"
RUNS = [(f"sub-{index}", task) for index in range(6) for task in pipelines.TASKS]


class StopAfterParsing(BaseException):
    """Ends a command or a benchmark that is only validated. Not an error, hence no `Exception`."""


class ExampleRunner:
    """Runs the code blocks of one page in order, and creates the input files that they name.

    Args:
        patch: A `MonkeyPatch`, through which runs are shortened and downloads are replaced.
        trained_directory: The working directory of a finished GC-JEPA run.
    """

    def __init__(self, patch, trained_directory):
        self.patch, self.trained_directory = patch, trained_directory
        self.planned_studies, self.latest_yaml, self.runs_studies = {}, None, False
        self.max_condition_count = MAX_CONDITION_COUNT
        scans, labels, subjects = simulate_arrays(frames=130)
        self.namespace = {"__name__": "__main__", "windows": torch.tensor(np.stack(scans[:2]))}
        self.namespace |= {"scans": scans, "labels": labels, "subjects": subjects}
        self.namespace |= {"X": scans, "y": labels, "groups": subjects}
        self.namespace |= {"new_scans": scans[:3], "long_run": np.concatenate(scans[:3])}
        patch.syspath_prepend(Path.cwd())
        self._patch_run_sizes()
        self._patch_studies()
        patch.setattr(downloads, "fetch_neurograph", lambda name: self.ensure_input(f"{name}.pt"))
        patch.setattr(downloads, "fetch_hcp_sample", _write_hcp_sample)

    def run_page(self, page):
        """Return the number of examples that were run or validated."""
        example_count = 0
        for block in extract_code_blocks(page):
            description = block.language
            try:
                example_count += self.run_block(block, page)
                for tokens in block.iter_commands():
                    description, example_count = shlex.join(tokens), example_count + 1
                    self.run_shell_command(tokens)
            except BaseException as error:
                location = f"In {page.name}, the block at line {block.line_number}"
                error.add_note(f"{location}: {description}")
                raise
        return example_count

    def run_block(self, block, page):
        """Save the file that `block` names, run Python or YAML, and return whether it is either."""
        if block.file_name:
            pipelines.create_parent(Path(block.file_name)).write_text(block.text)
        if block.language == "python":
            self._run_python(block, page)
        elif block.language == "yaml":
            self._validate_yaml(block)
        return block.language in ("python", "yaml")

    def run_shell_command(self, tokens):
        with pytest.MonkeyPatch.context() as patch:
            while tokens and re.match(r"export$|[A-Z_]+=", tokens[0]):
                name, _, value = tokens.pop(0).partition("=")
                patch.setenv(name, value)
            tokens[:1] = [token.removeprefix(".venv/bin/") for token in tokens[:1]]
            line = " ".join(tokens)
            if tokens[:1] == ["brain-decoding"]:
                self._run_cli(tokens[1:])
            elif tokens[1:3] == ["-m", "brain_decoding"]:
                self._run_cli(tokens[3:])
            elif tokens[:1] in (["torchrun"], ["srun"]):  # they need a cluster
                program_index = next(
                    i for i, token in enumerate(tokens) if re.fullmatch("brain.decoding", token)
                )
                self._run_cli([*tokens[program_index + 1 :], "--print_config"])
            elif line.startswith("python benchmarks/"):
                _validate_benchmark_arguments(tokens[1:], patch)
            elif tokens[:1] == ["tensorboard"]:
                assert list(Path(tokens[tokens.index("--logdir") + 1]).rglob("events.out.*"))
            else:
                is_setup = not tokens or SETUP_COMMAND_PATTERN.match(line)
                assert is_setup, f"The test cannot run: {line}"

    def ensure_input(self, name, atlas="Gordon"):
        """Create the file or directory `name`, unless an earlier example has."""
        path = Path(name)
        if path.exists() or name in ("simulated", "hcp-sample") or name.startswith("neurograph:"):
            return path
        assert not path.is_absolute(), f"Name files relative to the working directory, not {name}"
        pipelines.create_parent(Path(name.partition("{")[0] + "_"))
        if "{" in name:
            for scan, label, subject in zip(*simulate_arrays(frames=130), strict=True):
                _write_scan(Path(name.format(subject=subject, label=label)), scan)
        elif path.suffix == ".csv":
            _write_manifest(path)
        elif path.suffix in (".npy", ".tsv"):
            _write_scan(path, self.namespace["long_run"])
        elif path.suffix == ".pt":
            write_neurograph(path, list(range(7)) * 12)
        elif name.endswith(".dlabel.nii"):
            pipelines.write_dlabel(path)
        elif ".nii" in name:
            pipelines.write_volume_atlas(path)
        elif "fmriprep" in name:
            pipelines.write_fmriprep(path, RUNS[:6])
        else:
            pipelines.write_xcpd(path, RUNS, atlases=[atlas])
        return path

    def ensure_checkpoint(self, name, config=None):
        """Train the model that a page assumes, or run the study that was only planned."""
        path = Path(name)
        if args := self.planned_studies.pop(path.parts[0], None):
            options = [f"--{option}={value}" for option, value in MAX_OPTION_VALUES.items()]
            if args[0] == "crossval":
                options += ["--workers=1", "--baselines=false", "--data.split.folds=2"]
            self.runs_studies = True
            run_command(*args, *options)
            self.runs_studies = False
        elif path.exists():
            return
        elif path.parts[0] == "checkpoints":
            run_name = path.parts[1]
            is_shipped = (ROOT / f"configs/{run_name}.yaml").exists()
            config = config or (run_name if is_shipped else "gcjepa")
            source = self.ensure_input("scans.csv")
            run_command("fit", "--config", config, "--name", run_name, "--data.source", source)
        else:
            best_path = self.trained_directory / "checkpoints/gcjepa/version_0/best.ckpt"
            shutil.copy(best_path, pipelines.create_parent(path))

    def _run_python(self, block, page):
        tree = ast.increment_lineno(ast.parse(block.text), block.line_number - 1)
        for statement in tree.body:  # one at a time, so that a file it writes is not created first
            for node in ast.walk(statement):
                text = node.value if isinstance(node, ast.Constant) else None
                if not isinstance(text, str) or ".save(" in ast.unparse(statement):
                    continue
                if text.startswith("checkpoints/") or text.endswith(".ckpt"):
                    self.ensure_checkpoint(text)
                elif re.fullmatch(r"[\w/-]+\.(csv|tsv|npy|pt|nii\.gz|dlabel\.nii)", text):
                    self.ensure_input(text)
            exec(compile(ast.Module([statement], []), str(page), "exec"), self.namespace)

    def _validate_yaml(self, block):
        settings, self.latest_yaml = yaml.safe_load(block.text), block.text
        Path("block.yaml").write_text(block.text)
        if "study" in settings:
            self.max_condition_count = None
            self._run_cli(
                ["study", "--config=block.yaml", "--data.source=scans.csv", "--output=block"]
            )
            self.max_condition_count = MAX_CONDITION_COUNT
        elif {"model", "data", "trainer", "pretrain"} & set(settings):
            base_args = [] if "model" in settings else [BASE_CONFIG]
            RunParser([*base_args, "--config=block.yaml"])

    def _run_cli(self, args):
        parts = [part for arg in args for part in (arg.split("=", 1) if arg[:2] == "--" else [arg])]
        pairs = list(pairwise(parts))
        options = dict(pairs)
        for option, value in pairs:
            if option == "--config" and not list(ROOT.glob(f"configs/**/{Path(value).stem}.yaml")):
                if not Path(value).exists():
                    pipelines.create_parent(Path(value)).write_text(self.latest_yaml)
            elif option == "--data.source" or (option == "--data.read.atlas" and ".nii" in value):
                self.ensure_input(value, options.get("--data.read.atlas", "Gordon"))
            elif option in ("--regions", "--atlas") and not Path(value).exists():
                _write_anatomy(pipelines.create_parent(Path(value)))
        if (path := options.get("--ckpt_path")) in ("last", "best"):
            name = options.get("--name") or Path(options["--config"]).stem
            self.ensure_checkpoint(f"checkpoints/{name}", options.get("--config"))
        elif path:
            self.ensure_checkpoint(path)
        if args[0] in ("crossval", "study"):
            self.planned_studies[options.get("--output")] = args
        try:
            run_command(*args)
        except StopAfterParsing:
            pass
        except SystemExit as exit_request:  # --help and --print_config
            if exit_request.code:
                raise

    def _patch_run_sizes(self):
        parse_arguments, fit = run_parser.parse_arguments, Trainer.fit

        def parse_with_limits(*args):
            config = parse_arguments(*args)
            for option, max_value in MAX_OPTION_VALUES.items():
                config[option] = min(config[option], max_value)
            return config

        def fit_one_epoch(trainer, *args, **options):
            trainer.fit_loop.max_epochs = 1
            return fit(trainer, *args, **options)

        self.patch.setattr(run_parser, "parse_arguments", parse_with_limits)
        self.patch.setattr(Trainer, "fit", fit_one_epoch)

    def _patch_studies(self):
        """Only plan studies, which validates them. The shipped ones have their own tests."""
        run_study, init = commands.run_study, Comparison.__init__
        iter_configs = Comparison.iter_configs

        def init_with_min_repeats(design, config, *args):
            init(design, replace(config, repeats=3), *args)

        def iter_first_configs(design):
            return islice(iter_configs(design), self.max_condition_count)

        def run_study_if_needed(design, output):
            assert all(condition.jobs for condition in design.conditions)
            if not self.runs_studies:
                raise StopAfterParsing
            return run_study(design, output)

        self.patch.setattr(Comparison, "__init__", init_with_min_repeats)
        self.patch.setattr(Comparison, "iter_configs", iter_first_configs)
        self.patch.setattr(commands, "run_study", run_study_if_needed)
        self.patch.setattr(workers, "start_forkserver", lambda: None)


def _validate_benchmark_arguments(tokens, patch):
    source = (ROOT / tokens[0]).read_text()
    method = "parse_known_args" if ".parse_known_args(" in source else "parse_args"
    assert f".{method}(" in source, f"{tokens[0]} would run in full. Give it an ArgumentParser."
    parse = getattr(argparse.ArgumentParser, method)

    def parse_and_stop(parser, *args):
        raise StopAfterParsing(parse(parser, *args))

    patch.setattr(argparse.ArgumentParser, method, parse_and_stop)
    patch.setattr(sys, "argv", tokens)
    patch.syspath_prepend(ROOT / "benchmarks")
    with pytest.raises(StopAfterParsing) as stop:
        runpy.run_path(str(ROOT / tokens[0]), run_name="__main__")
    patch.undo()
    if method == "parse_known_args" and (fit_options := stop.value.args[0][1]):
        RunParser([BASE_CONFIG, *fit_options])


def _write_manifest(path):
    """Write a data set whose subjects are unique to `path`, with the covariates of the examples."""
    scan_directory = path.with_name(f"{path.stem}_files")
    seed = len(list(Path().rglob("*_files")))
    table = pd.read_csv(
        write_dataset(scan_directory, prefix=f"{path.stem}-", seed=seed, **SIMULATION)
    )
    subject_indices = table["subject"].factorize()[0]
    table.assign(
        path=f"{scan_directory.name}/" + table["path"],
        sex=np.where(subject_indices % 2, "M", "F"),
        site=np.where(subject_indices // 2 % 2, "b", "a"),
        age=20.5 + subject_indices,
        fiq=90 + subject_indices,
    ).to_csv(path, index=False)


def _write_anatomy(path):
    """Write 8 regions at the corners of a cube, as a label image or a table of coordinates."""
    corners = np.arange(1, 9, dtype=np.int16).reshape(2, 2, 2)
    if ".nii" in path.name:
        pipelines.write_volume_atlas(path, corners.repeat(2, 0).repeat(2, 1).repeat(2, 2))
        return
    table = pd.DataFrame(np.argwhere(corners) * 40 - 20, columns=list("xyz"))
    table["network"] = np.where(table["y"] < 0, "posterior", "anterior")
    table.to_csv(path, sep="\t" if path.suffix == ".tsv" else ",", index=False)


def _write_scan(path, values):
    if path.suffix == ".npy":
        np.save(pipelines.create_parent(path), values)
    else:
        pipelines.write_tsv(path, values, header=False)


def _write_hcp_sample():
    scans, labels, _ = simulate_arrays(frames=130)
    for task in set(labels):
        np.save(f"{task}.npy", np.stack(scans)[labels == task])
    return {task: Path(f"{task}.npy") for task in sorted(set(labels))}
