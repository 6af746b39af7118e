"""Find a scan's sidecar files: JSON metadata, outliers, confounds, events and region names."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers.conventions import (
    HCP_RUN_PATTERN,
    RUN_ENTITIES,
    SPACE_ENTITIES,
    ParsedName,
    get_right_hemisphere,
    parse_name,
    parse_neuromatch_run,
)
from brain_decoding.readers.options import ReadOptions

GENERIC_EVENT_NAMES = "events.tsv", "EVs"
"""Names of event files and directories that do not identify a run."""
SPM_PREFIX_PATTERN = re.compile(r"(?:[adfmrsuw]|(?<=s)\d+(?=[a-z]))*")
"""Each SPM step prepends a letter to an image's name. Smoothing may add its width, as in s6."""
GIGA_DESCRIPTION_PATTERN = re.compile("denoise(?!d)")
GIGA_DROPPED_ENTITIES = ("acq", "ce", "rec", "dir")

type DirectoryIndex = dict[tuple[str, str | None], list[tuple[Path, dict[str, str]]]]
"""The paths and BIDS entities of a directory's files, by BIDS suffix and subject."""


@dataclass(frozen=True)
class SidecarFiles:
    """The additional files that determine how a scan is read.

    Attributes:
        json_files: JSON metadata files, the most specific first.
        outliers: XCP-D's table of frames to censor.
        quality: XCP-D's quality control table, which has the number of dummy frames.
        confounds: fMRIPrep's confounds table or a motion file, for confound regression.
        motion: The same file, when it is used for censoring by framewise displacement.
        events: An events.tsv, a directory of FSL EV files, or a file of per-frame labels.
        region_names: A list of region names, or a lookup table.
        brain_mask: fMRIPrep's brain mask in the space and resolution of a NIfTI volume.
        other_hemisphere: The right hemisphere's file, for a left hemisphere's GIFTI series.
    """

    json_files: tuple[Path, ...] = ()
    outliers: Path | None = None
    quality: Path | None = None
    confounds: Path | None = None
    motion: Path | None = None
    events: Path | None = None
    region_names: Path | None = None
    brain_mask: Path | None = None
    other_hemisphere: Path | None = None

    def list_files(self) -> list[Path]:
        """Return all paths, including the EV files if `events` is a directory."""
        tables = self.outliers, self.quality, self.confounds, self.motion
        images = self.brain_mask, self.other_hemisphere
        optional_paths = *tables, self.events, self.region_names, *images
        ev_files = sorted(self.events.glob("*.txt")) if self.events else []
        return [*self.json_files, *filter(None, optional_paths), *ev_files]


