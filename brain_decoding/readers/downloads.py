"""Download the public data sets into the cache, once."""

import logging
import shutil
import sys
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pooch

from brain_decoding.errors import InputError, require
from brain_decoding.storage.cache import get_cache_directory, get_temporary_directory
from brain_decoding.storage.checksums import check_or_record_checksum, get_checksum_path
from brain_decoding.storage.files import open_atomic

log = logging.getLogger(__name__)

HCP_TERMS = (
    "These data come from the Human Connectome Project, WU-Minn Consortium. Their use is subject "
    "to the HCP Open Access Data Use Terms: https://www.humanconnectome.org/study/hcp-young-adult/"
    "document/wu-minn-hcp-consortium-open-access-data-use-terms"
)
HCP_SAMPLE_URL = (
    "https://raw.githubusercontent.com/krzysztoffiok/gnn-classification-pipeline/"
    "b0bfb209bcf8856e68d2714b04bada9104e3c75b/source_data/hcp_17_51/timeseries/"
)
HCP_SAMPLE_SHA256 = {
    "emotion": "ede75c4f9a7fccbd08927f70ab30794bd36c71517f2f7ffe29c2d1234337915c",
    "gambling": "7713958fb0c9876f7874b6262d62d56ec4a34c6d943c3f20d53032b013ad7e32",
    "language": "877f90a9e343a3cd83fcb881c9c65783c17dc9724ea0c6cb807fa60a071ca3ac",
    "motor": "0775e5443538ccbfd5fe420841a9f3f70d8ad113876e977a2d50906a750458a1",
    "relational": "6a9150d868a726fa24ce2f705b38382c208ea2f4b7f5b8d3358dc44fcf566b7d",
    "social": "fbea6b9c6c9d1e6a641770e8b897d3573f11af8008f674e0e31ee87631491eed",
    "wm": "9b349e941a10d8f156019d1b90e2bc653c508bfd41bbdf8eb05b0483407e83fc",
}
NEUROGRAPH_URL = "https://vanderbilt.box.com/shared/static/"
NEUROGRAPH_ARCHIVES = {
    "HCPTask": "8wzz4y17wpxg2stip7iybtmymnybwvma.zip",
    "HCPGender": "r6hlz2arm7yiy6v6981cv2nzq3b0meax.zip",
    "HCPAge": "lzzks4472czy9f9vc8aikp7pdbknmtfe.zip",
    "HCPFI": "g2md9h9snh7jh6eeay02k1kr9m4ido9f.zip",
    "HCPWM": "xtmpa6712fidi94x6kevpsddf9skuoxy.zip",
}


def fetch_hcp_sample() -> dict[str, Path]:
    """Return the path of each task's array of (subjects, frames, regions)."""
    log.info(HCP_TERMS)
    return {
        task: _fetch_cached(
            f"hcp-sample/{task}.npy", partial(_fetch_file, f"{HCP_SAMPLE_URL}{task}.npy", sha256)
        )
        for task, sha256 in HCP_SAMPLE_SHA256.items()
    }


def fetch_neurograph(name: str) -> Path:
    """Return a data set's .pt file. No checksum is published, so the zip's CRC is verified."""
    require(
        name in NEUROGRAPH_ARCHIVES,
        f"`data.source` neurograph:{name}: no such data set. Use one of "
        f"{', '.join(f'neurograph:{known}' for known in NEUROGRAPH_ARCHIVES)}.",
    )
    log.info(HCP_TERMS)
    return _fetch_cached(f"neurograph/{name}.pt", partial(_extract_neurograph, name))


def _fetch_cached(name: str, fetch: Callable[[Path], None]) -> Path:
    """Call `fetch` on the path `name` in the cache or, if that fails, in a temporary directory."""
    try:
        fetch(target := get_cache_directory() / name)
    except OSError as error:
        log.warning(
            "Cannot use %s (%s), so every command downloads it again. Set BRAIN_DECODING_CACHE to "
            "a writable directory.",
            target,
            error.strerror or type(error).__name__,
        )
        fetch(target := get_temporary_directory() / name)
    return target


def _extract_neurograph(name: str, target: Path) -> None:
    if target.exists() and check_or_record_checksum(target):
        return
    url = NEUROGRAPH_URL + NEUROGRAPH_ARCHIVES[name]
    _fetch_file(url, None, archive := target.with_suffix(".zip"))
    try:
        with zipfile.ZipFile(archive) as contents, open_atomic(target) as file:
            shutil.copyfileobj(contents.open(f"{name}/processed/{name}.pt"), file)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError) as error:
        archive.unlink()
        raise InputError(
            f"{url}: the download is damaged ({error}). Run the command again, or pass "
            f"your own {name}.pt as `data.source`."
        ) from error
    get_checksum_path(target).unlink(missing_ok=True)
    check_or_record_checksum(target)
    archive.unlink()


def _fetch_file(url: str, sha256: str | None, target: Path) -> None:
    """Download `url` unless `target` matches `sha256`. File system errors stay `OSError`."""
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(url, sha256, target.name, target.parent, progressbar=sys.stderr.isatty())
    except (OSError, ValueError) as error:  # requests' errors are OSErrors without an errno
        if isinstance(error, PermissionError) or getattr(error, "errno", None):
            raise
        cause = "its checksum is wrong" if "hash" in str(error) else type(error).__name__
        raise InputError(
            f"{url}: the download failed ({cause}). Check the connection and run the command "
            f"again, or save the file as {target}."
        ) from error
