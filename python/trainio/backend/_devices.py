"""The GPUs of this process: counting, choosing and limiting them."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from trainio._extras import require
from trainio.errors import UsageError

_applied: list["TorchSettings"] = []


def import_torch(needed_by: str) -> Any:
    return require("torch", needed_by=needed_by, install="trainio[torch]")


def num_gpus() -> int:
    """The devices that torch can use. Counting them starts no CUDA context."""
    return int(import_torch("counting GPUs").cuda.device_count()) if find_spec("torch") else 0


def current_device() -> Any:
    """This process's GPU, or the CPU if it has none."""
    torch = import_torch("running a model")
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # torchrun shows each process all the GPUs of its node, and leaves the choice to it.
    local_rank = os.environ.get("LOCAL_RANK", "")
    is_unchosen = torch.cuda.current_device() == 0 and "TORCHELASTIC_RUN_ID" in os.environ
    if is_unchosen and local_rank.isdecimal() and int(local_rank) < torch.cuda.device_count():
        torch.cuda.set_device(int(local_rank))
    return torch.device("cuda", torch.cuda.current_device())


@dataclass(frozen=True)
class TorchSettings:
    """The arguments of `initialize_pytorch`."""

    gpus: tuple[int, ...] | None = None
    gpu_memory_limit: float | None = None
    allow_parallel_threads: bool = True

    def __post_init__(self) -> None:
        if self.gpu_memory_limit is not None and not 0 < self.gpu_memory_limit <= 1:
            raise UsageError(
                f"`gpu_memory_limit` is a share above 0 and up to 1, not {self.gpu_memory_limit}"
            )

    def apply(self) -> None:
        """Sets up torch once per process. A later call with other settings only warns."""
        if _applied:
            if _applied != [self]:
                message = f"torch is already set up with {_applied[0]}; {self} needs a new process"
                warnings.warn(message, stacklevel=3)
            return
        torch = import_torch("`initialize_pytorch`")
        if self.gpus is not None:
            _show_only(torch, self.gpus)
        if self.gpu_memory_limit is not None and torch.cuda.is_available():
            # Among several workers, the other devices that are visible belong to the others.
            is_shared = "LOCAL_RANK" in os.environ
            for device in [current_device()] if is_shared else range(torch.cuda.device_count()):
                torch.cuda.set_per_process_memory_fraction(float(self.gpu_memory_limit), device)
        if not self.allow_parallel_threads:
            torch.set_num_threads(1)
        _applied.append(self)


def parse_gpus(gpus: int | str | Sequence[int] | None) -> tuple[int, ...] | None:
    """Device numbers from a number, a list or text such as `0,2`. -1 is none."""
    if gpus is None:
        return None
    parts = gpus.split(",") if isinstance(gpus, str) else [gpus] if isinstance(gpus, int) else gpus
    try:
        numbers = tuple(int(part) for part in parts if part != "")
    except ValueError:
        raise UsageError(f"`gpus` holds device numbers, as in `0,2`, not {gpus!r}") from None
    return () if numbers == (-1,) else numbers


def _show_only(torch: Any, gpus: tuple[int, ...]) -> None:
    available = torch.cuda.device_count()
    if not all(0 <= gpu < available for gpu in gpus):
        raise UsageError(f"`gpus` is {list(gpus)}, and this process sees {available} GPUs")
    if gpus == tuple(range(available)):
        return
    if torch.cuda.is_initialized():
        raise UsageError(
            "`gpus` cannot change once CUDA has started", hint="call `initialize_pytorch` first"
        )
    # The numbers count the devices that are visible now, so a scheduler's choice is never widened.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(number) for number in range(available)]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names[gpu] for gpu in gpus)
