import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from sklearn.metrics import accuracy_score
from support.commands import TINY_FIT_OPTIONS, assert_same_run, read_checkpoint, run_command
from support.files import read_probabilities, read_table, write_dataset, write_neurograph
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from brain_decoding.checkpoints.checkpoint import load_checkpoint
from brain_decoding.features.threads import limit_threads
from brain_decoding.inference import hardware
from brain_decoding.modules import micro_batches
from brain_decoding.networks.transformer import GraphTransformer
from brain_decoding.parsing.config_files import SHIPPED_CONFIGS
from brain_decoding.readers.simulator import HCP_RUN_LENGTHS

CHECKPOINTS = Path("checkpoints/run/version_0")
LOGS = Path("logs/run/version_0")
SOLVED_MODELS = ("linear", "recommended")
MODELS = sorted({path.stem for path in SHIPPED_CONFIGS.glob("*.yaml")} - {"cpm"})  # of classes


def read_metrics(logs=LOGS):
    return json.loads((logs / "metrics.json").read_text())


def fit_model(model, source, *options):
    model_options = TINY_FIT_OPTIONS.get(model, [f"--config={model}"])
    run_command("fit", *model_options, "--name=run", "--data.source", source, *options)


@pytest.mark.parametrize("model", TINY_FIT_OPTIONS)
def test_model_learns_and_checkpoint_reproduces_test_predictions(working_directory, model):
    manifest = write_dataset(working_directory / "data", subjects=20, signal=3.0)
    training_options = (
        "--trainer.max_epochs=8",
        "--data.epoch_size=256",
        "--data.features.rows=true",
    )
    fit_model(
        model,
        manifest,
        *training_options,
        training_options[0] if model in SOLVED_MODELS else "--model.optimizer.lr=0.003",
    )
    assert read_metrics()["accuracy"] >= 0.75
    run_command("test", "--ckpt_path=checkpoints/run", "--output=retested.csv")
    assert Path("retested.csv").read_text() == (LOGS / "predictions.csv").read_text()
    assert all(
        read_checkpoint(path)["brain_decoding"]["format"] == 2
        for path in CHECKPOINTS.rglob("*.ckpt")
    )


def test_run_writes_the_documented_files(trained_directory):
    actual = {
        str(path.relative_to(trained_directory))
        for path in trained_directory.rglob("*")
        if path.is_file()
    }
    stages = ("", "pretrain/")
    expected = {
        f"checkpoints/gcjepa/version_0/{s}{n}.ckpt" for s in stages for n in ("best", "last")
    }
    results = "config.yaml", "split.csv", "predictions.csv", "metrics.json", "report.html"
    assert expected | {f"logs/gcjepa/version_0/{name}" for name in results} <= actual

    logs = trained_directory / "logs/gcjepa/version_0"
    table, split = read_table(logs / "predictions.csv"), read_table(logs / "split.csv")
    assert list(table) == ["path", "subject", "label", "predicted"] + [f"p_task_{k}" for k in "123"]
    assert list(table["path"]) == list(split["path"][split["split"] == "test"])
    assert read_metrics(logs)["accuracy"] == pytest.approx(
        accuracy_score(table.label, table.predicted)
    )


def test_tensorboard_logs_both_stages(trained_directory):
    logs = trained_directory / "logs/gcjepa/version_0"
    supervised, pretraining = (EventAccumulator(str(p)).Reload() for p in (logs, logs / "pretrain"))
    common_tags = "train/loss", "val/loss", "learning_rate", "alpha/layer_1", "alpha/layer_2"
    for tag in (*common_tags, "val/accuracy", "val/mcc", "val/auroc", "val/f1_weighted"):
        assert len(supervised.Scalars(tag)) == 3
    for tag in (*common_tags, "val/latent_spread"):
        assert len(pretraining.Scalars(f"pretrain/{tag}")) == 3
    assert supervised.Tags()["images"] == ["test/confusion_matrix"]
    assert supervised.PluginTagToContent("hparams")


