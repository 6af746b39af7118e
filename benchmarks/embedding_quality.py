"""Measure how well node embeddings preserve the structure of real connectomes.

    python benchmarks/embedding_quality.py links --data DATA/glasser360
    python benchmarks/embedding_quality.py alignment --data DATA/hcp --frames 176

links: hold out half of a graph's edges, embed the rest, and classify held-out against absent edges.
alignment: decode a data set's labels from embeddings alone, with and without `align`.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression, RidgeClassifierCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from brain_decoding.features.connectivity import fisher_z, pearson
from brain_decoding.features.edges import Edges, select_edges
from brain_decoding.features.embeddings import Embedding, embed
from brain_decoding.features.embeddings.config import NATIVE_METHODS


def score_link_prediction(window: Tensor, embedding: Embedding) -> tuple[float, float]:
    """Score the prediction of held-out edges in the graph of the strongest 10% of connections.

    Args:
        window: (frames, regions).
        embedding: The method to evaluate.

    Returns:
        The AUROC of cosine similarity, and that of logistic regression on the Hadamard product of
        two regions' vectors, as in the Node2Vec paper.
    """
    graph = select_edges(pearson(window[None]), Edges(weighted=False))[0]
    pairs = np.random.default_rng(0).permutation(np.transpose(np.triu_indices(len(graph), 1)))
    is_edge = graph.numpy()[*pairs.T] > 0
    is_held_out = np.arange(len(pairs)) % 2 == 0
    graph[*pairs[is_held_out].T] = graph[*pairs[is_held_out].T[::-1]] = 0
    vectors = embed(graph[None], embedding)[0].numpy()
    # Pairs with an isolated region are trivial negatives, and would inflate a zero vector's score.
    is_embedded = (graph.sum(dim=1) > 0).numpy()[pairs].all(axis=1)
    train, test = is_embedded & ~is_held_out, is_embedded & is_held_out

    products = vectors[pairs].prod(axis=1)
    norm_products = np.linalg.norm(vectors, axis=1)[pairs].prod(axis=1)
    cosines = products.sum(axis=1) / norm_products.clip(min=1e-12)
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    logits = model.fit(products[train], is_edge[train]).decision_function(products[test])
    return roc_auc_score(is_edge[test], cosines[test]), roc_auc_score(is_edge[test], logits)


def report_links(directory: Path, frame_count: int, embeddings: list[Embedding]) -> None:
    """Print link prediction AUROCs, averaged over the first and last window of each run."""
    runs = [torch.from_numpy(np.load(path)).float() for path in sorted(directory.glob("*.npy"))]
    windows = [window for run in runs for window in (run[:frame_count], run[-frame_count:])]
    print("| Method | Back end | AUROC, cosine | AUROC, regression |\n|---|---|---|---|")
    for embedding in embeddings:
        cosine, regression = np.mean([score_link_prediction(w, embedding) for w in windows], axis=0)
        print(f"| {embedding.method} | {embedding.backend} | {cosine:.3f} | {regression:.3f} |")


def report_alignment(
    directory: Path, frame_count: int, embeddings: list[Embedding], edge_fraction: float
) -> None:
    """Print the accuracy of a linear probe on each embedding, without and with alignment."""
    manifest = pd.read_csv(directory / "scans.csv")
    starts = manifest.get("start", [0] * len(manifest))
    windows = [
        np.load(directory / path, mmap_mode="r")[start : start + frame_count]
        for path, start in zip(manifest["path"], starts, strict=True)
    ]
    connectivity = fisher_z(pearson(torch.from_numpy(np.stack(windows)).float()))
    graphs = select_edges(connectivity, Edges(share=edge_fraction))
    labels, folds = pd.factorize(manifest["label"])[0], PredefinedSplit(manifest["fold"])

    def compute_accuracy(embedding: Embedding) -> float:
        """Cross-validate a ridge classifier on the manifest's folds."""
        features = embed(graphs, embedding).flatten(1).double().numpy()
        probe = RidgeClassifierCV(alphas=np.logspace(-2, 3, 6) * features.var(axis=0).sum())
        return np.mean(cross_val_predict(probe, features, labels, cv=folds) == labels)

    print("| Method | Back end | Accuracy, unaligned | Accuracy, aligned |\n|---|---|---|---|")
    for embedding in embeddings:
        unaligned, aligned = (compute_accuracy(replace(embedding, align=a)) for a in (False, True))
        print(f"| {embedding.method} | {embedding.backend} | {unaligned:.3f} | {aligned:.3f} |")


def main() -> None:
    """Print the selected measure for each method and back end."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["links", "alignment"])
    parser.add_argument(
        "--data", type=Path, required=True, help="directory of .npy runs, or with a scans.csv"
    )
    parser.add_argument("--frames", type=int, default=284, help="frames per window")
    parser.add_argument("--share", type=float, default=0.1, help="edge fraction, for alignment")
    parser.add_argument("--methods", nargs="+", default=NATIVE_METHODS)
    parser.add_argument("--backends", nargs="+", default=["native", "karateclub"])
    args = parser.parse_args()

    embeddings = [Embedding(name, backend) for name in args.methods for backend in args.backends]
    if args.measure == "links":
        report_links(args.data, args.frames, embeddings)
    else:
        report_alignment(args.data, args.frames, embeddings, args.share)


if __name__ == "__main__":
    main()
