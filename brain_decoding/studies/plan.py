"""Expand conditions into jobs, and read back their results."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from brain_decoding.checkpoints.run_directory import find_encoder_checkpoint
from brain_decoding.config import RunConfig
from brain_decoding.core.samples import SampleSet
from brain_decoding.data.acquisition.planning import plan_training
from brain_decoding.data.config import DataConfig
from brain_decoding.data.controls import ControlConfig, apply_control
from brain_decoding.data.covariates.design import compute_covariate_digest, resolve_covariate_names
from brain_decoding.errors import InputError, require
from brain_decoding.parsing.run_parser import RunParser
from brain_decoding.readers.sources import SourceConfig, load_samples
from brain_decoding.reports.results import ConditionResult, RunResult
from brain_decoding.splitting.folds import assign_folds
from brain_decoding.splitting.groups import compute_group_ids, describe_unit
from brain_decoding.splitting.selection import select_samples
from brain_decoding.splitting.within import list_within_values, require_shared_classes
from brain_decoding.studies.runner import Job, get_source_config


@dataclass
class Condition:
    """One level of each of a study's factors, with a job per seed, within value and fold."""

    factors: dict[str, str]
    jobs: list[Job]

    def read_result(self, root: Path, samples: SampleSet) -> ConditionResult | None:
        """Return its results, or None if a job is unfinished: partial ones are not comparable."""
        if not all(job.is_finished(root) for job in self.jobs):
            return None
        runs = [RunResult.read(j.get_directory(root).logs, j.config, samples) for j in self.jobs]
        return ConditionResult(self.factors, runs)


class Planner:
    """Validates a study's configs and splits before any training. All use one data source."""

    def __init__(self) -> None:
        self._source: SourceConfig | None = None
        self._controlled: tuple[ControlConfig, SampleSet] | None = None
        self._validated_plans: set[str] = set()

    def parse_config(self, args: list[str]) -> RunConfig:
        """Return the config for the options of `fit` in `args`."""
        config = RunParser(args).run_config
        source = get_source_config(config)
        self._source = self._source or source
        require(source == self._source, "A study's conditions must share one --data.source.")
        return config

    @cached_property
    def samples(self) -> SampleSet:
        """The samples of the parsed configs' source, without any control."""
        assert self._source
        return load_samples(self._source)

    def create_condition(
        self, factors: dict[str, str], config: RunConfig, seeds: range, cross_validate: bool = True
    ) -> Condition:
        """Create a condition's jobs.

        Args:
            factors: The condition's level of each factor.
            config: Its settings.
            seeds: Offsets from `config.seed_everything`. A solved model uses only the first.
            cross_validate: Whether each seed has one job per fold, instead of a single job.
        """
        split = config.data.split
        if cross_validate:
            require(split.fold is None, "--data.split.fold selects one fold. Omit it, or use fit.")
            config = config.without_unused_validation()
        require(
            cross_validate or not split.is_final,
            "--data.split.test is 0, but this study compares scores on one test set. Increase it, "
            "or pass --study.cross_validate true.",
        )
        require_shared_classes(self.samples, split)
        jobs = []
        values: list[str | None] = [*list_within_values(self.samples, split)]
        for value in values or [None]:
            value_config = config.override({"data.split.within_value": value})
            jobs += self._create_jobs(value_config, cross_validate)
        jobs = [
            replace(job, config=replace(job.config, seed_everything=config.seed_everything + seed))
            for seed in (seeds[:1] if config.model.is_solved else seeds)
            for job in jobs
        ]
        return Condition(factors, jobs)

    def _create_jobs(self, config: RunConfig, cross_validate: bool) -> list[Job]:
        """Validate and create one seed's jobs, for at most one value of `data.split.within`."""
        split = config.data.split
        samples = self.get_controlled_samples(config)
        folds: list[str | int | None] = [split.fold]
        inputs: list[object] = [samples.repetition_time, samples.space]
        inputs += [compute_group_ids(samples, split).tolist(), hash_external_files(config)]
        inputs.append(
            compute_covariate_digest(
                samples, resolve_covariate_names(samples, config.data.adjust_for)
            )
        )
        context = [f"in the {split.within} {split.within_value}"] if split.within else []
        with prefix_errors(context):
            selection = select_samples(samples, split)
        inputs += [is_selected.tolist() for is_selected in selection]
        if cross_validate:
            with prefix_errors(context):
                assigned = assign_folds(samples, split)
                folds = np.unique(assigned[(assigned != "") & (samples.labels != "")]).tolist()
                remedy = "Set --data.split.folds."
                if split.within:
                    remedy = (
                        f"Each {split.within} needs at least two {describe_unit(samples, split)}s "
                        "in different folds (--data.split.folds). Add some, or select the other "
                        "subjects with --data.split.subjects."
                    )
                require(folds[1:], f"{samples.source}: fewer than two folds. {remedy}")
                tested_folds = set(assigned[selection.for_testing & (samples.labels != "")])
                folds = [fold for fold in folds if fold in tested_folds]
                require(
                    folds,
                    f"{samples.source}: with {split.selection_options}, no fold has a test "
                    "sample. Select other samples, or set --data.split.folds.",
                )
            inputs.append(assigned.tolist())
        fold_configs = [config.override({"data.split.fold": fold}) for fold in folds]
        for fold, fold_config in zip(folds, fold_configs, strict=True):
            with prefix_errors([*context, f"with the fold {fold} held out"] if fold else context):
                self._validate_plan(samples, fold_config.data)
        digests = samples.fingerprint, hashlib.sha256(repr(inputs).encode()).hexdigest()
        return [Job(fold_config, *digests) for fold_config in fold_configs]

    def _validate_plan(self, samples: SampleSet, data: DataConfig) -> None:
        """Refuse an invalid split or a confound with one message, instead of one per run.

        Conditions that differ only in their model or features share a plan, which is checked once.
        """
        corrections = data.allow_confounds, data.corrects_run_length, data.features.activation
        key = repr(
            (data.split, data.control, data.trains_on_validation, data.adjust_for, corrections)
        )
        if key not in self._validated_plans:
            plan_training(samples, data)
            self._validated_plans.add(key)

    def get_controlled_samples(self, config: RunConfig) -> SampleSet:
        """Return `samples` under the control of `config`."""
        # Only a permutation depends on the split, so noise is generated once for all values.
        control = config.data.control
        if (
            control.kind == "permutation"
            or self._controlled is None
            or self._controlled[0] != control
        ):
            self._controlled = control, apply_control(self.samples, control, config.data.split)
        return self._controlled[1]


@contextmanager
def prefix_errors(clauses: list[str]) -> Iterator[None]:
    """Begin the message of an `InputError` from the block with `clauses`."""
    try:
        yield
    except InputError as error:
        prefix = ", ".join(clauses)
        raise InputError(
            f"{prefix[0].upper()}{prefix[1:]}: {error}" if prefix else error
        ) from error


def hash_external_files(config: RunConfig) -> list[str]:
    """Hash the source files of users' classes, and another run's encoder and region files."""
    modules = {path.rpartition(".")[0] for path in config.user_class_paths}
    files = [Path(sys.modules[module].__file__ or "") for module in sorted(modules)]
    if encoder := config.pretrain.encoder_from:
        files.append(find_encoder_checkpoint(Path(encoder)))
        names = config.pretrain.encoder_regions, config.pretrain.regions
        files += [path for name in names if name and (path := Path(name).expanduser()).is_file()]
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
