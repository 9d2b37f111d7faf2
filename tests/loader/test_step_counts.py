"""`step_counts` and `step_samples` against what the batches of all ranks really hold."""

import os
import time
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import EXAMPLE_TOKENIZER, corpora, oracle
from support.packs import mixed_packs
from support.runs import gpt, group
from support.web import WebServer


def counts_in(batch, last_samples):
    """The trained tokens and the tokens of a batch, from its arrays alone."""
    is_real = np.array([sample is not None for sample in last_samples])
    if "loss_mask" in batch:
        num_trained = batch["loss_mask"].sum()
    elif "completion_mask" in batch:
        num_trained = batch["completion_mask"][:, 1:].sum()
    else:
        num_trained = (batch["labels"] != -100).sum()
    masks = (
        ["enc_mask", "dec_mask"] if "enc_mask" in batch else ["padding_mask"] * ("text" in batch)
    )
    if "input_ids" in batch:
        masks = batch.keys() & {"attention_mask", "decoder_attention_mask"}
    num_tokens = sum(batch[key][is_real].sum() for key in masks) if masks else None
    return int(num_trained), num_tokens


def check_steps(loaders, num_steps=None):
    """Checks steps of a whole group, and returns their counts and samples."""
    steps, iterators = [], [iter(loader) for loader in loaders]
    while len(steps) != num_steps:
        found, samples, claims = [], [], set()
        for loader, batches in zip(loaders, iterators, strict=True):
            for batch in batches:
                found.append(counts_in(batch, loader.last_samples))
                samples += [sample for sample in loader.last_samples if sample is not None]
                claims.add((loader.step_counts, tuple(loader.step_samples)))
                if loader.at_step_boundary:
                    break
        if not found:
            break
        ((counts, claimed),) = claims
        num_trained, num_tokens = zip(*found, strict=True)
        assert sorted(claimed) == sorted(samples)
        assert counts.num_trained_tokens == sum(num_trained)
        assert None in num_tokens or counts.num_tokens == sum(num_tokens)
        steps.append((counts, claimed))
    assert steps
    return steps


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counts")
    corpora.write_corpus(folder / "text", corpora.texts(60))
    corpora.write_corpus(folder / "prose", corpora.prose(40))
    corpora.write_tokenizer(folder / "tokenizer")
    return folder


@pytest.mark.parametrize("order", ["stable", "megatron"])
@pytest.mark.parametrize("style", [None, "hf"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt", {}),
        ("gpt", {"eod_mask_loss": True}),
        ("gpt", {"add_extra_token_to_sequence": False}),
        ("gpt", {"drop_last_partial_validation_sequence": False}),
        ("gpt", {"special_tokens": {"pad": corpora.EOS}, "inter_document_masking": True}),
        ("bert", {}),
        ("bert", {"masking_do_permutation": True}),
        ("t5", {}),
    ],
)
def test_pretraining_steps_are_counted(folder, kind, options, style, order):
    train, valid, _ = trainio.build_datasets(
        kind,
        folder / ("text" if kind == "gpt" else "prose"),
        seq_length=50,
        split="7,3,0",
        tokenizer=folder / "tokenizer",
        num_samples=(60, None, 0),
        order=order,
        style=style,
        **options,
    )
    sizes = {"micro_batch_size": 2, "global_batch_size": 12}
    steps = check_steps(group(train, 2, rampup_batch_size=[4, 4, 20], **sizes), 5)
    assert [counts.num_samples for counts, _ in steps] == [4, 4, 4, 8, 12]
    steps = check_steps(group(valid, 3, **sizes))
    assert [sample for _, samples in steps for sample in samples] == list(range(len(valid)))
    assert sum(counts.num_samples for counts, _ in steps) == len(valid)
    assert not any(counts.num_pairs for counts, _ in steps)


@pytest.mark.parametrize("evaluation", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"style": "hf"},
        {"style": "hf", "answer_only_loss": False, "pad_to_max_length": True, "pack_size": 96},
        {"style": "bridge"},
        {"style": "nemo", "answer_only_loss": False},
        {"style": "nemo", "answer_only_loss": False, "compat": "nemo"},
        {"style": "nemo", "compat": "nemo", "max_num_samples": 40},
    ],
)
def test_packs_are_counted_in_every_style(tmp_path, options, evaluation):
    path, rows = mixed_packs(tmp_path / "a.parquet", 70, pad_multiple=4, format="bridge")
    dataset = trainio.PackedDataset(path, **options)
    sizes = {"micro_batch_size": 2, "global_batch_size": 12, "evaluation": evaluation}
    steps = check_steps(group(dataset, 3, **sizes))
    if evaluation and "max_num_samples" not in options:
        assert len(dataset) % 12, "the last step has padding"
        num_tokens = sum(len(row["input_ids"]) - (options["style"] != "hf") for row in rows)
        assert sum(counts.num_samples for counts, _ in steps) == len(rows)
        assert sum(counts.num_tokens for counts, _ in steps) == num_tokens


