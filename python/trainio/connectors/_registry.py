"""Which connector converts what: one that the user has registered, or else trainio's own."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from trainio._values import Report, StrPath, log_notes
from trainio.connectors._connector import Connector, Conversion, origin_of
from trainio.connectors._convert import export_native, family_of, import_native
from trainio.connectors._model import ModelConnector
from trainio.connectors._origin import HUB, Origin
from trainio.errors import TrainioError, UsageError
from trainio.storage import as_path

_Kind = TypeVar("_Kind", bound=type[Connector[Any, Any]])
_Table: TypeAlias = dict[tuple[str, str | None], type[Connector[Any, Any]]]

_IMPORTERS: _Table = {}
_EXPORTERS: _Table = {}


def register_importer(scheme: str, family: str | None = None) -> Callable[[_Kind], _Kind]:
    """A class decorator: `import_checkpoint` uses this connector for sources `scheme://...`.

    A plain path has the scheme `hf`. With a `family`, which is a `model_type`, the connector gets
    only those models. The last one registered counts, and comes before trainio's own.
    """
    return _registrar(_IMPORTERS, scheme, family)


def register_exporter(scheme: str, family: str | None = None) -> Callable[[_Kind], _Kind]:
    """A class decorator: `export_checkpoint` uses this connector for `target=scheme`."""
    return _registrar(_EXPORTERS, scheme, family)


def import_checkpoint(
    source: StrPath,
    output: StrPath | None = None,
    *,
    family: str | None = None,
    model: Any = None,
    overwrite: bool = False,
    **options: Any,
) -> Conversion:
    """Convert a Hugging Face model for NeMo, Bridge or Megatron, as `trainio import` does.

    Args:
        source: `hf://org/name[@revision]`, a folder, or a name under a registered scheme.
        output: By default, the result goes into the cache.
        family: Chooses among registered connectors. By default it is read from the source.
        model: An object for the connector's `on_import`, which gives it the tokenizer.
        overwrite: Converts again, and replaces the old result once the new one is complete.
        options: Those of the connector's `apply`. trainio's own are `to` ("nemo", "bridge" or
            "megatron"), `dtype`, `tokenizer` and `mtp` ("keep" or "drop").
    """
    origin = origin_of(source)
    if kind := _find(_IMPORTERS, origin.scheme or HUB, family, origin):
        connector = kind(source)
        result = Connector.convert(connector, output, overwrite, **options)
    else:
        connector = ModelConnector(source)
        result = _run_own(import_native, origin, output, options | {"overwrite": overwrite})
    if model is not None and isinstance(connector, ModelConnector):
        connector.on_import(model)
    return result


def export_checkpoint(
    source: StrPath,
    output: StrPath | None = None,
    *,
    target: str = HUB,
    family: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Conversion:
    """Convert a checkpoint of NeMo, Bridge or Megatron for Hugging Face, as `trainio export` does.

    Args:
        source: The checkpoint's folder.
        output: By default, the result goes into the cache.
        target: The scheme of a registered connector.
        family: Chooses among registered connectors. By default it is read from the source.
        overwrite: Converts again, and replaces the old result once the new one is complete.
        options: Those of the connector's `apply`. trainio's own are `step`, `dtype`, `config`,
            `tokenizer`, `chat_template`, `adapter` ("merge" or "peft"), `base`, `mtp` ("keep",
            "drop" or "copy") and `max_shard_size`.
    """
    if kind := _find(_EXPORTERS, target, family, origin_of(source)):
        return Connector.convert(kind(source), output, overwrite, **options)
    return _run_own(export_native, origin_of(source), output, options | {"overwrite": overwrite})


def _run_own(
    convert: Callable[..., Report], origin: Origin, output: StrPath | None, options: dict[str, Any]
) -> Conversion:
    if options.get("dtype") is not None:
        options["dtype"] = str(options["dtype"])
    report = convert(origin.spelled, output, **options)
    log_notes(report["path"], report["notes"])
    # A URL in the report has lost its storage options, so prefer `output`.
    return Conversion(report, path=as_path(output or report["path"]))


def _registrar(table: _Table, scheme: str, family: str | None) -> Callable[[_Kind], _Kind]:
    if not isinstance(scheme, str) or Origin.parse(f"{scheme}://name").scheme != scheme:
        raise UsageError(
            f"{scheme!r} cannot be a connector's scheme",
            hint="give a word such as 'ngc'; paths and the URLs of storage belong to 'hf'",
        )

    def register(kind: _Kind) -> _Kind:
        if not (isinstance(kind, type) and issubclass(kind, Connector)):
            raise UsageError(f"{kind!r} is not a subclass of `Connector`")
        table[scheme, family] = kind
        return kind

    return register


def _find(
    table: _Table, scheme: str, family: str | None, origin: Origin
) -> type[Connector[Any, Any]] | None:
    """The registered connector, or None for trainio's own."""
    families = sorted(it for known, it in table if known == scheme and it)
    if family is None and families:
        try:
            family = family_of(origin.spelled)
        except TrainioError:
            # The converter that takes all families will give a better error for this source.
            family = None
    kind = table.get((scheme, family)) or table.get((scheme, None))
    if kind or scheme == HUB:
        return kind
    if families:
        raise UsageError(
            f"no connector for `{scheme}` takes `{origin}`, whose family is {family or 'not known'}"
            f"",
            hint=f"pass `family`, as one of {', '.join(families)}",
        )
    schemes = ", ".join(sorted({HUB, *(known for known, _ in table)}))
    raise UsageError(f"no connector is registered for `{scheme}`", hint=f"there is {schemes}")
