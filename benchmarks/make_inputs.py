"""Writes the benchmarks' inputs that a folder lacks, from the text in Debian's packages."""

import argparse
import gzip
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

ENGLISH = {
    "linux-doc-6.1": "**/*.rst.txt",
    "python3.11-doc": "**/*.rst.txt",
    "dict-gcide": "**/*.dict.dz",
}
CHINESE = {"manpages-zh": "**/zh_CN/**/*.gz", "fortunes-zh": "**/fortunes/chinese"}
DOCUMENT_CHARS = 5_000
NUM_CHATS = 50_000


@contextmanager
def unpacked(package: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        fetched = subprocess.run(["apt-get", "download", package], cwd=name, capture_output=True)
        if fetched.returncode != 0:
            sys.exit(f"cannot download `{package}`: run `apt-get update`, on Debian 12")
        subprocess.run(["dpkg-deb", "--extract", *Path(name).glob("*.deb"), name], check=True)
        yield Path(name)


def documents(packages: Mapping[str, str]) -> list[dict[str, str]]:
    """Runs of whole lines, shuffled so that any prefix of the file is a fair sample of it."""
    rows = []
    for package, pattern in packages.items():
        with unpacked(package) as root:
            for file in sorted(it for it in root.glob(pattern) if not it.is_symlink()):
                opener = gzip.open if file.suffix in (".gz", ".dz") else open
                with opener(file, "rt", encoding="utf-8", errors="replace") as text:
                    while lines := text.readlines(DOCUMENT_CHARS):
                        rows.append({"text": "".join(lines)})
    random.Random(0).shuffle(rows)
    return rows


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
        "corpus.jsonl": lambda: documents(ENGLISH),
        "chinese.jsonl": lambda: documents(CHINESE),
        "chats.jsonl": lambda: islice(chats(folder / "corpus.jsonl"), NUM_CHATS),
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
