"""Tell one subject's runs apart, for models that are trained and tested on that subject."""

import numpy as np
import pandas as pd

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import RUN_COLUMN
from brain_decoding.readers.tables import find_column, is_missing
from brain_decoding.readers.trials import TRIAL_STEP
from brain_decoding.splitting.subject_ids import parse_person_id

RUN_QUALIFIERS = ("subject", "session", "direction")
"""Columns in each of whose values run numbers may start again. A subject id can hold a session."""


def get_group_values(samples: SampleSet, column: str) -> np.ndarray:
    """Return a group column as text, with "" for a missing cell or column, (samples,)."""
    if column == "subject" or not (name := find_column(samples.metadata, column)):
        return samples.get_column(column)
    return np.where(is_missing(samples.metadata[name]), "", samples.get_column(name))


def parse_trial_onsets(samples: SampleSet) -> np.ndarray | None:
    """Return each trial's seconds in its file, (samples,); None unless the samples are trials."""
    if samples.kind != "activation" or TRIAL_STEP not in samples.runs[0].steps:
        return None
    return samples.get_column("onset").astype(float) if "onset" in samples.metadata else None


def list_person_ids(samples: SampleSet) -> np.ndarray:
    """Return each sample's subject id without its session and run, (samples,)."""
    subjects, inverse = np.unique(samples.get_column("subject"), return_inverse=True)
    return np.array(list(map(parse_person_id, subjects.tolist())))[inverse]


def compute_run_names(samples: SampleSet, column: str) -> np.ndarray:
    """Return each sample's value of `column`, or its file if it has none, (samples,).

    Values of `run` are preceded by the qualifiers that distinguish runs: "session 2, run 1".
    """
    values = get_group_values(samples, column)
    names, prefixes, persons = values, np.full(len(samples), ""), list_person_ids(samples)
    for qualifier in RUN_QUALIFIERS if column == RUN_COLUMN else ():
        cells = get_group_values(samples, qualifier)
        keys = pd.DataFrame({"person": persons, "name": names, "cell": cells}).drop_duplicates()
        if keys.duplicated(["person", "name"]).any():
            prefixes = prefixes + f"{qualifier} " + cells + ", "
            names = prefixes + f"{column} " + values
    return np.where(values == "", samples.get_column("path"), names)


def compute_run_identifiers(samples: SampleSet, column: str, within: str) -> np.ndarray:
    """Return keys that, unlike run names, do not depend on the other samples, (samples,).

    The key is "" without a value of `column`: a file name does not identify a run elsewhere.
    """
    qualifiers = ("task", *RUN_QUALIFIERS[1:]) if column == RUN_COLUMN else ()
    keys = samples.get_column("subject") if column == RUN_COLUMN else list_person_ids(samples)
    for name in dict.fromkeys((within, *qualifiers, column)):
        if name != "subject":
            keys = keys + f"|{name}=" + get_group_values(samples, name)
    return np.where(get_group_values(samples, column) == "", "", keys)
