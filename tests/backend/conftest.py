import pytest

from support import oracle
from support.runs import numbered_corpus
from support.s3 import bucket, minio  # noqa: F401
from trainio.backend import resolve_backend


@pytest.fixture(params=["local", pytest.param("ray", marks=pytest.mark.service)])
def make_backend(request):
    """Makes a backend of each kind in turn, so that one test is the contract of both."""
    if request.param == "local":
        return lambda **options: resolve_backend({"type": "local", **options})
    return request.getfixturevalue("make_ray_backend")


@pytest.fixture
def backend(make_backend):
    return make_backend()


@pytest.fixture
def make_ray_backend(ray_cluster, request):
    # Workers cannot import a test module, so its functions have to travel whole.
    oracle("ray").cloudpickle.register_pickle_by_value(request.module)
    choice = {"type": "ray", "address": ray_cluster.address}
    return lambda **options: resolve_backend(choice | options)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return numbered_corpus(tmp_path_factory.mktemp("corpus"))
