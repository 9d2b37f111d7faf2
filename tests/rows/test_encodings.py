"""A byte-order mark, else `encoding`, else UTF-8. Nothing is guessed, and nothing is replaced."""

import gzip
import io

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, oracle
from support.pretraining import documents_of, encoder_of, jsonl, pair

TEXTS = {
    "windows-1252": "A café serves “coffee” for 3 €",
    "shift_jis": "表示できるソフト",  # Two of its characters end in the byte of a backslash.
    "gb18030": "上海的天气 😀",
    "euc-kr": "안녕하세요",
    "koi8-r": "Привет",
    "utf-16le": "Привет",
    "utf-16be": "上海",
}
FORMS = {
    "a.txt": lambda texts: "".join(f"{text}\n" for text in texts),
    "a.csv": lambda texts: "id,text\r\n" + "".join(f"1,{text}\r\n" for text in texts),
    "a.jsonl": lambda texts: jsonl(texts).decode(),
    "a.json": lambda texts: "[" + ",".join(jsonl(texts).decode().splitlines()) + "]",
}


def expected(texts):
    return [[ids] for ids in map(encoder_of(EXAMPLE_TOKENIZER), texts)]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", TEXTS)
def test_another_encoding_is_read_only_when_named(tokenize, encoding, name):
    texts = [f"{TEXTS[encoding]} {number}" for number in range(3000)]
    content = FORMS[name](texts).encode(encoding)
    with pytest.raises(trainio.TrainioError, match="`encoding"):
        tokenize(content, name)
    for stored in (content, gzip.compress(content)):
        report = tokenize(stored, name, encoding=encoding)
        assert documents_of(report.prefixes[0]) == expected(texts)


@pytest.mark.parametrize("options", [{}, {"input_format": "text"}, {"text_rows": "file"}])
@pytest.mark.parametrize("text", ["One\nTwo\n", "Привет\nмир", "上海\n北京\n", '{"text": "a"}'])
@pytest.mark.parametrize("encoding", ["utf-16le", "utf-16be", "utf-32le"])
def test_utf_16_without_a_mark_cannot_be_skipped_into_garbage(tokenize, encoding, text, options):
    for wrong in (None, "windows-1252"):
        with pytest.raises(trainio.UnsupportedError, match='encoding="utf-16le"'):
            tokenize(text.encode(encoding), "a.txt", on_bad_row="skip", encoding=wrong, **options)


def test_utf_8_with_a_stray_nul_is_read_when_named(tokenize):
    report = tokenize(b"one\0two\n", "a.txt", encoding="utf-8")
    assert documents_of(report.prefixes[0]) == expected(["one\0two"])
    with pytest.raises(trainio.UnsupportedError, match="NUL"):
        tokenize("one".encode("utf-16le"), "a.txt", encoding="utf-8")


@pytest.mark.parametrize(("name", "text"), [("a.txt", "café"), ("a.csv", "id,text\n1,café")])
def test_an_accent_as_the_last_byte_names_the_flag(tokenize, name, text):
    with pytest.raises(trainio.DataError, match="`encoding"):
        tokenize(text.encode("latin1"), name)


def test_a_mark_wins_and_parquet_is_left_alone(tokenize):
    table = oracle("pyarrow").table({"text": ["café"]})
    oracle("pyarrow.parquet").write_table(table, parquet := io.BytesIO())
    for content in ("café".encode("utf-8-sig"), "café".encode("utf-16"), parquet.getvalue()):
        report = tokenize(content, "a", encoding="shift_jis")
        assert documents_of(report.prefixes[0]) == expected(["café"])


@pytest.mark.parametrize("name", FORMS)
def test_undecodable_bytes_make_a_bad_row(tokenize, name):
    content = FORMS[name](["一", "a@ b", "二"]).encode("shift_jis").replace(b"a@", b"a\x81")
    with pytest.raises(trainio.DataError, match=r"(?s)invalid Shift_JIS after `.*a`.*`encoding"):
        tokenize(content, name, encoding="sjis")
    report = tokenize(content, name, encoding="sjis", on_bad_row="skip")
    assert (documents_of(report.prefixes[0]), report.num_skipped_rows) == (expected("一二"), 1)


@pytest.mark.parametrize(
    "label", ["latin-1", "utf_8", "utf-8-sig", "utf_16_le", "cp932", "cp949", "euc_kr", "mac_roman"]
)
def test_the_names_that_python_has(tokenize, label):
    text = "café 日本 안녕".encode(label, "ignore").decode(label)
    report = tokenize(text.encode(label), "a.txt", encoding=label)
    assert documents_of(report.prefixes[0]) == expected([text])


@pytest.mark.parametrize("content", ["text\na\ud800b\n", "id,te\ud800xt\n1,a\n"])
def test_a_damaged_file_with_a_mark_is_not_told_to_name_its_encoding(tokenize, content):
    with pytest.raises(trainio.DataError, match="invalid UTF") as caught:
        tokenize(content.encode("utf-16", "surrogatepass"), "a.csv")
    assert "byte-order mark" in caught.value.hint and "`encoding" not in caught.value.hint


@pytest.mark.parametrize("label", ["ansi", "", "iso-2022-kr"])
def test_an_unknown_label(tokenize, label):
    with pytest.raises(trainio.UsageError, match="names no encoding"):
        tokenize(b"a", "a.txt", encoding=label)


def test_shards_add_up_and_the_encoding_is_part_of_the_job(tokenize, tmp_path):
    files = [tmp_path / f"{number}.txt" for number in range(3)]
    for file in files:
        file.write_text("".join(f"é {file.name} {line}\n" for line in range(3000)), "latin1")
    whole = tokenize(files, encoding="latin1").prefixes[0]
    shards = [tokenize(files, encoding="cp1252", shard=(it, 2)).prefixes[0] for it in (0, 1)]
    trainio.merge(shards, tmp_path / "merged")
    assert pair(tmp_path / "merged") == pair(whole)

    other = tokenize(files, encoding="koi8-r", shard=(1, 2)).prefixes[0]
    with pytest.raises(trainio.DataError, match="`encoding` changed"):
        trainio.merge([shards[0], other], tmp_path / "mixed")
    again = ["tokenize", *files, "--tokenizer", EXAMPLE_TOKENIZER, "--encoding", "koi8-r"]
    assert "`encoding` changed" in cli(*again, "-o", whole.removesuffix("_text_document")).stderr
