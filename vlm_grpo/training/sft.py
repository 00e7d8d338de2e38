"""The supervised warm start: TRL's `SFTTrainer` on our rows, prompts and checkpoints."""

import os
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import rotate_checkpoints
from trl import SFTTrainer

from vlm_grpo.data import Examples
from vlm_grpo.errors import CheckpointError
from vlm_grpo.families import Family
from vlm_grpo.ranks import Ranks
from vlm_grpo.training import checkpoints
from vlm_grpo.training.callbacks.reporting import add_reporting
from vlm_grpo.training.callbacks.stopping import StoppingCallback
from vlm_grpo.training.reloading import ReloadingTrainer
from vlm_grpo.training.saving import overridden
from vlm_grpo.training.sft_batches import Collator
from vlm_grpo.training.sft_config import VLMSFTConfig


class VLMSFTTrainer(ReloadingTrainer, SFTTrainer):
    args: VLMSFTConfig
    resumed_from: Path | None = None
    _staging: Path | None = None

    def __init__(
        self,
        model: Any,
        args: VLMSFTConfig,
        family: Family,
        train_rows: Any,
        eval_sets: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.ranks = Ranks(args.ddp_timeout)
        held_out = {name: Examples(rows, args.prompt_style) for name, rows in (eval_sets or {}).items()}
        # The parent wants a `Dataset` to look at. It must neither tokenise it nor pick columns from our examples.
        args.dataset_kwargs, args.remove_unused_columns = {"skip_prepare_dataset": True}, False
        collator = Collator(family, args.max_length, dummy_image=self.ranks.size > 1)
        stand_in = Dataset.from_list([{"text": ""}])
        super().__init__(model, args, collator, stand_in, held_out or None, family.processor, **options)
        self.train_dataset = Examples(train_rows, args.prompt_style)
        # Some models say no, and would get a mean of micro-batch means. The loss is TRL's, which takes the token count.
        self.model_accepts_loss_kwargs = True
        collator.stop_ids = family.stop_ids(self.model.generation_config)
        collator.pad_to_multiple_of = args.pad_to_multiple_of  # the parent has resolved "auto"
        if args.freeze_vision_tower:
            for module in family.tower(self.model):
                module.requires_grad_(False)
        self.stopping = StoppingCallback(self.ranks)
        self.add_callback(self.stopping)
        add_reporting(self)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None) -> Any:
        args, output_dir = self.args, Path(self.args.output_dir)
        request = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        with self.ranks.together():
            self.resumed_from = checkpoints.find_checkpoint(request, output_dir, args.overwrite_output_dir)
            if self.resumed_from is not None:
                self._check_resumable(self.resumed_from)
        with self.ranks.together():
            if self.ranks.is_main:
                checkpoints.clear_earlier_run(output_dir, self.resumed_from)
        with self.stopping.watching(), overridden(args, eval_on_start=args.eval_on_start and not self.resumed_from):
            return super().train(self.resumed_from and str(self.resumed_from), trial, ignore_keys_for_eval)

    def _layout(self) -> dict[str, Any]:
        """What the saved optimiser state depends on. With no `num_generations`, `train` will not resume from it."""
        return {
            "zero_stage": self.args.deepspeed_plugin.zero_stage if self.is_deepspeed_enabled else None,
            "lora": hasattr(self.model, "peft_config"),
            "num_generations": None,
        }

    def _check_resumable(self, checkpoint: Path) -> None:
        manifest = checkpoints.read_manifest(checkpoint)
        for name, now in {"ranks": self.ranks.size, **self._layout()}.items():
            if manifest[name] != now:
                raise CheckpointError(
                    f"{checkpoint} was saved with {name}={manifest[name]}, and this run has {now}. Resume it as it was "
                    f"launched, or start a new run from its weights with --model_name_or_path {checkpoint}."
                )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """As in `train`: written aside, then renamed into place."""
        args, state = self.args, self.state
        checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{state.global_step}")
        with checkpoints.staged(checkpoint, self.ranks, resumable=not args.save_only_model, **self._layout()) as folder:
            with overridden(self, _staging=folder.parent), overridden(args, save_total_limit=None, push_to_hub=False):
                super()._save_checkpoint(model, trial)
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(checkpoint)
            if args.should_save:
                state.save_to_json(folder / TRAINER_STATE_NAME)
        if args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))
        if args.should_save:
            rotate_checkpoints(str(checkpoint.parent), args.save_total_limit, state.best_model_checkpoint, True)

    def _get_output_dir(self, trial: Any) -> str:
        return os.fspath(self._staging) if self._staging else super()._get_output_dir(trial)

    def _send_telemetry(self) -> None:
        """TRL reports each run to the Hub. Nothing is sent anywhere unless the user asks for it."""
