"""An option has one name, which the command spells as a flag and Python as a keyword."""

import inspect

import pytest
from compatibility.surface import flags

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, cli, write_jsonl

# These name the place to run, or are other names that Megatron's script has for a flag.
ONLY_FLAGS = {"help", "json", "ray", "input", "output_prefix", "partitions", "tokenizer_model"}
ONLY_FLAGS |= {"vocab_file", "tokenizer_hf_include_special_tokens"}
USUAL = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 512}


@pytest.mark.parametrize("verb", ["pack", "tokenize", "merge"])
def test_every_flag_is_a_keyword(verb):
    listed = flags(verb)[f"trainio {verb}"]
    names = {it[2:].replace("-", "_") for it in listed if it.startswith("--") and "=" not in it}
    function = getattr(trainio, verb)
    keywords = set(inspect.signature(function).parameters) - {"inputs", "backend"}
    if "tokenizer_options" in keywords:
        keywords.remove("tokenizer_options")
        keywords |= {name for name in names if f"`{name}`" in function.__doc__}
    assert names - ONLY_FLAGS == keywords


def test_each_front_end_spells_an_option_its_own_way(tmp_path):
    (output := tmp_path / "out.npy").write_text("not packs")
    with pytest.raises(trainio.ExistsError) as raised:
        trainio.pack(EXAMPLE_CHATS, output, **USUAL)
    assert "`overwrite=True`" in raised.value.hint
    usual = ["--tokenizer", EXAMPLE_TOKENIZER, "--pack-size", 512]
    assert "`--overwrite`" in cli("pack", EXAMPLE_CHATS, *usual, "-o", output).stderr


@pytest.mark.parametrize(
    ("row", "options", "spelled"),
    [
        ({"text": "a b c d e f"}, {"max_length": 2}, ["`max_length`", '`overflow="truncate"`']),
        ({"unknown": 1}, {}, ['`columns={"user": "title", "assistant": "body"}`']),
        ({"text": "a", "system prompt": "b"}, {}, ['`ignore_columns="system prompt"`']),
        ({"messages": [1]}, {}, ['`on_bad_row="skip"`']),
        ({"text": "a"}, {"shape": "nemo_chat"}, ['`dataset_kwargs={"chat": True}`']),
    ],
)
def test_values_are_spelled_as_python(tmp_path, row, options, spelled):
    source = write_jsonl(tmp_path / "rows.jsonl", [row])
    with pytest.raises(trainio.TrainioError) as raised:
        trainio.pack(source, tmp_path / "out.npy", **USUAL | options)
    assert all(text in str(raised.value) for text in spelled), str(raised.value)
    assert "--" not in str(raised.value).replace(str(tmp_path), "")


def test_a_name_that_only_looks_like_a_flag_stays_as_it_is(tmp_path):
    with pytest.raises(trainio.NotFoundError, match="`--no-such-file`"):
        trainio.pack("--no-such-file", tmp_path / "out.npy", **USUAL)


def test_a_hint_quotes_a_column_for_the_shell(tmp_path):
    source = write_jsonl(tmp_path / "rows.jsonl", [{"text": "a", "system prompt": "b"}])
    usual = ["--tokenizer", EXAMPLE_TOKENIZER, "--pack-size", 512, "-o", tmp_path / "a.npy"]
    assert "`--ignore-columns 'system prompt'`" in cli("pack", source, *usual).stderr


def test_a_missing_output_or_tokenizer_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write_jsonl(tmp_path / "rows.jsonl", [{"text": "a"}])
    trainio.tokenize(source, "a", tokenizer=EXAMPLE_TOKENIZER)
    before = set(tmp_path.iterdir())
    for call, cause in [
        (lambda: trainio.pack(source, None, **USUAL), "no output"),
        (lambda: trainio.tokenize(source, None, tokenizer=EXAMPLE_TOKENIZER), "no output"),
        (lambda: trainio.merge("a_text_document", None), "no output"),
        (lambda: trainio.pack(source, "a.npy", **USUAL | {"tokenizer": None}), "no tokenizer"),
        (lambda: trainio.pack(source, "a.npy", **USUAL, ignore_columns=1.5), "`ignore_columns`"),
    ]:
        with pytest.raises(trainio.UsageError, match=cause):
            call()
    assert set(tmp_path.iterdir()) == before
