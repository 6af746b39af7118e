"""Time reading, parcellating and denoising an fMRIPrep directory, against nilearn's masker.

    python benchmarks/fmriprep.py

The directory is simulated: float32 .nii.gz runs on the 2 mm MNI grid, of about 0.5 GB each. Both
sides are whole processes that use every core, and brain_decoding starts with an empty cache.
"""

import argparse
import gzip
import json
import os
import struct
import sys
import tempfile
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from processes import time_python
from scipy.spatial import KDTree

from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.sources import SourceConfig, load_samples

SHAPE, REPETITION_TIME, REGION_COUNT = (91, 109, 91), 2.0, 400
AFFINE = np.array([[-2, 0, 0, 90], [0, 2, 0, -126], [0, 0, 2, -72], [0, 0, 0, 1.0]])
SPACE = "space-MNI152NLin6Asym_res-2"
DISTINCT_VOLUME_COUNT = 40
MAX_DIFFERENCE = 0.01
"""In standard deviations of a region's series. nilearn denoises these runs in float32."""

PEER_SCRIPT = """
import sys
from pathlib import Path
import numpy
from joblib import Parallel, delayed
from nilearn.interfaces.fmriprep import load_confounds
from nilearn.maskers import NiftiLabelsMasker

def extract_signals(masker, path):
    confounds, sample_mask = load_confounds(str(path), ("motion", "wm_csf", "high_pass"))
    return masker.transform(path, confounds, sample_mask)

directory, atlas, output = map(Path, sys.argv[1:])
masker = NiftiLabelsMasker(atlas, detrend=True, standardize=None, reports=False).fit()
paths = sorted(directory.glob("sub-*/func/*_desc-preproc_bold.nii.gz"))
numpy.save(output, Parallel(-1)(delayed(extract_signals)(masker, path) for path in paths))
"""


