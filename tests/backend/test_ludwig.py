"""Real Ludwig, in an environment of its own."""

from pathlib import Path

import pytest

from support import run_oracle_script


@pytest.mark.full("backend")
def test_ludwig_trains_and_predicts_through_our_backend_with_its_own_results(tmp_path):
    output = run_oracle_script("ludwig", Path(__file__).with_name("under_ludwig.py"), tmp_path)
    assert "refused:" in output and output.endswith("agreed\n")
