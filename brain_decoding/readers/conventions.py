"""Infer metadata from file names, so that a scan reads the same alone as in its directory."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from brain_decoding.core.provenance import Kind
from brain_decoding.readers.options import Layout, Measure, Statistic

HCP_REPETITION_TIME = 0.72
HCP_RUN_PATTERN = re.compile(
    r"[tr]fMRI_(?P<task>[A-Z]+)(?P<day>\d*)(?:_7T)?_(?P<direction>LR|RL|AP|PA)"
)
NEUROMATCH_FILE_PATTERN = re.compile(r"bold(\d+)_Atlas_MSMAll_Glasser360Cortical\.npy")
NEUROMATCH_TASKS = ("MOTOR", "WM", "EMOTION", "GAMBLING", "LANGUAGE", "RELATIONAL", "SOCIAL")
NEUROMATCH_RUNS = (
    *(f"rfMRI_REST{day}_{direction}" for day in (1, 2) for direction in ("LR", "RL")),
    *(f"tfMRI_{task}_{direction}" for task in NEUROMATCH_TASKS for direction in ("RL", "LR")),
)
ABIDE_FILE_PATTERN = re.compile(r"(?P<subject>.+_\d{5,7})_rois_(?P<atlas>\w+)\.1[Dd](\.gz)?")
ADHD200_FILE_PATTERN = re.compile(
    r"s(?P<filtered>f)?nwmrda(?P<subject>\d+)_session_(?P<session>\d+)_rest_(?P<run>\d+)"
    r"_(?P<atlas>\w+)_TCs\.1[Dd](\.gz)?"
)
CPAC_MEASURES: dict[str, Measure] = {
    "PearsonNilearn": "ledoit_wolf",
    "PearsonAfni": "pearson",
    "PartialNilearn": "partial",
}
"""The estimator of C-PAC's matrices, by `desc`. nilearn's estimates are shrunk."""
RUN_ENTITIES = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run")
SPACE_ENTITIES = ("space", "cohort", "res", "den")
SUFFIX_PATTERN = re.compile(
    r"(\.(?:[dp](?:tseries|conn|label|scalar)\.nii|(?:func|label)\.gii|[^.]+)(?:\.gz)?)$", re.I
)
LEFT_HEMISPHERE_PATTERN = re.compile(r"(?:(?<=hemi-)|(?<=\.))L(?=[_.])")
"""Matches the L of BIDS's `hemi-L` and of the HCP's `.L.`."""
NON_SCAN_PATTERN = re.compile(
    r"desc-confounds_|task-.*_(events|outliers|motion|design|confounds)\.tsv|_dseg\.(tsv|nii)"
    r"|^participants\.tsv|(^|^sub-[^_]+_)sessions\.tsv|^sub-.*_scans\.tsv"
    r"|^Movement_Regressors"
)
FSL_DTSERIES_PATTERN = re.compile(r"(z|t|var)?(cope|stat)\d+\.dtseries")
"""The HCP's task analysis stores maps with the suffix of a series."""
PAIR_SUFFIXES = (".img", ".hdr")
IMAGE_TYPES = {
    **dict.fromkeys((".nii", *PAIR_SUFFIXES), "volume"),
    **dict.fromkeys((".dtseries.nii", ".dscalar.nii", ".dlabel.nii"), "cifti"),
    **dict.fromkeys((".func.gii", ".label.gii", ".annot"), "surface"),
}
"""An atlas or a mask applies to the images of its own type."""
GLM_FILE_PATTERN = re.compile(
    r"(?:[rsw]\d*)*(?P<spm>beta|con|spmT)_\d{4}|(?P<fsl>pe|cope|tstat|zstat)\d+"
)
STATISTICS: dict[str, Statistic] = {
    **{"beta": "beta", "con": "contrast", "spmT": "t"},
    **{"pe": "beta", "cope": "contrast", "tstat": "t", "zstat": "z"},
    **{"effect": "contrast", "t": "t", "z": "z"},
}
"""By SPM's prefix, FSL's prefix, or BIDS's `stat-` entity."""


