"""The report's "Confound analysis" section."""

import numpy as np
import pandas as pd

from brain_decoding.errors import format_truncated_list
from brain_decoding.evaluation.bootstrap import ConfidenceInterval
from brain_decoding.evaluation.confounds import FOLD_COUNT, ConfoundResult
from brain_decoding.reports.block_order import VERDICTS
from brain_decoding.reports.methods.features import describe_corrections
from brain_decoding.reports.page import Report, Section
from brain_decoding.reports.results import ConditionResult

UNDEFINED_SCORE = ConfidenceInterval(np.nan, np.nan, np.nan)


def add_confound_analysis(
    report: Report, confounds: list[ConfoundResult], results: list[ConditionResult]
) -> None:
    """Append the section, and a finding for each of `confounds` that predicts the label."""
    score = "The balanced accuracy of a histogram classifier that sees only one variable"
    if results[0].is_regression:
        score = "Pearson's r of the label with its prediction from the bins of only one variable"
    text = (
        f"{score}, in "
        f"{FOLD_COUNT}-fold cross-validation with whole groups held out. The 95% intervals are "
        "simultaneous over the variables. No such variable is a model's input, but one that "
        "predicts the label and affects the signal is a confound."
    )
    if names := [result.name for result in results if result.protocol.uses_whole_runs]:
        text += f" Run length is visible to {format_truncated_list(names)}, trained on whole runs."
    table = pd.DataFrame(
        {
            "variable": confound.variable,
            confound.metric: UNDEFINED_SCORE if confound.is_constant else confound.score,
            "chance": confound.chance,
            "predicts_label": "constant or unknown"
            if confound.is_constant
            else VERDICTS[confound.predicts_label],
            "note": ""
            if confound.is_constant or confound.predicts_label is False
            else confound.note,
        }
        for confound in confounds
    )
    report.sections.append(Section("Confound analysis", text, tables={"audit": table}))
    report.findings += [str(confound) for confound in confounds if confound.predicts_label]
    is_flagged = any(confound.predicts_label for confound in confounds)
    no_corrections = ["No correction was applied."] if is_flagged else []
    report.findings += describe_corrections(results[0]) or no_corrections
