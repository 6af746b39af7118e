"""A corrupt output file raises one error that names it, and the remedy loses no results."""

import json
import shutil
from pathlib import Path

import pytest
from support.commands import assert_same_run, run_command
from support.files import write_dataset

CROSSVAL = (
    *("crossval", "--config=recommended", "--data.source=data/scans.csv", "--output=out"),
    *("--data.split.folds=2", "--baselines=false", "--workers=1"),
)
EXPLAIN = "explain", "--ckpt_path=out", "--output=explained"


def replace_values(contents):
    """Return JSON with the same keys, and values of the wrong type."""
    return json.dumps(dict.fromkeys(json.loads(contents), 1)).encode()


CORRUPTIONS = [
    lambda contents: b"",
    lambda contents: contents[: len(contents) // 2],
    lambda contents: contents[:-3],
    lambda contents: b"\xff\x00\xfe\n",
]
JSON_CORRUPTIONS = [
    *CORRUPTIONS,
    *(lambda contents, text=text: text for text in (b"null", b"[]", b"{}", b'{"files": [1]}')),
    replace_values,
]
CSV_CORRUPTIONS = [
    *CORRUPTIONS,
    lambda contents: b"other,columns\n1,2\n",
    lambda contents: contents.splitlines(keepends=True)[0],
    lambda contents: b"".join(contents.splitlines(keepends=True)[:-1]),
]


def read_tree(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished_crossval(tmp_path_factory):
    root = tmp_path_factory.mktemp("crossval")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        write_dataset(root / "data")
        run_command(*CROSSVAL)
    return root


@pytest.fixture
def crossval_copy(finished_crossval, working_directory):
    shutil.copytree(finished_crossval, working_directory, dirs_exist_ok=True)


@pytest.fixture
def assert_corruptions_refused(get_error_message):
    """Return a function that applies each corruption to a file and returns the last message."""

    def assert_refused(path, command):
        contents = path.read_bytes()
        for corrupt in JSON_CORRUPTIONS if path.suffix == ".json" else CSV_CORRUPTIONS:
            path.write_bytes(corrupt(contents))
            before = read_tree(".")
            message = get_error_message(*command)
            assert message.startswith(f"error: {path}: ")
            assert read_tree(".") == before
        return message

    return assert_refused


def test_corrupt_study_marker_is_refused_and_recoverable(crossval_copy, assert_corruptions_refused):
    runs, scores = read_tree("out/logs"), Path("out/tables/scores.csv").read_text()
    message = assert_corruptions_refused(Path("out/brain_decoding.json"), CROSSVAL)
    names = "report.html, methods.txt, methods.bib, predictions.csv, metrics.json, tables/"
    assert f"Move it, {names} and figures/ out of out" in message
    for name in ("brain_decoding.json", "figures", *names.split(", ")):
        Path("out", name).rename(name)
    run_command(*CROSSVAL)
    assert read_tree("out/logs") == runs
    assert Path("out/tables/scores.csv").read_text() == scores


@pytest.mark.parametrize("name", ["metrics.json", "split.csv", "predictions.csv"])
def test_corrupt_run_result_is_refused_and_recoverable(
    crossval_copy, assert_corruptions_refused, name
):
    predictions, path = Path("out/predictions.csv").read_text(), min(Path("out/logs").rglob(name))
    metrics_path = path.with_name("metrics.json")
    assert f"Delete {metrics_path} and repeat" in assert_corruptions_refused(path, CROSSVAL)
    metrics_path.unlink()
    run_command(*CROSSVAL)
    assert Path("out/predictions.csv").read_text() == predictions


def test_study_ignores_corrupt_run_configs(crossval_copy):
    scores = Path("out/tables/scores.csv").read_text()
    for path in (*Path("out").rglob("config.yaml"), *Path("out").rglob("run.json")):
        path.write_text("[")
    min(Path("out/logs").rglob("metrics.json")).unlink()
    run_command(*CROSSVAL)
    assert Path("out/tables/scores.csv").read_text() == scores


def test_corrupt_runs_table_is_refused_and_recoverable(crossval_copy, assert_corruptions_refused):
    path = Path("out/tables/runs.csv")
    contents = path.read_text()
    assert "Run its crossval command again" in assert_corruptions_refused(path, EXPLAIN)
    run_command(*CROSSVAL)
    assert path.read_text() == contents


def test_corrupt_explanation_marker_is_refused(crossval_copy, assert_corruptions_refused):
    Path("explained").mkdir()
    (path := Path("explained/explanation.json")).write_text('{"files": ["report.html"]}')
    assert "Pass a new --output" in assert_corruptions_refused(path, EXPLAIN)


def test_corrupt_run_description_is_refused_and_recoverable(
    trained_directory, working_directory, assert_corruptions_refused
):
    shutil.copytree(trained_directory, working_directory, dirs_exist_ok=True)
    run_directory = Path("checkpoints/gcjepa/version_0")
    resume = "fit", "--config=gcjepa", "--ckpt_path=last"
    message = assert_corruptions_refused(run_directory / "run.json", resume)
    assert f"Delete it, and pass --ckpt_path {run_directory / 'last.ckpt'}" in message
    (run_directory / "run.json").unlink()
    run_command("fit", "--ckpt_path", run_directory / "last.ckpt", "--data.source=data/scans.csv")
    shutil.rmtree(run_directory / "pretrain")  # a new version holds only the stage that it resumes
    assert_same_run(run_directory, run_directory.with_name("version_1"))


def test_corrupt_metrics_file_beside_output_is_not_replaced(
    trained_directory, working_directory, get_error_message
):
    command = "test", "--ckpt_path", trained_directory / "checkpoints/gcjepa", "--output=out.csv"
    run_command(*command)
    contents = Path("metrics.json").read_bytes()
    for corrupt in JSON_CORRUPTIONS:
        Path("metrics.json").write_bytes(corrupt(contents))
        assert "metrics.json exists, and is not the metrics of predictions" in get_error_message(
            *command
        )
        assert Path("metrics.json").read_bytes() == corrupt(contents)
