"""Write small block and event-related data sets, whose conditions differ in activation."""

import nibabel
import numpy as np
import pandas as pd

from brain_decoding.readers.simulator_activation import generate_runs
from brain_decoding.readers.simulator_config import SimulationConfig
from support import pipelines

REPETITION_TIME, BLOCK_FRAMES = 2.0, 8
MASK = np.arange(24).reshape(4, 3, 2) % 5 > 1
FEATURE_COUNT = int(MASK.sum())


def write_image(path, values, mask=MASK, is_flipped=False):
    """Write rows of `mask`'s voxels as a 4D image, optionally with its first axis reversed."""
    volumes, affine = np.ones((*mask.shape, len(values)), np.float32), np.eye(4)
    volumes[mask] = values.T
    if is_flipped:
        volumes, affine[0] = volumes[::-1], (-1, 0, 0, len(mask) - 1)
    nibabel.Nifti1Image(volumes, affine).to_filename(path)
    return path


def write_mask(path, mask=MASK):
    return pipelines.write_volume_atlas(path, mask.astype(np.int16))


def write_runs(directory, design, suffix=".npy", subjects=8):
    """Write one run per subject with its sidecars, and return a table with one row per event.

    Blocks have `start` and `stop`, and trials have `onset`. Paths are absolute.
    """
    config = SimulationConfig(subjects, FEATURE_COUNT, 3, signal=1.5, design=design, runs=1)
    directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for index, (_, scan, schedule) in enumerate(generate_runs(config)):
        stem = directory / f"sub-{index}_task-demo"
        path = directory / f"{stem.name}_timeseries{suffix}"
        (np.save if suffix == ".npy" else write_image)(path, scan.values)
        pipelines.write_json(path.with_suffix(".json"), RepetitionTime=REPETITION_TIME)
        labels = np.array(["face", "house", "tool"])[schedule.conditions]
        events = list(zip(schedule.onsets, [schedule.duration] * len(labels), labels, strict=True))
        pipelines.write_events(directory / f"{stem.name}_events.tsv", *events)
        for onset, _, label in events:
            start = int(np.ceil((onset + 5) / REPETITION_TIME))
            times = {"start": start, "stop": start + BLOCK_FRAMES}
            times = times if design == "blocks" else {"onset": onset}
            rows.append({"path": str(path), "subject": f"sub-{index}", "label": label} | times)
    return pd.DataFrame(rows)


def simulate_vectors(sample_count, feature_count=FEATURE_COUNT, class_count=3, signal=1.0, seed=0):
    """Return independent Gaussian samples with correlated features, and their class indices."""
    rng = np.random.default_rng(seed)
    patterns, modes = (rng.normal(size=(count, feature_count)) for count in (class_count, 3))
    labels = np.arange(sample_count) % class_count
    noise = rng.normal(size=(sample_count, feature_count))
    return signal * patterns[labels] + noise + rng.normal(
        size=(sample_count, 3)
    ) @ modes / 2, labels
