"""Runs in Bridge's environment: Megatron's and Bridge's own code make iterators from our providers.

Each resumes after 24 samples. Tensors stay on the CPU, and the packages that only Bridge's models
need are stand-ins.
"""

import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch

vars(torch.jit).setdefault("script", lambda function: function)

from megatron.core import parallel_state  # noqa: E402
from megatron.training import argument_utils, arguments, global_vars, training  # noqa: E402

import trainio.megatron  # noqa: E402

corpus = sys.argv[1]
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
parallel_state.initialize_model_parallel()
tensor = torch.tensor
torch.tensor = lambda *args, **kwargs: tensor(*args, **kwargs | {"device": "cpu"})
torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor


def from_megatron():
    sys.argv[1:] = """
        --num-layers 1 --hidden-size 8 --num-attention-heads 1 --max-position-embeddings 8
        --seq-length 8 --micro-batch-size 2 --global-batch-size 8 --train-iters 10
        --eval-interval 10 --eval-iters 1 --eval-micro-batch-size 4 --num-workers 1
        --tokenizer-type NullTokenizer --vocab-size 8 --transformer-impl local
    """.split()  # noqa: SIM905
    args = arguments.parse_and_validate_args()
    model = SimpleNamespace(transformer=args)
    global_vars.set_run_config(argument_utils.pretrain_cfg_container_from_args(args, model))
    global_vars._set_train_state()
    global_vars.get_train_state().consumed_train_samples = 24
    provider = trainio.megatron.DatasetProvider("gpt", corpus, seq_length=8)
    iterators = training.build_train_valid_test_data_iterators(provider)
    return [next(iterator)["tokens"].tolist() for iterator in iterators]


class StandIn(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {}) if name[0].isupper() else MagicMock()


class StandIns:
    def find_spec(self, name, path, target=None):
        if name.startswith(("transformer_engine", "modelopt")):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


def from_bridge():
    sys.meta_path.append(StandIns())
    # These packages import every model family when they are imported themselves.
    root = Path(training.__file__).parents[2]
    for name in ("megatron.bridge", "megatron.bridge.models", "megatron.bridge.models.conversion"):
        sys.modules[name] = StandIn(name)
        sys.modules[name].__path__ = [str(root / name.replace(".", "/"))]
    from megatron.bridge.data.loaders import build_train_valid_test_data_iterators
    from megatron.bridge.data.utils import get_dataset_provider
    from megatron.bridge.training import config
    from megatron.bridge.training.gpt_step import get_batch_from_iterator
    from megatron.bridge.training.state import TrainState

    dataset = trainio.megatron.BridgeDatasetProvider(paths=corpus, seq_length=8, num_workers=1)
    saved = config.ConfigContainer._convert_value_to_dict(dataset)
    assert saved.pop("_target_") == "trainio.megatron.BridgeDatasetProvider"
    assert type(dataset)(**saved) == dataset, "it must survive `run_config.yaml`"
    run = SimpleNamespace(
        dataset=dataset,
        model=None,
        train=config.TrainingConfig(micro_batch_size=2, global_batch_size=8, train_iters=10),
        validation=config.ValidationConfig(eval_interval=10, eval_iters=1, eval_micro_batch_size=4),
    )
    state, group = TrainState(consumed_train_samples=24), torch.distributed.group.WORLD
    provider = get_dataset_provider(dataset)
    iterators = build_train_valid_test_data_iterators(run, state, provider, group)
    stage = {"is_first_pp_stage": True, "is_last_pp_stage": True}
    return [get_batch_from_iterator(it, **stage)["tokens"].tolist() for it in iterators]


print("\n" + json.dumps({"megatron": from_megatron(), "bridge": from_bridge()}))
