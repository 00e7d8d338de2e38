"""The supervised warm start: TRL's `SFTTrainer` on our rows, prompts and checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from torch.utils.data import Sampler
from trl import SFTTrainer

from vlm_grpo.data import Examples
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.families.pretrained import refusing_missing_weights
from vlm_grpo.runlog.facts import RunFacts, TaskFacts
from vlm_grpo.sampling.uniform import without
from vlm_grpo.training.base import ResumableTrainer
from vlm_grpo.training.held_out import without_leaks
from vlm_grpo.training.sft.batches import Collator
from vlm_grpo.training.sft.config import VLMSFTConfig


@dataclass
class Shuffled(Sampler[int]):
    """The order that accelerate gives the Trainer, in which rows keep their places when others are dropped."""

    rows: int
    dropped: list[int]
    seed: int
    epoch: int = 0

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(self.rows + len(self.dropped), generator=generator)
        return iter(without(order.numpy(), self.dropped).tolist())


class VLMSFTTrainer(ResumableTrainer, SFTTrainer):
    args: VLMSFTConfig
    _order: Shuffled | None = None

    def __init__(
        self, args: VLMSFTConfig, collator: Collator, train_rows: Dataset, eval_sets: dict[str, Dataset], **options: Any
    ) -> None:
        self.ranks = Ranks(args.ddp_timeout)
        held_out = {name: Examples(rows, args.prompt_style) for name, rows in eval_sets.items()}
        train_examples = without_leaks(Examples(train_rows, args.prompt_style), eval_sets, self.ranks)
        family, collator.dummy_image = collator.family, self.ranks.size > 1
        # The parent wants a `Dataset` to look at, and must not tokenise it.
        data = {"train_dataset": Dataset.from_list([{"text": ""}]), "eval_dataset": held_out or None}
        with patch.multiple(args, dataset_kwargs={"skip_prepare_dataset": True}), refusing_missing_weights():
            super().__init__(args=args, data_collator=collator, processing_class=family.processor, **data, **options)
        self.train_dataset = train_examples
        # Some models say no, and would get a mean of micro-batch means. The loss is TRL's, which takes the token count.
        self.model_accepts_loss_kwargs = True
        collator.stop_ids = family.stop_ids(self.model.generation_config)
        collator.pad_to_multiple_of = args.pad_to_multiple_of  # the parent has resolved "auto"
        if args.freeze_vision_tower:
            for module in family.tower(self.model):
                module.requires_grad_(False)
        self._set_up_run()

    def _run_facts(self) -> RunFacts:
        return RunFacts(
            examples=self.train_dataset,
            tasks=[TaskFacts(examples=self.train_dataset)],
            family=self.data_collator.family,
            validation_sets=dict(self.eval_dataset or {}),
            flags=self.run_flags,
            checkpoint=self.checkpoints.resumed_from,
        )

    def _get_train_sampler(self, train_dataset: Examples | None = None) -> Sampler[int]:
        if self.args.train_sampling_strategy == "sequential":
            return super()._get_train_sampler(train_dataset)
        dropped = self.checkpoints.identity.dropped if self.checkpoints.resume else []
        rows = len(self.train_dataset if train_dataset is None else train_dataset)
        self._order = Shuffled(rows, dropped, self.args.order_seed)
        return self._order

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._order is not None:
            self._order.epoch = kwargs["epoch"]
        super()._run_epoch(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """The Trainer would apply a non-finite gradient, and go on to save weights that are all NaN."""
        loss = super().training_step(*args, **kwargs)
        if self.accelerator.sync_gradients and not self.args.fp16:  # whose loss scale is found by overflowing
            if self.is_deepspeed_enabled:  # which has stepped already, or skipped the step
                applied = self.model_wrapped.was_step_applied()
            else:
                gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
                if not (applied := bool(torch.nn.utils.get_total_norm(gradients).isfinite())):
                    self.model.zero_grad()
            self.stopping.skipped_in_a_row = int(not applied)
        return loss

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Each set's loss is logged under its name. `eval_loss`, which picks the best checkpoint, is the first's."""
        metrics = super().evaluate(*args, **kwargs)
        first = f"eval_{next(iter(self.eval_dataset))}_loss"
        return metrics | ({"eval_loss": metrics[first]} if first in metrics else {})
