"""Derive data sets for robustness checks of the recommended model from a real data set.

    python benchmarks/cohorts.py DATA/hcp/scans.csv OUT

OUT/cut drops up to 40 frames from the start of each sample. OUT/matrices holds each sample's
Pearson matrix. OUT/drift holds AR(1) noise of the same lengths, z-scored per sample as in many
pipelines.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.signal import lfilter
from scipy.stats import zscore

from brain_decoding.features.connectivity import pearson
from brain_decoding.readers.sources import SourceConfig, load_samples

MAX_DROPPED_FRAMES = 40


def main() -> None:
    """Write each derived data set as .npy files and a manifest."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    samples, rng = load_samples(SourceConfig(args.source)), np.random.default_rng(0)
    transforms = {
        "matrices": lambda scan: pearson(torch.tensor(scan)[None])[0].numpy(),
        "drift": lambda scan: zscore(lfilter([1], [1, -0.9], rng.normal(size=scan.shape), axis=0)),
    }
    if samples.lengths.min() > 2 * MAX_DROPPED_FRAMES:
        transforms["cut"] = lambda scan: scan[rng.integers(MAX_DROPPED_FRAMES + 1) :]
    manifest = samples.metadata.drop(columns=["start", "stop"], errors="ignore")
    manifest["path"] = [f"{index}.npy" for index in range(len(samples))]
    for name, transform in transforms.items():
        (directory := args.output / name).mkdir(parents=True)
        for index, path in enumerate(manifest["path"]):
            np.save(directory / path, transform(samples.get_values(index)))
        manifest.to_csv(directory / "scans.csv", index=False)


if __name__ == "__main__":
    main()
