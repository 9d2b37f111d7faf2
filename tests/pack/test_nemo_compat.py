"""`--compat nemo` against NeMo itself, and `trainio.compat.nemo` without NeMo's defects."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import SMOLLM2, cli_report, hub_folder, oracle, run_oracle_script, write_jsonl
from support.packs import chat, marked, read_samples
from trainio.compat import nemo

GPT2, BERT, T5 = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
ROW = {"input": "What is 2+2?", "output": "It is 4."}
HF_CHAT = {"chat": True, "use_hf_tokenizer_chat_template": True}
TAGGED_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
WORDS = [
    "the",
    "a",
    "pack",
    "of",
    "12",
    "tokens,",
    "café",
    "語",
    "fits",
    "well.\nNext",
    "",
    "line:",
    "why?",
    "3+4",
    "(yes)",
]


def text(draw, most=25):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))


def prompt_row(draw):
    return {"input": text(draw), "extra": text(draw), "output": text(draw), "id": draw.random()}


def chat_row(draw):
    return chat(*(text(draw) for _ in range(draw.choice([2, 4]))))


def turns_row(draw, speakers=("User", "Assistant"), **columns):
    turns = [{"from": speakers[i % 2], "value": text(draw, 9)} for i in range(draw.randint(2, 5))]
    for turn in turns:
        if "type" in columns and draw.random() < 0.7:
            turn["label"] = f"quality:{draw.randrange(9)}"
    return {"system": text(draw, 5), "conversations": turns, **columns}


TWO_FIELDS = {"prompt_template": r"Qé: {input}\n {extra}\n\nA: {output}"}
CASES = {
    "defaults": (GPT2, prompt_row, 128, {}),
    "cut right": (GPT2, prompt_row, 24, {}),
    "cut left": (GPT2, prompt_row, 24, {"truncation_method": "left", "add_bos": True}),
    "two fields": (GPT2, prompt_row, 61, TWO_FIELDS | {"truncation_field": "extra,input"}),
    "no field": (GPT2, prompt_row, 48, {"truncation_field": None, "tokens_to_generate": 6}),
    "old field name": (GPT2, prompt_row, 48, {"truncation_field": "context", "add_eos": False}),
    "separator": (
        BERT,
        prompt_row,
        48,
        TWO_FIELDS | {"add_sep": True, "sep_id": 9, "add_bos": True},
    ),
    "all trained": (T5, prompt_row, 48, {"answer_only_loss": False, "output_original_text": True}),
    "missing label": (GPT2, prompt_row, 64, {"prompt_template": "{input}{b}", "label_key": "b"}),
    "chat": (SMOLLM2, chat_row, 300, HF_CHAT),
    "tagged chat": (
        *(SMOLLM2, chat_row, 300),
        HF_CHAT | {"chat_template": TAGGED_TEMPLATE, "tool_schemas": [{"name": "é"}]},
    ),
    "sharegpt": (SMOLLM2, lambda draw: turns_row(draw, ("Human", "gpt")), 300, HF_CHAT),
    "own chat": (GPT2, turns_row, 300, {"chat": True}),
    "own chat, substring": (
        *(GPT2, lambda draw: turns_row(draw, ("Bot2", "Bot"), mask="Bot2"), 300),
        {"chat": True},
    ),
    "value to text": (SMOLLM2, lambda d: turns_row(d, type="VALUE_TO_TEXT"), 300, {"chat": True}),
    "text to value": (GPT2, lambda d: turns_row(d, type="TEXT_TO_VALUE"), 300, {"chat": True}),
}


@pytest.fixture(scope="module")
def nemo_results(tmp_path_factory):
    folders = {}
    for seed, (name, (tokenizer, make_row, max_length, dataset_kwargs)) in enumerate(CASES.items()):
        folders[name] = folder = tmp_path_factory.mktemp("case")
        draw = random.Random(seed)
        rows = [make_row(draw) for _ in range(150)]
        if "substring" in name:
            # NeMo refuses a row in which nothing is trained.
            rows = [row for row in rows if len(row["conversations"]) > 2]
        write_jsonl(folder / "rows.jsonl", rows)
        case = {"tokenizer": str(hub_folder(tokenizer)), "dataset_kwargs": dataset_kwargs}
        case |= {"max_length": max_length, "pack_size": 2 * max_length, "seed": seed}
        (folder / "case.json").write_text(json.dumps(case))
    run_oracle_script("nemo", Path(__file__).with_name("nemo_oracle.py"), *folders.values())
    return folders


@pytest.mark.full("pack")
@pytest.mark.parametrize("name", CASES)
def test_samples_packs_and_metadata_equal_nemos(nemo_results, name):
    results = json.loads((nemo_results[name] / "results.json").read_text())
    for key, expected in results["theirs"].items():
        assert results["ours"][key] == expected, key


@pytest.mark.full("pack")
@pytest.mark.parametrize("algorithm", ["first_fit_shuffle", "first_fit_decreasing"])
@pytest.mark.parametrize("name", ["defaults", "cut right", "chat", "sharegpt"])
def test_the_command_equals_nemo(nemo_results, tmp_path, name, algorithm):
    folder = nemo_results[name]
    case = json.loads((folder / "case.json").read_text())
    flags = [f"--{key.replace('_', '-')}={case[key]}" for key in case if key != "dataset_kwargs"]
    output, metadata = tmp_path / "out.npy", tmp_path / "metadata.jsonl"
    flags += ["--compat=nemo", f"--algorithm={algorithm}", f"--metadata={metadata}"]
    cli_report("pack", folder / "rows.jsonl", "-o", output, *flags)
    expected = json.loads((folder / "results.json").read_text())["theirs"][algorithm]
    assert [list(np.load(output, allow_pickle=True)), json.loads(metadata.read_text())] == expected


@pytest.fixture
def tokenize(tmp_path):
    def run(row, tokenizer=GPT2, max_length=128, compat=None, **options):
        source = write_jsonl(tmp_path / "rows.jsonl", [row])
        folder = hub_folder(tokenizer)
        [sample] = nemo.tokenize_dataset(source, folder, max_length, 0, options, compat=compat)
        decoder = oracle("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
        return marked((sample["input_ids"], sample["loss_mask"]), decoder)

    return run


def test_the_truncation_field_is_cut_first(tokenize):
    answer = "« It is 4.<|endoftext|>»"
    assert tokenize(ROW) == "What is 2+2?" + answer
    assert tokenize(ROW, max_length=8) == "What is 2" + answer
    assert tokenize(ROW, max_length=8, truncation_method="left") == "+2?" + answer


def test_a_cut_answer_does_not_teach_an_early_stop(tokenize):
    assert tokenize(ROW, max_length=3) == "« It is»"
    assert tokenize(ROW, max_length=3, compat="nemo") == "« It is<|endoftext|>»"


def test_a_template_keeps_its_accents(tokenize):
    assert tokenize(ROW, prompt_template="é{input} {output}").startswith("éWhat")
    assert tokenize(ROW, prompt_template="é{input} {output}", compat="nemo").startswith("Ã©What")


def test_a_missing_label_is_an_error(tokenize):
    with pytest.raises(trainio.DataError, match="`input`, `answer`"):
        tokenize({"input": "a", "answer": "b"})
    with pytest.warns(UserWarning, match="missing label"):
        assert tokenize({"input": "a", "answer": "b"}, compat="nemo") == "a« <|endoftext|>»"


def test_prompts_are_not_trained_for_want_of_generation_tags(tokenize):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]
    sample = tokenize({"conversations": turns}, SMOLLM2, **HF_CHAT)
    assert sample.endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n«Yes?<|im_end|>»\n")
    with pytest.warns(UserWarning, match="prompts included"):
        sample = tokenize({"conversations": turns}, SMOLLM2, compat="nemo", **HF_CHAT)
    assert sample.startswith("«") and sample.endswith("gpt\nYes?<|im_end|>\n<|im_end|>»")


def test_nemos_own_chat_format_matches_speakers_whole(tokenize):
    turns = [{"from": ("Bot2", "Bot")[i % 2], "value": value} for i, value in enumerate("abcd")]
    assert tokenize({"system": "s", "conversations": turns, "mask": "Bot2"}, chat=True) == (
        "<extra_id_0>System\ns\n<extra_id_1>Bot2\na\n<extra_id_1>Bot\n«b\n<extra_id_1>»"
        "Bot2\nc\n<extra_id_1>Bot\n«d\n<extra_id_1>»"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"add_sep": True},
        {"label_key": "input"},
        {"truncation_field": "absent"},
        {"truncation_method": "middle"},
        {"no_such_option": 1},
    ],
)
def test_wrong_dataset_options_are_refused(tokenize, options):
    with pytest.raises(trainio.UsageError):
        tokenize(ROW, **options)


def test_preparing_is_seeded_and_never_serves_a_stale_file(tmp_path):
    output, metadata = tmp_path / "training_64.npy", tmp_path / "64_metadata.jsonl"
    options = {"pad_to_max_length": True, "tool_schemas": [{"name": "a"}]}

    def prepare(rows):
        source = write_jsonl(tmp_path / "rows.jsonl", rows)
        nemo.prepare_packed_sequence_data(
            source, output, metadata, 64, hub_folder(GPT2), 64, dataset_kwargs=options
        )
        return read_samples(output)

    rows = [{"input": "a " * n, "output": "b"} for n in range(1, 40)]
    first = prepare(rows)
    assert len(prepare(rows[:5])) == 5
    assert prepare(rows) == first
    assert len(json.loads(metadata.read_text())) == 1
    assert options == {"pad_to_max_length": True, "tool_schemas": [{"name": "a"}]}

    assert nemo.PackedSequenceSpecs(64, None, str(output)).packed_train_data_path == output
    with pytest.raises(FileNotFoundError):
        nemo.PackedSequenceSpecs(64, packed_val_data_path=tmp_path / "absent.npy")
    with pytest.raises(ValueError, match=r"\.npy"):
        nemo.PackedSequenceSpecs(64, packed_val_data_path=metadata)
