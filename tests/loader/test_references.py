"""Schedules, samplers, groups and providers beside the real programs."""

import itertools
import json
from pathlib import Path

import pytest

import trainio
from support import oracle, run_oracle_script
from support.ranks import run_script
from support.runs import gpt, rows

HERE = Path(__file__).parent


def last_line(output):
    return json.loads(output.splitlines()[-1])


def reference(environment, function, cases):
    script = HERE / "reference_cases.py"
    return last_line(run_oracle_script(environment, script, function, json.dumps(cases)))


def micro_batch_counts(dataset, num_steps, **sizes):
    loader = trainio.Loader(dataset, micro_batch_size=2, dp_rank=1, dp_size=2, **sizes)
    return [len(step) for step in itertools.islice(loader.steps(), num_steps)]


def test_ramp_up_equals_megatrons_calculator(web):
    calculator = oracle("megatron.core.num_microbatches_calculator")
    dataset = gpt(web, 10**6)
    # Spans that the increments do not divide are where floating point decides.
    spans = [1, 7, 96, 100, 116, 244, 500, 1000]
    for start, increment, count, span in itertools.product([4, 12], [4, 8], [1, 3, 7, 13], spans):
        ramp, size = [start, increment, span], start + increment * count
        calculator.init_num_microbatches_calculator(1, ramp, size, 2, 2)
        consumed, expected = 0, []
        while consumed < span + 2 * size:
            calculator.update_num_microbatches(consumed)
            expected.append(calculator.get_num_microbatches())
            consumed += calculator.get_current_global_batch_size()
        calculator.destroy_num_microbatches_calculator()
        sizes = {"global_batch_size": size, "rampup_batch_size": ramp}
        assert micro_batch_counts(dataset, len(expected), **sizes) == expected, ramp


@pytest.mark.full("loader")
def test_step_schedules_equal_megatrons_calculator(web):
    schedules = [
        "0:4",
        "0:4 100:8 333:12 1K:32",
        "0.0007m:4,7:16, 2.01k:8 1T:64",
        "0:16 130:8 170:4",
    ]
    expected = reference("bridge", "step_schedule", [[text, 8, 80] for text in schedules])
    dataset = gpt(web, 10**6)
    found = [micro_batch_counts(dataset, 80, step_batch_size_schedule=text) for text in schedules]
    assert found == expected


@pytest.mark.full("loader")
def test_samplers_equal_nemos(web):
    cases = [
        [kind, num_samples, 24 * steps, micro, 24, dp_size, 3 if kind == "cyclic" else 1]
        for kind in ("single", "batch", "cyclic")
        for num_samples in (96, 131, 1003)
        for steps in (0, 2)
        for micro, dp_size in [(1, 1), (2, 3), (3, 2), (2, 4)]
    ]
    for case, by_rank in zip(cases, reference("nemo", "sampler", cases), strict=True):
        kind, num_samples, consumed, micro, size, dp_size, num_passes = case
        for rank, expected in enumerate(by_rank):
            place = {"dp_rank": rank, "dp_size": dp_size, "sampler": kind}
            dataset = gpt(web, num_samples)
            loader = trainio.Loader(
                dataset, micro_batch_size=micro, global_batch_size=size, **place
            )
            loader.seek(consumed)
            found = [at for _ in range(num_passes) for _ in loader for at in loader.last_samples]
            # NeMo's passes may end inside a global batch, and ours end on one.
            assert abs(len(found) - len(expected)) < size // dp_size, case
            length = min(len(found), len(expected))
            assert length > 0 and found[:length] == expected[:length], case


def test_tensor_parallel_peers_agree_and_data_parallel_ranks_are_disjoint(web):
    oracle("megatron.core.parallel_state")
    ranks = last_line(run_script(HERE / "megatron_groups.py", web))
    assert [rank["tp_rank"] for rank in ranks] == [0, 1, 0, 1]
    assert all("one of 4 processes" in rank["refusal"] for rank in ranks)
    assert ranks[0]["rows"] == ranks[1]["rows"] and ranks[2]["rows"] == ranks[3]["rows"]
    served = sorted(map(tuple, ranks[0]["rows"] + ranks[2]["rows"]))
    assert served == sorted(set(rows(gpt(web, 64).batch(range(64)))))
    assert all(rank["state"] == ranks[0]["state"] for rank in ranks)


@pytest.mark.full("loader")
def test_megatron_and_bridge_load_from_the_providers(web):
    found = last_line(run_oracle_script("bridge", HERE / "provider_callers.py", web))
    splits = trainio.build_datasets("gpt", web, seq_length=8, num_samples=(80, 16, 8))
    firsts = ([24, 25], range(4), range(4))
    expected = [
        split.batch(at)["tokens"].tolist() for split, at in zip(splits, firsts, strict=True)
    ]
    assert found == {"megatron": expected, "bridge": expected}
