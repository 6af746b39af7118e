"""The `data.split` options."""

from dataclasses import dataclass

from brain_decoding.core.provenance import SplitUnit
from brain_decoding.errors import require
from brain_decoding.readers.tables import normalize_column_name

DEFAULT_VALIDATION_FRACTION = 0.1


@dataclass(frozen=True)
class SplitConfig:
    """How samples are split. A manifest's `split` column overrides the fractions.

    Args:
        by: `subject` keeps each group in one split. `scan` is the papers' protocol, and
            `benchmark` NeuroGraph's exact split; both put a subject in several splits.
        group: The column whose values no split, tuning fold or bootstrap draw divides. A subject
            is never divided either. null: `family` if there is such a column, else `subject`.
            Within subjects, a run takes the subject's role, and null is `run`.
        within: Train separate models for each value of this column, such as `subject` or `site`.
            `crossval` scores every value; `fit` needs the data to have only one.
        within_value: Use only the samples with this value of `within`.
        val: Fraction for validation. With 0, the last epoch is kept. null: 0.1, but 0 for a final
            `recommended` or `linear` model, which has no epoch to select.
        test: Fraction for testing. 0 trains a final model, also on a `split` column's test rows.
        fold: Test on this one of `folds`.
        folds: A number of stratified folds, or a column whose values are the folds, such as
            `site`. null: the `fold` column if there is one, else 5; within subjects, the runs.
        val_from_fold: Validate on this fraction of the held-out fold, as the GCN paper does.
        subjects: Use only these subjects.
        train_on: Train and validate only on samples with these column values, such as
            `direction=LR` or `task=motor,wm,direction=LR`. Groups are still held out.
        test_on: Test only on the held-out groups' samples with these column values.
        held_out_order: Divide each task's block orders into two sets, test on this one, 0 or 1, and
            train on the other. Tasks with only one order are excluded.
        label_share: Fraction of the training groups that keep their labels; the others are used
            for pretraining only. A smaller fraction is a subset of a larger one.
        seed: Seed of the split, independent of the training seed so that runs are comparable.
    """

    by: SplitUnit = "subject"
    group: str | None = None
    within: str | None = None
    within_value: str | int | None = None
    val: float | None = None
    test: float = 0.2
    fold: str | int | None = None
    folds: int | str | None = None
    val_from_fold: float | None = None
    subjects: list[str] | None = None
    train_on: str | None = None
    test_on: str | None = None
    held_out_order: int | None = None
    label_share: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.folds, str) and self.folds.isdecimal():  # parsed as a column name
            object.__setattr__(self, "folds", int(self.folds))
        val = self.validation_fraction
        require(
            val >= 0 and self.test >= 0 and val + self.test < 1,
            f"`data.split.val` is {val} and `data.split.test` is {self.test}. "
            "Use fractions of 0 or more that sum to less than 1.",
        )
        require(self.seed >= 0, f"`data.split.seed` is {self.seed}. Use 0 or more.")
        require(
            not isinstance(self.folds, int) or self.folds >= 2,
            f"`data.split.folds` is {self.folds}. Use 2 or more, or a column name.",
        )
        require(
            0 < self.label_share <= 1,
            f"`data.split.label_share` is {self.label_share}. Use a fraction above 0, up to 1.",
        )
        require(
            self.val_from_fold is None or 0 < self.val_from_fold < 1,
            f"`data.split.val_from_fold` is {self.val_from_fold}. Use a fraction between 0 and 1.",
        )
        require(
            self.by == "subject" or self.group in (None, "subject"),
            f"`data.split.group` is {self.group}, but `data.split.by` {self.by} ignores groups. "
            "Omit one of them.",
        )
        require(
            self.by == "subject" or not self.within,
            f"`data.split.within` holds out whole runs or subjects, but `data.split.by` {self.by} "
            "can divide them. Omit `data.split.by`.",
        )
        require(
            self.within or self.within_value is None,
            f"`data.split.within_value` is {self.within_value}. Set `data.split.within` to its "
            "column.",
        )
        for option in ("group", "folds"):
            require(
                not self.within or getattr(self, option) != self.within,
                f"`data.split.{option}` and `data.split.within` are both {self.within}, which "
                f"leaves nothing to hold out. Omit `data.split.{option}`.",
            )
        for option in ("train_on", "test_on"):
            parse_selector(option, getattr(self, option))
        require(
            self.held_out_order in (None, 0, 1),
            f"`data.split.held_out_order` is {self.held_out_order}. Use 0 or 1.",
        )

    @property
    def selection_options(self) -> str:
        """Those of `train_on`, `test_on` and `held_out_order` that are set, as text; or ""."""
        values = {name: getattr(self, name) for name in ("train_on", "test_on", "held_out_order")}
        return " and ".join(f"`data.split.{k}` {v}" for k, v in values.items() if v is not None)

    @property
    def validation_fraction(self) -> float:
        """`val`, or its default."""
        return DEFAULT_VALIDATION_FRACTION if self.val is None else self.val

    @property
    def is_final(self) -> bool:
        """Whether the split has no test set. A fold is a test set whatever `test` is."""
        return self.test == 0 and self.fold is None


def parse_selector(option: str, selector: str | None) -> dict[str, list[str]]:
    """Return the values by column of `selector`, which is the value of `data.split.<option>`."""
    values: dict[str, list[str]] = {}
    column = ""
    for item in [] if selector is None else selector.split(","):
        if "=" in item:
            column, _, item = item.partition("=")
        require(
            column.strip() and item.strip(),
            f"`data.split.{option}` is '{selector}'. Use COLUMN=VALUE, such as direction=LR or "
            "task=motor,wm,direction=LR.",
        )
        values.setdefault(column.strip(), []).append(item.strip())
    require(
        not {"subject", "path"} & set(map(normalize_column_name, values)),
        f"`data.split.{option}` cannot name subjects or paths, as checkpoints store it. Use "
        "`data.split.subjects`, or a 'split' column.",
    )
    return values
