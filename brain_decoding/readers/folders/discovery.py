"""Build a manifest from a source: a manifest file, a directory, a pattern or a scan file."""

import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd

from brain_decoding.core.provenance import Kind
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers.activation import SCALAR_SUFFIXES
from brain_decoding.readers.cifti import read_map_names
from brain_decoding.readers.conventions import detect_convention, parse_name
from brain_decoding.readers.delimited import TEXT_SUFFIXES
from brain_decoding.readers.folders import variants
from brain_decoding.readers.folders.labels import add_labels
from brain_decoding.readers.folders.layouts import GLM_LAYOUTS, LAYOUTS, detect_layout
from brain_decoding.readers.folders.pattern import is_pattern, match_pattern
from brain_decoding.readers.folders.variants import Found
from brain_decoding.readers.formats import is_scan_candidate
from brain_decoding.readers.manifest import (
    check_stop_column,
    has_column,
    is_predictions_file,
    normalize_manifest,
    read_manifest,
    resolve_path,
)
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.scan import ACTIVATION_HINT
from brain_decoding.readers.sidecars import exclude_sidecars
from brain_decoding.readers.tables import WORKBOOK_SUFFIX
from brain_decoding.readers.vectors import read_feature_table

log = logging.getLogger(__name__)

MANIFEST, FEATURE_TABLE = "manifest", "table of samples"
AUXILIARY_OPTIONS = ("atlas", "mask", "participants", "families", "region_names")


@dataclass(frozen=True)
class DiscoveredSource:
    """The manifest of a source, before any scan is read.

    Attributes:
        layout: The display name of the detected layout.
        source: The manifest, directory, pattern or file.
        directory: The directory to which the paths in `table` are relative.
        table: String cells, with one row per file or per manifest row.
        event_column: The column of conditions in events tables; "" for trial_type, and None if
            blocks inherit their scan's label.
    """

    layout: str
    source: Path
    directory: Path
    table: pd.DataFrame
    event_column: str | None


def discover_source(
    source: str, kind: Kind, options: ReadOptions, needs_labels: bool
) -> DiscoveredSource:
    """List the scans of a source, with their subjects, labels and covariates.

    Args:
        source: The path of a manifest, a directory or a scan file, or a pattern.
        kind: The kind of file to prefer if a pipeline wrote both series and matrices.
        options: The read options.
        needs_labels: True for training. If False, options that do not apply to this source, such
            as those restored from a checkpoint, are ignored instead of rejected.
    """
    path = Path(source).expanduser()
    layout, directory, table = _list_scans(source, path, kind, options, needs_labels)
    for option in ("tasks", "denoising", "space"):
        require(
            layout in (*LAYOUTS, *GLM_LAYOUTS) or not (needs_labels and getattr(options, option)),
            f"`data.read.{option}` applies only to a pipeline's output directory, which {source} "
            "is not. Omit it. To filter by label, use `data.read.classes`.",
        )
    require(
        layout in GLM_LAYOUTS or not (needs_labels and options.statistic),
        f"`data.read.statistic` selects maps in a directory of SPM, FSL or nilearn, read with "
        f"`data.kind` activation, which {source} is not. Omit it.",
    )
    if kind == "activation":
        table = _label_named_maps(directory, table)
    if layout not in LAYOUTS and needs_labels:  # inference checks against the model's regions
        _check_atlas_name(source, layout, table, options)
    check_stop_column(source, table)
    table, has_label_column = add_labels(source, layout, directory, table, options, needs_labels)
    if layout not in (
        MANIFEST,
        FEATURE_TABLE,
    ):  # errors then identify a row by its path, as it has no line number
        table = table.set_axis(list(table["path"]))
    event_column = None if has_label_column else options.label or ""
    return DiscoveredSource(
        layout, path, directory, normalize_manifest(source, table), event_column
    )


def _check_atlas_name(source: str, layout: str, table: pd.DataFrame, options: ReadOptions) -> None:
    """Reject listed files of another atlas. An atlas name selects files only in `LAYOUTS`."""
    if not options.atlas or options.get_path("atlas"):
        return
    remedy = "List the files of that atlas, or omit the option."
    if layout == MANIFEST:
        remedy += " To select an atlas in a pipeline's directory, move the manifest out of it."
    for cell in table["path"]:
        file_atlas = detect_convention(Path(cell.replace("\\", "/"))).atlas
        require(
            not file_atlas or file_atlas.lower() == variants.normalize_variant_name(options.atlas),
            f"`data.read.atlas` is {options.atlas}, but {source} ({layout}) lists {cell}, of the "
            f"atlas {file_atlas}. {remedy}",
        )


