"""Apply the atlas or the mask to an image of any format, and check that it fits."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from brain_decoding.readers.atlas_fit import check_coverage, check_templates
from brain_decoding.readers.conventions import parse_name
from brain_decoding.readers.gifti import list_atlas_files
from brain_decoding.readers.masks import clear_incomplete_features
from brain_decoding.readers.nifti import list_image_files
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.scan_cache import load_cached
from brain_decoding.readers.sidecars import SidecarFiles
from brain_decoding.storage.cache import compute_file_fingerprint


def read_image(
    read: Callable[[], Scan],
    path: Path,
    options: ReadOptions,
    sidecars: SidecarFiles,
    is_activation: bool = False,
) -> Scan:
    """Return `read()` with its template and warnings. Parcellated images are cached."""
    option, name = "mask" if options.mask else "atlas", parse_name(path.name)
    if not (name.is_image and (selector := options.get_path(option))):
        return read()
    # A CIFTI file's own header defines its space.
    is_cifti = name.image_type == "cifti"
    template, warnings = (None, ()) if is_cifti else check_templates(path, selector, option)
    if options.mask:
        scan = read()
        if not is_activation:
            clear_incomplete_features(scan.values)
    else:
        files = [*list_atlas_files(selector), sidecars.brain_mask, sidecars.other_hemisphere]
        files += [*list_image_files(selector), *list_image_files(path)]
        fingerprints = [compute_file_fingerprint(file) for file in files if file and file.is_file()]
        scan = load_cached(read, path, fingerprints, options.atlas_map, is_activation)
    if name.format == ".func.gii" and not sidecars.other_hemisphere:
        warnings += ("Read one hemisphere. A pair is named hemi-L and hemi-R, or .L. and .R.",)
    return check_coverage(
        path, selector, replace(scan, template=template, warnings=warnings), option
    )
