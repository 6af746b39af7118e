"""A shared checkpoint reveals no subject ids or paths, and still recognises its subjects."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from support.commands import run_command
from support.files import read_table, write_dataset

from brain_decoding.checkpoints.checkpoint import load_checkpoint

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1"
SECRET = "confidential"


def read_archive(path):
    with zipfile.ZipFile(path) as archive:
        return b"".join(name.encode() + archive.read(name) for name in archive.namelist())


@pytest.fixture(scope="module")
def private_run(tmp_path_factory):
    """A run that has `SECRET` in its paths, subject ids, family ids, fold and config file."""
    root = tmp_path_factory.mktemp(SECRET)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        manifest = write_dataset(root / f"{SECRET}_data", prefix=SECRET)
        table = read_table(manifest)
        table["family"] = table["subject"].map(lambda subject: f"{SECRET}{int(subject[-1]) // 2}")
        table.to_csv(manifest, index=False)
        (names := root / f"{SECRET}_names.txt").write_text(
            "\n".join(f"area {c}" for c in "abcdefgh")
        )
        split = {"folds": "family", "fold": f"{SECRET}0", "subjects": sorted(set(table["subject"]))}
        logger = {"class_path": "CSVLogger", "init_args": {"save_dir": f"{SECRET}_logs"}}
        saver = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": str(root / "extra")}}
        data = {"source": str(manifest), "read": {"region_names": str(names)}, "split": split}
        trainer = {"logger": logger, "callbacks": [saver]}
        Path("mine.yaml").write_text(json.dumps({"data": data, "trainer": trainer}))
        run_command("fit", "--config=linear", "--config=mine.yaml")
    return root


@pytest.fixture
def shared_checkpoint(private_run, working_directory):
    return Path(shutil.copy(private_run / "checkpoints/linear/version_0/best.ckpt", "shared.ckpt"))


def test_checkpoint_holds_no_path_or_subject_id(private_run, shared_checkpoint):
    assert SECRET in (private_run / "checkpoints/linear/version_0/run.json").read_text()
    contents = read_archive(shared_checkpoint)
    assert b"area a" in contents
    assert SECRET.encode() not in contents
    assert str(private_run.parent).encode() not in contents


def test_shared_checkpoint_excludes_training_subjects_and_their_families(
    private_run, shared_checkpoint, working_directory
):
    manifest = write_dataset(
        working_directory / "new", prefix=SECRET, seed=1
    )  # the same ids, other scans
    table = read_table(manifest)
    table["family"] = ""
    renamed = {
        f"{SECRET}007": "relative",
        f"{SECRET}008": "stranger",
        f"{SECRET}009": f"sub-{SECRET}009",
    }
    table["subject"] = table["subject"].replace(renamed)
    table.loc[table["subject"] == "relative", "family"] = f"{SECRET}3"
    table.to_csv(manifest, index=False)
    run_command(
        "test", "--ckpt_path", shared_checkpoint, "--data.source", manifest, "--output=scored"
    )
    scored = set(read_table("scored/predictions.csv")["subject"])
    assert scored == {f"{SECRET}000", f"{SECRET}001", "stranger"}  # family 0 was the test fold
    assert json.loads(Path("scored/metrics.json").read_bytes())["trained_on"] == "private data"


@pytest.mark.parametrize("command", ["test", "fit"])
def test_shared_checkpoint_asks_for_the_source(shared_checkpoint, get_error_message, command):
    assert "--data.source" in get_error_message(command, "--ckpt_path", shared_checkpoint)


def test_shared_checkpoint_resumes_once_given_its_data(private_run, shared_checkpoint):
    source = private_run / f"{SECRET}_data/scans.csv"
    run_command("fit", "--ckpt_path", shared_checkpoint, "--data.source", source)
    actual, expected = (
        read_table(root / "logs/linear/version_0/predictions.csv") for root in (Path(), private_run)
    )
    assert actual.equals(expected)


def test_settings_are_restored_from_the_run_json(private_run, shared_checkpoint, monkeypatch):
    shared_path = shared_checkpoint.resolve()
    assert load_checkpoint(shared_path).description.config.data.source == ""
    in_place = load_checkpoint(private_run / "checkpoints/linear/version_0/best.ckpt").description
    assert in_place.config.data.split.fold == f"{SECRET}0"
    assert in_place.redacted_keys == []
    monkeypatch.chdir(private_run)
    assert load_checkpoint(shared_path).description == in_place


def test_another_runs_description_is_not_used(trained_directory, shared_checkpoint):
    shutil.copy(trained_directory / "checkpoints/gcjepa/version_0/run.json", "run.json")
    assert load_checkpoint(shared_checkpoint).description.config.data.source == ""


def test_format_1_checkpoint_is_saved_without_its_paths(working_directory):
    original = FORMAT_1 / "checkpoints/gcn/version_0/best.ckpt"
    load_checkpoint(original).save(Path("shared.ckpt"))
    assert b"scans.csv" in read_archive(original)
    assert b"scans.csv" not in read_archive("shared.ckpt")
    assert load_checkpoint(Path("shared.ckpt")).contents["brain_decoding"]["format"] == 2


def test_config_file_supplies_the_redacted_paths(private_run, shared_checkpoint):
    run_command(
        "test",
        "--ckpt_path",
        shared_checkpoint,
        "--config",
        private_run / "mine.yaml",
        "--output=scored",
    )
    expected = read_table(private_run / "logs/linear/version_0/predictions.csv")
    assert read_table("scored/predictions.csv").equals(expected)


def test_own_source_is_recognised_by_its_digest(private_run, shared_checkpoint):
    description = load_checkpoint(shared_checkpoint).description
    assert description.is_own_source(str(private_run / f"{SECRET}_data/scans.csv"))
    assert not description.is_own_source(str(private_run / "other.csv"))


def test_redacted_fold_cannot_be_changed(private_run, shared_checkpoint, get_error_message):
    options = (
        "--data.source",
        private_run / f"{SECRET}_data/scans.csv",
        f"--data.split.fold={SECRET}1",
    )
    assert "--data.split.fold" in get_error_message(
        "fit", "--ckpt_path", shared_checkpoint, *options
    )


def test_new_version_has_its_own_id_and_no_callback_paths(private_run, working_directory):
    last = Path(shutil.copy(private_run / "checkpoints/linear/version_0/last.ckpt", "copy.ckpt"))
    run_command("fit", "--ckpt_path", last, "--config", private_run / "mine.yaml")
    best = Path("checkpoints/linear/version_0/best.ckpt")
    assert SECRET.encode() not in read_archive(best)
    description = load_checkpoint(best).description
    assert description.run_id != load_checkpoint(last).description.run_id
    assert description.redacted_keys == ["data.split.fold", "data.split.subjects"]
