"""NeMo's and Bridge's own readers and writers, in their own environments."""

import json
from pathlib import Path

import pytest

from support import run_oracle_script

pytestmark = pytest.mark.full("pack")
ORACLES = Path(__file__).parent / "oracles"


@pytest.mark.parametrize("trainer", ["nemo", "bridge"])
def test_each_reads_the_others_files_to_the_same_batches(pack, tmp_path, trainer):
    reports = []
    for name, format, multiple in [("a", trainer, 1), ("b", trainer, 8), ("c", "nemo", 1)]:
        valid = tmp_path / f"valid-{name}.{'npy' if format == 'nemo' else 'parquet'}"
        options = {"valid_fraction": 0.2, "valid_output": valid, "pad_multiple": multiple}
        reports.append(pack(format, name, metadata=tmp_path / f"{name}.jsonl", **options))
    reports.append(pack(trainer, "alone"))
    (tmp_path / "reports.json").write_text(json.dumps(reports))
    output = run_oracle_script(trainer, ORACLES / f"read_with_{trainer}.py", tmp_path)
    assert int(output.split()[-1]) > 100, "the number of batches that were compared"
