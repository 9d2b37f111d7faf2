"""Runs in NeMo's environment: packs each case with NeMo, and with trainio given NeMo's objects."""

import json
import sys
from pathlib import Path

import numpy as np
from nemo.collections.common.tokenizers.huggingface.auto_tokenizer import AutoTokenizer
from nemo.collections.llm.gpt.data import packed_sequence as theirs

from trainio.compat import nemo as ours


def plain(samples):
    return json.loads(json.dumps(list(samples), default=lambda array: array.tolist()))


for folder in map(Path, sys.argv[1:]):
    case = json.loads((folder / "case.json").read_text())
    source, limit, options = folder / "rows.jsonl", case["max_length"], case["dataset_kwargs"]
    results = {}
    for name, module, extra in (("ours", ours, {"compat": "nemo"}), ("theirs", theirs, {})):
        tokenizer = AutoTokenizer(case["tokenizer"])
        samples = module.tokenize_dataset(source, tokenizer, limit, 0, dict(options), **extra)
        results[name] = {"samples": plain(samples)}
        for algorithm in ("first_fit_shuffle", "first_fit_decreasing"):
            output = folder / f"{name}-{algorithm}.npy"
            metadata = output.with_suffix(".jsonl")
            np.random.seed(case["seed"])
            module.prepare_packed_sequence_data(
                *(source, output, metadata, case["pack_size"], tokenizer, limit, case["seed"]),
                *(algorithm, dict(options)),
                **extra,
            )
            packs = plain(np.load(output, allow_pickle=True))
            results[name][algorithm] = [packs, json.loads(metadata.read_text())]
    (folder / "results.json").write_text(json.dumps(results))
