"""`order="megatron"` against megatron-core itself: every key, value and dtype."""

import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import trainio
from support import corpora, oracle, run_oracle_script

pytestmark = pytest.mark.filterwarnings("ignore")

MASKING = {
    "masking_probability": 0.15,
    "short_sequence_probability": 0.1,
    "masking_do_full_word": True,
    "masking_do_permutation": False,
    "masking_use_longer_ngrams": False,
}
# Our defaults, which Megatron must be told.
DEFAULTS = {
    "gpt": dict.fromkeys(
        ["reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"],
        False,
    ),
    "bert": MASKING
    | {
        "masking_max_ngram": 3,
        "masking_use_geometric_distribution": False,
        "classification_head": True,
    },
    "t5": MASKING
    | {
        "masking_max_ngram": 10,
        "masking_use_geometric_distribution": True,
        "seq_length_decoder": 128,
    },
}
CLASSES = {
    "gpt": "GPTDataset",
    "bert": "BERTMaskedWordPieceDataset",
    "t5": "T5MaskedWordPieceDataset",
}


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    """A function like `build_datasets` that runs megatron-core."""
    distributed = oracle("torch.distributed")
    builder = oracle("megatron.core.datasets.blended_megatron_dataset_builder")
    parse_blend = oracle("megatron.core.datasets.utils").get_blend_from_list

    def build(kind, paths, *, seq_length, num_samples, seed=1234, special_tokens=None, **options):
        tokenizer = SimpleNamespace(
            unique_identifiers={},
            vocab_size=len(corpora.TOKENS),
            inv_vocab=dict(enumerate(corpora.TOKENS)),
            additional_special_tokens_ids=list(corpora.SENTINELS),
            eod=corpora.EOS,
            **{token[1:-1].lower(): id for id, token in enumerate(corpora.SPECIALS)},
        )
        vars(tokenizer).update(special_tokens or {})
        options = DEFAULTS[kind] | options
        if kind == "t5":
            options["sequence_length_decoder"] = options.pop("seq_length_decoder")
        if isinstance(paths, dict):
            keys = ["train", "validation", "test"]
            options["blend_per_split"] = [parse_blend(paths.get(key)) for key in keys]
        else:
            options["blend"] = parse_blend(paths)
        module = oracle(f"megatron.core.datasets.{kind}_dataset")
        config = getattr(module, f"{CLASSES[kind]}Config")(
            random_seed=seed,
            sequence_length=seq_length,
            tokenizer=tokenizer,
            path_to_cache=str(tmp_path_factory.mktemp("megatron")),
            **options,
        )
        dataset_class = getattr(module, CLASSES[kind])
        sizes = list(num_samples)
        return builder.BlendedMegatronDatasetBuilder(
            dataset_class, sizes, lambda: True, config
        ).build()

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield build
    distributed.destroy_process_group()


def assert_same_sample(ours, theirs, place):
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        expected = np.asarray(value)
        assert ours[key].dtype == expected.dtype, key
        assert np.array_equal(ours[key], expected), f"`{key}` of {place}"


@pytest.fixture
def compare(megatron, tokenizer):
    """Compares all three splits: their lengths, and up to `limit` samples of each."""

    def run(kind, paths, limit=10**9, **options):
        references = megatron(kind, paths, **options)
        datasets = trainio.build_datasets(
            kind, paths, tokenizer=tokenizer, order="megatron", **options
        )
        assert [part and len(part) for part in datasets] == [r and len(r) for r in references]
        for dataset, reference in zip(datasets, references, strict=True):
            if dataset is None:
                continue
            indices = random.Random(0).sample(range(len(dataset)), min(limit, len(dataset)))
            if kind == "gpt":
                # Megatron lets the first sample's padding into every later loss mask.
                for source in getattr(reference, "datasets", [reference]):
                    source.masks_and_position_ids_are_cacheable = False
            for index, sample in zip(indices, dataset.__getitems__(indices), strict=True):
                assert_same_sample(sample, reference[index], f"sample {index} of {dataset}")
        return datasets, references

    return run


def weighted(weights, paths):
    return [item for pair in zip(map(str, weights), paths, strict=True) for item in pair]


@pytest.mark.parametrize(
    "num_samples",
    [(None, None, None), (100, 10, 10), (600, 100, 70), (1040, 250, 125), (2000, 1, 300)],
    ids=["unsized", "part of an epoch", "last epoch apart", "two epochs", "several epochs"],
)
def test_gpt_epochs(compare, texts, num_samples):
    compare("gpt", texts[:1], seq_length=64, split="8,1,1", num_samples=num_samples, seed=7)


