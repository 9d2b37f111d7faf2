"""How far `--split-sentences` agrees with Punkt and pySBD on where sentences end.

Punkt needs its model: `python -m nltk.downloader punkt_tab`, or `NLTK_DATA`.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from itertools import accumulate, combinations
from pathlib import Path

import trainio
from harness import ROOT, print_table

# It is byte-level, so its ids give the text back exactly.
TOKENIZER = ROOT / "examples" / "tokenizer"
PUNKT_LANGUAGES = {"en": "english", "de": "german", "es": "spanish", "fr": "french"}

Splitter = Callable[[str], list[str]]


def our_sentences(file: str, key: str, lang: str, max_chars: int) -> Iterator[list[str]]:
    decode = trainio.Tokenizer.load(TOKENIZER).decode
    with tempfile.TemporaryDirectory() as folder:
        report = trainio.tokenize(
            file,
            Path(folder) / "out",
            tokenizer=TOKENIZER,
            json_keys=key,
            split_sentences=True,
            lang=lang,
        )
        tokens = trainio.TokenFile(report.prefixes[0])
        for document in range(tokens.num_documents):
            start, end = tokens.document_indices[document : document + 2]
            sentences = [decode(tokens[sequence].tolist()) for sequence in range(start, end)]
            yield sentences
            max_chars -= sum(map(len, sentences))
            if max_chars <= 0:
                break


def peers(lang: str) -> dict[str, Splitter]:
    found: dict[str, Splitter] = {}
    try:
        punkt = import_module("nltk.tokenize").PunktTokenizer(PUNKT_LANGUAGES[lang])
        found["Punkt"] = punkt.tokenize
    except LookupError:
        print(f"Punkt is left out: it has no model for `{lang}` here", file=sys.stderr)
    return found | {"pySBD": import_module("pysbd").Segmenter(language=lang, clean=False).segment}


def cuts(documents: Iterable[list[str]]) -> set[tuple[int, int]]:
    """The places inside documents, counted without white space, which splitters treat variously."""
    found = set()
    for number, sentences in enumerate(documents):
        ends = list(accumulate(len("".join(sentence.split())) for sentence in sentences))
        found |= {(number, end) for end in ends if 0 < end < ends[-1]}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text",
        nargs=3,
        action="append",
        required=True,
        metavar=("FILE", "KEY", "LANG"),
        help="an input, the key of its text and a two-letter language; may be repeated",
    )
    parser.add_argument("--max-chars", type=int, default=400_000, help="how much of each to use")
    args = parser.parse_args()

    rows = []
    for file, key, lang in args.text:
        ours = list(our_sentences(file, key, lang, args.max_chars))
        texts = ["".join(sentences) for sentences in ours]
        found = {"trainio": cuts(ours)}
        found |= {name: cuts(map(split, texts)) for name, split in peers(lang).items()}
        for (a, first), (b, second) in combinations(found.items(), 2):
            counts = [len(first), len(second), len(first & second)]
            agreement = f"{2 * counts[2] / max(counts[0] + counts[1], 1):.1%}"
            rows.append([Path(file).name, a, b, *(f"{count:,}" for count in counts), agreement])
    method = (
        f"Cuts inside the documents of the first {args.max_chars:,} characters. Agreement is F1: "
        "twice the shared cuts over the sum of both sides' cuts. Neither side is the truth."
    )
    header = ["Text", "A", "B", "Cuts by A", "Cuts by B", "Shared", "Agreement"]
    print_table("Sentence ends", method, header, rows)


if __name__ == "__main__":
    main()
