"""The manual's commands and snippets really run."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from manual import inputs, pages, reader, special

import trainio
from support import ROOT, run_oracle_script

LOCAL_PAGES = [it for it in pages.PAGES if special.to_run(it) and it not in special.NEED_SERVICES]
HUB_PAGES = [it for it in LOCAL_PAGES if any(map(pages.text_of(it).count, inputs.HUB_NAMES))]


@pytest.mark.parametrize("page", LOCAL_PAGES)
def test_a_page_runs(page, follow, small_hub):
    follow(special.to_run(page), small_hub)


@pytest.mark.parametrize("page", pages.PAGES)
def test_every_block_is_well_formed_even_if_it_is_not_run(page):
    for block in pages.blocks_in(page):
        reader.parse(block)


def test_every_special_case_names_a_block_or_a_page():
    elsewhere = [name for name, _ in special.ELSEWHERE.values()]
    for name in [*special.EXEMPT, *special.NEEDS_REAL_HUB, *elsewhere]:
        special.find(*name)
    assert {*special.NEED_SERVICES, *special.START_FROM_RAW, *special.SCALED_DOWN} <= {*pages.PAGES}


def test_the_readmes_first_command_packs_and_its_page_shows_the_chats(follow, small_hub):
    block = special.find("README.md", "scripts/test")
    cargo = "cargo run --profile quick --no-default-features -- "
    arguments = block.code.splitlines()[0].removeprefix(cargo)
    [inspect] = (it for it in pages.code_spans(pages.text_of("README.md")) if "--html" in it)
    follow([replace(block, code=f"trainio {arguments}\n{inspect}")], small_hub)
    assert "What is a loss mask?" in Path("out/chats.html").read_text()


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```sh\ntrainio cache list --no-such-flag\ntrainio --version\n```", AssertionError),
        ("```sh\ntrainio inspect absent | cat\n```", AssertionError),
        ("```sh\npip --version\n```", AssertionError),
        ("```sh\nfor i in\n```", subprocess.CalledProcessError),
        ("- A list:\n\n  ```python\n  trainio.pack\n  ```", NameError),
        ("```python\nprint(1)\n```\n\n```text\n2\n```", AssertionError),
        ("```\ntrainio --version\n```", AssertionError),
    ],
)
def test_a_wrong_block_fails(tools, tmp_path, monkeypatch, text, error):
    monkeypatch.chdir(tmp_path)
    [block] = pages.blocks_in("page.md", text)
    with pytest.raises(error):
        reader.Reader(tools).follow(block)


@pytest.mark.full("manual")
@pytest.mark.parametrize("page", HUB_PAGES)
def test_a_page_runs_with_the_real_models(page, follow, real_hub):
    follow(special.to_run(page, has_real_hub=True), real_hub)


@pytest.mark.full("manual")
@pytest.mark.parametrize("environment", special.ELSEWHERE)
def test_a_block_runs_in_its_frameworks_environment(environment, tmp_path, monkeypatch):
    name, prelude = special.ELSEWHERE[environment]
    helpers = f"import sys\nsys.path.append({str(ROOT / 'tests' / 'models')!r})"
    (tmp_path / "block.py").write_text("\n".join([helpers, prelude, special.find(*name).code]))
    monkeypatch.chdir(tmp_path)
    run_oracle_script(environment, "block.py")


@pytest.fixture
def s3(bucket, raw, tmp_path, monkeypatch):
    """The pages' corpus in MinIO, and the changes that lead their URLs there."""
    for folder in ("web", "images"):
        bucket.put_folder(f"corpus/{folder}", raw / folder)
    bucket.put("corpus/extra.parquet", (raw / "extra.parquet").read_bytes())
    profile = "".join(f"{name.lower()} = {value}\n" for name, value in bucket.env.items())
    (tmp_path / "credentials").write_text(f"[team]\n{profile}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    return {f"s3://{name}": f"{bucket.url}/{name}" for name in ("corpus", "tokens")}


@pytest.mark.full("manual")
def test_the_storage_page_runs(follow, small_hub, s3, bucket):
    server = bucket.server
    keys = {"_ID=...": f"_ID={server.key}", "_KEY=...": f"_KEY={server.secret}"}
    blocks = special.to_run("docs/storage.md", changes=s3 | keys)
    names = follow(blocks, small_hub, url=server.endpoint, key=server.key, secret=server.secret)
    assert {"tokens/web_text_document.idx", "tokens/extra_text_document.idx"} <= {*bucket.keys()}
    assert names["contents"] == [bytes(100), None, bytes(2000)]


@pytest.mark.full("manual")
def test_the_scaling_page_runs(ray_cluster, follow, small_hub, s3, bucket, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "7")
    changes = s3 | {"HEAD:6379": ray_cluster.address}
    follow(special.to_run("docs/scaling.md", changes=changes), small_hub)
    assert bucket.keys("tokens/web_text_document.idx")
    assert len(trainio.PackedDataset("train.parquet")) > 0


@pytest.mark.full("manual")
def test_the_backends_page_runs_on_ray_too(ray_cluster, follow, small_hub):
    choice = {"type": "ray", "address": ray_cluster.address}
    on_ray = {'resolve_backend("local")': f"resolve_backend({choice})"}
    names = follow(special.to_run("docs/backends.md", changes=on_ray), small_hub)
    assert names["frame"]["is_large"].tolist() == [False, False, True]
