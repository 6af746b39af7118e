"""Cross-validate one model, with the linear baselines and optional negative controls."""

import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from brain_decoding.config import RunConfig
from brain_decoding.data.acquisition.variables import are_blocks
from brain_decoding.data.feature_resolution import explain_missing_connectivity
from brain_decoding.errors import InputError, require
from brain_decoding.evaluation.block_order import analyze_block_orders
from brain_decoding.parsing.config_files import SHIPPED_CONFIGS
from brain_decoding.parsing.diagnostics import get_user_message
from brain_decoding.reports.across_orders import format_across_order_name
from brain_decoding.reports.cross_decoding import CrossDecodingMatrix, add_cross_decoding
from brain_decoding.reports.page import Report
from brain_decoding.reports.permutation import PermutationTest, add_permutation_test
from brain_decoding.reports.results import ConditionResult
from brain_decoding.splitting.selection import exclude_unselected
from brain_decoding.studies.cluster_config import ClusterConfig
from brain_decoding.studies.config import StudyConfig, require_minima
from brain_decoding.studies.cross_decoding import CrossDecodingPlan
from brain_decoding.studies.designs import Comparison
from brain_decoding.studies.permutation import can_reuse_features, run_ridge_test, summarize_refits
from brain_decoding.studies.plan import Condition
from brain_decoding.studies.runner import SOURCE_KEYS

log = logging.getLogger(__name__)

CONNECTIVITY_BASELINES = {
    "Pearson linear baseline": ("linear", "fisher_z"),
    "tangent linear baseline": ("linear", "tangent"),
}
REGRESSION_BASELINES = {"CPM baseline": ("cpm", "fisher_z")}
"""Of connectivity, in addition."""
ACTIVATION_BASELINES = {"activation linear baseline": ("linear_activation", "pearson")}
MAX_BASELINE_VALUE_COUNT = 2**27
"""Blocks times connections. Past it, a connectivity baseline takes far longer than the model."""
SHARED_DATA_KEYS = (*SOURCE_KEYS, "control", "split", "allow_confounds", "adjust_for")
"""The `data` options that the baselines take from the model."""


@dataclass(frozen=True)
class CrossvalOptions:
    """Options of `crossval`. `--data.split.folds` sets the folds; every option of `fit` applies.

    Args:
        seeds: Number of training seeds.
        baselines: Also run linear baselines on the same folds: of Pearson and tangent connectivity,
            if the samples give it, and of the activation of blocks, trials, maps or voxels. A
            measurement also gets connectome-based predictive modelling (CPM).
        across_orders: If block order predicts the label in a task with several orders, also test
            the model on orders that it was not trained on.
        noise_control: Also run the model on white noise with the same run lengths.
        acquisition_control: Also run it on noise that was acquired and denoised like each run.
        permutations: Number of label permutations for a permutation test. For a linear model or
            `recommended`, each refits only a ridge regression on the model's features.
        refit_permutations: Repeat the whole cross-validation for each permutation, as for networks.
        cross_decode: A column, such as task or session. Also train on each of its values, and test
            on each.
        workers: Concurrent runs. null: one per GPU, or else about one per core; on SLURM, 256.
        cluster: Where the runs execute.
    """

    seeds: int = 1
    baselines: bool = True
    across_orders: bool = True
    noise_control: bool = False
    acquisition_control: bool = False
    permutations: int = 0
    refit_permutations: bool = False
    cross_decode: str | None = None
    workers: int | None = None
    cluster: ClusterConfig = field(default_factory=ClusterConfig)

    def __post_init__(self) -> None:
        require_minima(self, "--", seeds=1, permutations=0, workers=1)
        require(
            self.permutations or not self.refit_permutations,
            "--refit_permutations is true, but --permutations is 0. Give a number, such as 99.",
        )