@pytest.mark.parametrize("task", ["preference", "feedback"])
def test_pairs_and_labelled_replies_are_counted(tmp_path, task):
    rows = [{"prompt_ids": [100 + at] * (1 + at % 5)} for at in range(45)]
    for at, row in enumerate(rows):
        if task == "preference":
            row |= {"chosen_ids": [7] * (1 + at % 3), "rejected_ids": [8, 9]}
        else:
            row |= {"completion_ids": [7] * (1 + at % 3), "label": at % 2 == 0}
    path = tmp_path / "a.parquet"
    trainio.pack(rows, path, tokenizer=EXAMPLE_TOKENIZER, pack_size=24, task=task)
    options = {"micro_batch_size": 2, "global_batch_size": 8, "evaluation": True}
    steps = check_steps(group(trainio.PackedDataset(path), 2, **options))
    num_trained, _, num_samples, num_pairs = np.sum([astuple(it) for it, _ in steps], axis=0)
    assert (num_samples, num_pairs) == (45, 45 * (task == "preference"))
    assert num_trained == 90 + 90 * (task == "preference")


def test_steps_do_not_depend_on_how_they_are_divided(tmp_path):
    paths = [mixed_packs(tmp_path / f"{seed}.parquet", 60, seed=seed)[0] for seed in range(2)]
    for dataset in map(trainio.PackedDataset, [paths[0], [1, paths[0], 2, paths[1]]]):
        runs = []
        for dp_size, size, sampler, balance, num_workers in [
            (1, 12, "single", False, 0),
            (2, 3, "batch", False, 2),
            (3, 2, "single", True, 0),
            (6, 1, "batch", True, 2),
        ]:
            options = {"sampler": sampler, "balance": balance, "num_workers": num_workers}
            loaders = group(
                dataset, dp_size, micro_batch_size=size, global_batch_size=12, **options
            )
            runs.append(check_steps(loaders) + check_steps(loaders))
        assert all(run == runs[0] for run in runs)


def test_the_cyclic_sampler_is_counted_across_epochs(tmp_path):
    dataset = trainio.PackedDataset(mixed_packs(tmp_path / "a.parquet", 60)[0])
    loaders = group(dataset, 2, micro_batch_size=2, global_batch_size=8, sampler="cyclic")
    assert check_steps(loaders) != check_steps(loaders)


def test_before_a_batch_and_after_a_move_the_next_step_is_meant(folder):
    dataset = gpt(folder / "text", 400, eod_mask_loss=True, special_tokens={"eod": corpora.EOS})
    sizes = {"micro_batch_size": 5, "global_batch_size": 10}
    steps = check_steps(group(dataset, 1, **sizes))
    assert len({counts for counts, _ in steps}) > 1

    def current():
        return loader.step_counts, tuple(loader.step_samples)

    loader = trainio.Loader(dataset, **sizes)
    assert current() == steps[0]
    next(loader.steps())
    assert current() == steps[0]
    loader.load_state_dict(loader.state_dict())
    assert current() == steps[1]
    for _ in range(30):
        next(loader.steps())
    assert current() == steps[30], "steps that were not asked for are passed over"
    loader.close()
    assert current() == steps[30]
    loader.seek(70)
    assert current() == steps[7]
    if (child := os.fork()) == 0:
        next(loader.steps()), next(loader.steps())
        os._exit(current() != steps[8])
    assert os.waitpid(child, 0)[1] == 0
    loader.seek(400)
    assert (astuple(loader.step_counts), loader.step_samples) == ((0, 0, 0, 0), [])


