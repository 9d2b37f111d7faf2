"""Batched inference, as a batch transform."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from trainio.backend import _devices, _frames
from trainio.backend._dataset import as_arrays
from trainio.backend._frames import Frame
from trainio.backend._registry import Registry, is_lightning_module
from trainio.errors import DataError, UsageError

if TYPE_CHECKING:
    from trainio.backend._base import Backend


class Predictor:
    """Runs a torch module over a frame, without gradients or dropout.

    Args:
        backend: Where to run it. On Ray each worker gets the model once.
        model: The module. Its device and training mode are restored afterwards.
        batch_size: The most rows in one call.
        columns: The model's inputs. By default all columns are.
        predict_fn: Called with the model and a dict of tensors, in place of `predict_batch`.
    """

    def __init__(
        self,
        backend: Backend,
        model: Any,
        *,
        batch_size: int = 128,
        columns: Sequence[str] | None = None,
        predict_fn: Callable[[Any, dict[str, Any]], Any] | None = None,
    ) -> None:
        if not hasattr(model, "parameters"):
            raise UsageError(f"a predictor runs a torch module, not a {type(model).__name__}")
        self.backend, self.model, self.columns = backend, model, columns
        self.batch_size = _frames.check_count("batch_size", batch_size)
        self._predict_fn = predict_fn

    def batch_predict(self, frame: Frame) -> Frame:
        """One row for each row of `frame`, in the same kind of frame.

        A tensor becomes the column `prediction`, and a dict of tensors a column for each.
        """
        with _put_back(self.model):
            return self.backend._transform(frame, self.batch_size, self._load, "the predictor")

    def predict_batch(self, batch: dict[str, Any]) -> Any:
        """Calls the model. A single column is passed by position, and several by keyword."""
        if self._predict_fn is not None:
            return self._predict_fn(self.model, batch)
        if is_lightning_module(self.model) and _overrides(self.model, "predict_step"):
            return self.model.predict_step(batch, 0)
        return self.model(*batch.values()) if len(batch) == 1 else self.model(**batch)

    def _load(self) -> Callable[[Frame], Frame]:
        device = _devices.current_device()
        self.model.to(device).eval()
        return partial(self._predict, device)

    def _predict(self, device: Any, frame: Frame) -> Frame:
        import torch

        frame = _frames.to_pandas(frame)
        for name in set(self.columns or ()) - set(frame.columns):
            raise DataError(f"the frame has no column `{name}`; it has {list(frame.columns)}")
        batch = as_arrays(frame if self.columns is None else frame[list(self.columns)])
        for name, array in batch.items():
            if array.dtype.kind in "biufc":
                batch[name] = torch.from_numpy(array).to(device)
        with torch.no_grad():
            output = self.predict_batch(batch)
        outputs = output if isinstance(output, Mapping) else {"prediction": output}
        columns = {name: _as_column(name, it, len(frame)) for name, it in outputs.items()}
        return _frames.pandas().DataFrame(columns)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _overrides(module: Any, method: str) -> bool:
    return not getattr(module, method).__qualname__.startswith("LightningModule.")


def _as_column(name: str, output: Any, num_rows: int) -> Any:
    import torch

    if torch.is_tensor(output):
        # NumPy has no bfloat16.
        output = (output.float() if output.dtype == torch.bfloat16 else output).cpu().numpy()
    is_rows = isinstance(output, list) or getattr(output, "ndim", 0) > 0
    if not is_rows or len(output) != num_rows:
        raise DataError(
            f"the model's `{name}` does not have one entry for each of the {num_rows} rows",
            hint="give a `predict_fn` that returns only such outputs",
        )
    return output if getattr(output, "ndim", 0) == 1 else _frames.object_series(list(output))


@contextmanager
def _put_back(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    device = next((parameter.device for parameter in model.parameters()), None)
    try:
        yield
    finally:
        model.to(device)
        for module, is_training in modes.items():
            module.training = is_training


_predictors = Registry[Predictor]()


def register_predictor(model_type: str | type) -> Callable[[type[Predictor]], type[Predictor]]:
    """A class decorator, as `register_trainer` is. A subclass writes `predict_batch`."""
    return _predictors.register(model_type)


def make_predictor(backend: Backend, model: Any, options: dict[str, Any]) -> Predictor:
    return (_predictors.find(model) or Predictor)(backend, model, **options)
