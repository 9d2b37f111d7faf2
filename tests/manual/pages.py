"""The manual as data: its pages, and their code blocks, headings and links."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass, replace

from support import ROOT

PAGES = sorted(
    str(page.relative_to(ROOT))
    for pattern in ("README.md", "docs/**/*.md", "examples/**/*.md")
    for page in ROOT.glob(pattern)
)
_FENCE = re.compile(r"^( *)(`{3,}|~{3,})(.*)\n((?:.*\n)*?)\1\2$", re.MULTILINE)
_CODE_SPAN = re.compile(r"(`+)(.+?)\1", re.DOTALL)


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    code: str
    output: str = ""

    def __str__(self):
        return f"{self.page}:{self.line}"


def text_of(page):
    return (ROOT / page).read_text()


def blocks_in(page, text=None):
    """A `text` block is no code. Right below code, it shows lines that the code prints."""
    text = text_of(page) if text is None else text
    blocks, end_of_code = [], None
    for fence in _FENCE.finditer(text):
        language, code = fence[3].strip(), textwrap.dedent(fence[4])
        if language != "text":
            blocks.append(Block(page, text.count("\n", 0, fence.start(4)) + 1, language, code))
            end_of_code = fence.end()
        elif end_of_code and not text[end_of_code : fence.start()].strip():
            blocks[-1] = replace(blocks[-1], output=code)
    return blocks


def prose(text):
    return _FENCE.sub("", text)


def code_spans(text):
    return [" ".join(span[2].split()) for span in _CODE_SPAN.finditer(prose(text))]


def anchors(text):
    """As GitHub makes them from headings."""
    found, seen = set(), Counter()
    for heading in re.findall(r"^#+ (.*)", prose(text), re.MULTILINE):
        name = re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        found.add(f"{name}-{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return found


def links(text):
    """The targets that are in this repository."""
    text = _CODE_SPAN.sub("code", prose(text))
    found = re.findall(r'\]\(([^)\s]+)\)|\b(?:src|srcset|href)="([^"]+)"', text)
    return [target for target in map("".join, found) if "://" not in target]


def broken_links(page, text):
    def is_sound(target):
        name, _, anchor = target.partition("#")
        file = (ROOT / page).parent / name
        if name and not file.exists():
            return False
        return not anchor or anchor in anchors(file.read_text() if name else text)

    return [target for target in links(text) if not is_sound(target)]