class SidecarFinder:
    """Finds sidecar files, and caches directory listings between scans.

    Args:
        options: Determines which sidecar files are needed.
    """

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self._listings: dict[Path, set[str]] = {}
        self._indexes: dict[Path, DirectoryIndex] = {}

    def find_sidecars(self, path: Path, events_path: Path | None = None) -> SidecarFiles:
        """Return the sidecar files that the options require for the scan at `path`.

        Args:
            path: The scan's file.
            events_path: Its events, if a manifest lists them.
        """
        options, path, name = self.options, path.absolute(), parse_name(path.name)
        events = events_path or (self._find_events(path, name) if options.events else None)
        needs_confounds = name.is_raw_image or options.confounds not in ("auto", "none")
        right = get_right_hemisphere(path)
        return SidecarFiles(
            json_files=self._find_json_files(path, name) if options.needs_timing or events else (),
            outliers=self._find_in_run(path, name, "outliers.tsv"),
            quality=self._find_in_run(path, name, "qc.tsv", "qc.csv") if events else None,
            confounds=self._find_confounds(path, name) if needs_confounds else None,
            motion=self._find_confounds(path, name) if options.max_displacement else None,
            events=events,
            region_names=options.get_path("region_names") or self._find_region_names(path, name),
            brain_mask=self._find_brain_mask(path, name) if name.format == ".nii" else None,
            other_hemisphere=self._find_first(path.parent, right.name) if right else None,
        )

    def _find_brain_mask(self, path: Path, name: ParsedName) -> Path | None:
        space = {key: name.entities.get(key) for key in SPACE_ENTITIES}
        return self._find_in_run(path, name, "mask.nii", desc="brain", **space)

    def _find_json_files(self, path: Path, name: ParsedName) -> tuple[Path, ...]:
        files = [self._find_first(path.parent, f"{name.stem}.json")]
        if "sub" in name.entities:
            parents, suffix = _list_dataset_parents(path), name.bids_suffix.partition(".")[0]
            files += self._list_inherited(parents, name, f"{suffix}.json")
            files += self._list_inherited(parents[:1], name, "bold.json")
            files.append(self._find_in_run(path, name, "bold.json"))
            files += self._list_inherited(parents[1:], name, "bold.json")
        return tuple(dict.fromkeys(filter(None, files)))

    def _find_confounds(self, path: Path, name: ParsedName) -> Path | None:
        names = [*_list_motion_file_names(name), f"{name.stem}.par", f"{path.name}.par"]
        if HCP_RUN_PATTERN.fullmatch(path.parent.name):
            names.append("Movement_Regressors.txt")
        return (
            self._find_in_run(path, name, "timeseries.tsv", "regressors.tsv", desc="confounds")
            or self._find_in_run(path, name, "motion.tsv")
            or self._find_first(path.parent, *names)
        )

    def _find_events(self, path: Path, name: ParsedName) -> Path | None:
        events_path = self.options.get_path("events")
        if events_path and events_path.is_file():
            return events_path
        directories = [events_path or path.parent]
        if "sub" in name.entities:
            raw_roots = [parent.parent for parent in path.parents if parent.name == "derivatives"]
            directories = [] if events_path else _list_dataset_parents(path)
            for root in [events_path] if events_path else raw_roots:
                subject = session = root / f"sub-{name.entities['sub']}"
                if "ses" in name.entities:
                    session = subject / f"ses-{name.entities['ses']}"
                directories += [session / "func", session, subject, root]
            for directory in directories:
                if files := self._list_inherited([directory], name, "events.tsv"):
                    return files[0]
                if file := self._find_giga_events(directory, path, name):
                    return file
        if (run := parse_neuromatch_run(path)) and path.parent.name == "timeseries":
            return self._find_first(path.parents[1] / "EVs", run)
        names = f"{_get_run_stem(name)}_events.tsv", *GENERIC_EVENT_NAMES
        return self._find_first(directories[0], *names)

    def _find_giga_events(self, directory: Path, path: Path, name: ParsedName) -> Path | None:
        """Match raw events to a giga_connectome file, whose name lacks some of their entities."""
        if not GIGA_DESCRIPTION_PATTERN.match(name.entities.get("desc", "")):
            return None
        candidates = self._index_directory(directory).get(("events.tsv", name.entities["sub"]), [])
        scan_entities = dict.fromkeys(GIGA_DROPPED_ENTITIES) | name.entities
        files = [
            file
            for file, entities in candidates
            if all(scan_entities.get(key, "") in (value, None) for key, value in entities.items())
        ]
        require(
            len(files) <= 1,
            f"{path}: its name matches the events {format_truncated_list(f.name for f in files)}. "
            "List the run's own file in a manifest's events_file column.",
        )
        return files[0] if files else None

    def _find_region_names(self, path: Path, name: ParsedName) -> Path | None:
        if name.format == ".nii" and (atlas := self.options.get_path("atlas")):
            return self._find_first(atlas.parent, f"{parse_name(atlas.name).stem}.tsv")
        if parse_neuromatch_run(path):
            roots = [parent.parent for parent in path.parents if parent.name == "subjects"]
            return self._find_first(roots[0], "regions.npy") if roots else None
        return None

    def _find_first(self, directory: Path, *names: str) -> Path | None:
        listing = self._list_directory(directory)
        return next((directory / name for name in names if name in listing), None)

    def _find_in_run(
        self, path: Path, name: ParsedName, *suffixes: str, **extra: str | None
    ) -> Path | None:
        """Return the first sibling file of the same run that has the `extra` entities.

        An entity whose value is None must be absent.
        """
        for suffix in suffixes if "sub" in name.entities else ():
            index = self._index_directory(path.parent)
            for file, entities in index.get((suffix, name.entities["sub"]), []):
                is_same_run = all(entities.get(k) == name.entities.get(k) for k in RUN_ENTITIES)
                if is_same_run and all(entities.get(key) == extra[key] for key in extra):
                    return file
        return None

    def _list_inherited(self, parents: list[Path], name: ParsedName, suffix: str) -> list[Path]:
        """Apply BIDS inheritance: list the files whose entities the scan has, nearest first."""
        inherited = []
        for directory in parents:
            index = self._index_directory(directory)
            files = index.get((suffix, name.entities["sub"]), []) + index.get((suffix, None), [])
            matches = [(len(e), file) for file, e in files if e.items() <= name.entities.items()]
            inherited += [file for _, file in sorted(matches, reverse=True)]
        return inherited

    def _list_directory(self, path: Path) -> set[str]:
        if path not in self._listings:
            is_readable = path.is_dir() and os.access(path, os.R_OK)
            self._listings[path] = {file.name for file in path.iterdir()} if is_readable else set()
        return self._listings[path]

    def _index_directory(self, directory: Path) -> DirectoryIndex:
        if directory not in self._indexes:
            index = self._indexes[directory] = {}
            for file_name in sorted(self._list_directory(directory)):
                name = parse_name(file_name)
                if (name.entities or file_name == "bold.json") and not file_name.startswith("."):
                    key = name.bids_suffix.removesuffix(".gz"), name.entities.get("sub")
                    index.setdefault(key, []).append((directory / file_name, name.entities))
        return self._indexes[directory]