def test_simulated_results_are_labelled_simulated(working_directory, capsys):
    fit_model("transformer", "simulated", "--data.simulation.subjects=5")
    assert "(simulated)" in capsys.readouterr().out
    assert read_metrics()["data"] == "simulated"
    assert read_table(LOGS / "predictions.csv")["subject"].str.contains("simulated").all()


def write_noise(directory, subject_count, region_count):
    """Write white noise, z-scored per run, in which only run length identifies the class."""
    rng, rows = np.random.default_rng(0), ["path,subject,label"]
    for subject in range(subject_count):
        for frame_count in HCP_RUN_LENGTHS:
            noise = rng.normal(size=(frame_count, region_count))
            np.save(
                directory / f"{subject}_{frame_count}.npy", (noise - noise.mean(0)) / noise.std(0)
            )
            rows.append(f"{subject}_{frame_count}.npy,{subject},length {frame_count}")
    (directory / "noise.csv").write_text("\n".join(rows))
    return directory / "noise.csv"


NOISE_OPTIONS = "--data.split.test=0.5", "--trainer.max_epochs=6", "--data.epoch_size=512"

NOISE_SIZE_OPTIONS = {"bolt": ["--model.network.heads=1", "--model.network.depth=2"]}


@pytest.mark.parametrize("model", MODELS)
def test_white_noise_with_hcp_run_lengths_scores_at_chance(working_directory, model):
    options = *NOISE_OPTIONS, *NOISE_SIZE_OPTIONS.get(model, [])
    fit_model(model, write_noise(working_directory, 60, 17), *options)
    assert read_metrics()["scans"] == 210
    assert read_metrics()["accuracy"] < 1 / 7 + 3 * np.sqrt(1 / 7 * 6 / 7 / 210)


def test_paper_protocol_learns_run_length_and_is_labelled(working_directory):
    fit_model(
        "gcn", write_noise(working_directory, 60, 17), *NOISE_OPTIONS, "--config=protocols/paper"
    )
    assert read_metrics()["accuracy"] > 0.5
    assert "papers' protocol" in read_metrics()["protocol"]
    assert "run length is visible" in read_metrics()["protocol"]


@pytest.mark.parametrize("model", ["masked", "gcjepa_series", "gcn", "linear"])
def test_held_out_samples_do_not_affect_fitted_state(manifest, model):
    options = ["--data.features.select=0.5"] if model == "gcn" else []
    fit_model(model, manifest, *options)
    split = read_table(LOGS / "split.csv")
    for seed, path in enumerate(split["path"][split["split"] != "train"]):
        np.save(manifest.parent / path, np.random.default_rng(seed).normal(size=(200, 8)))
    # With a single epoch, validation cannot affect which checkpoint is kept.
    single_epoch = "--pretrain.max_epochs=1", "--trainer.max_epochs=1"
    fit_model(model, manifest, *options, *single_epoch)
    write_dataset(manifest.parent)
    fit_model(model, manifest, *options, *single_epoch)
    changed, original = (
        read_checkpoint(CHECKPOINTS.with_name(f"version_{k}") / "last.ckpt") for k in (1, 2)
    )
    torch.testing.assert_close(changed["state_dict"], original["state_dict"], rtol=0, atol=0)
    buffers = (saved["BrainDataModule"]["pipeline"]["buffers"] for saved in (changed, original))
    torch.testing.assert_close(*buffers, rtol=0, atol=0)
    assert changed["BrainDataModule"]["window"] == original["BrainDataModule"]["window"]


