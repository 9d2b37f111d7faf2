"""The blocks that do not simply run as they are written. All others do.

A block is named by its page and by text that no other block there holds.
"""

from dataclasses import replace

from manual import pages
from manual.inputs import GSM8K

# These are only parsed.
EXEMPT = {
    ("examples/README.md", "python examples/"): "it takes minutes, and tests/examples runs it",
    ("README.md", "scripts/test"): "it builds and tests everything; its `pack` line is run apart",
    ("docs/scaling.md", "sbatch --parsable"): "it needs Slurm; the script that it submits is run",
    (
        "docs/scaling.md",
        "ray start --head",
    ): "it needs several machines; a fixture starts the nodes",
}

NEEDS_REAL_HUB = []

# For each environment of `scripts/test --full`, its block and what must run before that.
ELSEWHERE = {
    "ludwig": (
        ("docs/migrating.md", "LudwigModel("),
        "config = {'input_features': [{'name': 'x', 'type': 'number'}],"
        " 'output_features': [{'name': 'y', 'type': 'number'}]}",
    ),
    "bridge": (
        ("docs/migrating.md", "BridgeDatasetProvider("),
        "from in_bridge import import_bridge, patch_megatron_core\n"
        "patch_megatron_core()\nimport_bridge()",
    ),
}

NEED_SERVICES = ["docs/scaling.md", "docs/storage.md"]

# These make token files or packs under the names that other pages find ready.
START_FROM_RAW = ["docs/pack.md", "docs/scaling.md", "docs/tokenize.md"]

# What would take days or GPUs.
SCALED_DOWN = {
    "docs/backends.md": {"max_steps=10_000": "max_steps=2"},
    "docs/fine-tuning.md": {
        "num_train_epochs=1": "use_cpu=True, max_steps=1",
        "tokens 200000": "tokens 20000",
        # transformers would ask the real Hub, even where trainio asks the one on loopback.
        ".from_pretrained(name)": ".from_pretrained(local_model)",
    },
    "docs/lightning.md": {
        "max_steps=100_000, devices=4, val_check_interval=2000": "max_steps=2, accelerator='cpu'"
    },
    "docs/preference-trainers.md": {
        '("tuned",': '("tuned", use_cpu=True, bf16=False, max_steps=1,'
    },
    "docs/trainers.md": {
        f'("{folder}",': f'("{folder}", use_cpu=True, bf16=False, max_steps=1,'
        for folder in ("tuned", "tuned-lora", "tuned-unpacked", "stock")
    },
}


def find(page, text):
    found = [block for block in pages.blocks_in(page) if text in block.code]
    assert len(found) == 1, f"{len(found)} blocks of {page} hold {text!r}"
    return found[0]


def to_run(page, *, has_real_hub=False, changes=()):
    """The page's blocks for this environment, with placeholders filled in by `changes`."""
    apart = [*EXEMPT, *(name for name, _ in ELSEWHERE.values())]
    apart += [] if has_real_hub else NEEDS_REAL_HUB
    left_out = [find(*name) for name in apart if name[0] == page]
    blocks = [block for block in pages.blocks_in(page) if block not in left_out]
    for old, new in (SCALED_DOWN.get(page, {}) | dict(changes)).items():
        assert old in pages.text_of(page), f"{page} no longer has {old!r}"
        blocks = [replace(block, code=block.code.replace(old, new)) for block in blocks]
    # The tests cannot reach the real Hub's data sets.
    folders = {f"hf://{GSM8K}": "gsm8k"} if has_real_hub else {}
    for old, new in folders.items():
        blocks = [replace(block, code=block.code.replace(old, new)) for block in blocks]
    return blocks
