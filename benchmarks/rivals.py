"""Compare `bnt` and `bolt` with ml4fmri's versions, on the same arrays and the same splits.

    pip install --no-deps --target peers ml4fmri
    PYTHONPATH=peers python benchmarks/rivals.py DATA/hcp/scans.csv --configs bnt
    PYTHONPATH=peers python benchmarks/rivals.py DATA/hcp/scans.csv --configs bolt --steps 2
    PYTHONPATH=peers python benchmarks/rivals.py DATA/hcp/scans.csv --timed_epochs 3

ml4fmri needs samples of one length, so both sides get every sample cut to the shortest one.
Unknown options are passed to `fit`.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
import yaml
from epoch_times import RUN_DIRECTORY, get_cpu_seconds, run_fit, time_epochs
from torch.utils.flop_counter import FlopCounterMode

from brain_decoding.features.connectivity import pearson
from brain_decoding.modules.classifier import Classifier
from brain_decoding.modules.optimizers import create_optimizer
from brain_decoding.networks.bnt import BrainNetworkTransformer
from brain_decoding.networks.bolt import BolT
from brain_decoding.readers.sources import SourceConfig, load_samples
from brain_decoding.runtime import tune_process

NETWORKS = {"bnt": BrainNetworkTransformer, "bolt": BolT}
STEP_BATCH_SIZE = 16
PEER_TRAINING_OPTIONS = [
    "--data.epoch_size=0",
    "--model.optimizer.schedule=constant",
    "--early_stopping.monitor=loss",
]


def build_peer(config: str, region_count: int, class_count: int, heads: int | None):
    """Return ml4fmri's network. Its BolT has no size options, so `heads` replaces its blocks."""
    from ml4fmri.models.BNT import BNT
    from ml4fmri.models.BolT import BolT as PeerBolT
    from ml4fmri.models.BolT import BolTransformerBlock

    peer = {"bnt": BNT, "bolt": PeerBolT}[config](region_count, class_count)
    if config == "bolt" and heads:
        head_width, rate = peer.hyperParams.headDim, peer.hyperParams.drop
        for index, block in enumerate(peer.blocks):
            sizes = head_width, block.windowSize, block.receptiveSize, block.shiftSize
            peer.blocks[index] = BolTransformerBlock(
                region_count, heads, *sizes, drop=rate, attnDrop=rate
            )
    return peer


def load_cut_samples(source: str, subject_count: int | None) -> tuple[np.ndarray, pd.DataFrame]:
    """Return (samples, frames, regions), and a manifest that lists each sample as a file."""
    samples = load_samples(SourceConfig(source))
    manifest = samples.metadata[["subject", "label", "fold"]].reset_index(drop=True)
    subjects = manifest["subject"].drop_duplicates()
    subjects = subjects.sample(subject_count or len(subjects), random_state=0)
    manifest = manifest[manifest["subject"].isin(subjects)]
    series = np.stack([samples.get_values(i)[: samples.lengths.min()] for i in manifest.index])
    return series, manifest.assign(path=[f"{index}.npy" for index in range(len(series))])


def fit_config(config: str, options: list[str]) -> np.ndarray:
    """Run `fit` in the working directory, and return whether each test sample is correct."""
    run_fit(config, options)
    predictions = pd.read_csv(RUN_DIRECTORY / "predictions.csv")
    return (predictions["label"] == predictions["predicted"]).to_numpy()


def fit_peer(config: str, series: np.ndarray, args: argparse.Namespace) -> np.ndarray:
    """Train ml4fmri's network on the split of the `fit` run in the working directory."""
    split = pd.read_csv(RUN_DIRECTORY / "split.csv")
    classes, labels = np.unique(split["label"], return_inverse=True)
    torch.manual_seed(0)
    peer = build_peer(config, series.shape[2], len(classes), args.bolt_heads)
    loader_options, training_options = {}, {}
    if args.epochs:
        settings = yaml.safe_load((RUN_DIRECTORY / "config.yaml").read_text())
        loader_options = {"batch_size": settings["data"]["batch_size"]}
        learning_rate = settings["model"]["init_args"]["optimizer"]["lr"]
        training_options = {"epochs": args.epochs, "lr": learning_rate}
    loaders = [
        peer.prepare_dataloader(
            series[rows], labels[rows], shuffle=name == "train", **loader_options
        )
        for name in ("train", "val", "test")
        for rows in [(split["split"] == name).to_numpy()]
    ]
    *_, predictions = peer.train_model(*loaders, **training_options)
    return (predictions["y_true"] == predictions["y_pred"]).to_numpy()


def list_fit_options(
    config: str, frame_count: int, source: Path, args: argparse.Namespace
) -> list[str]:
    """Return the options that give `fit` the peer's data, size and, with `epochs`, its training."""
    options = [f"--data.source={source}"]
    if args.epochs:
        options += [f"--trainer.max_epochs={args.epochs}", f"--data.window={frame_count}"]
        options += PEER_TRAINING_OPTIONS
    if config == "bolt" and args.bolt_heads:
        options.append(f"--model.network.heads={args.bolt_heads}")
    return options


def compare_accuracy(
    config: str, series: np.ndarray, source: Path, args: argparse.Namespace, options: list[str]
) -> None:
    """Print each side's accuracy and CPU time per fold, and pooled over the folds."""
    pooled: dict[str, list[bool]] = {}

    def record_fit(side: str, fit: Callable[..., np.ndarray], *arguments) -> str:
        start = time.process_time()
        pooled.setdefault(side, []).extend(is_correct := fit(config, *arguments))
        return f"{side} {is_correct.mean():.3f} ({time.process_time() - start:.0f} CPU s)"

    for fold in args.folds or sorted(pd.read_csv(source)["fold"].unique()):
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            scores = [record_fit("ours", fit_config, [*options, f"--data.split.fold={fold}"])]
            if config in NETWORKS and not args.skip_peer:
                scores.append(record_fit("ml4fmri", fit_peer, series, args))
        print(f"{config}, fold {fold}: {', '.join(scores)}", flush=True)
    scores = [f"{side} {np.mean(is_correct):.3f}" for side, is_correct in pooled.items()]
    print(f"{config}, {len(pooled['ours'])} samples: {', '.join(scores)}", flush=True)


