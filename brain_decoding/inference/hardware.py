"""Select the device and the precision."""

import logging
from functools import cache

import torch

from brain_decoding.errors import require
from brain_decoding.networks.base import Network

log = logging.getLogger(__name__)

HALF_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def resolve_device(accelerator: str) -> torch.device:
    """Return a CUDA GPU if one is available and `accelerator` allows it, else the CPU."""
    require(
        accelerator in ("auto", "cpu")
        or (accelerator in ("gpu", "cuda") and torch.cuda.is_available()),
        f"`trainer.accelerator` is {accelerator}, and no such CUDA GPU was found. Use auto or cpu.",
    )
    return torch.device("cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu")


def select_fastest_precision(device: torch.device, network: Network) -> str:
    """Return Lightning's name for the default training precision on `device`."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if has_bf16 else "16-mixed"
    return "bf16-mixed" if network.bound_by_products and has_cpu_bf16() else "32-true"


def has_cpu_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. oneDNN also reports emulated support."""
    capabilities = torch.cpu.get_capabilities()
    return (
        any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


@cache
def resolve_precision(device: torch.device, requested: str | int) -> str:
    """Return Lightning's name for the `requested` precision, or for the device's substitute."""
    precision = {"bf16": "bf16-mixed", "16": "16-mixed"}.get(str(requested), str(requested))
    require(
        precision in (*HALF_DTYPES, "32", "32-true", "64", "64-true", "bf16-true", "16-true"),
        f"`trainer.precision` is {requested}. Use 32-true, bf16-mixed, 16-mixed or 64-true.",
    )
    require(
        precision not in ("bf16-true", "16-true"),
        f"`trainer.precision` {precision} loses small updates, such as alpha's. "
        "Use bf16-mixed or 16-mixed.",
    )
    if device.type == "cpu" and precision in HALF_DTYPES:
        if has_cpu_bf16():
            return "bf16-mixed"
        log.warning("This CPU would emulate %s, which is slower; using float32.", precision)
        return "32-true"
    return precision


def get_device_name(device: torch.device) -> str:
    """Return the name of `device` for reports."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
