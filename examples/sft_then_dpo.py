"""Fine-tunes SmolLM2 on packed chats, then teaches it with DPO on packed pairs to be brief."""

import random
from itertools import permutations
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, SFTConfig

import trainio
from trainio.trl import DPOTrainer, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUT = Path("out/sft_then_dpo")
NUM_CHATS, NUM_PAIRS, NUM_HELD_OUT = 48, 32, 16
THINGS = ["cup", "boat", "door", "hat", "kite", "lamp", "chair", "coat", "bike", "box"]
COLOURS = ["red", "blue", "green", "yellow", "black", "white", "brown", "pink"]
SETTINGS: dict[str, Any] = {
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "num_train_epochs": 1,
    "activation_checkpointing": False,
    "bf16": False,
    "use_cpu": True,
    "logging_steps": 4,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def make_pairs() -> list[dict[str, Any]]:
    """Questions about different things, each with a brief answer and a wordy one."""
    draw, pairs = random.Random(0), []
    for thing, other in permutations(THINGS, 2):
        colour, other_colour = draw.sample(COLOURS, 2)
        facts = draw.sample([f"The {thing} is {colour}.", f"The {other} is {other_colour}."], 2)
        question = f"{' '.join(facts)} What colour is the {thing}?"
        wordy = f"As you said, the {thing} is {colour}."
        pairs.append(
            {
                "prompt": [
                    {"role": "system", "content": "Answer."},
                    {"role": "user", "content": question},
                ],
                "chosen": [{"role": "assistant", "content": f"{colour.title()}."}],
                "rejected": [{"role": "assistant", "content": wordy}],
            }
        )
    return draw.sample(pairs, len(pairs))


def pack(rows: list[dict[str, Any]], name: str, **options: Any) -> trainio.PackedDataset:
    output = OUT / f"{name}.parquet"
    report = trainio.pack(rows, output, tokenizer=MODEL, overwrite=True, **options)
    print(f"packed {report.num_samples} samples into {report.num_packs} packs of {output}")
    return trainio.PackedDataset(output)


def lora() -> Any:
    return LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")


def count_brief_answers(model: Any, tokenizer: Any, pairs: list[dict[str, Any]]) -> int:
    """Generates an answer to each question, and counts those that are the preferred one."""
    inputs = tokenizer.apply_chat_template(
        [pair["prompt"] for pair in pairs],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    )
    ids = model.eval().generate(**inputs, max_new_tokens=12, do_sample=False, use_cache=True)
    answers = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    print(pairs[0]["prompt"][-1]["content"], "->", answers[0])
    return sum(it == pair["chosen"][0]["content"] for it, pair in zip(answers, pairs, strict=True))


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    pairs = make_pairs()
    held_out, pairs = pairs[:NUM_HELD_OUT], pairs[NUM_HELD_OUT:]

    # Three in four of the chats are wordy, so the model learns both styles and favours that one.
    chats = [
        {"messages": pair["prompt"] + pair["rejected" if number % 4 else "chosen"]}
        for number, pair in enumerate(pairs[:NUM_CHATS])
    ]
    sft = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        args=SFTConfig(OUT / "sft", learning_rate=1e-3, **SETTINGS),
        train_dataset=pack(chats, "chats", pack_size=200),
        processing_class=tokenizer,
        peft_config=lora(),
    )
    sft.train()
    model = sft.model.merge_and_unload()
    brief_before = count_brief_answers(model, tokenizer, held_out)

    # The reference is the model with the new adapter turned off, which is the result of SFT.
    dpo = DPOTrainer(
        model,
        args=DPOConfig(OUT / "dpo", learning_rate=6e-4, **SETTINGS),
        train_dataset=pack(pairs[-NUM_PAIRS:], "pairs", task="preference", pack_size=400),
        eval_dataset=pack(held_out, "held-out", task="preference", pack_size=400),
        processing_class=tokenizer,
        peft_config=lora(),
    )
    dpo.train()
    dpo.save_model()
    metrics = dpo.evaluate()
    brief_after = count_brief_answers(dpo.model, tokenizer, held_out)

    # Rewards are measured from the reference, so the margin was 0 before DPO.
    accuracy, margin = metrics["eval_rewards/accuracies"], metrics["eval_rewards/margins"]
    print(f"held-out pairs: accuracy {accuracy:.2f}, margin {margin:.2f}")
    print(f"brief and right answers: {brief_before} -> {brief_after} of {NUM_HELD_OUT}")
    if accuracy < 0.9 or margin < 0.1:
        raise SystemExit("DPO did not learn the preference")
    if brief_after < brief_before + NUM_HELD_OUT // 2:
        raise SystemExit("the model's own answers did not become brief")


if __name__ == "__main__":
    main()
