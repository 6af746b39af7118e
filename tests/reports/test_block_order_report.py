"""Block order in the output of `inspect`, `fit` and `explain`."""

import numpy as np
import pandas as pd
from support.commands import run_command


def test_inspect_and_report_state_the_orders(working_directory, capsys):
    rng, rows = np.random.default_rng(0), []
    for subject in range(10):
        np.save(f"{subject}.npy", rng.normal(size=(100, 5)))
        for start, label in zip(range(12, 100, 22), "abba", strict=True):
            rows.append((f"{subject}.npy", f"s{subject}", label, start, start + 20))
    columns = ["path", "subject", "label", "start", "stop"]
    pd.DataFrame(rows, columns=columns).to_csv("scans.csv", index=False)
    run_command("inspect", "--data.source=scans.csv")
    output, warning = capsys.readouterr().out, "all 10 runs have one order, so a score cannot"
    assert "block order  a, b: 1 order in 10 runs; order predicts the label" in output
    assert warning in output

    run_command("fit", "--config=linear", "--data.source=scans.csv")
    logs = working_directory / "logs/linear/version_0"
    assert warning in (logs / "report.html").read_text()
    predictions = pd.read_csv(logs / "predictions.csv")
    row = pd.read_csv(logs / "tables/block_orders.csv").iloc[0]
    assert (row["order"], row["runs"], row["test_samples"]) == ("a, b, b, a", 10, len(predictions))
    assert row["accuracy"] == (predictions["label"] == predictions["predicted"]).mean()

    run_command("explain", "--ckpt_path=checkpoints/linear", "--output=out")
    assert warning in (working_directory / "out/report.html").read_text()
