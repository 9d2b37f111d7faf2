"""Checks that the stock trainers still have the methods that ours override."""

import inspect
import sys
from collections.abc import Iterable, Mapping

from trainio.errors import UnsupportedError

TESTED = {"transformers": "5.27", "trl": "1.20"}


def check_methods(stock: type, methods: Mapping[str, str]) -> None:
    """Refuses a class that lacks one of `methods`, or whose method has other parameters.

    An override of a method that is no longer called would change what is trained without a sign.
    """
    for name, parameters in methods.items():
        method = getattr(stock, name, None)
        found = callable(method) and " ".join(list(inspect.signature(method).parameters)[1:])
        if found != parameters:
            change = f"takes `{found}` in place of `{parameters}`"
            raise changed(f"`{stock.__name__}.{name}`", "is missing" if found is False else change)


def check_attributes(trainer: object, stock: type, names: Iterable[str]) -> None:
    """Refuses a trainer to which the `__init__` of `stock` did not give one of `names`."""
    for name in names:
        if not hasattr(trainer, name):
            raise changed(f"`{stock.__name__}.{name}`", "is missing")


def changed(subject: str, change: str) -> UnsupportedError:
    """The error for something in which the installed versions differ from the tested ones."""
    loaded = [package for package in TESTED if package in sys.modules]
    installed = " and ".join(f"{it} {sys.modules[it].__version__}" for it in loaded)
    pins = " ".join(f"'{package}=={TESTED[package]}.*'" for package in loaded)
    return UnsupportedError(
        f"trainio relies on {subject}, which {change} in {installed}",
        hint=f"upgrade trainio, or install the tested versions: pip install {pins}",
    )
