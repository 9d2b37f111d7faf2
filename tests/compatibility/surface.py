"""What users rely on by name: the Python names in the manual, the command's flags, reports' keys.

Each is a table from a name to facts about it, kept in `snapshots/` with a line for each name.
To add what is new to the snapshots:

    cd tests && python -m compatibility.surface

That takes nothing away. To give something up on purpose, delete it from its line.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
from compatibility import jobs

from support import ROOT, cli, oracle

SNAPSHOTS = Path(__file__).with_name("snapshots")
_INCIDENTAL = ("__repr__", "__dir__", "__reduce__", "__getstate__", "__setstate__")
_INCIDENTAL += ("__init_subclass__",)


def python_names(source=ROOT / "python"):
    """Read from the source, so that no framework has to be installed or imported.

    A function's facts: `name=` for a keyword, `0:name` for a position, `name?` for a default.
    """
    griffe, table = oracle("griffe"), {}

    def visit(name, member):
        try:
            member = member.final_target if member.is_alias else member
        except griffe.AliasResolutionError:
            table[name] = set()
            return
        table[name] = set(_parameters(member)) if member.is_function else set()
        if member.is_class:
            for inner, value in member.all_members.items():
                if not inner.startswith("_") or (inner.endswith("__") and value.is_function):
                    visit(f"{name}.{inner}", value)

    def visit_module(module):
        for name, member in module.members.items():
            if name in module.modules and not member.is_alias:
                if not name.startswith("_"):
                    visit_module(member)
            elif name in (module.exports or ()) or not (name.startswith("_") or member.is_alias):
                visit(f"{module.path}.{name}", member)

    package = griffe.load("trainio", search_paths=[source], allow_inspection=False)
    visit_module(package)
    # Its module gives it only when it is asked for.
    bridge = "BridgeDatasetProvider"
    visit(f"trainio.megatron.{bridge}", package["_megatron_bridge"][bridge])
    return _documented({it: facts for it, facts in table.items() if not it.endswith(_INCIDENTAL)})


def _documented(table):
    """Only the names and parameters that the manual shows in code, as keywords or as flags."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    code = re.findall(r"```.*?```|`[^`]*`", "".join(map(Path.read_text, pages)), re.S)
    code += [file.read_text() for file in (ROOT / "examples").glob("*.py")]
    words = set(re.findall(r"\w+", " ".join(code).replace("-", "_").replace("__", " ")))

    def is_shown(name):
        """A class is shown by its name or by a member's, and has its special methods."""
        owner, _, last = name.rpartition(".")
        if last.startswith("__") and owner != "trainio":
            return is_shown(owner)
        members = (it.rpartition(".")[2] for it in table if it.startswith(f"{name}."))
        return last.strip("_") in words or not words.isdisjoint(members)

    def is_promised(fact):
        return ":" in fact or fact.strip("=?") in words | {"*", "**"}

    return {it: set(filter(is_promised, facts)) for it, facts in table.items() if is_shown(it)}


def _parameters(function):
    parameters = [it for it in function.parameters if it.name not in ("self", "cls")]
    for place, parameter in enumerate(parameters):
        kind, name = parameter.kind.name, parameter.name
        if kind.startswith("var_"):
            yield "*" if kind == "var_positional" else "**"
            continue
        if kind != "positional_only":
            yield f"{name}="
        if kind != "keyword_only":
            yield f"{place}:{name}"
        if parameter.default is not None:
            yield f"{name}?"


def flags(*command):
    """What the help lists: flags, their other names, and choices as `--flag=choice`."""
    text = cli(*command, "-h", check=True).stdout
    facts = set()
    for entry in re.split(r"\n(?= {2,6}-)", text)[1:]:
        entry = " ".join(entry.split("\n\n")[0].split())
        short, long = re.match(r"(?:(-\w), )?(--[\w-]+)", entry).groups()
        facts |= {short, long} - {None}
        for kind, listed in re.findall(r"\[(alias|possible values)e?s?: (.*?)\]", entry):
            names = listed.replace(" ", "").split(",")
            facts |= {name if kind == "alias" else f"{long}={name}" for name in names}
    table = {" ".join(["trainio", *command]): facts}
    listed = text.partition("Commands:\n")[2].partition("\n\n")[0]
    for name in set(re.findall(r"^  (\w+)", listed, re.M)) - {"help"}:
        table |= flags(*command, name)
    return table


def _keys(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")
    # A cache's key is the converter's own affair.
    elif isinstance(value, dict) and not path.endswith(".key"):
        for key, item in value.items():
            yield f"{path}.{key}".replace(" ", "_")
            yield from _keys(item, f"{path}.{key}")


def _write_inputs():
    """With faults, so that the lists of reports have entries."""
    save_file = oracle("safetensors.numpy").save_file
    for name in ("chats", "texts"):
        Path(f"bad_{name}.jsonl").write_text("[]\n" + Path(f"{name}.jsonl").read_text())
    save_file({"w": np.float32([1, 2]), "x": np.float32([1])}, "a.safetensors")
    save_file({"w": np.float32([1, np.nan]), "y": np.float32([1])}, "b.safetensors")
    Path("adapter").mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {"A": np.ones((2, 8), "f4"), "B": np.ones((8, 2), "f4")}
    factors = {f"{module}.lora_{name}.weight": it for name, it in factors.items()}
    save_file(factors, "adapter/adapter_model.safetensors")
    usual = 'tokenizer = "tokenizer"\nmicro_batch_size = 2\n'
    gpt = f'kind = "gpt"\npaths = "{jobs.TOKENS}"\nseq_length = 16\nsplit = "1,0,0"\n'
    Path("gpt.toml").write_text(usual + gpt)
    Path("packed.toml").write_text(usual + 'kind = "packed"\npaths = "packed/hf.parquet"\n')


_PACK = "--tokenizer tokenizer --pack-size 256"
_COMMANDS = {
    "pack": f"bad_chats.jsonl {_PACK} -o new/a.npy --on-bad-row skip",
    "pack (split)": f"chats.jsonl {_PACK} -o new/b.pq --valid-fraction 0.3 --valid-output new/c.pq",
    "tokenize": "bad_texts.jsonl --tokenizer tokenizer -o new/d --on-bad-row skip --shard 0/2",
    "merge": "tokens/shard0_text_document tokens/shard1_text_document -o new/e",
    "inspect (packed)": "packed/nemo.npy",
    "inspect (page)": "packed/nemo.npy --html new/page.html",
    "inspect (tokens)": jobs.TOKENS,
    "inspect (checkpoint)": "a.safetensors",
    "show (packed)": "packed/hf.parquet --tokenizer tokenizer",
    "show (tokens)": f"{jobs.TOKENS} --tokenizer tokenizer",
    "verify (packed)": "packed/hf.parquet",
    "verify (tokens)": jobs.TOKENS,
    "verify (checkpoint)": "b.safetensors --allow-non-finite",
    "plan (gpt)": "gpt.toml",
    "plan (packed)": "packed.toml",
    "explain (gpt)": "gpt.toml --step 0",
    "explain (packed)": "packed.toml --step 0",
    "convert": "a.safetensors new/f.pt --dtype bf16",
    "convert (adapter)": "model new/g --merge-adapter adapter",
    "average": "a.safetensors new/f.pt -o new/mean.safetensors",
    "diff": "a.safetensors b.safetensors",
    "import": "model --to megatron -o new/h",
    "export": "new/h -o new/i",
    "cache list": "",
    "cache prune": "",
}


def report_keys():
    """Paths such as `.outputs[].prefix`, in each command's report on the oldest fixtures."""
    table = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(jobs.FIXTURES / "0.1.0", ".", dirs_exist_ok=True)
        _write_inputs()
        for name, arguments in _COMMANDS.items():
            words = [*name.partition("(")[0].split(), *arguments.split(), "--json"]
            done = cli(*words, env=os.environ | {"TRAINIO_CACHE": "cache"})
            assert done.returncode == (name == "diff"), (name, done.stderr)
            table[name] = set(_keys(json.loads(done.stdout)))
    return table


TABLES = {"python": python_names, "flags": flags, "reports": report_keys}


def read(snapshot):
    lines = (SNAPSHOTS / f"{snapshot}.txt").read_text().splitlines()
    pairs = (line.partition(" |") for line in lines)
    return {name: set(facts.split()) for name, _, facts in pairs}


def lost(earlier, now):
    """What `earlier` has and `now` has not."""
    missing = {name: facts - now.get(name, set()) for name, facts in earlier.items()}
    return {name: facts for name, facts in missing.items() if facts or name not in now}


def main():
    for snapshot, collect in TABLES.items():
        table = read(snapshot)
        for name, facts in collect().items():
            table[name] = table.get(name, set()) | facts
        lines = (" ".join([name, "|", *sorted(table[name])]) for name in sorted(table))
        text = "".join(line.removesuffix(" |") + "\n" for line in lines)
        (SNAPSHOTS / f"{snapshot}.txt").write_text(text)


if __name__ == "__main__":
    main()
