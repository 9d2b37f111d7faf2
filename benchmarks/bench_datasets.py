"""BERT, GPT and T5 datasets beside megatron-core: samples a second, indexing, and scale."""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import harness
from harness import in_child, memory_mb

BERT, GPT2 = "google-bert/bert-base-uncased", "openai-community/gpt2"
SEQ_LENGTHS = {"bert": 512, "t5": 512, "gpt": 2048}
SPEED_TARGETS = {"bert": 300, "t5": 100, "gpt": 15}
MICRO_BATCH_SIZE = 4
# BERT's `[unused]` tokens. Megatron's T5 recipe also adds its sentinels to BERT's vocabulary.
SENTINELS = list(range(104, 204))


def build_ours(kind: str, paths: Any, num_samples: int, cache: str, **options: Any) -> Any:
    if kind != "gpt":
        options |= {"tokenizer": BERT, "special_tokens": {"sentinels": SENTINELS}}
    options |= {"seq_length": SEQ_LENGTHS[kind], "num_samples": num_samples, "cache_dir": cache}
    return import_module("trainio").build_datasets(kind, paths, split="1", **options)[0]


def import_megatron() -> Callable[..., Any]:
    """A function like `build_ours`, with the same options. Its tokenizer costs nothing to ask."""
    # megatron-core reads this name on import, and torch 2.16 no longer has it.
    vars(import_module("torch.jit")).setdefault("script", lambda function: function)
    package = "megatron.core.datasets"
    builder = import_module(f"{package}.blended_megatron_dataset_builder")
    modules = {kind: import_module(f"{package}.{kind}_dataset") for kind in SEQ_LENGTHS}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed = import_module("torch.distributed")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)

    saved = import_module("huggingface_hub").hf_hub_download(BERT, "tokenizer.json")
    words = json.loads(Path(saved).read_bytes())["model"]["vocab"]
    ids = {"pad": 0, "cls": 101, "bos": 101, "sep": 102, "eos": 102, "mask": 103}
    masked = {
        "tokenizer": SimpleNamespace(
            unique_identifiers={},
            inv_vocab=dict(sorted((id, word) for word, id in words.items())),
            additional_special_tokens_ids=SENTINELS,
            **ids,
        ),
        "masking_probability": 0.15,
        "short_sequence_probability": 0.1,
        "masking_do_full_word": True,
        "masking_do_permutation": False,
        "masking_use_longer_ngrams": False,
    }
    off = ["reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"]
    gpt2 = SimpleNamespace(unique_identifiers={}, vocab_size=50257, eod=50256)
    bert = {"masking_max_ngram": 3, "masking_use_geometric_distribution": False}
    t5 = {"masking_max_ngram": 10, "masking_use_geometric_distribution": True}
    recipes: dict[str, tuple[str, dict[str, Any]]] = {
        "gpt": ("GPTDataset", {"tokenizer": gpt2, **dict.fromkeys(off, False)}),
        "bert": ("BERTMaskedWordPieceDataset", {**masked, **bert, "classification_head": True}),
        "t5": ("T5MaskedWordPieceDataset", {**masked, **t5, "sequence_length_decoder": 128}),
    }

    def build(kind: str, paths: list[str], num_samples: int, cache: str) -> Any:
        name, options = recipes[kind]
        config = getattr(modules[kind], f"{name}Config")(
            random_seed=1234,
            sequence_length=SEQ_LENGTHS[kind],
            blend=import_module(f"{package}.utils").get_blend_from_list(paths),
            split="1",
            path_to_cache=cache,
            **options,
        )
        arguments = getattr(modules[kind], name), [num_samples, 0, 0], lambda: True, config
        return builder.BlendedMegatronDatasetBuilder(*arguments).build()[0]

    return build


