"""Each example runs as a user runs it: in an empty folder, with no help from the tests."""

import re
import subprocess
import sys

import pytest

from support import ROOT, SMOLLM2, hub_folder, oracle

pytestmark = pytest.mark.full("examples")


def run_example(name, folder, *, offline=False):
    # Ranks listen on every interface, so they get a network of their own.
    wrapper = [sys.executable, ROOT / "scripts" / "without-network"] * offline
    command = [*wrapper, sys.executable, ROOT / "examples" / f"{name}.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    print(done.stdout)
    return done.stdout


def numbers(pattern, output):
    return [float(it) for it in re.findall(pattern.replace("#", r"([\d.e+-]+)"), output)]


def test_finetuning_with_lora(tmp_path):
    oracle("peft"), hub_folder(SMOLLM2, weights=True)
    output = run_example("finetune_lora", tmp_path)
    losses = numbers("loss #", output)
    assert losses[0] > 2 and losses[-1] < 0.1
    [difference] = numbers("differ by #", output)
    assert difference < 1e-3
    assert "Where is the spare key? Under the red lamp.\n" in output


def test_sft_and_then_dpo(tmp_path):
    oracle("trl"), oracle("peft"), hub_folder(SMOLLM2, weights=True)
    output = run_example("sft_then_dpo", tmp_path)
    [accuracy], [margin] = numbers("accuracy #,", output), numbers("margin #", output)
    assert accuracy > 0.9 and margin > 0.1
    [before], [after] = numbers("answers: #", output), numbers("-> # of", output)
    assert after >= before + 8


def test_pretraining_bert_across_a_kill(tmp_path):
    oracle("lightning"), hub_folder("google-bert/bert-base-uncased")
    output = run_example("pretrain_bert", tmp_path, offline=True)
    [before], [after] = numbers("loss #", output), numbers("-> #", output)
    assert after < before / 2
    assert "on 2 ranks: SIGKILL" in output
    [difference] = numbers("resumed on 3 ranks: .* by #", output)
    assert difference < 1e-8


def test_a_round_trip_through_megatron_core(tmp_path):
    oracle("megatron.core"), hub_folder(SMOLLM2, weights=True)
    output = run_example("megatron_round_trip", tmp_path, offline=True)
    [before], [after] = numbers("loss #", output), numbers("-> #", output)
    assert after < before - 1
    imported, exported = numbers("differ by #", output)
    assert imported < 1e-4 and exported < 1e-4
