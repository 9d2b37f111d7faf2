"""MegaTTS3's checkpoint functions, with their own names and signatures."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainio._extras import require

require("torch", needed_by="`trainio.compat.megatts`", install="trainio[torch]")

import torch  # noqa: E402
from torch import nn  # noqa: E402

from trainio import checkpoint as checkpoints  # noqa: E402
from trainio import storage  # noqa: E402
from trainio._values import StrPath, is_url, logger  # noqa: E402
from trainio.checkpoint import Checkpoint, LoadReport, _load, _optimizers  # noqa: E402
from trainio.errors import DataError, NotFoundError, UsageError  # noqa: E402

__all__ = [
    "dist_load",
    "get_all_ckpts",
    "get_last_checkpoint",
    "load_ckpt",
    "load_with_size_mismatch",
    "torch_load_dist",
]

_STEP_FILE = re.compile(r"model_ckpt_steps_([0-9]+)\.ckpt")
_MODEL_ONLY = "model_only_last.ckpt"


@contextmanager
def dist_load(path: StrPath) -> Iterator[str]:
    """A path on this machine: a shared copy among several ranks, else `path` itself.

    There is no barrier, so any of the ranks may call it.
    """
    distributed = torch.distributed
    if (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    ):
        with checkpoints.staged(path) as local:
            yield local
    else:
        yield os.fspath(path)


def torch_load_dist(path: StrPath, map_location: Any = "cpu") -> Any:
    """The whole checkpoint, read through `dist_load` onto a device. No code in it is run."""
    if not isinstance(map_location, str | torch.device | None):
        raise UsageError("`map_location` must be a device")
    with dist_load(path) as local:
        return checkpoints.open(local).load(map_location or "cpu")


def get_all_ckpts(work_dir: StrPath, steps: int | None = None) -> list[str]:
    """The files of all steps, or of the step `steps`, newest first."""
    folder = _path(work_dir)
    files = [(file.name, os.fspath(file)) for file in folder.iterdir()] if folder.is_dir() else []
    found = [(int(it[1]), file) for name, file in files if (it := _STEP_FILE.fullmatch(name))]
    return [
        file for step, file in sorted(found, reverse=True) if steps is None or step == int(steps)
    ]


def get_last_checkpoint(work_dir: StrPath, steps: int | None = None) -> tuple[Any, str | None]:
    """The newest intact checkpoint and its path, or two `None`s. Damaged ones are logged."""
    faults: list[str] = []
    for file in get_all_ckpts(work_dir, steps):
        with _passing_over(faults):
            return torch_load_dist(file), file
    _refuse_if_all_damaged(work_dir, faults)
    return None, None


@contextmanager
def _passing_over(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        faults.append(error.message)
        logger.warning("passed over a checkpoint: %s", faults[-1])


def _refuse_if_all_damaged(folder: StrPath, faults: list[str]) -> None:
    if faults:
        raise DataError(f"`{os.fspath(folder)}` has no whole checkpoint: {'; '.join(faults)}")


def load_ckpt(
    cur_model: nn.Module | Sequence[nn.Module],
    ckpt_base_dir: StrPath,
    model_name: str | Sequence[str] = "model",
    force: bool = True,
    strict: bool = True,
    silent: bool = False,
    load_opt: bool = False,
    opts: Sequence[torch.optim.Optimizer | None] | None = None,
    steps: int | None = None,
    checkpoint: Mapping[str, Any] | None = None,
    ckpt_path: StrPath = "",
    delete_unmatch: bool = True,
) -> int | None:
    """Load models, and with `load_opt` their optimizers, and return the global step.

    Without `force`, a missing checkpoint is a message, and the result is `None`. With `strict` off,
    tensors of another shape are skipped if `delete_unmatch` is on, and are an error otherwise.
    """
    modules = [cur_model] if isinstance(cur_model, nn.Module) else list(cur_model)
    names = [model_name] if isinstance(model_name, str) else list(model_name)
    if len(modules) != len(names):
        raise UsageError(f"there are {len(modules)} models and {len(names)} names")
    if load_opt and opts is None:
        raise UsageError("`load_opt` needs `opts`")

    def load(source: Checkpoint, path: StrPath) -> int:
        weights, tree = source.select("state_dict"), source.tree()
        plans = [_load.Plan(it, weights, name) for it, name in zip(modules, names, strict=True)]
        is_mismatch_fatal = not delete_unmatch and any(plan.report.mismatched for plan in plans)
        _load.review(plans, strict=strict or is_mismatch_fatal)
        optimizers = _plan_optimizers(tree, opts or ()) if load_opt else []
        for plan in plans:
            plan.apply("cpu")
            if not silent:
                print(f"| loaded '{plan.prefix[:-1]}' from '{os.fspath(path)}'.")
        for optimizer in optimizers:
            optimizer.apply()
        step = tree.get("global_step", 0)
        return int(step.numpy() if isinstance(step, checkpoints.Tensor) else step)

    if checkpoint is not None:
        used = ["state_dict", "global_step", *(["optimizer_states"] * load_opt)]
        needed = {key: checkpoint[key] for key in used if key in checkpoint}
        return load(_load.as_checkpoint(needed, modules), ckpt_path)
    faults: list[str] = []
    for file in _candidates(ckpt_base_dir, steps, wants_optimizers=load_opt):
        with dist_load(file) as local:
            source = None
            with _passing_over(faults):
                source = checkpoints.open(local)
            if source is not None:
                return load(source, file)
    _refuse_if_all_damaged(ckpt_base_dir, faults)
    which = "checkpoint" if steps is None else f"checkpoint of step {steps}"
    if force:
        raise NotFoundError(f"there is no {which} in `{os.fspath(ckpt_base_dir)}`")
    print(f"| there is no {which} in '{os.fspath(ckpt_base_dir)}'.")
    return None


def _candidates(base: StrPath, steps: int | None, *, wants_optimizers: bool) -> list[str]:
    if _is_file(_path(base)):
        return [os.fspath(base)]
    model_only = _path(base) / _MODEL_ONLY
    is_first = steps is None and not wants_optimizers and _is_file(model_only)
    return [os.fspath(model_only)] * is_first + get_all_ckpts(base, steps)


def _path(name: StrPath) -> Path | storage.Path:
    return storage.Path(name) if is_url(name) else Path(name)


def _is_file(path: Path | storage.Path) -> bool:
    return path.exists() and not path.is_dir()


def _plan_optimizers(tree: Any, optimizers: Sequence[Any]) -> list[_optimizers.Plan]:
    states = tree.get("optimizer_states", [])
    if len(states) != len(optimizers):
        raise DataError(
            f"the checkpoint has {len(states)} optimizers, and `opts` {len(optimizers)}"
        )
    return [
        _optimizers.plan_by_position(f"optimizer_states.{index}", optimizer, states[index])
        for index, optimizer in enumerate(optimizers)
        if optimizer is not None
    ]


def load_with_size_mismatch(
    model: nn.Module, state_dict: Mapping[str, Any], prefix: str = ""
) -> LoadReport:
    """Load the tensors whose names and shapes fit, after taking `prefix` off the start of names.

    The missing, unexpected and mismatched names are logged and returned.
    """
    start = f"{prefix.rstrip('.')}." if prefix else ""
    renamed = {name.removeprefix(start): value for name, value in state_dict.items()}
    if len(renamed) < len(state_dict):
        raise DataError(f"two tensors have the same name without `{start}`")
    return checkpoints.load_into(model, renamed, strict=False)
