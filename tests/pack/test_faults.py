"""Ctrl-C, a kill, a full disk or a second process leaves the old output, the new one, or none."""

import os
import random
import resource
import signal
import subprocess
import sys
import time

import pytest

from support import COMMAND, EXAMPLE_TOKENIZER, cli, write_jsonl
from support.packs import chat

OUTPUTS = pytest.mark.parametrize("name", ["out.npy", "out.parquet"])


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    chats = (chat(f"count to {n}", " ".join(map(str, range(n % 90)))) for n in range(6000))
    return write_jsonl(tmp_path_factory.mktemp("input") / "rows.jsonl", chats)


def arguments(rows, output, seed):
    options = ["--tokenizer", EXAMPLE_TOKENIZER, "--pack-size", 1024, "--seed", seed]
    return list(map(str, ["pack", rows, *options, "-o", output, "--overwrite"]))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def wait_until_staged(process, output):
    while not output.with_name(f".{output.name}.partial").exists():
        assert process.poll() is None
        time.sleep(0.001)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_the_folder_as_it_was(rows, tmp_path, number):
    output = tmp_path / "out.npy"
    assert cli(*arguments(rows, output, 0)).returncode == 0
    before = files(tmp_path)
    # The input stays open, so the job cannot finish first.
    with subprocess.Popen([*COMMAND, *arguments("-", output, 1)], stdin=subprocess.PIPE) as process:
        process.stdin.write(rows.read_bytes())
        process.stdin.flush()
        wait_until_staged(process, output)
        process.send_signal(number)
        assert process.wait(30) == 130
    assert files(tmp_path) == before


def test_ctrl_c_stops_the_python_call(rows, tmp_path):
    output = tmp_path / "out.npy"
    call = "trainio.pack([sys.argv[1]] * 2000, sys.argv[2], tokenizer=sys.argv[3], pack_size=1024)"
    command = [sys.executable, "-c", f"import sys, trainio; {call}"]
    process = subprocess.Popen([*command, rows, output, EXAMPLE_TOKENIZER], stderr=subprocess.PIPE)
    wait_until_staged(process, output)
    process.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
    assert files(tmp_path) == {}


@OUTPUTS
@pytest.mark.parametrize("num_kills", [4, pytest.param(60, marks=pytest.mark.full("pack"))])
def test_a_kill_leaves_a_whole_output_or_none(rows, tmp_path, name, num_kills):
    output = tmp_path / name
    whole = []
    for seed in (0, 1):
        started = time.monotonic()
        assert cli(*arguments(rows, output, seed)).returncode == 0
        seconds = time.monotonic() - started
        whole.append(output.read_bytes())
    finished = files(tmp_path)

    draw = random.Random(0)
    for attempt in range(num_kills):
        command = [*COMMAND, *arguments(rows, output, attempt % 2)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            time.sleep(draw.uniform(0.3, 1.1) * seconds)
            process.kill()
        if output.exists():
            assert output.read_bytes() in whole
            assert cli("verify", output).returncode == 0
    assert cli(*arguments(rows, output, 1)).returncode == 0
    assert files(tmp_path) == finished


@OUTPUTS
def test_a_failed_write_keeps_the_old_output(rows, tmp_path, name):
    output = tmp_path / name
    assert cli(*arguments(rows, output, 0)).returncode == 0
    before = files(tmp_path)

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    done = cli(*arguments(rows, output, 1), preexec_fn=limit_files)
    assert (done.returncode, files(tmp_path)) == (1, before)
    assert f"cannot write `{output}`" in done.stderr


@pytest.mark.full("pack")
@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
@OUTPUTS
def test_a_disk_that_fills_at_any_point_keeps_the_old_output(rows, tmp_path, name):
    output = tmp_path / name
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", tmp_path], check=True)
    try:
        assert cli(*arguments(rows, output, 0)).returncode == 0
        before = files(tmp_path)
        num_kb = sum(map(len, before.values())) // 1024 + 16
        while True:
            subprocess.run(["mount", "-o", f"remount,size={num_kb}k", tmp_path], check=True)
            done = cli(*arguments(rows, output, 1))
            if done.returncode == 0:
                break
            assert "free some space" in done.stderr
            assert (done.returncode, files(tmp_path)) == (1, before)
            num_kb += 250
        assert num_kb > 3000 and cli("verify", output).returncode == 0
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_processes_that_race_for_one_output_pack_once(rows, tmp_path):
    command = [*COMMAND, *arguments(rows, tmp_path / "out.npy", 0)[:-1]]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    first_words = sorted(process.communicate()[0].split()[0] for process in processes)
    assert first_words == ["Up", "Up", "Up", "Wrote"]
    assert cli("verify", tmp_path / "out.npy").returncode == 0
