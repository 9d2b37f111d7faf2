"""A tiny model, its results on samples run one by one, and running the printed settings."""

from functools import partial
from itertools import accumulate, pairwise

from support import oracle

torch = oracle("torch")
transformers = oracle("transformers")


def tiny_llama(vocab_size):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=4096,
        initializer_range=0.3,
    )
    return transformers.LlamaForCausalLM(config)


@torch.no_grad()
def one_by_one(model, items):
    """The logits of every sample, the mean loss over all targets, and their number."""
    logits, total, count = [], 0.0, 0
    for item in items:
        for start, end in pairwise(accumulate(item["seq_lengths"], initial=0)):
            logits.append(model(torch.tensor(item["input_ids"][start:end])[None]).logits[0])
            targets = torch.tensor(item["labels"][start + 1 : end])
            total += torch.nn.functional.cross_entropy(logits[-1][:-1], targets, reduction="sum")
            count += int((targets != -100).sum())
    return torch.cat(logits), float(total / count), count


def paste(settings, folder, monkeypatch, **arguments):
    """Runs a report's settings, or their text, and returns the names that they define.

    `arguments` are what a user would add to the trainer's: none of them bears on the data.
    """
    trl, datasets = oracle("trl"), oracle("datasets")
    arguments = {"output_dir": folder / "run", "use_cpu": True, "bf16": False} | arguments
    load = partial(datasets.load_dataset, cache_dir=str(folder / "cache"))
    pasted = {}
    with monkeypatch.context() as patch:
        patch.setattr(trl, "SFTConfig", partial(trl.SFTConfig, **arguments))
        configure = partial(transformers.TrainingArguments, **arguments)
        patch.setattr("transformers.TrainingArguments", configure)
        patch.setattr(datasets, "load_dataset", load)
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        exec(settings if isinstance(settings, str) else settings.trainer_settings.text, pasted)
    return pasted
