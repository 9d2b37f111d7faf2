"""What a connector is made from: a path, a Hub model, or a name under a scheme of the user's."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from trainio._native import hub
from trainio._values import StrPath, name_of
from trainio.errors import NotFoundError, UsageError
from trainio.storage import as_path

HUB = "hf"
_URI = re.compile(r"([A-Za-z][A-Za-z0-9_-]*)://(.*)", re.DOTALL)
_STORAGE_SCHEMES = {"s3", "gs", "az", "http", "https"}
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
# In the order in which loaders look for them.
_WEIGHTS = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Origin:
    """A source, split at its scheme. A path or a URL of storage has none, and is kept whole."""

    scheme: str | None
    location: str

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
        """NeMo's users write a local folder as `hf:///path`."""
        return self.scheme == HUB and not self.location.startswith(("/", "./"))

    @property
    def spelled(self) -> str:
        """As trainio's own converters take it."""
        return f"hf://{self.location}" if self.is_on_hub else self.location

    def or_hub(self) -> "Origin":
        """A bare `org/name` that is no local path is a Hub model, as it is to transformers."""
        is_name = self.scheme is None and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.+)?", self.location)
        return Origin(HUB, self.location) if is_name and not Path(self.location).exists() else self

    def pinned(self) -> "Origin":
        """A Hub model at the commit that it has now."""
        if not self.is_on_hub:
            return self
        return Origin(HUB, f"{self.location.partition('@')[0]}@{hub.resolve(self.spelled)[0]}")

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
        """With a Hub model's config and tokenizer only."""
        return self.fetch(small_files)

    def fetch_model(self) -> StrPath:
        """With a Hub model's config, tokenizer, and weights in one format."""
        folder = self.fetch(lambda names: [*small_files(names), *_first_weights(names)])
        if self.is_on_hub:
            present = [file.name for file in Path(folder).iterdir()]
            for index in _first_weights(present):
                if index.endswith(".json"):
                    homes = json.loads(Path(folder, index).read_bytes())["weight_map"]
                    hub.download(self.spelled, sorted(set(homes.values())))
        return folder

    def __str__(self) -> str:
        return f"{self.scheme}://{self.location}" if self.scheme else str(self.location)


def small_files(names: list[str]) -> list[str]:
    near = (it for it in names if "/" not in it or it.startswith("additional_chat_templates/"))
    return [name for name in near if name.endswith(_SMALL_FILES)]


def _first_weights(names: list[str]) -> list[str]:
    return [name for name in _WEIGHTS if name in names][:1]
