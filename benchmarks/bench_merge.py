"""Merging a LoRA adapter, beside a script that loads, merges and saves with PEFT."""

import argparse
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import harness
from harness import TRAINIO, in_child

WIDTH, MLP_WIDTH, VOCAB_SIZE = 1024, 3072, 32_000
LAYER = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    "mlp.gate_proj": (MLP_WIDTH, WIDTH),
    "mlp.up_proj": (MLP_WIDTH, WIDTH),
    "mlp.down_proj": (WIDTH, MLP_WIDTH),
}
LAYER_BYTES = 2 * sum(rows * columns for rows, columns in LAYER.values())
LAYERS_PER_SHARD = 40


def write_inputs(folder: str, gigabytes: float, rank: int) -> None:
    """A bfloat16 Llama in shards, and a float32 adapter of all its layers' linear weights."""
    torch, save = import_module("torch"), import_module("safetensors.torch").save_file
    num_layers = max(1, round((gigabytes * 1e9 - 2 * VOCAB_SIZE * WIDTH) / LAYER_BYTES))
    noise = torch.randn(VOCAB_SIZE * WIDTH).mul(0.02).bfloat16()

    def weights(layers: range) -> Iterator[tuple[str, Any]]:
        for layer in layers:
            for norm in ("input_layernorm", "post_attention_layernorm"):
                yield f"model.layers.{layer}.{norm}.weight", torch.ones(WIDTH).bfloat16()
            for at, (name, (rows, columns)) in enumerate(LAYER.items()):
                # No two pages are alike, in case the disk compresses or deduplicates.
                values = noise[7 * layer + at :][: rows * columns].view(rows, columns)
                yield f"model.layers.{layer}.{name}.weight", values.clone()

    base, adapter = Path(folder, "base"), Path(folder, "adapter")
    homes: dict[str, str] = {}
    base.mkdir()
    for start in range(0, num_layers, LAYERS_PER_SHARD):
        shard = dict(weights(range(start, min(start + LAYERS_PER_SHARD, num_layers))))
        if start == 0:
            shard["model.embed_tokens.weight"] = noise.view(VOCAB_SIZE, WIDTH)
            shard["model.norm.weight"] = torch.ones(WIDTH).bfloat16()
        save(shard, base / f"model-{start}.safetensors", {"format": "pt"})
        homes |= dict.fromkeys(shard, f"model-{start}.safetensors")
    index = {"metadata": {}, "weight_map": homes}
    (base / "model.safetensors.index.json").write_text(json.dumps(index))
    import_module("transformers").LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCAB_SIZE,
        hidden_size=WIDTH,
        intermediate_size=MLP_WIDTH,
        num_hidden_layers=num_layers,
        num_attention_heads=8,
        tie_word_embeddings=True,
        dtype="bfloat16",
    ).save_pretrained(base)

    targets = [name.partition(".")[2] for name in LAYER]
    config = import_module("peft").LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    config.save_pretrained(adapter)
    factors = {}
    for layer in range(num_layers):
        for name, (rows, columns) in LAYER.items():
            module = f"base_model.model.model.layers.{layer}.{name}"
            factors[f"{module}.lora_A.weight"] = torch.randn(rank, columns) * 0.02
            factors[f"{module}.lora_B.weight"] = torch.randn(rows, rank) * 0.02
    save(factors, adapter / "adapter_model.safetensors", {"format": "pt"})


def merge_with_peft(base: str, adapter: str, output: str) -> float:
    """The seconds after the imports, until the result is on disk as trainio's is."""
    llama, peft = import_module("transformers").LlamaForCausalLM, import_module("peft")
    started = time.perf_counter()
    model = peft.PeftModel.from_pretrained(llama.from_pretrained(base, dtype="auto"), adapter)
    model.merge_and_unload().save_pretrained(output)
    for file in Path(output).iterdir():
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    return time.perf_counter() - started


def compare(folder: Path, gigabytes: float, args: argparse.Namespace) -> list[list[object]]:
    base, adapter, output = folder / "base", folder / "adapter", folder / "output"
    in_child(write_inputs, str(folder), gigabytes, args.rank)
    contenders: dict[str, Callable[[], harness.Run]] = {
        "`trainio convert --merge-adapter`": lambda: harness.run(
            [TRAINIO, "convert", base, output, "--merge-adapter", adapter]
        ),
        "`cp` + `sync` of the base": lambda: harness.run([*harness.COPY_FOLDER, base, output]),
        "PEFT script": lambda: in_child(merge_with_peft, str(base), str(adapter), str(output)),
    }
    if args.without_peft:
        del contenders["PEFT script"]
    runs: dict[str, list[harness.Run]] = {name: [] for name in contenders}
    for name, once in [*contenders.items()] * args.repeats:
        shutil.rmtree(output, ignore_errors=True)
        os.sync()
        runs[name].append(once())
    if scripts := runs.get("PEFT script"):
        runs["PEFT, after its imports"] = [replace(it, seconds=it.report) for it in scripts]
    seconds = {name: harness.median_seconds(some) for name, some in runs.items()}
    ours = next(iter(seconds.values()))
    return [
        [
            gigabytes,
            name,
            f"{taken:.2f}",
            f"{taken / ours:.1f}",
            f"{max(it.peak_mb for it in runs[name]):,.0f}",
        ]
        for name, taken in seconds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs="+", default=[1], help="of the model, in GB")
    parser.add_argument("--folder", help="where to write; it needs room for twice the model")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--without-peft", action="store_true", help="where the model outgrows memory"
    )
    args, rows = parser.parse_args(), []
    for gigabytes in args.sizes:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            rows += compare(Path(folder), gigabytes, args)
    harness.print_table(
        "Merging a LoRA adapter",
        f"A bfloat16 Llama, with an adapter of rank {args.rank} on every linear weight of its "
        "layers. Each run is a fresh process that ends with its output synced, and has the source "
        f"in the page cache as far as it fits. Median of {args.repeats}, in turns. Peak memory "
        "counts mapped pages.",
        ["GB", "program", "seconds", "times trainio's", "peak MB"],
        rows,
    )


if __name__ == "__main__":
    harness.start(main)