def test_frozen_encoder_equals_best_pretrained_encoder(manifest):
    fit_model("gcjepa", manifest, "--model.freeze_encoder=true")
    pretrained, probe = (
        load_checkpoint(CHECKPOINTS / name) for name in ("pretrain/best.ckpt", "last.ckpt")
    )
    encoders = [saved.get_weights("encoder.") for saved in (pretrained, probe)]
    torch.testing.assert_close(*encoders, rtol=0, atol=0)
    heads = [saved.get_weights()["head.weight"] for saved in (pretrained, probe)]
    assert not torch.equal(*heads)


def test_encoder_from_is_used_unless_it_saw_test_subjects(
    trained_directory, working_directory, get_error_message
):
    source = trained_directory / "checkpoints/gcjepa"
    transfer_options = f"--pretrain.encoder_from={source}", "--model.freeze_encoder=true"
    fit_model("gcjepa", trained_directory / "data/scans.csv", *transfer_options)
    assert not (CHECKPOINTS / "pretrain").exists()
    paths = CHECKPOINTS / "best.ckpt", source / "version_0/pretrain/best.ckpt"
    torch.testing.assert_close(*(load_checkpoint(path).get_weights("encoder.") for path in paths))

    command = (
        "fit",
        *TINY_FIT_OPTIONS["gcjepa"],
        "--data.source",
        trained_directory / "data/scans.csv",
        *transfer_options,
    )
    assert "test subjects" in get_error_message(*command, "--data.split.seed=3")
    assert "does not fit" in get_error_message(*command, "--model.network.width=16")


def test_unlabelled_samples_are_used_only_in_pretraining(manifest):
    table = read_table(manifest)
    table.loc[:8, "label"] = ""
    table.to_csv(manifest, index=False)
    fit_model("gcjepa", manifest, "--data.epoch_size=0", "--data.batch_size=3")
    steps = [
        read_checkpoint(CHECKPOINTS / name)["global_step"]
        for name in ("pretrain/last.ckpt", "last.ckpt")
    ]
    assert steps[0] - steps[1] == 3 * 9 / 3


@pytest.mark.parametrize("backend", ["native", "karateclub"])
@pytest.mark.parametrize("method", ["netmf", "randne", "node2vec", "walklets"])
def test_gcn_trains_with_each_embedding(working_directory, method, backend):
    if backend == "karateclub":
        pytest.importorskip("karateclub")
    manifest = write_dataset(working_directory / "data", subjects=4, tasks=2)
    embedding = {"method": method, "backend": backend, "walk_length": 10, "walk_number": 2}
    options = [f"--data.features.embedding.{key}={value}" for key, value in embedding.items()]
    fit_model("gcn", manifest, *options, "--data.cached_windows=2", "--data.window_step=1")
    run_command(
        "predict", "--ckpt_path", CHECKPOINTS, "--data.source", manifest, "--output=all.csv"
    )
    assert read_checkpoint(CHECKPOINTS / "best.ckpt")["network"]["init_args"]["features"] == 9 + 4
    np.testing.assert_allclose(read_probabilities("all.csv").sum(axis=1), 1)


@pytest.mark.parametrize("model", sorted(TINY_FIT_OPTIONS.keys() - {"gcjepa_series"}))
def test_model_trains_on_neurograph_file(working_directory, model):
    write_neurograph("HCPTask.pt", list(range(7)) * 10)
    fit_model(model, "HCPTask.pt")
    run_command("test", "--ckpt_path", CHECKPOINTS, "--output=retested.csv")
    assert read_table("retested.csv")["subject"].nunique() == 2
    assert read_metrics()["protocol"] == "unseen subjects; supplied matrices"


def test_series_features_are_refused_for_connectivity_input(working_directory, get_error_message):
    write_neurograph("HCPTask.pt", list(range(7)) * 10)
    options = "--config=gcn", "--data.source=HCPTask.pt", "--data.features.statistics=paper"
    assert "only connectivity matrices" in get_error_message("fit", *options)