def test_a_sample_that_cannot_be_read_fails_only_its_own_step(tmp_path):
    documents = [[[5] * 8] for _ in range(40)]
    documents[20] = [[5, 5, 5, 5, -7, 5, 5, 5]]
    options = {"eod_mask_loss": True, "special_tokens": {"eod": 1}}
    dataset = gpt(corpora.write_corpus(tmp_path / "text", documents), **options)
    loader, failures = trainio.Loader(dataset, micro_batch_size=1), []
    for step in range(len(dataset)):
        loader.seek(step)
        try:
            assert loader.step_counts.num_trained_tokens == 8
        except trainio.DataError:
            failures.append(step)
    (bad,) = failures
    loader = trainio.Loader(dataset, micro_batch_size=1, dp_rank=1 - bad % 2, dp_size=2)
    for step, _ in zip(range(bad // 2 + 1), loader, strict=False):
        if step < bad // 2:
            assert loader.step_counts.num_samples == 2
    with pytest.raises(trainio.DataError, match="holds the id -7"):
        _ = loader.step_counts


def test_remote_steps_are_counted_ahead_and_only_on_demand(tmp_path):
    documents = corpora.numbered_documents(200, max_length=40_000)
    prefix = corpora.write_corpus(tmp_path / "text", documents)

    def wait_for_quiet():
        while (before := len(server.requests), time.sleep(0.3))[0] != len(server.requests):
            pass
        return before

    with WebServer() as server:
        for suffix in (".bin", ".idx"):
            url = server.add(f"/text{suffix}", Path(prefix + suffix).read_bytes())
        sizes = {"micro_batch_size": 2, "dp_rank": 0, "dp_size": 2}
        known = trainio.Loader(gpt(url[:-4], 4000), **sizes)
        options = {"eod_mask_loss": True, "special_tokens": {"eod": 1}}
        loader = trainio.Loader(gpt(url[:-4], 12, **options), **sizes)
        num_requests = wait_for_quiet()
        assert known.step_counts.num_trained_tokens == 32
        assert wait_for_quiet() == num_requests

        assert loader.step_counts.num_trained_tokens == 32
        batches = iter(loader)
        next(batches)
        wait_for_quiet()
        server.pages.clear()
        assert [loader.step_counts.num_trained_tokens for _ in batches] == [32, 32]


def test_gradients_do_not_depend_on_ranks_or_micro_batches(tmp_path):
    from support.trainers import tiny

    torch, model = oracle("torch"), tiny()
    dataset = trainio.PackedDataset(mixed_packs(tmp_path / "a.parquet", 60)[0])

    def gradient(dp_size, size, *, by_counts=True, **options):
        model.zero_grad()
        options |= {"micro_batch_size": size, "global_batch_size": 12, "tensors": True}
        for loader in group(dataset, dp_size, **options):
            for batch in (step := next(loader.steps())):
                if by_counts:
                    count = loader.step_counts.num_trained_tokens / loader.dp_size
                    loss = model(**batch, num_items_in_batch=count).loss
                else:
                    loss = model(**batch).loss / len(step)
                # DDP takes the mean over the ranks.
                (loss / dp_size).backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    whole = gradient(1, 12, by_counts=False)
    for split in [gradient(1, 1), gradient(2, 3, sampler="batch"), gradient(3, 2, balance=True)]:
        torch.testing.assert_close(split, whole, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(gradient(3, 1, by_counts=False), whole, atol=1e-3)


@pytest.mark.parametrize("evaluation", [False, True])
@pytest.mark.parametrize("task", ["preference", "feedback"])
def test_each_steps_pairs_and_replies_are_those_in_its_packs(tmp_path, task, evaluation):
    def row(at):
        reply, other = [7] * (1 + at % 9), [8] * (1 + at % 4)
        if task == "preference":
            return {"prompt_ids": [200 + at], "chosen_ids": reply, "rejected_ids": other}
        return {"prompt_ids": [200 + at], "completion_ids": reply, "label": at % 3 == 0}

    path = tmp_path / "a.parquet"
    rows = list(map(row, range(61)))
    trainio.pack(rows, path, tokenizer=EXAMPLE_TOKENIZER, pack_size=32, task=task)
    dataset = trainio.PackedDataset(path)
    sizes = {"micro_batch_size": 2, "global_batch_size": 12, "evaluation": evaluation}
    steps = check_steps(group(dataset, 2, **sizes))
    for counts, samples in steps:
        prompts = [{id for id in dataset[at]["input_ids"] if id >= 200} for at in samples]
        assert counts.num_samples == sum(map(len, prompts))
        assert counts.num_pairs == counts.num_samples * (task == "preference")
    assert not evaluation or sum(counts.num_samples for counts, _ in steps) == 61
