from pathlib import Path

from support.ranks import run_script


def test_runs_under_ddp_and_fsdp2(tmp_path):
    output = run_script(Path(__file__).with_name("on_ranks.py"), tmp_path)
    assert output.split()[-1] == "ranks_that_differ_are_refused_together"
