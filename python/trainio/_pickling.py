"""Pickles that carry credentials to a worker, and omit them everywhere else.

A path's text holds only an id of its secrets, which stay in the extension. Whether a pickle also
carries the secrets depends on who makes it: only the code that sends objects to workers gets them.
"""

import multiprocessing
import sys
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from trainio._native.storage import export_secrets, import_secrets

T = TypeVar("T")
Reduced: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]

# These modules pickle only for a pipe, a socket or Ray's object store. The pickler's class is no
# guide: Ray Tune and Ray Data write files with the same one that Ray's tasks use.
_SENDERS = {
    "joblib.externals.loky.backend.reduction",
    "multiprocess.reduction",
    "multiprocessing.reduction",
    "ray._private.function_manager",
    "ray._private.serialization",
    "ray.remote_function",
    "ray.util.client.client_pickler",
    "ray.util.client.server.server_pickler",
    "torch.distributed.distributed_c10d",
}
# These pickle on behalf of whoever calls them.
_PICKLERS = (
    "cloudpickle.",
    "dill.",
    "joblib.externals.cloudpickle.",
    "pickle.",
    "ray._common.serialization.",
    "ray.cloudpickle.",
)


def is_for_worker(*, depth: int = 1) -> bool:
    """Whether the pickle is being sent to a worker. `__reduce__` is `depth` calls up."""
    frame = sys._getframe(depth).f_back
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_PICKLERS):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") in _SENDERS


def reduced(make: Callable[[str], object], text: str) -> Reduced:
    """A `__reduce__` value for `make(text)`. A worker also gets the secrets of the text's URLs."""
    if is_for_worker(depth=2) and (secrets := export_secrets(text)):
        return _received, (secrets, make, text)
    return make, (text,)


class AllSecrets:
    """Sends a worker all secrets of this process, so that plain string paths work there too."""

    def __reduce__(self) -> Reduced:
        if is_for_worker() and (secrets := export_secrets(None)):
            return _received, (secrets, AllSecrets)
        # A spawned process keeps this object, to pass on the secrets that it is given later.
        return AllSecrets, ()


def _received(secrets: bytes, make: Callable[..., T], *arguments: object) -> T:
    import_secrets(secrets)
    return make(*arguments)


# Each new `Process` copies this dict, which is also how it inherits `authkey`. So a spawned
# process has the secrets that a forked one would have.
vars(multiprocessing.current_process()).get("_config", {})["trainio"] = AllSecrets()
