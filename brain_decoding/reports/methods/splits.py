"""The paragraph on how the samples were split, with the sizes from each run's split.csv."""

import numpy as np

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import RUN_COLUMN
from brain_decoding.errors import format_count
from brain_decoding.reports.methods.phrases import format_range, join_phrases, join_sentences
from brain_decoding.reports.references import cite
from brain_decoding.reports.results import ConditionResult
from brain_decoding.splitting.folds import resolve_folds
from brain_decoding.splitting.groups import compute_group_names
from brain_decoding.splitting.runs import get_group_values


def describe_splits(samples: SampleSet, result: ConditionResult) -> str:
    """Describe the test sets, and how many samples and groups each model used for what."""
    has_folds = result.config.data.split.fold is not None
    selection = result.protocol.describe_selection()
    verb = "" if result.protocol.train_on or result.protocol.test_on else "tested "
    return join_sentences(
        _describe_within(samples, result),
        (_describe_folds if has_folds else _describe_single_split)(samples, result),
        f"Models were {verb}{selection}." if selection else "",
        _describe_sizes(samples, result),
        _describe_subject_overlap(samples, result),
    )


def _describe_within(samples: SampleSet, result: ConditionResult) -> str:
    if not (within := result.protocol.within):
        return ""
    text = f"Each model was trained and tested on the samples of one {within}."
    has_runs = any(get_group_values(samples, result.protocol.group_column))
    if result.protocol.divides_subjects and not has_runs:
        text += " Each file was taken to be one run."
    return text


def _describe_random_draw(result: ConditionResult) -> str:
    strata = "quantiles of the label" if result.is_regression else "class"
    return f"at random, stratified by {strata}, with seed {result.config.data.split.seed}"


def _describe_single_split(samples: SampleSet, result: ConditionResult) -> str:
    if result.protocol.split_by == "benchmark":
        return f"The samples were split as in the NeuroGraph benchmark {cite('said2023')}."
    text = f"The data were split once, by {result.split_unit}"
    if "test" in samples.get_column("split"):
        return f"{text}, with the test set that the source specified."
    return f"{text} ({_describe_random_draw(result)})."


def _describe_folds(samples: SampleSet, result: ConditionResult) -> str:
    parts, protocol = result.by_within_value.values(), result.protocol
    counts = [len({run.fold for run in part.runs}) for part in parts]
    text = format_range(counts, "held-out fold")
    text += f" per {protocol.within}" if result.has_several_values else ""
    definitions = set()
    for split in (part.config.data.split for part in parts):
        folds = resolve_folds(samples, split)
        if protocol.divides_subjects and folds == RUN_COLUMN:
            definitions.add("leave-one-run-out" if min(counts) > 1 else "a run")
        elif isinstance(folds, str):
            definitions.add(f"defined by the column {folds}")
        elif protocol.divides_subjects and not (split.folds or result.is_regression):
            definitions.add("the runs of each class were distributed over the folds in order")
        else:
            total = f"of {folds}, " if max(counts) < folds else ""
            definitions.add(f"{total}drawn {_describe_random_draw(result)}")
    return (
        f"We tested on {text} ({'; or '.join(sorted(definitions))}), split by {result.split_unit}."
    )


def _describe_sizes(samples: SampleSet, result: ConditionResult) -> str:
    groups, runs = compute_group_names(samples, result.protocol.grouping), result.runs

    def format_sizes(masks: list[np.ndarray]) -> str:
        if not np.any(masks):
            return ""
        text = format_range((mask.sum() for mask in masks), "sample")
        if result.split_unit == "sample":
            return text
        units = format_range((len(set(groups[mask])) for mask in masks), result.split_unit)
        return units if len(set(groups)) == len(groups) else f"{text} of {units}"

    training = format_sizes([run.is_training_sample for run in runs])
    validation, test, unlabelled = (
        format_sizes([run.splits == name for run in runs]) for name in ("val", "test", "pretrain")
    )
    is_refitted = any(run.training.is_refitted for run in runs)
    clauses = [
        f"trained on {training}",
        f"validated on {validation}" if validation and not is_refitted else "",
        f"tested on {test}",
    ]
    split = result.config.data.split
    sentences = [f"{'Each' if runs[1:] else 'The'} model was {join_phrases(clauses)}."]
    if is_refitted:
        sentences.append(
            f"Of the training set, {validation} were also scored out of fold, as validation."
        )
    if validation and split.fold is not None and split.val_from_fold:
        sentences.append("The validation set was taken from the held-out fold, and was not tested.")
    if unlabelled:
        sentences.append(
            f"Another {unlabelled}, whose labels were "
            f"{'withheld or missing' if split.label_share < 1 else 'missing'}, were available only "
            "to steps that need no labels."
        )
    return join_sentences(*sentences)


def _describe_subject_overlap(samples: SampleSet, result: ConditionResult) -> str:
    if result.protocol.split_by == "subject":
        return ""
    if not all(samples.get_column("subject")):
        return "Subjects were not held out, as they were not all known."
    subjects, seen, tested = compute_group_names(samples), set(), set()
    for run in result.runs:
        tested |= (own := set(subjects[run.splits == "test"]))
        seen |= own & set(subjects[run.is_training_sample])
    return (
        f"Subjects were not held out: {len(seen)} of the "
        f"{format_count(len(tested), 'test subject')} also had samples in the training set."
    )
