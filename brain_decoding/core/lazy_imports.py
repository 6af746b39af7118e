"""Keep libraries from importing torch's compiler and `scipy.signal`, which take seconds, unused.

A placeholder stands in `sys.modules` during one block only. Code that needs the real module,
in the block or after it, still gets it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

import torch

COMPILER = "torch._dynamo"
COMPILER_DEPENDENTS = ("torchvision", "transformers")
"""torchmetrics imports these if installed, and they import the compiler's submodules."""


def import_lightning() -> None:
    """Import `lightning`. This saves time only if it precedes every other import of it.

    Lightning keeps the placeholders' attributes, so this is not for a caller's process.
    """
    if any(map(find_spec, COMPILER_DEPENDENTS)):
        import_module(COMPILER)
    # torchmetrics 1.9 imports scipy.signal only to check that it has `hamming`.
    with defer_compiler_import(), _defer_import("scipy.signal", hamming=None):
        import_module("lightning")


@contextmanager
def defer_compiler_import() -> Iterator[None]:
    """Import Lightning or use `torch.optim` without the compiler. The block must not compile.

    They import it to exempt functions from compilation, and to recognise compiled modules.
    """
    with _defer_import(
        COMPILER, disable=_disable_lazily, graph_break=lambda: None, OptimizedModule=_CompiledModule
    ):
        yield


def set_determinism(is_enabled: bool, warn_only: bool = False) -> None:
    """Call `torch.use_deterministic_algorithms`, without importing the compiler to set its flag."""
    if COMPILER in sys.modules:
        torch.use_deterministic_algorithms(is_enabled, warn_only=warn_only)
    else:
        torch._C._set_deterministic_algorithms(is_enabled, warn_only=warn_only)


def _get_compiled_type() -> type | None:
    """Return the type of a compiled module; None if the compiler has not been imported."""
    return getattr(sys.modules.get(f"{COMPILER}.eval_frame"), "OptimizedModule", None)


class _CompiledModuleMeta(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _get_compiled_type() or ())


class _CompiledModule(metaclass=_CompiledModuleMeta):
    """Equivalent to `torch._dynamo.OptimizedModule` in `isinstance`."""


def _disable_lazily(function: Callable[..., Any], *args: Any, **options: Any) -> Callable[..., Any]:
    """Apply `torch._dynamo.disable` to `function` once the compiler has been imported."""
    get_disabled = cache(lambda: import_module(COMPILER).disable(function, *args, **options))

    @wraps(function)
    def call_function(*args: Any, **options: Any) -> Any:
        return (get_disabled() if _get_compiled_type() else function)(*args, **options)

    return call_function


@contextmanager
def _defer_import(name: str, **attributes: object) -> Iterator[None]:
    """In the block, the module `name` is imported only for attributes other than `attributes`."""
    spec = find_spec(name)
    assert spec
    placeholder = module_from_spec(spec)

    def remove_placeholder() -> None:
        if sys.modules.get(name) is placeholder:
            del sys.modules[name]

    def load_attribute(attribute: str) -> object:
        remove_placeholder()
        return getattr(import_module(name), attribute)

    vars(placeholder).update(attributes, __getattr__=load_attribute)
    sys.modules.setdefault(name, placeholder)
    try:
        yield
    finally:
        remove_placeholder()
