"""Find the activation maps that SPM, FSL's FEAT, nilearn and FitLins write."""

import logging
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers.conventions import (
    GLM_FILE_PATTERN,
    RUN_ENTITIES,
    SPACE_ENTITIES,
    parse_name,
)
from brain_decoding.readers.delimited import MAX_TEXT_BYTES, read_first_bytes
from brain_decoding.readers.folders.bids import COLUMN_NAMES
from brain_decoding.readers.folders.variants import Found
from brain_decoding.readers.nifti import open_image

log = logging.getLogger(__name__)

SPM, FSL, STATMAPS = "SPM results", "FSL FEAT results", "BIDS statistical maps"
STATISTIC_ORDER = ("beta", "contrast", "t", "z")
DESCRIPTION_LENGTH = 79
"""A header's description is cut to this many characters, or to one more."""
SPM_BETA_PATTERN = re.compile(r"spm_spm:beta \(\d+\) - (?:Sn\((?P<run>\d+)\) )?(?P<name>.*)")
SPM_CONTRAST_PATTERN = re.compile(
    r"contrast (?:image )?(?:- )?\d+: (?P<name>.*?)(?: - All Sessions| - Session (?P<run>\d+))?$",
    re.I,
)
SPM_MODULATOR_PATTERN = re.compile(r"\^\d+$")
BIDS_SUBJECT_PATTERN = re.compile(r"(?<![^\W_])sub-[^\W_]+")
SUBJECT_PATTERN = re.compile(r"(?<![^\W_])(?:sub(?:j|ject)?|participant|pp?|s)[-_]?\d+[a-z]*", re.I)
DIRECTORY_PATTERNS = {
    "session": re.compile(r"(?<![^\W_])ses(?:s|sion)?[-_]?(\d+)", re.I),
    "run": re.compile(r"(?<![^\W_])run[-_]?(\d+)", re.I),
}
FEAT_BASIS_CONVOLUTIONS = ("4", "5", "6", "7")
FEAT_STANDARD_DIRECTORY = "reg_standard"


def find_glm_maps(root: Path, paths: list[Path], statistic: str | None) -> dict[str, list[Found]]:
    """Return the maps of one statistic among `paths`, by the name of their layout.

    Args:
        root: The resolved directory that was searched.
        paths: Its files.
        statistic: The value of `data.read.statistic`.
    """
    grouped: dict[str, list[Path]] = {}
    for path in paths:
        if (layout := _detect_tool(path)) and parse_name(path.name).statistic in STATISTIC_ORDER:
            grouped.setdefault(layout, []).append(path)
    finders = {SPM: _find_spm_maps, FSL: _find_feat_maps, STATMAPS: _find_statmaps}
    layouts = {}
    for layout, files in grouped.items():
        layouts[layout] = finders[layout](root, _select_statistic(root, layout, files, statistic))
        require(
            layouts[layout],
            f"{root}: none of its betas is that of a condition. Set `data.read.statistic` to "
            "contrast, or list the maps in a manifest.",
        )
    return layouts


def _detect_tool(path: Path) -> str | None:
    name = parse_name(path.name)
    if not (name.is_image or name.format == ".pscalar.nii"):
        return None
    if match := GLM_FILE_PATTERN.fullmatch(name.stem):
        if match["spm"]:  # later steps prefix the name, and overwrite the description
            return SPM if match.start("spm") == 0 else None
        return FSL if path.parent.name == "stats" and _get_feat_directory(path) else None
    is_statmap = name.bids_suffix.startswith("statmap.")
    return STATMAPS if is_statmap and {"sub", "contrast"} <= set(name.entities) else None


