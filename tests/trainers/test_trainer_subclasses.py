"""Subclasses of the trainers train rightly, or are refused."""

import inspect

import pytest

from support import oracle
from support.trainers import assert_same_step, make, run, stock_step, tiny, torch, transformers
from trainio.errors import UnsupportedError, UsageError

Trainer = oracle("trainio.transformers").Trainer
WHOLE = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6, "max_steps": 1}


def calling(call):
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")[:, 1:]
            logits = call(model, inputs)[:, : labels.shape[1]]
            total = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum")
            return self.share_of_step(total, num_items_in_batch)

    return Own


@pytest.mark.parametrize(
    "call",
    [
        lambda model, it: model(**it).logits,
        lambda model, it: model(it["input_ids"], position_ids=it["position_ids"]).logits,
        lambda model, it: model.lm_head(model.model(**it)[0]),
    ],
)
def test_a_loss_of_ones_own(packs, samples, tmp_path, call, in_rows):
    ours = run(make("Trainer", tiny(), packs, tmp_path, cls=calling(call), **WHOLE))
    assert_same_step(ours, stock_step("Trainer", tiny(), samples, tmp_path))


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda model, it: model(input_ids=it["input_ids"]), "no `position_ids`"),
        (lambda model, it: model(it["input_ids"][:, :-1]), "no `position_ids`"),
        (lambda model, it: model.model(it["input_ids"]), "no `position_ids`"),
        (lambda model, it: model(**it, attention_mask=it["input_ids"] > 0), "an `attention_mask`"),
        (lambda model, it: model(**it | {"use_cache": True}), "a cache"),
    ],
)
def test_a_loss_that_drops_the_boundaries(packs, tmp_path, call, fault):
    trainer = make("Trainer", tiny(), packs, tmp_path, cls=calling(call), **WHOLE)
    for loop in (trainer.train, lambda: trainer.evaluate(packs)):
        with pytest.raises(UsageError, match=f"with {fault}, so packed"):
            loop()
    assert not any(it._forward_pre_hooks for it in trainer.model.modules())


def test_a_loss_that_builds_on_ours(kind, packs, samples, tmp_path):
    class Own(type(make(kind, tiny(), packs, tmp_path))):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            mean = super().compute_loss(model, inputs)
            return self.share_of_step(mean * self.count_in_batch(inputs), num_items_in_batch)

    ours = run(make(kind, tiny(), packs, tmp_path, cls=Own, **WHOLE))
    assert_same_step(ours, stock_step(kind, tiny(), samples, tmp_path))


def test_a_subclass_of_the_stock_class_as_a_second_base(kind, packs, samples, tmp_path):
    ours = type(make(kind, tiny(), packs, tmp_path))

    class Mine(ours.__bases__[-1]):
        def __init__(self, *args, alpha=1, **kwargs):
            super().__init__(*args, **kwargs)
            self.alpha = alpha

        def _save_checkpoint(self, *args):
            super()._save_checkpoint(*args)

    both = type("Both", (ours, Mine), {})
    trainer = make(kind, tiny(), packs, tmp_path, cls=both, parts={"alpha": 2}, **WHOLE)
    assert trainer.alpha == 2
    assert_same_step(run(trainer), stock_step(kind, tiny(), samples, tmp_path))
    with pytest.raises(UnsupportedError, match="data_collator"):
        both(tiny(), trainer.args, len, packs)


def test_a_mixin_leaves_the_signature():
    mixed = type("Mixed", (Trainer, type("Mixin", (), {})), {})
    assert inspect.signature(mixed) == inspect.signature(transformers.Trainer)
