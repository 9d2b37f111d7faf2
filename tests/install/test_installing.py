"""Each way to install, from a copy of the sources, into an environment that holds nothing else.

The builds are unoptimised and share the checkout's target folder, so no dependency compiles twice.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from support import COMMAND, ROOT, oracle

# From an empty target folder, the first build compiles every dependency.
pytestmark = [pytest.mark.full("install"), pytest.mark.timeout(3600)]

PACK = ["pack", "examples/chats.jsonl", "--tokenizer", "examples/tokenizer", "--pack-size", "512"]
BUILD_SETTINGS = {
    "CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target")),
    "CARGO_PROFILE_DEV_OPT_LEVEL": "0",
    "MATURIN_PEP517_ARGS": "--profile dev",
    # PyO3 compiles again for each path of an interpreter.
    "MATURIN_PEP517_USE_BASE_PYTHON": "true",
    "PIP_NO_CACHE_DIR": "1",
}


def clean_variables():
    """Nothing leads to the checkout's package, or to the programs of the tests' environment."""
    leaks = ("PYTHONPATH", "VIRTUAL_ENV", "PYO3_", "GIT_")
    variables = {name: it for name, it in os.environ.items() if not name.startswith(leaks)}
    path = [it for it in os.get_exec_path() if Path(it) != Path(sys.executable).parent]
    return variables | BUILD_SETTINGS | {"PATH": os.pathsep.join(path)}


def run(folder, *command):
    options = {"cwd": folder, "env": clean_variables(), "capture_output": True, "text": True}
    done = subprocess.run(command, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def new_environment(folder):
    run(folder, sys.executable, "-m", "venv", "environment")
    return folder / "environment" / "bin"


def files_under(folder, *parts):
    found = (path for part in parts for path in (folder / part).rglob("*"))
    return {str(path.relative_to(folder)) for path in found if path.is_file()}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the working tree as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("sources")
    listing = run(ROOT, "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(folder, *git, *arguments)
    return folder


@pytest.fixture(scope="module")
def wheel(sources, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(folder, new_environment(folder) / "pip", "wheel", "--no-deps", sources)
    [file] = folder.glob("*.whl")
    return file


@pytest.fixture(scope="module")
def sdist(sources, tmp_path_factory):
    oracle("maturin")
    folder = tmp_path_factory.mktemp("sdist")
    run(sources, Path(sys.executable).with_name("maturin"), "sdist", "--out", folder)
    [file] = folder.glob("*.tar.gz")
    return file


def check_packs_as_the_checkout_does(program, folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    run(folder, program, *PACK, "-o", "installed.parquet")
    subprocess.run([*COMMAND, *PACK, "-o", "own.parquet"], cwd=folder, check=True)
    assert (folder / "installed.parquet").read_bytes() == (folder / "own.parquet").read_bytes()


def check_pip_installs(requirement, folder):
    programs = new_environment(folder)

    def installed():
        lines = run(folder, programs / "pip", "list", "--format=freeze").split()
        return {line.partition("==")[0] for line in lines}

    before = installed()
    run(folder, programs / "pip", "install", requirement)
    assert installed() - before == {"numpy", "trainio"}
    check_packs_as_the_checkout_does(programs / "trainio", folder)
    run(folder, programs / "python", Path(__file__).with_name("without_extras.py"), "examples")


def test_the_wheel(wheel, sources, tmp_path):
    assert "-cp311-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    package = {name for name in names if name.startswith("trainio/")}
    assert package == files_under(sources / "python", "trainio") | {"trainio/_native.abi3.so"}
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    check_pip_installs(wheel, tmp_path)


def test_the_sdist_holds_all_that_the_build_reads(sdist, sources):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    at_the_root = {"Cargo.toml", "Cargo.lock", "pyproject.toml", "README.md", "LICENSE"}
    assert (files_under(sources, "crates", "python") | at_the_root) - names == set()


# An sdist's files have an old date, so cargo takes what it has built for them to be current.
# Building the wheel first makes that true.
@pytest.mark.usefixtures("wheel")
def test_the_sdist(sdist, tmp_path):
    check_pip_installs(sdist, tmp_path)


def test_cargo_install(sources, tmp_path):
    crate = sources / "crates" / "cli"
    run(tmp_path, "cargo", "install", "--locked", "--debug", "--root", "cargo", "--path", crate)
    check_packs_as_the_checkout_does(tmp_path / "cargo" / "bin" / "trainio", tmp_path)


def test_pip_install_from_git(sources, tmp_path):
    check_pip_installs(f"git+{sources.as_uri()}", tmp_path)
