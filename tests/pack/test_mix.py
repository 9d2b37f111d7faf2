"""Mixes: how much of each source is used, counted again from the written packs."""

from collections import Counter

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, cli_report, write_jsonl
from support.mixes import chats, name_and_line, read_jsonl
from support.packs import chat, marked, read_packs, read_samples
from trainio import Source

ROWS = {"a": chats("a", 900), "b": chats("b", 400, (20, 60)), "c": chats("c", 60)}
OPTIONS = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 1024}
FLAGS = ["--tokenizer", EXAMPLE_TOKENIZER, "--pack-size", "1024"]


def sources(**amounts):
    return [Source(ROWS[name], name=name, **amount) for name, amount in amounts.items()]


def uses(path):
    """How many times each row is in the file, by its source and line."""
    return Counter(name_and_line(marked(sample)) for sample in read_samples(path))


def trained_tokens(path):
    counts = Counter()
    for sample in read_samples(path):
        counts[name_and_line(marked(sample))[0]] += sum(sample[1])
    return counts


def copies_of(name, counts):
    return Counter(counts[name, line] for line in range(1, len(ROWS[name]) + 1))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "train.parquet"


@pytest.mark.parametrize("total", [None, 30_000, 200_000])
def test_shares_are_of_the_trained_tokens(total, out):
    shares = {"a": 0.55, "b": 0.35, "c": 0.1}
    mix = sources(**{name: {"share": share} for name, share in shares.items()})
    report = trainio.pack(mix, out, trained_tokens=total, **OPTIONS)
    trained, counts = trained_tokens(out), uses(out)
    for source in report.sources:
        name = source["name"]
        assert trained[name] / trained.total() == pytest.approx(shares[name], abs=0.005)
        copies = copies_of(name, counts)
        assert max(copies) - min(copies) <= 1, "no row is used again before all have been used"
        assert source["num_trained_tokens"] == trained[name]
        assert source["num_samples"] == sum(count * rows for count, rows in copies.items())
        assert source["epochs"] == pytest.approx(source["num_samples"] / len(ROWS[name]))
        assert (source["num_rows"], source["num_undrawn_rows"]) == (len(ROWS[name]), copies[0])
    if total:
        assert trained.total() == pytest.approx(total, rel=0.002)
    else:
        assert max(counts.values()) == 1 and copies_of("c", counts) == {1: 60}


def test_repeat_and_rows(out):
    trainio.pack(sources(a={"rows": 100}, b={}, c={"repeat": 2.5}), out, **OPTIONS)
    counts = uses(out)
    assert [copies_of(it, counts) for it in "abc"] == [{0: 800, 1: 100}, {1: 400}, {2: 30, 3: 30}]
    assert max(line for name, line in counts if name == "a") > 800, "they are not the first rows"


def test_a_share_beside_a_repeat(out):
    trainio.pack(sources(a={"share": 0.6}, c={"repeat": 2}), out, **OPTIONS)
    trained = trained_tokens(out)
    assert trained["a"] / trained.total() == pytest.approx(0.6, abs=0.005)
    assert copies_of("c", uses(out)) == {2: 60}


def test_the_seed_alone_decides_the_draw(tmp_path):
    def draw(name, **options):
        trainio.pack(sources(a={"rows": 100}), tmp_path / name, **OPTIONS | options)
        return uses(tmp_path / name)

    first = draw("a.parquet")
    assert first == draw("b.npy", workers=1, pack_size=512) != draw("c.parquet", seed=1)


@pytest.mark.parametrize("algorithm", ["tight", "first_fit_shuffle", "first_fit_decreasing"])
@pytest.mark.parametrize("others", [{}, {"a": {"rows": 300}}])
def test_copies_never_share_a_pack(algorithm, others, out):
    mix = [Source(ROWS["c"][:7], name="c", repeat=9), *sources(**others)]
    trainio.pack(mix, out, algorithm=algorithm, **OPTIONS)
    for pack in read_packs(out):
        assert len({tuple(ids) for ids, _ in pack}) == len(pack)
    assert [uses(out)["c", line] for line in range(1, 8)] == [9] * 7


