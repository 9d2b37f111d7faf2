"""The jobs that wrote the fixtures, which the tests run again. Paths start in their folder."""

import json
from collections import deque
from importlib import import_module
from pathlib import Path

import trainio
from support import oracle
from trainio import _native
from trainio.backend import LocalBackend
from trainio.connectors import Connector

FIXTURES = Path(__file__).with_name("fixtures")
PACKED = {"nemo": "nemo.npy", "bridge": "bridge.parquet", "hf": "hf.parquet"}
TASKS = ("preference", "feedback", "prompts")
TOKENS = "tokens/whole_text_document"
SENTENCES = "tokens/whole_text_sentence"
TOKENIZE = ["tokenize", "texts.jsonl", "--tokenizer", "tokenizer", "--append-eod"]
PACK = ["pack", "texts.jsonl", "--pack-size", "512", "--overflow", "split"]
LARGE_FILE_BYTES = 1 << 20


def texts():
    return [json.loads(line)["text"] for line in Path("texts.jsonl").read_text().splitlines()]


def pack(layout, tokenizer):
    output = f"packed/{PACKED[layout]}"
    return trainio.pack("chats.jsonl", output, tokenizer=tokenizer, pack_size=256, format=layout)


def pack_task(task, folder, tokenizer="tokenizer"):
    pairs = [
        {"question": f"{n}+{n}?", "chosen": f"{2 * n}", "rejected": "No.", "margin": n / 2}
        for n in range(9)
    ]
    options = {"tokenizer": tokenizer, "pack_size": 256, "task": task}
    return trainio.pack(pairs, f"{folder}/{task}.parquet", **options)


def dataset(kind, order, **more):
    """Between them, these need every kind of index."""
    options = {"seq_length": 16, "split": "1,0,0", "num_samples": 24, "cache_dir": "indexes"}
    if kind == "gpt":
        paths = [30, TOKENS, 70, SENTENCES]
    else:
        paths, options["special_tokens"] = SENTENCES, {"cls": 1, "sep": 2, "mask": 3, "pad": 0}
    options |= {"order": order, "tokenizer": "tokenizer", **more}
    return trainio.build_datasets(kind, paths, **options)[0]


def loaders():
    sources = {
        f"{kind} {order}": dataset(kind, order)
        for kind in ("gpt", "bert")
        for order in ("stable", "megatron")
    }
    sources["packed"] = trainio.PackedDataset("packed/hf.parquet")
    return {name: trainio.Loader(it, micro_batch_size=2) for name, it in sources.items()}


def unusual_loaders():
    """One for each option that adds to a state."""
    gpt, ids = dataset("gpt", "stable"), {"bos": 1, "eos": 2, "pad": 0, "sentinels": [3, 4, 5, 6]}
    settings = {
        "ramp": (gpt, {"global_batch_size": 4, "rampup_batch_size": [2, 2, 4]}),
        "schedule": (gpt, {"step_batch_size_schedule": "0:2 64:4"}),
        "cyclic": (gpt, {"sampler": "cyclic"}),
        "batch": (gpt, {"sampler": "batch"}),
        "stages": (dataset("gpt", "stable", stages=[{"start": 1, "paths": TOKENS}]), {}),
        "t5": (dataset("t5", "stable", special_tokens=ids, seq_length_decoder=16), {}),
    }
    return {
        name: trainio.Loader(source, micro_batch_size=2, **options)
        for name, (source, options) in settings.items()
    }


def ids_of(batch):
    return next(
        batch[key] for key in ("tokens", "text", "text_enc", "input_ids") if key in batch
    ).tolist()


class Training:
    """A model, its optimizer and a loader, whose next step depends on all of them and on chance."""

    def __init__(self, torch):
        self.torch, self.model = torch, torch.nn.Linear(16, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.loader = trainio.Loader(dataset("gpt", "stable"), micro_batch_size=2)
        self.state = {"model": self.model, "optimizer": self.optimizer, "loader": self.loader}

    def step(self):
        tokens = self.torch.tensor(next(iter(self.loader))["tokens"]) / 100
        self.optimizer.zero_grad()
        self.model(tokens * self.torch.rand(16)).square().sum().backward()
        self.optimizer.step()
        return self.model.weight[0].tolist()


def fit(max_steps, checkpoint=None):
    """A Lightning trainer after so many steps in all, and the ids that it was given on the way."""
    lightning, torch, seen = oracle("lightning"), oracle("torch"), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            seen.append(ids_of(batch))
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    sizes = {"seq_length": 16, "micro_batch_size": 2, "global_batch_size": 4}
    module = import_module("trainio.lightning").GPTPreTrainingDataModule
    data = module(
        TOKENS, tokenizer="tokenizer", split="1,0,0", index_mapping_dir="indexes", **sizes
    )
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    trainer = lightning.Trainer(
        max_steps=max_steps, accelerator="cpu", **dict.fromkeys(quiet, False)
    )
    trainer.fit(Model(), datamodule=data, ckpt_path=checkpoint)
    return trainer, seen


def train(max_steps, checkpoint=None):
    """Runs our transformers `Trainer` to so many steps in all. Returns the ids it was given."""
    transformers, seen = oracle("transformers"), []
    packs = trainio.PackedDataset("packed/hf.parquet")

    class Watched(import_module("trainio.transformers").Trainer):
        def training_step(self, model, inputs, *args):
            seen.append(ids_of(inputs))
            return super().training_step(model, inputs, *args)

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=packs.record.vocab_size, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    options = {"per_device_train_batch_size": 1, "save_only_model": True, "use_cpu": True}
    args = transformers.TrainingArguments("trainer", max_steps=max_steps, **options)
    Watched(transformers.LlamaForCausalLM(config), args, train_dataset=packs).train(checkpoint)
    return seen


class Shout(Connector):
    """Its result is one file, whose record lies beside it."""

    __module__ = "fixtures"

    def apply(self, output_path):
        output_path.write_text(Path(self).read_text().upper()[:80])


class InProcess:
    """A scheduler of real workers that needs no Ray. It can fail before the output is published."""

    def __init__(self, *, finishes):
        self.finishes, self.tasks = finishes, deque()

    def num_slots(self, num_cpus):
        return 1

    def start(self, job, num_cpus):
        self.worker, self.merger = _native.cluster.Worker(job), _native.cluster.Worker(job)

    def send(self, task):
        self.tasks.append((self.worker, task))

    def send_to_merger(self, task):
        self.tasks.append((self.merger, task))

    def receive(self, timeout):
        worker, task = self.tasks.popleft()
        if "Finish" in task and not self.finishes:
            raise ConnectionError("the cluster is gone")
        return worker.run(task)

    def interrupt(self):
        self.tasks.clear()


def pack_on_cluster(*, finishes):
    options = {"inputs": ["chats.jsonl"], "output": "spread/hf.parquet"}
    options |= {"tokenizer": "tokenizer", "pack_size": 256}
    return _native.pack.pack(options, {}, InProcess(finishes=finishes))


def preprocess(cache, lengths):
    """`lengths` is hidden from the key, so only a stored result can give other ones."""
    pandas = oracle("pandas")

    def build():
        return {"rows": pandas.DataFrame({"length": lengths()}), "longest": max(lengths())}

    return LocalBackend(cache_dir=cache).cache.get_or_build(build, {})
