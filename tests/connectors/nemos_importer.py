"""Runs NeMo's own Llama importer with our `ModelConnector` as its base class: SOURCE OUTPUT."""

import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / "models")]

if __name__ == "__main__":
    from in_nemo import run_without_gpu

    run_without_gpu()
    from nemo.collections.llm.gpt.model.llama import HFLlamaImporter

    from trainio.compat.nemo import ModelConnector

    members = {name: it for name, it in vars(HFLlamaImporter).items() if not name.startswith("_")}
    importer = type("Importer", (ModelConnector,), members)(f"hf://{sys.argv[1]}")
    assert [importer.convert(sys.argv[2]).cached for _ in range(2)] == [False, True]
