"""The limits on packed files, token files, datasets and loaders."""

import json
import struct
from pathlib import Path

import pytest
from limits import files
from limits.capped import Cap, accepts, put, refuses, report, tries

from support import EXAMPLE_TOKENIZER

BERT = {"kind": "bert", "tokenizer": str(EXAMPLE_TOKENIZER), "masking_do_full_word": False}
BERT |= {f"special_tokens.{name}": id for id, name in enumerate(["cls", "sep", "mask"], 1)}
FIRST_SAMPLE = "print(len(trainio.RunFile('run.toml').datasets[0][0]['tokens']))"


def plan(lengths=(50,) * 8, **options):
    run = {"kind": "gpt", "paths": files.token_file(lengths), "seq_length": 8, "split": "1,0,0"}
    run |= {"micro_batch_size": 1, **options}
    return ["plan", put("run.toml", "".join(f"{k} = {json.dumps(v)}\n" for k, v in run.items()))]


@tries("`seq_length`")
def test_the_length_of_a_sample():
    accepts(plan([1 << 27], seq_length=1 << 26))
    # Within the limit, and beyond the memory.
    refuses(FIRST_SAMPLE, "no memory for a batch")
    refuses(plan(seq_length=(1 << 26) + 1), "must be from 2 to 67108864")


@pytest.mark.full("loader")
def test_the_longest_sample():
    cap = Cap(megabytes=4000, cpu_seconds=120)
    plan([1 << 27], seq_length=1 << 26)
    assert cap.accepts(FIRST_SAMPLE) == f"{1 << 26}\n"


@pytest.mark.parametrize(
    "options",
    [
        {"seq_length": (1 << 26) - 1},
        {"seq_length": 1 << 24, "order": "megatron"},
        {"seq_length": 1 << 17, "create_attention_mask": True},
        {"seq_length": 1 << 26, "classification_head": False, **BERT},
    ],
)
def test_a_plan_does_not_take_the_memory_of_a_sample(options):
    assert report(plan(num_samples=4, **options))["num_steps"] >= 4


@tries("A step that `explain` lists", "Sequences in a GPT sample that `explain` or `origin` lists")
def test_what_explain_lists():
    def explain(*lengths, **options):
        return ["explain", plan(*lengths, **options)[1], "--step=0"]

    refuses(explain(num_samples=1, seq_length=50 * 2**18 + 50), "about 262,145 sequences")
    for key in ("micro_batch_size", "global_batch_size", "dp_size"):
        huge = explain(num_samples=1 << 24, **{key: 1 << 24})
        Cap(megabytes=200, cpu_seconds=3).refuses(huge, "over 1,048,576 documents")
    cap = Cap(megabytes=1000, cpu_seconds=60)
    cap.accepts(explain(num_samples=1, seq_length=50 * 2**18))
    many = {"num_samples": 16, "seq_length": 1 << 17, "global_batch_size": 16}
    cap.refuses(explain([1] * 8, **many), "over 1,048,576 documents")
    long = {"num_samples": 129, "seq_length": 1 << 20, "global_batch_size": 129}
    cap.refuses(explain([1 << 21], **long), "over 134,217,728 tokens")


@pytest.mark.full("loader")
@pytest.mark.parametrize(("lengths", "size", "length"), [([1] * 8, 15, 17), ([1 << 21], 128, 20)])
def test_the_largest_steps_that_explain_lists(lengths, size, length):
    run = plan(lengths, num_samples=size, seq_length=(1 << length) - 1, global_batch_size=size)[1]
    Cap(megabytes=4000, cpu_seconds=120).accepts(["explain", run, "--step=0", "--json"])


@tries("Tokens in a split")
def test_the_length_of_a_run():
    assert report(plan(num_samples=1 << 59))["num_steps"] == 1 << 59
    accepts(["explain", "run.toml", "--step", (1 << 59) - 1])
    refuses(plan(num_samples=(1 << 59) + 1), f"can be {1 << 59} at most")


@tries("Tokens in a document, in the stable order")
def test_the_length_of_a_document():
    accepts(plan([2**31 - 1] * 2))
    command = plan()
    files.token_file([2**31 - 1, 2**31 - 1, 2], per_document=3)
    refuses(command, "has 2^32 tokens or more")


@tries("Sources in a blend")
@pytest.mark.full("loader")
def test_the_sources_of_a_blend():
    cap = Cap(cpu_seconds=300)
    assert len(cap.report(plan(paths=["a"] * 32_767))["splits"][0]["sources"]) == 32_767
    cap.refuses(plan(paths=["a"] * 32_768), "32768 sources are more than 32767")


@tries("In Megatron's order: `seed`", "In Megatron's order: samples")
@tries("In Megatron's order: tokens in a BERT or T5 row")
def test_megatrons_order():
    for options, seed in [({}, 2**32 - 1), (BERT, 2**31 - 2)]:
        accepts(plan(order="megatron", seed=seed, **options))
        refuses(plan(order="megatron", seed=seed + 1, **options), f"takes {seed} at most")
    accepts(plan(order="megatron", seq_length=65_535 + 3, **BERT))
    beyond = [
        ({"num_samples": 2**32}, "samples"),
        # These are within the limit, and beyond the memory.
        ({"num_samples": 2**31}, "sequences and samples"),
        ({"num_samples": 2**31, **BERT}, "rows"),
        ({"num_samples": 2**36 + 1, "paths": [1, "a", 1, "a"]}, "68,719,476,738 samples"),
        ({"seq_length": 65_536 + 3, **BERT}, "65,536 tokens in a row"),
    ]
    for options, cause in beyond:
        refuses(plan(order="megatron", **options), f"{cause}\n\nhint: use the stable order")


