"""BERT, GPT and T5 data modules, with the arguments and defaults of NeMo's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Literal

from trainio._datasets import Blend, Dataset, build_datasets
from trainio._loader import Loader
from trainio._values import StrPath
from trainio.errors import UsageError
from trainio.lightning._base import LIMITS, DataModule, Mode
from trainio.lightning._nemo import tokenizer_for_nemo
from trainio.lightning._trainer import Coupling, is_fitting
from trainio.lightning._training import Training

Paths = Blend | Mapping[str, Blend | None]
Order = Literal["stable", "megatron"]

_UNCASED_WORDPIECE = "google-bert/bert-base-uncased"
_T5_SPLIT = "999982,9,9"


def _without_lone_weight(paths: Paths) -> Paths:
    """Drops a lone source's weight as NeMo does. In Megatron's order, a blend has other samples."""
    if isinstance(paths, list | tuple) and len(paths) == 2:
        with suppress(TypeError, ValueError):
            if float(str(paths[0])) > 0:
                return paths[1:]
    return paths


class PreTrainingDataModule(DataModule):
    """What the three pretraining modules share. `options` go to `build_datasets`."""

    def __init__(
        self,
        kind: Literal["bert", "gpt", "t5"],
        paths: Paths,
        *,
        tokenizer: Any,
        seed: int,
        split: str | None,
        index_mapping_dir: StrPath | None,
        order: Order,
        options: Mapping[str, Any],
        **batching: Any,
    ) -> None:
        super().__init__(**batching)
        if taken := {"num_samples", "full_validation", "cache_dir"} & set(options):
            raise UsageError(
                f"the data module sets `{min(taken)}` itself",
                hint="use the trainer's `max_steps` and limits, and `index_mapping_dir`",
            )
        self.kind = kind
        self.paths = paths
        self.tokenizer = tokenizer_for_nemo(tokenizer)
        self.seed = seed
        self.split = split
        self.index_mapping_dir = index_mapping_dir
        self.order = order
        self.options = dict(options)
        self.num_train_samples: int | None = self.options.pop("num_train_samples", None)

    def _build(self, mode: Mode, num_samples: int | None) -> Dataset | None:
        parts = build_datasets(
            self.kind,
            _without_lone_weight(self.paths),
            tokenizer=self.tokenizer,
            seq_length=self.seq_length or 0,
            split=self.split,
            seed=self.seed,
            num_samples=[num_samples if part == mode else 0 for part in LIMITS],
            order=self.order,
            full_validation=num_samples is None,
            cache_dir=self.index_mapping_dir,
            **self.options,
        )
        return parts[list(LIMITS).index(mode)]

    def _max_steps(self) -> int | None:
        has_end = self.trainer is not None and self.trainer.max_steps > 0
        return self.trainer.max_steps if self.trainer and has_end else None

    def _open_training(self) -> Training:
        def open_loader(num_samples: int | None) -> Loader:
            dataset = self._build("train", num_samples)
            if dataset is None:
                raise UsageError("there is no training data in `paths` and `split`")
            return self._loader(dataset, **self._batch_sizes())

        max_steps = self._max_steps()
        if self.order == "megatron":
            if (
                not max_steps
                and is_fitting(self.trainer)
                and self.trainer
                and self.trainer.max_epochs != 1
            ):
                raise UsageError(
                    "Megatron's order needs the length of the run",
                    hint="set `max_steps`, or `max_epochs=1`",
                )
            # The requested length affects every sample, so match NeMo's, which ignores ramp-up.
            request = self.num_train_samples or (max_steps and max_steps * self.global_batch_size)
            loader = open_loader(request)
            whole_steps = self._schedule().round_down(0, len(loader.dataset))
            return Training(loader, None if max_steps else whole_steps, lambda _: loader)
        if max_steps:
            loader = open_loader(self._schedule().after_steps(0, max_steps))
            return Training(loader, None, open_loader)
        epoch_size = len(self._build("train", None) or ())
        return Training(
            open_loader(self._schedule().round_up(0, epoch_size)), epoch_size, open_loader
        )

    def _open_evaluation(self, mode: Mode) -> Dataset | None:
        limit = self._limit(mode)
        if isinstance(limit, float):
            return self._build(mode, None)
        request = limit * self.global_batch_size
        trainer = self.trainer
        interval = trainer and Coupling.of(trainer).setting(trainer, "val_check_interval")
        if self.order == "megatron" and mode == "validation" and isinstance(interval, int):
            # NeMo requests this many samples and reads only the first, but the count affects them.
            request *= (self._max_steps() or 0) // interval + 1
        return self._build(mode, request)

    def _dataset_config(self) -> SimpleNamespace:
        return SimpleNamespace(
            random_seed=self.seed,
            sequence_length=self.seq_length,
            tokenizer=self.tokenizer,
            path_to_cache=self.index_mapping_dir,
            paths=self.paths,
            split=None if isinstance(self.paths, Mapping) else self.split,
            order=self.order,
            **self.options,
        )


class BERTPreTrainingDataModule(PreTrainingDataModule):
    """Data for masked tokens and sentence order. The default tokenizer is uncased BERT's.

    `docs/lightning.md` describes the arguments. Other keywords go to `build_datasets`.
    """

    def __init__(
        self,
        paths: Paths,
        seq_length: int = 2048,
        tokenizer: Any = None,
        micro_batch_size: int = 4,
        global_batch_size: int = 8,
        rampup_batch_size: Sequence[int] | None = None,
        num_workers: int = 8,
        pin_memory: bool = True,
        persistent_workers: bool = False,
        reset_position_ids: bool = False,
        reset_attention_mask: bool = False,
        eod_mask_loss: bool = False,
        seed: int = 1234,
        split: str | None = "900,50,50",
        index_mapping_dir: StrPath | None = None,
        *,
        order: Order = "stable",
        step_batch_size_schedule: str | None = None,
        **options: Any,
    ) -> None:
        if reset_position_ids or reset_attention_mask or eod_mask_loss:
            raise UsageError(
                "`reset_position_ids`, `reset_attention_mask` and `eod_mask_loss` cannot apply to "
                "BERT, whose samples never span documents",
                hint="leave them out; NeMo ignores them",
            )
        recipe = {
            "classification_head": True,
            "masking_probability": 0.15,
            "short_sequence_probability": 0.1,
            "masking_max_ngram": 3,
            "masking_do_full_word": True,
            "masking_do_permutation": False,
            "masking_use_longer_ngrams": False,
            "masking_use_geometric_distribution": False,
        }
        needs_default = tokenizer is None and "special_tokens" not in options
        super().__init__(
            "bert",
            paths,
            seq_length=seq_length,
            tokenizer=_UNCASED_WORDPIECE if needs_default else tokenizer,
            micro_batch_size=micro_batch_size,
            global_batch_size=global_batch_size,
            rampup_batch_size=rampup_batch_size,
            step_batch_size_schedule=step_batch_size_schedule,
            num_workers=num_workers,
            pin_memory=pin_memory,
            seed=seed,
            split=split,
            index_mapping_dir=index_mapping_dir,
            order=order,
            options=recipe | options,
        )

    @property
    def bert_dataset_config(self) -> SimpleNamespace:
        """The settings of the datasets, under the names of Megatron's config."""
        return self._dataset_config()


