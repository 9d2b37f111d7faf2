"""Classes looked up by the type of a model."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Registry(Generic[T]):
    """Finds a registered class by a model's class, or by its `model_type` name."""

    def __init__(self) -> None:
        self._classes: dict[object, type[T]] = {}

    def register(self, model_type: str | type) -> Callable[[type[T]], type[T]]:
        def add(registered: type[T]) -> type[T]:
            self._classes[model_type] = registered
            return registered

        return add

    def find(self, model: object) -> type[T] | None:
        """A name comes before any class, and a subclass before its base."""
        for key in (*_type_names(model), *type(model).__mro__):
            if key in self._classes:
                return self._classes[key]
        return None


def _type_names(model: Any) -> list[str]:
    holders = (model, getattr(model, "config", None))
    names = (getattr(holder, "model_type", None) for holder in holders)
    return [name for name in names if isinstance(name, str)]


def is_lightning_module(model: object) -> bool:
    return any(
        base.__name__ == "LightningModule" and base.__module__.startswith("lightning.")
        for base in type(model).__mro__
    )
