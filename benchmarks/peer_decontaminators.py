"""Times decon or datatrove on one core, and prints the seconds and the rows that it flagged.

It runs in an environment of its own: peer_decontaminators.py PEER CORPUS QUESTIONS FOLDER
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

DATATROVE_ROWS = 400


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def with_decon(corpus: Path, questions: Path, folder: Path) -> dict[str, float]:
    """A run on one row gives the time to build its index, which is taken off."""
    import decon

    rows = corpus.read_bytes().splitlines(keepends=True)
    items = [
        {"eval_key": "test", "split": "test", "fingerprint": str(at)}
        | {"eval_instance_index": at, "doc_id": at}
        | it
        for at, it in enumerate(read_rows(questions))
    ]
    contents = {
        "evals": [f"{json.dumps(it)}\n".encode() for it in items],
        "one": rows[:1],
        "all": rows,
    }
    for name, lines in contents.items():
        (folder / name).mkdir()
        (folder / name / "rows.jsonl").write_bytes(b"".join(lines))
    seconds = {}
    for name in ("one", "all"):
        folders = (str(folder / it) for it in (name, "evals", f"{name}-report"))
        config, started = decon.Config(*folders, worker_threads=1), time.perf_counter()
        decon.detect(config)
        seconds[name] = time.perf_counter() - started
    reports = (folder / "all-report").rglob("*.jsonl")
    flagged = {it["training_line"] for report in reports for it in read_rows(report)}
    work = seconds["all"] - seconds["one"]
    return {"seconds": work, "num_bytes": corpus.stat().st_size, "num_flagged": len(flagged)}


def with_datatrove(corpus: Path, questions: Path, folder: Path) -> dict[str, float]:
    """Its indexer needs lighteval, so the same 12-grams are hashed here. It gets the first rows."""
    import numpy as np
    from datatrove.data import Document
    from datatrove.pipeline.decont import NGramsDecontFilter
    from datatrove.utils.text import ngrams, simplify_text

    step = NGramsDecontFilter(str(folder))
    config, hashes = step.config, []
    for item in read_rows(questions):
        words = step.tokenizer.word_tokenize(simplify_text(item["question"], config.norm_config))
        hashes += [step.hash_func(" ".join(it)) for it in ngrams(words, config.n_grams)]
    np.array(hashes, config.hash_config.np_descr).tofile(folder / "test.index.hashes")
    step.load_index_hashes()
    lines = corpus.read_bytes().splitlines(keepends=True)[:DATATROVE_ROWS]
    started = time.perf_counter()
    kept = [step.filter(Document(json.loads(line)["text"], "")) is True for line in lines]
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "num_bytes": sum(map(len, lines)), "num_flagged": kept.count(False)}


if __name__ == "__main__":
    peer = {"decon": with_decon, "datatrove": with_datatrove}[sys.argv[1]]
    print("\n" + json.dumps(peer(*map(Path, sys.argv[2:]))))
