"""The command line. A command's module, and with it torch, is imported only when it runs."""

import io
import os
import sys
from contextlib import nullcontext
from importlib import import_module
from types import ModuleType

from brain_decoding import __version__
from brain_decoding.errors import require
from brain_decoding.runtime import skip_interpreter_teardown, suspend_collector, tune_process

USAGE = """\
usage: brain-decoding COMMAND [options]

Decode from parcellated fMRI which task a person was doing.

  inspect   --data.source S [--output manifest.csv]
  fit       --config recommended [--data.source S] [--name N] [--ckpt_path last]
  validate  --ckpt_path P
  test      --ckpt_path P [--data.source S]
  predict   --ckpt_path P --data.source S --output predictions.csv
  explain   --ckpt_path P [--data.source S] --output DIR
  crossval  --config recommended --data.source S --output DIR
  study     --config studies/NAME --data.source S --output DIR

S is a manifest (path, subject, label), a pipeline's directory, a pattern such as
"data/{subject}/{label}.npy", a scan, a NeuroGraph .pt, simulated, hcp-sample or
neurograph:HCPTask. P is a checkpoint or a run directory; for explain, also crossval's.
`brain-decoding COMMAND --help` lists every option."""

COMMAND_MODULES = {
    "inspect": "inspect",
    "fit": "fit",
    "validate": "predict",
    "test": "predict",
    "predict": "predict",
    "explain": "explain",
    "crossval": "study",
    "study": "study",
}
"""Each module has `add_arguments(parser, command)` and `run_command(command_line)`."""


def main(args: list[str] | None = None) -> int:
    """Run one command, and return the exit status. Without `args`, the process is the command."""
    command, *tokens = (sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else USAGE)
        return 0
    from brain_decoding.parsing.diagnostics import configure_logging, get_user_message

    configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' names may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    # Waiting threads otherwise spin so long that one busy core slows training tens of times.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    if args is None:
        tune_process()
    try:
        with skip_interpreter_teardown() if args is None else nullcontext():
            with suspend_collector() if args is None else nullcontext():
                module = _import_command(command)
                from brain_decoding.cli.command_line import CommandLine
            module.run_command(CommandLine(command, tokens, module.add_arguments))
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `inspect | head`
        return 141
    except Exception as error:
        if (message := get_user_message(error)) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1
    return 0


def _import_command(command: str) -> ModuleType:
    require(command in COMMAND_MODULES, f"'{command}' is not a command. See brain-decoding --help.")
    from brain_decoding.storage.compiler_caches import redirect_unwritable_compiler_caches

    redirect_unwritable_compiler_caches()
    if COMMAND_MODULES[command] == "study":
        from brain_decoding.studies.workers import start_forkserver

        start_forkserver()  # it imports torch while this process does
    if COMMAND_MODULES[command] in ("fit", "study"):
        from brain_decoding.core.lazy_imports import import_lightning

        import_lightning()
    return import_module(f"{__name__}.{COMMAND_MODULES[command]}")
