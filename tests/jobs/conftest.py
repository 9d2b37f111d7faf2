import pytest

from support import jobs
from support.s3 import bucket as bucket
from support.s3 import minio as minio


@pytest.fixture(params=jobs.JOBS, ids=lambda job: job.command)
def job(request):
    return request.param


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return jobs.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", 600_000)


@pytest.fixture
def on_ray(ray_cluster):
    return {"type": "ray", "address": ray_cluster.address}