def create_anatomy(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return an ellipsoidal brain mask, and an atlas of its outer shell with Schaefer's volume."""
    voxels = np.moveaxis(np.indices(SHAPE), 0, -1)
    radius = np.linalg.norm((voxels - (45, 54, 42)) / (36, 44, 35), axis=-1)
    is_cortex, labels = (radius > 0.72) & (radius < 0.98), np.zeros(SHAPE, np.int16)
    centres = rng.choice(voxels[is_cortex], REGION_COUNT, replace=False)
    labels[is_cortex] = 1 + KDTree(centres).query(voxels[is_cortex])[1]
    return radius < 1, labels


def simulate_volume(mask: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> bytes:
    """Return a frame as stored. fMRIPrep masks nothing; only voxels outside the slab are zero."""
    signals = 5 * rng.standard_normal(REGION_COUNT + 1)
    volume = np.where(mask, 800, 40) + signals[labels] + 12 * rng.standard_normal(SHAPE)
    volume[..., :7] = volume[..., 79:] = 0
    return volume.astype(np.float32).tobytes("F")


def compress_block(contents: bytes) -> bytes:
    """Deflate at nibabel's level, into blocks that can be concatenated in any order."""
    compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS)
    return compressor.compress(contents) + compressor.flush(zlib.Z_FULL_FLUSH)


def write_run(path: Path, volumes: list[tuple[bytes, bytes]]) -> None:
    """Write an ordinary .nii.gz file from each frame's contents and its `compress_block`."""
    header = nibabel.Nifti1Header()
    header.set_data_shape((*SHAPE, len(volumes)))
    header.set_sform(AFFINE, "mni")
    header.set_zooms((2, 2, 2, REPETITION_TIME))
    header.set_xyzt_units("mm", "sec")
    header.set_data_offset(352)
    prefix, checksum, byte_count = header.binaryblock + bytes(4), 0, 0
    empty_file = gzip.compress(b"")  # 10 bytes of header, a final block, and 8 bytes of trailer
    with path.open("wb") as file:
        file.write(empty_file[:10])
        for contents, compressed in [(prefix, compress_block(prefix)), *volumes]:
            file.write(compressed)
            checksum, byte_count = zlib.crc32(contents, checksum), byte_count + len(contents)
        file.write(empty_file[10:-8] + struct.pack("<II", checksum, byte_count % 2**32))


def simulate_confounds(frame_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return a table with fMRIPrep's columns, including two non-steady-state frames."""
    columns: dict[str, np.ndarray] = {}
    motion = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
    for name in ("global_signal", "csf", "white_matter", *motion):
        values = rng.normal(0, 0.02, frame_count).cumsum()
        values = values if name in motion else 800 + 50 * values
        derivative = np.diff(values, prepend=np.nan)
        columns |= {name: values, f"{name}_derivative1": derivative}
        columns |= {f"{name}_power2": values**2, f"{name}_derivative1_power2": derivative**2}
    columns["framewise_displacement"] = sum(abs(columns[f"{name}_derivative1"]) for name in motion)
    columns |= {f"a_comp_cor_{i:02}": rng.normal(0, 0.07, frame_count) for i in range(100)}
    phases = np.pi * (np.arange(frame_count) + 0.5) / frame_count
    cosine_count = int(2 * frame_count * REPETITION_TIME / 128)
    columns |= {f"cosine{i:02}": 0.1 * np.cos((i + 1) * phases) for i in range(cosine_count)}
    columns |= {f"non_steady_state_outlier{i:02}": np.eye(frame_count)[i] for i in range(2)}
    return pd.DataFrame(columns)


def write_directory(directory: Path, atlas_path: Path, run_count: int, frame_count: int) -> None:
    """Write two tasks per subject. Runs draw on one pool of volumes, as compression is slow."""
    rng = np.random.default_rng(0)
    mask, labels = create_anatomy(rng)
    nibabel.Nifti1Image(labels, AFFINE).to_filename(atlas_path)
    volumes = [simulate_volume(mask, labels, rng) for _ in range(DISTINCT_VOLUME_COUNT)]
    pool = [(volume, compress_block(volume)) for volume in volumes]
    for index in range(run_count):
        subject = f"sub-{index // 2:03}"
        (parent := directory / subject / "func").mkdir(parents=True, exist_ok=True)
        stem = parent / f"{subject}_task-{('motor', 'rest')[index % 2]}"
        frames = [pool[choice] for choice in rng.integers(len(pool), size=frame_count)]
        write_run(Path(f"{stem}_{SPACE}_desc-preproc_bold.nii.gz"), frames)
        sidecar = json.dumps({"RepetitionTime": REPETITION_TIME, "SkullStripped": False})
        Path(f"{stem}_{SPACE}_desc-preproc_bold.json").write_text(sidecar)
        mask_image = nibabel.Nifti1Image(mask.astype(np.uint8), AFFINE)
        mask_image.to_filename(f"{stem}_{SPACE}_desc-brain_mask.nii.gz")
        simulate_confounds(frame_count, rng).to_csv(
            f"{stem}_desc-confounds_timeseries.tsv", sep="\t", na_rep="n/a", index=False
        )
        Path(f"{stem}_desc-confounds_timeseries.json").write_text("{}")


def compute_difference(directory: Path, atlas_path: Path, expected: np.ndarray) -> float:
    """Return the largest difference from `expected` (runs, frames, regions), in its deviations."""
    samples = load_samples(SourceConfig(str(directory), read=ReadOptions(atlas=str(atlas_path))))
    actual = np.stack([samples.get_values(index) for index in range(len(samples))])
    return float((abs(actual - expected) / expected.std(axis=1, keepdims=True)).max())


def main() -> None:
    """Print both sides' times and their ratio, and fail if their results differ."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=6)
    parser.add_argument("--frames", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        directory, atlas_path, output = root / "fmriprep", root / "atlas.nii.gz", root / "peer.npy"
        os.environ["BRAIN_DECODING_CACHE"] = str(root / "cache")
        write_directory(directory, atlas_path, options.runs, options.frames)
        file_bytes = np.mean([path.stat().st_size for path in directory.rglob("*_bold.nii.gz")])
        print(
            f"{options.runs} simulated runs of {options.frames} frames, {file_bytes / 1e6:.0f} MB "
            f"each ({file_bytes / (4 * np.prod(SHAPE) * options.frames):.0%} of uncompressed)"
        )
        source = f"--data.source={directory}", f"--data.read.atlas={atlas_path}"
        own = time_python(["-m", "brain_decoding", "inspect", *source])
        print(f"{own}  brain_decoding inspect", flush=True)
        peer = time_python(["-c", PEER_SCRIPT, directory, atlas_path, output])
        print(f"{peer}  nilearn's NiftiLabelsMasker and load_confounds")
        print(f"Speed-up: {peer.wall / own.wall:.1f}x wall, {peer.cpu / own.cpu:.1f}x CPU")
        difference = compute_difference(directory, atlas_path, np.load(output))
        print(f"Largest difference: {difference:.1e} standard deviations")
        if not difference < MAX_DIFFERENCE:
            sys.exit(f"The results differ by more than {MAX_DIFFERENCE} standard deviations.")


if __name__ == "__main__":
    main()
