"""Workers, nodes and drivers that end in the middle of a job."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import COMMAND, cli_report, jobs, oracle
from support.jobs import NUM_HELD_JOB_SHARDS, TOKENIZE, content, totals, wait_until
from trainio.backend._cluster import join


def kill_a_writer(workers, is_wanted):
    """Kills one of `workers` at a moment when it has such a file open."""

    def has_it(process):
        return any(is_wanted(file.path) for file in process.open_files())

    for process in workers:
        with contextlib.suppress(oracle("psutil").Error):
            if process.name().startswith("ray::") and has_it(process):
                process.suspend()
                if has_it(process):
                    process.kill()
                    return True
                process.resume()
    return False


def num_free_cpus():
    return oracle("ray").available_resources().get("CPU", 0)


def test_a_worker_and_the_merger_are_killed(job, ray_cluster, on_ray, tmp_path):
    join(ray_cluster.address)
    rows, folder = jobs.write_rows(tmp_path / "rows.jsonl", 4_000_000), tmp_path / "ray"
    with ThreadPoolExecutor() as pool:
        with job.holding(rows, folder, [10, 11]):
            running = pool.submit(job.run, rows, folder, backend=on_ray)

            def is_free_shard(path):
                return any(f".shards/.{index}-of-" in path for index in range(10))

            wait_until(lambda: kill_a_writer(ray_cluster.processes(), is_free_shard))
            wait_until(lambda: job.num_finished_shards(folder) >= 9)
            # One held shard on each node.
            wait_until(lambda: num_free_cpus() == 0)
            lock = f"{job.shards(folder)}.partial"
            assert kill_a_writer(ray_cluster.processes(), lambda path: path == lock)
        report = running.result()
    assert totals(report) == totals(job.run(rows, tmp_path / "here"))
    assert content(folder) == content(tmp_path / "here")


@pytest.mark.full("backend")
def test_a_node_with_shards_and_the_merger_is_lost(job, rows, ray_cluster, tmp_path):
    folder = tmp_path / "ray"
    # The merger goes to the largest node.
    with ThreadPoolExecutor() as pool, ray_cluster.extra_node(num_cpus=2) as node_id:
        join(ray_cluster.address)
        with job.holding(rows, folder, range(4, NUM_HELD_JOB_SHARDS)):
            # Ray's notice of the loss must not get into the JSON report.
            running = pool.submit(
                cli_report, *job.arguments(rows, folder), "--ray", ray_cluster.address
            )
            wait_until(lambda: job.num_finished_shards(folder) > 0 and num_free_cpus() == 0)
            ray_cluster.kill_node(node_id)
        report = running.result()
    assert totals(report) == totals(job.run(rows, tmp_path / "here"))
    assert content(folder) == content(tmp_path / "here")


@jobs.PACK_ONLY_IN_FULL
def test_ctrl_c_stops_the_tasks_and_a_rerun_reports_the_same_totals(
    job, rows, ray_cluster, on_ray, tmp_path
):
    """The totals include the shards of the first run: huggingface/datatrove#360."""
    folder, (screen, terminal), shown = tmp_path / "ray", pty.openpty(), bytearray()

    def watch():
        with contextlib.suppress(OSError):
            while text := os.read(screen, 4096):
                shown.extend(text)

    threading.Thread(target=watch, daemon=True).start()
    with job.holding(rows, folder, [10, 11]):
        command = [*COMMAND, *job.arguments(rows, folder), "--ray", ray_cluster.address, "--json"]
        variables = os.environ | {"TERM": "xterm"}
        driver = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=variables)
        os.close(terminal)
        wait_until(lambda: job.num_finished_shards(folder) == 10 and b"tokenizing [=" in shown)
        driver.send_signal(signal.SIGINT)
        assert json.loads(driver.communicate(timeout=120)[0])["error"]["kind"] == "cancelled"
        assert driver.returncode == 130
    os.close(screen)
    assert list(folder.iterdir()) == [job.shards(folder)]
    finished = {file: file.stat().st_ino for file in job.shards(folder).glob("[0-9]*")}

    # A task that had outlived the driver would by now have made its shard.
    report = job.run(rows, tmp_path / "here")
    assert job.num_finished_shards(folder) == 10

    with ThreadPoolExecutor() as pool:
        with job.holding(rows, folder, [11]):
            running = pool.submit(job.run, rows, folder, backend=on_ray)
            wait_until(lambda: job.num_finished_shards(folder) == 11)
            assert {file: file.stat().st_ino for file in finished} == finished
        resumed = running.result()
    assert totals(resumed) == totals(report)
    assert resumed.get("num_resumed_rows") or "went on from 10 shards" in resumed.notes[-1]
    assert content(folder) == content(tmp_path / "here")


def test_ctrl_c_in_python_frees_the_cluster(rows, on_ray, tmp_path):
    def interrupt():
        wait_until(lambda: TOKENIZE.num_finished_shards(tmp_path) == 10)
        os.kill(os.getpid(), signal.SIGINT)

    with TOKENIZE.holding(rows, tmp_path, [10, 11]):
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            TOKENIZE.run(rows, tmp_path, backend=on_ray)
        wait_until(lambda: num_free_cpus() == 2)
    assert list(tmp_path.iterdir()) == [TOKENIZE.shards(tmp_path)]


STOPS_AT_ANY_MOMENT = """
import sys, time
from trainio.backend._jobs import join_for_command

cluster = join_for_command(sys.argv[1])
# No worker can read this job, so each task ends at once.
cluster.start(b"", 1)
for number in range(300):
    for _ in range(4):
        cluster.send("")
    time.sleep(number % 60 / 10_000)
    cluster.interrupt()
cluster.leave()
"""


def test_stopping_tasks_that_are_just_finishing_spares_the_driver(ray_cluster):
    """With `ray.cancel`, a check inside Ray fails here and ends the process."""
    command = [sys.executable, "-c", STOPS_AT_ANY_MOMENT, ray_cluster.address]
    driver = subprocess.run(command, capture_output=True, text=True)
    assert driver.returncode == 0, driver.stderr[-2000:]
