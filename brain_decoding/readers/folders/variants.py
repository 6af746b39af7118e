"""Select one file per run among the atlases, denoising variants and spaces of a pipeline."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from brain_decoding.core.provenance import Kind
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers.conventions import parse_name
from brain_decoding.readers.options import ReadOptions, split_option_list

log = logging.getLogger(__name__)

VARIANT_PLURALS = {"atlas": "atlases", "denoising": "denoising variants", "space": "spaces"}
NATIVE_SPACES = ("native", "T1w", "T2w", "anat", "func", "boldref", "run", "fsnative")
ATLAS_TYPES = {
    "volume": "a NIfTI label image",
    "cifti": "a .dlabel.nii file",
    "surface": "a .label.gii file",
}


@dataclass(frozen=True)
class Found:
    """A file that contains one variant of a run.

    Attributes:
        path: The file.
        columns: The manifest columns that identify the run, such as subject, task and session.
        kind: Whether the file contains a time series or a connectivity matrix.
        atlas: The parcellation named in the path, or "".
        denoising: The denoising variant named in the path, or "".
        space: The space named in the path, or "".
    """

    path: Path
    columns: dict[str, str]
    kind: Kind = "series"
    atlas: str = ""
    denoising: str = ""
    space: str = ""

    @property
    def run(self) -> tuple[tuple[str, str], ...]:
        """A hashable key that all variants of the run share."""
        return tuple(sorted(self.columns.items()))

    @property
    def format(self) -> str:
        """The file suffix without `.gz`."""
        return parse_name(self.path.name).format


def select_variants(
    root: Path, files: list[Found], kind: Kind, options: ReadOptions
) -> list[Found]:
    """Select one file per run.

    Args:
        root: The pipeline's directory, for messages.
        files: All variants of all runs.
        kind: The kind of file to prefer.
        options: Supplies `atlas`, `denoising` and `space`.

    Returns:
        The selected files, sorted by path. Runs without the variant are skipped with a warning.

    Raises:
        InputError: If the options are ambiguous or match no file. The message lists the choices.
    """
    all_files, files = files, _select_format(root, files, kind, options)
    runs = {file.run for file in files} | _list_unrepresented_runs(all_files, files)
    for option in VARIANT_PLURALS:
        if getattr(options, option) and not (option == "atlas" and options.get_path("atlas")):
            files = _filter_variant(root, files, option, getattr(options, option))
    if not options.space and (space := _get_default_space(root, files)):
        files = _filter_variant(root, files, "space", space)
    errors = [
        f"{len(choices)} {plural}: choose `data.read.{option}` from "
        f"{format_truncated_list(choices, 15)}"
        for option, plural in VARIANT_PLURALS.items()
        if len(choices := _list_choices(files, option)) > 1
    ]
    require(not errors, f"{root} contains {'; and '.join(errors)}.")

    selected: dict[tuple, Found] = {}
    for file in sorted(files, key=lambda file: (file.format.endswith(".nii"), file.path)):
        first = selected.setdefault(file.run, file)
        # Pipelines write the same data as a table and as CIFTI in one directory.
        is_converted = first.path.parent == file.path.parent and first.format != file.format
        if first is not file and not is_converted and first.path != file.path.with_suffix(""):
            raise InputError(
                f"{first.path} and {file.path} are the same run. Pass a directory that contains "
                "only one of them, or a pattern such as 'sub-{subject}/func/*_task-{label}_*.tsv'."
            )
    if skipped := sorted(runs - set(selected)):
        names = format_truncated_list((" ".join(value for _, value in run) for run in skipped), 3)
        log.warning(
            "Skipped %d runs that lack the selected variant or kind: %s", len(skipped), names
        )
    return sorted(selected.values(), key=lambda file: file.path)


def normalize_variant_name(value: str) -> str:
    """Return an option's value in lower case, without a BIDS key such as `seg-`."""
    return re.sub(r"^(atlas|seg|desc|feature|space)-", "", value).lower()


