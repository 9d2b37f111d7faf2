"""Megatron-Bridge reads our files and we read its. Prints the number of batches compared."""

import json
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch.jit
from agreement import OPTIONS, check_metadata, compare, stand_in_tokenizer, their_packs

import trainio

# Bridge's package roots import Transformer Engine, which needs a GPU. Its data code does not.
vars(torch.jit).setdefault("script", lambda function: function)
for name in ("megatron.bridge", "megatron.bridge.data", "megatron.bridge.data.builders"):
    package = ModuleType(name)
    package.__path__ = list(find_spec(name).submodule_search_locations)
    sys.modules[name] = package
packing, parquet, npy = (
    import_module(f"megatron.bridge.data.packing.{name}")
    for name in ("algorithms", "parquet", "gpt_sft")
)
builder = import_module("megatron.bridge.data.builders.gpt_sft")

folder = Path(sys.argv[1])
reports = json.loads((folder / "reports.json").read_text())
eos_id = trainio.PackedDataset(reports[0]["output"]).record.pad_id
tokenizer = stand_in_tokenizer(eos_id)

files = [(r["output"], r["metadata"], 768, m) for r, m in zip(reports[:3], (1, 8, 1), strict=True)]
for multiple in (1, 4):
    packs, metadata = their_packs(packing, eos_id, multiple)
    shards = folder / f"theirs-{multiple}"
    shards.mkdir()
    parquet.write_packed_parquet(packs[:9], shards / "0.idx.parquet", row_group_size=4)
    parquet.write_packed_parquet(packs[9:], shards / "1.idx.parquet")
    (shards / "metadata.jsonl").write_text(json.dumps([metadata]))
    files.append((shards, shards / "metadata.jsonl", 128, multiple))

count = 0
for path, metadata_path, pack_size, multiple in files:
    is_npy = Path(path).suffix == ".npy"
    reader = npy.GPTSFTPackedDataset if is_npy else parquet.GPTSFTPackedParquetDataset
    for options in OPTIONS:
        compat = "nemo" if options.keys() & {"answer_only_loss", "return_cu_seqlen"} else None
        options = options | {
            "pack_metadata_file_path": str(metadata_path),
            "pad_seq_to_mult": multiple,
        }
        theirs = reader(
            str(path),
            tokenizer,
            max_seq_length=pack_size,
            prompt_template="{text}{answer}",
            **options,
        )
        ours = trainio.PackedDataset(path, style="bridge", eos_id=eos_id, compat=compat, **options)
        count += compare(theirs, ours)

check_metadata(packing, reports[0]["output"], reports[0]["metadata"])
for report in [*reports[:2], reports[3]]:
    pasted = {}
    exec(report["trainer_settings"]["text"], pasted)
    train, valid, _ = builder.GPTSFTDatasetBuilder(pasted["dataset"], tokenizer).build()
    count += compare(train, trainio.PackedDataset(report["output"]))
    if report["valid_output"]:
        count += compare(valid, trainio.PackedDataset(report["valid_output"]))
print(count)
