"""`RewardTrainer` on packs against TRL's, which gets each step as one padded batch."""

import pytest

from support.preferences import (
    Case,
    assert_same_metrics,
    compare,
    pack,
    peft,
    stock_evaluation,
    tiny_model,
    token_rows,
    tokenizer,
    transformers,
)
from trainio.errors import UnsupportedError


@pytest.mark.parametrize(("size", "num_micro_batches"), [(2, 2), (1, 4), (4, 1)])
def test_margins_and_centred_rewards(size, num_micro_batches, tmp_path):
    split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": num_micro_batches}
    compare(Case("Reward", {"center_rewards_coefficient": 0.3}), tmp_path, **split)


@pytest.mark.parametrize(
    "case",
    [
        Case("Reward", {"activation_checkpointing": True, "pad_to_multiple_of": 64}),
        Case("Reward", {"activation_checkpointing": True}, reference="peft_config"),
        Case("Reward", reference="adapter"),
        Case("Reward", reference="default"),
        Case("Reward", family="gpt2", config={"attn_pdrop": 0.0}),
    ],
    ids=["checkpointing", "peft_config", "adapter", "path", "gpt2"],
)
def test_options_and_models(case, tmp_path):
    compare(case, tmp_path)


def test_where_eos_pads_the_token_before_it_is_scored(tmp_path):
    eos, sides = tokenizer().eos_token_id, ("chosen_ids", "rejected_ids")
    rows = [
        row | {it: [*row[it], *[eos] * (at % 3)] for it in sides}
        for at, row in enumerate(token_rows("Reward"))
    ]
    padded_by_eos, other = (compare(Case("Reward", eos_pads=it), tmp_path, rows) for it in (1, 0))
    assert abs(padded_by_eos.logs[0]["loss"] - other.logs[0]["loss"]) > 1e-3


def test_evaluation_is_that_of_one_batch(tmp_path):
    case, rows = Case("Reward", {"center_rewards_coefficient": 0.3}), token_rows("Reward")
    dataset = pack("Reward", rows, tmp_path / "packs.parquet")
    metrics = case.ours(dataset, tmp_path, per_device_eval_batch_size=3).evaluate(dataset)
    assert_same_metrics(metrics, stock_evaluation(case, dataset, rows, tmp_path))


def test_an_encoder_is_refused_on_packs_and_trains_on_unpacked_pairs(tmp_path):
    case = Case("Reward", family="bert")
    with pytest.raises(UnsupportedError, match="--unpacked"):
        compare(case, tmp_path)
    compare(case, tmp_path, packing={"unpacked": True})


def test_prompt_tuning_is_refused(tmp_path):
    dataset = pack("Reward", token_rows("Reward"), tmp_path / "pairs.parquet", unpacked=True)
    given = {"peft_config": peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)}
    with pytest.raises(UnsupportedError, match="prompt tuning"):
        Case("Reward").ours(dataset, tmp_path, given=given).train()


def test_a_model_that_pools_otherwise_is_refused(tmp_path):
    class MeanForSequenceClassification(transformers.LlamaForSequenceClassification):
        def forward(self, input_ids, **kwargs):
            outputs = self.model(input_ids, **kwargs)
            return transformers.modeling_outputs.SequenceClassifierOutput(
                logits=self.score(outputs.last_hidden_state).mean(1),
                hidden_states=outputs.hidden_states,
            )

    model = MeanForSequenceClassification(tiny_model("Reward").config)
    dataset = pack("Reward", token_rows("Reward"), tmp_path / "packs.parquet")
    with pytest.raises(UnsupportedError, match="does not score a sequence at its last token"):
        Case("Reward").ours(dataset, tmp_path, given={"model": model}).train()
