"""Find ADHD-200 Preprocessed files, named `sfnwmrda<id>_session_<n>_rest_<n>_<atlas>_TCs.1D`."""

from pathlib import Path

from brain_decoding.readers.conventions import ADHD200_FILE_PATTERN
from brain_decoding.readers.folders.variants import Found

PHENOTYPE_GLOB = "*[Pp]henotypic*.[ct]sv"
DIAGNOSIS_COLUMN = "DX"
DIAGNOSIS_LABELS = {"0": "control", "1": "adhd", "2": "adhd", "3": "adhd"}
"""The codes 1 to 3 are the combined, hyperactive and inattentive subtypes."""
UNRELEASED_DIAGNOSES = ("pending", "withheld")
UNRELEASED_COLUMNS = (DIAGNOSIS_COLUMN, "ADHD Index", "Inattentive", "Hyper/Impulsive")
"""The columns in which the test release has `UNRELEASED_DIAGNOSES`."""


def find_adhd200(paths: list[Path]) -> list[Found]:
    """Return the Athena pipeline's series in `paths`. `denoising` is filtered or unfiltered."""
    return [
        Found(
            path,
            {key: match[key] for key in ("subject", "session", "run")},
            atlas=match["atlas"],
            denoising="filtered" if match["filtered"] else "unfiltered",
        )
        for path in paths
        if (match := ADHD200_FILE_PATTERN.fullmatch(path.name))
    ]
