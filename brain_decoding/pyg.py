"""Import PyTorch Geometric, with the workarounds that release 2.8.1 needs."""

import sys
import typing
from functools import cache
from importlib import import_module
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch


@cache
def import_pyg() -> ModuleType:
    """Return the `torch_geometric` module. After this call, plain imports of it work too."""
    # PyG scripts two classes on import, and torch 2.16 has no torch.jit.script. They work
    # unscripted: https://github.com/pyg-team/pytorch_geometric/issues/10697.
    with mock.patch.object(torch.jit, "script", lambda definition: definition, create=True):
        pyg = import_module("torch_geometric")
    if sys.version_info >= (3, 14):
        pyg.inspector.eval_type = _evaluate_annotation
    return pyg


def _evaluate_annotation(annotation: object, namespace: dict[str, object]) -> object:
    """Replace `inspector.eval_type`, whose call of `typing._eval_type` lacks `type_params`.

    That is deprecated in Python 3.14, and a TypeError in 3.15.
    """
    if isinstance(annotation, str):
        annotation = typing.ForwardRef(annotation)
    return typing._eval_type(annotation, namespace, None, ())  # type: ignore[attr-defined]


def remove_generated_files(network: torch.nn.Module) -> None:
    """Delete the source files that PyG generates for `network`'s layers and leaves in `TMPDIR`."""
    for layer_type in set(map(type, network.modules())):
        for method in ("propagate", "edge_updater"):
            module = sys.modules.get(f"{layer_type.__module__}_{layer_type.__name__}_{method}")
            if module and module.__file__:
                for path in (module.__file__, cache_from_source(module.__file__)):
                    Path(path).unlink(missing_ok=True)
