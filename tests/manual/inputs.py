"""Small files and models, under the names that the pages use."""

import json
import lzma
import shutil
import string

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, SMOLLM2, models, oracle, texts, write_jsonl
from support.mixes import questions
from trainio import checkpoint, connectors

torch = oracle("torch")
GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
GSM8K = "datasets/openai/gsm8k"
HUB_NAMES = (SMOLLM2, GPT2, BERT)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = torch.nn.Linear(1, 16), torch.nn.Linear(16, 16)

    def forward(self, ids):
        return self.head(self.encoder(ids[:, :1].float().sin()))


def write_raw(folder):
    """What a reader has before trainio has prepared any data."""
    _write_text(folder)
    _write_models(folder)
    _write_sources(folder)
    # Without tools and reasoning, which SmolLM2's template would leave out.
    chats = EXAMPLE_CHATS.read_text().splitlines(keepends=True)
    plain = [chat for chat in chats if "tool" not in chat and "reasoning_content" not in chat]
    (folder / "chats.jsonl").write_text("".join(plain))
    shutil.copytree(EXAMPLE_TOKENIZER, folder / "examples" / "tokenizer")
    shutil.copy(EXAMPLE_CHATS, folder / "examples")
    (folder / "qa.csv").write_text("title,body\nWhat is a pack?,Samples in a row.\n")
    write_jsonl(folder / "training.jsonl", [{"input": "2+2?", "output": "4"}] * 3)
    (folder / "images").mkdir()
    for name, size in (("a.png", 100), ("b.png", 2000)):
        (folder / "images" / name).write_bytes(bytes(size))
    (folder / "keys.json").write_text(json.dumps({"s3": {"anonymous": True}}))


def write_prepared(folder, raw):
    """What earlier pages have made. The tokenizers come from the Hub."""
    for name in ("web", "books"):
        trainio.tokenize(raw / name, folder / name, tokenizer=GPT2, append_eod=True)
        trainio.tokenize(raw / name, folder / name, tokenizer=BERT, split_sentences=True)
    for part, file in enumerate(sorted((raw / "web").iterdir())):
        trainio.tokenize(file, folder / "code" / str(part), tokenizer=GPT2, append_eod=True)
    trainio.pack(
        EXAMPLE_CHATS, folder / "train.parquet", tokenizer=EXAMPLE_TOKENIZER, pack_size=512
    )


def small_hub_models(raw):
    """The files of a small model for each name on the Hub."""
    pieces = [*string.ascii_lowercase, *string.digits, *string.punctuation]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces, *(f"##{it}" for it in pieces)]
    wordpiece = {"vocab.txt": "\n".join(words).encode()}
    maths = {str(it.relative_to(raw / "gsm8k")): it.read_bytes() for it in raw.glob("gsm8k/*/*")}
    return {GSM8K: maths, SMOLLM2: raw / "my-model", GPT2: EXAMPLE_TOKENIZER, BERT: wordpiece}


def _write_text(folder):
    text = "".join(texts.real(600_000))
    rows = [{"text": text[start : start + 600]} for start in range(0, 600_000, 600)]
    plain = write_jsonl(folder / "web.jsonl", rows[:500]).read_bytes()
    (folder / "dump.jsonl.xz").write_bytes(lzma.compress(plain, preset=0))
    (folder / "web").mkdir()
    lines = plain.splitlines(keepends=True)
    for part in range(4):
        content = oracle("zstandard").compress(b"".join(lines[part::4]))
        (folder / "web" / f"{part}.jsonl.zst").write_bytes(content)
    (folder / "books").mkdir()
    write_jsonl(folder / "books" / "all.jsonl", rows[500:])
    table = oracle("pyarrow").Table.from_pylist(rows[:20])
    oracle("pyarrow.parquet").write_table(table, folder / "extra.parquet")

    bpe = json.loads((EXAMPLE_TOKENIZER / "tokenizer.json").read_text())["model"]
    (folder / "gpt2-vocab.json").write_text(json.dumps(bpe["vocab"]))
    (folder / "gpt2-merges.txt").write_text("".join(f"{a} {b}\n" for a, b in bpe["merges"]))


def _write_sources(folder):
    """The guide's sources. Their text is made up."""
    pandas, rows = oracle("pandas"), list(zip(questions(200), questions(200, seed=1), strict=True))
    pandas.DataFrame(rows[:30], columns=["title", "body"]).to_excel(folder / "faq.xlsx")
    table = pandas.DataFrame(rows[30:100] * 2, columns=["instruction", "output"])
    oracle("datasets").Dataset.from_pandas(table).save_to_disk(folder / "instructions")
    for subset in ("main", "socratic"):
        (folder / "gsm8k" / subset).mkdir(parents=True)
        for split, part in {"train": rows[100:181], "test": rows[180:]}.items():
            file = folder / "gsm8k" / subset / f"{split}-00000-of-00001.parquet"
            pandas.DataFrame(part, columns=["question", "answer"]).to_parquet(file)


def _write_models(folder):
    model = models.save_model("llama", folder / "my-model")
    peft = oracle("peft")
    adapted = peft.get_peft_model(models.load_model(model), peft.LoraConfig(r=2))
    adapted.save_pretrained(folder / "my-adapter")

    sharded = folder / "output" / "checkpoint-500" / "pytorch_model_fsdp_0"
    weights = {"model": models.tensors_in(model)}
    oracle("torch.distributed.checkpoint").save(weights, checkpoint_id=sharded, no_dist=True)

    run = folder / "megatron-run"
    connectors.import_checkpoint(model, run, to="megatron")
    (run / "release").rename(run / "iter_0002000")
    (run / "latest_checkpointed_iteration.txt").write_text("2000")

    net = Net()
    torch.save({"state_dict": net.state_dict(), "global_step": 1000}, folder / "last.ckpt")
    with checkpoint.Run(folder / "runs" / "a") as saves:
        saves.save(1000, {"model": net})
