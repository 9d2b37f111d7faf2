"""The source of a connector: a path, a Hub model, or a name under a user-defined scheme."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from trainio._native import hub
from trainio._values import StrPath, name_of
from trainio.errors import NotFoundError, UsageError
from trainio.storage import as_path

HUB = "hf"
_URI = re.compile(r"([A-Za-z][A-Za-z0-9_-]*)://(.*)", re.DOTALL)
_STORAGE_SCHEMES = {"s3", "gs", "az", "http", "https"}


@dataclass(frozen=True)
class Origin:
    """A source, split at its scheme. A path or a storage URL has no scheme, and is kept whole."""

    scheme: str | None
    location: str
    # For a Hub model that was pinned offline, the files that the cache had at that time.
    offline_files: list[str] | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, source: StrPath) -> "Origin":
        text = name_of(source)
        uri = _URI.fullmatch(text)
        if not text or (uri and not uri[2]):
            raise UsageError(f"the source `{text}` names nothing")
        if uri is None or uri[1].lower() in _STORAGE_SCHEMES:
            return cls(None, text)
        return cls(uri[1], uri[2])

    @property
    def is_on_hub(self) -> bool:
        """Whether this is a Hub model. NeMo's users write a local folder as `hf:///path`."""
        return self.scheme == HUB and not self.location.startswith(("/", "./"))

    @property
    def spelled(self) -> str:
        """The source as trainio's own converters take it."""
        return f"hf://{self.location}" if self.is_on_hub else self.location

    def or_hub(self) -> "Origin":
        """A bare `org/name` that is no local path is a Hub model, as it is to transformers."""
        is_name = self.scheme is None and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.+)?", self.location)
        return Origin(HUB, self.location) if is_name and not Path(self.location).exists() else self

    def pinned(self) -> "Origin":
        """A Hub model at the commit that it has now."""
        if not self.is_on_hub:
            return self
        commit, names, is_offline = hub.resolve(self.spelled)
        location = f"{self.location.partition('@')[0]}@{commit}"
        return Origin(HUB, location, names if is_offline else None)

    def fetch(self, choose: Callable[[list[str]], Iterable[str]]) -> StrPath:
        """The path itself, or a folder with the chosen files of a Hub model."""
        if self.is_on_hub:
            names = hub.resolve(self.spelled)[1]
            return Path(hub.download(self.spelled, list(choose(names))))
        if not as_path(self.location).exists():
            raise NotFoundError(
                f"there is no file or folder `{self.location}`",
                hint="for a model on the Hub, write hf://org/name",
            )
        return as_path(self.location)

    def fetch_settings(self) -> StrPath:
        """Like `fetch`, but downloads only a Hub model's config and tokenizer."""
        return Path(hub.download_model(self.spelled, False)) if self.is_on_hub else self.fetch(list)

    def fetch_model(self) -> StrPath:
        """Like `fetch`, with a Hub model's config, tokenizer, and weights in one format."""
        return Path(hub.download_model(self.spelled, True)) if self.is_on_hub else self.fetch(list)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.location}" if self.scheme else str(self.location)