class GPTPreTrainingDataModule(PreTrainingDataModule):
    """Data for next-token prediction. The default tokenizer is the one recorded with the corpus.

    `docs/lightning.md` describes the arguments. Other keywords go to `build_datasets`.
    """

    def __init__(
        self,
        paths: Paths,
        seq_length: int = 2048,
        tokenizer: Any = None,
        micro_batch_size: int = 4,
        global_batch_size: int = 8,
        rampup_batch_size: Sequence[int] | None = None,
        num_workers: int = 8,
        pin_memory: bool = True,
        persistent_workers: bool = False,
        reset_position_ids: bool = False,
        create_attention_mask: bool = False,
        reset_attention_mask: bool = False,
        eod_mask_loss: bool = False,
        seed: int = 1234,
        split: str | None = "900,50,50",
        index_mapping_dir: StrPath | None = None,
        *,
        order: Order = "stable",
        step_batch_size_schedule: str | None = None,
        **options: Any,
    ) -> None:
        recipe = {
            "reset_position_ids": reset_position_ids,
            "create_attention_mask": create_attention_mask,
            "reset_attention_mask": reset_attention_mask,
            "eod_mask_loss": eod_mask_loss,
        }
        super().__init__(
            "gpt",
            paths,
            seq_length=seq_length,
            tokenizer=tokenizer,
            micro_batch_size=micro_batch_size,
            global_batch_size=global_batch_size,
            rampup_batch_size=rampup_batch_size,
            step_batch_size_schedule=step_batch_size_schedule,
            num_workers=num_workers,
            pin_memory=pin_memory,
            seed=seed,
            split=split,
            index_mapping_dir=index_mapping_dir,
            order=order,
            options=recipe | options,
        )

    @property
    def gpt_dataset_config(self) -> SimpleNamespace:
        """The settings of the datasets, under the names of Megatron's config."""
        return self._dataset_config()


class T5PreTrainingDataModule(PreTrainingDataModule):
    """Data for span corruption. The default tokenizer is the one recorded with the corpus.

    `docs/lightning.md` describes the arguments. Other keywords, such as the masking options, go
    to `build_datasets`.
    """

    def __init__(
        self,
        paths: Paths,
        seq_length: int = 512,
        seq_length_dec: int = 128,
        tokenizer: Any = None,
        micro_batch_size: int = 64,
        global_batch_size: int = 512,
        rampup_batch_size: Sequence[int] | None = None,
        num_workers: int = 8,
        pin_memory: bool = True,
        persistent_workers: bool = False,
        *,
        seed: int = 1234,
        split: str | None = _T5_SPLIT,
        index_mapping_dir: StrPath | None = None,
        order: Order = "stable",
        step_batch_size_schedule: str | None = None,
        **options: Any,
    ) -> None:
        recipe = {
            "seq_length_decoder": seq_length_dec,
            "masking_probability": 0.15,
            "short_sequence_probability": 0.1,
            "masking_max_ngram": 10,
            "masking_do_full_word": True,
            "masking_use_geometric_distribution": True,
        }
        if isinstance(paths, Mapping) and split == _T5_SPLIT:
            split = None
        super().__init__(
            "t5",
            paths,
            seq_length=seq_length,
            tokenizer=tokenizer,
            micro_batch_size=micro_batch_size,
            global_batch_size=global_batch_size,
            rampup_batch_size=rampup_batch_size,
            step_batch_size_schedule=step_batch_size_schedule,
            num_workers=num_workers,
            pin_memory=pin_memory,
            seed=seed,
            split=split,
            index_mapping_dir=index_mapping_dir,
            order=order,
            options=recipe | options,
        )
        self.seq_length_dec = self.data_sampler.decoder_seq_len = seq_length_dec

    @property
    def t5_dataset_config(self) -> SimpleNamespace:
        """The settings of the datasets, under the names of Megatron's config."""
        return self._dataset_config()
