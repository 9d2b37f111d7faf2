"""The arguments of a trainer's `__init__`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any


def is_stock(cls: type) -> bool:
    """Whether `cls` belongs to transformers or TRL."""
    return cls.__module__.partition(".")[0] in ("transformers", "trl")


def by_name(
    init: Callable[..., None], stock: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of `init` as keywords. Its `*args` are taken to be for the class `stock`."""
    bound = inspect.signature(init).bind(*args, **kwargs)
    given: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            names = list(inspect.signature(stock.__init__).parameters)[1:]
            given |= zip([it for it in names if it not in given], value, strict=False)
        else:
            given |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return given


def datasets_in(
    given: Mapping[str, Any], names: Iterable[str] = ("train_dataset", "eval_dataset")
) -> Iterator[Any]:
    """The training and evaluation datasets among the arguments of a trainer."""
    for value in map(given.get, names):
        if value is not None:
            yield from value.values() if isinstance(value, dict) else [value]
