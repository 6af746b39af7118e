"""Plan a run's splits together with its corrections, before anything expensive is fitted."""

from dataclasses import dataclass

import numpy as np

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import SplitPlan
from brain_decoding.data.acquisition.association import TrainingLabels
from brain_decoding.data.acquisition.balancing import (
    find_unbalanced_initial_samples,
    find_unbalanced_samples,
)
from brain_decoding.data.acquisition.block_timing import fit_block_timing
from brain_decoding.data.acquisition.fitting import fit_matcher, has_length_association
from brain_decoding.data.acquisition.matcher import AcquisitionMatcher
from brain_decoding.data.acquisition.variables import is_site_column, parse_allowed_confounds
from brain_decoding.data.config import DataConfig
from brain_decoding.data.covariates.design import fit_covariates
from brain_decoding.data.windows import has_length_confound
from brain_decoding.errors import require
from brain_decoding.readers.denoising import FILTERED
from brain_decoding.readers.tables import find_column
from brain_decoding.splitting.groups import list_held_out_columns, resolve_group_column
from brain_decoding.splitting.splits import create_split_plan


@dataclass(frozen=True)
class TrainingPlan:
    """A run's splits and corrections.

    Attributes:
        split_plan: The splits, in which the samples that balancing excluded are unused.
        matcher: Corrects the acquisition variables that can be matched.
        excluded_counts: The number of excluded samples for each balanced variable.
        is_refitted: Whether each sample is of the validation set, and yet trains, (samples,).
    """

    split_plan: SplitPlan
    matcher: AcquisitionMatcher
    excluded_counts: dict[str, int]
    is_refitted: np.ndarray


def plan_training(samples: SampleSet, config: DataConfig) -> TrainingPlan:
    """Split the samples, and decide how to correct each acquisition confound or refuse it."""
    plan, counts = create_split_plan(samples, config.split), {}
    is_refitted = (plan.splits == "val") & config.trains_on_validation
    plan = SplitPlan(np.where(is_refitted, "train", plan.splits), plan.groups)
    allowed = parse_allowed_confounds(samples, config.allow_confounds)
    allowed += list_held_out_columns(samples, config.split)
    group_column = resolve_group_column(samples, config.split).name
    for covariate in fit_covariates(samples, config.adjust_for, plan.get_indices("train")):
        covariate.require_values(samples, np.flatnonzero(plan.splits != "unused"))
        require(
            covariate.name != group_column or is_site_column(covariate.name),
            f"`data.adjust_for` includes {covariate.name}, which defines the groups, so no test "
            "sample has a value that training saw. Omit it.",
        )
        allowed.append(covariate.name)
    allowed += filter(
        None, [config.read.label and find_column(samples.metadata, config.read.label)]
    )
    for find_excluded in (find_unbalanced_initial_samples, find_unbalanced_samples):
        training = TrainingLabels.from_plan(samples, plan)
        for name, excluded in find_excluded(samples, training, allowed).items():
            is_excluded, counts[name] = np.isin(np.arange(len(samples)), excluded), len(excluded)
            plan = SplitPlan(np.where(is_excluded, "unused", plan.splits), plan.groups)
    training = TrainingLabels.from_plan(samples, plan)
    matcher = fit_matcher(samples, training, allowed, config.corrects_run_length)
    if config.features.activation and "block_timing" not in allowed:
        matcher = fit_block_timing(matcher, samples, training)
    return TrainingPlan(plan, matcher, counts, is_refitted)


def needs_nuisance_directions(
    samples: SampleSet, plan: SplitPlan, matcher: AcquisitionMatcher
) -> bool:
    """Return whether run length differs by class, and denoising again cannot match that.

    A pipeline's regressors are unknown, and a filter's edge effects remain in any segment.
    """
    training = TrainingLabels.from_plan(samples, plan)
    runs = list(map(samples.get_run, training.indices))
    if samples.kind != "series" or all(
        run.confounds is not None and FILTERED not in run.steps for run in runs
    ):
        return False
    lengths = np.array([run.length for run in runs])
    return has_length_confound(lengths, training.labels) or has_length_association(
        matcher, samples, training
    )
