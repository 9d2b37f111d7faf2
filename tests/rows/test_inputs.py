"""Every form of a file gives the clean file's tokens, and damage is named."""

import csv
import gzip
import io
import json
import lzma

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, SMOLLM2, cli, cli_report, hub_folder, oracle
from support.pretraining import (
    UNUSUAL_TEXTS,
    documents_of,
    encoder_of,
    jsonl,
    manual,
    reference_tokenizer,
    text_rows,
)

BOM = "\ufeff".encode()
TEXTS = [*UNUSUAL_TEXTS, *manual()[:200]]
CLEAN, FIRST, SECOND = jsonl(TEXTS), jsonl(TEXTS[:90]), jsonl(TEXTS[90:])


def zstd(content):
    return oracle("zstandard").compress(content)


def parquet(texts, **options):
    table = oracle("pyarrow").table({"id": range(len(texts)), "text": texts})
    oracle("pyarrow.parquet").write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def table(texts, **options):
    writer = csv.writer(file := io.StringIO(), lineterminator="\n", **options)
    writer.writerows([("id", "text"), *enumerate(texts)])
    return file.getvalue().encode()


def expected(texts):
    return [[ids] if ids else [] for ids in map(encoder_of(EXAMPLE_TOKENIZER), texts)]


SAME = {
    "clean.jsonl": lambda: CLEAN,
    "bom.jsonl": lambda: BOM + CLEAN,
    "bom-in-the-middle.jsonl": lambda: BOM + FIRST + BOM + SECOND,
    "joined-with-no-line-end.jsonl": lambda: BOM + FIRST[:-1] + BOM + SECOND,
    "crlf.jsonl": lambda: CLEAN.replace(b"\n", b"\r\n"),
    "blank-lines.jsonl": lambda: b"\n" + CLEAN.replace(b"\n", b"\n \n"),
    "no-last-newline.jsonl": lambda: CLEAN[:-1],
    "utf-16.jsonl": lambda: CLEAN.decode().encode("utf-16"),
    "utf-16-be.jsonl": lambda: (BOM + CLEAN).decode().encode("utf-16-be"),
    "utf-16-joined.jsonl": lambda: b"".join(x.decode().encode("utf-16") for x in (FIRST, SECOND)),
    "escaped.jsonl": lambda: "\n".join(map(json.dumps, text_rows(TEXTS))).encode(),
    "pretty.jsonl": lambda: "\n".join(json.dumps(r, indent=2) for r in text_rows(TEXTS)).encode(),
    "lines.json": lambda: CLEAN,
    "array.json": lambda: json.dumps(text_rows(TEXTS), indent=1).encode(),
    "nan.jsonl": lambda: CLEAN.replace(b'{"text"', b'{"a": NaN, "b": [-Infinity], "text"'),
    "capital-key.jsonl": lambda: CLEAN.replace(b'{"text"', b'{"Text"'),
    "members.jsonl.gz": lambda: gzip.compress(CLEAN[:9999]) + gzip.compress(CLEAN[9999:]),
    "frames.jsonl.zst": lambda: zstd(FIRST) + zstd(SECOND),
    "compressed-unannounced.jsonl": lambda: gzip.compress(CLEAN),
    "web [v2] #1 (copy).JSONL.GZ": lambda: gzip.compress(CLEAN),
    "part-00000": lambda: CLEAN,
    "GROUPS.PARQUET": lambda: parquet(TEXTS, row_group_size=17, compression="zstd"),
    "commas.csv": lambda: table(TEXTS),
    "semicolons.csv": lambda: BOM + table(TEXTS, delimiter=";"),
    "tabs.tsv.gz": lambda: gzip.compress(table(TEXTS, delimiter="\t")),
}

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 9\n" % (b"0" * 64)
DAMAGED = {
    "cut.jsonl.gz": (lambda: gzip.compress(CLEAN)[:-500], "cut off"),
    "no-trailer.jsonl.gz": (lambda: gzip.compress(CLEAN)[:-4], "cut off"),
    "wrong-checksum.jsonl.gz": (lambda: gzip.compress(CLEAN)[:-8] + bytes(8), "damaged"),
    "cut.jsonl.zst": (lambda: zstd(FIRST) + zstd(SECOND)[:-500], "cut off"),
    "cut.parquet": (lambda: parquet(TEXTS)[:-500], "cut off"),
    "cut.jsonl": (lambda: CLEAN[:-10], "cut off: it ends inside its last row"),
    "zeros-at-the-end.jsonl": (lambda: CLEAN + bytes(4096), "cut off"),
    "cut.json": (lambda: json.dumps(text_rows(TEXTS)).encode()[:-1], "cut off"),
    "cut.csv": (lambda: table([*TEXTS, "two\nlines"])[:-4], "cut off"),
    "cut-utf-16.jsonl": (lambda: CLEAN.decode().encode("utf-16")[:-1], "cut off"),
    "pointer.jsonl": (lambda: LFS_POINTER, "Git LFS pointer"),
    "pointer.txt": (lambda: LFS_POINTER, "Git LFS pointer"),
    "pointer.parquet": (lambda: LFS_POINTER, "Git LFS pointer"),
    "page.jsonl": (lambda: b"<!DOCTYPE html><title>Sign in</title>", "HTML page"),
    "other.jsonl.xz": (lambda: lzma.compress(CLEAN), "compressed with xz"),
    "empty.jsonl": (lambda: b"", "no rows"),
}

