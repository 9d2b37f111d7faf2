"""CPUs, GPUs, nodes, and how many workers and trials they hold."""

import os
import subprocess
import sys

import pytest

import trainio
from trainio.backend import LocalBackend, Resources

# Counting GPUs would import torch, which these children have no use for.
COUNT = (
    "import sys, trainio.backend as b; sys.modules['torch'] = None;"
    "print(b.LocalBackend().get_available_resources().cpus)"
)
linux_with_two_cpus = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs on Linux"
)


def trials(backend, cpus=None, gpus=None):
    executor = {"cpu_resources_per_trial": cpus, "gpu_resources_per_trial": gpus}
    return backend.max_concurrent_trials({"executor": executor})


@linux_with_two_cpus
def test_cpus_follow_the_affinity_mask():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
    assert subprocess.check_output([sys.executable, "-c", pin + COUNT]) == b"1\n"


@linux_with_two_cpus
@pytest.mark.parametrize("quota", [1, 2])
@pytest.mark.parametrize("version", [1, 2])
def test_cpus_follow_the_cgroup_quota(tmp_path, version, quota):
    """The child sees made-up cgroup files, in a mount namespace of its own."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a mount namespace takes root")
    files = {
        1: {
            "self": "1:cpu:/job\n",
            "root/cpu/job/cpu.cfs_quota_us": f"{quota}00000\n",
            "root/cpu/job/cpu.cfs_period_us": "100000\n",
        },
        2: {
            "self": "0::/job/step\n",
            "root/cgroup.controllers": "cpu\n",
            "root/job/cpu.max": f"{quota}00000 100000\n",
            "root/job/step/cgroup.controllers": "cpu\n",
            "root/job/step/cpu.max": "max 100000\n",
        },
    }
    for name, text in files[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    mounts = 'mount --bind root /sys/fs/cgroup; mount --bind self /proc/$$/cgroup; exec "$@"'
    command = ["unshare", "--mount", "sh", "-ec", mounts, "sh", sys.executable, "-c", COUNT]
    assert int(subprocess.check_output(command, cwd=tmp_path)) == quota


def test_trials_follow_what_each_asks_for(backend):
    cpus = backend.get_available_resources().cpus
    assert trials(backend, cpus) == 1
    # On the cluster, one of the two CPUs stays free for data tasks.
    assert trials(backend, 0.25) == (4 if backend.capabilities.hyperopt else cpus * 4)
    with pytest.raises(trainio.UsageError, match="do not fit"):
        trials(backend, 1, 4096)


def test_the_driver_is_a_coordinator_by_itself(backend):
    assert backend.is_coordinator() and backend.broadcast_return(lambda: 7) == 7
    assert backend.num_nodes == backend.num_training_workers == 1 + (backend.BACKEND_TYPE == "ray")


def test_gpus_count_while_their_node_lives(ray_cluster, make_ray_backend):
    backend = make_ray_backend()
    with ray_cluster.extra_node(num_cpus=8, num_gpus=3) as node:
        assert backend.get_available_resources() == Resources(cpus=10, gpus=3)
        assert (backend.num_nodes, backend.num_training_workers, trials(backend)) == (3, 3, 1)
        single = make_ray_backend(num_workers=1)
        assert (trials(single), trials(single, 1, 0.5), trials(single, 1, 0)) == (3, 6, 8)
        ray_cluster.kill_node(node)
        assert backend.get_available_resources() == Resources(cpus=2, gpus=0)
        assert (backend.num_nodes, backend.num_training_workers) == (2, 2)


def test_workers_that_do_not_fit_fail_at_once(make_ray_backend):
    with pytest.raises(trainio.UsageError, match="3 workers of 1 CPUs and 0 GPUs each do not fit"):
        make_ray_backend(num_workers=3).create_trainer({}, print).train()


def test_torch_is_set_up_once(monkeypatch):
    import torch

    monkeypatch.setattr("trainio.backend._devices._applied", [])
    backend, threads = LocalBackend(), torch.get_num_threads()
    with pytest.raises(trainio.UsageError, match="this process sees"):
        backend.initialize_pytorch(gpus="4096")
    with pytest.raises(trainio.UsageError, match="a share"):
        backend.initialize_pytorch(gpu_memory_limit=4096)
    torch.set_num_threads(2)
    backend.initialize_pytorch(allow_parallel_threads=False)
    with pytest.warns(UserWarning, match="already set up"):
        backend.initialize_pytorch()
    assert torch.get_num_threads() == 1
    torch.set_num_threads(threads)
