"""NeMo 2.5 reads our files and we read NeMo's. Prints the number of batches compared."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from agreement import OPTIONS, check_metadata, compare, stand_in_tokenizer, their_packs
from nemo.collections.llm.gpt.data.core import GPTSFTPackedDataset
from nemo.utils import sequence_packing_utils as packing

import trainio

folder = Path(sys.argv[1])
reports = json.loads((folder / "reports.json").read_text())
eos_id = trainio.PackedDataset(reports[0]["output"]).record.pad_id
tokenizer = stand_in_tokenizer(eos_id)

packs, metadata = their_packs(packing, eos_id)
np.save(folder / "theirs.npy", packs)
(folder / "theirs.jsonl").write_text(json.dumps([metadata]))
files = [(folder / "theirs.npy", folder / "theirs.jsonl", 128)]
files += [(report["output"], report["metadata"], report["pack_size"]) for report in reports[:2]]

count = 0
for path, metadata_path, pack_size in files:
    for options in OPTIONS:
        options = options | {"pack_metadata_file_path": str(metadata_path)}
        theirs = GPTSFTPackedDataset(
            str(path),
            tokenizer,
            max_seq_length=pack_size,
            prompt_template="{text}{answer}",
            **options,
        )
        ours = partial(trainio.PackedDataset, path, eos_id=eos_id, **options)
        count += compare(theirs, ours(compat="nemo-2.5"))
        if not options.keys() & {"answer_only_loss", "return_cu_seqlen", "max_num_samples"}:
            count += compare(theirs, ours(), {"cu_seqlens_unpadded", "cu_seqlens_unpadded_argmin"})

report = reports[0]
check_metadata(packing, report["output"], report["metadata"])
pasted = {}
exec(report["trainer_settings"]["text"], pasted)
module = pasted["data"]
module.tokenizer = tokenizer  # As `llm.finetune` sets it, from the model.
module.prepare_data()
module._create_dataloader = lambda dataset, mode: dataset
for theirs, key in [
    (module.train_dataloader(), "output"),
    (module.val_dataloader(), "valid_output"),
]:
    count += compare(theirs, trainio.PackedDataset(report[key], compat="nemo-2.5"))
print(count)
