"""Error messages, logging and warning filters of the command line and its workers."""

import logging
import warnings

from brain_decoding.errors import InputError, format_parameters

# Libraries' warnings that no user can act on. Each is a regex for the start of the message.
IRRELEVANT_WARNINGS = (
    ".*isinstance\\(treespec, LeafSpec\\)",  # Lightning uses a class that torch 2.11 deprecates
    "The AccumulateGrad node's stream does not match",  # a CUDA graph is recorded on its own
    "GPU available but not used",  # the user chose --trainer.accelerator cpu
    ".*configure_optimizers` returned `None`",  # a SolvedClassifier has no optimizer
    "Found \\d+ module\\(s\\) in eval mode",  # target encoders and frozen encoders
)
# Lightning resets its package loggers to INFO on import, so the level is set on their children.
VERBOSE_LIGHTNING_LOGGERS = (
    "accelerators.cuda",
    "trainer.connectors.signal_connector",
    "utilities.distributed",
    "utilities.rank_zero",  # hardware notes, tips and advertisements
    "utilities.seed",
)


def format_flags(message: str) -> str:
    """Spell the parameters in `message` as command-line flags."""
    return format_parameters(message, "--{}".format)


class FlagFormatter(logging.Formatter):
    """Formats a log record's message with `format_flags`."""

    def format(self, record: logging.LogRecord) -> str:
        return format_flags(super().format(record))


def get_user_message(error: BaseException | None) -> str | None:
    """Return the message of an error that the user can fix, even if wrapped; else None."""
    if isinstance(error, InputError):
        return format_flags(str(error))
    if isinstance(error, OSError) and error.strerror:
        path = error.filename2 or error.filename or "A file"
        return f"{path}: {error.strerror}. Check the path, its permissions and the free space."
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "Out of memory. Lower --data.batch_size."
    if type(error).__name__ == "MisconfigurationException" or str(error).startswith(
        "Early stopping"
    ):
        return f"--trainer: {' '.join(str(error).split())}"
    return None if error is None else get_user_message(error.__cause__)


def configure_logging() -> None:
    """Log this package's INFO messages, and only warnings from Lightning."""
    logging.basicConfig(handlers=[handler := logging.StreamHandler()])
    handler.setFormatter(FlagFormatter())
    logging.getLogger("brain_decoding").setLevel(logging.INFO)
    logging.getLogger("lightning").propagate = False  # it has a handler, so it would print twice
    for name in VERBOSE_LIGHTNING_LOGGERS:
        for package in ("pytorch", "fabric"):
            logging.getLogger(f"lightning.{package}.{name}").setLevel(logging.WARNING)
    ignore_irrelevant_warnings()


def ignore_irrelevant_warnings() -> None:
    """Add a filter for each of `IRRELEVANT_WARNINGS`."""
    for message in IRRELEVANT_WARNINGS:
        warnings.filterwarnings("ignore", message)
