"""Measure how often held-out samples, unchanged or corrupted, are marked as novel.

python benchmarks/novelty.py DATA/hcp/scans.csv
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.signal import lfilter

from brain_decoding.core.split_plan import SplitPlan
from brain_decoding.data.novelty import NoveltyDetector
from brain_decoding.readers.sources import SourceConfig, load_samples
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.folds import assign_folds
from brain_decoding.splitting.groups import compute_group_ids

SAMPLES_PER_FOLD, CORRUPTED_SAMPLES_PER_FOLD = 500, 50
rng = np.random.default_rng(1)
CORRUPTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "white noise": lambda x: rng.normal(size=x.shape),
    "AR(1) noise": lambda x: lfilter([1], [1, -0.9], rng.normal(size=x.shape), axis=0),
    "permuted": lambda x: rng.permutation(x, axis=1),
    "reversed": lambda x: x[:, ::-1],
    "halves swapped": lambda x: np.roll(x, x.shape[1] // 2, axis=1),
}


def main() -> None:
    """Print the marked percentage for each corruption, pooled over the source's folds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    samples, marks = load_samples(SourceConfig(parser.parse_args().source)), defaultdict(list)
    folds, groups = assign_folds(samples, SplitConfig()), compute_group_ids(samples, SplitConfig())
    for fold in np.unique(folds):
        plan = SplitPlan(np.where(folds == fold, "test", "train"), groups)
        detector = NoveltyDetector.fit(samples, plan, int(np.quantile(samples.lengths, 0.05)))
        assert detector, "too few subjects or regions"
        indices = rng.permutation(plan.get_indices("test"))[:SAMPLES_PER_FOLD]
        marks["unchanged"].extend(detector.find_novel_samples(samples, indices))
        for name, corrupt in CORRUPTIONS.items():
            arrays = [corrupt(samples.get_values(i)) for i in indices[:CORRUPTED_SAMPLES_PER_FOLD]]
            lengths = np.array(list(map(len, arrays)))
            offsets = lengths.cumsum() - lengths
            corrupted = replace(samples, values=np.vstack(arrays), offsets=offsets, lengths=lengths)
            marks[name].extend(detector.find_novel_samples(corrupted, np.arange(len(arrays))))
    for name, values in marks.items():
        print(f"{name}: {np.mean(values):.1%} of {len(values)}")


if __name__ == "__main__":
    main()