@pytest.mark.parametrize(
    "options",
    [
        {"reset_position_ids": True},
        {"eod_mask_loss": True},
        {"create_attention_mask": True},
        dict.fromkeys(DEFAULTS["gpt"], True),
        {"add_extra_token_to_sequence": False},
        {"drop_last_partial_validation_sequence": False, "reset_position_ids": True},
        {"drop_last_partial_validation_sequence": False, "add_extra_token_to_sequence": False},
        {"special_tokens": {"pad": corpora.WORDS[3]}},
        {"special_tokens": {"pad": corpora.EOS}},
    ],
    ids=str,
)
def test_gpt_options(compare, texts, options):
    sizes = (250, None, 5)
    compare("gpt", texts[1:2], seq_length=50, split="70,25,5", num_samples=sizes, **options)


def test_boundaries_of_more_documents_than_positions(tmp_path):
    prefix = corpora.write_corpus(tmp_path / "a", [[[9], [], []]] * 50)
    options = {"seq_length": 4, "split": "1", "order": "megatron", "inter_document_masking": True}
    train, _, _ = trainio.build_datasets("gpt", prefix, **options)
    assert (train.batch(range(len(train)))["cu_seqlens"] == range(5)).all()


def test_gpt_on_sentences_and_its_filler(compare, prose):
    sizes = (300, None, None)
    ours, theirs = compare("gpt", prose[2:], seq_length=33, split="3,0,1", num_samples=sizes)
    assert_same_sample(ours[0][None], theirs[0][None], "the filler")


@pytest.mark.parametrize(
    ("weights", "num_samples"),
    [
        ([30, 45, 25], (1500, 101, 33)),
        ([1, 1, 1], (100, 10, 10)),
        ([0.7], (300, 20, 20)),
        (None, (None, None, None)),
        (None, (700, 10_000, 20)),
    ],
)
def test_gpt_blends(compare, texts, weights, num_samples):
    paths = weighted(weights, texts[: len(weights)]) if weights else texts
    compare("gpt", paths, seq_length=64, split="80,10,10", num_samples=num_samples)


def test_a_blend_for_each_split(compare, texts):
    paths = {"train": weighted([2, 1], texts[:2]), "validation": texts[1:], "test": ["3", texts[2]]}
    compare("gpt", paths, seq_length=128, num_samples=(500, None, 90))


@pytest.mark.parametrize("is_weighted", [True, False])
def test_a_blend_of_many_sources(compare, tmp_path, is_weighted):
    paths = [
        corpora.write_corpus(tmp_path / f"s{seed}", corpora.texts(5 + seed % 9, seed=seed))
        for seed in range(140)
    ]
    if is_weighted:
        paths = weighted([1 / (1 + seed % 37) for seed in range(140)], paths)
    sizes = (5000 if is_weighted else None, 0, 0)
    ours, theirs = compare("gpt", paths, limit=300, seq_length=8, split="1", num_samples=sizes)
    assert np.array_equal(ours[0].batch(range(len(ours[0])))["dataset_id"], theirs[0].dataset_index)


def test_tiny_weights_that_megatron_trips_over(megatron, tmp_path):
    """Megatron-LM pull 1007, gpt-neox issue 377: a blend draws past the end of a source."""
    large = corpora.write_corpus(tmp_path / "large", corpora.numbered_documents(26))
    small = corpora.write_corpus(tmp_path / "small", corpora.texts(3))
    paths = weighted([0.9] + [0.002] * 50, [large] + [small] * 50)
    options = {"seq_length": 8, "split": "1", "num_samples": (100, 0, 0)}
    with pytest.raises(IndexError, match="oversamples"):
        megatron("gpt", paths, **options)
    train, _, _ = trainio.build_datasets("gpt", paths, order="megatron", **options)
    assert np.bincount(train.batch(range(len(train)))["dataset_id"])[0] == 125


SIZES = pytest.mark.parametrize(
    ("seq_length", "limit"), [(48, 250), pytest.param(512, 1000, marks=pytest.mark.full("loader"))]
)


