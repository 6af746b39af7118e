"""Cross-validate the usual decoders on the folds that `crossval` uses.

    python benchmarks/decoder_peers.py blocks DATA/hcp360/conditions.csv
    python benchmarks/decoder_peers.py blocks DATA/hcp360/conditions.csv --transfer
    python benchmarks/decoder_peers.py tuned_blocks DATA/hcp360/conditions.csv --fold 0
    python benchmarks/decoder_peers.py tangent DATA/hcp/scans.csv
    python benchmarks/decoder_peers.py betas DATA/betas/scans.csv
    python benchmarks/decoder_peers.py voxels DATA/haxby

It imports nothing from this package, so its run time is that of a researcher's own script.
"""

import argparse
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold

DELAY_SECONDS = 5
BLOCK_PENALTIES, TANGENT_PENALTIES = (10, 100, 1000), (0.01, 1, 100)


def score_folds(
    predict_fold: Callable[[np.ndarray, np.ndarray], np.ndarray],
    manifest: pd.DataFrame,
    args: argparse.Namespace,
    job_count: int = 1,
) -> float:
    """Return the pooled accuracy of `predict_fold(is_training, is_test)`."""
    splits = []
    for fold in manifest["fold"].unique() if args.fold is None else [args.fold]:
        is_training, is_test = manifest["fold"] != fold, manifest["fold"] == fold
        if args.transfer:
            is_used, is_lr = manifest["task"].isin(["motor", "wm"]), manifest["direction"] == "LR"
            is_training, is_test = is_training & is_used & is_lr, is_test & is_used & ~is_lr
        splits.append((is_training.to_numpy(), is_test.to_numpy()))
    predicted = Parallel(job_count)(delayed(predict_fold)(*split) for split in splits)
    labels = np.concatenate([manifest["label"][is_test] for _, is_test in splits])
    return float(np.mean(np.concatenate(predicted) == labels))


def tune_logistic(
    features: np.ndarray, manifest: pd.DataFrame, penalties: tuple[float, ...], job_count: int
) -> GridSearchCV:
    """Fit logistic regression with the best of `penalties` in three folds of subjects."""
    model = LogisticRegression(max_iter=300)
    search = GridSearchCV(model, {"alpha": penalties}, cv=GroupKFold(3), n_jobs=job_count)
    return search.fit(features, manifest["label"].to_numpy(str), groups=manifest["subject"])


def score_blocks(args: argparse.Namespace) -> float:
    """Score logistic regression on all frames of blocks from z-scored runs."""

    @lru_cache(maxsize=1)
    def load_run(name: str) -> np.ndarray:
        values = np.load(args.source.parent / name).astype(np.float32)
        return (values - values.mean(axis=0)) / values.std(axis=0)

    def predict_fold(is_training: np.ndarray, is_test: np.ndarray) -> np.ndarray:
        if args.problem == "tuned_blocks":
            model = tune_logistic(blocks[is_training], manifest[is_training], BLOCK_PENALTIES, -1)
        else:
            model = LogisticRegression(alpha=100, max_iter=300)
            model.fit(blocks[is_training], manifest["label"][is_training].to_numpy(str))
        return model.predict(blocks[is_test])

    manifest = pd.read_csv(args.source)
    rows = manifest.itertuples()
    blocks = np.array([load_run(row.path)[row.start : row.stop].ravel() for row in rows])
    return score_folds(predict_fold, manifest, args)


def score_tangent(args: argparse.Namespace) -> float:
    """Score tuned logistic regression on nilearn's tangent space, with folds on all cores.

    The tangent space is fitted once per fold, outside the tuning, which is the fastest way.
    """
    from nilearn.connectome import ConnectivityMeasure

    def predict_fold(is_training: np.ndarray, is_test: np.ndarray) -> np.ndarray:
        training, test = (
            [np.load(args.source.parent / name).astype(float) for name in manifest["path"][is_used]]
            for is_used in (is_training, is_test)
        )
        measure = ConnectivityMeasure(kind="tangent", vectorize=True)
        features = measure.fit_transform(training)
        model = tune_logistic(features, manifest[is_training], TANGENT_PENALTIES, 1)
        return model.predict(measure.transform(test))

    manifest = pd.read_csv(args.source)
    return score_folds(predict_fold, manifest, args, job_count=-1 if args.fold is None else 1)


def score_betas(args: argparse.Namespace) -> float:
    """Score linear discriminant analysis with Ledoit-Wolf shrinkage."""

    def predict_fold(is_training: np.ndarray, is_test: np.ndarray) -> np.ndarray:
        model = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
        model.fit(features[is_training], manifest["label"][is_training].to_numpy(str))
        return model.predict(features[is_test])

    manifest = pd.read_csv(args.source)
    features = np.array([np.load(args.source.parent / name) for name in manifest["path"]])
    return score_folds(predict_fold, manifest, args)


def score_voxels(args: argparse.Namespace) -> float:
    """Score nilearn's `Decoder` on block means, leaving one run out, with folds on all cores."""
    import nibabel
    from nilearn.decoding import Decoder
    from nilearn.image import index_img
    from nilearn.maskers import NiftiMasker

    def predict_fold(is_training: np.ndarray, is_test: np.ndarray) -> np.ndarray:
        decoder = Decoder(mask=mask, standardize="zscore_sample")
        decoder.fit(index_img(images, is_training), manifest["label"][is_training].to_numpy(str))
        return decoder.predict(index_img(images, is_test))

    mask, means, rows = args.source / "mask.nii.gz", [], []
    masker = NiftiMasker(mask, detrend=True, standardize="zscore_sample").fit()
    for run, path in enumerate(sorted(args.source.glob("*_bold.nii.gz"))):
        values, repetition_time = masker.transform(path), nibabel.load(path).header.get_zooms()[3]
        events = pd.read_csv(str(path).replace("bold.nii.gz", "events.tsv"), sep="\t")
        for event in events.itertuples():
            start = round((event.onset + DELAY_SECONDS) / repetition_time)
            means.append(values[start : start + round(event.duration / repetition_time)].mean(0))
            rows.append({"label": event.trial_type, "fold": run})
    images, manifest = masker.inverse_transform(np.array(means)), pd.DataFrame(rows)
    return score_folds(predict_fold, manifest, args, job_count=-1)


def main() -> None:
    """Print the accuracy."""
    scorers = {
        "blocks": score_blocks,
        "tuned_blocks": score_blocks,
        "tangent": score_tangent,
        "betas": score_betas,
        "voxels": score_voxels,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=scorers)
    parser.add_argument("source", type=Path)
    parser.add_argument("--fold", type=int, help="only this fold")
    parser.add_argument("--transfer", action="store_true", help="from LR to RL runs")
    args = parser.parse_args()
    print(f"accuracy {scorers[args.problem](args):.3f}")


if __name__ == "__main__":
    main()
