"""The whole Methods text."""

from brain_decoding.core.samples import SampleSet
from brain_decoding.reports.methods.data import describe_data
from brain_decoding.reports.methods.features import describe_features
from brain_decoding.reports.methods.models import describe_model, describe_other_conditions
from brain_decoding.reports.methods.splits import describe_splits
from brain_decoding.reports.methods.statistics import describe_statistics
from brain_decoding.reports.results import ConditionResult


def describe_methods(
    samples: SampleSet, results: list[ConditionResult], comparison_count: int, confound_count: int
) -> str:
    """Return paragraphs on the first condition's data, splits, features, model and statistics.

    Args:
        samples: The samples that all conditions used.
        results: The conditions.
        comparison_count: Number of paired comparisons that were tested.
        confound_count: Number of variables that the confound analysis tested.
    """
    first = results[0]
    paragraphs = (
        describe_data(samples, first),
        describe_splits(samples, first),
        describe_features(samples, first),
        describe_model(samples, first),
        describe_other_conditions(samples, results),
        describe_statistics(first, comparison_count, confound_count),
    )
    return "\n\n".join(filter(None, paragraphs))