@tries("A batch size, or `dp_size`", "Increments of `rampup_batch_size`")
def test_batch_sizes():
    for key in ("micro_batch_size", "global_batch_size", "dp_size"):
        assert report(plan(num_samples=1 << 25, **{key: 1 << 24}))["num_steps"] == 2
        refuses(plan(**{key: (1 << 24) + 1}), "must be from 1 to 16777216")
    ramp = {"num_samples": 1 << 50, "rampup_batch_size": [1, 1, 1 << 49]}
    assert len(report(plan(global_batch_size=65_537, **ramp))["schedule"]) == 65_537
    for size in (65_538, 1 << 24):
        refuses(plan(global_batch_size=size, **ramp), "takes over 65536 increments")


def test_a_long_schedule_takes_linear_time():
    schedule = " ".join(f"{80 * at}:{1 + at % 2}" for at in range(300_000))
    accepts(["explain", plan(num_samples=10**7, step_batch_size_schedule=schedule)[1], "--step=0"])


@tries("Samples on a rank under the cyclic sampler")
def test_the_cyclic_sampler():
    accepts(plan(sampler="cyclic", num_samples=2**32 - 1))
    refuses(plan(sampler="cyclic", num_samples=2**32), "under 2^32 samples a rank")


@tries("`plan_packs`: a length or `pack_size`")
def test_lengths_to_plan():
    assert accepts("print(trainio.plan_packs([2**32 - 1, 1, 2**31], 2**32 - 1).num_packs)") == "2\n"
    refuses("trainio.plan_packs([2**32], 2**32 - 1)", "at most 4,294,967,295")


@tries("`PackedDataset`: a size or multiple", "`PackedDataset`: `max_num_samples`")
def test_the_options_of_packed_batches():
    files.npy_file([files.pack()])
    batch = "trainio.PackedDataset('a.npy', eos_id=0, {}).batch([0])".format
    accepts(batch("pack_size=2**30"))
    for options in ("pack_size=2**30 + 1", "pack_size=8, pad_seq_length_to_mult=2**30 + 1"):
        refuses(batch(options), "must be from 1 to 1073741824")
    # These are within the limits, and beyond the memory.
    refuses(batch("pack_size=8, max_num_samples=2**32 - 1"), "is too large")
    dense = "pack_size=2**20, pad_to_max_length=True, return_cu_seqlen=False"
    refuses(batch(dense), "does not fit in memory")
    refuses(batch("pack_size=8, max_num_samples=2**32"), "is too large")


@tries("An id or offset in a pack")
def test_the_ids_of_a_pack():
    def count(id):
        return ["inspect", files.npy_file([files.pack(files.sizes([5, id]))])]

    accepts(count(2**31 - 1))
    refuses(count(2**31), "outside 0 to 2147483647")
    far = files.pack().replace(b"](K\x00e", files.sizes([0, 2**31]))
    refuses(["inspect", files.npy_file([far])], "outside 0 to 2147483647")


@pytest.mark.full("pack")
def test_millions_of_samples_pack_and_load_in_less_memory_than_their_ids():
    """Megatron-Bridge's reports 382 and 6125, and Nemotron's 71."""
    lines = [json.dumps({"text": " a" * length}) + "\n" for length in range(20, 100)]
    put("a.jsonl", "".join(lines) * 25_000)
    cap = Cap(cpu_seconds=300)
    job = ["pack", "a.jsonl", "--tokenizer", EXAMPLE_TOKENIZER, "--pack-size", 512, "-o", "a.npy"]
    packed = cap.report([*job, "--workers", 2])
    assert packed["num_samples"] == 2_000_000 and 4 * packed["num_tokens"] > cap.megabytes << 20
    script = (
        "packs = trainio.PackedDataset('a.npy'); print(len(packs), len(packs[-1]['input_ids']) > 0)"
    )
    assert cap.accepts(script) == f"{packed['num_packs']} True\n"


@tries("Packs of a foreign `.npy` that each share a value with the one before")
def test_a_chain_of_packs():
    def count(length):
        links = [b"h%cq%c" % (at, at + 1) for at in range(length)]
        first = files.pack(b"](K\x05K\x06e" + files.REMEMBER)
        return ["inspect", files.npy_file([first, *map(files.pack, links)])]

    assert report(count(64))["num_packs"] == 65
    refuses(count(65), "refer to each other more than 64 deep")


def test_a_pack_that_shares_with_very_many_takes_linear_time():
    numbers = [struct.pack("<I", at) for at in range(150_000)]
    shared = files.text("all") + b"](" + b"".join(b"j" + at for at in numbers) + b"e"
    files.npy_file([*[b")\x94"] * len(numbers), files.pack(more=shared)])
    script = "print(trainio.PackedDataset('a.npy', style='hf')[150_000]['input_ids'])"
    assert Cap(cpu_seconds=5).accepts(script) == "[5 6]\n"


@tries("Faults that `verify` counts in a packed file")
def test_verify_stops_counting():
    done = Cap().run(["verify", files.npy_file([b"N"] * 5000), "--json"])
    assert (done.returncode, json.loads(done.stdout)["num_faults"]) == (1, 1000)


def test_the_counts_of_several_records_cannot_overflow():
    for name in ("a.npy", "b.npy"):
        rows = put("a.jsonl", json.dumps({"text": name}))
        accepts(["pack", rows, "--tokenizer", EXAMPLE_TOKENIZER, "--pack-size", 8, "-o", name])
        record = json.loads(Path(f"{name}.trainio.json").read_text())
        record["counts"]["num_tokens"] = 2**63
        put(f"{name}.trainio.json", json.dumps(record))
    accepts("trainio.PackedDataset('*.npy').batch([0, 1])")
    assert "does not hold the packs that its record" in Cap().run(["verify", "*.npy"]).stdout
