"""The pages of packed files and token files say what is in them."""

import re
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, oracle, write_jsonl


def chat(question, answer):
    turns = [("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def bars(page, title):
    """The first and last value, and the count, of each bar of a histogram."""
    tips = [tip.replace(",", "") for tip in page.in_section(title, "rect title")]
    found = [re.match(r"(\d+)(?: to (\d+))?\D*: (\d+)", tip).groups() for tip in tips]
    return [(int(first), int(last or first), int(count)) for first, last, count in found]


def write_foreign_packs(path, lengths, num_packs):
    """Packs as TRL stores them, each with samples of `lengths` and every other token trained."""
    pa, parquet = oracle("pyarrow"), oracle("pyarrow.parquet")
    ids = np.arange(sum(lengths), dtype=np.int32) % 1000 + 100
    columns = {
        "input_ids": ids,
        "labels": np.where(ids % 2, ids, -100).astype(np.int32),
        "seq_lengths": np.array(lengths, np.int32),
    }
    lists = {
        name: pa.ListArray.from_arrays(np.arange(num_packs + 1) * len(row), np.tile(row, num_packs))
        for name, row in columns.items()
    }
    parquet.write_table(pa.table(lists), path)
    return path


def test_packs_are_described_as_pyarrow_and_tokenizers_read_them(view, packs):
    rows = oracle("pyarrow.parquet").read_table(packs).to_pylist()
    tokenizer = oracle("tokenizers").Tokenizer.from_file(str(EXAMPLE_TOKENIZER / "tokenizer.json"))
    lengths = [length for row in rows for length in row["seq_lengths"]]
    num_trained = sum(label != -100 for row in rows for label in row["labels"])

    page = view(packs)
    assert page.figures() == {
        "Samples": "12",
        "Tokens": f"{sum(lengths):,}",
        "Trained": f"{num_trained / sum(lengths):.1%}",
        "Packs": str(len(rows)),
        "Filled": f"{sum(lengths) / 256 / len(rows):.1%}",
        "Left out": "0",
    }
    histogram = bars(page, "Sample lengths")
    assert sum(count for *_, count in histogram) == 12
    for first, last, count in histogram:
        assert count == sum(first <= length <= last for length in lengths)
    assert sum(count for *_, count in bars(page, "Trained share")) == 12
    fills = {name: int(count) for name, count, _ in page.rows("Pack fill")}
    assert fills["Full"] == sum(len(row["labels"]) == 256 for row in rows)
    assert fills["Under 50%"] == sum(len(row["labels"]) < 128 for row in rows)

    marked = "Array.from(node.querySelectorAll('mark'), (mark) => mark.textContent).join('')"
    samples = list(
        zip(page.each("h3"), page.each(".text"), page.each(".text", marked), strict=True)
    )
    assert len(samples) >= 8
    for title, text, trained in samples:
        pack, sample = map(int, re.match(r"Pack (\d+), sample (\d+)", title).groups())
        edges = np.cumsum([0, *rows[pack]["seq_lengths"]])
        ids, labels = (
            rows[pack][key][edges[sample] : edges[sample + 1]] for key in ("input_ids", "labels")
        )
        assert text == tokenizer.decode(ids, skip_special_tokens=False)
        assert trained == tokenizer.decode([it for it in labels if it != -100], False)
        assert ("longest" in title) == (len(ids) == max(lengths))


@pytest.mark.parametrize(
    ("overflow", "counts"),
    [("truncate", [3, 0, 0, 1, 1]), ("drop", [0, 0, 3, 0, 1]), ("split", [0, 3, 0, 1, 1])],
)
def test_each_loss_is_counted_under_its_cause(view, tmp_path, overflow, counts):
    # The long question fills a whole part, which leaves that part with nothing to train on.
    rows = [chat("Hi", "Hello"), *[chat("Hi", "a " * 100)] * 2, chat("a " * 80, "b"), {"x": 1}]
    source, output = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "train.npy"
    options = {"pack_size": 64, "overflow": overflow, "on_bad_row": "skip"}
    report = trainio.pack([source], output, tokenizer=EXAMPLE_TOKENIZER, **options)

    page = view(output)
    assert [int(count) for *_, count in page.rows("Cut or dropped")] == counts
    assert f"Lost: {report.num_lost_tokens} token" in page.in_section("Cut or dropped", "p")[0]


def test_a_job_counts_once_over_its_files_and_padding_fills_nothing(view, tmp_path):
    def pack(name, **options):
        options |= {"pack_size": 128, "overflow": "drop", "pad_multiple": 16}
        output = tmp_path / f"{name}.parquet"
        return trainio.pack([EXAMPLE_CHATS], output, tokenizer=EXAMPLE_TOKENIZER, **options)

    first = pack("a", valid_fraction=0.5, valid_output=tmp_path / "b.parquet")
    for name, totals in [("a", first), ("b", first.valid)]:
        assert view(tmp_path / f"{name}.parquet").figures()["Filled"] == f"{totals.fill:.1%}"
    assert (first.num_dropped, pack("c", seed=1).num_dropped) == (1, 1)
    assert view(tmp_path / "*.parquet").figures()["Left out"] == "2"


def test_padding_is_in_no_share(view, tmp_path):
    def pack(name, **options):
        options |= {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 512}
        return trainio.pack([EXAMPLE_CHATS], tmp_path / name, **options)

    plain, padded = pack("plain.parquet"), pack("padded.parquet", pad_multiple=128)
    assert bars(view(padded.output), "Trained share") == bars(view(plain.output), "Trained share")
    text = str(trainio.inspect(padded.output))
    assert f"({plain.num_trained_tokens / plain.num_tokens:.2%})" in text
    assert f"({padded.fill:.2%} filled)" in text


def test_fragments_are_not_counted_against_rows_nor_packs_against_another_size(view, tmp_path):
    source = write_jsonl(tmp_path / "rows.jsonl", [chat("a " * 300, "b")])
    options = {"tokenizer": EXAMPLE_TOKENIZER, "overflow": "split"}
    assert trainio.pack(source, tmp_path / "a.npy", pack_size=32, **options).num_dropped > 1
    assert "rows or fragments, from 1 row" in view(tmp_path / "a.npy").each("body")[0]
    trainio.pack(source, tmp_path / "b.npy", pack_size=64, **options)
    assert "differ in pack size" in view(tmp_path / "*.npy").in_section("Pack fill", "p")[0]


def test_foreign_ids_are_checked_against_the_given_tokenizer(view, tmp_path):
    arrow = oracle("pyarrow")
    row = {"input_ids": [5, 70_000], "labels": [-100, 70_000], "seq_lengths": [2]}
    oracle("pyarrow.parquet").write_table(arrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    page = view(tmp_path / "a.parquet", tokenizer=EXAMPLE_TOKENIZER)
    assert "The id 70000 is outside the vocabulary" in page.each(".alert")[0]
    assert page.each(".gap") == ["no text for 1 id"]


def test_a_cut_sample_shows_no_broken_character(view, tokenized):
    for start in ("", "a", "a b"):
        page = view(tokenized(f"text{len(start)}", [start + "テ" * 400 + start]))
        assert page.each(".gap") and "\ufffd" not in page.each(".text")[0]


def test_a_million_samples_give_a_small_page(view, tmp_path):
    page = view(write_foreign_packs(tmp_path / "big.parquet", [2] * 999 + [4], 1000))
    assert page.figures()["Samples"] == "1,000,000"
    assert bars(page, "Sample lengths") == [(2, 2, 999_000), (4, 4, 1000)]
    assert (tmp_path / "page.html").stat().st_size < 30_000
    assert page.evaluate("document.querySelectorAll('*').length") < 1000
    assert "Ids are shown" in page.each(".alert")[0]


def test_a_long_sample_keeps_its_two_ends(view, tmp_path):
    path = write_foreign_packs(tmp_path / "long.parquet", [200_000], 1)
    page = view(path)
    assert page.each(".gap") == ["199,200 tokens not shown"]
    [text] = page.each(".text")
    assert text.startswith("100 101 ") and text.endswith(" 1098 1099 ")
    assert (tmp_path / "page.html").stat().st_size < 40_000
    assert not view(path, tokenizer=EXAMPLE_TOKENIZER).each(".text")[0].startswith("100 101 ")


def test_a_sample_of_few_tokens_and_much_text_is_cut(view, tmp_path):
    tokenizer = oracle("tokenizers").Tokenizer.from_file(str(EXAMPLE_TOKENIZER / "tokenizer.json"))
    tokenizer.add_tokens(["x" * 100])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    rows = write_jsonl(tmp_path / "a.jsonl", [{"text": "x" * 20_000}])
    [prefix] = trainio.tokenize(
        rows, tmp_path / "a", tokenizer=tmp_path / "tokenizer.json"
    ).prefixes
    page = view(prefix)
    assert page.each(".text")[0] == "x" * 12_000 + "more text not shown"


def test_a_token_file(view, tokenized):
    texts = ["One sentence. And then another.", "", "Alone."]
    page = view(tokenized("web", texts, split_sentences=True))
    assert [page.figures()[label] for label in ("Documents", "Sequences")] == ["3", "3"]
    assert [text.replace(" ", "") for text in page.each(".text")] == [
        text.replace(" ", "") for text in texts
    ]
    assert bars(page, "Document lengths")[0] == (0, 0, 1)
    assert sum(count for *_, count in bars(page, "Sequence lengths")) == 3
    assert page.rows("Empty or lost")[0] == ["Documents with no token", "1"]


def test_a_cut_off_token_file_shows_its_fault_and_what_is_left(view, tokenized):
    prefix = tokenized("web", ["first", "second " * 50])
    tokens = Path(f"{prefix}.bin")
    tokens.write_bytes(tokens.read_bytes()[:40])
    page = view(prefix)
    assert "web_text_document.bin" in page.each(".fault")[0]
    assert page.each("h3", "node.firstChild.textContent") == ["Document 0 "]