def compare_epoch_time(
    config: str, series: np.ndarray, args: argparse.Namespace, options: list[str]
) -> None:
    """Print each side's median CPU time of an epoch with its validation, without the first."""
    from ml4fmri.models.helper_functions import BasicTrainer

    timestamps, run_pass = [], BasicTrainer._epoch

    def record_pass(*arguments, **named):
        timestamps.append(get_cpu_seconds())
        return run_pass(*arguments, **named)

    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        ours = np.median(time_epochs(config, args.epochs, options)[1:])
        counts = pd.read_csv(RUN_DIRECTORY / "split.csv")["split"].value_counts()
        line = f"{config}, {counts['train']} + {counts['val']} samples of {series.shape[1:]}: "
        line += f"ours {ours:.2f} CPU s"
        if not args.skip_peer:
            with mock.patch.object(BasicTrainer, "_epoch", record_pass):
                fit_peer(config, series, args)
            peer = np.median(np.diff(timestamps[::2])[1:])  # training and validation alternate
            line += f", ml4fmri {peer:.2f} CPU s, ratio {peer / ours:.2f}"
    if config == "bnt":
        training_flops, validation_flops = count_bnt_flops(series.shape[2])
        flops = counts["train"] * training_flops + counts["val"] * validation_flops
        rate = measure_gemm_rate()
        line += f"; its matrix products need {flops / rate:.2f} s at {rate / 1e9:.0f} GFLOP/s"
    print(line, flush=True)


def count_bnt_flops(region_count: int) -> tuple[int, int]:
    """Return the FLOPs of one sample's matrix products, in training and in validation."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network = BrainNetworkTransformer(regions=region_count, features=region_count, classes=2)
        logits = network(torch.empty(1, region_count, region_count))
        forward_flops = counter.get_total_flops()
        logits.sum().backward()
    return counter.get_total_flops(), forward_flops


def measure_gemm_rate(size: int = 1024) -> float:
    """Return the best float32 FLOPs per CPU second of a product of square matrices."""
    matrix, times = torch.rand(size, size), [time.process_time()]
    for _ in range(10):
        torch.mm(matrix, matrix)
        times.append(time.process_time())
    return 2 * size**3 / np.diff(times).min()


def compare_step_time(config: str, series: np.ndarray, step_count: int) -> None:
    """Print the median CPU time of a training step, with both networks at their default size."""
    _, frame_count, region_count = series.shape
    inputs, targets = torch.from_numpy(series[:STEP_BATCH_SIZE]), torch.arange(STEP_BATCH_SIZE) % 2
    inputs = pearson(inputs) if config == "bnt" else (inputs - inputs.mean(1, True)) / inputs.std()
    module = Classifier(NETWORKS[config](regions=region_count, features=inputs.shape[1], classes=2))
    peer = build_peer(config, region_count, 2, None)
    sides = {
        "ours": (module.compute_loss, create_optimizer(module.optimizer_config, module, True)),
        "ml4fmri": (lambda *batch: peer.handle_batch(batch)[0], peer.get_optimizer()),
    }
    scores = []
    for side, (compute_loss, optimizer) in sides.items():
        times = [time.process_time()]
        for _ in range(1 + step_count):  # the first step is warm-up
            optimizer.zero_grad()
            compute_loss(inputs, targets).backward()
            optimizer.step()
            times.append(time.process_time())
        scores.append(f"{side} {statistics.median(np.diff(times[1:])) * 1000:.0f} ms")
    print(f"{config}, {frame_count} frames x {region_count} regions: {', '.join(scores)}")


def main() -> None:
    """Compare each config."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("source", help="a manifest with subject, label and fold columns")
    parser.add_argument("--configs", nargs="+", default=list(NETWORKS))
    parser.add_argument("--folds", nargs="+", type=int, help="default: all")
    parser.add_argument(
        "--epochs",
        type=int,
        help="train both sides alike: this many passes over whole samples, at the config's batch "
        "size and a constant learning rate; default: each side's own training settings",
    )
    parser.add_argument("--bolt_heads", type=int, help="for both sides; default: 36")
    parser.add_argument("--skip_peer", action="store_true")
    parser.add_argument("--steps", type=int, help="only time this many training steps")
    parser.add_argument("--timed_epochs", type=int, help="only time this many epochs after one")
    parser.add_argument("--subjects", type=int, help="use this many at random; default: all")
    args, fit_options = parser.parse_known_args()
    if args.timed_epochs:
        args.epochs = 1 + args.timed_epochs
    tune_process()
    series, manifest = load_cut_samples(args.source, args.subjects)
    if args.steps:
        for config in args.configs:
            compare_step_time(config, series, args.steps)
        return
    with tempfile.TemporaryDirectory() as directory:
        for path, values in zip(manifest["path"], series, strict=True):
            np.save(Path(directory, path), values)
        manifest.to_csv(source := Path(directory, "scans.csv"), index=False)
        for config in args.configs:
            options = list_fit_options(config, series.shape[1], source, args) + fit_options
            if args.timed_epochs:
                compare_epoch_time(config, series, args, options)
            else:
                compare_accuracy(config, series, source, args, options)


if __name__ == "__main__":
    main()
