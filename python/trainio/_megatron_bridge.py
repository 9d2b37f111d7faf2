"""`trainio.megatron.BridgeDatasetProvider`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainio._extras import require
from trainio.errors import UsageError
from trainio.megatron import DatasetProvider, MegatronDataset

_Base: Any = require(
    "megatron.bridge.data.base", needed_by="`BridgeDatasetProvider`", install="megatron-bridge"
).DatasetProvider


@dataclass(kw_only=True)
class BridgeDatasetProvider(_Base):  # type: ignore[misc]
    """The `dataset` of Bridge's `ConfigContainer`. `options` go to `build_datasets`."""

    # The name under which Bridge writes it to `run_config.yaml`.
    __module__ = "trainio.megatron"

    paths: Any
    seq_length: int
    kind: Literal["bert", "gpt", "t5"] = "gpt"
    options: dict[str, Any] = field(default_factory=dict)
    dataloader_type: Literal["single", "cyclic", "batch", "external"] | None = "single"

    @property
    def skip_getting_attention_mask_from_dataset(self) -> bool:
        """Bridge's GPT step drops the `attention_mask` of a batch unless this is false."""
        return not self.options.get("create_attention_mask")

    def build_datasets(self, context: Any) -> tuple[MegatronDataset | None, ...]:
        """The three datasets, of the sizes that Bridge has worked out."""
        if self.options.get("inter_document_masking"):
            raise UsageError(
                "Bridge's GPT step takes `inter_document_masking` only from its own datasets",
                hint="use `reset_attention_mask` with `create_attention_mask`",
            )
        provider = DatasetProvider(
            self.kind, self.paths, seq_length=self.seq_length, **self.options
        )
        return provider([context.train_samples, context.valid_samples, context.test_samples])
