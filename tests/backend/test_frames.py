"""Batch transforms, predictions and the frame engine: the contract of both backends."""

import os
import signal
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import trainio
from support import oracle
from support.backends import slow_on_ray
from trainio.backend import LocalBackend, Predictor, register_predictor

FRAME = pd.DataFrame({"x": range(23)}, index=pd.Index([f"r{n % 9}" for n in range(23)], name="id"))


class Doubler:
    def __init__(self):
        self.identity = uuid.uuid4().hex

    def __call__(self, batch):
        batch["x"] *= 2
        return batch.assign(size=len(batch), built=self.identity, pid=os.getpid())


def column(engine, frame, name="x"):
    return engine.to_arrow(frame)[name].to_pylist()


def test_a_transform_is_built_once_a_worker_and_keeps_order_and_index(backend):
    result = backend.batch_transform(FRAME, 5, Doubler)
    pd.testing.assert_series_equal(result["x"], FRAME["x"] * 2)
    assert FRAME["x"].tolist() == list(range(23))
    assert result["size"].tolist() == [5] * 20 + [3] * 3
    assert result["built"].nunique() == result["pid"].nunique() <= 2
    assert (os.getpid() in set(result["pid"])) != backend.capabilities.distributed


def test_an_empty_frame_stays_empty(backend):
    pd.testing.assert_frame_equal(backend.batch_transform(FRAME[:0], 5, Doubler), FRAME[:0])


@slow_on_ray
def test_arrow_tables_are_transformed_as_arrow_tables(backend):
    table = pa.table({"x": range(23)})
    result = backend.batch_transform(table, 5, lambda: lambda batch: batch.slice(1))
    assert result["x"].to_pylist() == [x for x in range(23) if x % 5]


@slow_on_ray
def test_a_failure_in_a_transform_is_raised_as_it_is(backend):
    with pytest.raises(KeyError, match="from doubling"):
        backend.batch_transform(FRAME[:3].rename(columns={"x": "y"}), 5, Doubler, "doubling")


def test_labels_follow_their_rows_unless_rows_come_or_go():
    transform = LocalBackend().batch_transform
    reversed_ = transform(FRAME, 23, lambda: lambda batch: batch[::-1])
    pd.testing.assert_frame_equal(reversed_, FRAME[::-1])
    filtered = transform(FRAME, 5, lambda: lambda batch: batch[batch["x"] != 7])
    pd.testing.assert_frame_equal(filtered, FRAME[FRAME["x"] != 7].reset_index(drop=True))


@pytest.mark.parametrize(
    ("size", "factory", "cause"),
    [
        (0, Doubler, "`batch_size`"),
        (5, lambda batch: batch, "is a factory"),
        (5, lambda: 3, "is a factory"),
        (5, lambda: len, "returned a int"),
    ],
)
def test_a_wrong_transform_is_refused(size, factory, cause):
    with pytest.raises(trainio.UsageError, match=cause):
        LocalBackend().batch_transform(FRAME, size, factory)


@pytest.mark.full("backend")
def test_a_transform_outlives_its_worker(make_ray_backend, tmp_path):
    def die_once(batch):
        if 10 in batch["x"].values and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    result = make_ray_backend().batch_transform(FRAME, 5, lambda: die_once)
    pd.testing.assert_frame_equal(result, FRAME)
    assert (tmp_path / "died").exists()


