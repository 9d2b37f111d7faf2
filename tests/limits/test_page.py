import re

from limits import test_checkpoints, test_datasets, test_mixes, test_rows  # noqa: F401
from limits.capped import TRIED, Cap

from support import ROOT


def test_every_limit_on_the_page_is_tried():
    page = (ROOT / "docs/limits.md").read_text().partition("## Fuzzing")[0]
    assert set(re.findall(r"^\| (.+?) \|", page, re.MULTILINE)) - {"What"} == TRIED


def test_the_caps_stop_a_process():
    assert "MemoryError" in Cap().run("bytearray(400 << 20)").stderr
    assert Cap(cpu_seconds=1).run("all(iter(lambda: 1, 0))").returncode < 0
