"""Mistral's `tekken.json`, against the Tekkenizer of mistral-common."""

import copy
import json
import pickle
import random
import shutil
from pathlib import Path

import pytest

import trainio
from support import (
    EXAMPLE_TOKENIZER,
    ROOT,
    cli_report,
    missing_oracle,
    run_oracle_script,
    texts,
    write_jsonl,
)
from support.hub import Hub
from support.packs import read_samples
from trainio import Tokenizer

PUBLISHED = ["tekken_240718.json", "tekken_240911.json"]
SMALL_SIZE = 4000
LISTED = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[THINK]", "<SPECIAL_6>", "<pad>", "[AUDIO]"]
AUDIO = {
    "sampling_rate": 16000,
    "frame_rate": 12.5,
    "audio_encoding_config": {"num_mel_bins": 128, "hop_length": 160, "window_size": 400},
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{% if message.role == 'user' %}"
    "[INST]{{ message.content }}[/INST]{% else %}{{ message.content }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)
DOCUMENTS = [
    "",
    *texts.real(60_000),
    *texts.mixes(800, [*LISTED, "<SPECIAL_30>"]),
    *texts.in_contexts(texts.scalars(step=2003)),
]


def published(name):
    for file in ROOT.glob(f".venvs/vocabularies/lib/*/site-packages/mistral_common/data/{name}"):
        return file
    missing_oracle("the vocabularies environment is not installed")


def ask_oracle(files, folder, documents=(), ids=()):
    questions = folder / "questions"
    questions.write_text(json.dumps({"texts": documents, "ids": ids}))
    script = Path(__file__).with_name("tekken_oracle.py")
    return json.loads(run_oracle_script("vocabularies", script, questions, *files))


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


@pytest.fixture(scope="module")
def small():
    """A published file cut short, in the newer form that lists its special tokens."""
    file = json.loads(published(PUBLISHED[-1]).read_bytes())
    sizes = {"default_vocab_size": SMALL_SIZE, "default_num_special_tokens": 40}
    return file | {
        "config": file["config"] | sizes | {"version": "v13", "num_vocab_tokens": 5000},
        "vocab": file["vocab"][:5000],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(LISTED)
        ],
        "audio": AUDIO,
    }


@pytest.fixture
def folder(small, tmp_path):
    return write(tmp_path / "model" / "tekken.json", small).parent


def assert_same_as_oracle(files, folder, documents):
    draw = random.Random(0)
    # Low ids are special tokens and single bytes, which often are no valid UTF-8 together.
    ids = [draw.choices(range(limit), k=8) for limit in [300, 1300, SMALL_SIZE] * 100]
    for file, theirs in zip(files, ask_oracle(files, folder, documents, ids), strict=True):
        ours = Tokenizer.load(file)
        assert ours.engine == "trainio byte-level BPE"
        assert ours.vocab_size == theirs["vocab_size"]
        assert [ours.token(id) for id in range(len(theirs["specials"]))] == theirs["specials"]
        for role, id in theirs["roles"].items():
            assert ours.token_id(ours.special_tokens[f"{role}_token"]) == id
        for text, expected in zip(documents, theirs["encoded"], strict=True):
            assert ours.encode(text, add_special_tokens=True) == expected, ascii(text[:300])
        assert [ours.decode(some) for some in ids] == theirs["decoded"]


def test_old_and_new_files(folder, tmp_path):
    assert_same_as_oracle([*map(published, PUBLISHED), folder / "tekken.json"], tmp_path, DOCUMENTS)


@pytest.mark.full("tokenize")
def test_every_scalar_value(tmp_path):
    assert_same_as_oracle([published(PUBLISHED[-1])], tmp_path, texts.every_scalar())


def test_it_is_found_by_content_in_a_folder_and_on_the_hub(folder, small, tmp_path, monkeypatch):
    expected = Tokenizer.load(folder / "tekken.json").fingerprint
    assert Tokenizer.load(folder).fingerprint == expected
    for name in ["mistral.json", "tokenizer.json", "vocab.json", "ranks"]:
        assert Tokenizer.load(write(tmp_path / "renamed" / name, small)).fingerprint == expected
    (folder / "params.json").write_text("{}")
    with Hub(monkeypatch, tmp_path) as hub:
        hub.add("org/model", folder)
        assert Tokenizer.load("org/model").fingerprint == expected
        assert hub.downloaded() == ["tekken.json"]
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert Tokenizer.load("org/model").fingerprint == expected


def test_a_folder_prefers_tokenizer_json(folder):
    shutil.copytree(EXAMPLE_TOKENIZER, folder, dirs_exist_ok=True)
    assert Tokenizer.load(folder).fingerprint == Tokenizer.load(EXAMPLE_TOKENIZER).fingerprint


def test_other_names_for_its_special_tokens_add_no_ids(folder):
    expected = Tokenizer.load(folder).fingerprint
    config = {
        "tokenizer_class": "LlamaTokenizerFast",
        "added_tokens_decoder": {"5": {"content": "<SPECIAL_5>", "special": True}},
        "additional_special_tokens": ["<SPECIAL_5>"],
    }
    write(folder / "tokenizer_config.json", config)
    assert Tokenizer.load(folder).fingerprint == expected


def test_a_pickled_tokenizer_needs_no_file(folder, tmp_path):
    original = Tokenizer.load(folder)
    shutil.rmtree(folder)
    restored = pickle.loads(pickle.dumps(original))
    assert restored.fingerprint == original.fingerprint
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "Hello [INST]"}])
    trainio.tokenize(rows, tmp_path / "out", tokenizer=restored, append_eod=True)
    ids = memoryview((tmp_path / "out_text_document.bin").read_bytes()).cast("H")
    assert list(ids) == [*original.encode("Hello [INST]"), LISTED.index("</s>")]