def test_the_engine_maps_in_order(backend):
    engine = backend.df_engine
    frame = engine.parallelize(pa.table({"x": range(23)}))
    frame = engine.map_batches(frame, lambda batch: batch[batch["x"] % 2 == 1], 4)
    frame = engine.map_partitions(frame, lambda part: part.assign(y=part["x"] + 1))
    products = engine.apply_objects(frame, lambda row: row["x"] * row["y"])
    halves = engine.persist(engine.map_objects(products, lambda product: product // 2))
    expected = [x * (x + 1) // 2 for x in range(1, 23, 2)]
    assert engine.compute(halves)["value"].tolist() == expected
    assert engine.reduce_objects(halves, lambda part: part.sum()) == sum(expected)
    assert engine.partitioned == backend.capabilities.distributed


def test_the_engine_cuts_and_joins_exactly(backend):
    engine = backend.df_engine
    parts = engine.split(engine.from_pandas(FRAME), [0.7, 0, 0.3])
    assert list(map(engine.num_rows, parts)) == [16, 0, 7]
    joined = engine.remove_empty_partitions(engine.repartition(engine.concat(parts[::-1]), 3))
    assert column(engine, engine.reset_index(joined)) == [*range(16, 23), *range(16)]
    assert column(engine, engine.concat([FRAME[9:], FRAME[:9]])) == [*range(9, 23), *range(9)]
    with pytest.raises(trainio.UsageError, match="add up to 1"):
        engine.split(FRAME, [0.5, 0.4])


@slow_on_ray
def test_a_dataset_gives_the_same_shuffled_batches_everywhere(backend):
    dataset = backend.dataset_manager.create(FRAME)
    batches = dataset.batches(5, shuffle=True, seed=7, drop_last=True)
    expected = np.random.RandomState(7).permutation(23).argsort()[:20].reshape(4, 5)
    assert [batch["x"].tolist() for batch in batches] == expected.tolist()
    assert len(dataset) == 23 and dataset.size_bytes >= 23 * 8


@slow_on_ray
@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["b7", "a1", "c3"], name="id"),
        pd.Index([1005, 1001, 1003]),
        pd.RangeIndex(7, 10),
        pd.RangeIndex(3, name="row"),
        pd.Index([3, 1, 2], name="x"),
        pd.date_range("2020-01-01", periods=3, tz="UTC"),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["user", None]),
    ],
    ids=["names", "numbers", "range", "named range", "named like a column", "dates", "levels"],
)
def test_an_index_that_holds_data_is_stored(index, backend, tmp_path):
    engine = backend.df_engine
    frame = pd.DataFrame({"x": [1, 2, 3], "y": [np.eye(n) for n in (1, 2, 3)]}, index=index)
    engine.write_predictions(frame, tmp_path / "a")
    engine.to_parquet(frame["x"], tmp_path / "b")
    ours = engine.compute(engine.read_predictions(tmp_path / "a"))
    assert [cell.shape for cell in ours["y"]] == [(1, 1), (2, 2), (3, 3)]
    for back in (ours, pd.read_parquet(tmp_path / "a"), pd.read_parquet(tmp_path / "b")):
        assert back.index.tolist() == index.tolist() and back.index.names == index.names
        assert back["x"].tolist() == [1, 2, 3]


def test_a_frame_that_was_written_in_chunks_is_read_as_it_was(tmp_path):
    engine, frame = LocalBackend().df_engine, pd.DataFrame({"x": [5, 6, 7, 8]})
    for start in (0, 2):
        engine.to_parquet(frame[start : start + 2], tmp_path / f"{start}.parquet")
    pd.testing.assert_frame_equal(engine.read_parquet(tmp_path), frame)


def test_an_index_of_several_types_is_refused(tmp_path):
    frame = pd.DataFrame({"x": [1, 2]}, index=[1, "total"])
    with pytest.raises(trainio.UsageError, match="cannot hold the frame's index"):
        LocalBackend().df_engine.to_parquet(frame, tmp_path / "a")


def test_an_index_that_counts_the_rows_is_not_stored(backend, tmp_path):
    backend.df_engine.to_parquet(pd.DataFrame({"x": [1, 2]}, index=[0, 1]), tmp_path / "a")
    assert oracle("pyarrow.parquet").read_table(tmp_path / "a").column_names == ["x"]


@slow_on_ray
def test_predictions_keep_their_shape_through_parquet(backend, tmp_path):
    engine, cells = backend.df_engine, np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    frame = pd.DataFrame({"name": list("abcd"), "logits": list(cells)})
    engine.write_predictions(frame, tmp_path / "out[1]")
    back = engine.compute(engine.read_predictions(tmp_path / "out[1]"))
    assert back["name"].tolist() == list("abcd")
    np.testing.assert_array_equal(np.stack(back["logits"]), cells, strict=True)
    with pytest.raises(FileExistsError):
        engine.to_parquet(FRAME, tmp_path / "out[1]")
    with pytest.raises(FileNotFoundError):
        engine.read_parquet(tmp_path / "out1")


IMAGE = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
AWKWARD = {
    "transposed": [(IMAGE + n).transpose(2, 0, 1) for n in range(6)],
    "gaps": [None, None, IMAGE, None, IMAGE + 1, IMAGE + 2],
    "masks": [IMAGE > 3, None, IMAGE > 9, IMAGE > 1, None, None],
    "by_batch": [IMAGE, IMAGE, IMAGE.T, IMAGE.T, IMAGE[:1], IMAGE[:1]],
    "ragged": [IMAGE, IMAGE, IMAGE[:0], IMAGE.T, None, IMAGE],
}
IDS = [2**53 + 1, 2**62 + 1, None, 1234567890123456789, None, None]


def assert_awkward(frame):
    assert [None if it is pd.NA else it for it in frame["id"]] == IDS
    for name, cells in AWKWARD.items():
        for cell, expected in zip(frame[name], cells, strict=True):
            np.testing.assert_array_equal(cell, expected, strict=True, err_msg=name)


