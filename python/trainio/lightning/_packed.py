"""A data module for fine-tuning on packed files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from trainio._packed import Files, PackedDataset
from trainio.errors import UsageError
from trainio.lightning._base import DataModule, Mode
from trainio.lightning._nemo import tokenizer_for_nemo
from trainio.lightning._training import Training


class PackedFineTuningDataModule(DataModule):
    """Packs, reshuffled each epoch. Other keywords, such as `style`, go to `PackedDataset`.

    `train` may be a blend, such as `[70, "chat.parquet", 30, "tools.parquet"]`, with `stages`.

    The files are opened at once, because NeMo asks for `seq_length` before anything is set up.
    """

    def __init__(
        self,
        train: Files,
        validation: Files | None = None,
        test: Files | None = None,
        *,
        stages: Sequence[Mapping[str, Any]] = (),
        tokenizer: Any = None,
        micro_batch_size: int = 1,
        global_batch_size: int = 8,
        rampup_batch_size: Sequence[int] | None = None,
        step_batch_size_schedule: str | None = None,
        shuffle: bool = True,
        seed: int = 1234,
        num_workers: int = 8,
        pin_memory: bool = True,
        **options: Any,
    ) -> None:
        if "max_num_samples" in options:
            raise UsageError(
                "the data module makes its own epochs, so it takes no `max_num_samples`",
                hint="set the trainer's `max_steps` or `max_epochs`",
            )
        self._train = PackedDataset(
            train, tokenizer=tokenizer, stages=stages, seed=seed % 2**32, **options
        )
        if self._train._native.is_blend and not shuffle:
            raise UsageError("a blend always shuffles its sources", hint="leave out `shuffle`")
        self._held_out = {
            mode: PackedDataset(files, tokenizer=tokenizer, **options)
            for mode, files in {"validation": validation, "test": test}.items()
            if files is not None
        }
        for held_out in self._held_out.values():
            self._train._native.check_apart(held_out._native)
        record = self._train.record
        super().__init__(
            seq_length=self._train.pack_size or (record and record.pack_size) or None,
            micro_batch_size=micro_batch_size,
            global_batch_size=global_batch_size,
            rampup_batch_size=rampup_batch_size,
            step_batch_size_schedule=step_batch_size_schedule,
            num_workers=num_workers,
            pin_memory=pin_memory,
        )
        self.tokenizer = tokenizer_for_nemo(tokenizer)
        self.shuffle = shuffle
        self.seed = seed

    def _open_training(self) -> Training:
        order = {} if self._train._native.is_blend else {"shuffle": self.shuffle, "seed": self.seed}
        loader = self._loader(self._train, evaluation=False, **order, **self._batch_sizes())
        return Training(loader, len(self._train), None)

    def _open_evaluation(self, mode: Mode) -> PackedDataset | None:
        return self._held_out.get(mode)