def check_events_unambiguous(
    runs: list[tuple[Path, Path | None, bool]], events_path: Path | None
) -> None:
    """Reject a generically named events file that matches several runs, since any may be rest.

    Args:
        runs: For each run, its scan file, its events path, and whether a manifest lists that path.
        events_path: The path in `data.read.events`, which explicitly applies to all runs.
    """
    scans_by_events: dict[Path, set[Path]] = {}
    for scan, path, _ in runs:
        if path and path.name in GENERIC_EVENT_NAMES and events_path not in (path, path.parent):
            scans_by_events.setdefault(path.absolute(), set()).add(scan)
    for _, path, is_listed in runs:
        scans = scans_by_events.get(path.absolute(), ()) if path and not is_listed else ()
        if path and len(scans) > 1 and not HCP_RUN_PATTERN.fullmatch(path.parent.name):
            raise InputError(
                f"{path} does not identify its run, and would label "
                f"{format_truncated_list(sorted(scan.name for scan in scans), 3)}. List each "
                "run's events in a manifest's events_file column, and omit `data.read.events`."
            )


def exclude_sidecars(paths: list[Path]) -> list[Path]:
    """Return `paths` without the motion, events and right hemisphere files of the other paths."""
    sidecars = set(map(get_right_hemisphere, paths))
    for path in paths:
        name = parse_name(path.name)
        file_names = *_list_motion_file_names(name), f"{_get_run_stem(name)}_events.tsv"
        sidecars |= {path.parent / file_name for file_name in file_names}
    return [path for path in paths if path not in sidecars]


def _list_motion_file_names(name: ParsedName) -> list[str]:
    """List the possible names. SPM's lacks the prefixes of the steps after realignment."""
    run_stem, prefix = _get_run_stem(name), SPM_PREFIX_PATTERN.match(name.stem)
    assert prefix
    stems = [stem[start:] for start in range(prefix.end() + 1) for stem in (run_stem, name.stem)]
    return [f"{run_stem}_motion.txt", *(f"rp_{stem}.txt" for stem in stems)]


def _get_run_stem(name: ParsedName) -> str:
    return name.stem.removesuffix("_bold").removesuffix("_timeseries")


def _list_dataset_parents(path: Path) -> list[Path]:
    """Return the parents of `path` up to the BIDS root, or only the first outside a BIDS tree."""
    parents = list(path.parents)[:5]
    depth = next((i for i, parent in enumerate(parents) if parent.name.startswith("sub-")), -1)
    return parents[: depth + 2]
