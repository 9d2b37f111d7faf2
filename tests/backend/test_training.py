"""Training in this process and through Ray Train, against a plain loop over the same batches."""

import os
import signal

import numpy as np
import pandas as pd
import pytest

import trainio
from support import EXAMPLE_TOKENIZER, oracle
from support.runs import SEQ_LENGTH, gpt
from trainio import checkpoint
from trainio.backend import BatchSizeEvaluator, LocalBackend, Trainer, register_trainer

torch = oracle("torch")
NUM_STEPS, GLOBAL_BATCH_SIZE = 8, 8


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(SEQ_LENGTH, 1, dtype=torch.float64)


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def loss_of(model, batch):
    inputs = torch.sin(batch["tokens"].double())
    return (model(inputs)[:, 0] - batch["tokens"][:, 0] % 3).square().mean()


def weights_of(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def assert_same(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)


@pytest.fixture(scope="module")
def dataset(corpus):
    return gpt(corpus, NUM_STEPS * GLOBAL_BATCH_SIZE)


@pytest.fixture(scope="module")
def expected(dataset):
    """The weights after one process has trained on whole global batches, with no backend."""
    model = new_model()
    optimizer = new_optimizer(model)
    for batch in trainio.Loader(dataset, micro_batch_size=GLOBAL_BATCH_SIZE, tensors=True):
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def train(worker, dataset, before_step=lambda worker: None):
    model, steps = worker.model, []
    optimizer = new_optimizer(model)
    loader = worker.loader(dataset, micro_batch_size=2, global_batch_size=GLOBAL_BATCH_SIZE)
    state = {"model": model, "optimizer": optimizer}
    for batches in worker.steps(loader, state, max_steps=worker.config["max_steps"]):
        before_step(worker)
        for batch in batches:
            (loss_of(model, batch) / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append(worker.step)
    return {"weights": weights_of(model), "steps": steps}


def fit(backend, model, *args, train_fn=train, max_steps=NUM_STEPS, **options):
    config = {"max_steps": max_steps}
    with backend.create_trainer(config, model, train_fn=train_fn, **options) as trainer:
        return trainer.train(*args)


def look_around(worker, rows, folder):
    """What the backend says inside a worker."""
    backend, rank = worker.backend, worker.rank

    class Uneven(BatchSizeEvaluator):
        def evaluate(self, batch_size):
            if batch_size > (12, 7)[rank]:
                raise MemoryError
            return batch_size

    own = torch.nn.BatchNorm1d(1)
    own.running_mean += rank + 5
    own.weight.data += rank
    backend.sync_model(own)
    with pytest.raises(Exception, match="division by zero"):
        backend.broadcast_return(lambda: 1 / 0)
    # The workers hold every CPU of the cluster, so a task of theirs would never start.
    (text := folder / f"{rank}.jsonl").write_text('{"text": "hello"}\n')
    trainio.tokenize(text, folder / f"{rank}", tokenizer=EXAMPLE_TOKENIZER, backend=backend)
    pids = backend.df_engine.map_objects([0], lambda _: os.getpid())
    return {
        "tokenized": (folder / f"{rank}_text_document.idx").exists(),
        "mapped_here": pids.tolist() == [os.getpid()],
        "shuffled": next(rows.batches(4, shuffle=True, seed=7))["x"].tolist(),
        "place": (rank, backend.is_coordinator(), backend.num_training_workers),
        "from_first": backend.broadcast_return(lambda: rank + 100),
        "synced": (own.running_mean.item(), own.weight.item()),
        "batch_size": backend.tune_batch_size(Uneven, 1000 + rank),
        "read_here": backend.read_binary_files([b""], lambda _: os.getpid()) == [os.getpid()],
    }


def test_workers_end_with_the_weights_of_one_process(
    backend, dataset, expected, tmp_path, tmp_path_factory
):
    rows = backend.dataset_manager.create(pd.DataFrame({"x": range(4)}))
    folder = tmp_path_factory.mktemp("in_workers")

    class Model(torch.nn.Sequential):
        pass

    @register_trainer(Model)
    class Registered(Trainer):
        def run(self, worker, dataset):
            return train(worker, dataset) | look_around(worker, rows, folder)

    model, size = Model(new_model()), backend.num_training_workers
    options = {"checkpoint_dir": tmp_path, "save_every": 3, "run_options": {"keep_last": 2}}
    result = fit(backend, model, dataset, train_fn=None, **options)
    assert_same(weights_of(model), expected)
    assert len(result.values) == size and checkpoint.Run(tmp_path).steps == [6, 8]
    for rank, value in enumerate(result.values):
        assert torch.equal(value.pop("weights"), weights_of(model))
        assert value == {
            "steps": list(range(NUM_STEPS)),
            "place": (rank, rank == 0, size),
            "tokenized": True,
            "mapped_here": True,
            "shuffled": np.random.RandomState(7).permutation(4).argsort().tolist(),
            "from_first": 100,
            "synced": (5, 1),
            "batch_size": (12, 7)[size - 1],
            "read_here": True,
        }
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_failed_run_resumes_from_its_last_step(dataset, expected, tmp_path):
    def fail(worker):
        if worker.step == 5:
            raise KeyboardInterrupt

    options = {"checkpoint_dir": tmp_path, "save_every": 2}
    with pytest.raises(KeyboardInterrupt):
        fit(LocalBackend(), new_model(), dataset, fail, **options)
    for steps in ([4, 5, 6, 7], []):
        result = fit(LocalBackend(), new_model(), dataset, **options)
        assert result.value["steps"] == steps
        assert_same(result.value["weights"], expected)


def test_checkpoints_go_to_object_storage_with_the_artifacts_role(dataset, expected, bucket):
    backend = LocalBackend(credentials={"artifacts": bucket.options})
    fit(backend, new_model(), dataset, max_steps=3, checkpoint_dir=f"{bucket.url}/run")
    result = fit(backend, new_model(), dataset, checkpoint_dir=f"{bucket.url}/run")
    assert result.value["steps"] == [3, 4, 5, 6, 7]
    assert_same(result.value["weights"], expected)


@pytest.mark.filterwarnings("ignore:the loader has served")
def test_data_that_ends_early_is_an_error_and_the_steps_are_kept(dataset, tmp_path):
    with pytest.raises(trainio.UsageError, match="ends after 8 of 9 steps"):
        fit(LocalBackend(), new_model(), dataset, max_steps=9, checkpoint_dir=tmp_path)
    assert checkpoint.Run(tmp_path).steps == [8]


def test_a_function_needs_no_model_and_a_model_needs_a_trainer():
    backend = LocalBackend()
    assert backend.create_trainer(7, lambda worker: worker.config).train().value == 7
    with pytest.raises(trainio.UsageError, match="no trainer for a Linear"):
        backend.create_trainer({}, new_model())


@pytest.mark.full("backend")
def test_a_killed_worker_changes_nothing(make_ray_backend, dataset, expected, tmp_path):
    def die(worker):
        if worker.step == 5 and worker.num_restarts == 0:
            worker.run.wait()
            if worker.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    model = new_model()
    result = fit(make_ray_backend(), model, dataset, die, checkpoint_dir=tmp_path, save_every=2)
    assert result.num_restarts == 1
    assert [value["steps"] for value in result.values] == [[4, 5, 6, 7]] * 2
    assert all(torch.equal(value["weights"], weights_of(model)) for value in result.values)
    assert_same(weights_of(model), expected)


@pytest.mark.full("backend")
def test_a_fault_in_the_function_is_raised_and_not_retried(make_ray_backend, tmp_path):
    def faulty(worker):
        (tmp_path / f"attempt {worker.num_restarts}").touch()
        raise KeyError("no such column")

    with pytest.raises(KeyError, match="no such column"):
        make_ray_backend(num_workers=1).create_trainer({}, faulty).train()
    assert [file.name for file in tmp_path.iterdir()] == ["attempt 0"]


def lightning_fit(backend, corpus, before_batch, *, dropout=0.0, **options):
    pl = oracle("lightning.pytorch")

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Dropout(dropout), new_model())

        def training_step(self, batch):
            before_batch(self.trainer)
            self.first_step = getattr(self, "first_step", self.global_step)
            self.log("first_step", float(self.first_step))
            return loss_of(self.layers, batch)

        def configure_optimizers(self):
            return new_optimizer(self)

    data = oracle("trainio.lightning").GPTPreTrainingDataModule(
        corpus, SEQ_LENGTH, micro_batch_size=2, global_batch_size=GLOBAL_BATCH_SIZE, split="1,0,0"
    )
    config = {"max_steps": NUM_STEPS, "enable_progress_bar": False, "limit_val_batches": 0}
    module = Module()
    with backend.create_trainer(config, module, save_every=2, **options) as trainer:
        return trainer.train(datamodule=data), weights_of(module)


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module_resumes_with_its_dropout(corpus, expected, tmp_path):
    def fail(trainer):
        if trainer.global_step == 5:
            raise OSError("the power is cut")

    def run(before_batch=lambda trainer: None, **options):
        return lightning_fit(LocalBackend(), corpus, before_batch, **options)

    assert_same(run()[1], expected)
    with pytest.raises(OSError, match="power"):
        run(fail, dropout=0.5, checkpoint_dir=tmp_path)
    result, weights = run(dropout=0.5, checkpoint_dir=tmp_path)
    assert result.value == {"first_step": 4, "step": 8}
    assert_same(weights, run(dropout=0.5)[1])
    assert checkpoint.Run(tmp_path).steps == [2, 4, 6, 8]
    assert_same(run(dropout=0.5, checkpoint_dir=tmp_path)[1], weights)


@pytest.mark.full("backend")
def test_a_lightning_module_on_ray_outlives_a_worker(make_ray_backend, corpus, expected, tmp_path):
    def die(trainer):
        # Saving step 6 has waited for step 4 to be published.
        if (trainer.global_step, trainer.global_rank) == (7, 0) and not (
            tmp_path / "died"
        ).exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    result, weights = lightning_fit(
        make_ray_backend(), corpus, die, checkpoint_dir=tmp_path / "run"
    )
    assert result.num_restarts == 1 and len(result.values) == 2
    assert result.value["first_step"] in (4, 6)
    assert_same(weights, expected)
