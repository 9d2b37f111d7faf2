"""What the pages say about each other, and about the tree."""

import functools
import re
import tomllib

import pytest
from manual import pages

from support import ROOT, cli


@pytest.mark.parametrize("page", pages.PAGES)
def test_links_and_anchors_lead_somewhere(page):
    assert pages.broken_links(page, pages.text_of(page)) == []


def test_a_broken_link_is_found():
    text = """
## What `--a.b` takes
[sound](#what---ab-takes) [sound](pack.md#long-samples) `[code](absent.md)`
[no page](absent.md) [no heading](pack.md#absent) [not here](#rows) ![no picture](absent.png)
"""
    expected = ["absent.md", "pack.md#absent", "#rows", "absent.png"]
    assert pages.broken_links("docs/page.md", text) == expected


def test_the_readme_links_every_page():
    linked = {target.partition("#")[0] for target in pages.links(pages.text_of("README.md"))}
    assert set(pages.PAGES) - linked == {"README.md"}


@functools.cache
def help_of(command):
    done = cli(*command.split(), "--help")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", pages.PAGES)
def test_commands_in_running_text_have_their_flags(page):
    for span in pages.code_spans(pages.text_of(page)):
        if named := re.match(r"trainio (cache [a-z]+|[a-z]+) .*--", span):
            known = re.findall(r"--[\w-]+", help_of(named[1]))
            assert set(re.findall(r"--[\w-]+", span)) <= set(known), span


def test_every_format_is_listed_with_its_version():
    rust = r'FORMAT: &\'static str = "([^"]+)";\s+const \w*VERSION: u32 = (\d+);'
    python = r'"format": "(trainio\.[^"]+)", "version": (\d+)'
    in_code = {
        found
        for files, pattern in (("crates/*/src/**/*.rs", rust), ("python/**/*.py", python))
        for file in ROOT.glob(files)
        for found in re.findall(pattern, file.read_text())
    }
    listed = re.findall(r"\| `(trainio\.[\w-]+)` \| (\d+) \|", pages.text_of("docs/formats.md"))
    assert in_code and in_code == set(listed)


def test_each_crate_uses_only_those_below_it_in_the_architecture():
    order = re.findall(
        r"^\| `crates/([\w-]+)` \|", pages.text_of("docs/architecture.md"), re.MULTILINE
    )
    assert sorted(order) == sorted(crate.name for crate in ROOT.glob("crates/*"))
    for line, crate in enumerate(order):
        manifest = tomllib.loads((ROOT / "crates" / crate / "Cargo.toml").read_text())
        used = {name for name in manifest.get("dependencies", ()) if name.startswith("trainio-")}
        assert used <= {f"trainio-{name}" for name in order[line + 1 :]}, crate
