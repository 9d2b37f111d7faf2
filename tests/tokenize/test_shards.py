"""Threads and shards change no byte, and `merge` takes only what belongs together."""

import gzip
import resource
import shutil
from pathlib import Path

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, cli_report, corpora, hub_folder, oracle
from support.pretraining import UNUSUAL_TEXTS, documents_of, folder_content, jsonl, manual, pair

TEXTS = [*manual()[:600], *UNUSUAL_TEXTS]
OPTIONS = {"append_eod": True, "on_bad_row": "skip"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    (folder / "a.jsonl").write_bytes(jsonl(TEXTS[:400]) + b"{}\n" + jsonl(TEXTS[400:]) + b"[]\n")
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(jsonl(TEXTS[::3])))
    table = oracle("pyarrow").table({"text": TEXTS})
    oracle("pyarrow.parquet").write_table(table, folder / "c.parquet", row_group_size=50)
    (folder / "d.txt").write_text("\r\n\r\n".join(manual()[:300]))
    return folder


def written(report):
    return folder_content(Path(report.prefixes[0]).parent)


def shards(tokenize, source, count, **options):
    return [tokenize(source, shard=(index, count), **options).prefixes[0] for index in range(count)]


@pytest.mark.parametrize("split_sentences", [False, True])
def test_any_number_of_workers_gives_the_same_files(tokenize, sources, split_sentences):
    options = {"split_sentences": split_sentences, **OPTIONS}
    first, *others = (written(tokenize(sources, workers=n, **options)) for n in (1, 2, 3, 16))
    assert others == [first] * 3


@pytest.mark.parametrize("count", [1, 2, 3, 7, 40])
@pytest.mark.parametrize("pattern", ["a.jsonl", "*"])
def test_merged_shards_are_a_single_run(tokenize, sources, tmp_path, pattern, count):
    options = {"text_rows": "paragraph", **OPTIONS}
    whole = tokenize(sources / pattern, **options)
    prefixes = shards(tokenize, sources / pattern, count, **options)
    report = trainio.merge(reversed(prefixes), tmp_path / "merged" / "corpus_text_document")

    assert folder_content(tmp_path / "merged") == written(whole)
    totals = ["num_documents", "num_tokens", "num_empty_documents", "num_skipped_rows"]
    assert [report[name] for name in totals] == [whole[name] for name in totals]
    assert report.num_skipped_rows == 2


def test_shards_of_one_file_are_about_equal(tokenize, sources):
    prefixes = shards(tokenize, sources / "a.jsonl", 3, **OPTIONS)
    sizes = [trainio.TokenFile(prefix).num_tokens for prefix in prefixes]
    assert max(sizes) < 1.5 * min(sizes)


def test_a_shard_that_gets_nothing_says_so(tokenize, sources):
    reports = [tokenize(sources / "b.jsonl.gz", shard=(index, 2)) for index in range(2)]
    empty = min(reports, key=lambda report: report.num_documents)
    assert (empty.num_documents, "only 1 part" in empty.notes[0]) == (0, True)


def test_the_commands_shard_and_merge_by_glob(tokenize, sources, tmp_path):
    command = ["tokenize", sources / "c.parquet", "--tokenizer", EXAMPLE_TOKENIZER]
    for index in range(11):
        cli_report(*command, "--shard", f"{index}/11", "-o", tmp_path / f"part{index}")
    merge = ["merge", tmp_path / "part*_text_document", "-o", tmp_path / "all"]

    assert [cli_report(*merge)["cached"] for _ in range(2)] == [False, True]
    assert pair(tmp_path / "all") == pair(tokenize(sources / "c.parquet").prefixes[0])
    reused = cli(*command, "--shard", "1/11", "-o", tmp_path / "part0")
    assert "each shard needs an output of its own" in reused.stderr
    piped = cli("tokenize", "-", *command[2:], "--shard", "0/2", "-o", tmp_path / "p", input="a")
    assert (piped.returncode, "cannot be split into shards" in piped.stderr) == (2, True)