@pytest.mark.parametrize("model", TINY_FIT_OPTIONS)
def test_fit_tolerates_constant_regions_and_one_short_sample(manifest, model):
    for path in sorted(manifest.parent.glob("*.npy"))[::3]:
        np.save(path, np.where(np.arange(8) == 2, 10000.1, np.load(path)))
    np.save(manifest.parent / "scan004.npy", np.load(manifest.parent / "scan004.npy")[:9])
    fit_model(model, manifest)
    window = {"gcjepa_series": 16}.get(model, 60 if model in SOLVED_MODELS else 40)
    assert f"windows of {window} frames" in read_metrics()["protocol"]
    assert read_table(LOGS / "split.csv")["split"][4] == "unused"
    assert np.isfinite(read_probabilities(LOGS / "predictions.csv")).all()


@pytest.mark.parametrize(
    "option",
    [
        "--trainer.precision=bf16-mixed",
        "--trainer.precision=64",
        "--trainer.gradient_clip_val=1",
        "--trainer.accumulate_grad_batches=2",
        "--trainer.logger=false",
        "--trainer.limit_val_batches=0",
        "--trainer.check_val_every_n_epoch=2",
        "--trainer.num_sanity_val_steps=1",
        "--trainer.callbacks+=LearningRateMonitor",
        "--seed_everything=true",
        "--model.network.graph_bias=false",
        "--model.network.readout=mean",
        "--data.features.connectivity=partial",
    ],
)
def test_fit_accepts_option_override(manifest, option):
    fit_model("gcjepa", manifest, option, "--trainer.max_epochs=2", "--pretrain.max_epochs=1")
    assert read_metrics()["scans"] == 6


def test_run_length_correction_is_stored_and_reported(working_directory):
    fit_model("gcn", "simulated", "--data.simulation.subjects=10", "--data.simulation.regions=8")
    assert "mean spectrum was first flattened" in (LOGS / "report.html").read_text()
    run_command("test", "--ckpt_path", CHECKPOINTS, "--output=retested.csv")
    np.testing.assert_allclose(
        read_probabilities("retested.csv"), read_probabilities(LOGS / "predictions.csv")
    )


def test_large_transformer_uses_cpu_bf16_deterministically(manifest, monkeypatch):
    monkeypatch.setattr(hardware, "has_cpu_bf16", lambda: True)
    monkeypatch.setattr(GraphTransformer, "bound_by_products", True)
    monkeypatch.setattr(micro_batches, "NODES_PER_THREAD", 16)
    hardware.resolve_precision.cache_clear()
    for _ in range(2):
        with limit_threads(2):
            fit_model("gcjepa", manifest, "--trainer.accelerator=cpu")
    hardware.resolve_precision.cache_clear()
    assert read_metrics()["training"]["hardware"] == "CPU, bf16-mixed"
    assert_same_run(*sorted(Path("checkpoints").glob("*/version_*")))


def test_fast_dev_run_uses_a_separate_name(manifest):
    fit_model("gcjepa", manifest, "--trainer.fast_dev_run=true")
    assert [path.name for path in Path("checkpoints").iterdir()] == ["run_dev_run"]


def test_source_option_before_config_overrides_it(manifest):
    run_command("fit", "--data.source", manifest, "--config=linear", "--name=run")
    assert read_metrics()["data"] == str(manifest)


def test_print_config_shows_later_config_overriding_earlier(working_directory, capsys):
    Path("user.yaml").write_text("trainer: {max_epochs: 7}")
    with pytest.raises(SystemExit) as exit_request:
        run_command("fit", "--config", "gcjepa", "--config", "user.yaml", "--print_config")
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (exit_request.value.code, printed["trainer"]["max_epochs"]) == (0, 7)
    assert printed["pretrain"]["pretext"] == "connectivity"


def test_input_error_exits_without_traceback(working_directory):
    command = [sys.executable, "-m", "brain_decoding", "test", "--ckpt_path", "nowhere"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: nowhere: no such")
    assert result.stderr.count("\n") == 1
