"""The package works with the oldest versions of its dependencies that it allows."""

import tomllib

import pytest
from packaging.version import Version

from support import ROOT, run_oracle_script


def pins(name):
    lines = (ROOT / "requirements" / f"{name}.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if "==" in line)


def test_each_floor_is_the_version_that_is_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra, group in {None: project["dependencies"], **project["optional-dependencies"]}.items():
        tested = pins("test") | pins("floors")
        if extra == "trl":
            # The trainers need a later transformers than the other adapters.
            tested["transformers"] = pins("test")["transformers"]
        for name, floor in (requirement.split(">=") for requirement in group):
            assert Version(tested[name]) == Version(floor), name


@pytest.mark.full("install")
@pytest.mark.timeout(1800)
def test_the_adapters_pass_their_tests_on_the_floors(monkeypatch):
    monkeypatch.chdir(ROOT / "tests")
    tests = [
        "backend",
        "checkpoint/test_lightning.py",
        "checkpoint/test_load_into.py",
        "checkpoint/test_megatts.py",
        "checkpoint/test_run.py",
        "checkpoint/test_staged.py",
        "connectors/test_models.py",
        "lightning",
        "loader/test_batches.py",
        "loader/test_resume.py",
    ]
    output = run_oracle_script("floors", "-mpytest", "--quiet", "-m", "not service", *tests)
    assert " passed" in output
