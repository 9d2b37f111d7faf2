"""NeMo's signature and members, and the right behaviour where NeMo's data module has a defect."""

import inspect
import warnings
from itertools import islice
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

import trainio
from support import hub_folder
from support.fits import QUIET
from support.runs import through_json
from trainio.lightning import BERTPreTrainingDataModule, T5PreTrainingDataModule


class Counter(pl.LightningModule):
    """Keeps the real samples of each stage."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.configure_optimizers = lambda: torch.optim.SGD(self.parameters(), lr=0.1)
        self.seen = {"train": [], "sanity_check": [], "validate": [], "test": []}

    def training_step(self, batch):
        text = batch["text"] if "text" in batch else batch["text_enc"]
        is_real = batch["is_random"] >= 0 if "text" in batch else batch["loss_mask"].any(1)
        self.seen[self.trainer.state.stage.value] += text[is_real].tolist()
        return self.weight**2

    validation_step = test_step = training_step


@pytest.fixture
def make(sentences):
    def make(paths=sentences[0], **options):
        defaults = {"seq_length": 64, "tokenizer": sentences[2], "micro_batch_size": 2}
        return BERTPreTrainingDataModule(paths, **defaults | options)

    return make


@pytest.fixture
def split(sentences):
    def split(number, paths=sentences[0], **options):
        options = {"seq_length": 64, "tokenizer": sentences[2], "full_validation": True} | options
        dataset = trainio.build_datasets("bert", paths, **options)[number]
        return dataset.batch(range(len(dataset)))["text"].tolist()

    return split


def attached(module, **settings):
    module.trainer = pl.Trainer(**QUIET | {"max_steps": 10} | settings)
    module.setup()
    return module.trainer


def fit(module, **settings):
    pl.Trainer(**QUIET | {"max_steps": 2} | settings).fit(model := Counter(), datamodule=module)
    return model.seen


def test_the_signature_and_members_are_nemos(make):
    parameters = inspect.signature(BERTPreTrainingDataModule.__init__).parameters.values()
    positional = [(at.name, at.default) for at in parameters if at.kind == at.POSITIONAL_OR_KEYWORD]
    assert positional[2:] == [
        *{"seq_length": 2048, "tokenizer": None, "micro_batch_size": 4}.items(),
        *{"global_batch_size": 8, "rampup_batch_size": None, "num_workers": 8}.items(),
        *{"pin_memory": True, "persistent_workers": False, "reset_position_ids": False}.items(),
        *{"reset_attention_mask": False, "eod_mask_loss": False, "seed": 1234}.items(),
        *{"split": "900,50,50", "index_mapping_dir": None}.items(),
    ]
    module = make()
    attached(module)
    loaders = [module.train_dataloader(), module.val_dataloader(), module.test_dataloader()]
    assert [loader.mode for loader in loaders] == ["train", "validation", "test"]
    assert module.bert_dataset_config.masking_max_ngram == 3
    assert module.data_sampler.num_microbatches == 4
    assert through_json(module.state_dict()) == module.state_dict()


@pytest.mark.parametrize("weight", [[], ["1"]])
def test_megatrons_order_asks_for_nemos_numbers_of_samples(make, split, sentences, weight):
    module = make([*weight, sentences[0]], order="megatron")
    attached(module, max_steps=500, val_check_interval=4, limit_val_batches=9)
    options = {"order": "megatron", "full_validation": False, "num_samples": [4000, 126 * 72, 0]}
    for number, batches in enumerate([module.train_dataloader(), module.val_dataloader()]):
        served = [row for batch in islice(batches, 9) for row in batch["text"].tolist()]
        assert served == split(number, **options)[:18]


def test_a_fixed_request_lets_a_run_in_megatrons_order_be_extended(make):
    options = {"order": "megatron", "num_train_samples": 4000}
    first = fit(module := make(**options))["train"]
    (longer := make(**options)).load_state_dict(module.state_dict())
    assert first + fit(longer, max_steps=3)["train"] == fit(make(**options), max_steps=5)["train"]


def test_without_a_tokenizer_it_is_uncased_wordpiece(sentences):
    hub_folder("google-bert/bert-base-uncased")
    batch = next(iter(BERTPreTrainingDataModule(sentences[0], 64).train_dataloader()))
    assert batch["text"][:, 0].tolist() == [101] * 4


def test_a_fractional_limit_is_that_share_of_the_global_batches(make, split):
    trainer = attached(module := make(), limit_val_batches=0.5, limit_train_batches=0.5)
    module.reconfigure_limit_batches()
    assert trainer.limit_val_batches == -(-len(split(1)) // 8) // 2 * 4 > 0
    assert trainer.limit_train_batches == 5 * 4


def test_a_full_limit_counts_micro_batches_not_samples(make):
    trainer = attached(module := make(), max_steps=200)
    module.reconfigure_limit_batches()
    assert trainer.limit_train_batches == len(module.train_dataloader()) == 800


def test_limits_are_converted_once_and_the_test_limit_too(make):
    limits = {"limit_train_batches": 5, "limit_val_batches": 3, "limit_test_batches": 7}
    trainer = attached(module := make(micro_batch_size=1), num_sanity_val_steps=2, **limits)
    for _ in range(3):
        module.reconfigure_limit_batches()
        assert [getattr(trainer, name) for name in limits] == [40, 24, 56]
        assert trainer.num_sanity_val_steps == 16


@pytest.mark.parametrize("order", ["stable", "megatron"])
@pytest.mark.parametrize("form", ["one", "weighted", "unweighted", "dict"])
def test_full_validation_works_with_every_form_of_paths(make, split, sentences, form, order):
    first, second, _ = sentences
    paths = {
        "one": Path(first),
        "weighted": ["30", first, "70", second],
        "unweighted": [Path(first), Path(second)],
        "dict": {"train": first, "validation": Path(second)},
    }[form]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = fit(make(paths, order=order))
    assert len(seen["train"]) == 16
    assert seen["validate"] == split(1, paths, order=order, num_samples=16)
    assert not [warning for warning in caught if "split" in str(warning.message)]


def test_a_missing_split_is_skipped_in_a_fit_and_named_when_asked_for(make, sentences):
    for module in (make(split="1,0,0"), make({"train": sentences[0]})):
        assert fit(module)["validate"] == []
        with pytest.raises(trainio.UsageError, match="there is no test data"):
            pl.Trainer(**QUIET).test(Counter(), module)


@pytest.mark.parametrize("name", ["reset_position_ids", "reset_attention_mask", "eod_mask_loss"])
def test_options_that_bert_cannot_use_are_refused(make, name):
    with pytest.raises(trainio.UsageError, match=name):
        make(**{name: True})


def test_testing_needs_no_max_steps_and_reads_the_whole_split(make, split):
    pl.Trainer(**QUIET).test(model := Counter(), make(), verbose=False)
    assert model.seen["test"] == split(2)


def test_a_fractional_interval_does_not_inflate_validation(make):
    attached(module := make(), max_steps=10_000, val_check_interval=0.25, limit_val_batches=2)
    assert len(module.val_dataloader().dataset) == 16


def test_sizes_and_limits_allow_for_ramp_up(make):
    module = make(global_batch_size=16, rampup_batch_size=[4, 4, 96])
    trainer = attached(module, max_steps=16, limit_val_batches=2)
    assert len(module.train_dataloader().dataset) == 8 * 4 + 4 * 8 + 3 * 12 + 16
    module.reconfigure_limit_batches()
    assert trainer.limit_val_batches * 2 == 2 * 16


def test_loaders_made_during_a_run_do_not_move_the_position(make):
    class Asks(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            module.val_dataloader(), module.train_dataloader()
            assert module.state_dict()["consumed_samples"] == 8 * trainer.global_step

    module = make()
    assert (
        fit(module, max_steps=3, callbacks=[Asks()])["train"] == fit(make(), max_steps=3)["train"]
    )


def test_the_state_refuses_a_changed_setup_and_accepts_a_finished_run(make):
    fit(module := make())
    changed = make(seed=1)
    changed.load_state_dict(module.state_dict())
    with pytest.raises(trainio.DataError, match="`seed` was 1234 when saved, and is 1 now"):
        fit(changed)
    attached(finished := make(), max_steps=2)
    finished.load_state_dict(module.state_dict())
    assert len(finished.train_dataloader()) == 0


def test_t5(sentences):
    first, second, tokenizer = sentences
    paths = {"train": first, "validation": second}
    module = T5PreTrainingDataModule(paths, 64, 32, tokenizer, 2, 4)
    assert len(fit(module, limit_val_batches=1)["train"]) == 8
    assert next(iter(module.val_dataloader()))["text_dec"].shape == (2, 32)
