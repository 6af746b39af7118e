"""Run a cross-validation or a study, and write its results."""

from collections import Counter
from pathlib import Path

import pandas as pd

from brain_decoding.checkpoints.description import FORMAT_VERSION
from brain_decoding.checkpoints.run_directory import STUDY_MARKER, is_study_directory
from brain_decoding.errors import InputError
from brain_decoding.evaluation.prediction_files import (
    compute_prediction_metrics,
    join_metadata,
    write_predictions,
)
from brain_decoding.evaluation.within import WithinScores
from brain_decoding.reports.output_protection import OutputDirectory
from brain_decoding.reports.page import METHODS_FILES, Report, Section
from brain_decoding.reports.results import ConditionResult, format_factors
from brain_decoding.storage.files import write_text
from brain_decoding.storage.locks import lock_directory
from brain_decoding.storage.tables import write_table
from brain_decoding.studies.cluster import cancel_orphaned_jobs, require_cluster
from brain_decoding.studies.config import StudyConfig
from brain_decoding.studies.crossval import CrossValidation, CrossvalOptions
from brain_decoding.studies.designs import Comparison, Search
from brain_decoding.studies.nested_search import NestedSearch
from brain_decoding.studies.plan import Condition
from brain_decoding.studies.runner import run_jobs
from brain_decoding.studies.subgroups import Subgroups

DESIGNS = {"compare": Comparison, "search": Search, "subgroups": Subgroups, "optuna": NestedSearch}
POOLED_FILES = ("predictions.csv", "metrics.json")
ALL_PREDICTIONS_FILE = "tables/all_predictions.csv"


def run_crossval(
    name: str, options: CrossvalOptions, run_args: list[str], output: Path
) -> tuple[Report, int]:
    """Cross-validate the model that `run_args` describe, as `name`. See `run_study`."""
    return run_study(CrossValidation(name, options, run_args), output)


def create_design(config: StudyConfig, run_args: list[str]) -> Comparison:
    """Plan and validate a study. `run_args` are options of `fit` that apply to every run."""
    return DESIGNS[config.design](config, run_args)


def run_study(design: Comparison, output: Path) -> tuple[Report, int]:
    """Run the unfinished jobs of `design`, and write the results to the directory `output`.

    Returns:
        The report, and the number of runs that failed.
    """
    require_cluster(design.study.cluster, output)
    _open_output_directory(output)  # a refused directory gets no lock file
    with lock_directory(output):
        cancel_orphaned_jobs(design.study.cluster, output)
        return _run_locked_study(design, output)


def _run_locked_study(design: Comparison, output: Path) -> tuple[Report, int]:
    directory = _open_output_directory(output)
    directory.write_marker(format=FORMAT_VERSION)
    design.resolve_conditions(output)
    conditions = design.conditions
    jobs = [job for condition in conditions for job in condition.jobs]
    failures = run_jobs(jobs, output, design.study, design.fixes_threads)
    results = [
        result for c in conditions if (result := c.read_result(output, design.planner.samples))
    ]
    if not results:
        cause, count = Counter(failures.values()).most_common(1)[0]
        raise InputError(f"No condition could be finished. {count} run(s) failed with: {cause}")
    fields = design.analyze_results(results, output)
    report, primary = design.create_report(results), design.find_primary_result(results)
    if failures:
        _add_failures(report, conditions, failures)
    names = {*report.list_files(), ALL_PREDICTIONS_FILE, *(POOLED_FILES if primary else ())}
    extra_files = design.format_extra_files()
    with directory.replace_outputs({*names, *extra_files}, format=FORMAT_VERSION):
        if primary:  # only its first seed: averaging seeds' probabilities would score an ensemble
            metric = primary.predictions[0].target_spec.primary_metric
            scores = [compute_prediction_metrics(seed).get(metric) for seed in primary.predictions]
            fields |= {"seed": primary.seeds[0], f"{metric}_by_seed": scores}
            if within := primary.protocol.within:
                first_seed = {v: r.predictions[:1] for v, r in primary.by_within_value.items()}
                fields["within"] = WithinScores.compute(within, first_seed).to_dict()
            write_predictions(primary.predictions[0], output / "predictions.csv", **fields)
        for name, text in extra_files.items():
            write_text(output / name, text)
        report.write(output)
        write_table(output / ALL_PREDICTIONS_FILE, _tabulate_predictions(results))
    return report, len(failures)


def _open_output_directory(output: Path) -> OutputDirectory:
    """Refuse a directory that holds other results, before any training."""
    names = ["report.html", *METHODS_FILES, *POOLED_FILES]
    remedy = (
        f"Move it, {', '.join(names)}, tables/ and figures/ out of {output}, and repeat the "
        "command. Finished runs are reused."
    )
    directory = OutputDirectory(output, STUDY_MARKER, remedy)
    directory.require_available(
        names if is_study_directory(output) else [*names, "tables", "figures"]
    )
    return directory


def _add_failures(report: Report, conditions: list[Condition], failures: dict[str, str]) -> None:
    table = pd.DataFrame(
        {
            "condition": format_factors(condition.factors),
            "seed": job.config.seed_everything,
            **({"within": value} if (value := job.config.data.split.within_value) else {}),
            "fold": job.config.data.split.fold,
            "cause": failures[job.key],
        }
        for condition in conditions
        for job in condition.jobs
        if job.key in failures
    )
    report.warnings.append(
        f"{len(failures)} run(s) failed, and their conditions are omitted. The first cause: "
        f"{table['cause'][0]}"
    )
    report.sections.insert(0, Section("Failed runs", tables={"failures": table}))


def _tabulate_predictions(results: list[ConditionResult]) -> pd.DataFrame:
    """Return every run's predictions, with the current manifest's covariates."""
    tables = []
    for result in results:
        for run in result.runs:
            predictions = run.predictions
            header = {"condition": result.name, "seed": run.seed, "held_out_fold": run.fold}
            header |= {"within": run.within_value} if run.within_value else {}
            header |= {"held_out_order": run.held_out_order} if run.held_out_order else {}
            header |= {"data": str(result.source), "protocol": str(predictions.provenance.protocol)}
            outputs = predictions.target_spec.tabulate_outputs(predictions.outputs)
            outputs.insert(0, "label", predictions.metadata["label"].to_numpy())
            metadata = predictions.metadata.drop(columns=list(header), errors="ignore")
            table = join_metadata(metadata, outputs)
            tables.append(pd.DataFrame(header, table.index).join(table))
    return pd.concat(tables, ignore_index=True)
