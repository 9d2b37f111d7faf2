"""Where each sample came from, the rejects, the preview of a raw row, and `--unpacked`."""

import gzip
import json
import pickle

import pytest

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, cli, cli_report, models, oracle, write_jsonl
from support.mixes import chats, name_and_line, read_jsonl
from support.packs import chat, example_tokenizer, read_samples
from trainio import Source

OPTIONS = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 1024}
LAYOUTS = [("out.parquet", "hf"), ("out.parquet", "bridge"), ("out.npy", "nemo")]


def write_sources(folder):
    """Each prompt names its file and line."""
    lines = [json.dumps(row) if number % 9 else "" for number, row in enumerate(chats("a", 3000))]
    (folder / "a.jsonl").write_text("\r\n".join(lines))
    plain = write_jsonl(folder / "b.jsonl", chats("b", 50)).read_bytes()
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(plain))
    oracle("pandas").DataFrame(chats("c", 50)).to_parquet(folder / "c.parquet", row_group_size=7)
    return {name[0]: folder / name for name in ("a.jsonl", "b.jsonl.gz", "c.parquet")}


@pytest.mark.parametrize(("name", "layout"), LAYOUTS)
def test_every_sample_knows_its_source_file_and_line(name, layout, tmp_path):
    files, out = write_sources(tmp_path), tmp_path / name
    trainio.pack([Source(it, name=key) for key, it in files.items()], out, format=layout, **OPTIONS)
    packs = trainio.PackedDataset(out)
    spans = [span for index in range(len(packs)) for span in packs.origin(index).spans]
    assert len(spans) == len(read_samples(out))
    for span in spans:
        source, line = name_and_line(example_tokenizer().decode(span["ids"]))
        assert span["row"] == {"source": source, "file": str(files[source]), "line": line}

    first = packs.origin(3).spans[0]["row"]
    assert cli_report("show", out, "--index", 3)["samples"][0].items() >= first.items()
    assert f"from {first['file']}:{first['line']} ({first['source']})" in str(
        trainio.show(out, index=3)
    )


@pytest.mark.parametrize(("name", "layout"), LAYOUTS)
@pytest.mark.parametrize("padding", [{}, {"pad_to_max_length": True}, {"ceil_to_power_2": True}])
def test_batches_give_the_source_of_each_position(name, layout, padding, tmp_path):
    mix = [Source(chats(it, 40), name=it) for it in "ab"]
    report = trainio.pack(mix, tmp_path / name, format=layout, **OPTIONS)
    packs = trainio.PackedDataset(tmp_path / name, return_sources=True, **padding)
    batch = pickle.loads(pickle.dumps(packs)).batch(range(len(packs)))
    assert (packs.collate_fn(list(packs))["source_ids"] == batch["source_ids"]).all()
    is_trained = batch["labels"] != -100 if layout == "hf" else batch["loss_mask"] == 1
    assert packs.sources == ["a", "b"]
    for number, source in enumerate(report.sources):
        own = batch["source_ids"] == number
        assert (own & is_trained).sum() == source["num_trained_tokens"]
        assert own.sum() == source["num_tokens"] - source["num_samples"] * (layout != "hf")
        ids = batch["input_ids" if layout == "hf" else "tokens"][own].tolist()
        assert example_tokenizer().decode(ids).count(f"\n{source['name']} ") >= 40
    assert "source_ids" not in trainio.PackedDataset(tmp_path / name).batch([0])


def test_damaged_origins_are_found(tmp_path):
    trainio.pack(chats("a", 40), out := tmp_path / "out.parquet", **OPTIONS)
    table, data = trainio.inspect(out).record.origins, bytearray(out.read_bytes())
    data[table.start + table.table.num_bytes - 8] ^= 1
    out.write_bytes(data)
    assert not trainio.verify(out).ok
    with pytest.raises(trainio.DataError, match="origins"):
        trainio.show(out, index=len(trainio.PackedDataset(out)) - 1)


@pytest.mark.parametrize(
    ("overflow", "action"), [("truncate", "cut"), ("split", "cut"), ("drop", "dropped")]
)
def test_a_long_row_is_listed_with_what_was_done(overflow, action, pack, tmp_path):
    rejects = tmp_path / "rejects.jsonl"
    pack([chat("a", "b"), chat("a", "long " * 2000)], overflow=overflow, rejects=rejects)
    [listed] = read_jsonl(rejects)
    assert (listed["line"], listed["action"], listed["kind"]) == (2, action, "too_long")