def _list_scans(
    source: str, path: Path, kind: Kind, options: ReadOptions, needs_labels: bool
) -> tuple[str, Path, pd.DataFrame]:
    """Return the layout name, the base directory and the table of scans."""
    if not path.exists() and is_pattern(source):
        return "pattern", *match_pattern(path, kind, options)
    require(
        source and (path.exists() or path.with_name(path.name.partition("#")[0] or "#").is_file()),
        f"`data.source` {source}: no such file or directory. Use a manifest, directory, pattern, "
        "scan or NeuroGraph .pt file, or one of simulated, hcp-sample and neurograph:HCPTask.",
    )
    if not path.is_dir():
        layout, table = _list_file(path, kind, options)
        return layout, path.parent, table

    auxiliary = [options.get_path(option) for option in AUXILIARY_OPTIONS]
    files = [file for file in sorted(path.glob("[!.]*")) if is_scan_candidate(file.name, kind)]
    files = [file for file in files if file.is_file() and not is_predictions_file(file)]
    manifests = [file for file in files if _is_table(file, "path")]
    files = [file for file in files if not any(map(file.samefile, filter(None, auxiliary)))]
    if not manifests and (layouts := detect_layout(path, kind, options.statistic)):
        [(layout, scans)] = layouts.items()
        if layout in LAYOUTS:
            _warn_about_unmatched_files(files, scans)
        scans = variants.filter_by_task(path, scans, options.tasks, needs_labels)
        records = [
            {"path": file.path.relative_to(path.resolve()).as_posix(), **file.columns}
            for file in variants.select_variants(path, scans, kind, options)
        ]
        return layout, path, pd.DataFrame(records).fillna("")
    files = exclude_sidecars(files)
    if not manifests:
        described = [file for file in files if _is_table(file, "subject", "label")]
        manifests = [file for file in described if not read_feature_table(file, options)]
        if kind == "activation" and files and len(described) == len(files) and not manifests:
            tables = [_list_file(file, kind, options)[1] for file in files]
            return "directory of tables", path, pd.concat(tables).fillna("")
    workbooks = sorted(path.glob(f"[!.~]*{WORKBOOK_SUFFIX}"))  # ~ marks Excel's lock files
    manifests = manifests or [file for file in workbooks if _is_table(file, "path")]
    if manifests:
        names = format_truncated_list(file.name for file in manifests)
        require(len(manifests) == 1, f"{path} contains the manifests {names}. Pass one of them.")
        return MANIFEST, path, read_manifest(manifests[0])
    require(
        files,
        f"{path}: found no manifest, no scans, and no layout of XCP-D, giga_connectome, HALFpipe, "
        "C-PAC, fMRIPrep, the HCP, Neuromatch, ABIDE or ADHD-200. Pass a manifest, or a pattern "
        f"such as '{path / '{subject}/{label}.npy'}'. {ACTIVATION_HINT}"
        if kind != "activation"
        else f"{path}: found no manifest, and no maps named as by SPM, FSL or nilearn. Pass a "
        f"manifest, or a pattern such as '{path / '{subject}/{label}.nii.gz'}'.",
    )
    return "directory of scans", path, pd.DataFrame({"path": [file.name for file in files]})


def _list_file(path: Path, kind: Kind, options: ReadOptions) -> tuple[str, pd.DataFrame]:
    """Return the layout name and the rows of a manifest, a table of samples or a scan file."""
    if _is_table(path, "path"):
        return MANIFEST, read_manifest(path)
    is_described = _is_table(path, "subject", "label")
    if is_described or (kind == "activation" and _is_table(path)):
        if not (table := read_feature_table(path, options)):
            if is_described:
                return MANIFEST, read_manifest(path)  # raises, as it has no paths
        elif kind == "activation":
            paths = [f"{path.name}#{index}" for index in range(len(table.rows))]
            return FEATURE_TABLE, table.metadata.assign(path=paths)[["path", *table.metadata]]
        else:
            require(
                len(set(table.metadata.get("subject", ()))) < 2,
                f"{path}: its rows are of several subjects, so it is not one scan. For a manifest, "
                f"add a 'path' column. {ACTIVATION_HINT}",
            )
            log.warning("%s: read as one scan, with a frame per row. %s", path, ACTIVATION_HINT)
    return "one file", pd.DataFrame({"path": [path.name]})


def _label_named_maps(directory: Path, table: pd.DataFrame) -> pd.DataFrame:
    """Give each map of a CIFTI scalar file a row, labelled by its name, unless there are labels."""
    if "label" in table:
        return table
    read_names, records, line_numbers = cache(read_map_names), [], []
    for line_number, row in zip(table.index, table.to_dict("records"), strict=True):
        name, _, fragment = row["path"].partition("#")
        path, rows = resolve_path(directory, name), [row]
        if name.lower().endswith(SCALAR_SUFFIXES) and path.is_file():
            rows = [
                row | {"path": f"{name}#{index}", "label": label}
                for index, label in enumerate(read_names(path))
                if fragment in ("", str(index))
            ] or rows
        records += rows
        line_numbers += [line_number] * len(rows)
    return pd.DataFrame(records, line_numbers, dtype=str).fillna("")


def _warn_about_unmatched_files(top_level_files: list[Path], scans: list[Found]) -> None:
    """Warn about files that share a suffix with the scans but do not follow their naming."""
    names = {scan.path.name for scan in scans}
    suffixes = {file.suffix for file in top_level_files if file.name in names}
    others = [f for f in top_level_files if f.suffix in suffixes and f.name not in names]
    if skipped := [file.name for file in others if not detect_convention(file).atlas]:
        log.warning("Skipped files with unrecognized names: %s", format_truncated_list(skipped, 3))


def _is_table(path: Path, *columns: str) -> bool:
    has_suffix = parse_name(path.name).format in (*TEXT_SUFFIXES, WORKBOOK_SUFFIX)
    return has_suffix and path.is_file() and (not columns or has_column(path, *columns))
