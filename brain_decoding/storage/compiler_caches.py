"""The caches of torch's and Triton's compilers, which fail if they cannot write to them."""

import os
import tempfile
from pathlib import Path

from brain_decoding.storage.cache import get_temporary_directory


def redirect_unwritable_compiler_caches() -> None:
    """Point each unwritable cache to a temporary directory. Call it before importing Lightning."""
    triton_home = os.environ.get("TRITON_HOME", os.path.expanduser("~"))  # noqa: PTH111
    defaults = {"TORCHINDUCTOR_CACHE_DIR": "", "TRITON_CACHE_DIR": f"{triton_home}/.triton/cache"}
    for variable, default in defaults.items():  # torch's default is a temporary directory already
        if (directory := os.environ.get(variable, default)) and not _is_writable(Path(directory)):
            os.environ[variable] = str(get_temporary_directory() / variable.lower())


def _is_writable(directory: Path) -> bool:
    """Return whether a file can be written in `directory` or its nearest existing ancestor."""
    try:
        existing = next(filter(Path.exists, (directory, *directory.absolute().parents)))
        with tempfile.TemporaryFile(dir=existing) as file:
            file.write(b"\0")
    except OSError:
        return False
    return True