def test_a_small_repeated_source_leaves_the_packs_full(out):
    mix = [Source(ROWS["c"][:1], name="c", repeat=40), *sources(a={"rows": 450})]
    report = trainio.pack(mix, out, **OPTIONS)
    assert 40 < report.lower_bound <= report.num_packs <= 1.1 * report.lower_bound


def test_an_empty_source_in_memory_is_named(out):
    with pytest.raises(trainio.DataError, match=r"`none`.*empty"):
        trainio.pack([*sources(a={}), Source([], name="none")], out, **OPTIONS)


def test_every_row_is_accounted_for(out, tmp_path):
    test = "A farmer has 17 sheep and all but 9 of them run away. How many are left?"
    odd = [{"other": 1}, ROWS["a"][0], chat("long " * 2000, "ok"), chat(test, "Nine.")]
    rows = {"a": ROWS["a"] + odd, "c": ROWS["c"] + ROWS["a"][:2]}
    files = {name: write_jsonl(tmp_path / f"{name}.jsonl", rows[name]) for name in rows}
    valid, rejects = out.with_name("valid.parquet"), tmp_path / "rejects.jsonl"
    report = trainio.pack(
        [Source(files["a"], name="a", rows=300), Source(files["c"], name="c", repeat=3)],
        out,
        **{"valid_fraction": 0.2, "valid_output": valid, "rejects": rejects, **OPTIONS},
        **{"dedup": True, "decontaminate": [{"question": test}]},
        **{"on_bad_row": "skip", "overflow": "drop"},
    )
    listed = read_jsonl(rejects)
    assert [(it["source"], it["line"], it["action"], it["kind"]) for it in listed] == [
        ("a", 901, "skipped", "bad_row"),
        ("a", 902, "dropped", "duplicate"),
        ("a", 903, "dropped", "too_long"),
        ("a", 904, "dropped", "contaminated"),
        ("c", 61, "dropped", "duplicate"),
        ("c", 62, "dropped", "duplicate"),
    ]
    assert all(it["reason"] and it["file"] == str(files[it["source"]]) for it in listed)
    assert listed[-1]["duplicate_of"] == {"source": "a", "file": str(files["a"]), "line": 2}
    used, held_out = uses(out), uses(valid)
    assert not used.keys() & held_out.keys() and max(held_out.values()) == 1
    for source in report.sources:
        name = source["name"]
        counts = [sum(it == name for it, _ in side) for side in (used, held_out)]
        counts.append(sum(it["source"] == name for it in listed))
        left_out = source["num_dropped"] + source["num_skipped_rows"]
        assert counts == [source["num_drawn_rows"], source["num_valid_rows"], left_out]
        assert sum(counts) + source["num_undrawn_rows"] == len(rows[name])
    assert (report.num_duplicates, report.num_contaminated) == (3, 1)


MIX = """
[[sources]]
name = "chat"
path = "data/a.jsonl"
share = 0.75

[[sources]]
name = "<b>faq</b>"
path = "data/*.csv"
encoding = "windows-1252"
columns = { user = "title", assistant = "body" }
share = 0.25
"""


@pytest.fixture
def mix_file(tmp_path):
    (tmp_path / "data").mkdir()
    write_jsonl(tmp_path / "data" / "a.jsonl", ROWS["a"])
    (tmp_path / "data" / "empty.jsonl").write_text("")
    table = "".join(f"faq {line}: what?,The café opens at {line}.\n" for line in range(2, 300))
    (tmp_path / "data" / "faq.csv").write_text(f"title,body\n{table}", "windows-1252")
    (tmp_path / "mix.toml").write_text(MIX)
    return tmp_path / "mix.toml"