def test_ray_gives_the_same_ids(folder, ray_cluster, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts.real(60_000)])
    for name, flags in [("here", []), ("ray", ["--ray", ray_cluster.address])]:
        cli_report("tokenize", rows, "-o", tmp_path / name, "--tokenizer", folder, *flags)
    here, spread = (tmp_path / f"{name}_text_document.bin" for name in ["here", "ray"])
    assert spread.read_bytes() == here.read_bytes() != b""


def test_chats_need_the_special_tokens_to_be_found(folder, tmp_path):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns}])
    plain = write_jsonl(tmp_path / "plain.jsonl", [{"text": "Hi"}])
    options = {"tokenizer": folder, "pack_size": 64}
    hi, hello = map(Tokenizer.load(folder).encode, ["Hi", "Hello"])
    start, end, ask, asked = map(LISTED.index, ["<s>", "</s>", "[INST]", "[/INST]"])

    def packed(rows):
        trainio.pack(rows, rows.with_suffix(".parquet"), **options)
        [(ids, _)] = read_samples(rows.with_suffix(".parquet"))
        return ids

    assert packed(plain) == [start, *hi, end]
    with pytest.raises(trainio.UnsupportedError, match=r"prints `<s>`.*reads as ordinary text"):
        packed(chats)
    settings = {"split_special_tokens": False, "additional_special_tokens": ["<|mine|>"]}
    write(folder / "tokenizer_config.json", settings)
    assert packed(chats) == [start, ask, *hi, asked, *hello, end]
    assert len(Tokenizer.load(folder).encode("<|mine|>")) == 1


def test_another_name_for_a_special_token_keeps_its_id(small, tmp_path):
    size = Tokenizer.load(write(tmp_path / "tekken.json", small)).vocab_size
    listed = {"30": {"content": "<|stop|>", "special": True}}
    settings = {"added_tokens_decoder": listed, "eos_token": "<|stop|>"}
    write(tmp_path / "tokenizer_config.json", settings)
    tokenizer = Tokenizer.load(tmp_path)
    eos = tokenizer.token_id(tokenizer.special_tokens["eos_token"])
    assert (eos, tokenizer.vocab_size) == (30, size)


@pytest.mark.parametrize(
    ("closer", "is_refused"),
    [("{{ '</' + 's>' }}", True), ("{# no eos_token #}{{ '' | replace(eos_token, '') }}", False)],
)
def test_only_what_a_template_really_prints_is_refused(small, tmp_path, closer, is_refused):
    turns = [{"role": "user", "content": "Hi </s>"}, {"role": "assistant", "content": "Hello"}]
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns}])
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}" + closer + "\n\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    options = {"tokenizer": write(tmp_path / "tekken.json", small), "chat_template": template}
    if is_refused:
        with pytest.raises(trainio.UnsupportedError, match="prints `</s>`"):
            trainio.pack(chats, tmp_path / "a.parquet", pack_size=64, **options)
    else:
        assert trainio.pack(chats, tmp_path / "a.parquet", pack_size=64, **options).num_samples == 1


# The keys of a value, what replaces it (None deletes it), and a part of the error.
DAMAGE = [
    (["config"], None, "missing field `config`"),
    (["config", "pattern"], "(", "`pattern` is not a regular expression"),
    (["config", "default_vocab_size"], 5041, "5041 must be 40 special tokens and .* of the 5000"),
    (["config", "default_num_special_tokens"], 3, "is 3, and must be 9 to"),
    (["special_tokens"], None, "no `special_tokens`, which a file of version `v13` must list"),
    (["special_tokens", 4, "token_str"], "[INST]", r"`\[INST\]` twice"),
    (["vocab", 700], None, "`vocab` has rank 701 where rank 700 belongs"),
    (["vocab", 700, "token_bytes"], "a", "rank 700 are no Base64"),
    (["vocab", 700, "token_bytes"], "YQ==", "`a` twice"),
    (["vocab", 7, "token_bytes"], "YQ==", "rank 7 must be the byte 7"),
]


def changed(file, keys, value):
    parent = file = copy.deepcopy(file)
    for key in keys[:-1]:
        parent = parent[key]
    if value is None:
        del parent[keys[-1]]
    else:
        parent[keys[-1]] = value
    return file


def test_damage_is_named_and_the_oracle_refuses_it_too(small, tmp_path):
    files = []
    for index, (keys, value, message) in enumerate(DAMAGE):
        files.append(write(tmp_path / str(index) / "tekken.json", changed(small, keys, value)))
        with pytest.raises(trainio.DataError, match=message):
            Tokenizer.load(files[-1])
    assert ask_oracle(files, tmp_path) == [None] * len(DAMAGE)


@pytest.mark.parametrize(("name", "num_bytes"), [("tekken.json", 0), ("mistral.json", 50_000)])
def test_a_file_that_was_cut_off(small, tmp_path, name, num_bytes):
    (tmp_path / name).write_text(json.dumps(small)[:num_bytes])
    with pytest.raises(trainio.DataError, match=r"not a whole `tekken\.json`"):
        Tokenizer.load(tmp_path / name)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["special_tokens", 4, "rank"], 20, "has rank 20 where rank 4 belongs"),
        (["special_tokens", 4, "token_str"], "ENDOFTURN", "could be a word of ordinary text"),
    ],
)
def test_special_tokens_that_would_get_wrong_ids(small, tmp_path, keys, value, message):
    with pytest.raises(trainio.TrainioError, match=message):
        Tokenizer.load(write(tmp_path / "tekken.json", changed(small, keys, value)))
