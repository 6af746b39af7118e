"""Runs that start from the encoder of another atlas, window length or cohort."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from support.commands import assert_same_run, run_command
from support.files import read_table, write_dataset
from support.transfer import TINY_OPTIONS, build_experiment, transfer_encoder

from brain_decoding.checkpoints.checkpoint import load_checkpoint
from brain_decoding.errors import InputError
from brain_decoding.training.transfer import load_pretrained_encoder

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1"
REGION_OPTIONS = "--pretrain.encoder_regions=source.csv", "--pretrain.regions=target.csv"
SPECTRUM_OPTIONS = [
    *["--data.features.connectivity=log_covariance", "--data.features.spectrum=true"],
    "--data.window=20",
]


def write_regions(path, y_values):
    pd.DataFrame({"r": 0, "a": y_values, "s": 0}).to_csv(path, index=False)


def write_cohort(name, **options):
    """Write a cohort with its own scans, and with the ids sub-000 and up."""
    return write_dataset(Path(name), **{"prefix": "sub-", "seed": 1, "subjects": 8} | options)


def get_encoder_weights(experiment):
    return experiment.model.network.encoder.state_dict()


@pytest.fixture(scope="module")
def encoder_path(tmp_path_factory):
    """A run with log-covariance rows and spectra, on 8 named regions and sub-000 to sub-009."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("encoder"))
        manifest = write_dataset(root / "data", ".tsv", "sub-")
        run_command("fit", *TINY_OPTIONS, *SPECTRUM_OPTIONS, "--data.source", manifest)
    return root / "checkpoints/transformer/version_0/best.ckpt"


@pytest.fixture
def transfer(encoder_path, working_directory):
    return lambda source, *options: transfer_encoder(
        encoder_path, source, *SPECTRUM_OPTIONS, *options
    )


@pytest.fixture
def own_manifest(encoder_path):
    return encoder_path.parents[3] / "data/scans.csv"


def test_permuted_regions_give_the_same_latents(encoder_path, transfer):
    manifest, order = write_cohort("new", suffix=".tsv"), [3, 0, 1, 2, 7, 5, 4, 6]
    original = transfer(manifest).model.network.encoder.eval()
    torch.testing.assert_close(
        original.state_dict(), load_checkpoint(encoder_path).get_weights("encoder.")
    )
    for path in Path("new").glob("*.tsv"):
        pd.read_csv(path, sep="\t").iloc[:, order].to_csv(path, sep="\t", index=False)
    permuted = transfer(manifest).model.network.encoder.eval()
    rows, spectra, graph = torch.randn(2, 8, 8), torch.randn(2, 8, 12), torch.randn(2, 8, 8)
    nodes = torch.cat([rows[..., order], spectra], dim=2)[:, order]
    expected = original(torch.cat([rows, spectra], dim=2), graph)[:, order]
    torch.testing.assert_close(permuted(nodes, graph[:, order][..., order]), expected)


def test_equal_count_is_matched_by_index_unless_regions_are_described(encoder_path, transfer):
    manifest = write_cohort("new")
    trained = load_checkpoint(encoder_path).get_weights("encoder.")["identity"]
    assert torch.equal(get_encoder_weights(transfer(manifest))["identity"], trained)
    write_regions("source.csv", np.arange(-40, 40, 10))
    write_regions("target.csv", np.arange(-40, 40, 10)[::-1])
    described = get_encoder_weights(transfer(manifest, *REGION_OPTIONS))
    assert torch.equal(described["identity"], trained.flip(0))
    with pytest.raises(
        InputError, match=r"Set `pretrain\.encoder_regions` and `pretrain\.regions`"
    ):
        transfer(write_cohort("other", regions=6))


