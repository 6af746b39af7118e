"""Decide whether an encoder's subject ids name this run's people, and refuse a leak."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from brain_decoding.checkpoints.description import RunDescription
from brain_decoding.core.samples import SampleSet
from brain_decoding.data.config import DataConfig
from brain_decoding.data.identities import SERIAL_ID_PATTERN, IdentitySet
from brain_decoding.data.state import DataState
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.splitting.runs import list_person_ids
from brain_decoding.training.experiment import Experiment

log = logging.getLogger(__name__)


def inherit_seen_subjects(
    experiment: Experiment, path: Path, description: RunDescription, encoder_state: DataState
) -> None:
    """Add the encoder's subjects to those that the run has seen, unless any is a test subject.

    Args:
        experiment: The new run.
        path: The encoder's checkpoint, for messages.
        description: The description of the encoder's run.
        encoder_state: The data state of the encoder's run.
    """
    samples, state = experiment.datamodule.samples, experiment.datamodule.state
    shares_ids = experiment.config.pretrain.shared_subject_ids
    seen, evidence = encoder_state.seen, None
    if shares_ids is None:
        evidence = _find_cohort_evidence(
            samples, experiment.config.data, description, encoder_state
        )
        # The encoder's run may have started from a third cohort, which the evidence is not about.
        seen = [each if evidence else replace(each, shares_ids=None) for each in seen]
        _log_unshared_ids(samples, seen)
    else:
        seen = [replace(each, shares_ids=shares_ids) for each in seen]
    if state.split_by == "subject":
        # The encoder's run may not have known this run's groups.
        groups = experiment.datamodule.split_plan.groups
        is_member = replace(encoder_state, seen=seen).find_seen_samples(samples)
        is_seen = np.isin(groups, groups[is_member])
    else:
        is_seen = np.any([each.contains(samples.digests) for each in seen], axis=0)
    leaked = np.unique(samples.get_column("subject")[is_seen & (state.splits == "test")])
    remedy = "Use that run's `data.split`"
    if shares_ids is not False and state.split_by == "subject":
        remedy = f"Equal ids count as one person, as {evidence}. {remedy}" if evidence else remedy
        remedy += " or, if they are different people, set `pretrain.shared_subject_ids` to false"
    require(
        not len(leaked),
        f"`pretrain.encoder_from` {path}: it has seen this run's test subjects "
        f"({format_truncated_list(leaked)}). {remedy}.",
    )
    state.seen += seen


def _find_cohort_evidence(
    samples: SampleSet, data: DataConfig, description: RunDescription, encoder_state: DataState
) -> str | None:
    """Return a clause that says why both runs appear to be of one cohort, or None."""
    encoder_data = description.config.data
    if data.source and description.is_own_source(data.source):
        return "both runs have one source"
    if (root := _find_dataset_root(data)) and root == _find_dataset_root(encoder_data):
        return "both sources are in one data set directory"
    cohort = [each for each in (*encoder_state.seen, encoder_state.tested) if each.shares_ids]
    if _has_same_serial_ids(samples, cohort):
        return "both sources have the same set of ids"
    if any(each.recognizes_cohort(samples) for each in cohort):
        return "the sources share a scan or a distinctive id"
    return None


def _find_dataset_root(data: DataConfig) -> Path | None:
    """Return the outermost BIDS data set that holds the source, or else the source's directory."""
    if not data.source or data.is_built_in:
        return None
    source = Path(data.absolute_source)
    # The encoder's source may have been deleted.
    directory = source.parent if source.suffix and not source.is_dir() else source
    roots = (
        path.parent if path.name == "derivatives" else path
        for path in (*reversed(directory.parents), directory)
        if path.name == "derivatives" or (path / "dataset_description.json").is_file()
    )
    return next(roots, directory)


def _has_same_serial_ids(samples: SampleSet, cohort: list[IdentitySet]) -> bool:
    """Return whether `cohort` has all ids of `samples`, and no other in their formats.

    Its ids are hashed, so every serial number in those formats is looked up.
    """
    ids = set(list_person_ids(samples).tolist()) - {""}
    matches = filter(None, map(SERIAL_ID_PATTERN.fullmatch, ids))
    formats = {(match["prefix"], len(match["number"])) for match in matches}
    serial_ids = {f"{prefix}{n:0{width}}" for prefix, width in formats for n in range(1000)}
    candidates = np.array(sorted(ids | serial_ids), str)
    is_member = np.any([each.contains(candidates) for each in cohort], axis=0)
    return bool(formats) and set(candidates[is_member].tolist()) == ids


def _log_unshared_ids(samples: SampleSet, seen: list[IdentitySet]) -> None:
    ids = {
        name
        for each in seen
        if each.shares_ids is None
        and (common_ids := each.list_common_ids(samples))
        and not each.recognizes_cohort(samples)
        for name in common_ids
    }
    if ids:
        log.warning(
            "The ids %s also occur in the encoder's data, and count as different people, as they "
            "are serial numbers of apparently unrelated data sets. If they are the same people, "
            "set `pretrain.shared_subject_ids` to true.",
            format_truncated_list(sorted(ids), 3),
        )
