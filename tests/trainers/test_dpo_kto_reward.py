"""What the three preference trainers have in common."""

import dataclasses
import inspect
import re

import pytest

import trainio.trl
from support import ROOT
from support.mixes import questions
from support.preferences import (
    Case,
    assert_same_metrics,
    assert_same_run,
    compare,
    datasets,
    pack,
    rows_in,
    tiny_model,
    token_rows,
    tokenizer,
    torch,
    train,
    transformers,
    trl,
)
from trainio.errors import UnsupportedError, UsageError

KINDS = ["DPO", "KTO", "Reward"]
ALL_IDS = {"vocab_size": len(tokenizer())}


def raw_rows(kind, is_chat, count=8):
    def turn(role, text):
        return [{"role": role, "content": text.strip()}] if is_chat else text

    texts = zip(*(questions(count, seed=it) for it in range(3)), strict=True)
    rows = [
        {
            "prompt": turn("user", f"Q{at}: {prompt}"),
            "chosen": turn("assistant", f" {good}"),
            "rejected": turn("assistant", f" {bad[: 10 + 5 * at]}."),
        }
        for at, (prompt, good, bad) in enumerate(texts)
    ]
    if kind == "KTO":
        return [
            {"prompt": row["prompt"], "completion": row["chosen"], "label": at % 3 > 0}
            for at, row in enumerate(rows)
        ]
    return [row | {"margin": at / 4} for at, row in enumerate(rows)] if kind == "Reward" else rows


def from_raw_rows(kind, is_chat, folder, *, drops_last_token=False):
    """Our step and TRL's on the same rows, which each side prepares itself."""
    case, rows = Case(kind, config=ALL_IDS), raw_rows(kind, is_chat)
    dataset = pack(kind, rows, folder / "packs.parquet", pack_size=640)
    ours = train(case.ours(dataset, folder, gradient_accumulation_steps=len(rows)))
    text = tokenizer().decode(dataset.batch(ours.packs[0])["input_ids"][0])
    in_our_order = [rows[int(it)] for it in dict.fromkeys(re.findall(r"Q(\d):", text))]

    def shortened(row):
        replies = (it for it in row if it.endswith("_ids") and it != "prompt_ids")
        return {it: row[it][:-1] for it in replies}

    class Stock(getattr(trl, f"{kind}Trainer")):
        def _prepare_dataset(self, dataset, processing_class, args, name):
            # Under another name than "train", KTO leaves the rows in their order.
            prepared = super()._prepare_dataset(dataset, processing_class, args, "rows")
            return prepared.map(shortened) if drops_last_token else prepared

    data = datasets.Dataset.from_list(in_our_order)
    return ours, train(case.trainer(Stock, data, folder, per_device_train_batch_size=len(rows)))


@pytest.mark.parametrize(("kind", "is_chat"), [*((it, False) for it in KINDS), ("Reward", True)])
def test_the_same_raw_rows_give_the_same_step(kind, is_chat, tmp_path):
    assert_same_run(*from_raw_rows(kind, is_chat, tmp_path))


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_chats_differ_only_by_the_line_break_after_the_stop_token(kind, tmp_path):
    ours, stock = from_raw_rows(kind, True, tmp_path)
    assert ours.logs[0]["logps/chosen"] > stock.logs[0]["logps/chosen"] + 1
    ours, stock = from_raw_rows(kind, True, tmp_path, drops_last_token=True)
    stock.logs[0]["num_tokens"] += 16 if kind == "DPO" else 8
    assert_same_run(ours, stock)


@pytest.mark.parametrize("kind", KINDS)
def test_another_dataset_takes_the_stock_path(kind, tmp_path):
    case = Case(kind, config=ALL_IDS)
    data = datasets.Dataset.from_list(raw_rows(kind, False, 4))
    stock_class = getattr(trl, f"{kind}Trainer")
    ours, stock = case.ours(data, tmp_path), case.trainer(stock_class, data, tmp_path)
    assert inspect.signature(type(ours)) == inspect.signature(stock_class)
    assert_same_run(train(ours), train(stock))
    assert_same_metrics(ours.evaluate(data), stock.evaluate(data))


