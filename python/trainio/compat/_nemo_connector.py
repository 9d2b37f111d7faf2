"""NeMo's `ModelConnector`: its method names, and its way of keeping the model in a trainer."""

import json
import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from trainio import connectors
from trainio._extras import require
from trainio._values import StrPath, name_of
from trainio.connectors._connector import Source, Target
from trainio.connectors._load import import_transformers
from trainio.connectors._model import local_output, without_initialising
from trainio.errors import UnsupportedError, UsageError
from trainio.storage import as_path


class ModelConnector(connectors.ModelConnector[Source, Target]):
    """Takes a model of transformers, any Lightning module, or a model of NeMo's own."""

    def identity(self) -> object:
        """As in NeMo, a bare `org/name` that is no local path is a Hub model."""
        self._origin = self._origin.or_hub()
        return super().identity()

    def nemo_setup(self, model: Any, trainer: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A trainer that holds `model`, built on the CPU with its weights not initialised.

        For a model of NeMo's, further arguments go to its strategy.
        """
        if _is_nemos(model):
            return _nemos_connector().nemo_setup(model, trainer, *args, **kwargs)
        if args or kwargs:
            raise UsageError("only a model of NeMo's has a strategy to take further arguments")
        trainer = _connect(model, trainer)
        if not model.state_dict() and hasattr(model, "configure_model"):
            with without_initialising():
                model.configure_model()
            if inner := _transformers_model(model):
                inner.tie_weights()
        return trainer

    def nemo_save(self, output_path: StrPath, trainer: Any, dump_io: bool = True) -> None:
        """Write the trainer's model as `weights/` and, with `dump_io`, `context/`.

        A model of transformers becomes a checkpoint that NeMo loads.
        """
        folder, model = local_output(output_path), trainer.lightning_module
        if _is_nemos(model):
            _nemos_connector().nemo_save(folder, trainer, dump_io)
        elif inner := _transformers_model(model):
            had_context = (folder / "context").exists()
            self.save(folder, inner, to="nemo")
            if not (dump_io or had_context):
                shutil.rmtree(folder / "context")
        else:
            _save_module(folder, model, dump_io)

    def nemo_load(self, path: StrPath, trainer: Any = None, cpu: bool = True) -> tuple[Any, Any]:
        """A checkpoint as a model of transformers with any adapter merged, and a trainer for it.

        Nothing that the checkpoint names is run. So for a Lightning module of your own, pass the
        trainer that `nemo_setup` gave for it, and the weights are read into that module.
        """
        module = getattr(trainer, "lightning_module", None)
        if module is None or _is_nemos(module) or _transformers_model(module):
            model = self.load(path)
            trainer = _connect(model, trainer, "cpu" if cpu else "gpu")
        elif (as_path(path) / "weights" / "modelopt_state").exists():
            raise UnsupportedError(
                f"`{name_of(path)}` has ModelOpt state: it is quantised or pruned"
            )
        else:
            model = module
            import_module("trainio.checkpoint").load_into(
                model, as_path(path) / "weights", select="module"
            )
        return model if cpu else model.cuda(), trainer

    def on_import(self, model: Any) -> None:
        """Calls `on_import_ckpt`, which a subclass written for NeMo may override."""
        self.on_import_ckpt(model)

    def on_import_ckpt(self, model: Any) -> None:
        """Attach the tokenizer, also to the arguments that NeMo has recorded for the model."""
        super().on_import(model)
        recorded = getattr(getattr(model, "tokenizer", None), "__io__", None)
        if recorded is not None and hasattr(model, "__io__"):
            model.__io__.tokenizer = recorded

    def save_hf_tokenizer_assets(
        self, tokenizer_name_or_path: StrPath, save_path: StrPath | None = None
    ) -> str:
        """`save_tokenizer`. By default each tokenizer gets a folder of its own."""
        return str(self.save_tokenizer(tokenizer_name_or_path, save_path))


def _is_nemos(model: Any) -> bool:
    return any(kind.__module__.startswith("nemo.") for kind in type(model).__mro__)


def _nemos_connector() -> Any:
    """NeMo's own connector, which alone can drive its strategy. A NeMo model implies NeMo."""
    return import_module("nemo.lightning.io").ModelConnector()


def _transformers_model(module: Any) -> Any:
    """The model of transformers that has all of the module's weights, if there is one."""
    kind, size = import_transformers().PreTrainedModel, len(module.state_dict())
    found = (it for it in module.modules() if isinstance(it, kind) and len(it.state_dict()) == size)
    return next(found, None)


def _connect(model: Any, trainer: Any, accelerator: str = "cpu") -> Any:
    lightning = require("lightning.pytorch", needed_by="a trainer", install="trainio[lightning]")
    module = model
    if not isinstance(model, lightning.LightningModule):
        module = lightning.LightningModule()
        module.model, module.forward = model, model.__call__
    if trainer is None:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator=accelerator, devices=1, **quiet)
    trainer.strategy.connect(module)
    module.trainer = trainer
    return trainer


def _save_module(folder: Path, module: Any, dump_io: bool) -> None:
    """The weights under NeMo's prefix, and a description for people to read."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        state = {f"module.{name}": tensor for name, tensor in module.state_dict().items()}
        import_module("torch").save(state, file := Path(scratch, "state.pt"))
        import_module("trainio.checkpoint").convert(
            file, folder / "weights", to="dcp", overwrite=True
        )
    if dump_io:
        kind = type(module)
        context = {
            "_target_": f"{kind.__module__}.{kind.__qualname__}",
            "config": {**module.hparams},
        }
        (folder / "context").mkdir(exist_ok=True)
        # JSON is YAML too.
        (folder / "context" / "model.yaml").write_text(json.dumps(context, indent=2, default=repr))
