"""The `data.simulation` options."""

import math
from dataclasses import dataclass
from typing import Literal

from brain_decoding.errors import require
from brain_decoding.readers.scan import MAX_FEATURES, MAX_REGIONS

HCP_RUN_LENGTHS = (176, 253, 316, 284, 232, 274, 405)
TRAIT_RUN_LENGTH = 200
MAX_VALUE_COUNT = 2**32
BLOCK_SPACING, BLOCK_SECONDS, TRIAL_SECONDS = 24.0, 16.0, 1.0
LEAD_IN_SECONDS, LEAD_OUT_SECONDS = 10.0, 16.0
"""Rest before the first event, and after the last event's interval."""
DEFAULT_REPETITION_COUNTS = {"blocks": 2, "trials": 8}
RANGES = {
    "subjects": (1, math.inf),
    "regions": (2, math.inf),
    "tasks": (1, math.inf),
    "frames": (2, math.inf),
    "signal": (0, math.inf),
    "seed": (0, math.inf),
    "runs": (1, math.inf),
    "repetition_time": (0.1, 4),
    "trial_spacing": (1, 60),
    "voxels": (2, MAX_FEATURES),
    "sites": (1, 100),
    "covariate_signal": (0, math.inf),
    "covariate_correlation": (0, 1),
}
DESIGNS_BY_OPTION = {
    "tasks": ("runs", "blocks", "trials"),
    "runs": ("blocks", "trials"),
    "repetition_time": ("blocks", "trials", "trait"),
    "trial_spacing": ("trials",),
    "voxels": ("blocks", "trials"),
    **dict.fromkeys(("sites", "covariate_signal", "covariate_correlation"), ("trait",)),
}
"""The designs that use each of the options that not all use."""


@dataclass(frozen=True)
class SimulationConfig:
    """What the source `simulated` generates.

    Args:
        subjects: Number of subjects.
        regions: Number of regions.
        tasks: Number of tasks, or of conditions.
        frames: Frames per run. null: each task has its own length, as in the HCP; or a run has 2
            blocks or 8 trials of each condition; or 200 for a trait.
        signal: Amplitude of the task response relative to spontaneous activity, or the effect on
            connectivity of the part of a trait that the covariates do not explain; 0 for none.
        seed: Seed of the simulation, independent of the training seed.
        design: What a sample is. runs: one run per task and subject. blocks: 16 s of a run with
            all conditions. trials: the GLM estimate of one trial of an event-related run. trait:
            one resting run per subject, with a continuous label and the columns age and site.
        runs: Runs per subject, for blocks and trials.
        repetition_time: Seconds per frame, for blocks, trials and a trait.
        trial_spacing: Mean seconds between the onsets of trials.
        voxels: For blocks and trials, simulate this many voxels instead of regions.
        sites: Number of sites, for a trait.
        covariate_signal: The effect of age and site on connectivity, on the scale of `signal`.
        covariate_correlation: The multiple correlation of a trait with age and site.
    """

    subjects: int = 40
    regions: int = 21
    tasks: int = 7
    frames: int | None = None
    signal: float = 0.45
    seed: int = 0
    design: Literal["runs", "blocks", "trials", "trait"] = "runs"
    runs: int = 4
    repetition_time: float = 2.0
    trial_spacing: float = 6.0
    voxels: int | None = None
    sites: int = 3
    covariate_signal: float = 0.45
    covariate_correlation: float = 0.5

    def __post_init__(self) -> None:
        for option, (minimum, maximum) in RANGES.items():
            value = getattr(self, option)
            expected = f"at least {minimum}" if maximum == math.inf else f"{minimum} to {maximum}"
            require(
                value is None or minimum <= value <= maximum,
                f"`data.simulation.{option}` is {value}. Use {expected}.",
            )
        for option, designs in DESIGNS_BY_OPTION.items():
            require(
                self.design in designs or getattr(self, option) == getattr(type(self), option),
                f"`data.simulation.{option}` has no effect on the design {self.design}. Omit it, "
                f"or set `data.simulation.design` to {' or '.join(designs)}.",
            )
        if self.design == "runs":
            frame_count = self.tasks * (self.frames or max(HCP_RUN_LENGTHS))
        elif self.design == "trait":
            frame_count = self.frame_count
        else:
            frame_count = self.runs * self.frame_count
            require(
                self.repetition_count >= 1,
                f"`data.simulation.frames` is {self.frames}, too few for {self.tasks} conditions. "
                f"Use at least {self._count_frames(1)}, or null.",
            )
        require(
            self.regions <= MAX_REGIONS
            and self.subjects * frame_count * self.feature_count <= MAX_VALUE_COUNT,
            f"`data.simulation` exceeds the limit of {MAX_REGIONS} regions and {MAX_VALUE_COUNT} "
            "values. Use fewer subjects, regions or voxels.",
        )

    @property
    def feature_count(self) -> int:
        """Number of voxels or regions."""
        return self.voxels or self.regions

    @property
    def event_spacing(self) -> float:
        """Mean seconds between the onsets of blocks or trials."""
        return BLOCK_SPACING if self.design == "blocks" else self.trial_spacing

    @property
    def repetition_count(self) -> int:
        """Number of blocks or trials of each condition in a run."""
        if self.frames is None:
            return DEFAULT_REPETITION_COUNTS[self.design]
        seconds = self.frames * self.repetition_time - LEAD_IN_SECONDS - LEAD_OUT_SECONDS
        return math.floor(seconds / (self.tasks * self.event_spacing) + 1e-9)

    @property
    def frame_count(self) -> int:
        """Number of frames in a run of blocks or trials, or of a trait."""
        if self.design == "trait":
            return self.frames or TRAIT_RUN_LENGTH
        return self.frames or self._count_frames(self.repetition_count)

    def _count_frames(self, repetition_count: int) -> int:
        seconds = repetition_count * self.tasks * self.event_spacing
        return math.ceil((LEAD_IN_SECONDS + seconds + LEAD_OUT_SECONDS) / self.repetition_time)
