"""Time the readers on simulated files of realistic sizes.

    python benchmarks/reading.py

Each step runs in its own process; those marked "first" have a cold cache. The time of loading
excludes imports, and that of `inspect` includes them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from nibabel.cifti2 import BrainModelAxis, Cifti2Image, LabelAxis, SeriesAxis

LOAD_SCRIPT = """
import json, sys, time, torch
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.sources import SourceConfig, load_samples
wall_start, cpu_start = time.perf_counter(), time.process_time()
load_samples(SourceConfig(sys.argv[1], read=ReadOptions(**json.loads(sys.argv[2])))).fingerprint
"""
INSPECT_SCRIPT = """
import sys, time
wall_start, cpu_start = time.perf_counter(), 0
from brain_decoding.cli import main
assert main(["inspect", "--data.source", sys.argv[1]]) == 0
"""
REPORT_SCRIPT = """
status = open("/proc/self/status").read() if sys.platform == "linux" else "VmHWM: nan"
peak_mb = float(status.partition("VmHWM:")[2].split()[0]) / 1024
wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
print(f"{wall_seconds:.2f} s | {cpu_seconds:.2f} s | {peak_mb:.0f} MB")
"""


def write_text_scans(directory: Path, scan_count: int, float_format: str) -> Path:
    """Write TSV scans of 200 frames and 200 regions with a header. Return the manifest's path."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    # Scans reuse a pool of lines, because formatting numbers is slow.
    lines = ["\t".join(float_format % x for x in row) for row in rng.normal(size=(1000, 200))]
    header, rows = "\t".join(f"region_{index}" for index in range(200)), ["path,subject,label"]
    for index in range(scan_count):
        frames = [lines[line_index] for line_index in rng.permutation(len(lines))[:200]]
        (directory / f"{index}.tsv").write_text("\n".join([header, *frames, ""]))
        rows.append(f"{index}.tsv,s{index // 4},task{index % 4}")
    (directory / "scans.csv").write_text("\n".join(rows))
    return directory / "scans.csv"


def write_dense_run(directory: Path) -> tuple[Path, Path]:
    """Write an HCP-style dtseries (405, 91282) and an atlas of 400 regions. Return their paths."""
    rng = np.random.default_rng(0)
    shape, vertex_counts = (91, 109, 91), {"cortex_left": 29_696, "cortex_right": 29_716}
    left, right = (
        BrainModelAxis.from_surface(np.sort(rng.permutation(32_492)[:count]), 32_492, name)
        for name, count in vertex_counts.items()
    )
    voxels = np.column_stack(np.unravel_index(rng.permutation(np.prod(shape))[:31_870], shape))
    brain_axis = left + right + BrainModelAxis("brain_stem", voxels, None, np.eye(4), shape)
    scan_path, atlas_path = directory / "run.dtseries.nii", directory / "atlas.dlabel.nii"
    values = rng.standard_normal((405, len(brain_axis)), np.float32)
    Cifti2Image(values, (SeriesAxis(0, 0.72, 405), brain_axis)).to_filename(scan_path)
    label_axis = LabelAxis(["atlas"], {key: (f"region_{key}", (0, 0, 0, 1)) for key in range(401)})
    labels = rng.integers(1, 401, (1, len(brain_axis))).astype(np.float32)
    Cifti2Image(labels, (label_axis, brain_axis)).to_filename(atlas_path)
    return scan_path, atlas_path


def main() -> None:
    """Print the wall time, CPU time and peak memory of each step."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=1000)
    scan_count = parser.parse_args().scans
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)

        def run_step(title: str, script: str, source: Path | str, **options: str) -> None:
            """Run `script` on `source` with these read options, and print its table row."""
            command = [sys.executable, "-c", script + REPORT_SCRIPT, source, json.dumps(options)]
            environment = os.environ | {"BRAIN_DECODING_CACHE": str(directory / "cache")}
            output = subprocess.check_output(command, env=environment, text=True)
            print(f"| {title} | {output.splitlines()[-1]} |", flush=True)

        print("| Step | Wall | CPU | Peak memory |\n|---|---|---|---|")
        for name, float_format in (("8 digits", "%.8g"), ("19 digits", "%.18e")):
            path = write_text_scans(directory / name, scan_count, float_format)
            run_step(f"{scan_count} text scans of 200 x 200, {name}, first", LOAD_SCRIPT, path)
            run_step("The same from the cache", LOAD_SCRIPT, path)
        path, atlas = map(str, write_dense_run(directory))
        run_step("A 91,282 x 405 dtseries into 400 regions, first", LOAD_SCRIPT, path, atlas=atlas)
        path = write_text_scans(directory / "small", 80, "%.8g")
        run_step("inspect of 80 text scans of 200 x 200, first", INSPECT_SCRIPT, path)


if __name__ == "__main__":
    main()
