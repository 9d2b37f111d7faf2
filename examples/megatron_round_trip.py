"""Imports a Hub model, trains it for a step in megatron-core, and exports it for transformers."""

import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

import megatron_on_cpu  # noqa: F401
import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainio.connectors import export_checkpoint, import_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUT = Path("out/megatron_round_trip")
TEXT = "The ferry leaves the north harbour at ten past six, and the parrot eats only dried figs."


def build_model(args: Namespace) -> Any:
    """A model of the Llama family, from the flags that Megatron-LM saves with its weights."""
    config = TransformerConfig(
        num_layers=args.num_layers,
        hidden_size=args.hidden_size,
        ffn_hidden_size=args.ffn_hidden_size,
        num_attention_heads=args.num_attention_heads,
        num_query_groups=args.num_query_groups,
        normalization=args.normalization,
        layernorm_epsilon=args.norm_epsilon,
        add_bias_linear=args.add_bias_linear,
        activation_func=torch.nn.functional.silu,
        gated_linear_unit=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(normalization=args.normalization),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
    )


def megatron_logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    length = tokens.shape[1]
    is_hidden = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    logits: torch.Tensor = model(tokens, torch.arange(length)[None], is_hidden)
    return logits


def loss_of(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:])


def check_logits(what: str, source: str | Path, tokens: torch.Tensor, ours: torch.Tensor) -> None:
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(tokens).logits
    difference = (ours - theirs).abs().max().item()
    print(f"{what}: megatron-core's and transformers' logits differ by {difference:.1e}")
    assert difference < 1e-3, f"the {what} changed the model"


def main() -> None:
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids

    import_checkpoint(f"hf://{MODEL}", OUT / "imported", to="megatron", overwrite=True)
    start = str(OUT / "imported" / "release")
    args = dist_checkpointing.load_common_state_dict(start)["args"]
    model = build_model(args)
    loaded = dist_checkpointing.load({"model": model.sharded_state_dict()}, start)
    model.load_state_dict(loaded["model"])
    before = megatron_logits(model, tokens)
    check_logits("import", MODEL, tokens, before)

    loss_of(before, tokens).backward()  # type: ignore[no-untyped-call]
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    after = megatron_logits(model, tokens)
    first, second = (loss_of(logits, tokens).item() for logits in (before, after))
    print(f"one step: loss {first:.2f} -> {second:.2f}")
    assert second < first - 0.1, "the loss did not fall"

    # With `args` beside the weights, as Megatron-LM saves them, the export needs no config.
    trained = OUT / "trained"
    shutil.rmtree(trained, ignore_errors=True)
    trained.mkdir()
    dist_checkpointing.save({"model": model.sharded_state_dict(), "args": args}, str(trained))
    export_checkpoint(trained, OUT / "exported", overwrite=True)
    check_logits("export", OUT / "exported", tokens, after)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
