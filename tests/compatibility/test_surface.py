"""No public name, flag or key disappears. `surface.py` says how to add new ones."""

import shutil

import pytest
from compatibility import surface

from support import ROOT, cli

# Megatron's flags, which `tokenize` takes and its help leaves out.
UNLISTED = """
    --json-key=a --vocab=a --tiktoken-special-tokens=a --keep-sequential-samples --legacy-tokenizer
    --tokenizer-hf-no-include-special-tokens --tokenizer-metadata=a --keep-newlines
    --tokenizer-hf-use-fast --tokenizer-hf-no-use-fast --tokenizer-sentencepiece-legacy
    --trust-remote-code --no-pad-vocab-size --log-interval=1 --chunk-size=1 --dataset-impl=a
    --make-vocab-size-divisible-by=1 --null-tokenizer-pad-id=1 --padded-vocab-size=1
    --vocab-extra-ids=1
"""


@pytest.mark.parametrize("snapshot", surface.TABLES)
def test_nothing_has_disappeared(snapshot):
    earlier = surface.read(snapshot)
    now = surface.TABLES[snapshot]()
    assert earlier and surface.lost(earlier, now) == {}
    assert now.keys() <= earlier.keys(), "add the new names: python -m compatibility.surface"


def test_the_unlisted_flags_are_still_taken():
    done = cli("tokenize", *UNLISTED.split(), "--help")
    assert done.returncode == 0, done.stderr
    assert cli("tokenize", "--no-such-flag", "--help").returncode == 2


def test_every_command_has_its_report_in_the_snapshot():
    commands = {name.removeprefix("trainio").strip() for name in surface.read("flags")}
    reported = {name.partition(" (")[0] for name in surface.read("reports")}
    assert commands - reported <= {"", "cache", "completions"}


def test_a_loss_is_noticed_and_an_addition_is_not(tmp_path):
    package = tmp_path / "trainio"
    shutil.copytree(ROOT / "python/trainio", package, ignore=shutil.ignore_patterns("*.so"))
    edits = {
        "_pack.py": ("    seed: int = 0,", "    seed: int,\n    new: int = 0,"),
        "_datasets.py": ("def origin(", "def source("),
    }
    for name, edit in edits.items():
        (package / name).write_text((package / name).read_text().replace(*edit))
    assert surface.lost(surface.read("python"), surface.python_names(tmp_path)) == {
        "trainio.pack": {"seed?"},
        "trainio.Dataset.origin": {"0:index", "index="},
    }
