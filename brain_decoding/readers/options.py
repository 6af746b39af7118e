"""The `data.read` options."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from brain_decoding.errors import require

Layout = Literal["frames_by_regions", "regions_by_frames"]
Measure = Literal["pearson", "ledoit_wolf", "partial"]
Statistic = Literal["beta", "contrast", "t", "z"]

PATH_OPTIONS = ("atlas", "mask", "region_names", "participants", "families", "events")
ATLAS_SUFFIXES = (".nii", ".nii.gz", ".gii", ".annot")
MIN_REPETITION_TIME, MAX_REPETITION_TIME = 0.02, 30
"""In seconds. A larger value was written in milliseconds."""


@dataclass(frozen=True)
class ReadOptions:
    """How to read the files.

    Args:
        layout: Which axis of a series is time, if the format does not define it. It is never
            inferred from the shape. null: frames_by_regions, except in Neuromatch's files.
        header: Whether a text file's first row holds names. null: yes if it holds text, or ids
            that cannot be data.
        index: The same for its first column.
        variable: The array to read in a .npz, .mat or HDF5 file that holds several.
        stack_axis: The scan axis of a three-dimensional array. null: first; a .mat file
            requires a value.
        fisher_z: Supplied matrices hold Fisher z values, which are converted to correlations.
        measure: How supplied matrices were computed, so that their model can score series.
        atlas: An atlas to parcellate with (a NIfTI image of labels or maps, .dlabel.nii, .label.gii
            or .annot), or the name of one of the atlases in a pipeline's directory or a CONN file.
        atlas_map: Which map of a .dlabel.nii to use, counted from 1.
        mask: A NIfTI image, .dscalar.nii or .dlabel.nii whose nonzero voxels or grayordinates are
            the features, instead of an atlas's regions.
        region_names: A file that names the regions of unnamed scans, or of a volume atlas.
        match_regions: Compare region and atlas names. false matches columns by position.
        denoising: One of the denoising variants in a pipeline's directory.
        space: One of the spaces in a pipeline's directory.
        statistic: Which activation maps of a GLM's directory to read. null: SPM's betas or other
            tools' contrasts, if there are any.
        tasks: Read only these tasks of a directory, separated by commas.
        classes: Keep only these labels, separated by commas.
        label: The column of the participants table, the manifest or the events that holds the
            class or measurement. null: the task, or with events their trial_type.
        participants: A table with one row per subject, or per subject and session. null: the
            directory's own.
        families: A table with each subject's family or Family_ID, such as the HCP's restricted
            data. Its other columns are not used.
        events: Cut runs into blocks. true: by the events.tsv or FSL EV files beside them; or the
            raw BIDS directory that has those files; or one file of events or of per-frame labels.
        trials: Estimate each event's activation with a GLM, instead of cutting blocks. null: if
            the design is event-related.
        delay: The haemodynamic delay of a block, in seconds.
        dropped_frames: Frames that a pipeline removed from each run's start, which event onsets
            still count. null: as the sidecars state.
        repetition_time: Seconds per frame; overrides the files.
        resample: Resample scans to one repetition time, and to the model's when scoring.
        confounds: What to regress out of images: auto, motion, none, or columns of fMRIPrep's
            table, separated by commas and with * as a wildcard. auto: motion, white matter, CSF
            and slow drifts, as far as the image's confounds file has them.
        detrend: Remove each region's linear trend. null: for volumes, and along with confounds.
        high_pass: Filter out frequencies below this, in Hz.
        low_pass: Filter out frequencies above this, in Hz.
        censor: Exclude frames that the pipeline has marked or blanked.
        max_displacement: Also censor frames whose framewise displacement is above this, in mm.
    """

    layout: Layout | None = None
    header: bool | None = None
    index: bool | None = None
    variable: str | None = None
    stack_axis: Literal["first", "last"] | None = None
    fisher_z: bool = False
    measure: Measure | None = None
    atlas: str | None = None
    atlas_map: int | None = None
    mask: str | None = None
    region_names: str | None = None
    match_regions: bool = True
    denoising: str | None = None
    space: str | None = None
    statistic: Statistic | None = None
    tasks: str | None = None
    classes: str | None = None
    label: str | None = None
    participants: str | None = None
    families: str | None = None
    events: bool | str = False
    trials: bool | None = None
    delay: float = 5.0
    dropped_frames: int | None = None
    repetition_time: float | None = None
    resample: bool = True
    confounds: str = "auto"
    detrend: bool | None = None
    high_pass: float | None = None
    low_pass: float | None = None
    censor: bool = True
    max_displacement: float | None = None

    def __post_init__(self) -> None:
        ranges = {
            "atlas_map": (1, math.inf, "1 or more"),
            "delay": (0, 30, "0 to 30 seconds"),
            "dropped_frames": (0, 10**6, "0 or more"),
            "repetition_time": (MIN_REPETITION_TIME, MAX_REPETITION_TIME, "seconds, such as 0.72"),
            "high_pass": (1e-6, self.low_pass or 25, "Hz, above 0 and below low_pass"),
            "low_pass": (1e-6, 25, "Hz, such as 0.1"),
            "max_displacement": (1e-6, math.inf, "millimetres, such as 0.5"),
        }
        for option, (minimum, maximum, expected) in ranges.items():
            value = getattr(self, option)
            require(
                value is None or minimum <= value <= maximum,
                f"`data.read.{option}` is {value}. Use {expected}.",
            )
        require(
            self.high_pass is None or self.high_pass != self.low_pass,
            f"`data.read.high_pass` and low_pass are both {self.high_pass} Hz, so the passband is "
            "empty. Set high_pass below low_pass.",
        )
        require(
            not (self.mask and self.atlas),
            "`data.read.mask` selects voxels, and `data.read.atlas` averages them. Omit one.",
        )
        require(
            self.censor or not self.max_displacement,
            "`data.read.max_displacement` censors frames. Leave `data.read.censor` on.",
        )

    @property
    def needs_timing(self) -> bool:
        """Whether any option uses repetition times."""
        return bool(self.resample or self.events or self.high_pass or self.low_pass)

    @property
    def path_options(self) -> list[str]:
        """The names of the options whose values are paths."""
        return [option for option in PATH_OPTIONS if _is_path(option, getattr(self, option))]

    def get_path(self, option: str) -> Path | None:
        """Return the file or directory that `option` names, which must exist."""
        if not _is_path(option, value := getattr(self, option)):
            return None
        path = Path(value).expanduser()
        require(
            path.exists(),
            f"`data.read.{option}` {value}: no such file or directory. Check the path.",
        )
        return path

    def with_absolute_paths(self) -> Self:
        """Return options whose paths are independent of the working directory."""
        # Not resolved: a link's own name and neighbours determine how the file is read.
        paths: dict[str, Any] = {
            option: str(Path(getattr(self, option)).expanduser().absolute())
            for option in self.path_options
        }
        return replace(self, **paths)

    def for_new_source(self) -> Self:
        """Return these options without those that describe one source's subjects and files."""
        # On another machine the atlas image may be absent, and parcellated scans do not need it.
        is_atlas_absent = "atlas" in self.path_options and not Path(str(self.atlas)).exists()
        return replace(
            self,
            participants=None,
            families=None,
            region_names=None,
            repetition_time=None,
            dropped_frames=None,
            atlas=None if is_atlas_absent else self.atlas,
            mask=self.mask if self.mask and Path(self.mask).exists() else None,
            events=bool(self.events),
        )

    def format_changes(self) -> str:
        """List the options that differ from their defaults, with their values."""
        defaults = asdict(ReadOptions())
        return " ".join(
            f"`data.read.{name}` {str(value).lower() if isinstance(value, bool) else value}"
            for name, value in asdict(self).items()
            if value != defaults[name]
        )


def split_option_list(option: str | None) -> list[str]:
    """Split a comma-separated option into its items."""
    return [item.strip(" '\"") for item in (option or "").strip("[]").split(",") if item.strip()]


def _is_path(option: str, value: object) -> bool:
    if not isinstance(value, str):
        return False
    return option != "atlas" or "/" in value or value.lower().endswith(ATLAS_SUFFIXES)
