"""Time the feature functions against tsfresh and karateclub, on one thread each.

    python benchmarks/features.py --data DATA/glasser360
    python benchmarks/features.py --data DATA/glasser360 --regions 360 --features netmf randne

All implementations get the same windows or graphs and the same parameters. tsfresh's calculators
are called directly, without its data frames; karateclub's time includes building a networkx graph.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from tsfresh.feature_extraction import feature_calculators

from brain_decoding.features.connectivity import fisher_z, pearson, standardize
from brain_decoding.features.edges import Edges, select_edges
from brain_decoding.features.embeddings import Embedding, embed
from brain_decoding.features.statistics import PAPER_STATISTICS, node_statistics

FRAME_COUNT = 284
PAPER_WINDOW_COUNT = 2114 * 8
EMBEDDINGS = {
    "netmf": Embedding("netmf"),
    "randne": Embedding("randne"),
    "node2vec": Embedding("node2vec"),
    "node2vec-biased": Embedding("node2vec", p=0.5, q=2.0),
    "walklets": Embedding("walklets"),
}
FEATURES = ["statistics", *EMBEDDINGS]


def load_windows(directory: Path, region_count: int) -> Tensor:
    """Split each run into z-scored windows, (windows, frames, regions).

    If the runs have fewer than `region_count` regions, the others are noisy copies of them.
    """
    runs = [torch.from_numpy(np.load(path)).float() for path in sorted(directory.glob("*.npy"))]
    if not runs:
        raise SystemExit(f"--data {directory} contains no .npy file of shape (frames, regions).")
    originals = standardize(torch.cat([run.unfold(0, FRAME_COUNT, FRAME_COUNT).mT for run in runs]))
    windows = originals[..., torch.arange(region_count) % originals.shape[-1]]
    copies = windows[..., originals.shape[-1] :]
    copies += 0.5 * torch.randn(copies.shape, generator=torch.Generator().manual_seed(0))
    return windows


def run_tsfresh(windows: Tensor) -> None:
    """Apply tsfresh's calculators to each region of `windows` (windows, frames, regions)."""
    for series in windows.mT.reshape(-1, FRAME_COUNT).double().numpy():
        for name, parameter_sets in PAPER_STATISTICS.items():
            for parameters in parameter_sets or [{}]:
                getattr(feature_calculators, name)(series, **parameters)


def time_function(function: Callable[[Tensor], object], batch: Tensor, min_seconds: float) -> float:
    """Call `function` for at least `min_seconds`. Return the median CPU milliseconds per item."""
    seconds: list[float] = []
    while not seconds or sum(seconds) < min_seconds:
        start_time = time.process_time()
        function(batch)
        seconds.append(time.process_time() - start_time)
    return 1000 * float(np.median(seconds)) / len(batch)


def time_feature(
    feature: str, windows: Tensor, min_seconds: float, skip_baseline: bool
) -> tuple[float, float]:
    """Return the milliseconds per window of our implementation and of the baseline (or NaN)."""
    if feature == "statistics":
        batch = windows
        ours, baseline = partial(node_statistics, calculators=PAPER_STATISTICS), run_tsfresh
    else:
        batch = select_edges(fisher_z(pearson(windows)), Edges())
        ours = partial(embed, embedding=EMBEDDINGS[feature])

        def baseline(graphs: Tensor) -> None:
            """Embed with karateclub, which must not be imported unless it is timed."""
            embed(graphs, replace(EMBEDDINGS[feature], backend="karateclub"))

    our_ms = time_function(ours, batch, min_seconds)
    if skip_baseline:
        return our_ms, float("nan")
    # A warm-up call keeps lazy imports out of the measurement.
    baseline(batch[:1, :20, :20] if feature in EMBEDDINGS else batch[:1, :, :2])
    return our_ms, time_function(baseline, batch[:1], min_seconds)


def main() -> None:
    """Print one table row per region count and feature."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="directory of .npy runs")
    parser.add_argument("--regions", type=int, nargs="+", default=[17, 100, 360, 1000])
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=FEATURES)
    parser.add_argument("--seconds", type=float, default=1.0, help="minimum time per measurement")
    parser.add_argument("--alone", action="store_true", help="skip tsfresh and karateclub")
    args = parser.parse_args()

    torch.set_num_threads(1)
    total_header = f"{PAPER_WINDOW_COUNT:,} windows, min"
    print(f"| Regions | Feature | Ours, ms | Baseline, ms | Ratio | {total_header} |")
    print("|---|---|---|---|---|---|")
    for region_count in args.regions:
        windows = load_windows(args.data, region_count)
        for feature in args.features:
            with threadpool_limits(1):
                our_ms, baseline_ms = time_feature(feature, windows, args.seconds, args.alone)
            print(
                f"| {region_count} | {feature} | {our_ms:.2f} | {baseline_ms:.1f} "
                f"| {baseline_ms / our_ms:.1f} | {our_ms * PAPER_WINDOW_COUNT / 60_000:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
