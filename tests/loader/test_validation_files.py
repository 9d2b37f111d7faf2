"""A validation file that `pack` wrote is served as an evaluation, without being told."""

import pickle

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, write_jsonl


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    rows = write_jsonl(folder / "rows.jsonl", [{"input_ids": [n] * 8} for n in range(10, 90)])
    split = {"valid_fraction": 0.3, "valid_output": folder / "b.parquet"}
    return trainio.pack(
        rows, folder / "a.parquet", tokenizer=EXAMPLE_TOKENIZER, pack_size=8, **split
    )


def loader_of(path, **options):
    return trainio.Loader(trainio.PackedDataset(path), **{"micro_batch_size": 2} | options)


def one_pass(loader):
    return [sample for _ in loader for sample in loader.last_samples]


@pytest.mark.parametrize("dp_size", [1, 3, 7, 50])
def test_every_pass_gives_each_pack_once_on_any_number_of_ranks(report, dp_size):
    ranks = [loader_of(report.valid_output, dp_rank=n, dp_size=dp_size) for n in range(dp_size)]
    for _ in range(2):
        passes = list(map(one_pass, ranks))
        assert len(set(map(len, passes))) == 1
        served = sorted(sample for it in passes for sample in it if sample is not None)
        assert served == list(range(report.valid.num_packs))


def test_other_files_and_other_requests_are_served_in_epochs(report, tmp_path):
    (tmp_path / "run.toml").write_text(
        f'kind = "packed"\npaths = "{report.valid_output}"\nmicro_batch_size = 2\n'
    )
    for loader in (
        loader_of(report.output),
        loader_of([report.valid_output, report.output]),
        loader_of(report.valid_output, evaluation=False),
        loader_of(report.valid_output, shuffle=True),
        trainio.RunFile(tmp_path / "run.toml").loader(),
    ):
        assert one_pass(loader) != one_pass(loader)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"seed": 5}])
def test_a_state_that_was_saved_in_epochs_goes_on_in_epochs(report, options):
    """Version 0.1.0 served every packed file in epochs unless it was told otherwise."""
    options = options | {"global_batch_size": 8, "rampup_batch_size": [2, 2, 30]}
    before = loader_of(report.valid_output, evaluation=False, **options)
    next(iter(before))
    after = loader_of(report.valid_output, **options)
    fresh = after.state_dict()
    after.load_state_dict(before.state_dict())
    assert after.global_batch_size == before.global_batch_size == 2
    copy = pickle.loads(pickle.dumps(after))
    for _ in range(3):
        assert one_pass(before) == one_pass(after) == one_pass(copy)

    after.load_state_dict(fresh)
    assert one_pass(after) == one_pass(loader_of(report.valid_output, **options))