def write_blank_corpus(
    prefix: str, num_documents: int, sequences_per_document: int, mean_length: int, seed: int = 0
) -> str:
    """Sequences of random lengths. The `.bin` is a hole, which reads as zeros and takes no disk."""
    np = import_module("numpy")
    random, num_sequences = np.random.default_rng(seed), num_documents * sequences_per_document
    lengths = random.integers(1, 2 * mean_length, num_sequences, "<i4")
    with Path(f"{prefix}.idx").open("wb") as idx, Path(f"{prefix}.bin").open("wb") as tokens:
        idx.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, num_sequences, num_documents + 1))
        lengths.tofile(idx)
        num_bytes = 0
        for block in np.array_split(lengths, 1 + num_sequences // 10**6):
            ends = num_bytes + 2 * np.cumsum(block, dtype="<i8")
            (ends - 2 * block).tofile(idx)
            num_bytes = int(ends[-1])
        np.arange(0, num_sequences + 1, sequences_per_document, "<i8").tofile(idx)
        tokens.truncate(num_bytes)
        if num_sequences > 10**5:
            os.fsync(idx.fileno())  # Or the disk would be busy with this during a timing.
    return prefix


def write_blend(folder: str, num_sources: int, num_documents: int) -> list[str]:
    paths = []
    for seed in range(num_sources):
        prefix = write_blank_corpus(f"{folder}/source{seed}", num_documents, 1, 2048, seed)
        paths += [str(1 + seed % 7), prefix]
    return paths


def tokenize(corpus: str, folder: str) -> dict[str, str]:
    run = import_module("trainio").tokenize
    (sentences,) = run(corpus, f"{folder}/bert", tokenizer=BERT, split_sentences=True).prefixes
    (documents,) = run(corpus, f"{folder}/gpt2", tokenizer=GPT2, append_eod=True).prefixes
    return {"bert": sentences, "t5": sentences, "gpt": documents}


def samples_per_second(batches: Iterable[object], seconds: float) -> float:
    batches = iter(batches)
    next(batches)
    started = time.perf_counter()
    for count, _ in enumerate(batches, 1):
        if (elapsed := time.perf_counter() - started) > seconds:
            return count * MICRO_BATCH_SIZE / elapsed
    raise RuntimeError("the dataset ended before the time was up")


def time_batches(prefixes: dict[str, str], cache: str, seconds: float) -> dict[str, list[float]]:
    """Megatron's rate and both of ours. They take turns, so a busy machine slows all alike."""
    build_theirs, rates = import_megatron(), {}
    for kind, prefix in prefixes.items():
        theirs = build_theirs(kind, [prefix], 10**6, cache)
        loaders = [import_module("torch.utils.data").DataLoader(theirs, MICRO_BATCH_SIZE)]
        for order in ("megatron", "stable"):
            ours = build_ours(kind, prefix, 10**7, cache, order=order)
            options = {"micro_batch_size": MICRO_BATCH_SIZE, "tensors": True, "num_workers": 0}
            loaders.append(import_module("trainio").Loader(ours, **options))
        streams = [iter(loader) for loader in loaders]
        turns = [[samples_per_second(stream, seconds / 3) for stream in streams] for _ in range(3)]
        rates[kind] = [sorted(found)[1] for found in zip(*turns, strict=True)]
    return rates


def show_speed(args: argparse.Namespace, folder: str) -> None:
    prefixes = in_child(tokenize, args.corpus, folder).report
    rates = in_child(time_batches, prefixes, f"{folder}/cache", args.seconds, num_cores=1).report
    rows = [
        [
            *(kind, SEQ_LENGTHS[kind], f"{theirs:,.0f}"),
            *(f"{rate:,.0f} ({rate / theirs:,.0f}x)" for rate in ours),
            f"{SPEED_TARGETS[kind]}x",
        ]
        for kind, (theirs, *ours) in rates.items()
    ]
    harness.print_table(
        "Samples a second",
        f"One core. Batches of {MICRO_BATCH_SIZE} arrive in Python as torch tensors, from a "
        "`DataLoader` for megatron-core and a `Loader` for trainio, both without workers. GPT has "
        f"no attention mask. Median of 3 turns of {args.seconds / 3:.1f} s.",
        ["kind", "length", "megatron-core", "Megatron's order", "stable order", "target"],
        rows,
    )


def time_index(is_ours: bool, kind: str, paths: list[str], num_samples: int, cache: str) -> object:
    import_module("trainio")
    build_theirs = None if is_ours else import_megatron()
    harness.forget_peak_memory()
    before, started, cpu_started = memory_mb("VmRSS"), time.perf_counter(), time.process_time()
    if build_theirs:
        dataset = build_theirs(kind, paths, num_samples, cache)
    else:
        dataset = build_ours(kind, paths, num_samples, cache, order="megatron")
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "added_mb": memory_mb("VmHWM") - before,
        "disk_mb": sum(file.stat().st_size for file in Path(cache).iterdir()) / 1e6,
        "num_samples": len(dataset),
    }


