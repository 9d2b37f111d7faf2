"""Weighted blends of packed files, with stages and an exact resume."""

import itertools
import json
import pickle
import shutil
from collections import Counter

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, cli_report, oracle
from support.mixes import chats, name_and_line
from support.packs import example_tokenizer, read_packs
from trainio import Loader, PackedDataset, Source


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    for name, count in {"a": 200, "b": 40, "c": 60}.items():
        source, output = Source(chats(name, count), name=name), folder / f"{name}.parquet"
        trainio.pack(source, output, tokenizer=EXAMPLE_TOKENIZER, pack_size=400)
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


BLEND = [70, "a.parquet", 30, "b.parquet"]
STAGE = {"start": 40, "paths": [1, "b.parquet", 3, "c.parquet"]}


def first_row(item):
    """The source and line of a pack's first sample, which tell the pack."""
    return name_and_line(example_tokenizer().decode(item["input_ids"].flatten().tolist()))


def take(loader, count):
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return [first_row(batch) for batch in itertools.islice(batches, count)]


def test_weights_hold_in_every_window_and_epochs_are_whole(folder):
    rows = [*map(first_row, PackedDataset(BLEND, max_num_samples=1000))]
    for start in range(0, 900, 37):
        assert sum(name == "b" for name, _ in rows[start : start + 100]) == 30
    own, size = [row for row in rows if row[0] == "b"], len(read_packs(folder / "b.parquet"))
    epochs = [own[start : start + size] for start in range(0, 5 * size, size)]
    assert all(len(set(epoch)) == size for epoch in epochs) and epochs[0] != epochs[1]


def test_the_stream_depends_on_the_seed_and_the_ratio_alone():
    def rows(paths, **options):
        return [*map(first_row, PackedDataset(paths, **options))][:40]

    assert rows(BLEND) == rows(["0.7", "a.parquet", "0.3", ["b.parquet"]], max_num_samples=99)
    assert rows(BLEND) != rows(BLEND, seed=1)


def test_a_second_pass_of_a_loader_goes_on_with_the_stream():
    blend = PackedDataset(BLEND)
    assert len(blend) == len(PackedDataset(["a.parquet", "b.parquet"]))
    loader = Loader(blend, micro_batch_size=1)
    found = [first_row(batch) for _ in range(3) for batch in loader]
    assert found == [*map(first_row, PackedDataset(BLEND, max_num_samples=3 * len(blend)))]
    with pytest.raises(IndexError):
        blend[len(blend)]


def test_a_stage_changes_the_blend_and_a_source_goes_on():
    plain, staged = (
        [*map(first_row, PackedDataset(BLEND, stages=it, max_num_samples=200))]
        for it in ([], [STAGE])
    )
    assert staged[:40] == plain[:40]
    assert Counter(name for name, _ in staged[40:]) == {"b": 40, "c": 120}
    ours, theirs = ([row for row in rows if row[0] == "b"] for rows in (staged, plain))
    assert ours == theirs[: len(ours)]


def test_a_run_resumes_on_other_ranks_from_moved_files_with_a_new_stage(tmp_path, monkeypatch):
    expected = take(Loader(PackedDataset(BLEND, stages=[STAGE]), micro_batch_size=1), 200)
    loader = Loader(PackedDataset(BLEND), micro_batch_size=1, global_batch_size=4)
    assert take(loader, 20) == expected[:20]
    state = json.loads(json.dumps(loader.state_dict()))
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "moved"))
    for rank in range(2):
        blend = PackedDataset(BLEND, stages=[STAGE])
        loader = Loader(blend, micro_batch_size=1, dp_rank=rank, dp_size=2)
        loader.load_state_dict(state)
        assert take(loader, 40) == expected[20 + rank : 100 : 2]
        assert take(pickle.loads(pickle.dumps(loader)), 50) == expected[100 + rank :: 2]


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ([60, "a.parquet", 40, "b.parquet"], {}, "weights"),
        ([70, "a.parquet", 30, "c.parquet"], {}, "c.parquet"),
        (BLEND, {"seed": 1}, "seed"),
        (BLEND, {"stages": [STAGE | {"start": 3}]}, "start it at 8"),
        (["a.parquet", "b.parquet"], {}, "cannot resume"),
    ],
)
def test_another_blend_cannot_go_on(paths, options, message):
    loader = Loader(PackedDataset(BLEND), micro_batch_size=1)
    take(loader, 8)
    other = Loader(PackedDataset(paths, **options), micro_batch_size=1)
    with pytest.raises(trainio.DataError, match=message):
        other.load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([0, "a.parquet", 1, "b.parquet"], "positive weight"),
        ([70, "a.parquet", 30], "where a path should be"),
        ([70, "a.parquet", 30, "absent.parquet"], "absent.parquet"),
    ],
)
def test_bad_blends(paths, message):
    with pytest.raises(trainio.TrainioError, match=message):
        PackedDataset(paths)


