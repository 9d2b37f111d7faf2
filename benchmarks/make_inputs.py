"""Writes the benchmarks' inputs that a folder lacks, from the text in Debian's packages."""

import argparse
import gzip
import io
import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

ENGLISH = {
    "linux-doc-6.1": "**/*.rst.txt",
    "python3.11-doc": "**/*.rst.txt",
    "dict-gcide": "**/*.dict.dz",
}
CHINESE = {"manpages-zh": "**/zh_CN/**/*.gz", "fortunes-zh": "**/fortunes/chinese"}
MANUALS = "usr/share/man/**/*.gz"
CODE = {"golang-1.19-src": "**/*.go", "libpython3.11-stdlib": "**/*.py"}
EUROPEAN = {f"manpages-{language}": MANUALS for language in ["de", "es", "fr", "pl"]}
CYRILLIC = {f"manpages-{language}": MANUALS for language in ["ru", "ru-dev", "sr", "uk"]}
CJK = {f"manpages-{language}": MANUALS for language in ["ja", "ja-dev", "zh"]} | {
    "fortunes-zh": "**/fortunes/chinese"
}
DOCUMENT_CHARS = 5_000
ENTRIES_CHARS = 4_000
MAX_FILE_CHARS = 200_000
NUM_CHATS = 50_000


@contextmanager
def unpacked(package: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        fetched = subprocess.run(["apt-get", "download", package], cwd=name, capture_output=True)
        if fetched.returncode != 0:
            sys.exit(f"cannot download `{package}`: run `apt-get update`, on Debian 12")
        subprocess.run(["dpkg-deb", "--extract", *Path(name).glob("*.deb"), name], check=True)
        yield Path(name)


def opened(packages: Mapping[str, str]) -> Iterator[tuple[str, IO[str]]]:
    """The suffix and the text of each file that matches its package's pattern."""
    for package, pattern in packages.items():
        with unpacked(package) as root:
            for file in sorted(it for it in root.glob(pattern) if it.is_file()):
                if file.is_symlink():
                    continue
                opener = gzip.open if file.suffix in (".gz", ".dz") else open
                with opener(file, "rt", encoding="utf-8", errors="replace") as text:
                    yield file.suffix, text


def shuffled(texts: Iterable[str]) -> list[dict[str, str]]:
    """Rows in an order that makes any prefix of the file a fair sample of it."""
    rows = [{"text": text} for text in texts]
    random.Random(0).shuffle(rows)
    return rows


def runs_of_lines(packages: Mapping[str, str]) -> Iterator[str]:
    for _, text in opened(packages):
        while lines := text.readlines(DOCUMENT_CHARS):
            yield "".join(lines)


def distinct_files(packages: Mapping[str, str]) -> list[str]:
    """The start of each file. Manual pages lose their lines of markup, which are ASCII."""
    texts = {
        "".join(line for line in text if suffix != ".gz" or line[0] != ".").strip()[:MAX_FILE_CHARS]
        for suffix, text in opened(packages)
    }
    return sorted(texts - {""})


def pages_and_entries() -> Iterator[str]:
    """Whole pages of the manuals, and runs of the dictionary's entries, each on one line."""
    for suffix, text in opened(ENGLISH):
        if suffix == ".dz":
            entries = (" ".join(entry.split()) for entry in text.read().split("\n\n"))
            unwrapped = io.StringIO("\n".join(entries))
            while lines := unwrapped.readlines(ENTRIES_CHARS):
                yield "".join(lines).removesuffix("\n")
        elif (page := text.read()).strip():
            yield page


def chats(corpus: Path) -> Iterator[dict[str, object]]:
    """Questions and answers of varied length. No stretch of the corpus is used twice."""
    draw = random.Random(0).randint
    for line in corpus.read_bytes().splitlines():
        rest = json.loads(line)["text"]
        while len(rest) > (end := (middle := draw(80, 280)) + draw(100, 420)):
            turns = {"user": rest[:middle], "assistant": rest[middle:end]}
            if all(map(str.strip, turns.values())):
                yield {"messages": [{"role": by, "content": it} for by, it in turns.items()]}
            rest = rest[end:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    makers: dict[str, Callable[[], Iterable[object]]] = {
        "corpus.jsonl": lambda: shuffled(runs_of_lines(ENGLISH)),
        "chinese.jsonl": lambda: shuffled(runs_of_lines(CHINESE)),
        "chats.jsonl": lambda: islice(chats(folder / "corpus.jsonl"), NUM_CHATS),
        "english.jsonl": lambda: shuffled(pages_and_entries()),
        "code.jsonl": lambda: shuffled(distinct_files(CODE)),
        "european.jsonl": lambda: shuffled(distinct_files(EUROPEAN)),
        "cyrillic.jsonl": lambda: shuffled(distinct_files(CYRILLIC)),
        "cjk.jsonl": lambda: shuffled(distinct_files(CJK)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in makers.items():
        if (folder / name).exists():
            continue
        if not shutil.which("apt-get"):
            sys.exit(f"`{folder / name}` is made with `apt-get`; here, put your own in its place")
        partial = folder / f"{name}.partial"
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows())
        partial.rename(folder / name)


if __name__ == "__main__":
    main()
