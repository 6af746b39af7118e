"""Time the GCN's features and first epoch against tsfresh, karateclub and PyG's GCNConv.

    python benchmarks/gcn_pipeline.py DATA/hcp360/tasks.csv

It needs karateclub (docs/installation.md). Each side reads training and validation scans, computes
the features of configs/gcn.yaml with no cache, trains one epoch and validates. `fit` uses several
windows of each scan. The peer is timed with as many windows, and with one graph of each whole scan.
It fits nothing across scans, so its time per scan is measured on a subset.

Times are CPU seconds after a warm-up, so they exclude imports. Unknown options are passed to `fit`.
"""

import argparse
import os
import tempfile
from contextlib import chdir
from pathlib import Path

import networkx
import numpy as np
import pandas as pd
import torch
import yaml
from epoch_times import RUN_DIRECTORY, get_cpu_seconds, run_fit, time_epochs
from peers import SparseGCN
from scipy.stats import zscore
from tsfresh import extract_features

from brain_decoding.data.windows import choose_window_length
from brain_decoding.features.statistics import PAPER_STATISTICS
from brain_decoding.pyg import import_pyg
from brain_decoding.runtime import tune_process

WARM_UP_OPTIONS = ["--name=warm_up", "--data.simulation.subjects=5", "--trainer.max_steps=1"]


def build_peer_graph(series: np.ndarray, label: int, features: dict):
    """Return a PyG graph of `series` (frames, regions), with the config's `features`."""
    from karateclub import NetMF

    frame_count, region_count = series.shape
    table = pd.DataFrame(
        {"id": np.arange(region_count).repeat(frame_count), "value": zscore(series).T.ravel()}
    )
    statistics = extract_features(
        table, PAPER_STATISTICS, column_id="id", n_jobs=0, disable_progressbar=True
    )
    weights = np.arctanh(np.corrcoef(series.T) - np.eye(region_count)).clip(min=0)
    is_edge = weights >= np.sort(weights)[:, [-features["edges"]["nearest"]]]
    weights *= is_edge | is_edge.T
    model = NetMF(dimensions=features["embedding"]["dimensions"])
    model.fit(networkx.from_numpy_array(weights))
    nodes = torch.tensor(np.hstack([statistics, model.get_embedding()]), dtype=torch.float32)
    edges, edge_weights = import_pyg().utils.dense_to_sparse(torch.from_numpy(weights).float())
    return import_pyg().data.Data(nodes, edges, edge_weight=edge_weights, y=torch.tensor([label]))


def run_peer(scans: pd.DataFrame, settings: dict, same_windows: bool) -> int:
    """Compute the graphs of `scans`, train one epoch and validate. Return the graph count."""
    classes, labels = np.unique(scans["label"], return_inverse=True)
    graphs: dict[str, list] = {"train": [], "val": []}
    runs = [np.load(path).astype(np.float64) for path in scans["path"]]
    length = choose_window_length(np.array(list(map(len, runs))), labels.astype(str))
    for series, split, label in zip(runs, scans["split"], labels, strict=True):
        windows = [series]
        if same_windows:
            starts = np.linspace(0, len(series) - length, settings["cached_windows"])
            windows = [series[start : start + length] for start in starts.astype(int)]
        graphs[split] += [build_peer_graph(x, label, settings["features"]) for x in windows]
    std, mean = torch.std_mean(torch.cat([graph.x for graph in graphs["train"]]), dim=0)
    network = SparseGCN(len(mean), len(classes))
    optimizer = torch.optim.Adam(network.parameters())
    for split, members in graphs.items():
        is_training = split == "train"
        network.train(is_training)
        for batch in import_pyg().loader.DataLoader(members, settings["batch_size"], is_training):
            nodes = ((batch.x - mean) / std.clamp(min=1e-4)).unflatten(0, (len(batch), -1))
            with torch.set_grad_enabled(is_training):
                logits = network(nodes, batch.edge_index, batch.edge_weight)
                loss = torch.nn.functional.cross_entropy(logits, batch.y)
            if is_training:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    return sum(map(len, graphs.values()))


def main() -> None:
    """Print each side's CPU time per scan, and the ratios."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("source", type=Path, help="a manifest of .npy scans")
    parser.add_argument("--subjects", type=int, default=30, help="use this many subjects")
    parser.add_argument("--peer_scans", type=int, default=14, help="of each split")
    args, fit_options = parser.parse_known_args()
    tune_process()
    scans = pd.read_csv(args.source).drop(columns="fold", errors="ignore")
    scans = scans[scans["subject"].isin(scans["subject"].unique()[: args.subjects])]
    scans["path"] = [str(args.source.resolve().parent / path) for path in scans["path"]]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["BRAIN_DECODING_CACHE"] = str(Path(directory, "cache"))
        scans.to_csv("scans.csv", index=False)
        run_fit("gcn", WARM_UP_OPTIONS)
        (seconds,) = time_epochs("gcn", 1, ["--data.source=scans.csv", *fit_options])
        settings = yaml.safe_load((RUN_DIRECTORY / "config.yaml").read_text())["data"]
        scans["split"] = pd.read_csv(RUN_DIRECTORY / "split.csv")["split"].to_numpy()
    scans = scans[scans["split"].isin(["train", "val"])]
    ours = seconds / len(scans)
    print(f"ours, {len(scans)} scans: {ours:.3f} CPU s per scan", flush=True)
    scans = scans.groupby("split").head(args.peer_scans)
    build_peer_graph(np.load(scans["path"].iloc[0]), 0, settings["features"])
    for same_windows in (True, False):
        start = get_cpu_seconds()
        graph_count = run_peer(scans, settings, same_windows)
        peer = (get_cpu_seconds() - start) / len(scans)
        print(
            f"peer, {graph_count} graphs of {len(scans)} scans: {peer:.3f} CPU s per scan, "
            f"ratio {peer / ours:.1f}"
        )


if __name__ == "__main__":
    main()
