"""Items and batches, on packs small enough to check by eye."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from packed.files import EOS, SMALL, hf_row, nemo_row, plain, write_npy, write_parquet

import trainio

METADATA = {
    "dataset_max_seqlen": 4,
    "max_samples_per_bin": 2,
    "packing_factor": 1.5,
    "packing_efficiency": 75.0,
    "pack_size": 6,
    "min_packed_seqlen": 3,
}
SHIFTED = {
    "tokens": [[6, 7, 8, 6, 4, 5], [1, 2, 3, 9, 9, 9]],
    "labels": [[7, 8, 6, 9, 5, 9], [2, 3, 9, 9, 9, 9]],
    "loss_mask": [[0, 0, 1, 1, 1, 1], [0, 1, 1, 0, 0, 0]],
    "position_ids": [[0, 1, 2, 3, 0, 1], [0, 1, 2, 0, 0, 0]],
    "token_count": [6, 3],
}


@pytest.fixture(params=["nemo", "bridge", "hf"])
def dataset(request, tmp_path):
    """Opens packs that were stored in each format."""
    write = write_npy if request.param == "nemo" else write_parquet
    to_row = hf_row if request.param == "hf" else nemo_row

    def open_packs(packs=SMALL, **options):
        path = write(tmp_path / "packs", list(map(to_row, packs)))
        defaults = {"style": "nemo", "pack_size": 6, "eos_id": EOS}
        return trainio.PackedDataset(path, **defaults | options)

    return open_packs


@pytest.fixture
def metadata(tmp_path):
    path = tmp_path / "metadata.jsonl"
    path.write_text(json.dumps([METADATA]))
    return path


def whole_batch(dataset):
    batch = plain(dataset.collate_fn(list(dataset)))
    assert batch == plain(dataset.batch(range(len(dataset))))
    return batch


def test_nemo_style(dataset):
    assert plain(dataset()[0]) == {
        "input_ids": [6, 7, 8, 6, 9, 4, 5, 9],
        "loss_mask": [0, 0, 1, 1, 0, 1, 1, 0],
        "seq_boundaries": [0, 5, 8],
    }
    assert whole_batch(dataset()) == SHIFTED | {
        "attention_mask": [1, 1],
        "cu_seqlens": [[0, 4, 6, -1], [0, 3, 6, -1]],
        "cu_seqlens_unpadded": [[0, 4, 6, -1], [0, 3, 3, -1]],
        "cu_seqlens_argmin": [[3], [3]],
        "cu_seqlens_unpadded_argmin": [[3], [3]],
        "max_seqlen": [[4], [3]],
    }


def test_bridge_style(dataset):
    assert whole_batch(dataset(style="bridge")) == SHIFTED | {
        "attention_mask": None,
        "pad_between_seqs": False,
        "padding_mask": [[False] * 6, [False] * 3 + [True] * 3],
        "cu_seqlens_q": [[0, 4, 6], [0, 3, 6]],
        "cu_seqlens_kv": [[0, 4, 6], [0, 3, 6]],
        "max_seqlen_q": [[4], [3]],
        "max_seqlen_kv": [[4], [3]],
    }


def test_hf_style_pads_with_a_sequence_of_its_own(dataset):
    assert whole_batch(dataset(style="hf", pack_size=None, pad_seq_length_to_mult=7)) == {
        "input_ids": [[6, 7, 8, 6, 9, 4, 5, 9, 1, 2, 3, 9, 9, 9]],
        "labels": [[-100, -100, -100, 6, 9, -100, 5, 9, -100, -100, 3, 9, -100, -100]],
        "position_ids": [[0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 3, 0, 1]],
        "seq_idx": [[0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 3, 3]],
        "cu_seq_lens_q": [0, 5, 8, 12, 14],
        "cu_seq_lens_k": [0, 5, 8, 12, 14],
        "max_length_q": 5,
        "max_length_k": 5,
    }


@pytest.mark.parametrize("style", ["nemo", "bridge", "hf"])
def test_pad_cu_seqlens_gives_every_batch_one_shape(dataset, metadata, style):
    fixed = dataset(style=style, pack_size=8, pad_cu_seqlens=True, pack_metadata_file_path=metadata)
    first, second = fixed.batch([0]), fixed.batch([1])
    for key in first:
        assert np.shape(first[key]) == np.shape(second[key]), key
        if key.startswith("max_"):
            assert first[key] == second[key] == 5


def test_metadata_gives_the_pack_size_and_must_cover_the_packs(dataset, metadata):
    options = {"pack_size": None, "pad_cu_seqlens": True, "pack_metadata_file_path": metadata}
    batch = whole_batch(dataset(**options))
    assert batch["cu_seqlens"] == [[0, 4, 6, 6, -1], [0, 3, 6, 6, -1]]
    assert batch["max_seqlen"] == [4, 4]
    metadata.write_text(json.dumps([METADATA | {"max_samples_per_bin": 1}]))
    with pytest.raises(trainio.DataError, match="does not fit the shapes"):
        dataset(**options).batch([0])


@pytest.mark.parametrize(("compat", "length"), [(None, 7), ("nemo", 4), ("nemo-2.5", 2)])
def test_an_eos_between_turns_is_no_boundary(dataset, compat, length):
    """NVIDIA-NeMo/Megatron-Bridge pull 5213: masking by EOS value removed real targets."""
    chat = [[([1, EOS, 2, EOS, 3, EOS, 4, EOS], [0, 0, 1, 1, 1, 0, 1, 1])]]
    batch = whole_batch(dataset(chat, pack_size=7, compat=compat))
    assert batch["cu_seqlens_unpadded"] == [[0, length, -1]]
    assert batch["loss_mask"] == [[0, 1, 1, 1, 0, 1, 1]]
    batch = whole_batch(dataset(chat, pack_size=7, compat=compat, answer_only_loss=False))
    assert batch["loss_mask"] == [[1, 0, 1, 0, 1, 0, 1] if compat else [1] * 7]


def test_padding_inside_samples_is_never_trained(dataset):
    packs = [[([1, EOS, 2, EOS, EOS], [0, 1, 1, 1, 0]), ([3, EOS, EOS, EOS, EOS], [0, 1, 0, 0, 0])]]
    options = {"style": "bridge", "pack_size": 12, "answer_only_loss": False}
    batch = whole_batch(dataset(packs, pad_seq_to_mult=4, **options))
    assert batch["cu_seqlens_q"] == [[0, 3, 4, 4]]
    assert batch["cu_seqlens_q_padded"] == [[0, 4, 8, 12]]
    assert batch["loss_mask"] == [[1, 1, 1, 0, 1] + [0] * 7]
    with pytest.raises(trainio.DataError, match="not a multiple of 3"):
        dataset(packs, pad_seq_to_mult=3, **options).batch([0])


def test_a_dense_mask_keeps_samples_apart(dataset):
    hidden = dataset(return_cu_seqlen=False).batch([0])["attention_mask"]
    sample = np.array([0, 0, 0, 0, 1, 1])
    assert hidden.tolist() == [[(~np.tril(sample[:, None] == sample)).tolist()]]


@pytest.mark.parametrize("options", [{}, {"max_num_samples": 5}, {"answer_only_loss": False}])
def test_a_negative_index_is_filler(dataset, options):
    packs = dataset(**options)
    last, filler = packs.collate([packs[len(packs) - 1]]), packs.collate([packs[-1]])
    assert (filler["tokens"] == last["tokens"]).all()
    assert last["loss_mask"].any() and not filler["loss_mask"].any()
    for index in (len(packs), -len(packs) - 1):
        with pytest.raises(IndexError):
            packs[index]


def test_max_num_samples_draws_numpys_epochs(dataset):
    packs = [[([number, EOS], [0, 1])] for number in range(7)]
    random = np.random.RandomState(5)
    expected = np.concatenate([random.permutation(7) for _ in range(3)])[:17]
    found = dataset(packs, max_num_samples=17, seed=5)
    assert [item["input_ids"][0] for item in found] == expected.tolist()


@pytest.mark.parametrize(("style", "pack_size", "cost"), [("nemo", 5, 6), ("hf", 6, 8)])
def test_a_pack_that_is_too_long_is_never_cut(dataset, style, pack_size, cost):
    """huggingface/trl issue 4554: what did not fit was lost without a word."""
    with pytest.raises(trainio.DataError, match=f"takes {cost} positions .* size is {pack_size}"):
        dataset(style=style, pack_size=pack_size).batch([0])


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"pack_size": None}, "pass `pack_size`"),
        ({"eos_id": None}, "pass `eos_id`"),
        ({"pad_cu_seqlens": True}, "pack_metadata_file_path"),
        ({"pad_seq_length_to_mult": 0}, "from 1"),
        ({"style": "trl"}, "`nemo`, `bridge`, `hf`"),
        ({"max_num_samples": 10**15}, "too large"),
    ],
)
def test_what_cannot_be_known_is_asked_for(dataset, options, remedy):
    with pytest.raises(trainio.UsageError, match=remedy):
        dataset(**options)


def test_a_pickled_dataset_reopens_its_files_unless_they_changed(dataset):
    original = dataset(eos_id=None, tokenizer=SimpleNamespace(eos_token_id=EOS), max_num_samples=3)
    saved = pickle.dumps(original)
    assert whole_batch(pickle.loads(saved)) == whole_batch(original)
    dataset(SMALL[::-1])
    with pytest.raises(trainio.DataError, match="changed after"):
        pickle.loads(saved)
