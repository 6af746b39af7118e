"""The acquisition variables' names, and the refusal of one that cannot be corrected."""

import math
import re

import numpy as np

from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers.denoising import DENOISING_STEPS
from brain_decoding.readers.options import split_option_list
from brain_decoding.readers.tables import is_missing, normalize_column_name

MATCHED_VARIABLES = (
    "repetition_time",
    "censoring",
    "missing_regions",
    "run_start",
    "block_order",
    "block_timing",
)
MAX_BLOCK_FRACTION = 0.8
"""Of its run. A longer sample is a whole run, perhaps without its first frames."""
INITIAL_FRAME_COUNT = 10
TRANSIENT_FRAME_COUNT, TRANSIENT_SECONDS = 20, 15
"""Filter edges and the response to the scanner's onset last about this long in ABIDE."""
SITE_COLUMN = re.compile(
    r"(.*_)?(site|scanner|cent(er|re)|manufacturer|coil)(_?(id|name|code|model))?"
)
SEQUENCE_COLUMNS = ("acq", "direction")
"""Other columns may be causes or aliases of the label, so they are analysed but not balanced."""


def list_categories(samples: SampleSet) -> dict[str, np.ndarray]:
    """Return each categorical acquisition variable by name, as text, (samples,)."""
    steps = [
        " + ".join(step for step in run.steps if step in DENOISING_STEPS) for run in samples.runs
    ]
    categories = {"denoising": np.array(steps)[samples.views[:, 0]]}
    for name in samples.metadata:
        if is_site_column(name) or normalize_column_name(name) in SEQUENCE_COLUMNS:
            is_unknown = is_missing(samples.metadata[name])
            categories[name] = np.where(is_unknown, "", samples.get_column(name))
    return categories


def is_site_column(name: str) -> bool:
    """Return whether a column names sites or scanners."""
    return bool(SITE_COLUMN.fullmatch(normalize_column_name(name)))


def are_blocks(samples: SampleSet, indices: np.ndarray) -> bool:
    """Return whether most of these samples are parts of longer runs."""
    frame_counts = np.array([samples.get_run(index).frame_count for index in indices])
    fractions = np.ptp(samples.views[indices, 1:], axis=1) / frame_counts
    return bool(np.median(fractions) <= MAX_BLOCK_FRACTION)


def find_initial_samples(samples: SampleSet) -> np.ndarray:
    """Return whether each sample begins within its run's initial transient, (samples,)."""
    counts = np.array(list(map(count_transient_frames, samples.runs)))[samples.views[:, 0]]
    return samples.views[:, 1] < counts.clip(max=INITIAL_FRAME_COUNT)


def count_transient_frames(run: Run) -> int:
    """Return the number of frames at a run's start that its initial transient can affect."""
    if not run.repetition_time:
        return TRANSIENT_FRAME_COUNT
    return min(TRANSIENT_FRAME_COUNT, math.ceil(TRANSIENT_SECONDS / run.repetition_time))


def parse_allowed_confounds(samples: SampleSet, option: str | None) -> list[str]:
    """Return the items of `data.allow_confounds`, and refuse an unknown one."""
    known = [*MATCHED_VARIABLES, *list_categories(samples)]
    unknown = [name for name in split_option_list(option) if name not in known]
    require(
        not unknown,
        f"`data.allow_confounds` includes {format_truncated_list(unknown)}. For {samples.source}, "
        f"choose among {', '.join(known)}; for run length, set `data.features.length_blind`.",
    )
    return list(split_option_list(option))


def require_separable(condition: object, samples: SampleSet, name: str | None, cause: str) -> None:
    """Refuse a confound that cannot be corrected. A `name` of None stands for run length."""
    opt_in = (
        f"`data.allow_confounds` to {name}" if name else "`data.features.length_blind` to false"
    )
    require(
        condition,
        f"{samples.source}: {name or 'run length'} cannot be separated from the label, as {cause}, "
        f"or accept a score that may reflect it: set {opt_in}.",
    )
