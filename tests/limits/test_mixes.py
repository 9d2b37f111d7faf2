"""The limits on what `pack` writes: the copies of a row, and the columns of prompts."""

from limits.capped import Cap, put, refuses, report, tries

from support import EXAMPLE_TOKENIZER


def repeated(num_rows, repeat):
    put("a.jsonl", "".join(f'{{"text": "{number}"}}\n' for number in range(num_rows)))
    mix = put("mix.toml", f'[[sources]]\npath = "a.jsonl"\nrepeat = {repeat}\n')
    options = ["--tokenizer", EXAMPLE_TOKENIZER, "--workers", 1, "--pack-size", 64, "--overwrite"]
    return ["pack", "--mix", mix, *options, "-o", "a.npy"]


@tries("Copies of one row in a mix")
def test_the_copies_of_a_row():
    assert report(repeated(1, 10_000))["num_samples"] == 10_000
    for repeat in (10_001, 10**18):
        refuses(repeated(1, repeat), "10,000")


@tries("Samples in a packed file, copies included")
def test_the_samples_of_a_file():
    Cap(cpu_seconds=60).refuses(repeated(2**19, 2**13), "4,294,967,296 samples")


@tries("Different columns in a file of prompts")
def test_the_columns_of_prompts():
    def prompts(num_others):
        put("a.jsonl", "".join(f'{{"prompt": "a", "c{it}": 1}}\n' for it in range(num_others)))
        options = ["--tokenizer", EXAMPLE_TOKENIZER, "--workers", 1, "--overwrite"]
        return ["pack", "a.jsonl", "--task", "prompts", *options, "-o", "a.parquet"]

    assert report(prompts(999))["num_samples"] == 999
    refuses(prompts(1000), "1,000 different columns")