def _select_statistic(
    root: Path, layout: str, paths: list[Path], statistic: str | None
) -> list[Path]:
    statistics = [parse_name(path.name).statistic for path in paths]
    available = [name for name in STATISTIC_ORDER if name in statistics]
    require(
        statistic in (None, *available),
        f"`data.read.statistic` is {statistic}, but {root} has only {', '.join(available)} maps. "
        "Choose one of those.",
    )
    if statistic is None:  # FEAT registers only contrasts to a standard space
        statistic = "contrast" if layout != SPM and "contrast" in available else available[0]
        if others := [name for name in available if name != statistic]:
            message = "Reading the %s maps of %s. For its %s maps, set `data.read.statistic`."
            log.warning(message, statistic, root, " or ".join(others))
    return [path for path, name in zip(paths, statistics, strict=True) if name == statistic]


def _find_statmaps(root: Path, paths: list[Path]) -> list[Found]:
    files = []
    for path in paths:
        entities = parse_name(path.name).entities
        columns = {COLUMN_NAMES.get(k, k): entities[k] for k in RUN_ENTITIES if k in entities}
        columns |= {"subject": f"sub-{entities['sub']}", "label": entities["contrast"]}
        space = entities.get("space", "")
        space += "".join(f"_{key}-{entities[key]}" for key in SPACE_ENTITIES[1:] if key in entities)
        files.append(Found(path, columns, "activation", "", entities.get("desc", ""), space))
    # A map that combines runs would share their noise with the maps of each of them.
    has_runs = {_get_contrast_key(file) for file in files if "run" in file.columns}
    return [f for f in files if "run" in f.columns or _get_contrast_key(f) not in has_runs]


def _get_contrast_key(file: Found) -> tuple:
    return tuple(file.columns.get(name) for name in ("subject", "task", "label"))


def _find_spm_maps(root: Path, paths: list[Path]) -> list[Found]:
    files, excluded, unnamed = [], [], []
    for path in paths:
        with open_image(path, "NIfTI image") as image:
            description = image.header["descrip"].item().decode(errors="replace").split("\0")[0]
        columns, name = _parse_directories(root, path.parent), parse_name(path.name)
        pattern = SPM_BETA_PATTERN if name.statistic == "beta" else SPM_CONTRAST_PATTERN
        if not (match := pattern.search(description)):
            unnamed.append(path)
            files.append(Found(path, columns | {"label": name.stem}, "activation"))
            continue
        label = match["name"].strip()
        if name.statistic == "beta" and match["run"]:
            require(
                len(description) < DESCRIPTION_LENGTH or label.endswith(")"),
                f"{path}: its header truncates the regressor's name to {label!r}. List the maps "
                "and their labels in a manifest.",
            )
            # Only conditions are convolved, and further basis functions are their derivatives.
            condition, _, basis = label.rpartition("*bf")
            if basis != "(1)" or SPM_MODULATOR_PATTERN.search(condition):
                excluded.append(label)
                continue
            label = condition
        if run := match["run"]:
            outer = columns.get("run")
            columns["run"] = run if not outer else outer if run == "1" else f"{outer}-{run}"
        files.append(Found(path, columns | {"label": label}, "activation"))
    if excluded:
        names = format_truncated_list(dict.fromkeys(excluded), 8)
        log.info("Excluded %d betas that are not of conditions: %s", len(excluded), names)
    _warn_about_unnamed_maps(unnamed)
    return files


def _find_feat_maps(root: Path, paths: list[Path]) -> list[Found]:
    files, unnamed, read_names = [], [], cache(_read_feat_names)
    for path in paths:
        directory, name = _get_feat_directory(path), parse_name(path.name)
        assert directory
        names = read_names(directory, name.statistic == "beta")
        if not names:
            unnamed.append(path)
        elif (number := int(re.sub(r"\D", "", name.stem))) not in names:
            continue  # a derivative or a confound
        columns = _parse_directories(root, directory)
        columns.setdefault("run", directory.stem)
        columns["label"] = (names and names[number]) or name.stem
        space = "func" if (directory / "reg").is_dir() else ""
        space = "standard" if path.parents[1].name == FEAT_STANDARD_DIRECTORY else space
        files.append(Found(path, columns, "activation", space=space))
    _warn_about_unnamed_maps(unnamed)
    standard = {file.run for file in files if file.space == "standard"}
    return [replace(f, space="func") if not f.space and f.run in standard else f for f in files]


