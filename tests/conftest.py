import os
import signal

import pytest

# No reference program may report usage or advertise itself beyond this machine.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    DO_NOT_TRACK="1",
    WANDB_MODE="disabled",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
    TOKENIZERS_PARALLELISM="false",
)

# A shell starts background jobs with Ctrl-C ignored, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--full", metavar="AREA", help="run the slow tests of AREA, or of `all`")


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
