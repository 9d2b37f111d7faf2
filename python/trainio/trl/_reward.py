"""TRL's `RewardTrainer` for packed pairs."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor

from trainio.errors import UnsupportedError
from trainio.transformers._batches import Batch, is_ours
from trainio.transformers._feeds import Feed
from trainio.transformers._probe import _undisturbed, core_of, taken_by
from trainio.transformers._settings import refuse
from trainio.trl._preferences import Metrics, Part, PreferenceFeeding
from trainio.trl._sequences import Sequences

_EXTREMES = {"min_reward": min, "max_reward": max}


class RewardTrainer(PreferenceFeeding, trl.RewardTrainer):  # type: ignore[misc]
    """`trl.RewardTrainer`, with the same arguments, that also takes packed pairs.

    With a `PackedDataset` of `pack --task preference`, the loss, gradients and metrics of a step
    are those that TRL gives with all the step's pairs in one batch, on any number of ranks and
    micro batches. Batch sizes count packs. A model that does not score a sequence at its last
    token, such as an encoder, needs a file of `--unpacked`. With any other dataset it is the stock
    class.
    """

    task: ClassVar[str] = "preference"
    stock_methods: ClassVar[Mapping[str, str]] = {
        **PreferenceFeeding.stock_methods,
        "_prepare_dataset": "dataset processing_class args dataset_name",
    }

    def check_settings(self, given: dict[str, Any]) -> None:
        """Refuses the options that would tokenize the pairs again."""
        super().check_settings(given)
        remedies = {
            "chat_template_path": "pack with `--chat-template`, and set `tokenizer.chat_template`",
            "eos_token": "set `tokenizer.eos_token`, and give that tokenizer to `pack` too",
        }
        refuse(
            (
                is_ours(given.get("train_dataset")) and getattr(given.get("args"), name, None),
                f"`{name}` cannot be honoured, since `pack` has tokenized the pairs",
                remedy,
            )
            for name, remedy in remedies.items()
        )

    def _construct(self, given: dict[str, Any]) -> None:
        self._extremes: dict[str, Metrics] = {"train": {}, "eval": {}}
        super()._construct(given)

    def _mean_loss(self, model: Any, batch: Batch, part: Part) -> Tensor:
        sequences = Sequences.of(batch, self.args.device)
        rewards = self._rewards(model, sequences)
        if not sequences:
            return rewards[:0].sum()
        outputs = SimpleNamespace(logits=torch.cat([rewards[::2], rewards[1::2]]))
        # The number of tokens is counted elsewhere.
        inputs = {"margin": batch["margin"].to(rewards.device), "attention_mask": torch.zeros(0)}
        loss, metrics = self._stock_loss(outputs, inputs)
        extremes = {} if part.whole.feed is None else self._extremes[self._mode]
        for name, pick in _EXTREMES.items():
            value = metrics.pop(name)
            extremes[name] = pick(value, extremes.get(name, value))
        self._tally(metrics, len(sequences) // 2, {})
        return loss

    def _complete(self, metrics: Metrics, mode: str, prefix: str) -> None:
        if ranks := list(filter(None, gather_object([self._extremes[mode]]))):
            for name, pick in _EXTREMES.items():
                metrics[prefix + name] = pick(it[name] for it in ranks)
        self._extremes[mode] = {}

    def _rewards(self, model: Any, sequences: Sequences) -> Tensor:
        """The reward of each sequence, as a column."""
        batch, layout = self._laid_out(model, sequences)
        if "attention_mask" in batch:
            rewards: Tensor = model(**batch).logits
            return rewards

        # A model takes the last token of a row that is not its padding token, which may be EOS.
        places, ids = layout.places, layout.sequences.ids
        index = torch.arange(len(places), device=places.device)
        last_tokens = (index * (torch.cat(ids) != self._pad_id)).cummax(0).values
        lengths = torch.tensor(layout.sequences.lengths, device=places.device)
        ends = lengths.cumsum(0)
        pooled = places[torch.maximum(last_tokens[ends - 1], ends - lengths)]

        # The head gives every position the rewards of all sequences. Whichever the model picks,
        # they leave as its own output, where DDP and FSDP expect the gradient to come in.
        def everywhere(scores: Tensor) -> Tensor:
            return scores.flatten()[pooled.to(scores.device)].expand(*scores.shape[:2], -1)

        return _pool(model, batch, everywhere)[:1].mT

    def _check_models(self, feed: Feed) -> None:
        adapter = getattr(self.model, "active_peft_config", None)
        refuse(
            [
                (
                    getattr(adapter, "num_virtual_tokens", None),
                    "with prompt tuning, a model scores the end of a row, which may be padding",
                    "use LoRA",
                )
            ]
        )
        super()._check_models(feed)
        if feed.in_rows:
            return
        # A head that counts the tokens shows which one the model picks.
        ids = torch.tensor([[*[int(not self._pad_id)] * 4, self._pad_id]], device=self.args.device)
        with _undisturbed(self.model, self.args.device):
            picked = _pool(
                self.model,
                {"input_ids": ids, "use_cache": False},
                lambda scores: torch.ones_like(scores).cumsum(1),
            )
        if picked.tolist() != [[4]]:
            raise _cannot_pool(self.model)


def _pool(model: Any, rows: Batch, change: Callable[[Tensor], Tensor]) -> Tensor:
    """The model's logits for `rows`, after `change` to its head's score for each token."""
    core = core_of(model)
    head = getattr(core, "score", getattr(core, "classifier", None))
    if not isinstance(head, torch.nn.Module):
        raise _cannot_pool(model)

    def hook(head: Any, inputs: Any, scores: Tensor) -> Tensor:
        if scores.shape != (*rows["input_ids"].shape, 1):
            raise _cannot_pool(model)
        return change(scores)

    with head.register_forward_hook(hook):
        logits: Tensor = model(**taken_by(model, rows)).logits
    return logits


def _cannot_pool(model: Any) -> UnsupportedError:
    return UnsupportedError(
        f"`{type(core_of(model)).__name__}` does not score a sequence at its last token, so the "
        "rewards of packed sequences cannot be told apart",
        hint="pack with `--unpacked`, which gives each sequence a row of its own",
    )
