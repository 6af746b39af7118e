"""Compare BrainClassifier with nilearn's tangent space and scikit-learn's logistic regression.

    python benchmarks/estimator.py DATA/hcp/scans.csv --folds 5

Each estimator is cross-validated on the manifest's folds in its own process, so that imports and
warm-up are included. Times are in seconds, and exclude reading the files.
"""

import argparse
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

ESTIMATORS = ("recommended", "no_groups", "by_scan", "linear", "nilearn", "nilearn_untuned")


def load_manifest(path: Path) -> tuple[list[np.ndarray], pd.DataFrame]:
    """Return the samples, each (frames, regions), and the table of a manifest of .npy runs."""
    manifest = pd.read_csv(path)
    runs = {name: np.load(path.parent / name).astype(np.float32) for name in {*manifest["path"]}}
    rows = manifest.to_dict("records")
    return [runs[row["path"]][row.get("start") : row.get("stop")] for row in rows], manifest


def fit_estimator(
    name: str, samples: list[np.ndarray], labels: np.ndarray, subjects: np.ndarray
) -> Any:
    """Import and fit the estimator called `name`, one of `ESTIMATORS`, and return it."""
    if not name.startswith("nilearn"):
        from brain_decoding import BrainClassifier

        if name in ("no_groups", "by_scan"):
            split_unit = "scan" if name == "by_scan" else "subject"
            return BrainClassifier(settings={"data.split.by": split_unit}).fit(samples, labels)
        return BrainClassifier(name).fit(samples, labels, subjects)

    from nilearn.connectome import ConnectivityMeasure
    from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
    from sklearn.model_selection import GroupKFold
    from sklearn.pipeline import make_pipeline

    warnings.simplefilter("ignore")
    classifier = LogisticRegression(max_iter=1000)
    if name == "nilearn":  # tuned on held-out subjects, like BrainClassifier
        inner_folds = list(GroupKFold(5).split(labels, groups=subjects))
        classifier = LogisticRegressionCV(cv=inner_folds, max_iter=1000)
    tangent = ConnectivityMeasure(kind="tangent", vectorize=True)
    return make_pipeline(tangent, classifier).fit(samples, labels)


def cross_validate(name: str, manifest_path: Path, max_folds: int) -> str:
    """Return a Markdown table row with the times, accuracy and log loss of one estimator."""
    samples, manifest = load_manifest(manifest_path)
    labels, subjects = manifest["label"].to_numpy(str), manifest["subject"].to_numpy(str)
    seconds, is_correct, losses = [], [], []
    for fold in sorted(set(manifest["fold"]))[:max_folds]:
        train, test = map(np.flatnonzero, (manifest["fold"] != fold, manifest["fold"] == fold))
        start_time = time.perf_counter()
        model = fit_estimator(name, [samples[i] for i in train], labels[train], subjects[train])
        probabilities = model.predict_proba([samples[i] for i in test])
        seconds.append(time.perf_counter() - start_time)
        is_correct += list(model.classes_[probabilities.argmax(axis=1)] == labels[test])
        losses += list(-np.log(probabilities[labels[test][:, None] == model.classes_]))
    warm_seconds = f"{np.mean(seconds[1:]):.2f}" if seconds[1:] else ""
    times = f"{seconds[0]:.2f} | {warm_seconds} | {sum(seconds):.1f}"
    return f"| {name} | {times} | {np.mean(is_correct):.3f} | {np.mean(losses):.3f} |"


def main() -> None:
    """Print one table row per estimator."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--folds", type=int, default=5, help="maximum number of folds")
    parser.add_argument("--contenders", nargs="+", choices=ESTIMATORS, default=ESTIMATORS)
    args = parser.parse_args()
    print("| | First fold, with imports | A later fold | All | Accuracy | Log loss |")
    for name in args.contenders:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(cross_validate, name, args.manifest, args.folds).result(), flush=True)


if __name__ == "__main__":
    main()
