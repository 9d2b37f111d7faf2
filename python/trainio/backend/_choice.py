"""Resolves a user's `backend=` argument to a backend."""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

from trainio.backend._base import Backend
from trainio.backend._local import LocalBackend
from trainio.backend._ray import RayBackend
from trainio.errors import UsageError

_BACKENDS: dict[str, Callable[..., Backend]] = {"local": LocalBackend, "ray": RayBackend}


def resolve_backend(choice: Backend | str | Mapping[str, Any] | None = None) -> Backend:
    """The backend for a name, a dict of `type` and arguments, or an instance. It joins no cluster.

    `None` is the local backend, even if a cluster is within reach.
    """
    if isinstance(choice, Backend):
        return choice
    if choice is None or isinstance(choice, str):
        choice = {"type": "local" if choice is None else choice}
    if not isinstance(choice, Mapping):
        raise UsageError(f"a backend is a name, a dict or a Backend, not a {type(choice).__name__}")
    options = dict(choice)
    name = options.pop("type", "local")
    if not isinstance(name, str) or name not in _BACKENDS:
        raise UsageError(
            f"there is no backend {name!r}",
            hint='use "local", or {"type": "ray", "address": "HOST:6379"}',
        )
    known = signature(_BACKENDS[name]).parameters
    for option in sorted(options.keys() - known.keys()):
        raise UsageError(f"the {name} backend has no option `{option}`; it has {', '.join(known)}")
    return _BACKENDS[name](**options)
