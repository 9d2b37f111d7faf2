"""Packs chats, fine-tunes SmolLM2 with a LoRA adapter, merges it, and generates."""

import json
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainio

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUT = Path("out/finetune_lora")
NUM_EPOCHS = 10
# Made up, so the model can only have them from this training.
FACTS = {
    "What is the ship called?": "The Blue Heron.",
    "Where is the spare key?": "Under the red lamp.",
    "When does the ferry leave?": "At ten past six.",
    "What does the parrot eat?": "Only dried figs.",
}


def prompt(question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def write_chats(path: Path) -> None:
    with path.open("w") as file:
        for question, answer in FACTS.items():
            messages = [*prompt(question), {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)


def train(model: Any, loader: trainio.Loader) -> list[float]:
    """Gives the mean loss of each epoch."""
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=1e-3)
    epoch_losses = []
    for epoch in range(1, NUM_EPOCHS + 1):
        losses = []
        # A batch keeps its packed chats apart, and has labels only on the replies.
        for batch in loader:
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        epoch_losses.append(sum(losses) / len(losses))
        print(f"epoch {epoch}: loss {epoch_losses[-1]:.3f}")
    return epoch_losses


def reply(model: Any, tokenizer: Any, question: str) -> str:
    inputs = tokenizer.apply_chat_template(
        prompt(question), add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0]
    return str(tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True))


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    write_chats(OUT / "chats.jsonl")
    report = trainio.pack(
        OUT / "chats.jsonl", OUT / "train.parquet", tokenizer=MODEL, pack_size=72, overwrite=True
    )
    print(f"packed {report.num_samples} chats into {report.num_packs} packs")
    loader = trainio.Loader(trainio.PackedDataset(report.output), micro_batch_size=1, tensors=True)

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    adapted = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    losses = train(adapted, loader)
    adapted.save_pretrained(OUT / "adapter")
    assert losses[-1] < losses[0] / 10, "the loss did not fall"

    # The base is stored in bfloat16, which would round away part of the update.
    trainio.checkpoint.convert(
        f"hf://{MODEL}", OUT / "merged", merge_adapter=OUT / "adapter", dtype="fp32", overwrite=True
    )
    merged = AutoModelForCausalLM.from_pretrained(OUT / "merged", dtype="auto")
    with torch.no_grad():
        batch = next(iter(loader))
        difference = (merged(**batch).logits - adapted(**batch).logits).abs().max().item()
    print(f"merged and unmerged logits differ by {difference:.1e}")
    assert difference < 1e-3, "merging changed the model"

    tokenizer = AutoTokenizer.from_pretrained(OUT / "merged")
    for question, answer in FACTS.items():
        generated = reply(merged, tokenizer, question)
        print(question, generated)
        assert generated == answer, "the model did not learn the answer, or where to stop"


if __name__ == "__main__":
    main()
