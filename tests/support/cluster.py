"""A real Ray cluster on loopback, for tests and benchmarks.

By default Ray reports usage, asks cloud metadata addresses where it runs, and listens on the
machine's own address. `SWITCHES` and `private_environment` turn all of that off. Ray Train still
binds every interface, which is why `scripts/test` adds a network namespace.

The nodes belong to a child process, which runs this file and ends them by id when its input closes.
They therefore end even if their owner is killed.
"""

import contextlib
import importlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

# Ray reads these when it is imported.
SWITCHES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_USE_TLS": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "GLOO_SOCKET_IFNAME": "lo",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# With all four set, Ray does not ask Google's metadata address about a TPU.
NO_TPU_LOOKUP = ("TPU_ACCELERATOR_TYPE", "TPU_NAME", "TPU_WORKER_ID", "TPU_TOPOLOGY")
UNWANTED = (
    "RAY_ADDRESS",
    "RAY_DASHBOARD_AGGREGATOR_AGENT_EVENTS_EXPORT_ADDR",
    "TPU_DEVICE_PLUGIN_ADDR",
)


@contextlib.contextmanager
def private_environment():
    """Lets this process and its children start Ray without a word to any other machine."""
    # Ray's socket names must stay under about 100 bytes, so the folder's name is short.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home,
        socket.socket() as sink,
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        # Ray reports once that reports are off. This port is ours, and refuses it.
        sink.bind(("127.0.0.1", 0))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        changes = SWITCHES | dict.fromkeys(UNWANTED)
        changes |= {
            "HOME": home,
            "HF_HOME": os.environ.get("HF_HOME", str(cache / "huggingface")),
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.getsockname()[1]}/",
            "no_proxy": "127.0.0.1,localhost",
        }
        if any(Path("/dev").glob("accel*")) or any(Path("/dev/vfio").glob("[0-9]*")):
            changes |= dict(zip(NO_TPU_LOOKUP, ("v4-8", "none", "0", "2x2x1"), strict=True))
        with _variables(changes):
            yield Path(home)


class Cluster:
    """Nodes of one CPU each. Start it inside `private_environment`.

    Workers can import what is on `PYTHONPATH`, and `support`. They have no cloud credentials.
    """

    def __init__(self, num_nodes=2):
        search_path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("AWS_", "AZURE_", "GOOGLE_"))
        }
        variables |= SWITCHES | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))}
        if not Path(variables["HOME"], "ray_bootstrap_config.yaml").exists():
            raise RuntimeError("a cluster must be started inside `private_environment`")
        self._log = Path(tempfile.mkdtemp(dir=variables["HOME"]), "cluster.log")
        with self._log.open("w") as log:
            self._owner = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).resolve()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=variables,
                cwd=self._log.parent,
                start_new_session=True,
            )
        try:
            self.node_ids = [self._ask("add", {}, {}) for _ in range(num_nodes)]
            self.address = self._ask("address")
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def extra_node(self, variables=None, **options):
        """One more node, whose id is given. `options` are those of Ray's `Cluster.add_node`."""
        node_id = self._ask("add", variables or {}, options)
        try:
            yield node_id
        finally:
            self._ask("remove", node_id, True)

    def kill_node(self, node_id):
        """Ends an extra node without warning, as a power cut would."""
        self._ask("remove", node_id, False)

    def processes(self):
        """Every process of the cluster, as psutil sees it."""
        return _psutil().Process(self._owner.pid).children(recursive=True)

    def close(self):
        with contextlib.suppress(BrokenPipeError):
            self._owner.stdin.close()
        try:
            self._owner.wait(60)
        except subprocess.TimeoutExpired:
            self._owner.kill()
            self._owner.wait()
        self._owner.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _ask(self, *request):
        print(json.dumps(request), file=self._owner.stdin, flush=True)
        answer = self._owner.stdout.readline()
        if not answer:
            raise RuntimeError(f"the Ray cluster failed:\n{self._log.read_text()[-4000:]}")
        return json.loads(answer)


@contextlib.contextmanager
def _variables(changes):
    def apply(values):
        for name, value in values.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)


def _psutil():
    """Ray brings it along, and puts it on the search path."""
    importlib.import_module("ray")
    return importlib.import_module("psutil")


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray import cluster_utils

    psutil = _psutil()
    cluster, nodes, started = cluster_utils.Cluster(), {}, set()

    def add(variables, options):
        usual = {"num_cpus": 1, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
        if not nodes:
            # A dead node is noticed after seconds, where a busy one still has a minute to answer.
            checks = {"period_ms": 500, "initial_delay_ms": 0, "failure_threshold": 6}
            usual["_system_config"] = {f"health_check_{key}": checks[key] for key in checks}
        with _variables(variables):
            node = cluster.add_node(**usual | {"dashboard_agent_listen_port": 0} | options)
        nodes[node.node_id] = node
        return node.node_id

    def remove(node_id, is_graceful):
        if node_id in nodes:
            started.update(psutil.Process().children(recursive=True))
            cluster.remove_node(nodes.pop(node_id), allow_graceful=is_graceful)
            cluster.wait_for_nodes(60)

    actions = {"add": add, "remove": remove, "address": lambda: cluster.address}
    try:
        for line in sys.stdin:
            action, *arguments = json.loads(line)
            print(json.dumps(actions[action](*arguments)), file=answers, flush=True)
    finally:
        # Ray's own shutdown leaves its agents running for a while.
        for process in started.union(psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


if __name__ == "__main__":
    _serve()
