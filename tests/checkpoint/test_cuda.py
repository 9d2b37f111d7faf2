"""Saving and loading tensors that are on a GPU. Skipped without one."""

import pytest

from support import oracle
from trainio import checkpoint

torch = oracle("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def training_state(seed):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(64, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1)]
    model = torch.nn.Sequential(*layers).cuda()
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}


def train(state, num_steps):
    for _ in range(num_steps):
        state["model"](torch.randn(8, 64, device="cuda")).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return [parameter.detach().clone() for parameter in state["model"].parameters()]


def test_a_resumed_run_goes_on_bit_for_bit(tmp_path):
    first = training_state(0)
    train(first, 3)
    with checkpoint.Run(tmp_path) as run:
        run.save(3, first)
        expected = train(first, 3)

    second = training_state(1)
    assert checkpoint.Run(tmp_path).restore(second) == 3
    assert all(map(torch.equal, train(second, 3), expected))


def test_a_save_takes_the_values_of_its_moment_while_kernels_are_queued(tmp_path):
    weights = torch.zeros(1 << 26, device="cuda")
    with checkpoint.Run(tmp_path) as run:
        torch.cuda._sleep(500_000_000)
        weights += 1
        run.save(1, {"state": {"weights": weights, "columns": weights.view(1024, -1)[:, :3]}})
        weights += 1

    saved = checkpoint.open(tmp_path)
    for name in ("state.weights", "state.columns"):
        assert saved[name].torch().unique().tolist() == [1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_tensor_loads_in_blocks_and_in_any_type(tmp_path, dtype):
    source = torch.nn.Linear(4096, 3000)
    torch.save(source.state_dict(), tmp_path / "model.pt")
    model = torch.nn.Linear(4096, 3000, device="cuda", dtype=dtype)
    checkpoint.load_into(model, tmp_path / "model.pt")
    assert model.weight.cpu().equal(source.weight.to(dtype))


def test_a_meta_model_gets_its_memory_on_the_gpu(tmp_path):
    source = torch.nn.Linear(8, 8, device="cuda")
    torch.save(source.state_dict(), tmp_path / "model.pt")
    model = torch.nn.Linear(8, 8, device="meta")
    checkpoint.load_into(model, tmp_path / "model.pt", device="cuda")
    assert model.weight.is_cuda and model.weight.equal(source.weight)
    assert checkpoint.open(tmp_path / "model.pt").load("cuda")["bias"].equal(source.bias)
