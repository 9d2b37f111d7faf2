"""Pages of remote data, and pages in a bucket."""

import pytest

import trainio
from support import cli
from support.s3 import bucket, minio  # noqa: F401
from support.web import WebServer
from trainio import storage


def test_no_report_holds_the_credentials_of_a_url(packs, tmp_path):
    run, page = tmp_path / "run.toml", tmp_path / "page.html"
    with WebServer() as web:
        url = web.add("/train.parquet?sig=SECRET", packs.read_bytes())
        run.write_text(f'kind = "packed"\npaths = "{url}"\nmicro_batch_size = 2')
        reports = [cli("plan", run).stdout, cli("explain", run, "--step", 0).stdout]
        for path in (url, run):
            trainio.write_html(path, page, overwrite=True)
            reports.append(page.read_text())
    for report in reports:
        assert "train.parquet" in report and "SECRET" not in report


def test_a_page_in_a_bucket(bucket, packs, tmp_path):  # noqa: F811
    remote = storage.Path(bucket.url, bucket.options) / "page.html"
    trainio.write_html(packs, tmp_path / "page.html")
    assert [trainio.write_html(packs, remote).cached for _ in range(2)] == [False, True]
    assert remote.read_bytes() == (tmp_path / "page.html").read_bytes()
    remote.write_bytes(b"")
    with pytest.raises(trainio.ExistsError, match="is not a report"):
        trainio.write_html(packs, remote)
