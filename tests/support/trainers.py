"""Tiny models and data for the trainers, and what a run of one shows."""

import random
from itertools import accumulate, pairwise
from types import SimpleNamespace

import trainio
from support import EXAMPLE_TOKENIZER, oracle

torch = oracle("torch")
transformers = oracle("transformers")

VOCAB_SIZE = 1536
QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
PLAIN = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "logging_steps": 1}
ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "num_train_epochs": 3, "max_grad_norm": 1}
# Micro batch sizes and accumulations with which two ranks take twelve packs in a step.
SPLITS = [(1, 6), (3, 2), (6, 1)]
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
_OPTIONS = {
    "bloom": {},
    "gpt2": {"n_head": 2},
    "lfm2": _HEADS | {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "mixtral": _HEADS | {"num_local_experts": 4},
    "mpt": {"n_heads": 2},
    "rwkv": {},
}


def tiny(kind="llama", auto="AutoModelForCausalLM", **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 16, "num_hidden_layers": 2}
    options = sizes | {"initializer_range": 0.3} | _OPTIONS.get(kind, _HEADS) | options
    config = transformers.AutoConfig.for_model(kind, **options)
    return getattr(transformers, auto).from_config(config)


def tokenizer():
    loaded = transformers.AutoTokenizer.from_pretrained(EXAMPLE_TOKENIZER)
    loaded.pad_token = loaded.eos_token
    return loaded


def random_samples(count, seed=0):
    """Samples that differ much in length and in trained tokens. Each has a first id of its own."""
    draw, samples = random.Random(seed), []
    for number in range(count):
        ids = [100 + number, *draw.choices(range(100, 1500), k=draw.randint(2, 22))]
        start = draw.randint(1, len(ids) - 1)
        samples.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    return samples


def pack(samples, path, **options):
    options = {"tokenizer": EXAMPLE_TOKENIZER} | options
    trainio.pack(samples, path, **({} if options.get("unpacked") else {"pack_size": 33}) | options)
    return path


def samples_in(dataset):
    return [
        {key: item[key][start:end].tolist() for key in ("input_ids", "labels")}
        for item in dataset
        for start, end in pairwise(accumulate(item["seq_lengths"], initial=0))
    ]


def make(kind, model, dataset, folder, *, is_stock=False, cls=None, parts=(), **arguments):
    """A `Trainer` or an `SFTTrainer`, with plain SGD unless `arguments` say otherwise."""
    package = "transformers" if kind == "Trainer" else "trl"
    configure = transformers.TrainingArguments if kind == "Trainer" else oracle("trl").SFTConfig
    arguments = (
        QUIET | PLAIN | {"save_strategy": "no", "per_device_train_batch_size": 1} | arguments
    )
    parts = {"processing_class": tokenizer()} | dict(parts)
    if isinstance(dataset, list):
        dataset = oracle("datasets").Dataset.from_list(dataset)
        if kind == "Trainer":
            parts["data_collator"] = transformers.DataCollatorForSeq2Seq(tokenizer())
    trainer = cls or getattr(oracle(package if is_stock else f"trainio.{package}"), kind)
    return trainer(model, args=configure(str(folder), **arguments), train_dataset=dataset, **parts)


def run(trainer, resume=None):
    """Trains. Gives each step's gradients, logs and first ids of samples, and the final weights."""
    seen = SimpleNamespace(gradients=[], steps=[[]])

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            gradients = [it.grad.flatten() for it in model.parameters() if it.grad is not None]
            seen.gradients.append(torch.cat(gradients))
            seen.steps[-1].sort()
            seen.steps.append([])

    def training_step(model, inputs, *args):
        ids = inputs["input_ids"]
        firsts = ids[:, 0]
        if "attention_mask" not in inputs:
            # Rows are padded with the id 0, and some models take several planes of positions.
            firsts = ids[(inputs["position_ids"].reshape(-1, *ids.shape)[0] == 0) & (ids != 0)]
        if (inputs["labels"] != -100).any():
            seen.steps[-1] += firsts.tolist()
        return type(trainer).training_step(trainer, model, inputs, *args)

    trainer.add_callback(Watch)
    trainer.training_step = training_step
    trainer.train(resume)
    trainer.remove_callback(Watch)
    seen.steps.pop()
    seen.logs = [it for it in trainer.state.log_history if "loss" in it]
    seen.weights = torch.cat([it.detach().flatten() for it in trainer.model.parameters()])
    return seen


def stock_step(kind, model, samples, folder, **options):
    """One step of the stock trainer on the samples, padded, in one batch."""
    options |= {"per_device_train_batch_size": len(samples), "max_steps": 1}
    return run(make(kind, model, samples, folder, is_stock=True, **options))


def assert_same_step(ours, stock):
    largest = stock.gradients[0].abs().max()
    assert (ours.gradients[0] - stock.gradients[0]).abs().max() < 1e-4 * min(largest, 1)
    for name in stock.logs[0].keys() - {"epoch"}:
        assert abs(ours.logs[0][name] - stock.logs[0][name]) < 1e-4, name


@torch.no_grad()
def mean_loss(model, samples):
    """The mean over all trained tokens, with each sample run alone."""
    losses = []
    for sample in samples:
        logits = model.eval()(torch.tensor([sample["input_ids"]])).logits[0, :-1]
        targets = torch.tensor(sample["labels"][1:])
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        losses.append(loss[targets != -100])
    return torch.cat(losses).mean().item()
