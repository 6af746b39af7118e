"""Find Human Connectome Project runs, in its Results directories or in Neuromatch's layouts."""

import re
from pathlib import Path

from brain_decoding.readers.conventions import HCP_RUN_PATTERN, parse_name, parse_neuromatch_run
from brain_decoding.readers.folders.variants import Found

VARIANT_PATTERN = re.compile(r"(?P<surface>_Atlas(?P<all>_MSMAll)?)?(?:_(?P<fix>hp\d+_clean\w*))?")


def find_hcp(paths: list[Path]) -> list[Found]:
    """Return the runs in `<subject>/MNINonLinear/Results/<run>`, where <run> has a direction."""
    files = []
    for path in paths:
        run = path.parent.name
        if not (HCP_RUN_PATTERN.fullmatch(run) and path.name.startswith(run)):
            continue
        if path.parent.parent.name != "Results":  # the subject would be ambiguous
            continue
        parents = [part for part in path.parts[:-2] if part not in ("MNINonLinear", "Results")]
        name, columns = parse_name(path.name), _build_columns(parents[-1], run)
        variant = name.stem.removeprefix(run)
        if name.format in (".ptseries.nii", ".pconn.nii"):  # parcellated and named by the user
            kind = "series" if name.format == ".ptseries.nii" else "connectivity"
            files.append(Found(path, columns, kind, atlas=variant.strip("_.")))  # type: ignore[arg-type]
        elif name.is_image and (match := VARIANT_PATTERN.fullmatch(variant)):
            space = "MSMAll" if match["all"] else "MSMSulc" if match["surface"] else ""
            if not (match["fix"] or "").endswith(("_vn", "_bias", "_mean")):
                files.append(Found(path, columns, denoising=match["fix"] or "", space=space))
    return files


def find_neuromatch(paths: list[Path]) -> list[Found]:
    """Return the files `<id>/<TASK>/<run>/data.npy` and `<id>/timeseries/bold<N>_Atlas_*.npy`."""
    return [
        Found(path, _build_columns(path.parts[-4 if path.name == "data.npy" else -3], run))
        for path in paths
        if len(path.parts) > 4 and (run := parse_neuromatch_run(path))
    ]


def _build_columns(subject: str, run: str) -> dict[str, str]:
    match = HCP_RUN_PATTERN.fullmatch(run)
    assert match
    task, run = match["task"].lower(), match["day"] + match["direction"]
    return {"subject": subject, "task": task, "run": run}