def test_a_rerun_writes_missing_rejects_and_spares_other_files(tmp_path):
    rows, rejects = write_jsonl(tmp_path / "a.jsonl", [chat("a", "b")] * 2), tmp_path / "r.jsonl"

    def run(**options):
        return trainio.pack(rows, tmp_path / "out.parquet", dedup=True, **OPTIONS, **options)

    run()
    assert not run(rejects=rejects).cached and len(read_jsonl(rejects)) == 1
    assert run(rejects=rejects).cached
    rejects.write_text("mine")
    with pytest.raises(trainio.ExistsError):
        run(rejects=rejects)
    with pytest.raises(trainio.UsageError, match="both an input and an output"):
        run(rejects=rows, overwrite=True)
    assert rejects.read_text() == "mine"


@pytest.mark.parametrize("options", [{}, {"train_on": "all"}])
def test_a_raw_row_is_shown_as_it_would_be_packed(options, tmp_path):
    out, options = tmp_path / "out.parquet", options | {"tokenizer": EXAMPLE_TOKENIZER}
    report = trainio.pack(EXAMPLE_CHATS, out, unpacked=True, **options)
    packed = [trainio.show(out, index=at).samples[0] for at in range(report.num_samples)]
    rows = [trainio.show(EXAMPLE_CHATS, index=at, **options) for at in range(report.num_rows)]
    assert [sample for row in rows for sample in row.samples] == packed
    with pytest.raises(trainio.OutOfRangeError, match="among 12 rows"):
        trainio.show(EXAMPLE_CHATS, index=12, **options)


def test_the_command_shows_raw_rows_of_any_format(tmp_path):
    frame = oracle("pandas").DataFrame([{"title": "Why?", "body": "Because."}])
    frame.to_parquet(tmp_path / "rows.parquet")
    frame.to_json(tmp_path / "rows.json", orient="records")
    frame.to_csv(tmp_path / "rows.csv")
    frame.to_csv(tmp_path / "rows.csv.gz")
    frame.to_excel(tmp_path / "rows.xlsx")
    frame.to_feather(tmp_path / "rows.arrow")
    oracle("datasets").Dataset.from_pandas(frame).save_to_disk(tmp_path / "saved")
    flags = ["--tokenizer", EXAMPLE_TOKENIZER, "--columns", "user=title,assistant=body"]
    for name in [*tmp_path.iterdir(), "*.csv"]:
        done = cli("show", tmp_path / name, *flags)
        assert 'TRAINED "Because.' in done.stdout, done.stderr
        assert "pass `--tokenizer`" in cli("show", tmp_path / name).stderr


def test_unpacked_rows_are_the_samples_in_order(pack, tmp_path):
    rows = chats("a", 200)
    report, samples = pack(rows, "rows.parquet", unpacked=True, pack_size=None)
    assert sorted(samples) == sorted(pack(rows)[1])
    lines = [name_and_line(example_tokenizer().decode(ids))[1] for ids, _ in samples]
    assert lines == list(range(1, 201)) and report.format == "unpacked"
    assert trainio.verify(tmp_path / "rows.parquet").ok
    assert not trainio.write_html(tmp_path / "rows.parquet", tmp_path / "page.html").faults
    with pytest.raises(trainio.UsageError, match="parquet"):
        pack(rows, "rows.npy", unpacked=True)
    with pytest.raises(trainio.UsageError, match="pack_size"):
        pack(rows, pack_size=None)


def test_a_stock_collator_gives_unpacked_rows_the_loss_of_packs(pack, tmp_path):
    transformers, rows = oracle("transformers"), chats("a", 6)
    pack(rows, "rows.parquet", unpacked=True)
    pack(rows, "packs.parquet")
    model = models.load_model(models.save_model("llama", tmp_path / "model")).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(EXAMPLE_TOKENIZER)
    tokenizer.pad_token = tokenizer.eos_token
    data = oracle("datasets").Dataset.from_parquet(
        str(tmp_path / "rows.parquet"), cache_dir=str(tmp_path)
    )
    assert data.column_names == ["input_ids", "attention_mask", "labels"]
    padded = transformers.DataCollatorForSeq2Seq(tokenizer)(list(data))
    packs = trainio.PackedDataset(tmp_path / "packs.parquet", return_tensors="pt")
    expected = model(**packs.batch(range(len(packs)))).loss.item()
    assert model(**padded).loss.item() == pytest.approx(expected, rel=1e-5)
