"""Where a job runs, and with which credentials, as its `backend` says."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from trainio._inputs import InputNames, Inputs
from trainio._tokenizer import tokenizer_spec
from trainio._values import StrPath, as_names, is_url

if TYPE_CHECKING:
    from trainio.backend import Backend

BackendLike: TypeAlias = "Backend | str | Mapping[str, Any] | None"


@dataclass(frozen=True)
class Placement:
    cluster: object = None
    storage_options: Mapping[str, Any] | None = None

    def reach(self, path: StrPath) -> StrPath:
        """`path` with the backend's credentials for datasets, unless it has its own."""
        if remote := sys.modules.get("trainio.backend._remote"):
            path = remote.origin_of(path)
        name = os.fspath(path)
        if not self.storage_options or not is_url(name) or name.startswith("hf://"):
            return path
        from trainio import storage

        return storage.Path(path, self.storage_options)

    def run(
        self, job: Callable[..., dict[str, Any]], inputs: Inputs | None, given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Calls a job of the extension with the keywords that the user has given."""
        names = InputNames(self.reach)
        options = names.job_options(inputs, dict(given))
        if "tokenizer" in options:
            options["tokenizer"] = tokenizer_spec(options["tokenizer"])
        for name in options.keys() & {
            "output",
            "valid_output",
            "metadata",
            "rejects",
            "mix",
            "tokenizer",
        }:
            options[name] = self.reach(options[name])
        for name in options.keys() & {"ignore_columns", "json_keys"}:
            options[name] = as_names(options[name])
        if isinstance(options.get("shard"), tuple):
            options["shard"] = "/".join(map(str, options["shard"]))
        return job(options, names.rows, self.cluster)


@contextlib.contextmanager
def placement(choice: BackendLike) -> Iterator[Placement]:
    if choice is None:
        yield Placement()
        return
    from trainio.backend import resolve_backend
    from trainio.backend._jobs import RayCluster

    backend = resolve_backend(choice)
    if not backend._sends_work:
        yield Placement(None, backend.storage.datasets)
        return
    backend.initialize()
    autoscaling = getattr(backend, "autoscaling", False)
    with contextlib.closing(RayCluster(autoscaling=autoscaling)) as cluster:
        yield Placement(cluster, backend.storage.datasets)
