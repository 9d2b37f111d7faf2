"""What the packages declare, and what a missing extra looks like. Nothing is built here."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy
import pytest

import trainio
from support import ROOT, missing_oracle


def read_toml(path):
    return tomllib.loads(path.read_text())


def test_numpy_is_enough_and_each_missing_extra_is_named(tmp_path):
    (site := tmp_path / "site").mkdir()
    for package in (numpy, trainio):
        (site / package.__name__).symlink_to(Path(package.__file__).parent)
    script = Path(__file__).with_name("without_extras.py")
    command = [sys.executable, "-S", script, ROOT / "examples"]
    variables = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_extras_are_those_that_errors_name_and_the_manual_lists():
    extras = set(read_toml(ROOT / "pyproject.toml")["project"]["optional-dependencies"])
    sources = "".join(path.read_text() for path in (ROOT / "python").rglob("*.py"))
    assert set(re.findall(r"trainio\[(\w+)]", sources)) == extras
    manual = (ROOT / "docs" / "install.md").read_text()
    assert set(re.findall(r"^\| `trainio\[(\w+)]`", manual, re.MULTILINE)) == extras


def test_every_crate_has_its_metadata():
    wanted = {"description", "license", "readme", "keywords", "categories", "rust-version"}
    crates = [read_toml(path)["package"] for path in ROOT.glob("crates/*/Cargo.toml")]
    assert crates
    assert [crate["name"] for crate in crates if wanted - crate.keys()] == []


@pytest.mark.full("install")
def test_the_release_workflow_passes_actionlint():
    own = ROOT / ".venvs" / "actionlint" / "bin"
    actionlint = shutil.which("actionlint") or shutil.which("actionlint", path=own)
    if not actionlint:
        missing_oracle("actionlint is not installed; run scripts/install-actionlint")
    workflow = ROOT / ".github" / "workflows" / "release.yml"
    done = subprocess.run([actionlint, workflow], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