class ParsedName(NamedTuple):
    """The components of a file name such as `sub-01_task-a_bold.nii.gz`.

    Attributes:
        stem: The name without its file suffix: `sub-01_task-a_bold`.
        suffix: The file suffix, in lower case: `.nii.gz`.
        entities: The BIDS key-value pairs: `{"sub": "01", "task": "a"}`.
        bids_suffix: The BIDS suffix together with the file suffix: `bold.nii.gz`.
    """

    stem: str
    suffix: str
    entities: dict[str, str]
    bids_suffix: str

    @property
    def format(self) -> str:
        """The file suffix without `.gz`."""
        return self.suffix.removesuffix(".gz")

    @property
    def is_image(self) -> bool:
        """Whether the file is a volume or dense surface data, which need an atlas or a mask."""
        return self.format in IMAGE_TYPES

    @property
    def image_type(self) -> str | None:
        """Its value in `IMAGE_TYPES`, if it is an image."""
        return IMAGE_TYPES.get(self.format)

    @property
    def statistic(self) -> str | None:
        """What an activation map holds, if the name states it."""
        if match := GLM_FILE_PATTERN.fullmatch(self.stem):
            return STATISTICS[match["spm"] or match["fsl"]]
        return STATISTICS.get(stat := self.entities.get("stat", ""), stat or None)

    @property
    def is_raw_image(self) -> bool:
        """Whether the file is an image, and its name does not state that it was denoised."""
        description = self.entities.get("desc", "")
        is_denoised = any(tag in description for tag in ("denoised", "AROMA", "residual"))
        is_denoised |= "clean" in self.stem.split("_") or "reg" in self.entities  # HCP, C-PAC
        return self.is_image and not is_denoised


def parse_name(name: str) -> ParsedName:
    """Split a file name into its components. The name need not follow BIDS."""
    stem, suffix, *_ = *SUFFIX_PATTERN.split(name), ""
    parts = [part.partition("-") for part in stem.split("_")]
    entities = {key: value for key, dash, value in parts if dash}
    if entities.get("run", "").isdecimal():  # fMRIPrep writes run-1 for the raw data's run-01
        entities["run"] = str(int(entities["run"]))
    return ParsedName(stem, suffix.lower(), entities, stem.rpartition("_")[2] + suffix.lower())


@dataclass(frozen=True)
class Convention:
    """The defaults implied by the tool that wrote a file. Unknown fields are None.

    Attributes:
        kind: Whether the file contains a time series or a connectivity matrix.
        layout: The axis order of a time series.
        repetition_time: Seconds per frame.
        atlas: The name of the parcellation.
        measure: The estimator of a connectivity matrix.
    """

    kind: Kind | None = None
    layout: Layout | None = None
    repetition_time: float | None = None
    atlas: str | None = None
    measure: Measure | None = None


def detect_convention(path: Path) -> Convention:
    """Recognize the file names of AFNI, Neuromatch, ABIDE, ADHD-200 and the BIDS pipelines."""
    name = parse_name(path.name)
    if name.format == ".netts":
        return Convention("series", "regions_by_frames")
    if parse_neuromatch_run(path):
        return Convention(
            "series", "regions_by_frames", HCP_REPETITION_TIME, "Neuromatch's Glasser"
        )
    if match := ABIDE_FILE_PATTERN.fullmatch(path.name) or ADHD200_FILE_PATTERN.fullmatch(
        path.name
    ):
        return Convention("series", atlas=match["atlas"])
    entities = name.entities
    atlas = entities.get("seg") or entities.get("atlas")
    if "sub" not in entities or not atlas or name.is_image:
        return Convention()
    if name.bids_suffix.startswith("timeseries."):
        return Convention("series", atlas=atlas)
    if entities.get("meas") == "PearsonCorrelation":  # giga_connectome's estimate is shrunk
        return Convention("connectivity", atlas=atlas, measure="ledoit_wolf")
    if measure := CPAC_MEASURES.get(entities.get("desc", "").rstrip("-0123456789")):
        return Convention("connectivity", atlas=atlas, measure=measure)
    measures = entities.get("stat"), entities.get("measure"), entities.get("desc")
    if {"pearsoncorrelation", "correlation"} & set(measures):
        return Convention("connectivity", atlas=atlas, measure="pearson")
    return Convention(atlas=atlas)


def get_right_hemisphere(path: Path) -> Path | None:
    """Return the path of the right hemisphere for a left hemisphere's GIFTI file, or else None."""
    name = LEFT_HEMISPHERE_PATTERN.sub("R", path.name)
    return path.with_name(name) if name != path.name and name.lower().endswith(".gii") else None


def parse_neuromatch_run(path: Path) -> str | None:
    """Return the HCP run name, such as tfMRI_WM_LR, of a Neuromatch file, or None for others."""
    if match := NEUROMATCH_FILE_PATTERN.fullmatch(path.name):
        return dict(enumerate(NEUROMATCH_RUNS, 1)).get(int(match[1]))
    if path.name == "data.npy" and HCP_RUN_PATTERN.fullmatch(run := path.absolute().parent.name):
        return run
    return None
