import os
import signal

import pytest

from support import cluster, oracle

pytest_plugins = ["support.fixtures"]

# No reference program may report usage or advertise itself beyond this machine.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    DO_NOT_TRACK="1",
    WANDB_MODE="disabled",
    TOKENIZERS_PARALLELISM="false",
    **cluster.SWITCHES,
)

# Two processes that each spin a thread on every core slow each other down many times over.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# A test that uses one of these gets the marker `service`.
SERVICE_FIXTURES = {"ray_environment", "minio"}

# A shell starts background jobs with Ctrl-C ignored, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--full", metavar="AREA", help="run the slow tests of AREA, or of `all`")


def pytest_configure(config):
    config.addinivalue_line("markers", "service: starts Ray or an S3 server, and needs no network")


def pytest_itemcollected(item):
    if SERVICE_FIXTURES.intersection(getattr(item, "fixturenames", ())):
        item.add_marker("service")


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("--full")

    def is_selected(item):
        marker = item.get_closest_marker("full")
        if marker is None:
            return wanted in (None, "all")
        return wanted in (marker.args[0], "all")

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["TRAINIO_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def ray_environment(private_cache):
    """Needed by any test that starts Ray, here or in a child."""
    with cluster.private_environment() as home:
        yield home


@pytest.fixture(scope="session")
def ray_cluster(ray_environment):
    """Two nodes of one CPU each. Joining its `address` is left to the test."""
    ray = oracle("ray")
    with cluster.Cluster() as running:
        yield running
        ray.shutdown()
