from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from support.commands import (
    TINY_FIT_OPTIONS,
    assert_same_run,
    run_command,
    run_until_killed,
    start_forked,
    wait_for_exit,
)
from support.files import read_probabilities, read_table

from brain_decoding.modules import task
from brain_decoding.modules.cuda_graph import CapturedAdamW
from brain_decoding.networks.gcn import GCN
from brain_decoding.networks.transformer import GraphTransformer
from brain_decoding.parsing.config_files import SHIPPED_CONFIGS
from brain_decoding.parsing.run_parser import RunParser

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ignore_compiler_deprecations = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
REFERENCE, RESUMED = (Path("checkpoints", name, "version_0") for name in ("reference", "resumed"))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("model", ["gcjepa", "masked", "gcn"])
def test_resume_after_sigkill_is_bitwise_identical(manifest, model, precision):
    command = (
        "fit",
        *TINY_FIT_OPTIONS[model],
        "--data.source",
        manifest,
        "--trainer.precision",
        precision,
    )
    run_command(*command, "--name=reference")
    stage = "supervised" if model == "gcn" else "pretrain"
    assert (
        run_until_killed(*command, "--name=resumed", method="SIGKILL", stage=stage, epoch=1) == -9
    )
    resume = "fit", "--name=resumed", "--ckpt_path=last"
    assert run_until_killed(*resume, method="SIGKILL", stage="supervised", epoch=2) == -9
    run_command(*resume)
    assert_same_run(REFERENCE, RESUMED)