@pytest.mark.parametrize("kind", KINDS)
def test_padding_in_the_dataset_changes_nothing(kind, tmp_path):
    case, path = Case(kind), tmp_path / "packs.parquet"
    plain = pack(kind, token_rows(kind, 8), path)
    padded = trainio.PackedDataset(path, pad_cu_seqlens=True, return_sources=True)
    assert_same_run(train(case.ours(padded, tmp_path)), train(case.ours(plain, tmp_path)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_outside_a_loop_has_the_loss_of_its_samples(kind, tmp_path):
    case, rows = Case(kind), token_rows(kind, 8)
    dataset = pack(kind, rows, tmp_path / "packs.parquet")
    ours = case.ours(dataset, tmp_path)
    stock = case.stock([rows_in(dataset, [0, 1], rows)], tmp_path)
    batch = trainio.PackedDataset(tmp_path / "packs.parquet", return_tensors="pt").batch([0, 1])
    expected = stock.compute_loss(stock.model, next(iter(stock.get_train_dataloader())))
    torch.testing.assert_close(ours.compute_loss(ours.model, batch), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_evaluating_between_steps_disturbs_neither(kind, tmp_path):
    case = Case(kind, {"logging_steps": 2, "max_steps": 2, "learning_rate": 0})
    dataset = pack(kind, token_rows(kind, 12), tmp_path / "packs.parquet")
    other = pack(kind, token_rows(kind, 4, seed=1), tmp_path / "other.parquet")
    given = {"eval_dataset": {"same": dataset, "other": other}}
    trainer = case.ours(dataset, tmp_path, given=given, eval_strategy="steps", eval_steps=1)
    assert_same_run(train(trainer), train(case.ours(dataset, tmp_path)))
    logs = next(it for it in trainer.state.log_history if "eval_other_loss" in it)
    for name, value in case.ours(dataset, tmp_path).evaluate(other).items():
        if re.search("loss|reward", name):
            assert logs[name.replace("eval_", "eval_other_")] == pytest.approx(value)


@pytest.mark.parametrize(
    "case",
    [
        Case("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        Case("DPO", reference="adapter"),
        Case("KTO", reference="peft_config"),
        Case("KTO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        Case("Reward"),
    ],
    ids=lambda case: f"{case.kind}-{case.reference}",
)
def test_a_run_resumes_with_another_split(case, tmp_path):
    dataset = pack(case.kind, token_rows(case.kind, 12), tmp_path / "packs.parquet")
    settings = {"max_steps": 4, "learning_rate": 0.1, "per_device_train_batch_size": 4}
    whole = train(case.ours(dataset, tmp_path, save_strategy="steps", save_steps=3, **settings))
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    checkpoint = str(tmp_path / "checkpoint-3")
    rest = train(case.ours(dataset, tmp_path, **settings), resume_from_checkpoint=checkpoint)
    assert rest.packs == whole.packs[3:]
    torch.testing.assert_close(rest.gradients, whole.gradients[3:], atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *((it, "precompute_ref_log_probs", True) for it in ("DPO", "KTO")),
        *((it, "use_liger_kernel", True) for it in KINDS),
        *((it, "max_length", 16) for it in KINDS),
        ("Reward", "chat_template_path", "other.jinja"),
        ("Reward", "eos_token", "<|endoftext|>"),
        ("DPO", "data_collator", len),
        ("KTO", "compute_metrics", len),
    ],
)
def test_an_option_that_packs_cannot_honour_is_refused_by_name(kind, name, value, tmp_path):
    dataset = pack(kind, token_rows(kind, 4), tmp_path / "packs.parquet")
    options = {"given": {name: value, "eval_dataset": dataset}} if value is len else {name: value}
    with pytest.raises(UnsupportedError, match=f"`{name}") as refusal:
        Case(kind).ours(dataset, tmp_path, **options).train()
    assert refusal.value.hint


@pytest.mark.parametrize("kind", KINDS)
def test_the_guide_accounts_for_every_option(kind):
    inherited = {it.name for it in dataclasses.fields(transformers.TrainingArguments)}
    own = {it.name for it in dataclasses.fields(getattr(trl, f"{kind}Config"))} - inherited
    guide = (ROOT / "docs" / "preference-trainers.md").read_text()
    assert own - set(re.findall(r"`(\w+)`", guide)) == set()


def test_the_default_max_length_cuts_nothing(tmp_path):
    long = {"prompt_ids": list(range(10, 1100)), "chosen_ids": [20, 21], "rejected_ids": [22]}
    rows = [long, *token_rows("DPO", 1)]
    rows[1].pop("margin")
    case = Case("DPO", {"max_length": None}, config=ALL_IDS)
    compare(case, tmp_path, rows, packing={"pack_size": 2200}, max_length=1024)


@pytest.mark.parametrize(("kind", "other"), [("DPO", "KTO"), ("KTO", "DPO"), ("Reward", "KTO")])
def test_packs_of_another_task_are_refused(kind, other, tmp_path):
    dataset = pack(other, token_rows(other, 2), tmp_path / "packs.parquet")
    with pytest.raises(UsageError, match=f"{other}Trainer"):
        Case(kind).ours(dataset, tmp_path)


def test_a_reference_that_leaks_is_refused(tmp_path):
    dataset = pack("DPO", token_rows("DPO", 2), tmp_path / "packs.parquet")
    trainer = Case("DPO").ours(dataset, tmp_path, given={"ref_model": tiny_model("DPO", "bloom")})
    with pytest.raises(UnsupportedError, match="BloomForCausalLM"):
        trainer.train()


@pytest.mark.parametrize(
    ("kind", "name", "is_below"),
    [
        ("DPO", "_compute_loss", False),
        ("KTO", "_compute_loss", True),
        ("KTO", "_compute_kl_logps", False),
        ("Reward", "_prepare_dataset", False),
        ("Reward", "compute_loss", True),
    ],
)
def test_an_override_that_would_not_get_the_packs_is_refused(kind, name, is_below, tmp_path):
    ours, stock = (getattr(it, f"{kind}Trainer") for it in (trainio.trl, trl))
    own = type("Own", (stock if is_below else ours,), {name: getattr(stock, name)})
    cls = type("Both", (ours, own), {}) if is_below else own
    case = Case(kind, config=ALL_IDS)
    with pytest.raises(UnsupportedError, match=f"`Own` overrides `{name}`"):
        case.trainer(cls, pack(kind, token_rows(kind, 4), tmp_path / "packs.parquet"), tmp_path)
    case.trainer(cls, datasets.Dataset.from_list(raw_rows(kind, False, 2)), tmp_path).train()


def test_a_subclass_may_wrap_compute_loss(tmp_path):
    class Doubled(trainio.trl.DPOTrainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    case, dataset = Case("DPO"), pack("DPO", token_rows("DPO", 2), tmp_path / "packs.parquet")
    doubled, plain = (train(case.trainer(it, dataset, tmp_path)) for it in Doubled.__mro__[:2])
    torch.testing.assert_close(doubled.gradients[0], 2 * plain.gradients[0])


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_resuming_without_the_moved_reference_is_refused(kind, tmp_path):
    case = Case(kind, {"sync_ref_model": True, "ref_model_sync_steps": 2, "max_steps": 3})
    dataset = pack(kind, token_rows(kind, 4), tmp_path / "packs.parquet")
    case.ours(dataset, tmp_path, save_strategy="steps", save_steps=1).train()
    for file in tmp_path.glob("*/reference.safetensors"):
        file.unlink()
    case.ours(dataset, tmp_path).train(str(tmp_path / "checkpoint-1"))
    with pytest.raises(UnsupportedError, match=r"reference\.safetensors` is missing"):
        case.ours(dataset, tmp_path).train(str(tmp_path / "checkpoint-2"))


def test_options_are_checked_when_packs_first_come_to_evaluate(tmp_path):
    case = Case("DPO", {"precompute_ref_log_probs": True}, config=ALL_IDS, reference="default")
    trainer = case.ours(datasets.Dataset.from_list(raw_rows("DPO", False, 2)), tmp_path)
    with pytest.raises(UnsupportedError, match="`precompute_ref_log_probs`"):
        trainer.evaluate(pack("DPO", token_rows("DPO", 2), tmp_path / "packs.parquet"))
