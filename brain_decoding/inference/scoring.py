"""Select the samples that validate, test and predict score, and create their `Predictions`."""

import logging
from dataclasses import replace

import numpy as np

from brain_decoding.core.predictions import NOVELTY_NOTE, SHORT_NOTE, Predictions
from brain_decoding.core.provenance import Provenance
from brain_decoding.core.samples import SampleSet
from brain_decoding.errors import format_count, format_truncated_list, require
from brain_decoding.inference.predictor import Predictor
from brain_decoding.splitting.groups import compute_group_names
from brain_decoding.splitting.runs import get_group_values

log = logging.getLogger(__name__)


def predict_held_out(predictor: Predictor, samples: SampleSet, split: str) -> Predictions:
    """Score the run's own val or test `split` or, of other aligned samples, unseen groups."""
    state, column = predictor.state, predictor.state.group_column
    unit = column.smallest_unit
    if state.is_own_data(samples):
        require(
            split in state.splits,
            f"{predictor.path}: its run has no {split} samples (`data.split.{split}` 0). Set "
            f"`data.source` to other {unit}s, or estimate the accuracy with crossval.",
        )
        is_selected = state.splits == split
        if split == "test" and state.split_by == "subject" and not column.within:
            # Runs of format 1 did not recognise one person under two ids.
            is_selected &= ~state.find_seen_samples(samples)
            require(
                is_selected.any(),
                f"{predictor.path}: every test {unit} is a training {unit} under another id. "
                "Train again, which keeps them in one split.",
            )
            if count := (state.splits == split).sum() - is_selected.sum():
                log.warning("Excluded %d test samples of training %ss with two ids.", count, unit)
        return _create_predictions(predictor, samples, is_selected, split)
    spec, labels, splits = state.target_spec, samples.labels, samples.get_column("split")
    is_own_validation = np.isin(samples.digests, state.digests[state.splits == "val"])
    scores_own_validation = split == "val" and is_own_validation.any()
    is_selected = (splits == split) if split in splits else (splits != "unused")
    is_selected = (is_own_validation if scores_own_validation else is_selected) & (labels != "")
    require(
        is_selected.any(), f"{samples.source}: no sample has a label. Add labels, or use predict."
    )
    is_seen = state.find_seen_samples(samples) & (not scores_own_validation)
    if split == "val" and not scores_own_validation:
        # Never the run's test subjects, however their scans were read: people tune on this score.
        is_selected &= ~state.tested.match_samples(samples, column)
        require(
            (is_selected & ~is_seen).any(),
            f"{samples.source}: found none of the run's validation samples, and only {unit}s that "
            f"it was trained or tested on. Pass the run's unchanged data, or other {unit}s.",
        )
    is_outside = is_selected & state.find_outside_samples(samples)
    if is_outside.any() and (is_selected & ~is_outside).any():  # one score must not mix the two
        log.warning(
            "Excluded %d samples from outside the model's %s.", is_outside.sum(), column.within
        )
        is_selected &= ~is_outside
    unknown = sorted(set(labels[is_selected & ~spec.is_known(spec.encode(labels))]))
    known = "numbers" if spec.is_regression else format_truncated_list(spec.classes, 10)
    require(
        not unknown,
        f"{samples.source}: the model does not know the label {format_truncated_list(unknown)}, "
        f"only {known}. Rename or remove those rows, or use predict.",
    )
    distinct = "runs" if column.divides_subjects else "people"
    require(
        (is_selected & ~is_seen).any(),
        f"{samples.source}: the model was trained on all of these {unit}s, as their ids or scans "
        f"match. Score other {unit}s, give different {distinct} different ids, or use predict.",
    )
    if excluded_count := int((is_selected & is_seen).sum()):
        log.warning(
            "Excluded %d samples of %ss that the model was trained on.", excluded_count, unit
        )
    name = split if scores_own_validation else "new source"
    return _create_predictions(predictor, samples, is_selected & ~is_seen, name, excluded_count)


def predict_for_explanation(predictor: Predictor, samples: SampleSet) -> Predictions:
    """Score the held-out samples or, if a final model has seen every subject, the training set."""
    state, spec = predictor.state, predictor.state.target_spec
    is_selected = spec.is_known(spec.encode(samples.labels))
    if samples.fingerprint == state.fingerprint:
        is_selected &= np.isin(state.splits, ["train", "val"])
    is_all_seen = is_selected.any() and state.find_seen_samples(samples)[is_selected].all()
    if state.has_test_set or not is_all_seen:
        return predict_held_out(predictor, samples, "test")
    return _create_predictions(predictor, samples, is_selected, "train")


