"""The values of `data.split.within`, each of which gets models of its own."""

import numpy as np

from brain_decoding.core.samples import SampleSet
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.groups import (
    find_included_samples,
    get_within_values,
    resolve_group_column,
)


def list_within_values(samples: SampleSet, config: SplitConfig) -> list[str]:
    """Return the values that have labelled samples; none if `config.within` is not set."""
    if (column := resolve_group_column(samples, config).within) is None:
        return []
    indices = np.flatnonzero(find_included_samples(samples, config) & (samples.labels != ""))
    values = get_within_values(samples, column)[indices]
    names = format_truncated_list(map(samples.get_name, indices[values == ""][:3]))
    require(
        not names,
        f"{samples.source}: `data.split.within` is {column}, but no {column} is known for {names}. "
        f"Give every labelled row a '{column}'.",
    )
    return np.unique(values).tolist()


def require_one_within_value(samples: SampleSet, config: SplitConfig) -> None:
    """Refuse to train one model on several values."""
    values = list_within_values(samples, config)
    option = "subjects" if config.within == "subject" else "within_value"
    example = f"[{values[0]}]" if values and option == "subjects" else "".join(values[:1])
    require(
        len(values) < 2,
        f"`data.split.within` {config.within} needs one model for each of "
        f"{format_truncated_list(values)}. Use crossval for all of them, or select one, as with "
        f"`data.split.{option}` {example}.",
    )


def require_shared_classes(samples: SampleSet, config: SplitConfig) -> None:
    """Refuse values that lack a class: their scores would be those of an easier problem."""
    if (column := resolve_group_column(samples, config).within) is None or samples.is_regression:
        return
    is_used = find_included_samples(samples, config) & (samples.labels != "")
    values, labels = get_within_values(samples, column)[is_used], samples.labels[is_used]
    incomplete = [
        f"{value} ({format_truncated_list(missing, 3)})"
        for value in np.unique(values)
        if len(missing := np.setdiff1d(labels, labels[values == value]))
    ]
    require(
        not incomplete,
        f"{samples.source}: each {column} needs every class, but some are missing for "
        f"{format_truncated_list(incomplete, 3)}. Remove those classes, or select the other "
        "subjects with `data.split.subjects`.",
    )