def test_a_mix_file_gives_the_packs_of_its_sources(mix_file, out, tmp_path):
    done = cli("pack", "--mix", mix_file, "-o", out, *FLAGS)
    assert done.returncode == 0, done.stderr
    [line] = (line for line in done.stdout.splitlines() if line.split()[:1] == ["<b>faq</b>"])
    assert line.split()[1] == "298" and line.endswith("25.00%")
    faq = {"encoding": "windows-1252", "columns": {"user": "title", "assistant": "body"}}
    mix = [Source(ROWS["a"], share=0.75), Source(tmp_path / "data/faq.csv", share=0.25, **faq)]
    trainio.pack(mix, tmp_path / "same.parquet", **OPTIONS)
    assert read_packs(out) == read_packs(tmp_path / "same.parquet")
    assert trainio.pack(mix=mix_file, output=out, **OPTIONS).cached

    trainio.write_html(out, page := tmp_path / "page.html")
    by_source = page.read_text().partition("Samples of each source")[2].partition("<h2")[0]
    assert by_source.count("(chat)") == by_source.count("(&lt;b&gt;faq&lt;") == 2
    assert "<b>faq" not in page.read_text()

    mix_file.write_text(MIX.replace("0.75", "0.5").replace("0.25", "0.5"))
    with pytest.raises(trainio.ExistsError, match="share"):
        trainio.pack(mix=mix_file, output=out, **OPTIONS)


def test_shards_of_a_mix_merge_into_a_single_run(mix_file, tmp_path):
    job = ["pack", "--mix", mix_file, "--dedup", "--trained-tokens", "40000", *FLAGS]
    cli_report(*job, "-o", tmp_path / "one.parquet")
    for index in range(3):
        cli_report(*job, "--shard", f"{index}/3", "-o", tmp_path / "shards" / f"{index}.parquet")
    cli_report("merge", tmp_path / "shards", "-o", tmp_path / "merged.parquet")
    assert (tmp_path / "merged.parquet").read_bytes() == (tmp_path / "one.parquet").read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("share = 0.75", "weight = 0.75", "`chat`.*`weight` is unknown"),
        ("\n[[sources]]", "seed = 1\n[[sources]]", "`seed` is unknown"),
        ("[[sources]]", "[[source]]", "`source` is unknown"),
        ("0.75", "0.5", "add up to 0.75"),
        ("0.75", "75", "at most 1"),
        ("0.75", "nan", "share"),
        ("0.75", '"75%"', "`share` is wrong"),
        ("share = 0.75", "share = 0.75\nrows = 5", "more than one"),
        ("share = 0.75", "repeat = 50", "cannot be met"),
        ("share = 0.75", "repeat = 1e300", "repeated more than"),
        ("<b>faq</b>", "chat", "two sources are called `chat`"),
        ("a.jsonl", "empty.jsonl", "`chat`.*empty"),
        ("a.jsonl", "absent.jsonl", "`chat`.*absent"),
        ('path = "data/a.jsonl"', "", "no `path`"),
        ("title", "heading", "faq.*heading"),
        (MIX, "", "no source"),
    ],
)
def test_a_bad_mix_gives_its_cause_and_no_output(old, new, message, mix_file, out):
    mix_file.write_text(MIX.replace(old, new, 1))
    with pytest.raises(trainio.TrainioError, match=message):
        trainio.pack(mix=mix_file, output=out, **OPTIONS)
    assert not list(out.parent.glob("*"))


def test_a_source_that_loses_every_row_is_an_error(out):
    mix = [*sources(a={}), Source(ROWS["a"][:5], name="copy")]
    with pytest.raises(trainio.DataError, match=r"`copy`.*5 as duplicates"):
        trainio.pack(mix, out, dedup=True, **OPTIONS)
    assert not list(out.parent.glob("*"))


def test_tokenize_takes_no_mix(out):
    with pytest.raises(trainio.UsageError, match="only `pack`"):
        trainio.tokenize(sources(a={}), out, tokenizer=EXAMPLE_TOKENIZER)
