"""Measure how training scales with the data size, and its overhead per epoch, on simulated data.

python benchmarks/scale.py grid         # ten times the samples, frames, classes and voxels
python benchmarks/scale.py neurograph   # writes a file of 4.8 GB
python benchmarks/scale.py overhead
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import _monitor_call, profile_call, run_fit, write_neurograph
from step import create_step_timer
from threadpoolctl import threadpool_limits

from brain_decoding import cli
from brain_decoding.inference.hardware import select_fastest_precision
from brain_decoding.modules.classifier import Classifier
from brain_decoding.networks.transformer import GraphTransformer
from brain_decoding.parsing.config_files import SHIPPED_CONFIGS
from brain_decoding.parsing.diagnostics import configure_logging
from brain_decoding.parsing.run_parser import RunParser
from brain_decoding.runtime import tune_process
from brain_decoding.training.resume import ResumeState
from brain_decoding.training.stages import fit_and_test

FACTOR, SAMPLES_PER_SUBJECT, REGION_COUNT = 10, 20, 50
SOLVED_CONFIGS = ("recommended", "linear", "linear_activation", "cpm")
VOXEL_CONFIGS = ("recommended", "linear_activation")
"""The others need a matrix of regions by regions, and refuse voxels."""
REPORT_ROW = "report"
"""The whole `fit` command of `linear_activation`. Other rows omit the report, which they share."""
ONE_EPOCH = ("--trainer.max_epochs=1", "--pretrain.max_epochs=1", "--data.epoch_size=0")
EXTRA_OPTIONS = {"bolt": ["--model.network.heads=3"]}  # a twelfth of its width


@dataclass(frozen=True)
class DataSize:
    """A data set: series of `REGION_COUNT` regions or, with `voxels`, activation maps.

    With 0 `classes`, the label is a measurement.
    """

    samples: int
    frames: int = 60
    classes: int = 2
    voxels: int = 0

    def write_manifest(self) -> Path:
        """Write the files, unless they exist. The label changes the mean and the connectivity."""
        directory = Path(f"data_{self.samples}_{self.frames}_{self.classes}_{self.voxels}")
        if (manifest := directory / "scans.csv").exists():
            return manifest
        directory.mkdir()
        rng, rows = np.random.default_rng(0), ["path,subject,label"]
        patterns = rng.standard_normal((self.classes or 1, self.voxels or REGION_COUNT))
        for index in range(self.samples):
            gain = 1 if self.classes else rng.uniform(0, 2)
            pattern = gain * patterns[class_index := index % len(patterns)]
            if self.voxels:
                values = rng.standard_normal(self.voxels) + 0.05 * pattern
            else:
                values = rng.standard_normal((self.frames, REGION_COUNT))
                values += np.outer(rng.normal(0.05, 0.15, self.frames), pattern)
            np.save(directory / f"{index}.npy", values.astype(np.float32))
            label = f"task{class_index}" if self.classes else gain
            rows.append(f"{index}.npy,s{index // SAMPLES_PER_SUBJECT},{label}")
        manifest.write_text("\n".join(rows))
        return manifest


def measure_grid(configs: list[str]) -> None:
    """Print the CPU seconds and peak memory of reading, training and testing, on one thread.

    `ratio` excludes the start-up (mainly imports), and `total` adds it to both
    times. Networks train for one epoch per stage. Each measurement has an empty cache.
    """
    import_seconds, os.environ["LOKY_MAX_CPU_COUNT"] = time.process_time(), "1"
    torch.set_num_threads(1)
    threadpool_limits(1)
    print(
        f"{'config':18} {'axis':8} {'size':>6} start-up  1x (s) 10x (s) ratio total  1x MB 10x MB"
    )
    shipped = sorted(path.stem for path in SHIPPED_CONFIGS.glob("*.yaml"))
    for config in configs or [*shipped, REPORT_ROW]:
        _call_in_process(_measure_config, config, import_seconds)


def _measure_config(config: str, import_seconds: float) -> None:
    tune_process()
    configure_logging()
    logging.disable(logging.WARNING)
    is_solved = config in (*SOLVED_CONFIGS, REPORT_ROW)
    base = DataSize(500 if is_solved else 200, classes=0 if config == "cpm" else 2)
    _call_in_process(base.write_manifest)
    _train_model(config, base)  # the forked processes inherit every lazy import
    cold_seconds = import_seconds + time.process_time()
    bases = {"samples": base, "frames": base} | ({"classes": base} if base.classes else {})
    if config in (*VOXEL_CONFIGS, REPORT_ROW):
        bases["voxels"] = DataSize(400, voxels=10_000)
    results: dict[DataSize, tuple[float, float]] = {}
    for axis, small in bases.items():
        large = replace(small, **{axis: FACTOR * getattr(small, axis)})
        for size in {small, large} - results.keys():
            _call_in_process(size.write_manifest)
            results[size] = _call_in_process(_measure_training, config, size)
        (seconds, peak_mb), (large_seconds, large_peak_mb) = results[small], results[large]
        start_up = cold_seconds - results[base][0]
        print(
            f"{config:18} {axis:8} {getattr(small, axis):6} {start_up:8.1f} {seconds:7.2f} "
            f"{large_seconds:7.2f} {large_seconds / seconds:5.1f} "
            f"{(start_up + large_seconds) / (start_up + seconds):5.1f} "
            f"{peak_mb:6.0f} {large_peak_mb:6.0f}",
            flush=True,
        )


def _measure_training(config: str, size: DataSize) -> tuple[float, float]:
    start = _get_cpu_seconds()
    peak_mb, _ = _monitor_call(_train_model, config, size)
    return _get_cpu_seconds() - start, peak_mb


def _train_model(config: str, size: DataSize) -> None:
    os.environ["BRAIN_DECODING_CACHE"] = tempfile.mkdtemp(dir=".")
    name = "linear_activation" if config == REPORT_ROW else config
    args = [f"--config={SHIPPED_CONFIGS / name}.yaml", f"--name={name}"]
    args += [f"--data.source={size.write_manifest()}", "--trainer.accelerator=cpu"]
    args += EXTRA_OPTIONS.get(config, []) + ([] if name in SOLVED_CONFIGS else [*ONE_EPOCH])
    args += ["--data.kind=activation"] if size.voxels else []
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        if config != REPORT_ROW:
            with fit_and_test(RunParser(args).build_experiment(), ResumeState()):
                return
        if cli.main(["fit", *args]):
            raise RuntimeError(output.getvalue())


def _call_in_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def _get_cpu_seconds() -> float:
    """Return the user and system time of this process and its finished children."""
    return sum(os.times()[:4])


def measure_neurograph(configs: list[str]) -> None:
    """Print start-up time, peak memory and bytes written for a file of NeuroGraph's size."""
    profile_call(write_neurograph, source := Path("HCPTask.pt"), 7443, 400)
    for config in configs or ["transformer"]:
        limits = {
            "trainer.max_epochs": 1,
            "trainer.limit_train_batches": 1.0 if config == "gcn" else 3,
        }
        old_paths = set(Path().rglob("*"))
        profile = profile_call(run_fit, {"config": config, "data.source": source} | limits)
        written_mb = sum(path.stat().st_size for path in set(Path().rglob("*")) - old_paths) / 2**20
        start, first_step = (profile.timestamps["training", e][0] for e in ("start", "first_step"))
        print(
            f"{config}: training starts after {start:.1f} s, its first step ends after "
            f"{first_step:.1f} s, done after {profile.seconds:.0f} s, "
            f"peak {profile.peak_mb:.0f} MB, wrote {written_mb:.0f} MB"
        )


