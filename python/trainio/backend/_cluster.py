"""Joins a Ray cluster, but only one that was asked for and that has this version of trainio."""

import logging
import os
import socket
from typing import Any
from urllib.parse import urlsplit

from trainio._extras import require
from trainio._native import __version__
from trainio.errors import ClusterError, UsageError

CONNECT_SECONDS = 5.0
WORKER_START_SECONDS = 120.0
INSTALL_HINT = f"run `pip install 'trainio[ray]=={__version__}'` on every node"

# Maps the address of a head node to the address that the user gave for it.
_asked_for: dict[str, str] = {}
_checked_nodes: set[str] = set()


def import_ray() -> Any:
    """The `ray` module, or an error that says what to install."""
    return require("ray", needed_by="running on Ray", install="trainio[ray]")


def join(address: str | None) -> None:
    """Connects this process to a cluster, unless it is already, and checks trainio on its nodes.

    `address` is `HOST:PORT`, `ray://HOST:PORT`, `"auto"` for the cluster that this machine belongs
    to, `"local"` to start a private one, or `None` for the one that this process has joined.
    """
    connect(address)
    check_versions()


def connect(address: str | None) -> None:
    """Connects as `join` does, without checking the nodes."""
    ray = import_ray()
    if ray.is_initialized():
        _check_is_joined(ray, address)
    elif address is None:
        raise UsageError(
            "no Ray cluster is named, and this process has joined none",
            hint='give its address, as in {"type": "ray", "address": "HOST:6379"}, '
            'or "local" to start one on this machine',
        )
    else:
        _init(ray, address)
        _asked_for[_head(ray)] = address


def live_nodes() -> list[dict[str, Any]]:
    """Ray's description of each node that is alive."""
    return [node for node in import_ray().nodes() if node["Alive"]]


def _head(ray: Any) -> str:
    return str(ray.get_runtime_context().gcs_address)


def _check_is_joined(ray: Any, address: str | None) -> None:
    head = _head(ray)
    if address is None or address in ("auto", head, _asked_for.get(head)):
        return
    if address != "local" and _endpoints(address) & _endpoints(head):
        return
    raise UsageError(
        f"cannot join the Ray cluster `{address}`: this process is connected to `{head}`",
        hint="leave out the address to use that one, or call `ray.shutdown()` first",
    )


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if url.scheme in ("", "ray") and url.hostname and url.port:
            return url.hostname, url.port
    except ValueError:
        pass
    raise UsageError(
        f"{address!r} is not the address of a Ray cluster",
        hint="give HOST:PORT as `ray start --head` prints it, ray://HOST:PORT, auto or local",
    )


def _endpoints(address: str) -> set[object]:
    try:
        return {found[4] for found in socket.getaddrinfo(*_host_and_port(address))}
    except OSError:
        return set()


def _init(ray: Any, address: str) -> None:
    try:
        if address == "local":
            _start_private(ray)
        else:
            _knock(_find_head(ray) if address == "auto" else address)
            ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise ClusterError(
            f"cannot join the Ray cluster `{address}`: {error}",
            hint="check the address with `ray status`, and run this on one of the cluster's nodes",
        ) from error


def _start_private(ray: Any) -> None:
    """Starts a head without Ray's API server.

    With the dashboard off, that process only gathers usage statistics, and it asks cloud metadata
    addresses where it runs even if those are off. Ray's only opt-out is a file in `HOME`, which the
    workers share with the user.
    """
    node = ray._private.node.Node
    start_api_server, node.start_api_server = node.start_api_server, lambda *_, **__: None
    try:
        ray.init(address="local", logging_level=logging.ERROR, include_dashboard=False)
    finally:
        node.start_api_server = start_api_server


def _find_head(ray: Any) -> str:
    """The head address that `auto` resolves to. Ray remembers it even after that head crashed."""
    return str(ray._private.services.canonicalize_bootstrap_address("auto"))


def _knock(address: str) -> None:
    """Fails unless a gRPC server answers. Ray itself would try again for many minutes."""
    http2_greeting = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
    with socket.create_connection(_host_and_port(address), CONNECT_SECONDS) as connection:
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
            return
        connection.sendall(http2_greeting)
        is_settings_frame = connection.recv(4, socket.MSG_WAITALL)[3:] == b"\x04"
        if not is_settings_frame:
            raise ConnectionError("what answers there is not the head of a cluster")


def check_versions() -> None:
    """Fails unless each node has this trainio version. Nodes that passed are not asked again."""
    ray = import_ray()

    # Defined in here so that Ray sends its code, and a node without trainio can run it.
    def installed() -> str:
        try:
            from trainio._native import __version__ as version
        except ImportError as error:
            return f"no trainio ({error})"
        return f"trainio {version}"

    nodes = [node for node in live_nodes() if node["NodeID"] not in _checked_nodes]
    if not nodes:
        return
    on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    ask = ray.remote(num_cpus=0)(installed)
    answers = [
        ask.options(scheduling_strategy=on_node(node["NodeID"], soft=False)).remote()
        for node in nodes
    ]
    ray.wait(answers, num_returns=len(answers), timeout=WORKER_START_SECONDS)
    faults = []
    for node, answer in zip(nodes, answers, strict=True):
        try:
            found = ray.get(answer, timeout=0)
        except ray.exceptions.GetTimeoutError:
            found = f"started no worker in {WORKER_START_SECONDS:.0f} seconds"
        except ray.exceptions.RayError:
            # The node has just died. Any other cause shows again in the first real task.
            continue
        if found == f"trainio {__version__}":
            _checked_nodes.add(node["NodeID"])
        else:
            faults.append(f"{node['NodeManagerAddress']} has {found}")
    if faults:
        others = f", like {len(faults) - 1} more" if len(faults) > 1 else ""
        raise ClusterError(
            f"this is trainio {__version__}, but the Ray node {faults[0]}{others}",
            hint=INSTALL_HINT,
        )