def show_indexing(args: argparse.Namespace, folder: str) -> None:
    count, cache, rows = args.num_samples, f"{folder}/cache", []
    documents = in_child(write_blank_corpus, f"{folder}/gpt", count // 10, 1, 2048).report
    sentences = in_child(write_blank_corpus, f"{folder}/bert", count // 100, 20, 30).report
    blend = in_child(write_blend, folder, 10, count // 100).report
    cases = [("GPT", "gpt", [documents]), ("BERT", "bert", [sentences])]
    for name, kind, paths in [*cases, ("GPT, 10 sources", "gpt", blend)]:
        reports = []
        for is_ours in (False, True):
            run = in_child(time_index, is_ours, kind, paths, count, cache, num_cores=1)
            reports.append(run.report)
            shutil.rmtree(cache)
        if reports[0]["num_samples"] != reports[1]["num_samples"]:
            sys.exit(f"the two indexes for {name} differ in length: {reports}")
        for builder, report in zip(["megatron-core", "trainio"], reports, strict=True):
            seconds = [f"{report[key]:.1f}" for key in ("seconds", "cpu_seconds")]
            sizes = [f"{report[key]:,.0f}" for key in ("added_mb", "disk_mb")]
            ratio = reports[0]["seconds"] / report["seconds"]
            rows.append([name, builder, *seconds, f"{ratio:.1f}x", *sizes])
    harness.print_table(
        f"Megatron's index for {count:,} samples",
        f"One core, one run, an empty cache. GPT has {count // 10:,} documents of 2,048 tokens on "
        f"average, and BERT {count // 100:,} of 20 sentences of 30. Memory is how far the process "
        "grows after its imports, mapped files included. Only trainio syncs and checksums its "
        "index. The target is 3x, in no more memory.",
        ["dataset", "builder", "seconds", "CPU seconds", "speed", "added MB", "disk MB"],
        rows,
    )


def time_first_batch(blend_file: str, num_tokens: int, is_resume: bool, cache: str) -> object:
    trainio, paths = import_module("trainio"), json.loads(Path(blend_file).read_text())
    state_file, num_samples = Path(f"{blend_file}.state"), num_tokens // SEQ_LENGTHS["gpt"]
    before, started = memory_mb("RssAnon"), time.perf_counter()
    loader = trainio.Loader(
        build_ours("gpt", paths, num_samples, cache), micro_batch_size=MICRO_BATCH_SIZE
    )
    if is_resume:
        loader.load_state_dict(json.loads(state_file.read_text()))
    next(iter(loader))
    report = {"seconds": time.perf_counter() - started, "added_mb": memory_mb("RssAnon") - before}
    report["consumed"] = loader.consumed_samples
    loader.seek((num_samples // MICRO_BATCH_SIZE - 100) * MICRO_BATCH_SIZE)
    state_file.write_text(json.dumps(loader.state_dict()))
    return report


def show_start(args: argparse.Namespace, folder: str) -> None:
    blend_file, cache = f"{folder}/blend.json", f"{folder}/cache"
    Path(blend_file).write_text(json.dumps(in_child(write_blend, folder, 1000, 10_000).report))

    def once(exponent: int, is_resume: bool, is_cached: bool) -> harness.Run:
        if not is_cached:
            shutil.rmtree(cache, ignore_errors=True)
        return in_child(time_first_batch, blend_file, 10**exponent, is_resume, cache, num_cores=1)

    rows = []
    for is_cached in (False, True):
        runs = [(6, False), (12, False), (12, True)]
        turns = [[once(*run, is_cached).report for run in runs] for _ in range(3)]
        found = [
            sorted(reports, key=lambda report: report["seconds"])[1]
            for reports in zip(*turns, strict=True)
        ]
        for (exponent, _), report in zip(runs, found, strict=True):
            ratios = [f"{report[key] / found[0][key]:.2f}" for key in ("seconds", "added_mb")]
            rows.append(
                [
                    *("built" if is_cached else "empty", f"10^{exponent}"),
                    f"{report['consumed'] - MICRO_BATCH_SIZE:,}",
                    *(f"{report['seconds']:.2f}", f"{report['added_mb']:.0f}", *ratios),
                ]
            )
    harness.print_table(
        "The first batch of 1,000 weighted sources in the stable order",
        "GPT on one core, 10,000 documents a source, from `build_datasets` to the batch. A run "
        "that starts after sample 0 loads a saved state. Memory is the process's own, without "
        "mapped files. Median of 3. The target for both ratios is 2 at most.",
        ["cache", "tokens", "from sample", "seconds", "added MB", "time ratio", "memory ratio"],
        rows,
    )


def serve_rank(kind: str, prefix: str, cache: str, rank: int, everyone: Any) -> dict[str, Any]:
    peak_mb, is_done = 0.0, threading.Event()

    def watch() -> None:
        nonlocal peak_mb
        while not is_done.wait(0.02):
            peak_mb = max(peak_mb, memory_mb("RssAnon") + memory_mb("VmPTE"))

    threading.Thread(target=watch, daemon=True).start()
    everyone.wait()
    started = time.perf_counter()
    options = {"micro_batch_size": MICRO_BATCH_SIZE, "dp_rank": rank, "dp_size": everyone.parties}
    batches = iter(
        import_module("trainio").Loader(build_ours(kind, prefix, 10**9, cache), **options)
    )
    next(batches)
    seconds = time.perf_counter() - started
    for _ in itertools.islice(batches, 100):
        pass
    everyone.wait()
    is_done.set()
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    shared = [fields[4] for fields in maps if fields[-1].startswith(cache) and "s" in fields[1]]
    return {"seconds": seconds, "own_mb": peak_mb, "inodes": shared}


def serve_ranks(kind: str, prefix: str, cache: str, num_ranks: int) -> object:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(num_ranks, context) as pool:
        everyone = manager.Barrier(num_ranks, timeout=600)
        ranks = [
            pool.submit(serve_rank, kind, prefix, cache, r, everyone) for r in range(num_ranks)
        ]
        return [rank.result() for rank in ranks]


def show_sharing(args: argparse.Namespace, folder: str) -> None:
    num_ranks, rows = 4, []
    prefix = in_child(write_blank_corpus, f"{folder}/large", args.num_documents, 1, 200).report
    for kind in ("gpt", "t5"):
        cache = f"{folder}/cache-{kind}"
        cold, warm = (in_child(serve_ranks, kind, prefix, cache, num_ranks).report for _ in "12")
        files = {str(file.stat().st_ino): file.stat().st_size for file in Path(cache).iterdir()}
        is_shared = len(files) == 1 and all(rank["inodes"] == [*files] for rank in cold + warm)
        rows.append(
            [
                kind,
                *(f"{max(rank['seconds'] for rank in ranks):.1f}" for ranks in (cold, warm)),
                *(f"{sum(files.values()) / 1e6:,.0f}", "yes" if is_shared else "NO"),
                f"{max(rank['own_mb'] for rank in cold + warm):.0f}",
            ]
        )
    harness.print_table(
        f"{num_ranks} ranks on {args.num_documents:,} documents in the stable order",
        f"The ranks start together on {harness.NUM_CORES} cores and read 100 batches each. Seconds "
        "are to the slowest rank's first batch. Own memory is the peak of anonymous memory and "
        "page tables, interpreter included, in any rank, the one that builds too. The target is "
        "under 300 MB.",
        ["kind", "seconds, empty cache", "seconds, built", "index MB", "one shared map", "own MB"],
        rows,
    )


PARTS = {"speed": show_speed, "index": show_indexing, "start": show_start, "ranks": show_sharing}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a JSONL file of English `text`")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=3, help="of each rate")
    parser.add_argument("--num-samples", type=int, default=10**8, help="of Megatron's index")
    parser.add_argument("--num-documents", type=int, default=10**8, help="that the ranks share")
    args = parser.parse_args()
    harness.download_tokenizers(BERT, GPT2)
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[part](args, folder)


if __name__ == "__main__":
    harness.start(main)
