"""Check that an atlas fits an image, by the templates in their names and by its coverage."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from brain_decoding.errors import require
from brain_decoding.readers.conventions import parse_name
from brain_decoding.readers.folders.variants import NATIVE_SPACES
from brain_decoding.readers.scan import MAX_CONSTANT_FRACTION, Scan

MAX_SILENT_MISSING_FRACTION = 0.2


def check_templates(path: Path, atlas: Path, option: str) -> tuple[str | None, tuple[str, ...]]:
    """Raise if the names of an image and its atlas or mask (`option`) state different templates.

    Returns:
        The image's template, if its name states one, and warnings about a doubtful fit.
    """
    (space, cohort), (atlas_space, atlas_cohort) = _parse_template(path), _parse_template(atlas)
    template, atlas_template = space + cohort, atlas_space + atlas_cohort
    warnings = []
    if space and atlas_space:
        shorter, longer = sorted((space.lower(), atlas_space.lower()), key=len)
        is_same_space = longer.startswith(shorter)  # as MNI152 and MNI152NLin6Asym
        mismatch = f"The image is in {template}, but `data.read.{option}` is in {atlas_template}."
        require(
            (is_same_space or all(name.startswith("mni152") for name in (shorter, longer)))
            and (cohort == atlas_cohort or not (cohort and atlas_cohort)),
            f"{path}: {mismatch} Use the {option}'s version for {template}, or select other images "
            "with `data.read.space`.",
        )
        if not is_same_space:
            warnings.append(f"{mismatch} Borders are displaced; use its version for {template}.")
    subjects = {parse_name(file.name).entities.get("sub") for file in (path, atlas)}
    # Within one subject, as masks are often used, a mask need not be named for that subject.
    is_unnamed_mask = option == "mask" and None in subjects
    if space in NATIVE_SPACES and len(subjects) > 1 and not is_unnamed_mask:
        warnings.append(
            f"The image is in its subject's own space, {space}, but `data.read.{option}` is not "
            "named for that subject. Select a template with `data.read.space`."
        )
    return template or None, tuple(warnings)


def check_coverage(path: Path, atlas: Path, scan: Scan, option: str) -> Scan:
    """Raise or add a warning if much of the atlas or mask in `option` is outside the image."""
    unit = "regions" if option == "atlas" else "features"
    is_missing = ~scan.values.any(axis=0) | np.isnan(np.fmax.reduce(scan.values))
    remedy = f"Check that the {option} is in the image's space."
    require(
        is_missing.mean() <= MAX_CONSTANT_FRACTION,
        f"{path}: {is_missing.sum()} of the {len(is_missing)} {unit} of `data.read.{option}` "
        f"{atlas} are mostly outside the image or its brain mask. {remedy}",
    )
    if is_missing.mean() <= MAX_SILENT_MISSING_FRACTION:
        return scan
    warning = (
        f"Over {MAX_SILENT_MISSING_FRACTION:.0%} of the {unit} of `data.read.{option}` are mostly "
        f"outside the image or its brain mask. {remedy}"
    )
    return replace(scan, warnings=(*scan.warnings, warning))


def _parse_template(path: Path) -> tuple[str, str]:
    """Return the space and the `_cohort-` entity in a file name; each is empty if absent."""
    entities = parse_name(path.name).entities
    default = "MNI152NLin6Asym" if "FSLMNI152" in path.name else ""
    space, _, cohort = entities.get("space", entities.get("tpl", default)).partition("+")
    cohort = entities.get("cohort", cohort)
    # fsaverage5 and fsaverage6 are densities of one template, which the vertex count checks.
    return re.sub(r"(?<=fsaverage)\d", "", space), cohort and f"_cohort-{cohort}"