def test_sources_must_share_a_format(tmp_path):
    other = tmp_path / "other.npy"
    trainio.pack(chats("d", 9), other, tokenizer=EXAMPLE_TOKENIZER, pack_size=400)
    with pytest.raises(trainio.DataError, match="differ in their format"):
        PackedDataset([1, "a.parquet", 1, other])


def test_folders_may_be_named_like_weights(tmp_path, monkeypatch):
    for name, file in {"2024": "a.parquet", "2025": "b.parquet"}.items():
        (tmp_path / name).mkdir()
        shutil.copy(file, tmp_path / name)
    expected = PackedDataset(["a.parquet", "b.parquet"]).fingerprint
    monkeypatch.chdir(tmp_path)
    assert PackedDataset(["2024", "2025"]).fingerprint == expected


def test_a_pickle_opens_elsewhere_and_batches_name_their_sources(tmp_path, monkeypatch):
    blend = PackedDataset(BLEND, stages=[STAGE], max_num_samples=80, return_sources=True)
    pickled = pickle.dumps(blend)
    monkeypatch.chdir(tmp_path)
    copy = pickle.loads(pickled)
    for index, item in enumerate(blend):
        [source] = set(copy.batch([index])["source_ids"].flatten())
        assert first_row(copy[index]) == first_row(item)
        assert copy.sources[source] == first_row(item)[0]


def test_plan_and_explain_describe_what_the_loader_serves(folder, tmp_path, monkeypatch):
    run = folder / "run.toml"
    run.write_text(f"""
kind = "packed"
paths = {{ train = {json.dumps(BLEND)}, validation = "c.parquet" }}
stages = [{{ start = 40, paths = "b.parquet" }}]
max_num_samples = 100
seed = 5
micro_batch_size = 1
global_batch_size = 4
""")
    same = PackedDataset(
        BLEND, stages=[{"start": 40, "paths": "b.parquet"}], seed=5, max_num_samples=100
    )
    monkeypatch.chdir(tmp_path)
    rows = [*map(first_row, trainio.RunFile(run).loader())]
    assert rows == [*map(first_row, same)]
    train = cli_report("plan", run)["splits"][0]["sources"]
    assert [(it["path"], it["num_samples"]) for it in train] == [
        ("a.parquet", 28),
        ("b.parquet", 72),
    ]
    samples = cli_report("explain", run, "--step", 9)["samples"]
    found = [sample["documents"][0]["row"] for sample in samples]
    assert [(it["source"], it["line"]) for it in found] == rows[36:40]
    assert f"from <{rows[36][0]}>:{rows[36][1]}" in cli("explain", run, "--step", 9).stdout
    assert not trainio.write_html(run, tmp_path / "plan.html").faults


def test_lightning_trains_on_a_blend_and_resumes(tmp_path):
    lightning, torch = oracle("lightning"), oracle("torch")
    from trainio.lightning import PackedFineTuningDataModule

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch):
            self.seen.append(first_row(batch))
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(num_steps, checkpoint=None):
        data = PackedFineTuningDataModule(BLEND, stages=[STAGE], global_batch_size=4, seed=3)
        quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        settings = dict.fromkeys(quiet, False) | {"accelerator": "cpu", "max_steps": num_steps}
        trainer, model = lightning.Trainer(**settings), Model()
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{num_steps}.ckpt")
        return model.seen

    expected = PackedDataset(BLEND, stages=[STAGE], seed=3, max_num_samples=240)
    assert fit(7) + fit(60, tmp_path / "7.ckpt") == [*map(first_row, expected)]


def test_unnamed_rows_of_two_files_are_two_sources(tmp_path):
    files = [tmp_path / f"{name}.parquet" for name in "de"]
    for file in files:
        trainio.pack(chats(file.stem, 9), file, tokenizer=EXAMPLE_TOKENIZER, pack_size=400)
    blend = PackedDataset([1, files[0], 1, files[1]], return_sources=True)
    assert set(blend.batch([0, 1])["source_ids"].flatten()) == {0, 1}
    assert blend.origin(10 * len(blend)).epoch > 5
