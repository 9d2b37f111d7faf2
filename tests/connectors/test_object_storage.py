"""Connectors with sources and outputs in object storage."""

import json

import pytest

from support.s3 import bucket, minio  # noqa: F401
from trainio import storage
from trainio.connectors import Connector
from trainio.errors import ExistsError, StorageError, UsageError


class Copies(Connector):
    def apply(self, output_path, names=("a",), fails=False):
        for name in names:
            (output_path / name).parent.mkdir(parents=True, exist_ok=True)
            (output_path / name).write_bytes((self / "data").read_bytes())
        if fails:
            raise RuntimeError("half-way")


@pytest.fixture
def root(bucket):  # noqa: F811
    root = storage.Path(bucket.url, bucket.options)
    (root / "source" / "data").write_bytes(b"x" * (9 << 20))
    return root


def test_an_output_is_verified_refused_or_replaced(root, bucket):  # noqa: F811
    connector, output = Copies(root / "source"), root / "out"
    assert (connector(output, names=["a", "deep/b"]) / "deep/b").read_bytes() == b"x" * (9 << 20)
    assert connector.convert(output, names=["a", "deep/b"]).cached
    record = bucket.get("out/.trainio-result.json").decode()
    assert json.loads(record)["key"]["name"] == f"Copies {bucket.url}/source"
    assert bucket.options["secret_access_key"] not in record

    with pytest.raises(ExistsError, match=r"`options\.names` changed"):
        connector(output)
    before = bucket.keys()
    with pytest.raises(RuntimeError):
        connector(output, overwrite=True, fails=True)
    assert bucket.keys() == before
    connector(output, overwrite=True)
    assert sorted(bucket.keys()) == ["out/.trainio-result.json", "out/a", "source/data"]
    (output / "a").remove()
    with pytest.raises(ExistsError, match="is missing"):
        connector(output)
    for place in (root / "source", root):
        with pytest.raises(UsageError, match="would replace"):
            connector(place, overwrite=True)


def test_a_source_is_known_by_its_content(root, tmp_path):
    (local := tmp_path / "source").mkdir()
    (local / "data").write_bytes(b"x" * (9 << 20))
    connector = Copies(root / "source")
    assert connector.identity() == connector.identity() == Copies(local).identity()
    (root / "source" / "data").write_bytes(b"y" * (9 << 20))
    assert connector.identity() != Copies(local).identity()


def test_a_wrong_key_is_not_taken_for_an_existing_output(bucket, tmp_path):  # noqa: F811
    (local := tmp_path / "source").mkdir()
    output = storage.Path(f"{bucket.url}/out", bucket.options | {"secret_access_key": "wrong"})
    with pytest.raises(StorageError) as caught:
        Copies(local)(output)
    assert not isinstance(caught.value, ExistsError)