@SIZES
@pytest.mark.parametrize("kind", ["bert", "t5"])
@pytest.mark.parametrize("num_samples", [(1, 1, 1), (2500, 400, 90)], ids=["one epoch", "several"])
def test_rows(compare, prose, kind, num_samples, seq_length, limit):
    compare(kind, prose[:1], limit, seq_length=seq_length, split="8,1,1", num_samples=num_samples)


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_rows_of_512(compare, prose, kind):
    compare(kind, prose[2:], 40, seq_length=512, split="1", num_samples=(99, 0, 0), seed=2**31 - 2)


@pytest.mark.parametrize("kind", ["bert", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {"masking_probability": 0.4, "short_sequence_probability": 0.7},
        {"masking_do_full_word": False, "short_sequence_probability": 0.0},
        {"masking_use_longer_ngrams": True, "masking_use_geometric_distribution": False},
        {"masking_max_ngram": 9, "masking_use_geometric_distribution": False},
        {"masking_max_ngram": 2, "masking_use_geometric_distribution": True},
        {"special_tokens": {"pad": corpora.UNK}},
        {"special_tokens": {"pad": corpora.EOS}},
    ],
    ids=str,
)
def test_masking_options(compare, prose, kind, options):
    compare(kind, prose[2:], 100, seq_length=40, split="1", num_samples=(1, 0, 0), **options)


def test_bert_without_the_head(compare, prose):
    options = {"seq_length": 64, "split": "1", "classification_head": False}
    compare("bert", prose[2:], 200, num_samples=(400, 0, 0), **options)


@SIZES
@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_weighted_blends_of_rows(compare, prose, kind, seq_length, limit):
    paths = weighted([5, 3, 2], prose)
    compare(kind, paths, limit, seq_length=seq_length, split="8,1,1", num_samples=(3000, 50, 50))


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_unweighted_blends_of_rows_serve_one_epoch_of_each(megatron, tokenizer, prose, kind):
    """Megatron cannot build these, but it can build each source for one epoch."""
    options = {"seq_length": 48, "split": "1"}
    with pytest.raises(TypeError):
        megatron(kind, prose, num_samples=(None, 0, 0), **options)
    sources = [megatron(kind, [path], num_samples=(1, 0, 0), **options)[0] for path in prose]
    blend, _, _ = trainio.build_datasets(
        kind, prose, tokenizer=tokenizer, order="megatron", **options
    )
    ids = blend.batch(range(len(blend)))["dataset_id"]
    assert np.bincount(ids).tolist() == [len(source) for source in sources]
    for index in range(0, len(blend), 20):
        expected = sources[ids[index]][int((ids[:index] == ids[index]).sum())]
        assert_same_sample(blend[index], expected | {"dataset_id": ids[index]}, index)


def test_shards_give_the_samples_of_the_merged_file(megatron, tokenizer, tmp_path):
    documents = corpora.prose(90)
    merged = corpora.write_corpus(tmp_path / "merged", documents)
    for number, (start, stop) in enumerate([(0, 7), (7, 7), (7, 80), (80, 90)]):
        corpora.write_corpus(tmp_path / f"shard{number}", documents[start:stop], np.uint16)
    for kind in ["gpt", "bert"]:
        options = {"seq_length": 40, "split": "2,1,1", "num_samples": (500, 50, 50)}
        sharded = trainio.build_datasets(
            kind, tmp_path / "shard*", tokenizer=tokenizer, order="megatron", **options
        )
        for dataset, reference in zip(sharded, megatron(kind, [merged], **options), strict=True):
            assert len(dataset) == len(reference)
            for index in range(0, len(dataset), 7):
                assert_same_sample(dataset[index], reference[index], index)


@pytest.mark.full("loader")
def test_document_boundaries_equal_those_of_a_later_megatron(tmp_path):
    documents = [
        [*document, *[[]] * (at % 9 == 0)] for at, document in enumerate(corpora.texts(300))
    ]
    prefix = corpora.write_corpus(tmp_path / "with_empty_sequences", documents)
    script = Path(__file__).with_name("megatron_boundaries.py")
    run_oracle_script("bridge", script, prefix, tmp_path)
    for has_extra in (True, False):
        datasets = trainio.build_datasets(
            "gpt",
            prefix,
            seq_length=100,
            split="1,1",
            num_samples=(300, None, None),
            order="megatron",
            inter_document_masking=True,
            drop_last_partial_validation_sequence=False,
            add_extra_token_to_sequence=has_extra,
        )
        for split, dataset in enumerate(datasets[:2]):
            expected = dict(np.load(tmp_path / f"{has_extra}-{split}.npz"))
            assert_same_sample(dataset.batch(range(len(dataset))), expected, dataset)