def predict_all(predictor: Predictor, samples: SampleSet) -> Predictions:
    """Score every aligned sample, and mark those whose groups were seen in training."""
    predictions = _create_predictions(predictor, samples, np.ones(len(samples), bool), "all rows")
    is_seen, provenance = predictor.state.find_seen_samples(samples), predictions.provenance
    protocol = replace(provenance.protocol, seen_count=int(is_seen.sum()))
    return replace(predictions, is_seen=is_seen, provenance=replace(provenance, protocol=protocol))


def warn_of_short_samples(predictor: Predictor, lengths: np.ndarray, hint: str = "") -> np.ndarray:
    """Log a warning about samples shorter than the window, and return each one's note or ""."""
    window = predictor.state.window
    is_short = (predictor.min_length <= lengths) & (lengths < (window or 0))
    note = f"{SHORT_NOTE} of {window} frames"
    if is_short.any():
        log.warning("%d samples are %s%s.", is_short.sum(), note, hint)
    return np.where(is_short, note, "")


def warn_of_novel_samples(
    predictor: Predictor, samples: SampleSet, indices: np.ndarray
) -> np.ndarray:
    """Log a warning about samples unlike the training data, and return each one's note or ""."""
    detector = predictor.state.novelty
    if detector is None:
        return np.full(len(indices), "")
    is_novel = detector.find_novel_samples(samples, indices)
    if is_novel.any():
        log.warning(
            "The connectivity of %d of %s is %s, so the predictions are unreliable: %s. Check "
            "the atlas, the order of the regions and the preprocessing.",
            is_novel.sum(),
            format_count(len(indices), "sample"),
            NOVELTY_NOTE,
            format_truncated_list(map(samples.get_name, indices[is_novel]), 3),
        )
    return np.where(is_novel, NOVELTY_NOTE, "")


def warn_of_unseen_categories(
    predictor: Predictor, samples: SampleSet, indices: np.ndarray
) -> list[np.ndarray]:
    """Log a warning about each covariate's new categories; return each sample's note or ""."""
    notes = []
    for covariate in predictor.state.covariates.covariates if predictor.state.covariates else ():
        if (is_unseen := covariate.find_unseen(samples)[indices]).any():
            note = f"{covariate.name} not seen in training, so its effect is not removed"
            log.warning("%s: %s.", format_count(is_unseen.sum(), "sample"), note)
            notes.append(np.where(is_unseen, note, ""))
    return notes


def _create_predictions(
    predictor: Predictor,
    samples: SampleSet,
    is_selected: np.ndarray,
    split: str,
    excluded_count: int | None = None,
) -> Predictions:
    state, indices = predictor.state, np.flatnonzero(is_selected)
    targets = state.target_spec.encode(labels := samples.labels[indices])
    if unknown := sorted(set(labels[~state.target_spec.is_known(targets)]) - {""}):
        names = format_truncated_list(unknown)
        log.warning("The metrics exclude labels that the model lacks: %s", names)
    if split == "val" and state.is_refitted:
        logits = state.get_validation_logits(samples.digests[indices])
        outputs = state.target_spec.compute_outputs(logits.double())
    else:
        outputs = predictor.predict_outputs(samples, indices)
    note_columns = [
        *([] if samples.notes is None else [samples.notes[indices]]),
        warn_of_short_samples(predictor, samples.lengths[indices], "; see the note column"),
        warn_of_novel_samples(predictor, samples, indices),
        *warn_of_unseen_categories(predictor, samples, indices),
    ]
    notes = np.array(["; ".join(filter(None, row)) for row in zip(*note_columns, strict=True)])
    has_ids = bool(samples.get_column("subject")[indices].all())
    protocol = replace(state.protocol, has_subject_ids=has_ids, is_training_set=split == "train")
    if split != "test":  # other samples are scored regardless of `data.split.test_on`
        protocol = replace(protocol, test_on=None, is_across_orders=False)
    outside_count = int(state.find_outside_samples(samples)[indices].sum())
    protocol, column = replace(protocol, outside_count=outside_count), state.group_column
    unit = column.smallest_unit
    if column.name != unit and not any(get_group_values(samples, column.name)):
        protocol = replace(protocol, group_column=unit)
        if any(labels):
            log.warning(
                "%s has no %s column, so only %ss are known to be held out. Add it to exclude "
                "the model's training groups.",
                samples.source,
                column.name,
                unit,
            )
    training_source = samples.source if samples.fingerprint == state.fingerprint else state.source
    provenance = Provenance(
        samples.source, training_source, protocol, split, str(predictor.path), excluded_count
    )
    return Predictions(
        metadata=samples.metadata.iloc[indices],
        outputs=outputs,
        targets=targets,
        groups=compute_group_names(samples, state.group_column)[indices],
        target_spec=state.target_spec,
        provenance=provenance,
        notes=notes,
        is_seen=np.zeros(len(indices), bool),
    )
