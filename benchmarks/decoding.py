"""Time `recommended` and the usual decoder of each problem as whole commands, from empty caches.

    python benchmarks/decoding.py DATA
    python benchmarks/decoding.py DATA --problems hcp haxby --repeats 3

Both sides use all cores. A `crossval` is also compared with a `fit` of one of its folds.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import pandas as pd
from processes import time_python

from brain_decoding.readers.simulator_activation import generate_runs
from brain_decoding.readers.simulator_config import SimulationConfig
from brain_decoding.readers.simulator_voxels import VoxelGrid

PEER_SCRIPT = Path(__file__).with_name("decoder_peers.py").absolute()
VOXEL_SIMULATION = SimulationConfig(1, tasks=4, signal=1.2, design="blocks", runs=8, voxels=50_000)
VOXEL_OPTIONS = (
    "--data.read.mask={0}/mask.nii.gz --data.read.events=true --data.split.within=subject"
)


class Problem(NamedTuple):
    """A source under DATA, the peer in decoder_peers.py, and this package's command and options."""

    source: str
    peer: str
    command: str = "crossval"
    options: str = ""


PROBLEMS = {
    "conditions": Problem("hcp360/conditions.csv", "tuned_blocks", "fit"),
    "tasks": Problem("hcp360/tasks.csv", "tangent"),
    "abide": Problem("abide/scans.csv", "tangent"),
    "hcp": Problem("hcp/scans.csv", "tangent"),
    "haxby": Problem("haxby", "voxels", options=VOXEL_OPTIONS),
    "voxels": Problem("", "voxels", options=VOXEL_OPTIONS),
}


class Timing(NamedTuple):
    """Wall time, and accuracy unless the process reached its timeout."""

    seconds: float
    accuracy: float | None


def write_voxel_runs(directory: Path) -> None:
    """Write `VOXEL_SIMULATION` as NIfTI runs with events and a mask."""
    grid = VoxelGrid(VOXEL_SIMULATION.feature_count)
    affine = np.array(grid.geometry["affine"])
    nibabel.Nifti1Image(grid.mask.astype(np.uint8), affine).to_filename(directory / "mask.nii.gz")
    for row, scan, schedule in generate_runs(VOXEL_SIMULATION):
        volumes = np.zeros((*grid.mask.shape, len(scan.values)), np.float32)
        volumes[grid.mask] = 1000 + 10 * scan.values.T
        image, stem = nibabel.Nifti1Image(volumes, affine), f"sub-1_task-blocks_run-{row['run']}"
        image.header.set_zooms((*image.header.get_zooms()[:3], scan.repetition_time))
        image.header.set_xyzt_units("mm", "sec")
        image.to_filename(directory / f"{stem}_bold.nii.gz")
        events = pd.DataFrame({"onset": schedule.onsets, "duration": schedule.duration})
        events["trial_type"] = [f"condition_{index}" for index in schedule.conditions]
        events.to_csv(directory / f"{stem}_events.tsv", sep="\t", index=False)


def run_decoder(args: list[str], timeout: float | None = None) -> Timing:
    """Run Python with `args` in a new directory. It prints the accuracy or writes metrics.json."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["BRAIN_DECODING_CACHE"] = f"{directory}/cache"
        seconds, _, output = time_python(args, Path(directory), timeout)
        if output is None:
            return Timing(seconds, None)
        if paths := sorted(Path(directory).rglob("metrics.json"), key=lambda path: len(path.parts)):
            return Timing(seconds, json.loads(paths[0].read_text())["accuracy"])
        return Timing(seconds, float(output.split()[-1]))


def compare_with_peer(name: str, source: Path, args: argparse.Namespace) -> None:
    """Print the median time of each side."""
    problem = PROBLEMS[name]
    options = ["--config=recommended", f"--data.source={source}"]
    options += [option.format(source) for option in problem.options.split()]
    fit_args = ["-m", "brain_decoding", "fit", *options, "--data.split.fold=0"]
    own_args, peer_args = fit_args, [str(PEER_SCRIPT), problem.peer, str(source), "--fold=0"]
    if problem.command == "crossval":
        own_args = ["-m", "brain_decoding", "crossval", *options, "--output=cv"]
        own_args += ["--baselines=false", "--across_orders=false"]
        peer_args.pop()
    timings: dict[str, list[Timing]] = {"own": [], "peer": [], "fit": []}
    for _ in range(args.repeats):
        timings["own"].append(own := run_decoder(own_args))
        timings["peer"].append(run_decoder(peer_args, args.max_ratio * own.seconds))
        if problem.command == "crossval" and not problem.options:
            timings["fit"].append(run_decoder(fit_args))
    own, peer = (statistics.median_low(timings[side]) for side in ("own", "peer"))
    result = "stopped unfinished" if peer.accuracy is None else f"accuracy {peer.accuracy:.3f}"
    line = (
        f"{name}: {problem.command} {own.seconds:.1f} s, accuracy {own.accuracy:.3f}; "
        f"peer {peer.seconds:.1f} s, {result}; speed-up {peer.seconds / own.seconds:.2f}"
    )
    if timings["fit"]:
        seconds = statistics.median_low(timings["fit"]).seconds
        line += f"; one fit {seconds:.1f} s, crossval / fit {own.seconds / seconds:.2f}"
    print(line, flush=True)


def main() -> None:
    """Print one line per problem."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the real cohorts")
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--max_ratio", type=float, default=20, help="stop a peer that is this much slower"
    )
    args = parser.parse_args()
    for name in args.problems:
        if source := PROBLEMS[name].source:
            compare_with_peer(name, args.data.absolute() / source, args)
            continue
        with tempfile.TemporaryDirectory() as directory:
            write_voxel_runs(Path(directory))
            compare_with_peer(name, Path(directory), args)


if __name__ == "__main__":
    main()
