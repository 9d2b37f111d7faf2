"""Models, data and settings that would train wrongly are refused before the first step."""

import json
import shutil
from types import SimpleNamespace

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, oracle
from support.corpora import prose, write_corpus, write_tokenizer
from support.trainers import make, pack, run, tiny, torch, transformers
from trainio.errors import DataError, UnsupportedError, UsageError

probe = oracle("trainio.transformers._probe")
CPU = torch.device("cpu")


def assert_refused(trainer, error, text):
    with pytest.raises(error, match=f"(?s){text}"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("architecture", ["bloom", "mamba", "lfm2"])
def test_a_model_that_leaks_is_refused(kind, packs, tmp_path, architecture):
    trainer = make(kind, tiny(architecture), packs, tmp_path)
    assert_refused(trainer, UnsupportedError, "packed samples.*--unpacked")
    with pytest.raises(UnsupportedError, match="--unpacked"):
        trainer.evaluate(packs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spread", [0.02, 0.3])
def test_the_trial_tells_leaks_from_rounding_and_dropout(dtype, spread):
    def check(architecture, **options):
        model = tiny(architecture, initializer_range=spread, **options).to(dtype)
        probe.check_keeps_apart(model.train(), 1536, CPU, "")

    for architecture in ("llama", "gpt2", "mixtral", "gemma3_text"):
        check(architecture)
    check("llama", auto="AutoModelForSequenceClassification", pad_token_id=0)
    for architecture in ("bloom", "mpt", "mamba", "rwkv"):
        with pytest.raises(UnsupportedError):
            check(architecture)
    with pytest.raises(UnsupportedError):
        check("deberta-v2", pooler_hidden_size=16, auto="AutoModelForSequenceClassification")


def test_the_trial_leaves_no_trace():
    model = tiny("gpt2").train()
    model.transformer.drop.eval()
    modes, state = [it.training for it in model.modules()], torch.get_rng_state()
    model.register_forward_hook(lambda *_: torch.rand(1) is None or None)
    probe.check_keeps_apart(model, 1536, CPU, "")
    assert [it.training for it in model.modules()] == modes and state.equal(torch.get_rng_state())
    assert all(it.grad is None for it in model.parameters())


def test_a_known_architecture_that_was_patched_to_leak_is_refused(packs, tmp_path):
    def add_mask(module, args, kwargs):
        return args, kwargs | {"attention_mask": torch.ones_like(kwargs["input_ids"])}

    model = tiny()
    model.model.register_forward_pre_hook(add_mask, with_kwargs=True)
    assert_refused(make("Trainer", model, packs, tmp_path), UnsupportedError, "does not keep")


def test_ids_and_lengths_beyond_the_model(kind, packs, samples, tmp_path):
    largest = max(id for it in samples for id in it["input_ids"])
    longest = max(len(it["input_ids"]) for it in samples)
    fitting = {"vocab_size": largest + 1, "max_position_embeddings": longest}
    run(make(kind, tiny("gpt2", **fitting), packs, tmp_path, max_steps=1))
    run(make(kind, tiny(max_position_embeddings=4), packs, tmp_path, max_steps=1))
    for change, text in [
        ({"vocab_size": largest}, f"the id {largest:,}.*resize_token_embeddings"),
        ({"max_position_embeddings": longest - 1}, f"has {longest} tokens.*--max-length"),
    ]:
        assert_refused(
            make(kind, tiny("gpt2", **fitting | change), packs, tmp_path), DataError, text
        )


def test_a_file_without_a_record_is_checked_batch_by_batch(packs_file, tmp_path):
    parquet, path = oracle("pyarrow.parquet"), tmp_path / "foreign.parquet"
    parquet.write_table(parquet.read_table(packs_file).replace_schema_metadata(), path)
    foreign = trainio.PackedDataset(path)
    assert foreign.record is None
    for change in ({"vocab_size": 200}, {"max_position_embeddings": 8}):
        assert_refused(
            make("Trainer", tiny("gpt2", **change), foreign, tmp_path), DataError, "model's"
        )
    assert_refused(make("Trainer", tiny("bloom"), foreign, tmp_path), UnsupportedError, "--unp")
    trainer = make("SFTTrainer", tiny(), foreign, tmp_path, max_length=8)
    assert_refused(trainer, UnsupportedError, "`max_length=8` would cut")


def test_another_tokenizer_is_refused_but_not_an_extended_one(kind, samples, tmp_path):
    folder = shutil.copytree(EXAMPLE_TOKENIZER, tmp_path / "tokenizer")
    definition = json.loads((folder / "tokenizer.json").read_text())
    vocab = definition["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    packs = trainio.PackedDataset(pack(samples, tmp_path / "a.parquet", tokenizer=folder))
    more = pack(samples[:3], tmp_path / "b.parquet", tokenizer=folder, pack_size=64)
    paths = [tmp_path / "a.parquet", more]
    for it in (packs, *map(trainio.PackedDataset, [paths, [1, paths[0], 1, more]])):
        assert_refused(make(kind, tiny(), it, tmp_path), DataError, "is 'b', not 'a'")

    extended = transformers.AutoTokenizer.from_pretrained(folder)
    extended.add_special_tokens({"pad_token": "<new>", "eos_token": "<end>"})
    parts = {"processing_class": extended}
    run(make(kind, tiny(vocab_size=1600), packs, tmp_path, parts=parts, max_steps=1))
    shutil.rmtree(folder)
    assert_refused(make(kind, tiny(), packs, tmp_path), DataError, "can no longer be loaded")


def test_data_of_another_kind(kind, tmp_path):
    pairs = [{"prompt_ids": [5, 6], "chosen_ids": [7], "rejected_ids": [8, 9]}]
    pairs = trainio.PackedDataset(pack(pairs, tmp_path / "pairs.parquet", task="preference"))
    with pytest.raises(UsageError, match=r"(?s)`preference`.*DPOTrainer"):
        make(kind, tiny(), pairs, tmp_path)

    def build(objective, **options):
        options |= {"tokenizer": tmp_path / "t", "seq_length": 32, "split": "1,0,0"}
        return trainio.build_datasets(objective, tmp_path / "corpus", **options)[0]

    write_corpus(tmp_path / "corpus", prose(20))
    write_tokenizer(tmp_path / "t")
    with pytest.raises(UsageError, match='style="hf"'):
        make(kind, tiny(), build("gpt"), tmp_path)
    assert_refused(make(kind, tiny(), build("bert", style="hf"), tmp_path), UsageError, "masked")
    windows, masked = build("gpt", style="hf"), tiny("bert", "AutoModelForMaskedLM")
    assert_refused(make("Trainer", masked, windows, tmp_path), UsageError, "AutoModelForCausalLM")
    assert_refused(
        make(kind, tiny(), windows, tmp_path, data_seed=1), UnsupportedError, "data_seed"
    )
    apart = build("gpt", style="hf", inter_document_masking=True)
    assert_refused(make(kind, tiny("bloom"), apart, tmp_path), UnsupportedError, "documents apart")
    run(trainer := make(kind, tiny(), apart, tmp_path, max_steps=1))
    with pytest.raises(UnsupportedError, match="a row for each sample"):
        trainer.predict(apart)
    run(make(kind, tiny("bloom"), windows, tmp_path, max_steps=1))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("data_collator", {"parts": {"data_collator": transformers.default_data_collator}}),
        ("split_batches", {"accelerator_config": {"split_batches": True}}),
        ("group_by_length", {"train_sampling_strategy": "group_by_length"}),
    ],
)
def test_settings_of_both_trainers(kind, packs, tmp_path, name, options):
    with pytest.raises(UnsupportedError, match=name):
        make(kind, tiny(), packs, tmp_path, **options).train()


@pytest.mark.parametrize("name", ["cp_size", "sp_size"])
def test_context_and_sequence_parallelism(kind, packs, tmp_path, name):
    config = oracle("accelerate").ParallelismConfig()
    setattr(config, name, 2)
    with pytest.raises(UnsupportedError, match=name):
        make(kind, tiny(), packs, tmp_path, parallelism_config=config)
    # A launcher's settings reach only the accelerator.
    trainer = make(kind, tiny(), packs, tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.accelerator.state, "parallelism_config", config)
        assert_refused(trainer, UnsupportedError, name)


def test_pipeline_parallelism(packs, tmp_path):
    model = tiny()
    model.config.distributed_config = SimpleNamespace(pp_size=2)
    with pytest.raises(UnsupportedError, match="pp_size"):
        make("Trainer", model, packs, tmp_path)


def test_data_parallel_in_one_process(packs, tmp_path):
    trainer = make("Trainer", tiny(), packs, tmp_path)
    trainer.args._n_gpu = 2
    assert_refused(trainer, UnsupportedError, "`DataParallel` over 2 GPUs.*torchrun")


def test_tensor_parallel_peers_get_the_same_data(packs, tmp_path, monkeypatch):
    trainer = make("Trainer", tiny(), packs, tmp_path)
    trainer.model._tp_size, batches = 2, []
    monkeypatch.setattr(type(trainer.accelerator), "num_processes", 4)
    for rank in range(4):
        monkeypatch.setattr(type(trainer.accelerator), "process_index", rank)
        batches.append([it["input_ids"].tolist() for it in trainer.get_train_dataloader()])
    assert batches[0] == batches[1] != batches[2] == batches[3] and len(batches[0]) == 6


@pytest.mark.parametrize(
    "options",
    [
        {"packing": True},
        {"eval_packing": True},
        {"assistant_only_loss": True},
        {"completion_only_loss": False},
        {"chat_template_path": "a.jinja"},
        {"shuffle_dataset": True, "train_sampling_strategy": "sequential"},
        {"max_length": 22},
    ],
)
def test_trls_settings(packs, tmp_path, options):
    with pytest.raises(UnsupportedError, match=f"`{next(iter(options))}"):
        make(
            "SFTTrainer", tiny(), packs, tmp_path, parts={"eval_dataset": packs}, **options
        ).train()


def test_settings_that_change_nothing_are_taken(packs, tmp_path):
    options = {"padding_free": True, "dataset_kwargs": {"skip_prepare_dataset": True}}
    make("SFTTrainer", tiny(), packs, tmp_path, max_length=23, **options).evaluate(packs)
    parts = {"data_collator": packs.collate_fn, "processing_class": None}
    run(make("Trainer", tiny(), packs, tmp_path, parts=parts, max_steps=1))


def test_trls_default_max_length_cuts_nothing(tmp_path):
    long = trainio.PackedDataset(
        pack([{"input_ids": [7] * 1100}], tmp_path / "a.npy", pack_size=1100)
    )
    assert (
        run(make("SFTTrainer", tiny(), long, tmp_path, max_steps=1)).logs[0]["num_tokens"] == 1100
    )


def test_a_changed_private_method_is_named(kind, packs, samples, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_init_training_state", lambda self, other: None)
    with pytest.raises(UnsupportedError, match=r"(?s)_init_training_state.*transformers==5\.27"):
        make(kind, tiny(), packs, tmp_path)
    monkeypatch.undo()
    monkeypatch.delattr(transformers.Trainer, "_get_num_items_in_batch")
    with pytest.raises(UnsupportedError, match="_get_num_items_in_batch`, which is missing"):
        make(kind, tiny(), packs, tmp_path)


def test_the_tested_versions_are_those_that_are_named():
    for package, version in oracle("trainio.transformers._versions").TESTED.items():
        assert oracle(package).__version__.startswith(f"{version}.")


@pytest.mark.parametrize(
    "name", ["_train_batch_size", "gather_function", "_metrics", "_total_train_tokens"]
)
def test_a_missing_private_attribute_is_named(packs, tmp_path, name):
    trainer = make("SFTTrainer", tiny(), packs, tmp_path)
    delattr(trainer, name)
    with pytest.raises(UnsupportedError, match=f"{name}`, which is missing"):
        trainer.evaluate(packs)


def test_a_collator_that_does_more_than_pad_another_evaluation_set(kind, packs, samples, tmp_path):
    other = oracle("datasets").Dataset.from_list(samples)
    with pytest.raises(UnsupportedError, match=r"(?s)`data_collator`.*only pads"):
        make(kind, tiny(), packs, tmp_path, parts={"data_collator": len, "eval_dataset": other})


def test_what_is_assigned_later_is_checked_too(packs, samples, tmp_path):
    trainer = make("SFTTrainer", tiny(), samples, tmp_path, packing=True)
    trainer.train_dataset = packs
    assert_refused(trainer, UnsupportedError, "`packing`")
    trainer = make("Trainer", tiny(), packs, tmp_path)
    trainer.data_collator = len
    assert_refused(trainer, UnsupportedError, "`data_collator`")


def test_packs_that_shuffle_themselves_have_no_stored_order(packs_file, tmp_path):
    packs = trainio.PackedDataset(packs_file, max_num_samples=20)
    trainer = make("Trainer", tiny(), packs, tmp_path, train_sampling_strategy="sequential")
    assert_refused(trainer, UnsupportedError, "cannot give the stored order")
