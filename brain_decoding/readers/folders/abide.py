"""Find ABIDE Preprocessed files, named `<SITE>_<id>_rois_<atlas>.1D`."""

import re
from pathlib import Path

from brain_decoding.readers.conventions import ABIDE_FILE_PATTERN
from brain_decoding.readers.folders.variants import Found

PHENOTYPE_GLOB = "[Pp]henotypic*.csv"
DIAGNOSIS_COLUMN = "DX_GROUP"
DIAGNOSIS_LABELS = {"1": "autism", "2": "control", "1.0": "autism", "2.0": "control"}
PREPROCESSING_PATTERN = re.compile(r"ccs|cpac|dparsf|niak|(no)?filt_(no)?global")


def find_abide(paths: list[Path]) -> list[Found]:
    """Return the ABIDE scans in `paths`. `denoising` is a subpath such as cpac/filt_global."""
    return [
        Found(
            path,
            {"subject": match["subject"]},
            atlas=match["atlas"],
            denoising="/".join(filter(PREPROCESSING_PATTERN.fullmatch, path.parts)),
        )
        for path in paths
        if (match := ABIDE_FILE_PATTERN.fullmatch(path.name))
    ]
