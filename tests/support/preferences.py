"""Runs trainio's preference trainers on packs, and TRL's on the same steps as padded batches."""

import random
from dataclasses import dataclass, field

import trainio
from support import EXAMPLE_TOKENIZER, oracle

torch, transformers, trl, datasets = map(oracle, ["torch", "transformers", "trl", "datasets"])
peft = oracle("peft")

PACK_SIZE = 160
EOS_ID = 2
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "optim": "sgd",
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": [],
}
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
NOT_COMPARED = ("epoch", "runtime", "per_second", "preparation_time")


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(EXAMPLE_TOKENIZER)


def token_rows(kind, count=14, seed=0):
    """Tokenized pairs, or labelled replies for KTO, of very different lengths."""
    draw = random.Random(seed)

    def ids(most):
        return [draw.randrange(10, 200) for _ in range(draw.randint(2, most))]

    if kind == "KTO":
        return [
            {"prompt_ids": ids(40), "completion_ids": ids(24), "label": draw.random() < 0.6}
            for _ in range(count * 2)
        ]
    sides = ("chosen_ids", "rejected_ids")
    return [
        {"prompt_ids": ids(40), **{it: ids(24) for it in sides}, "margin": draw.randrange(8) / 4}
        for _ in range(count)
    ]


def pack(kind, rows, path, **options):
    options = {"tokenizer": EXAMPLE_TOKENIZER, "overwrite": True} | options
    if not options.get("unpacked"):
        options.setdefault("pack_size", PACK_SIZE)
    trainio.pack(rows, path, task="feedback" if kind == "KTO" else "preference", **options)
    return trainio.PackedDataset(path)


def tiny_model(kind, family="llama", *, seed=0, **changes):
    """A random model. That of seed 1 is the more confident, so KTO's KL from it is positive."""
    sizes = {
        "vocab_size": 200,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "initializer_range": 0.1 + 0.15 * seed,
        "bos_token_id": None,
        "eos_token_id": EOS_ID,
    }
    labels = {"num_labels": 1} if kind == "Reward" else {}
    config = transformers.AutoConfig.for_model(family, **sizes | labels | changes)
    torch.manual_seed(seed)
    if kind == "Reward":
        return transformers.AutoModelForSequenceClassification.from_config(config)
    return transformers.AutoModelForCausalLM.from_config(config)


@dataclass
class Case:
    """A trainer with its options, and how its models are made."""

    kind: str
    options: dict = field(default_factory=dict)
    family: str = "llama"
    config: dict = field(default_factory=dict)
    reference: str = "model"
    eos_pads: bool = False

    def trainer(self, cls, data, folder, *, given=(), **settings):
        args = getattr(trl, f"{self.kind}Config")(folder, **SETTINGS | self.options | settings)
        given = {"processing_class": tokenizer(), **self._models(folder), **dict(given)}
        if self.eos_pads:
            given["processing_class"].pad_token = given["processing_class"].eos_token
        trainer = cls(args=args, train_dataset=data, **given)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def ours(self, data, folder, **settings):
        import trainio.trl

        return self.trainer(getattr(trainio.trl, f"{self.kind}Trainer"), data, folder, **settings)

    def stock(self, batches, folder, **settings):
        """TRL's trainer, which gets these lists of tokenized rows as its batches."""
        batches = [self._for_stock(rows) for rows in batches]

        class Stock(getattr(trl, f"{self.kind}Trainer")):
            def _prepare_dataset(self, dataset, *_):
                return dataset

            def get_train_dataloader(self, *_):
                return torch.utils.data.DataLoader(batches, None, collate_fn=self.data_collator)

            get_eval_dataloader = get_train_dataloader

        rows = datasets.Dataset.from_list(batches[0])
        return self.trainer(Stock, rows, folder, given={"eval_dataset": rows}, **settings)

    def _for_stock(self, rows):
        if self.kind == "KTO":
            before = rows[-1:] + rows[:-1]
            return [
                row | {"KL_completion_ids": other["completion_ids"]}
                for row, other in zip(rows, before, strict=True)
            ]
        if self.kind == "Reward":
            sides = ("chosen_ids", "rejected_ids")
            return [row | {it: row["prompt_ids"] + row[it] for it in sides} for row in rows]
        return rows

    def _models(self, folder):
        def model(seed):
            return tiny_model(self.kind, self.family, seed=seed, **self.config)

        lora = peft.LoraConfig(
            **LORA, task_type="SEQ_CLS" if self.kind == "Reward" else "CAUSAL_LM"
        )
        if self.reference == "peft_config":
            return {"model": model(0), "peft_config": lora}
        if self.reference == "adapter":
            return {"model": peft.get_peft_model(model(0), lora)}
        if self.reference == "default":
            model(0).save_pretrained(f"{folder}/start")
            return {"model": f"{folder}/start"}
        return {"model": model(0)} | ({} if self.kind == "Reward" else {"ref_model": model(1)})


@dataclass
class Run:
    """For each step, the numbers of its packs, its gradient, and what was logged."""

    packs: list
    gradients: list
    logs: list


def train(trainer, **options):
    run = Run([], [], [])

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            trained = [it.grad.flatten() for it in model.parameters() if it.grad is not None]
            run.gradients.append(torch.cat(trained))
            if feed := getattr(trainer, "feed", None):
                run.packs.append(list(feed.step.samples))

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                run.logs.append(dict(logs))

    trainer.add_callback(Watch())
    trainer.train(**options)
    return run


def rows_in(dataset, numbers, rows):
    """Those of the tokenized `rows` that are in these packs, in their order."""
    side = "chosen_ids" if "chosen_ids" in rows[0] else "completion_ids"
    by_ids = {tuple(row["prompt_ids"] + row[side]): row for row in rows}
    batch = dataset.batch(numbers)
    ids, offsets = batch["input_ids"][0].tolist(), batch["cu_seq_lens_q"]
    firsts = batch["chosen_seq" if "chosen_seq" in batch else "sample_seq"]
    return [by_ids[tuple(ids[offsets[at] : offsets[at + 1]])] for at in firsts]


def stock_run(case, run, dataset, rows, folder):
    """What TRL does with each step of `run` as one batch."""
    return train(case.stock([rows_in(dataset, it, rows) for it in run.packs], folder))


def stock_evaluation(case, dataset, rows, folder):
    """What TRL reports with all of `dataset` as one batch."""
    return case.stock([rows_in(dataset, range(len(dataset)), rows)], folder).evaluate()


def assert_same_metrics(ours, theirs):
    ours, theirs = (
        {name: it for name, it in logs.items() if not name.endswith(NOT_COMPARED)}
        for logs in (ours, theirs)
    )
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        assert abs(ours[name] - value) <= 1e-4 * max(1, abs(value)), (name, ours[name], value)


def assert_same_run(ours, theirs):
    assert theirs.gradients
    for got, expected in zip(ours.gradients, theirs.gradients, strict=True):
        assert expected.norm() > 0
        assert (got - expected).norm() <= 1e-4 * expected.norm()
    for got, expected in zip(ours.logs, theirs.logs, strict=True):
        assert_same_metrics(got, expected)


def compare(case, folder, rows=None, *, packing=(), **settings):
    """Checks an epoch of two steps, the second one short, against TRL. Gives our run."""
    rows = rows or token_rows(case.kind)
    dataset = pack(case.kind, rows, folder / "packs.parquet", **dict(packing))
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    run = train(case.ours(dataset, folder, **split | settings))
    assert sorted(it for step in run.packs for it in step) == list(range(len(dataset)))
    assert_same_run(run, stock_run(case, run, dataset, rows, folder))
    return run
