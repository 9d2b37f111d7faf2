"""The preprocessing cache: a hit exactly when the result would be the same."""

import os
import random
import re
import threading
from argparse import Namespace
from collections import namedtuple
from dataclasses import dataclass, make_dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, oracle
from support.corpora import write_tokenizer
from trainio.backend import BackendCapabilities, LocalBackend, NamedFiles


def read_splits(train, validation, *, lowercase=False, max_length=8):
    def read(path):
        files = sorted(Path(path).rglob("*")) or [Path(path)]
        texts = [file.read_text()[:max_length] for file in files]
        return pd.DataFrame({"text": [text.lower() if lowercase else text for text in texts]})

    return {"train": read(train), "validation": read(validation), "sizes": {"limit": max_length}}


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "train").mkdir()
    for name in ("train/a.txt", "train/b.txt", "valid.txt"):
        (tmp_path / name).write_text(name.upper())
    return {"train": tmp_path / "train", "validation": str(tmp_path / "valid.txt")}


@pytest.fixture
def get(tmp_path):
    return LocalBackend(cache_dir=tmp_path / "cache").cache.get_or_build


def test_a_hit_gives_what_the_build_gave(make_backend, inputs, tmp_path):
    backend = make_backend(cache_dir=tmp_path / "cache")
    for is_second in (False, True):
        result = backend.cache.get_or_build(read_splits, inputs, {"lowercase": True})
        assert result.cached == is_second == (result.miss is None)
        train = backend.df_engine.compute(result.value["train"])
        assert train.to_dict("list") == {"text": ["train/a.", "train/b."]}
        assert result.value["sizes"] == {"limit": 8}


def test_training_settings_do_not_rebuild_and_a_miss_says_what_changed(get, inputs):
    get(read_splits, inputs, {"max_length": 4, "dropout": 0.1, "batch_size": 8})
    hit = get(read_splits, inputs, {"batch_size": 64, "dropout": 0.5, "max_length": 4})
    assert hit.cached and hit.unused == ["batch_size", "dropout"]
    miss = get(read_splits, inputs, {"max_length": 5}).miss
    assert miss == "`settings.max_length` changed from 4 to 5"


def test_the_key_holds_the_resolved_settings_and_entries_do_not_evict_each_other(get, inputs):
    variants = [
        read_splits,
        partial(read_splits, lowercase=True),
        partial(read_splits, max_length=2),
    ]
    assert [get(build, inputs).cached for build in variants * 2] == [False] * 3 + [True] * 3
    assert get(read_splits, inputs, {"lowercase": False, "max_length": 8}).cached


def test_code_and_captured_values_are_in_the_key(get):
    def scaled(factor):
        return lambda frame: frame * factor

    inputs = {"frame": pd.DataFrame({"x": [1, 2]})}
    assert not get(scaled(2), inputs).cached and get(scaled(2), inputs).cached
    assert get(scaled(3), inputs).miss == "`build.factor` changed from 2 to 3"
    assert get(lambda frame: frame + 1, inputs).value["x"].tolist() == [2, 3]
    assert get(lambda frame: frame - 1, inputs).value["x"].tolist() == [0, 1]


@pytest.mark.parametrize(("name", "part"), [("train/b.txt", "train"), ("valid.txt", "validation")])
def test_content_decides_and_dates_do_not(get, inputs, tmp_path, name, part):
    get(read_splits, inputs)
    file = tmp_path / name
    file.touch()
    assert get(read_splits, inputs).cached
    status = file.stat()
    file.write_text("x" * status.st_size)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    result = get(read_splits, inputs)
    assert result.miss.startswith(f"`inputs.{part}` changed")
    assert result.value[part]["text"].iloc[-1] == "x" * 8


def test_frames_tokenizers_and_named_files_are_known_by_content(get, tmp_path):
    def build(frame, images, tokenizer):
        return frame.assign(size=[Path(path).stat().st_size for path in images])

    def inputs(x=1, tokenizer=EXAMPLE_TOKENIZER):
        images = NamedFiles(pd.Series([str(tmp_path / "a.png")]))
        frame = pd.DataFrame({"x": [0, x]})[1:]
        return {"frame": frame, "images": images, "tokenizer": trainio.Tokenizer.load(tokenizer)}

    (tmp_path / "a.png").write_bytes(b"1")
    assert not get(build, inputs()).cached and get(build, inputs()).cached
    assert get(build, inputs(x=2)).miss.startswith("`inputs.frame` changed")
    (tmp_path / "a.png").write_bytes(b"22")
    result = get(build, inputs(x=2))
    assert result.miss.startswith("`inputs.images.files` changed") and result.value["size"][0] == 2
    other = write_tokenizer(tmp_path / "tokenizer")
    assert get(build, inputs(2, other)).miss.startswith("`inputs.tokenizer` changed")


