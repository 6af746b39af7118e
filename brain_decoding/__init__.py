"""Decode tasks, conditions and measurements from fMRI."""

from importlib import import_module

__version__ = "0.1.0"

# Imported on first use, so that `--help` does not wait for torch. __init__.pyi has their types.
_EXPORT_MODULES = {
    "BrainClassifier": "api.classifier",
    "BrainDataModule": "data.datamodule",
    "BrainRegressor": "api.regressor",
    "InputError": "errors",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> type:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
