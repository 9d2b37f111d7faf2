"""A cluster is joined only by name, and one that cannot run the job says why."""

import os
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli
from support.jobs import TOKENIZE
from support.s3 import LoopbackServer
from trainio.backend import _cluster


def test_a_running_cluster_is_not_joined_unasked(rows, ray_cluster, tmp_path):
    script = """
import sys, trainio
source, output, tokenizer = sys.argv[1:]
trainio.tokenize(source, output, tokenizer=tokenizer, on_bad_row="skip")
assert "ray" not in sys.modules
trainio.tokenize(source, output, tokenizer=tokenizer, backend="ray")
"""
    done = subprocess.run(
        [sys.executable, "-c", script, rows, tmp_path / "out", EXAMPLE_TOKENIZER],
        env=os.environ | {"RAY_ADDRESS": ray_cluster.address},
        capture_output=True,
        text=True,
    )
    assert "UsageError: no Ray cluster is named" in done.stderr


def test_the_command_names_an_address_that_is_closed(rows, ray_environment, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        done = cli(*TOKENIZE.arguments(rows, tmp_path), "--ray", address, timeout=120)
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: cannot join the Ray cluster `{address}`: ")
    assert "Connection refused\n\nhint: " in done.stderr


@pytest.fixture
def unjoined(ray_environment):
    _cluster.import_ray().shutdown()


def test_a_server_that_is_silent_or_is_not_ray(unjoined, monkeypatch):
    monkeypatch.setattr(_cluster, "CONNECT_SECONDS", 0.5)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(trainio.ClusterError, match="timed out"),
    ):
        _cluster.join(f"127.0.0.1:{silent.getsockname()[1]}")
    monkeypatch.undo()
    with (
        LoopbackServer(BaseHTTPRequestHandler) as dashboard,
        pytest.raises(trainio.ClusterError, match=r"is not the head of a cluster|reset by peer"),
    ):
        _cluster.join(f"127.0.0.1:{dashboard.server_port}")


@pytest.mark.parametrize("address", ["", "head", "head:port", "http://127.0.0.1:1", "[::1"])
def test_what_is_no_address(address, unjoined):
    with pytest.raises(trainio.UsageError, match="is not the address of a Ray cluster"):
        _cluster.join(address)


def test_a_second_cluster_is_not_mistaken_for_the_first(ray_cluster):
    port = ray_cluster.address.rpartition(":")[2]
    for same in (ray_cluster.address, f"localhost:{port}", "auto", None):
        _cluster.join(same)
    with pytest.raises(trainio.UsageError, match=f"is connected to `{ray_cluster.address}`"):
        _cluster.join("local")


@pytest.mark.parametrize(
    ("native", "found"),
    [
        ("__version__ = '0.0.1'", "trainio 0.0.1"),
        pytest.param(None, "no trainio", marks=pytest.mark.full("backend")),
    ],
)
def test_a_node_with_another_trainio(native, found, rows, ray_cluster, on_ray, tmp_path):
    package = tmp_path / "site" / "trainio"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    if native:
        (package / "_native.py").write_text(native)
    with (
        ray_cluster.extra_node({"PYTHONPATH": str(package.parent)}),
        pytest.raises(trainio.ClusterError, match=f"node 127.0.0.1 has {found}(?s:.*)pip install"),
    ):
        TOKENIZE.run(rows, tmp_path / "out", backend=on_ray)
    assert not (tmp_path / "out").exists()
