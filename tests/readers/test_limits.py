"""Oversized input is rejected before memory is allocated for it."""

import gzip
import io
import struct
import subprocess
import sys
import zipfile
import zlib
from importlib.util import find_spec

import nibabel
import numpy as np
import pytest
from support.pipelines import write_volume_atlas

MEMORY_LIMITED_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
from brain_decoding.cli import main
sys.exit(main(["inspect", "--data.source", ".", "--data.read.atlas", "atlas.nii"]))
"""


def write_npz(path, shape):
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tc.npy", header.getvalue())


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced address space limit")
def test_every_format_rejects_oversized_input_within_one_gibibyte(tmp_path):
    # Gzip members concatenate, so a few megabytes decompress to four gibibytes.
    (tmp_path / "bomb.tsv.gz").write_bytes(gzip.compress(b"0.5\t1.5\n" * 2**21) * 256)
    (tmp_path / "cells.csv.gz").write_bytes(gzip.compress(b"0," * 2**20 + b"\n") * 40)
    (tmp_path / "lines.txt.gz").write_bytes(gzip.compress(b"1 2\n" * 2**21))
    ragged = gzip.compress(b"12," * 2**19 + b"\n") * 70 + gzip.compress(b"1,2\n")
    (tmp_path / "ragged.csv.gz").write_bytes(ragged)
    (tmp_path / "wide.csv").write_text(("0.5," * 20_000 + "1\n") * 3)
    write_npz(tmp_path / "stack.npz", (10_000, 1_000, 400))
    write_npz(tmp_path / "long.npz", (10**9, 400))
    if find_spec("h5py"):
        import h5py

        with h5py.File(tmp_path / "dense.h5", "w") as file:
            file.create_dataset("tc", (10**6, 10**6), "f4", chunks=(10, 10))
    element = zlib.compress(struct.pack("<II", 14, 2**32 - 8) + bytes(99))
    mat_header = b"MATLAB 5.0".ljust(124) + b"\0\1IM" + struct.pack("<II", 15, len(element))
    (tmp_path / "compressed.mat").write_bytes(mat_header + element)
    header = nibabel.Nifti1Header()
    header.set_data_shape((3000, 3000, 3000, 100))
    (tmp_path / "huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(999)))
    names = sorted(path.name for path in tmp_path.iterdir())
    write_volume_atlas(tmp_path / "atlas.nii")

    result = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert "Traceback" not in result.stderr
    limit_errors = [line for line in result.stdout.splitlines() if " limit" in line]
    assert [line.split()[1].rstrip(":") for line in limit_errors] == names
