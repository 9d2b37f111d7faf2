"""Imports of packages that trainio does not install by itself."""

from importlib import import_module
from types import ModuleType


def require(module: str, *, needed_by: str, install: str) -> ModuleType:
    """Imports `module`. If it is missing, the error says what to install."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        # If the package is installed but lacks a dependency, its own error says more.
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        message = f"{needed_by} needs `{module}`\n\nhint: pip install '{install}'"
        raise ModuleNotFoundError(message, name=error.name) from None
