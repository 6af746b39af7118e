"""Load any kind of `data.source` as a `SampleSet`."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource, Kind
from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import TargetType
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers.collector import collect_scans
from brain_decoding.readers.conventions import HCP_REPETITION_TIME
from brain_decoding.readers.feature_image import restore_mask
from brain_decoding.readers.folders.discovery import DiscoveredSource, discover_source
from brain_decoding.readers.loading import LoadReport, read_files
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.resampling import resample_samples
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.simulator import SimulationConfig, simulate_samples
from brain_decoding.readers.targets import apply_target_type

log = logging.getLogger(__name__)

FILE_ONLY_OPTIONS = (
    *("tasks", "classes", "label", "events", "trials", "denoising", "space", "mask", "statistic"),
    *("detrend", "high_pass", "low_pass", "max_displacement"),
)
"""Read options that a packaged data set would silently ignore."""
SUBJECT_OPTIONS = ("participants", "families")
"""The same, except for NeuroGraph's."""


@dataclass(frozen=True)
class SourceConfig:
    """What to read, and how.

    Args:
        source: A manifest, a pipeline's directory, a pattern such as `data/{subject}/{label}.npy`,
            a scan, a NeuroGraph .pt, `simulated`, `hcp-sample`, or `neurograph:` and one of
            HCPTask, HCPGender, HCPAge, HCPFI and HCPWM.
        kind: What the arrays are, if the format does not define it.
        read: How to read the files.
        simulation: What `simulated` generates.
        target_type: `auto`: text labels are classes, and numbers with a fractional part are a
            measurement. Over 10 distinct whole numbers need this option, unless they number
            classes of similar size from 0 or 1.
    """

    source: str = "simulated"
    kind: Kind = "series"
    read: ReadOptions = ReadOptions()
    simulation: SimulationConfig = SimulationConfig()
    target_type: TargetType = "auto"

    @property
    def is_built_in(self) -> bool:
        """Whether `source` is the name of a data set, and not a path."""
        return self.source in ("simulated", "hcp-sample") or self.source.startswith("neurograph:")

    @property
    def is_packaged(self) -> bool:
        """Whether `source` is a whole data set, and not scans in files."""
        return self.is_built_in or self.is_neurograph

    @property
    def is_neurograph(self) -> bool:
        """Whether `source` is one of NeuroGraph's data sets, or its file."""
        return self.source.startswith("neurograph:") or self.source.endswith(".pt")

    @property
    def absolute_source(self) -> str:
        """`source`, independent of the working directory."""
        if self.is_built_in:
            return self.source
        path = Path(self.source).expanduser()
        # A linked file keeps its own name and neighbours, which determine how it is read.
        return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())


def load_samples(
    config: SourceConfig,
    model_region_count: int | None = None,
    model_space: FeatureSpace | None = None,
) -> SampleSet:
    """Load a source, log its warnings, and raise `InputError` at its first error.

    Args:
        config: The source.
        model_region_count: When scoring, the model's number of regions. The samples then need no
            labels, and keep their repetition times until they are aligned with the model.
        model_space: The model's features, which replace a mask file that no longer exists.
    """
    with restore_mask(config.read, model_space) as options:
        report = read_source(replace(config, read=options), model_region_count)[0]
    samples = report.samples
    assert samples is not None
    for warning in report.warnings:
        log.warning("%s", warning)
    log_missing_data(samples)
    if model_region_count:
        return samples
    samples = apply_target_type(samples, config.target_type)
    return resample_samples(samples, samples.repetition_time)


def read_source(
    config: SourceConfig, model_region_count: int | None = None, collect_errors: bool = False
) -> tuple[LoadReport, DiscoveredSource | None]:
    """Read a source without resampling it. Return its report and, for files, their listing."""
    options, discovery = config.read, None
    if config.is_packaged:
        ignored_options = FILE_ONLY_OPTIONS + (() if config.is_neurograph else SUBJECT_OPTIONS)
        for option in () if model_region_count else ignored_options:
            require(
                not getattr(options, option),
                f"`data.read.{option}` is for scans in files, not for {config.source}. Omit it.",
            )
        report = LoadReport(_load_packaged_source(config), [], [])
    else:
        needs_labels = model_region_count is None
        is_trials = config.kind == "activation" and options.events  # estimated from series
        file_kind = "series" if is_trials else config.kind
        discovery = discover_source(config.source, file_kind, options, needs_labels)
        source = DataSource(config.source)
        report = read_files(
            source, discovery, config.kind, options, model_region_count, collect_errors
        )
    if report.samples is not None:
        require(
            report.samples.space.is_dense or not options.mask or model_region_count,
            f"`data.read.mask` applies to NIfTI and dense CIFTI images, which {config.source} does "
            "not list. Omit it.",
        )
        report = replace(report, samples=apply_read_options(report.samples, options))
    return report, discovery


def apply_read_options(samples: SampleSet, options: ReadOptions) -> SampleSet:
    """Apply the options that override or discard what a source states about itself."""
    space = samples.space
    if not options.match_regions:
        space = FeatureSpace(space.size, geometry=space.geometry)
    return samples.with_attributes(
        repetition_times=samples.repetition_times if options.resample else None,
        space=space,
        measure=options.measure or samples.measure,
    )


def log_missing_data(samples: SampleSet) -> None:
    """Log the runs' missing regions and censored frames."""
    if indices := [i for i in range(len(samples)) if samples.get_run(i).missing_regions]:
        names = format_truncated_list(dict.fromkeys(samples.get_column("path")[indices]), 2)
        has_matrices = samples.kind != "activation" and not samples.space.is_dense
        effect = "get zero connectivity" if has_matrices else "are set to 0"
        log.info("Constant or missing %s %s in: %s", samples.space.unit, effect, names)
    if counts := [len(run.censored_frames) for run in samples.runs if run.censored_frames]:
        log.info("Excluded %d censored frames of %d scans.", sum(counts), len(counts))


def _load_packaged_source(config: SourceConfig) -> SampleSet:
    name = config.source
    if config.is_built_in and Path(name).exists():
        log.warning(
            "`data.source` %s is the built-in data set. For the path, use ./%s.", name, name
        )
    if name == "simulated":
        return simulate_samples(config.simulation)
    if name == "hcp-sample":
        return _load_hcp_sample()
    from brain_decoding.readers.downloads import fetch_neurograph
    from brain_decoding.readers.neurograph import load_neurograph

    if config.is_built_in:
        path = fetch_neurograph(name.removeprefix("neurograph:"))
    else:
        path = Path(name).expanduser()
        require(path.is_file(), f"`data.source` {name}: no such file or directory. Check the path.")
    return load_neurograph(DataSource(name), path, config.read)


def _load_hcp_sample() -> SampleSet:
    from brain_decoding.readers.downloads import fetch_hcp_sample

    rows, scans = [], []
    for task, path in fetch_hcp_sample().items():
        for index, series in enumerate(np.load(path)):
            rows.append({"path": f"{path.name}#{index}", "subject": f"s{index:02d}", "label": task})
            frames = np.arange(len(series))
            scans.append(Scan(series, repetition_time=HCP_REPETITION_TIME, frame_numbers=frames))
    return collect_scans(DataSource("hcp-sample"), rows, scans, "series")
