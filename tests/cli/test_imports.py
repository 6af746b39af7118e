"""Commands do not import the slow modules that they do not use."""

import subprocess
import sys

COMPILER_MODULES = {"torch._dynamo", "torch._inductor", "sympy"}
TRAINING_MODULES = {"lightning", "torchmetrics", "tensorboard", "torch_geometric", "sklearn"}
SCIPY_MODULES = {"scipy.stats", "scipy.signal", "scipy.optimize"}


def run_script(script):
    """Run `script` in a new interpreter, and return the names of the modules that it imported."""
    command = [sys.executable, "-c", f"{script}\nimport sys; print(*sys.modules)"]
    return set(subprocess.check_output(command, text=True).splitlines()[-1].split())


def list_command_imports(*commands):
    calls = (f"assert main({list(map(str, arguments))!r}) == 0" for arguments in commands)
    return run_script("\n".join(["from brain_decoding.cli import main", *calls]))


def test_fit_of_recommended_imports_neither_compiler_nor_scipy_stats(manifest):
    modules = list_command_imports(["fit", "--config=recommended", f"--data.source={manifest}"])
    assert "lightning" in modules
    assert not modules & {*COMPILER_MODULES, *SCIPY_MODULES, "torch_geometric", "nilearn"}


def test_scoring_imports_no_slow_library_but_torch_and_pandas(trained_directory, working_directory):
    checkpoint = f"--ckpt_path={trained_directory}/checkpoints/gcjepa"
    scan = f"--data.source={trained_directory}/data/scan000.tsv"
    modules = list_command_imports(
        ["predict", checkpoint, scan, "--output=scan.csv"],
        ["validate", checkpoint, "--output=validate"],
        ["test", checkpoint, "--output=test"],
    )
    assert {"torch", "pandas"} <= modules
    assert not modules & {*COMPILER_MODULES, *TRAINING_MODULES, "scipy", "matplotlib", "nibabel"}


def test_deferred_modules_work_after_lightning_is_imported():
    script = """
import sys, torch
from brain_decoding.core.lazy_imports import defer_compiler_import, import_lightning

import_lightning()
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.compile import _maybe_unwrap_optimized

with defer_compiler_import():
    is_compiling = torch.compiler.disable(lambda: torch.compiler.is_compiling())
assert not is_compiling()
assert not {"torch._dynamo", "scipy.signal"} & set(sys.modules)

with defer_compiler_import():
    assert torch._dynamo.is_compiling() is False  # not an attribute of the placeholder
model = LightningModule()
assert _maybe_unwrap_optimized(torch.compile(model, backend="eager")) is model
compiled = torch.compile(lambda: (torch.compiler.is_compiling(), is_compiling()), backend="eager")
assert compiled() == (True, False)
from scipy.signal import lfilter
"""
    assert {"torch._dynamo.eval_frame", "scipy.signal._signaltools"} <= run_script(script)
