"""The loader's state in a checkpoint.

It is kept inside `trainer_state.json`, which every kind of checkpoint has and which is written
last. So no checkpoint has weights of one step and the position of another.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainio.errors import DataError

KEY = "trainio"
VERSION = 1
START_AFRESH = (
    "to keep the weights and optimiser and start the data anew, set `ignore_data_skip`, and a "
    "`max_steps` that includes the steps already taken"
)

_FILE = "trainer_state.json"


def last_complete(folder: str) -> str | None:
    """The latest checkpoint in `folder`, passing over any that a kill left half written."""
    found = (re.fullmatch(r"checkpoint-(\d+)", it.name) for it in Path(folder).glob("checkpoint-*"))
    for name in sorted(filter(None, found), key=lambda it: int(it[1]), reverse=True):
        with suppress(FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
            json.loads(Path(folder, name[0], _FILE).read_bytes())
            return str(Path(folder, name[0]))
    return None


def read_position(checkpoint: str, is_expected: bool) -> tuple[int, dict[str, Any]] | None:
    """The step and feed state of a checkpoint, which has them exactly if `is_expected`."""
    file = Path(checkpoint, _FILE)
    if not file.is_file():
        return None  # The stock trainer says what is wrong.
    state = json.loads(file.read_bytes())
    saved = (state.get("stateful_callbacks") or {}).get(KEY)
    if saved and saved["version"] <= VERSION and saved["global_step"] != state["global_step"]:
        saved = None  # A stock trainer has trained on, and has carried it along.
    if saved is None and not is_expected:
        return None
    if saved is None:
        cause = "it has no loader state, so it does not say which samples were trained"
    elif not is_expected:
        cause = "it was trained on one of trainio's datasets, and `train_dataset` is not one"
    elif saved["version"] > VERSION:
        raise DataError(f"a later trainio saved `{checkpoint}`", hint="upgrade trainio")
    else:
        return state["global_step"], saved
    raise DataError(f"cannot resume from `{checkpoint}`: {cause}", hint=START_AFRESH)