BAD_ROWS = {
    "lone surrogate `\\\\ud83d`": rb'{"text": "half an emoji \ud83d"}',
    "invalid UTF-8: byte 0xe9": b'{"text": "caf\xe9 au lait"}',
    "no key `text`; found `id`, `body`": b'{"id": 1, "body": "elsewhere"}',
    "`text` is null": b'{"text": null}',
    "a list that holds a number": b'{"text": ["one", 2]}',
    "duplicate key `text`": b'{"text": "this", "text": "or that"}',
    "invalid JSON": b'{"text": "an "unescaped" quote"}',
    "nested deeper": b'{"text": "deep", "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
}


@pytest.mark.parametrize("name", SAME)
def test_each_form_gives_the_clean_tokens(tokenize, name):
    report = tokenize(SAME[name](), name)
    assert documents_of(report.prefixes[0]) == expected(TEXTS)


@pytest.mark.parametrize("on_bad_row", ["error", "skip"])
@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_named_and_leaves_no_output(tokenize, name, on_bad_row):
    content, cause = DAMAGED[name]
    with pytest.raises(trainio.TrainioError, match=f"{name}.*{cause}"):
        tokenize(content(), name, on_bad_row=on_bad_row)


@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_row_stops_the_job_or_is_counted(tokenize, cause):
    content = FIRST + BAD_ROWS[cause] + b"\n" + SECOND
    with pytest.raises(trainio.DataError, match=f"input.jsonl:91: .*{cause}"):
        tokenize(content)

    report = tokenize(content, on_bad_row="skip")
    assert documents_of(report.prefixes[0]) == expected(TEXTS)
    assert report.num_skipped_rows == 1
    assert report.skipped_rows[0]["place"].endswith("input.jsonl:91")


def test_a_lone_surrogate_in_utf_16_spoils_only_its_row(tokenize):
    text = FIRST.decode() + '{"text": "\ud83d"}\n' + SECOND.decode()
    report = tokenize(text.encode("utf-16", "surrogatepass"), on_bad_row="skip")
    assert (documents_of(report.prefixes[0]), report.num_skipped_rows) == (expected(TEXTS), 1)


@pytest.mark.parametrize("on_bad_row", ["error", "skip"])
@pytest.mark.parametrize("name", ["clean.jsonl", "commas.csv", "GROUPS.PARQUET"])
def test_a_key_that_no_row_has_is_an_error(tokenize, name, on_bad_row):
    with pytest.raises(trainio.DataError, match=r"no key `body`; found .*`text`"):
        tokenize(SAME[name](), name, json_keys="body", on_bad_row=on_bad_row)


def test_a_skipped_row_is_missing_from_the_files_of_all_keys(tokenize):
    content = b'{"a": "1", "b": "2"}\n{"a": "lost", "b": 3}\n{"a": "4", "b": "5"}\n'
    report = tokenize(content, json_keys=["a", "b"], on_bad_row="skip")
    assert list(map(documents_of, report.prefixes)) == [expected("14"), expected("25")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_plain_text(tokenize, encoding, line_end):
    text = "One, two.\n  Three\u2028four \n\n\nFive"
    units = {
        "line": ["One, two.", "  Three\u2028four ", "Five"],
        "paragraph": ["One, two.\n  Three\u2028four ", "Five"],
        "file": [text],
    }
    for unit, texts in units.items():
        report = tokenize(text.replace("\n", line_end).encode(encoding), "a.txt", text_rows=unit)
        assert documents_of(report.prefixes[0]) == expected(texts)


@pytest.mark.parametrize("name", ["clean.jsonl", "members.jsonl.gz", "utf-16.jsonl", "commas.csv"])
def test_standard_input(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name]())
    command = ["tokenize", "-", "--tokenizer", EXAMPLE_TOKENIZER, "-o", tmp_path / "out"]
    with (tmp_path / name).open("rb") as file:
        cli_report(*command, stdin=file)
    assert documents_of(tmp_path / "out_text_document") == expected(TEXTS)
    # Nothing can tell that a stream is the same as last time.
    assert "--overwrite" in cli(*command, input=CLEAN.decode()).stderr


def test_folders_globs_and_lists_mix_formats_in_order(tokenize, tmp_path):
    folder = tmp_path / "data [raw]"
    (folder / "b").mkdir(parents=True)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(jsonl(TEXTS[:50])))
    (folder / "b" / "1.parquet").write_bytes(parquet(TEXTS[50:70]))
    (folder / "c.csv").write_bytes(table(TEXTS[70:]))
    (folder / "README.md").write_text("# Not data")

    report = tokenize(folder)
    assert documents_of(report.prefixes[0]) == expected(TEXTS)
    assert "README.md" in report.notes[0]
    report = tokenize([folder / "c.csv", tmp_path / "data*" / "*.gz"])
    assert documents_of(report.prefixes[0]) == expected(TEXTS[70:] + TEXTS[:50])


def test_unknown_tokens_and_dropped_characters_are_counted(tokenize):
    folder = hub_folder("google-bert/bert-base-uncased")
    texts = ["a \U0001f980 b \U0001f980", "soft\u00adhyphen and\x00null", "[UNK] as text"]
    report = tokenize(jsonl(texts), tokenizer=folder)
    unknown = reference_tokenizer(folder).token_to_id("[UNK]")

    assert trainio.TokenFile(report.prefixes[0]).tokens.tolist().count(unknown) == 3
    assert (report.num_unknown_tokens, report.num_dropped_chars) == (2, 2)
    assert "dropped 2 characters" in report.notes[0] and "2 unknown tokens" in report.notes[1]


def test_bytes_that_a_vocabulary_lacks_are_counted(tokenize):
    folder = hub_folder(SMOLLM2)
    report = tokenize(jsonl(["a\x04b", "\x04"]), tokenizer=folder)
    assert encoder_of(folder)("\x04") == []
    assert (report.num_dropped_chars, report.num_empty_documents) == (2, 1)