@slow_on_ray
def test_arrays_and_large_integers_are_exact_beside_nulls(make_backend, tmp_path):
    backend = make_backend(cache_dir=tmp_path / "cache")
    engine, frame = backend.df_engine, pd.DataFrame(AWKWARD | {"id": pd.array(IDS, "Int64")})
    engine.to_parquet(frame, tmp_path / "out")
    assert_awkward(engine.compute(engine.read_parquet(tmp_path / "out")))
    built = backend.cache.get_or_build(lambda it: it, {"it": frame})
    assert_awkward(engine.compute(built.value))

    # Each pair of rows gets its own Arrow types, which must then be joined.
    pairs = [frame[start : start + 2] for start in (0, 2, 4)]
    table = LocalBackend().batch_transform(
        pa.table({"n": range(3)}), 1, lambda: lambda it: pairs[it["n"][0].as_py()]
    )
    assert_awkward(engine.compute(table))
    mapped = engine.map_partitions(engine.concat(pairs), lambda part: part)
    joined = engine.persist(engine.repartition(mapped, 1))
    assert_awkward(engine.compute(joined))
    assert next(backend.dataset_manager.create(joined).batches(6))["id"].tolist() == IDS
    assert column(engine, engine.map_objects(frame["id"], lambda it: it), "id") == IDS
    assert column(engine, engine.apply_objects(joined, lambda row: row["id"]), "value") == IDS


def test_subfolders_are_read_and_nothing_is_left_out_silently(tmp_path, caplog):
    engine = LocalBackend().df_engine
    for number, name in enumerate(["a.parquet", "b/c/d.parquet", "e.parquet/f.parquet", "g.pq"]):
        engine.to_parquet(pd.DataFrame({"x": [number]}), tmp_path / name)
    assert column(engine, engine.read_parquet(tmp_path)) == [0, 1, 2] and "g.pq" in caplog.text
    engine.to_parquet(FRAME, tmp_path / "year=2020" / "a.parquet")
    with pytest.raises(trainio.UnsupportedError, match="year=2020"):
        engine.read_parquet(tmp_path)
    (tmp_path / "b" / "_UNFINISHED").touch()
    with pytest.raises(trainio.DataError, match="not written to the end"):
        engine.read_parquet(tmp_path)


@pytest.mark.full("backend")
def test_parquet_that_was_cut_short_is_absent_and_can_be_written_again(make_ray_backend, tmp_path):
    engine = make_ray_backend().df_engine
    with pytest.raises(Exception, match="ZeroDivisionError"):
        engine.to_parquet(engine.map_objects(FRAME["x"], lambda x: 1 // (x - 22)), tmp_path / "a")
    assert not (tmp_path / "a").exists()
    engine.to_parquet(FRAME, tmp_path / "a")
    assert pd.read_parquet(tmp_path / "a")["x"].tolist() == list(range(23))


def test_a_ray_dataset_is_transformed_on_the_cluster(make_ray_backend):
    backend = make_ray_backend()
    dataset = backend.df_engine.parallelize(FRAME)
    result = backend.df_engine.compute(backend.batch_transform(dataset, 5, Doubler))
    assert result["x"].tolist() == list(range(0, 46, 2)) and result["size"].max() == 5
    assert result["built"].nunique() == result["pid"].nunique()
    assert column(LocalBackend().df_engine, dataset) == list(range(23))


@slow_on_ray
def test_a_predictor_gives_the_models_outputs_and_leaves_the_model_as_it_was(backend):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout(0.5))
    inputs = np.random.default_rng(0).random((23, 3), np.float32)
    frame = FRAME.assign(features=list(inputs))
    predictor = backend.create_predictor(model, batch_size=23, columns=["features"])
    result = predictor.batch_predict(frame)
    assert model.training and result.index.equals(frame.index)
    expected = model[0](torch.from_numpy(inputs)).detach().numpy()
    np.testing.assert_allclose(np.stack(result["prediction"]), expected, atol=1e-6)


def test_predictors_register_by_model_type_and_must_answer_for_each_row():
    import torch

    class Model(torch.nn.Module):
        model_type = "adder"

    @register_predictor("adder")
    class Adder(Predictor):
        def predict_batch(self, batch):
            return {"sum": batch["a"] + batch["b"]}

    table, backend = pa.table({"a": [1, 2, 3], "b": [10, 20, 30]}), LocalBackend()
    result = backend.create_predictor(Model(), batch_size=2).batch_predict(table)
    assert result.to_pydict() == {"sum": [11, 22, 33]}
    mean = backend.create_predictor(torch.nn.Identity(), predict_fn=lambda _, it: it["a"].sum())
    with pytest.raises(trainio.DataError, match="one entry for each of the 3 rows"):
        mean.batch_predict(table)
