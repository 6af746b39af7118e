"""Write and read small data sets in the supported file formats."""

from collections import defaultdict

import numpy as np
import pandas as pd
import torch

from brain_decoding.readers.simulator import SimulationConfig, simulate_samples

SMALL_COHORT = {"subjects": 10, "regions": 8, "tasks": 3, "frames": 60, "signal": 2.0}


def simulate_small_cohort(**simulation):
    defaults = dict(SMALL_COHORT)
    if simulation.get("design") == "trait":
        del defaults["tasks"]
    return simulate_samples(SimulationConfig(**defaults | simulation))


def simulate_arrays(**simulation):
    """Return simulated scans, labels and subjects in the form that the Python API accepts."""
    samples = simulate_small_cohort(**simulation)
    scans = [samples.get_values(index) for index in range(len(samples))]
    return scans, samples.labels, samples.get_column("subject")


def read_manifest_arrays(manifest):
    """Read a manifest's scans, labels and subjects without the package. TSVs give DataFrames."""
    table = read_table(manifest)
    paths = [manifest.parent / path for path in table["path"]]
    scans = [np.load(p) if p.suffix == ".npy" else pd.read_csv(p, sep="\t") for p in paths]
    return scans, table["label"].to_numpy(str), table["subject"].to_numpy(str)


def write_dataset(directory, suffix=".npy", prefix="", transform=None, **simulation):
    """Write one file per simulated scan, and return the path of their manifest."""
    samples = simulate_small_cohort(**simulation)
    directory.mkdir(parents=True, exist_ok=True)
    table = samples.metadata.assign(
        path=[f"scan{index:03d}{suffix}" for index in range(len(samples))],
        subject=prefix + samples.metadata["subject"].str[-3:],
    )
    for index, name in enumerate(table["path"]):
        values = (transform or np.asarray)(samples.get_values(index))
        if suffix == ".npy":
            np.save(directory / name, values)
        else:
            columns = [f"region {letter}" for letter in "abcdefghijklmnop"[: values.shape[1]]]
            pd.DataFrame(values, columns=columns).to_csv(directory / name, sep="\t", index=False)
    table.to_csv(directory / "scans.csv", index=False)
    return directory / "scans.csv"


def read_table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def read_probabilities(path):
    return pd.read_csv(path).filter(regex="^p_").to_numpy()


def write_neurograph(path, labels, region_count=6):
    """Write collated PyG graphs in NeuroGraph's format, and return their matrices.

    The file references the same classes as one saved by PyG 2.1 to 2.4, whose `slices` is a
    `defaultdict`.
    """
    from torch_geometric.data import Data, InMemoryDataset

    rng = np.random.default_rng(0)
    matrices = np.stack([np.corrcoef(rng.normal(size=(region_count, 30))) for _ in labels])
    matrices = torch.tensor(matrices * (1 - np.eye(region_count)), dtype=torch.float32)
    graphs = [
        Data(x=matrix, edge_index=(matrix > 0.2).nonzero().T, y=label)
        for matrix, label in zip(matrices, np.asarray(labels).tolist(), strict=True)
    ]
    data, slices = InMemoryDataset.collate(graphs)
    torch.save((data, defaultdict(dict, slices)), path)
    return matrices
