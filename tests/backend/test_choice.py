"""Choosing a backend, and what importing one costs."""

import dataclasses
import subprocess
import sys

import pytest

import trainio
from trainio.backend import Backend, BackendCapabilities, LocalBackend, RayBackend, resolve_backend


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_a_backend_is_a_name_a_dict_or_an_instance():
    assert type(resolve_backend()) is type(resolve_backend("local")) is LocalBackend
    assert resolve_backend("ray").BACKEND_TYPE == "ray"
    chosen = resolve_backend({"type": "ray", "address": "127.0.0.1:1"})
    assert chosen.address == "127.0.0.1:1" and resolve_backend(chosen) is chosen
    assert LocalBackend.shared_instance() is LocalBackend.shared_instance()


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ("dask", "no backend 'dask'"),
        (3, "not a int"),
        ({"type": "local", "address": "x"}, "no option `address`"),
        ({"type": "ray", "num_workers": 0}, "at least 1"),
        ({"type": "ray", "cpus_per_worker": -1}, "cannot take -1 CPUs"),
    ],
)
def test_a_wrong_choice_is_refused_before_anything_is_joined(choice, cause):
    with pytest.raises(trainio.UsageError, match=cause):
        resolve_backend(choice)


def test_capabilities_are_frozen_flags():
    assert dataclasses.astuple(Backend.capabilities) == (False, False, False, True)
    assert RayBackend.capabilities.distributed and not RayBackend().supports_multiprocessing
    assert LocalBackend().supports_multiprocessing
    with pytest.raises(dataclasses.FrozenInstanceError):
        Backend.capabilities.distributed = True


def test_a_backend_that_is_not_distributed_joins_nothing():
    class InProcess(RayBackend):
        capabilities = BackendCapabilities()

    assert InProcess().read_binary_files([b"ab"], len) == [2]


def test_importing_making_and_reading_load_no_framework():
    done = run_python(
        "import sys, trainio.backend as b; b.RayBackend('auto');"
        "b.LocalBackend().read_binary_files([sys.executable], len); print(*sys.modules)"
    )
    assert done.returncode == 0, done.stderr
    assert not set(done.stdout.split()) & {"torch", "pandas", "pyarrow", "ray", "lightning"}


@pytest.mark.parametrize(
    ("missing", "call", "install"),
    [
        ("ray", "b.RayBackend('auto').initialize()", "trainio[ray]"),
        ("torch", "b.LocalBackend().create_trainer({}, print)", "trainio[torch]"),
        ("pandas", "b.LocalBackend().df_engine.concat([])", "trainio[pandas]"),
        ("ludwig", "import trainio.compat.ludwig", "ludwig>=0.17"),
    ],
)
def test_a_missing_extra_is_named_with_its_install_line(missing, call, install):
    done = run_python(f"import sys, trainio.backend as b; sys.modules[{missing!r}] = None; {call}")
    assert f"hint: pip install '{install}'" in done.stderr


def test_a_cluster_within_reach_is_not_joined_unless_it_is_named(ray_cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray_cluster.address)
    done = run_python(
        "import trainio.backend as b; print(b.resolve_backend().BACKEND_TYPE);"
        "b.resolve_backend('ray').read_binary_files([b''])"
    )
    assert done.stdout == "local\n" and "no Ray cluster is named" in done.stderr