def filter_by_task(root: Path, files: list[Found], tasks: str | None, strict: bool) -> list[Found]:
    """Return the files of the requested tasks.

    Args:
        root: The pipeline's directory, for error messages.
        files: The files to filter.
        tasks: Comma-separated task names, compared without case. None keeps all files.
        strict: Whether every requested task must be present, instead of at least one.
    """
    selected = {task.lower() for task in split_option_list(tasks)}
    available = {file.columns.get("task", "") for file in files}
    unknown = selected - {task.lower() for task in available}
    require(
        not unknown or (unknown < selected and not strict),
        f"`data.read.tasks`: {root} has no {format_truncated_list(sorted(unknown))}, only "
        f"{format_truncated_list(sorted(available), 15)}. Choose among those, or set it to null.",
    )
    return [f for f in files if not selected or f.columns.get("task", "").lower() in selected]


def _list_choices(files: list[Found], option: str) -> list[str]:
    """Return the distinct values of a variant. Values that differ only in case are one."""
    values = sorted({getattr(file, option) or "none" for file in files})
    return list({value.lower(): value for value in values}.values())


def _filter_variant(root: Path, files: list[Found], option: str, value: str) -> list[Found]:
    """Return the files of a variant. A space's cohort and resolution may be omitted."""
    choices, name = _list_choices(files, option), normalize_variant_name(value)
    if choices == ["none"]:
        return files
    matches = {choice.lower() for choice in choices}
    if option == "space" and name not in matches:
        matches = {space for space in matches if set(name.split("_")) <= set(space.split("_"))}
    else:
        matches &= {name}
    require(
        matches,
        f"`data.read.{option}` is {value}, but {root} has only "
        f"{format_truncated_list(choices, 15)}. Choose one of those.",
    )
    return [file for file in files if (getattr(file, option) or "none").lower() in matches]


def _list_unrepresented_runs(all_files: list[Found], files: list[Found]) -> set[tuple]:
    """Return the runs that `files` contain neither whole, in parts, nor in a concatenation."""
    runs_by_subject: dict[str, set[frozenset]] = {}
    for file in files:
        runs_by_subject.setdefault(file.columns["subject"], set()).add(frozenset(file.run))
    return {
        run
        for run, subject in {(file.run, file.columns["subject"]) for file in all_files}
        if not any(r.issubset(run) or r.issuperset(run) for r in runs_by_subject.get(subject, ()))
    }


def _select_format(root: Path, files: list[Found], kind: Kind, options: ReadOptions) -> list[Found]:
    """Return the images that the atlas file or the mask fits, or else the parcellated files."""
    types = [parse_name(file.path.name).image_type for file in files]
    parcellated = [file for file, image_type in zip(files, types, strict=True) if not image_type]
    selector = options.get_path("atlas") or options.get_path("mask")
    selected_type = selector and (parse_name(selector.name).image_type or "volume")
    if selected_type and selected_type in types:
        return [file for file, name in zip(files, types, strict=True) if name == selected_type]
    require(
        parcellated,
        f"{root} contains images that are not parcellated. Set `data.read.atlas` to "
        f"{' or '.join(sorted({ATLAS_TYPES[name] for name in types if name}))} in their space, or "
        "`data.read.mask` to a mask in their format.",
    )
    if selector:
        log.warning("%s has no images for %s; reading its parcellated files.", root, selector.name)
    return [file for file in parcellated if file.kind == kind] or parcellated


def _get_default_space(root: Path, files: list[Found]) -> str | None:
    choices = _list_choices(files, "space")
    if choices == ["MSMAll", "MSMSulc"]:  # the HCP recommends MSMAll
        return "MSMAll"
    standard_spaces = [space for space in choices if space.partition("_")[0] not in NATIVE_SPACES]
    if not parse_name(files[0].path.name).is_image:
        return None
    require(
        standard_spaces or len({file.columns["subject"] for file in files}) == 1,
        f"{root}: its images are in each subject's native space, so no single atlas applies. Use a "
        f"standard space or, if they are aligned, set `data.read.space` to {choices[0]}.",
    )
    return standard_spaces[0] if len(standard_spaces) == 1 else None
