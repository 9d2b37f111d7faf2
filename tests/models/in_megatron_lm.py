"""Runs Megatron-LM's own code on the CPU, from a command line to a saved checkpoint.

Each job has a command line. Megatron-LM parses it, builds its config and its model, loads what the
flags name, and saves with `save_checkpoint`. The logits go to `logits.pt` beside the saved steps.
If the jobs ask for Transformer Engine's layers, they get stand-ins.
"""

import json
import sys
from pathlib import Path

from without_gpu import logits_of, patch_megatron_core, start_rank

# These choose kernels that a CPU has, and leave the model as it is.
ON_CPU = """
    --transformer-impl local --use-cpu-initialization --distributed-backend gloo
    --no-persist-layer-norm --no-masked-softmax-fusion --no-rope-fusion
    --no-gradient-accumulation-fusion --moe-token-dispatcher-type allgather --no-moe-grouped-gemm
    --micro-batch-size 1 --seq-length 12 --train-iters 20 --lr 1e-4 --mock-data
    --eval-iters 0 --eval-interval 20 --save-interval 20 --no-save-optim --no-save-rng
    --no-one-logger
"""


def build(config, is_bert):
    from megatron.core.models.bert.bert_model import BertModel
    from megatron.core.process_groups_config import ProcessGroupCollection

    if not is_bert:
        groups = ProcessGroupCollection.use_mpu_process_groups()
        return config.get_builder_cls()(config).build_model(groups)
    # BERT has no builder, and the script that trains it is not in the package.
    return BertModel(
        config=config.transformer,
        num_tokentypes=2 if config.bert_binary_head else 0,
        transformer_layer_spec=config.transformer_layer_spec,
        vocab_size=config.vocab_size,
        max_sequence_length=config.seq_length,
        share_embeddings_and_output_weights=config.share_embeddings_and_output_weights,
        add_binary_head=config.bert_binary_head,
    )


def run(job, tokens):
    import torch
    from megatron.training import argument_utils, arguments, checkpointing, global_vars
    from megatron.training.models import BertModelConfig

    is_bert, root = job.get("is_bert", False), Path(job["save"])
    sys.argv = ["pretrain", *ON_CPU.split(), *["--spec", "local"] * is_bert, "--save", str(root)]
    sys.argv += job["flags"]
    global_vars.unset_global_variables()
    args = arguments.parse_and_validate_args()
    model_config = argument_utils.model_config_from_args(
        args, model_config_cls=BertModelConfig if is_bert else None
    )
    data = None if is_bert else argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model_config, data_cfg=data)
    global_vars.set_run_config(config)
    config.finalize()
    # The flag for this would also ask for a GPU's settings. It selects the delta net in torch.
    layers = config.model.transformer
    layers.deterministic_mode = bool(layers.experimental_attention_variant)
    global_vars.initialize_runtime_services(args, training=True)

    model = build(config.model, is_bert)
    if args.pretrained_checkpoint:
        checkpointing.load_checkpoint([model], None, None)
    else:
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            noise = 0.2 * torch.randn(parameter.shape, generator=generator)
            parameter.data.copy_(noise + (parameter.ndim == 1))
    checkpointing.save_checkpoint(7, [model], None, None, 0)
    torch.save(logits_of(model, tokens, is_bert), root / "logits.pt")


if __name__ == "__main__":
    file = Path(sys.argv[1])
    tokens, jobs = json.loads(file.read_text())
    patch_megatron_core()
    if any("transformer_engine" in job["flags"] for job in jobs):
        import stand_ins

        stand_ins.stand_in_for_transformer_engine()
        stand_ins.stand_in_for_recurrent_kernels()
    start_rank(file.parent)
    for job in jobs:
        print(job, flush=True)
        run(job, tokens)
