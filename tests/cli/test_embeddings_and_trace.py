"""The `--embeddings` and `--trace` outputs of `predict`."""

import io

import numpy as np
import pandas as pd
import pytest
from support.commands import run_command
from support.files import read_probabilities, read_table, simulate_arrays

from brain_decoding import BrainClassifier
from brain_decoding.reports import prediction_outputs
from brain_decoding.reports.trace_figure import plot_trace

X, Y, GROUPS = simulate_arrays(signal=4)
SERIES = np.concatenate(X[-3:])  # an unseen subject does each task for 60 frames


@pytest.fixture(scope="module")
def classifier():
    settings = {"data.window": 30, "data.features.activation": False}  # no run as a baseline
    return BrainClassifier(settings=settings, repetition_time=2).fit(X[:-3], Y[:-3], GROUPS[:-3])


@pytest.fixture
def predict_arguments(classifier, working_directory):
    classifier.save("model.ckpt")
    np.save("run.npy", SERIES)
    return "predict", "--ckpt_path=model.ckpt", "--output=out.csv", "--data.source"


def test_trace_scores_each_window_independently(classifier, predict_arguments, working_directory):
    run_command(*predict_arguments, "run.npy", "--trace=trace.csv", "--trace_step=7")
    trace = pd.read_csv("trace.csv")
    assert trace["window_start"].tolist() == [*range(0, 150, 7), 150]
    expected = classifier.predict_proba(
        [SERIES[start : start + 30] for start in trace["window_start"]]
    )
    np.testing.assert_allclose(read_probabilities("trace.csv"), expected, atol=1e-5)
    within_block = trace[trace["window_start"] // 60 == (trace["window_stop"] - 1) // 60]
    assert (within_block["predicted"] == Y[-3:][within_block["window_start"] // 60]).mean() > 0.9
    assert "seconds" not in trace
    assert (working_directory / "trace.png").read_bytes().startswith(b"\x89PNG")
    assert (working_directory / "trace.pdf").read_bytes().startswith(b"%PDF")
    assert ">run.npy</text>" in (working_directory / "trace.svg").read_text(encoding="utf-8")
    np.testing.assert_allclose(classifier.trace(SERIES, 7).filter(like="p_"), expected, atol=1e-5)


def test_trace_uses_file_frame_indices_after_slicing_censoring_and_resampling(
    predict_arguments, working_directory
):
    censored = SERIES.copy()
    censored[20:30] = np.nan
    np.save("censored.npy", censored)
    np.save("fast.npy", SERIES.repeat(2, axis=0))
    (working_directory / "new.csv").write_text(
        "path,start,repetition_time\ncensored.npy,10,2\nfast.npy,,1\n"
    )
    run_command(*predict_arguments, "new.csv", "--trace=trace.csv", "--trace_step=30")
    windows = pd.read_csv("trace.csv").set_index("path")[["window_start", "window_stop", "seconds"]]
    censored_windows, fast = (
        windows.loc["censored.npy"].to_numpy(),
        windows.loc["fast.npy"].to_numpy(),
    )
    assert censored_windows[[1, -1]].tolist() == [[50, 80, 129], [150, 180, 329]]
    assert censored_windows[0, :2].tolist() == [10, 50]
    np.testing.assert_allclose(fast[[0, -1]], [[0, 60, 29.5], [300, 360, 329.5]], atol=1)


@pytest.mark.parametrize(
    ("subject", "warning"), [("", "not known whether"), (GROUPS[0], "not held out"), ("new", "")]
)
def test_trace_warns_unless_the_subject_is_held_out(
    subject, warning, predict_arguments, working_directory, monkeypatch, capsys
):
    titles = []
    monkeypatch.setattr(prediction_outputs, "write_trace", lambda *args: titles.append(args[-1]))
    (working_directory / "new.csv").write_text(f"path,subject\nrun.npy,{subject}\n")
    run_command(*predict_arguments, "new.csv" if subject else "run.npy", "--trace=trace.csv")
    for text in (titles[0], capsys.readouterr().out.partition("trace.csv")[2]):
        assert warning in text
        assert ("held out" in text) == bool(warning)


def test_embeddings_table_follows_manifest_order(classifier, predict_arguments, working_directory):
    (working_directory / "new.csv").write_text(
        "path,subject,start,stop\nrun.npy,=a,60,120\nrun.npy,b,0,60\n"
    )
    for _ in range(2):  # the second run replaces the output of the first
        run_command(*predict_arguments, "new.csv", "--embeddings=embeddings.csv")
    table = read_table("embeddings.csv")
    assert table["subject"].tolist() == ["'=a", "b"]
    embeddings = table.filter(like="embedding_").astype(float)
    np.testing.assert_allclose(embeddings, classifier.transform([X[-2], X[-3]]), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--embeddings=user.csv"], "is not a file of embeddings"),
        (["--embeddings=user.npz"], "is not a file of embeddings"),
        (["--embeddings=run.npy"], "use a .csv, .tsv or .npz"),
        (["--trace=user.csv"], "user.csv exists, and is not a trace"),
        (["--trace=photo.csv"], "photo.png exists, and is not a trace"),
        (["--trace=paper.csv"], "paper.pdf exists, and is not a trace"),
        (["--trace=out.csv"], "name one file"),
        (["--trace=trace.csv", "--trace_step=0"], "--trace_step is 0"),
        (["--trace_step=3"], "along with --trace"),
    ],
)
def test_invalid_output_option_is_refused_without_changing_files(
    options, message, predict_arguments, working_directory, get_error_message
):
    for name in ("user.csv", "photo.png", "paper.pdf"):
        (working_directory / name).write_text("path\nrun.npy\n")
    np.savez("user.npz", series=SERIES)
    before = {path: path.read_bytes() for path in working_directory.iterdir()}
    assert message in get_error_message(*predict_arguments, "run.npy", *options)
    assert {path: path.read_bytes() for path in working_directory.iterdir()} == before


def test_trace_figure_escapes_names_and_reports_omitted_runs():
    columns = {"window_start": 0, "window_stop": 9, "predicted": "_a", "p__a": 1, r"p_$\x$": 0}
    trace = pd.DataFrame({"path": [rf"$\bad{n}$" for n in range(9)], **columns})
    figure = plot_trace(trace, "Title")
    figure.savefig(io.BytesIO(), dpi=20)
    assert "the first 8 of 9 runs" in figure.get_suptitle()
    assert [text.get_text().strip() for text in figure.legends[0].get_texts()] == ["_a", r"$\x$"]
