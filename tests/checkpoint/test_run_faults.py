"""A run under failing system calls, kills, and locks that reach only one node."""

import json
import shutil
from pathlib import Path

import pytest

from support import missing_oracle, oracle
from support.ranks import run_script

oracle("torch")
slow = pytest.mark.full("checkpoint")


def traced(*args):
    if shutil.which("strace") is None:
        missing_oracle("strace is not installed")
    return json.loads(run_script(Path(__file__).with_name("traced_runs.py"), *args))


@pytest.mark.parametrize(
    "error", [pytest.param(it, marks=slow) for it in ("ESTALE", "EIO", "EACCES")]
)
def test_a_failing_call_gives_the_newest_step_or_an_error(tmp_path, error):
    assert traced("fail_each_read", tmp_path, error)["raised"] > 40


@pytest.mark.parametrize(
    "kind", ["again", *(pytest.param(it, marks=slow) for it in ("next", "rollback", "other job"))]
)
def test_a_kill_at_each_rename_and_unlink_leaves_the_old_step_or_the_new(tmp_path, kind):
    outcomes = traced("kill_at_each_change", tmp_path, kind)
    assert outcomes["old"] > 5 and outcomes["new"] > 0


def test_two_jobs_whose_locks_are_local_lose_no_step(tmp_path):
    assert traced("race_without_flock", tmp_path, 10) == [*range(100, 110), *range(200, 210)]
