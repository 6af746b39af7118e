"""What the forkserver does once for all workers, while the command is still planning their jobs.

Only the forkserver imports this module. It must start no thread, as threads do not survive a fork.
"""

from importlib import import_module

from brain_decoding.runtime import skip_interpreter_teardown, suspend_collector, tune_process

tune_process()
# The server inherits the command's stdout, so the reader of a pipe would wait for its teardown.
with skip_interpreter_teardown(), suspend_collector():
    import_module("brain_decoding.core.lazy_imports").import_lightning()
    for name in ("studies.runner", "reports.figures"):
        import_module(f"brain_decoding.{name}")
    for name in ("torch.utils.tensorboard", "scipy.special"):
        import_module(name)

    from brain_decoding.parsing.config_files import SHIPPED_CONFIGS
    from brain_decoding.parsing.diagnostics import configure_logging
    from brain_decoding.parsing.run_parser import RunParser

    configure_logging()
    RunParser([f"--config={SHIPPED_CONFIGS / 'recommended.yaml'}"])  # builds the shared parser