def test_any_encoder_transfers_to_another_atlas_and_window(working_directory):
    network = {"class_path": "support.transfer.CosineNetwork"}
    model = {"class_path": "Classifier", "init_args": {"network": network}}
    Path("cosine.yaml").write_text(yaml.safe_dump({"model": model, "trainer": {"max_epochs": 1}}))
    base = ["--config=cosine.yaml", "--data.epoch_size=16"]
    run_command("fit", *base, "--data.window=20", "--data.source", write_cohort("old", seed=0))
    write_regions("source.csv", np.arange(-40, 40, 10))
    write_regions("target.csv", [-35, -15, 5, 25, 70])
    arguments = write_cohort("new", regions=5, subjects=7), "--data.window=30", *REGION_OPTIONS
    weights = get_encoder_weights(transfer_encoder("checkpoints/cosine", *arguments, base=base))
    initial = get_encoder_weights(build_experiment(*arguments, base=base))
    trained = load_checkpoint(Path("checkpoints/cosine/version_0/best.ckpt")).get_weights(
        "encoder."
    )
    kernel = torch.tensor([-15.0, -5, 5, 15]).square().div(-2 * 10**2).exp()
    expected = trained["offsets"][:, 1:5] @ kernel / kernel.sum()
    torch.testing.assert_close(weights["offsets"][:, 1], expected)
    torch.testing.assert_close(weights["filters"][:4].sum(0), trained["filters"].sum(0))
    assert torch.equal(weights["filters"][4], initial["filters"][4])


def test_nodes_without_rows_keep_their_projection(working_directory):
    options = "--data.features.rows=false", "--data.features.activation=true"
    run_command("fit", *TINY_OPTIONS, *options, "--data.source", write_cohort("old", seed=0))
    write_regions("source.csv", np.arange(-40, 40, 10))
    write_regions("target.csv", [-35, -15, 5, 25])
    path = Path("checkpoints/transformer/version_0/best.ckpt")
    manifest = write_cohort("new", regions=4, subjects=7)
    weights = get_encoder_weights(transfer_encoder(path, manifest, *options, *REGION_OPTIONS))
    trained = load_checkpoint(path).get_weights("encoder.")
    assert torch.equal(weights["project.weight"], trained["project.weight"])
    assert weights["identity"].shape == (4, 4)


