"""One copy of a checkpoint on each machine."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainio._native import checkpoint as native
from trainio._values import StrPath
from trainio.storage import as_path

# A killed process cannot clean up, so a helper process waits for its pipe to close. It retries,
# because the system may release the dead process's locks a moment later.
_JANITOR = """
import sys, time
sys.stdin.read()
sys.path.insert(0, sys.argv[1])
from trainio._native.checkpoint import LocalCopy
for delay in (0, 0.2, 2, 10):
    time.sleep(delay)
    LocalCopy.sweep(sys.argv[2])
"""


@contextmanager
def staged(path: StrPath, *, folder: StrPath | None = None) -> Iterator[str]:
    """The path of a copy of a local or remote file or folder, in shared memory or in `folder`.

    All processes of this user on this machine share one copy, which the first to ask makes. They
    need no process group, and none waits for another to leave. The last to leave deletes the copy,
    also after an exception or a kill. Do not write to it.
    """
    where = native.LocalCopy.default_folder() if folder is None else os.fspath(folder)
    where = str(as_path(where))
    package_folder = Path(__file__).resolve().parents[2]
    janitor = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _JANITOR, package_folder, where],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    with janitor:
        try:
            copy = native.LocalCopy(os.fspath(path), where)
            try:
                yield copy.path
            finally:
                copy.close()
        finally:
            janitor.kill()