@dataclass
class Box:
    item: object


def loop(item):
    ring = Namespace(item=item)
    ring.next = [ring]
    return ring


@pytest.mark.parametrize(
    "hold", [lambda it: {"a": [it]}, lambda it: {it}, Box, namedtuple("Splits", "train")]
)
def test_a_path_is_known_by_content_wherever_it_lies_in_an_input(get, tmp_path, hold):
    def is_hit(text):
        (tmp_path / "a").write_text(text)
        return get(lambda files: {}, {"files": hold(str(tmp_path / "a"))}).cached

    assert [is_hit("old"), is_hit("old"), is_hit("new!")] == [False, True, False]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (make_dataclass("Head", ["n"])(1), make_dataclass("Tail", ["n"])(1)),
        (namedtuple("Head", "n")(1), namedtuple("Tail", "n")(1)),
        ({"labels": {"a": 1, "b": 2}}, {"labels": {"b": 2, "a": 1}}),
        (
            np.array([np.zeros(9999), None], object),
            np.array([np.eye(1, 9999, 99)[0], None], object),
        ),
    ],
)
def test_settings_that_look_alike_are_told_apart(get, one, other):
    hits = [get(lambda step: {}, {}, {"step": it}).cached for it in (one, other, one)]
    assert hits == [False, False, True]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"n": n, "dtype": np.int32, "out": Path("nowhere"), "lock": threading.Lock()},
        lambda n: np.dtype(f"i{n}"),
        lambda n: Path(str(n)),
        lambda n: re.compile("a" * n),
        lambda n: re.compile("a" * n).sub,
        lambda n: [partial(round, ndigits=n)],
        lambda n: {"step": cache(lambda: n)},
        lambda n: oracle("torch").full((2,), n).bfloat16(),
        np.int64,
        Box,
        loop,
    ],
)
def test_whatever_a_build_names_is_in_the_key(get, make):
    def is_hit(n):
        names = {"CONFIG": make(n), "backend": LocalBackend(), "shuffle": random.shuffle}
        random.random()
        return get(eval("lambda: (CONFIG, backend, shuffle) and {}", names), {}).cached

    assert [is_hit(1), is_hit(1), is_hit(2)] == [False, True, False]


def test_what_a_build_names_and_the_key_cannot_hold_is_reported(get, caplog):
    lock = threading.Lock()
    get(lambda: {"is_held": lock.locked()}, {})
    assert "`build.lock` is a lock, whose content is not in the cache key" in caplog.text


def test_secrets_among_the_settings_are_neither_stored_nor_quoted(get, tmp_path):
    def miss(secret):
        names = ["connection_string", "bearer_token", "auth_token", "private_key", "apiKey"]
        options = dict.fromkeys(names, secret) | {
            "headers": {"Authorization": f"Bearer {secret}", "X-Own": [secret]},
            "database": f"host=db password={secret}",
            "unnamed": secret * 4,
            "tokenizer": f"org/model-{len(secret)}",
        }
        return get(lambda options: {}, {}, {"options": options}).miss

    shown = miss("SEKRET") + miss("SEKRET2")
    shown += "".join(file.read_text() for file in tmp_path.rglob("*.json"))
    assert "options.apiKey` changed" in shown and "org/model-7" in shown and "SEKRET" not in shown


def test_an_entry_that_lost_a_split_is_built_again(get, inputs):
    (get(read_splits, inputs).path / "1-000000.parquet").unlink()
    result = get(read_splits, inputs)
    assert not result.cached and len(result.value["validation"]) == 1


def test_a_failed_build_leaves_no_entry(get, inputs):
    def build(train, validation):
        return {"first": pd.DataFrame({"x": [1]}), "second": object()}

    for _ in range(2):
        with pytest.raises(trainio.UsageError, match="plain value"):
            get(build, inputs)


def test_what_cannot_be_keyed_is_refused(get, inputs):
    with pytest.raises(trainio.UsageError, match="`lowercase` is a object"):
        get(read_splits, inputs, {"lowercase": object()})
    with pytest.raises(trainio.UsageError, match="do not suit the build"):
        get(read_splits, {"train": inputs["train"]})


def test_it_is_the_cache_that_the_command_lists(inputs):
    LocalBackend().cache.get_or_build(read_splits, inputs, name="my splits")
    assert "my splits" in cli("cache", "list").stdout


def test_a_backend_may_keep_nothing(inputs, tmp_path):
    class Forgetful(LocalBackend):
        capabilities = BackendCapabilities(cache_preprocessing=False)

    get = Forgetful(cache_dir=tmp_path / "cache").cache.get_or_build
    assert [get(read_splits, inputs).cached for _ in range(2)] == [False, False]
    assert not (tmp_path / "cache").exists()
