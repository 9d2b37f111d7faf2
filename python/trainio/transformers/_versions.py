"""Checks that the stock trainers still have the methods that ours override."""

import inspect
import sys
from collections.abc import Mapping

from trainio.errors import UnsupportedError

TESTED = {"transformers": "5.27", "trl": "1.20"}


def check_methods(stock: type, methods: Mapping[str, str]) -> None:
    """Refuses a class that lacks one of `methods`, or whose method has other parameters.

    An override of a method that is no longer called would change what is trained without a sign.
    """
    for name, parameters in methods.items():
        method = getattr(stock, name, None)
        found = callable(method) and " ".join(list(inspect.signature(method).parameters)[1:])
        if found == parameters:
            continue
        loaded = [package for package in TESTED if package in sys.modules]
        installed = " and ".join(f"{it} {sys.modules[it].__version__}" for it in loaded)
        change = "is missing" if found is False else f"takes `{found}` in place of `{parameters}`"
        pins = " ".join(f"'{package}=={TESTED[package]}.*'" for package in loaded)
        raise UnsupportedError(
            f"trainio relies on `{stock.__name__}.{name}`, which {change} in {installed}",
            hint=f"upgrade trainio, or install the tested versions: pip install {pins}",
        )