@pytest.mark.parametrize("path", sorted(SHIPPED_CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_config_repeats_and_resumes_bitwise(working_directory, path):
    command = "fit", f"--config={path}", "--data.simulation.subjects=14"
    command += ("--data.simulation.frames=60",)
    if path.stem == "cpm":
        command += ("--data.simulation.design=trait", "--data.simulation.subjects=60")
    is_solved = RunParser(list(command[1:])).run_config.model.is_solved
    if not is_solved:
        command += ("--trainer.max_epochs=3", "--pretrain.max_epochs=1", "--data.epoch_size=48")
        command += ("--data.batch_size=16",)
    for name in ("reference", "repeated", *(["resumed"] if is_solved else [])):
        run_command(*command, f"--name={name}")
    assert_same_run(REFERENCE, Path("checkpoints/repeated/version_0"))
    if not is_solved:
        fault = {"method": "SIGKILL", "stage": "supervised", "epoch": 1}
        assert run_until_killed(*command, "--name=resumed", **fault) == -9
    run_command("fit", "--name=resumed", "--ckpt_path=last")
    assert_same_run(REFERENCE, RESUMED)


@pytest.mark.parametrize("model", TINY_FIT_OPTIONS)
def test_gpu_checkpoint_predicts_the_same_on_cpu(manifest, model):
    run_command("fit", *TINY_FIT_OPTIONS[model], "--data.source", manifest, "--name=reference")
    run_command("test", "--ckpt_path", REFERENCE, "--trainer.accelerator=cpu", "--output=cpu.csv")
    on_gpu = read_probabilities("logs/reference/version_0/predictions.csv")
    np.testing.assert_allclose(read_probabilities("cpu.csv"), on_gpu, atol=1e-3)


@pytest.mark.parametrize("model", ["recommended", "linear", "gcjepa", "gcn"])
def test_explain_and_predict_run_on_gpu(manifest, model):
    run_command("fit", *TINY_FIT_OPTIONS[model], "--data.source", manifest, "--name=reference")
    run_command("explain", "--ckpt_path", REFERENCE, "--output=explained")
    options = "--embeddings=embeddings.csv", "--trace=trace.csv"
    run_command(
        "predict", "--ckpt_path", REFERENCE, "--data.source", manifest, "--output=all.csv", *options
    )
    assert read_table("explained/tables/regions.csv")["importance"].astype(float).abs().max() > 0
    np.testing.assert_allclose(read_probabilities("all.csv").sum(axis=1), 1, atol=1e-4)


def test_default_gpu_precision_is_mixed(manifest, monkeypatch):
    observed = set()

    def record_precision(self, trainer, module):
        observed.add((trainer.precision, module.device.type))

    monkeypatch.setattr(Callback, "on_fit_start", record_precision)
    run_command("fit", *TINY_FIT_OPTIONS["gcjepa"], "--data.source", manifest)
    assert observed in ({("bf16-mixed", "cuda")}, {("16-mixed", "cuda")})


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("model", ["transformer", "gcn"])
def test_cuda_graph_step_matches_eager_step(manifest, monkeypatch, model, precision):
    command = "fit", *TINY_FIT_OPTIONS[model], "--data.source", manifest
    command += ("--model.network.dropout=0", "--model.mixup=0", f"--trainer.precision={precision}")
    # The captured update takes its rate in float32, which holds this one exactly.
    command += ("--model.optimizer.schedule=constant", f"--model.optimizer.lr={2**-10}")
    run_command(*command, "--name=reference")
    for network_class in (GraphTransformer, GCN):
        monkeypatch.setattr(network_class, "capturable", False)
    run_command(*command, "--name=resumed")
    assert_same_run(REFERENCE, RESUMED)


def test_captured_adamw_matches_adamw_as_rates_and_gradients_change():
    results = []
    for optimizer_class in (torch.optim.AdamW, CapturedAdamW):
        torch.manual_seed(0)
        parameter = torch.randn(9, device="cuda", requires_grad=True)
        optimizer = optimizer_class([parameter], fused=True)
        parameter.grad = gradient = torch.empty_like(parameter)
        for step in range(6):
            parameter.grad = (gradient.clone() if step == 3 else gradient).normal_()
            optimizer.param_groups[0]["lr"] = 2.0**-step
            optimizer.step()
        state = optimizer.state_dict()
        results.append((parameter, state["state"]))
        assert (state["param_groups"][0]["lr"], state["param_groups"][0]["capturable"]) == (
            1 / 32,
            False,
        )
    assert optimizer._graph
    torch.testing.assert_close(*results, rtol=0, atol=0)


@ignore_compiler_deprecations
def test_compiled_step_matches_eager_step(manifest, monkeypatch):
    command = "fit", *TINY_FIT_OPTIONS["transformer"], "--data.source", manifest
    run_command(*command, "--model.network.dropout=0", "--name=eager")
    monkeypatch.setattr(task, "MIN_COMPILED_NODES", 0)
    run_command(*command, "--model.network.dropout=0", "--name=compiled")
    eager, compiled = (
        read_probabilities(f"logs/{name}/version_0/predictions.csv")
        for name in ("eager", "compiled")
    )
    assert 0 < np.abs(compiled - eager).max() < 0.01


@ignore_compiler_deprecations
def test_compiled_run_resumes_bitwise_with_an_empty_compiler_cache(working_directory, monkeypatch):
    command = "fit", "--config=transformer", "--data.simulation.regions=200"
    command += ("--data.simulation.subjects=10", "--data.epoch_size=320", "--trainer.max_epochs=3")
    callbacks = "[support.commands.CompilationForcer, support.commands.FaultInjector]"
    command += (f"--trainer.callbacks={callbacks}",)
    monkeypatch.setattr(task, "MIN_COMPILED_NODES", task.MIN_COMPILED_NODES)  # restores it
    run_command(*command, "--name=reference")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache := working_directory / "compiler"))
    child = start_forked(*command, "--name=resumed", fault=("SIGKILL", "supervised", 1))
    assert wait_for_exit(child) == -9
    assert any(cache.rglob("*.py"))
    run_command("fit", "--name=resumed", "--ckpt_path=last")
    assert_same_run(REFERENCE, RESUMED)


@pytest.mark.parametrize(
    "simulation",
    [
        ["subjects=20", "regions=70"],
        ["subjects=60", "design=trait"],
        ["subjects=10", "design=blocks"],
        ["subjects=8", "design=blocks", "voxels=500"],
    ],
    ids=["runs", "trait", "blocks", "voxels"],
)
def test_recommended_matches_the_cpu(working_directory, simulation):
    command = "fit", "--config=recommended", *(f"--data.simulation.{x}" for x in simulation)
    tables = []
    for accelerator in ("gpu", "cpu"):
        run_command(*command, f"--name={accelerator}", f"--trainer.accelerator={accelerator}")
        table = pd.read_csv(f"logs/{accelerator}/version_0/predictions.csv")
        tables.append(table.select_dtypes(float))
    assert tables[0].size
    pd.testing.assert_frame_equal(*tables, atol=5e-3, rtol=5e-3)