def _get_feat_directory(path: Path) -> Path | None:
    """Return the first-level .feat directory whose `stats` has `path`, or None."""
    directory = path.parents[2 if path.parents[1].name == FEAT_STANDARD_DIRECTORY else 1]
    is_first_level = directory.suffix == ".feat" and directory.parent.suffix != ".gfeat"
    return directory if is_first_level else None


def _read_feat_names(directory: Path, is_beta: bool) -> dict[int, str]:
    """Return the names of a design's contrasts or of its conditions' betas, by file number."""
    settings = _read_settings(directory / "design.fsf", r"set fmri\(([\w.]+)\)")
    if not is_beta:
        names = _read_settings(directory / "design.con", r"/ContrastName(\d+)") or {
            key.removeprefix("conname_real."): name
            for key, name in settings.items()
            if key.startswith("conname_real.")
        }
        return {int(number): name for number, name in names.items() if number.isdecimal()}
    conditions, number, index = {}, 1, 1
    while (title := settings.get(f"evtitle{index}")) is not None:
        convolution = settings.get(f"convolve{index}")
        if convolution != "0":  # a regressor that is not convolved is a confound
            conditions[number] = title
        if convolution in FEAT_BASIS_CONVOLUTIONS:
            count = settings.get(f"basisfnum{index}", "")
            require(
                count.isdecimal(), f"{directory}/design.fsf lacks basisfnum{index}. Restore it."
            )
            number += int(count)
        else:
            number += 2 if settings.get(f"deriv_yn{index}") == "1" else 1
        index += 1
    return conditions


def _read_settings(path: Path, key_pattern: str) -> dict[str, str]:
    text = (
        read_first_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig", "replace")
        if path.is_file()
        else ""
    )
    pairs = re.findall(rf"^[ \t]*{key_pattern}(.*)", text, re.M)
    return {key: value.strip().strip('"').strip() for key, value in pairs}


def _parse_directories(root: Path, directory: Path) -> dict[str, str]:
    """Return the subject, and any session, task and run, that a model's directories name."""
    parts = [part.removesuffix(".feat") for part in directory.relative_to(root).parts]
    own_parts = [root.name.removesuffix(".feat"), *parts]
    columns: dict[str, str] = {}
    for part in own_parts:
        entities = parse_name(f"{part}.nii").entities
        columns |= {
            name: str(int(match[1]))
            for name, pattern in DIRECTORY_PATTERNS.items()
            if (match := pattern.search(part))
        }
        columns |= {COLUMN_NAMES.get(k, k): entities[k] for k in RUN_ENTITIES[1:] if k in entities}
    bids_ids = BIDS_SUBJECT_PATTERN.findall("/".join(own_parts))
    # Above the source, a name such as sub-studies is as likely as an id without digits.
    bids_ids = bids_ids or re.findall(r"/(sub-[a-zA-Z]*\d[^\W_]*)", root.as_posix())
    named_ids = [match[0] for part in parts if (match := SUBJECT_PATTERN.search(part))]
    # Otherwise the subject is the first directory that is not a run's, a session's or FEAT's.
    other_ids = [
        part
        for part in directory.relative_to(root).parts
        if not part.endswith(".feat")
        and not any(pattern.match(part) for pattern in DIRECTORY_PATTERNS.values())
    ]
    root_ids = SUBJECT_PATTERN.findall(root.name)
    numeric_ids = [part for part in parts if part.isdecimal()] if other_ids else []
    candidates = *bids_ids[-1:], *named_ids, *root_ids, *numeric_ids, *other_ids, own_parts[0]
    return {"subject": candidates[0], **columns}


def _warn_about_unnamed_maps(paths: list[Path]) -> None:
    if paths:
        log.warning(
            "%s: found no name in the header or design, so the label is the file name, and "
            "nuisance regressors are not excluded. Check that the numbers mean the same in every "
            "model, or write a manifest.",
            format_truncated_list(paths, 2),
        )
