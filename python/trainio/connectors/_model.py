"""A connector with helpers to set up, save and load models and tokenizers."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from trainio import _cache
from trainio._native.hub import is_asset
from trainio._values import StrPath, is_url, name_of
from trainio.connectors._connector import Connector, Source, Target, origin_of
from trainio.connectors._convert import import_native
from trainio.connectors._load import import_transformers, load
from trainio.errors import UsageError
from trainio.storage import as_path

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


class ModelConnector(Connector[Source, Target]):
    """A `Connector` between models. Its helpers need torch and transformers."""

    def setup(self, model: Any, *, dtype: Any = None) -> Any:
        """Build a model on the CPU without initialising its weights. Copy all of them in.

        Args:
            model: A config of transformers, or a function that makes a module.
            dtype: A type of torch for the weights.
        """
        transformers = import_transformers()
        with without_initialising():
            if isinstance(model, transformers.PretrainedConfig):
                named = [getattr(transformers, it, None) for it in model.architectures or []]
                model = (next(filter(None, named), None) or _default_class(transformers, model))(
                    model
                )
            else:
                model = model()
        if isinstance(model, transformers.PreTrainedModel):
            model.tie_weights()
        return model if dtype is None else model.to(dtype)

    def save(
        self,
        output_path: StrPath,
        model: Any,
        *,
        to: Literal["hf", "nemo", "bridge", "megatron"] = "hf",
    ) -> Path:
        """Write a model of transformers, its config and this connector's tokenizer to a folder.

        An earlier save there is replaced, as by `overwrite`, and other files stay.
        """
        if not hasattr(model, "save_pretrained"):
            raise UsageError(
                f"a {type(model).__name__} has no config to save",
                hint="give a model of transformers, or write it with `torch.save`",
            )
        folder = local_output(output_path)
        if _cache.is_aside(folder):
            self._write(folder, model, to)
            return folder
        with _cache.result("saved model", {"saved": to}, output=folder, overwrite=True) as result:
            self._write(result.aside, model, to)
        return folder

    def _write(
        self, folder: Path, model: Any, to: Literal["hf", "nemo", "bridge", "megatron"]
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            saved = Path(scratch, "hf")
            model.save_pretrained(saved)
            # NeMo's wrapper has the tokenizer of transformers inside it.
            tokenizer = getattr(self.tokenizer, "tokenizer", self.tokenizer)
            if tokenizer is not None:
                tokenizer.save_pretrained(saved)
            if to != "hf":
                import_native(saved, saved := Path(scratch, to), to=to)
            for file in sorted(saved.rglob("*")):
                if file.is_file() and file.name != _cache.RECORD:
                    (folder / file.relative_to(saved)).parent.mkdir(parents=True, exist_ok=True)
                    file.replace(folder / file.relative_to(saved))

    def load(self, path: StrPath | None = None, **options: Any) -> Any:
        """The model at `path`, or else this connector's source, as `connectors.load` gives it."""
        return load((self._pinned or self._origin).spelled if path is None else path, **options)

    @cached_property
    def tokenizer(self) -> Any:
        """The source's tokenizer, or None. A subclass may give another."""
        if not (self._origin.is_on_hub or self._local_source()):
            return None
        folder = as_path((self._pinned or self._origin).fetch_settings())
        has_one = any((folder / name).exists() for name in _VOCABULARIES)
        return _read_tokenizer(folder) if has_one else None

    def on_import(self, model: Any) -> None:
        """Called with the model that `import_checkpoint` was given. Attaches the tokenizer."""
        if (tokenizer := self.tokenizer) is not None:
            model.tokenizer = tokenizer

    def save_tokenizer(self, name_or_path: StrPath, save_path: StrPath | None = None) -> Path:
        """Save a tokenizer in `save_path`, or else in a folder of its own in the cache."""
        folder = None if save_path is None else local_output(save_path)
        origin = origin_of(name_or_path).or_hub()
        tokenizer = _read_tokenizer(origin.fetch_settings())
        if folder is not None:
            tokenizer.save_pretrained(folder)
            return folder
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer.save_pretrained(scratch)
            parts = {"files": _cache.fingerprint(scratch)}
        with _cache.result(f"{origin} tokenizer", parts) as result:
            if not result.cached:
                tokenizer.save_pretrained(result.aside)
        return Path(result.path)


def local_output(path: StrPath) -> Path:
    """A folder for another library to write in. pathlib would take a URL for a relative path."""
    if is_url(name := name_of(path)):
        raise UsageError(
            f"cannot save to `{name}`: this writes only to a local folder",
            hint="save to the `output_path` of `apply`, and call the connector with the URL",
        )
    return Path(path)


@contextmanager
def without_initialising() -> Iterator[None]:
    """Modules made in here are on the CPU, and their weights are whatever the memory held."""
    import_transformers()
    try:
        home = import_module("transformers.initialization")
    except ModuleNotFoundError:
        home = import_module("transformers.modeling_utils")  # Before version 5.
    with import_module("torch").device("cpu"), home.no_init_weights():
        yield


def _default_class(transformers: Any, config: Any) -> Any:
    """For a config that names no architecture: the model with a language head, if there is one."""
    masked, causal = (
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    )
    for classes in (masked, causal, transformers.MODEL_MAPPING):
        if type(config) in classes:
            return classes[type(config)]
    raise UsageError(
        f"transformers has no model for a {type(config).__name__}",
        hint="give a function that makes the model",
    )


def _read_tokenizer(folder: StrPath) -> Any:
    transformers = import_transformers(with_torch=False)
    read = partial(transformers.AutoTokenizer.from_pretrained, trust_remote_code=False)
    if isinstance(folder, Path):
        return read(folder)
    with tempfile.TemporaryDirectory() as copy:
        for name in filter(is_asset, [file.name for file in as_path(folder).iterdir()]):
            Path(copy, name).write_bytes((as_path(folder) / name).read_bytes())
        return read(copy)
