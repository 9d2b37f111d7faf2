"""Small data in which every sample can be told from every other."""

import json
from pathlib import Path

import trainio
from support.corpora import numbered_documents, write_corpus

SEQ_LENGTH = 8


def numbered_corpus(folder, name="web", num_documents=200, first_id=0):
    return write_corpus(Path(folder, name), numbered_documents(num_documents, first_id=first_id))


def gpt(paths, num_samples=None, **options):
    """The training dataset over all of `paths`."""
    options = {"seq_length": SEQ_LENGTH, "split": "1,0,0"} | options
    return trainio.build_datasets("gpt", paths, num_samples=num_samples, **options)[0]


def write_packs(path, num_packs):
    """A Hugging Face file in which pack `k` has two samples and starts with the id `200 + k`."""
    import pyarrow
    import pyarrow.parquet

    ids = [[200 + number, 107, 108, 109, 110] for number in range(num_packs)]
    labels = [[-100, 107, 108, -100, 110]] * num_packs
    table = {"input_ids": ids, "labels": labels, "seq_lengths": [[3, 2]] * num_packs}
    pyarrow.parquet.write_table(pyarrow.table(table), path)
    return str(path)


def rows(batch):
    """The samples of a batch, each as a tuple of its tokens."""
    if "tokens" in batch:
        return [tuple(row) for row in batch["tokens"].tolist()]
    return [(id,) for id in batch["input_ids"].flatten().tolist() if id >= 200]


def group(dataset, dp_size, **options):
    return [
        trainio.Loader(dataset, dp_rank=rank, dp_size=dp_size, **options) for rank in range(dp_size)
    ]


def take_steps(loaders, num_steps):
    """The next global batches of a whole group, each sorted."""
    return [
        sorted(row for loader in loaders for batch in next(loader.steps()) for row in rows(batch))
        for _ in range(num_steps)
    ]


def through_json(state):
    return json.loads(json.dumps(state, sort_keys=True))
