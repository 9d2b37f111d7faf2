"""What only a GPU shows. Needs torch, NumPy and pytest, and is skipped without CUDA."""

import subprocess
import sys

import pytest

import trainio
from trainio.backend import BatchSizeEvaluator, LocalBackend

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MIB = 1 << 20


def run_python(code):
    start = "import torch; from trainio.backend import LocalBackend; backend = LocalBackend();"
    return subprocess.check_output([sys.executable, "-c", start + code], text=True).split()


@pytest.fixture
def one_gib():
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1024 * MIB) / total)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


class Hungry(BatchSizeEvaluator):
    """Each sample takes 10 MiB and no time, so only memory ends the search."""

    def step(self, batch_size):
        self.held = torch.empty(5 * MIB * batch_size, dtype=torch.uint8, device="cuda")
        torch.empty_like(self.held)
        torch.cuda._sleep(20_000_000)

    def reset(self):
        self.held = None


def test_gpus_are_counted_without_starting_cuda():
    count = "print(backend.get_available_resources().gpus, torch.cuda.is_initialized());"
    printed = run_python(count + "backend.initialize_pytorch(gpus=-1);" + count)
    assert printed == [str(torch.cuda.device_count()), "False", "0", "False"]
    executor = {"cpu_resources_per_trial": 0, "gpu_resources_per_trial": 0.5}
    trials = LocalBackend().max_concurrent_trials({"executor": executor})
    assert trials == 2 * torch.cuda.device_count()


def test_the_memory_limit_is_set():
    code = "backend.initialize_pytorch(gpus=0, gpu_memory_limit=0.25);"
    printed = run_python(code + "print(torch.cuda.get_per_process_memory_fraction())")
    assert float(printed[0]) == pytest.approx(0.25, abs=1e-3)


def test_the_tuned_size_fits_and_no_memory_or_state_is_left(one_gib):
    def state():
        memory = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        return memory, torch.cuda.get_rng_state().tolist()

    class Drawing(Hungry):
        def step(self, batch_size):
            torch.rand(1, device="cuda")
            super().step(batch_size)

    before = state()
    size = LocalBackend().tune_batch_size(Drawing, 10**6)
    assert state() == before
    assert 85 <= size <= 98
    Hungry().step(size)


def test_it_fails_if_one_does_not_fit(one_gib):
    class Starving(Hungry):
        def step(self, batch_size):
            super().step(200 * batch_size)

    with pytest.raises(trainio.UnsupportedError, match="even a batch of 1"):
        LocalBackend().tune_batch_size(Starving, 10**6)


def test_a_step_is_timed_to_the_end_of_its_kernels():
    class Slowing(BatchSizeEvaluator):
        def step(self, batch_size):
            torch.cuda._sleep(5_000_000 * max(batch_size // 8, 1) ** 2)

    torch.cuda.init()
    assert LocalBackend().tune_batch_size(Slowing, 1000) == 8


def test_a_training_function_has_its_model_on_the_gpu():
    def train(worker):
        return worker.device.type, worker.model.weight.device.type

    trainer = LocalBackend().create_trainer({}, torch.nn.Linear(2, 2), train_fn=train)
    assert trainer.train().value == ("cuda", "cuda")
