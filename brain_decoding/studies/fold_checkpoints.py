"""Find the models in the output directory of `crossval` or `study`."""

from pathlib import Path

import pandas as pd

from brain_decoding.checkpoints.run_directory import find_checkpoint
from brain_decoding.errors import convert_parse_errors, format_truncated_list, require
from brain_decoding.storage.tables import read_table


def find_fold_checkpoints(root: Path, condition: str | None) -> tuple[str, dict[str, Path]]:
    """Return a condition's name and its first seed's checkpoints, by fold name.

    They are looked up in tables/runs.csv, because `root` can also hold runs of earlier settings.

    Args:
        root: The output directory.
        condition: The condition's name. None selects the only one, or the model of `crossval`.
    """
    runs_path, remedy = root / "tables" / "runs.csv", "Run its crossval command again."
    require(runs_path.is_file(), f"{root} is unfinished: it has no tables/runs.csv. {remedy}")
    with convert_parse_errors(runs_path, "table of runs", remedy):
        table = read_table(runs_path)
        runs = table[["condition", "seed", "folder"]].assign(fold=_name_folds(table, "fold"))
        if runs.empty:
            raise ValueError("it has no rows")
    conditions = runs["condition"].unique().tolist()
    # Only a cross-validation whose own model finished has pooled predictions; that model is first.
    if condition is None and (len(conditions) == 1 or (root / "predictions.csv").exists()):
        condition = conditions[0]
    require(
        condition in conditions,
        f"{root} holds {format_truncated_list(map(repr, conditions), 8)}. Set --condition to one.",
    )
    runs = runs[runs["condition"] == condition]
    runs = runs[runs["seed"] == runs["seed"].iloc[0]]
    # A table that was truncated between two rows parses, and would silently drop folds.
    if (path := runs_path.with_name("all_predictions.csv")).is_file():
        with convert_parse_errors(path, "predictions table", remedy):
            predictions = read_table(path)
            folds = _name_folds(predictions[predictions["condition"] == condition], "held_out_fold")
        missing = sorted(set(folds) - set(runs["fold"]))
        require(
            not missing,
            f"{runs_path}: the fold {format_truncated_list(missing)} is missing. {remedy}",
        )
    return str(condition), {
        fold: find_checkpoint(root.joinpath("checkpoints", *Path(logs).parts[-2:]), "best.ckpt")
        for fold, logs in zip(runs["fold"], runs["folder"], strict=True)
    }


def _name_folds(table: pd.DataFrame, column: str) -> pd.Series:
    """Qualify the folds in `column` by their within value and order set, as they can repeat."""
    folds = table[column]
    for qualifier, separator in (("within", " of "), ("held_out_order", ", order set ")):
        if qualifier in table:
            folds = folds.mask(table[qualifier] != "", folds + separator + table[qualifier])
    return folds