def test_merge_refuses_what_does_not_belong_together(tokenize, sources, tmp_path):
    source = sources / "c.parquet"
    first, second, third = shards(tokenize, source, 3)
    whole = tokenize(source).prefixes[0]

    def other(source=source, **options):
        return tokenize(source, **options).prefixes[0]

    cases = [
        ([first, third], "missing 1 shard: `1/3`"),
        ([first, second, second, third], "given twice"),
        ([first, second, other(shard="1/3"), third], "both are shard 1/3"),
        ([first, other(shard="1/2")], "shards 0/3 and 1/2"),
        ([first, second, other(shard="2/3", append_eod=True)], "`eod_id` changed from 2 to null"),
        ([first, second, other(sources / "d.txt", shard="2/3")], "different inputs"),
        ([whole, first, second, third], "only the second is a shard"),
        ([whole, other(dtype="int32")], "`uint16` and `int32`"),
        ([whole, other(tokenizer=hub_folder("openai-community/gpt2"))], "tokenizers differ"),
    ]
    for prefixes, message in cases:
        with pytest.raises(trainio.DataError, match=message):
            trainio.merge(prefixes, tmp_path / "merged" / "all")
    assert folder_content(tmp_path / "merged") == {}
    with pytest.raises(trainio.UsageError, match="both an input and the output"):
        trainio.merge([whole], whole, overwrite=True)


def test_whole_corpora_merge_in_the_order_given(tokenize, tmp_path):
    first, second = (tokenize(jsonl(texts)).prefixes[0] for texts in (TEXTS[:9], TEXTS[9:20]))
    trainio.merge([second, first], tmp_path / "all")
    assert documents_of(tmp_path / "all") == documents_of(second) + documents_of(first)
    with pytest.raises(trainio.ExistsError, match="not the merge of these files"):
        trainio.merge([first, second], tmp_path / "all")


def test_merge_notices_one_changed_token_and_a_half_copied_shard(tokenize, sources, tmp_path):
    first, second = shards(tokenize, sources, 2, **OPTIONS)
    with Path(f"{second}.bin").open("r+b") as file:
        file.seek(5000)
        file.write(b"\xff\xff")
    with pytest.raises(trainio.DataError, match="has checksum"):
        trainio.merge([first, second], tmp_path / "merged" / "all")

    shutil.copy(f"{first}.bin", tmp_path / "merged")
    with pytest.raises(trainio.NotFoundError, match="may not have ended"):
        trainio.merge(tmp_path / "merged", tmp_path / "all")


def test_planning_and_merging_need_no_descriptor_for_each_shard(tmp_path):
    num_descriptors, num_shards = 24, 72

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (num_descriptors, num_descriptors))

    source = tmp_path / "in"
    source.mkdir()
    for index in range(num_shards):
        (source / f"{index:02}.jsonl").write_text(f'{{"text": "{index}"}}\n')
    # Ids as text spare each shard the loading of a tokenizer.
    ids = {"tokenizer_type": "NullTokenizer", "vocab_size": num_shards}
    for index in range(num_shards):
        trainio.tokenize(source, tmp_path / f"shards/{index}", shard=(index, num_shards), **ids)

    flags = ["--tokenizer-type", "NullTokenizer", "--vocab-size", num_shards]
    cli_report("tokenize", source, "-o", tmp_path / "whole/all", *flags, preexec_fn=limit)
    merged = tmp_path / "merged/all_text_document"
    cli_report("merge", tmp_path / "shards", "-o", merged, preexec_fn=limit)
    assert folder_content(tmp_path / "merged") == folder_content(tmp_path / "whole")


def test_merging_unrelated_files_needs_no_descriptor_for_each(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))

    (tmp_path / "in").mkdir()
    for number in range(2000):
        corpora.write_corpus(tmp_path / "in" / str(number), [[[number, 7]]])
    report = cli_report("merge", tmp_path / "in", "-o", tmp_path / "all", preexec_fn=limit)
    assert report["num_inputs"] == report["num_documents"] == 2000
