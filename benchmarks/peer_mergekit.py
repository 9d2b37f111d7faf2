"""mergekit's linear merge, in its own environment: peer_mergekit.py OUTPUT SOURCE..."""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path


def main(output: str, *sources: str) -> None:
    merge, options = import_module("mergekit.merge"), import_module("mergekit.options")
    config = import_module("mergekit.config").MergeConfiguration(
        merge_method="linear",
        models=[{"model": source, "parameters": {"weight": 1.0}} for source in sources],
        dtype="float32",
        out_dtype="bfloat16",
    )
    started = time.perf_counter()
    merge.run_merge(config, output, options.MergeOptions(copy_tokenizer=False, quiet=True))
    for file in Path(output).iterdir():
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    print(json.dumps({"seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main(*sys.argv[1:])