def measure_overhead(configs: list[str]) -> None:
    """Print the fraction of a small transformer's epoch that is spent outside training steps.

    That includes features, validation, logging and checkpoints. `configs` is ignored.
    """
    options = {"config": "transformer", "data.simulation.regions": 17, "trainer.max_epochs": 8}
    epoch_starts = profile_call(run_fit, options).timestamps["training", "start"]
    epoch_seconds = np.median(np.diff(epoch_starts)[1:])
    graphs = torch.rand(32, 17, 17)
    model = Classifier(GraphTransformer(regions=17, features=17, classes=7))
    precision = select_fastest_precision(graphs.device, model.network)
    time_step = create_step_timer(model, (graphs, graphs), precision.removesuffix("-mixed"))
    step_seconds = 1024 // 32 * statistics.median(time_step() for _ in range(100))
    print(
        f"An epoch takes {epoch_seconds:.2f} s and its steps {step_seconds:.2f} s: "
        f"{1 - step_seconds / epoch_seconds:.0%} is overhead"
    )


def main() -> None:
    """Run the selected check in a temporary directory with an empty cache."""
    checks = {
        "grid": measure_grid,
        "neurograph": measure_neurograph,
        "overhead": measure_overhead,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--configs", nargs="*", default=[])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["BRAIN_DECODING_CACHE"] = "cache"
        checks[args.check](args.configs)


if __name__ == "__main__":
    main()
