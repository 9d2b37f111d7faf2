"""Input and options that could pass for something else."""

import json

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, hub_folder


def test_prose_in_a_text_file_is_no_table(tokenize):
    assert tokenize(b"audio, text, video\nred, green, blue\na, b, c\n", "a.txt").num_documents == 3
    rows = b'Use this:\n{"text": "a"}\n{"text": "b"}\nDone\n'
    assert tokenize(rows, "b.txt", text_rows="file").num_documents == 1
    assert "not as plain text" in tokenize(b"id,text\n1,a\n2,b\n", "c.txt").notes[0]


def test_a_quotation_does_not_fuse_rows(tokenize):
    with pytest.raises(trainio.DataError, match="each look like a whole row"):
        tokenize(b'id\ttext\n1\t"It was late.\n2\tA middle row.\n3\tThe end."\n', "a.tsv")
    assert tokenize(b'id\ttext\n1\t"Two\nlines"\n2\tOne\n', "b.tsv").num_documents == 2


@pytest.mark.parametrize("num_lines", [0, 20_000])
def test_merges_that_are_cut_off(num_lines):
    gpt2 = hub_folder("openai-community/gpt2")
    merges = b"".join((gpt2 / "merges.txt").read_bytes().splitlines(keepends=True)[:num_lines])
    files = {"vocab.json": (gpt2 / "vocab.json").read_bytes(), "merges.txt": merges}
    with pytest.raises(trainio.DataError, match="merges are cut off"):
        trainio.Tokenizer("gpt2", files)


def test_an_added_token_that_is_normalized_to_nothing():
    file = json.loads((EXAMPLE_TOKENIZER / "tokenizer.json").read_bytes())
    file["normalizer"] = {"type": "Strip", "strip_left": False, "strip_right": True}
    file["added_tokens"].append(file["added_tokens"][0] | {"content": "\n", "normalized": True})
    with pytest.raises(trainio.UnsupportedError, match="normalized to nothing"):
        trainio.Tokenizer("odd", {"tokenizer.json": json.dumps(file).encode()})


def test_special_tokens_that_are_missing_or_doubled_are_noted(tokenize):
    t5, options = hub_folder("google-t5/t5-small"), {"add_special_tokens": True, "append_eod": True}
    assert "two EODs" in tokenize(b'{"text": "a"}', tokenizer=t5, **options).notes[0]
    notes = tokenize(b'{"text": "a"}', tokenizer=t5 / "spiece.model", **options).notes
    assert "no special tokens were added" in notes[0]


def test_a_folder_is_no_prefix(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(trainio.UsageError, match="names a folder"):
        trainio.tokenize(tmp_path / "a.txt", f"{tmp_path}/", tokenizer=EXAMPLE_TOKENIZER)


def test_special_tokens_in_the_text_are_counted(tokenize):
    options = {"add_special_tokens": True, "append_eod": True, "on_bad_row": "skip"}
    rows = [{"text": ["a </s> b", "<pad><extra_id_0>"]}, {"text": "\U0001f980 is unknown"}]
    rows += [{"text": ["</s>", 1]}]
    content = "\n".join(map(json.dumps, rows)).encode()
    report = tokenize(content, tokenizer=hub_folder("google-t5/t5-small"), **options)
    assert (report.num_special_tokens_in_text, report.num_unknown_tokens) == (3, 1)
    assert "spells out 3 special tokens" in report.notes[-1]
    assert tokenize(b'{"text": "a"}', append_eod=True).num_special_tokens_in_text == 0


@pytest.mark.parametrize(
    "arguments", [["{}"], ["pack", "--{}"], ["tokenize", "--shard", "{}"], ["pack", "--turns={}"]]
)
def test_a_usage_error_escapes_the_arguments_that_it_quotes(arguments):
    done = cli(*(it.format("a\u202e\r\x1b[2J\x9b\x07b") for it in arguments))
    assert done.returncode == 2 and "a\\u{202e}\\r" in done.stderr
    assert done.stderr.replace("\n", "").isprintable()
