"""Storage options by role. Each path carries its own, so no role is ever active globally."""

import json
import os
from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, Self, TypeAlias

from trainio import storage
from trainio._native.storage import options_without_secrets
from trainio._pickling import Reduced, is_for_worker
from trainio._values import StrPath
from trainio.backend._remote import origin_of
from trainio.errors import NotFoundError, UsageError

ROLES = ("defaults", "artifacts", "datasets", "cache")
RoleOptions: TypeAlias = Mapping[str, Any] | StrPath | None


class Credentials(Mapping[str, Any]):
    """The storage options of one role. Neither printing nor saving it gives away a secret."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = deepcopy(dict(options))

    def path(self, path: StrPath) -> Any:
        """`path` with these options, for any function of trainio. A local one is made absolute."""
        return storage.as_path(storage.Path(origin_of(path), self._options or None))

    def __getitem__(self, name: str) -> Any:
        return deepcopy(self._options[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __reduce__(self) -> Reduced:
        options = self._options if is_for_worker() else options_without_secrets(self._options)
        return type(self), (options,)

    def __deepcopy__(self, memo: object) -> Self:
        return type(self)(self._options)

    def __repr__(self) -> str:
        return f"<Credentials: {', '.join(self) or 'from the environment'}>"


class StorageRoles:
    """The credentials of each role. A role that is not given uses all of `defaults`.

    Attributes:
        defaults: For the roles that are not given.
        artifacts: For checkpoints and predictions.
        datasets: For input files and frames.
        cache: For the preprocessing cache.
    """

    def __init__(self, roles: Mapping[str, RoleOptions] | None = None) -> None:
        roles = {} if roles is None else roles
        if not isinstance(roles, Mapping) or not set(roles) <= set(ROLES):
            raise UsageError(
                f"`credentials` is a dict by role: {', '.join(ROLES)}",
                hint='for one set of options, give {"defaults": options}',
            )
        given = {name: _load(name, value) for name, value in roles.items() if value is not None}
        self.defaults = given.get("defaults", Credentials({}))
        self.artifacts = given.get("artifacts", self.defaults)
        self.datasets = given.get("datasets", self.defaults)
        self.cache = given.get("cache", self.defaults)

    def __repr__(self) -> str:
        return f"StorageRoles({', '.join(f'{role}={getattr(self, role)!r}' for role in ROLES)})"


def _load(role: str, options: object) -> Credentials:
    if isinstance(options, str | os.PathLike):
        options = _read_json(role, options)
    if not isinstance(options, Mapping):
        raise UsageError(
            f"the `{role}` credentials are a {type(options).__name__}, "
            "not a dict or the path of a JSON file that holds one"
        )
    return Credentials(options)


def _read_json(role: str, path: StrPath) -> object:
    # The error includes neither the path, which may be a key given by mistake, nor the cause, which
    # holds the file's text.
    try:
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        kind = NotFoundError if isinstance(error, FileNotFoundError) else UsageError
        fault = kind(f"cannot read the file of the `{role}` credentials: {error.strerror}")
    except ValueError as error:
        line = getattr(error, "lineno", 1)
        fault = UsageError(f"the file of the `{role}` credentials is not JSON, at line {line}")
    raise fault