def test_fitted_features_are_shared_only_by_runs_on_the_same_data(
    encoder_path, own_manifest, transfer
):
    manifest, options = write_cohort("new"), ["--data.features.edges.keep=share"]
    own = build_experiment(manifest, *SPECTRUM_OPTIONS, *options).datamodule.state.pipeline
    pipeline = transfer(manifest, *options).datamodule.state.pipeline
    torch.testing.assert_close(pipeline.state_dict(), own.state_dict(), rtol=0, atol=0)

    fitted = load_checkpoint(encoder_path).load_data_state().pipeline.state_dict()
    assert not torch.allclose(fitted["spectrum_whitening"], own.spectrum_whitening)
    for lacks_correction in (False, True):
        experiment = build_experiment(
            own_manifest, *SPECTRUM_OPTIONS, "--data.split.label_share=.5"
        )
        state = experiment.datamodule.state
        state.pipeline.spectrum_whitening.zero_()
        if lacks_correction:
            state.pipeline.set_buffers(connectivity_nuisance_directions=torch.ones(1, 64))
        load_pretrained_encoder(experiment, encoder_path)
        is_shared = torch.equal(state.pipeline.spectrum_whitening, fitted["spectrum_whitening"])
        assert is_shared != lacks_correction


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data.window=30", "spectrum` is of windows of 20 frames.*of windows of 30 frames"),
        ("--data.features.connectivity=pearson", r"\(log_covariance, and here pearson\)"),
        ("--data.features.spectrum=false", r"another `data\.features\.spectrum`"),
        ("--model.network.depth=2", r"does not fit this one, in blocks\.1"),
    ],
)
def test_other_inputs_are_refused(transfer, option, message):
    with pytest.raises(InputError, match=message):
        transfer(write_cohort("new"), option)


def test_serial_ids_of_an_unrelated_cohort_are_other_people(own_manifest, transfer, caplog):
    manifest = write_cohort("new")
    datamodule = transfer(manifest).datamodule
    assert caplog.text.count("count as different people") == 1
    is_seen = datamodule.state.find_seen_samples(datamodule.samples)
    np.testing.assert_array_equal(is_seen, datamodule.state.splits != "test")
    # In the encoder's own cohort, its subjects are still recognised.
    original = build_experiment(own_manifest).datamodule
    is_seen = datamodule.state.seen[1].match_samples(original.samples)
    np.testing.assert_array_equal(is_seen, original.state.splits != "test")
    with pytest.raises(InputError, match="has seen this run's test subjects"):
        transfer(manifest, "--pretrain.shared_subject_ids=true", "--data.split.test=.5")


@pytest.mark.parametrize("evidence", ["same set of ids", "share a scan", "one data set directory"])
def test_serial_ids_of_one_cohort_are_refused(own_manifest, transfer, evidence):
    manifest = write_cohort("new", subjects=10 if evidence == "same set of ids" else 8)
    table = read_table(manifest)
    table["path"] = [Path("new", path).resolve() for path in table["path"]]
    table["split"] = np.where(table["subject"] < "sub-004", "train", "test")
    if evidence == "share a scan":  # a rescaled copy
        np.save("new/scan000.npy", 2 * pd.read_csv(own_manifest.parent / "scan000.tsv", sep="\t"))
    elif evidence == "one data set directory":
        manifest = own_manifest.with_name("retest.csv")
    table.to_csv(manifest, index=False)
    with pytest.raises(InputError, match=rf"{evidence}.*`pretrain\.shared_subject_ids` to false"):
        transfer(manifest)
    datamodule = transfer(manifest, "--pretrain.shared_subject_ids=false").datamodule
    is_seen = datamodule.state.find_seen_samples(datamodule.samples)
    assert not is_seen[datamodule.state.splits == "test"].any()


def test_distinctive_ids_are_refused_under_another_atlas(working_directory):
    old = write_cohort("old", seed=0, prefix="100")
    run_command("fit", *TINY_OPTIONS, "--data.source", old)
    write_regions("source.csv", np.arange(-40, 40, 10))
    write_regions("target.csv", [-35, -15, 5, 25])
    options = *REGION_OPTIONS, "--data.split.test=.5"
    manifest = write_cohort("new", regions=4, subjects=7, prefix="100")
    with pytest.raises(InputError, match=r"test subjects.*distinctive id"):
        transfer_encoder("checkpoints/transformer", manifest, *options)


def test_copied_test_scans_are_refused_even_if_ids_are_not_shared(own_manifest, transfer):
    with pytest.raises(InputError, match="has seen this run's test subjects"):
        transfer(own_manifest, "--data.split.test=.5", "--pretrain.shared_subject_ids=false")


def test_format_1_encoder_transfers_and_its_run_resumes_without_it(working_directory):
    shutil.copytree(FORMAT_1 / "checkpoints/gcjepa", "encoder")
    checkpoint = load_checkpoint(Path("encoder/version_0/best.ckpt"))
    size = checkpoint.load_data_state().space.size
    write_regions("source.csv", np.linspace(-40, 30, size))
    write_regions("target.csv", np.linspace(-35, 25, size + 3))
    network_args = checkpoint.description.config.model.network_args
    options = [
        *["--config=gcjepa", "--data.epoch_size=16", "--pretrain.encoder_from=encoder"],
        *(f"--model.network.{name}={value}" for name, value in network_args.items()),
        *["--data.source", write_cohort("new", regions=size + 3), *REGION_OPTIONS],
        "--model.optimizer.schedule=constant",
    ]
    run_command("fit", *options, "--name=whole", "--trainer.max_epochs=2")
    run_command("fit", *options, "--name=resumed", "--trainer.max_epochs=1")
    shutil.rmtree("encoder")
    for name in ("source.csv", "target.csv"):
        Path(name).unlink()
    run_command("fit", "--ckpt_path=checkpoints/resumed", "--trainer.max_epochs=2")
    assert_same_run(Path("checkpoints/whole/version_0"), Path("checkpoints/resumed/version_0"))
    contents = Path("checkpoints/resumed/version_0/last.ckpt").read_bytes()
    assert b"source.csv" not in contents
    assert b"target.csv" not in contents