class CrossValidation(Comparison):
    """The design of `crossval`. The first condition is the model, which is called `name`."""

    def __init__(self, name: str, options: CrossvalOptions, run_args: list[str]) -> None:
        self.name, self.options = name, options
        self._warnings: list[str] = []
        self._cross_decoding: CrossDecodingPlan | None = None
        self._matrix: CrossDecodingMatrix | None = None
        self._permutation_test: PermutationTest | None = None
        title = f"Cross-validation of {name}"
        study = StudyConfig(
            title, seeds=options.seeds, workers=options.workers, cluster=options.cluster
        )
        super().__init__(study, run_args)

    def plan_conditions(self) -> Iterator[Condition]:
        config, seeds = self.parse_config(), range(self.options.seeds)
        create_condition = self.planner.create_condition
        yield (model := create_condition({"model": self.name}, config, seeds))
        if self._needs_across_orders(config):
            yield from self._plan_across_orders(config, seeds)
        data = {k: v for k, v in asdict(config.data).items() if k in SHARED_DATA_KEYS}
        if config.data.window != "auto":
            data["window"] = config.data.window
        baselines = self._select_baselines(config) if self.options.baselines else {}
        for name, (config_name, connectivity) in baselines.items():
            args = [
                f"--config={SHIPPED_CONFIGS / config_name}.yaml",
                f"--config={json.dumps({'data': data, 'seed_everything': config.seed_everything})}",
                f"--trainer.accelerator={config.trainer['accelerator']}",
                f"--data.features.connectivity={connectivity}",
            ]
            baseline = create_condition({"model": name}, self.planner.parse_config(args), seeds)
            if baseline.jobs[0].key != model.jobs[0].key:
                yield baseline
        if self.options.noise_control:
            noise = config.override({"data.control.kind": "noise"})
            yield create_condition({"model": f"{self.name} on noise"}, noise, range(1))
        if self.options.acquisition_control:
            control = config.override({"data.control.kind": "acquisition"})
            name = f"{self.name} on acquisition alone"
            yield create_condition({"model": name}, control, range(1))
        if column := self.options.cross_decode:
            self._cross_decoding = CrossDecodingPlan(self.planner, config, column, seeds)
            yield from self._cross_decoding.conditions.values()
        if self.options.permutations and self._refits_model(config):
            yield from self._plan_refits(config)

    def analyze_results(self, results: list[ConditionResult], root: Path) -> dict[str, Any]:
        if (model := self.find_primary_result(results)) is None:
            return {}
        if permuted := [result for result in results if "permutation" in result.factors]:
            self._permutation_test = summarize_refits(model, permuted, self.planner.samples)
        elif (count := self.options.permutations) and not self._refits_model(model.config):
            log.info("Refitting ridge regression for %d permutations.", count)
            jobs = self.conditions[0].jobs
            self._permutation_test = run_ridge_test(jobs, root, self.planner, count)
        fields = {}
        if self._permutation_test:
            fields["permutation_test"] = self._permutation_test.to_dict()
        if self._cross_decoding:
            self._matrix = self._cross_decoding.score_matrix(results)
            fields["cross_decoding"] = self._matrix.to_dict(model.is_regression)
        return fields

    def create_report(self, results: list[ConditionResult]) -> Report:
        report = super().create_report([r for r in results if "model" in r.factors] or results)
        report.warnings += self._warnings
        if self._matrix:
            add_cross_decoding(report, self._matrix, results[0])
        if self._permutation_test:
            add_permutation_test(report, self._permutation_test, results[0])
        return report

    def find_primary_result(self, results: list[ConditionResult]) -> ConditionResult | None:
        return results[0] if results[0].factors == self.conditions[0].factors else None

    def _select_baselines(self, config: RunConfig) -> dict[str, tuple[str, str]]:
        """Return each baseline's config and connectivity measure, by its name."""
        samples, window = self.planner.samples, config.data.window
        indices = np.flatnonzero(samples.labels != "")
        length = window if isinstance(window, int) else int(np.median(samples.lengths[indices]))
        if explain_missing_connectivity(samples, length if samples.kind == "series" else None):
            return ACTIVATION_BASELINES
        baselines = CONNECTIVITY_BASELINES | (REGRESSION_BASELINES if samples.is_regression else {})
        if not are_blocks(samples, indices):
            return baselines
        if len(indices) * samples.space.size**2 // 2 > MAX_BASELINE_VALUE_COUNT:
            log.info(
                "The samples are too many for the connectivity baselines, so those are omitted."
            )
            return ACTIVATION_BASELINES
        return baselines | ACTIVATION_BASELINES

    def _refits_model(self, config: RunConfig) -> bool:
        return self.options.refit_permutations or not can_reuse_features(config)

    def _plan_refits(self, config: RunConfig) -> Iterator[Condition]:
        require(
            not config.data.control.kind,
            "--permutations repeats the cross-validation as a control of its own, which cannot be "
            f"combined with --data.control.kind {config.data.control.kind}. Omit one of them.",
        )
        for seed in range(self.options.permutations):
            permuted = config.override({"data.control": {"kind": "permutation", "seed": seed}})
            yield self.planner.create_condition({"permutation": str(seed)}, permuted, range(1))

    def _needs_across_orders(self, config: RunConfig) -> bool:
        split = config.data.split
        is_transfer = split.train_on != split.test_on or split.held_out_order is not None
        if not self.options.across_orders or is_transfer or config.data.control.kind:
            return False
        designs = analyze_block_orders(exclude_unselected(self.planner.samples, split), split)
        return any(design.has_several_orders and design.predicts_label for design in designs)

    def _plan_across_orders(self, config: RunConfig, seeds: range) -> Iterator[Condition]:
        """Yield one condition that holds out each order set in turn, if its splits are valid."""
        jobs = []
        try:
            for set_id in (0, 1):
                held_out = config.override({"data.split.held_out_order": set_id})
                jobs += self.planner.create_condition({}, held_out, seeds).jobs
        except InputError as error:  # the usual score does not depend on this one
            self._warnings.append(f"There is no score across orders. {get_user_message(error)}")
            return
        yield Condition({"model": format_across_order_name(self.name)}, jobs)
