"""The trainer's part in checkpoints and exact resume."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import rotate_checkpoints
from trl import GRPOTrainer

from vlm_grpo.errors import CheckpointError
from vlm_grpo.ranks import Ranks
from vlm_grpo.training import checkpoints
from vlm_grpo.training.progress_state import load_progress, save_progress
from vlm_grpo.training.reloading import ReloadingTrainer
from vlm_grpo.training.rollouts import RolloutLoop
from vlm_grpo.training.updates import Update


@contextmanager
def overridden(target: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)


class SavingTrainer(ReloadingTrainer, GRPOTrainer):
    """`GRPOTrainer` with checkpoints that appear whole, and that also hold the data order and unused rollouts."""

    ranks: Ranks
    resumed_from: Path | None = None
    _rollouts: RolloutLoop
    _updates: deque[Update]
    _staging: Path | None = None

    def _choose_checkpoint(self, request: Any) -> None:
        output_dir = Path(self.args.output_dir)
        # A second `train()` on one trainer goes on in its own folder.
        overwrite = self.args.overwrite_output_dir or self.state.global_step > 0
        with self.ranks.together():
            self.resumed_from = checkpoints.find_checkpoint(request, output_dir, overwrite)
            if self.resumed_from is not None:
                self._check_resumable(self.resumed_from)
        with self.ranks.together():
            if self.ranks.is_main:
                checkpoints.clear_earlier_run(output_dir, self.resumed_from)

    def _check_resumable(self, checkpoint: Path) -> None:
        manifest = checkpoints.read_manifest(checkpoint)
        for name, now in {"ranks": self.ranks.size, **self._layout()}.items():
            if manifest[name] != now:
                raise CheckpointError(
                    f"{checkpoint} was saved with {name}={manifest[name]}, and this run has {now}. Resume it as it was "
                    f"launched, or start a new run from its weights with --model_name_or_path {checkpoint}."
                )

    def _layout(self) -> dict[str, Any]:
        """What the saved optimiser state and rollouts depend on."""
        return {
            "zero_stage": self.args.deepspeed_plugin.zero_stage if self.is_deepspeed_enabled else None,
            "lora": hasattr(self.model, "peft_config"),
            "num_generations": self.args.num_generations,
        }

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        if self.args.sync_ref_model:
            self._reference_state(Path(checkpoint), load=True)
        if not self.args.ignore_data_skip:
            with self.ranks.together():
                self._updates = load_progress(Path(checkpoint), self._rollouts)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._rollouts.settle()
        args, state = self.args, self.state
        checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{state.global_step}")

        def write_shared(folder: Path) -> None:
            with overridden(self, _staging=folder.parent), overridden(args, save_total_limit=None, push_to_hub=False):
                GRPOTrainer._save_checkpoint(self, model, trial)

        def write_own(folder: Path) -> None:
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(checkpoint)  # not the staging folder, which the parent wrote down
            if args.should_save:
                state.save_to_json(folder / TRAINER_STATE_NAME)
            if not args.save_only_model:
                save_progress(folder, self._rollouts, self._updates)
                if args.sync_ref_model:
                    self._reference_state(folder, load=False)

        facts = {"resumable": not args.save_only_model, **self._layout()}
        checkpoints.write_checkpoint(checkpoint, self.ranks, write_shared, write_own, facts)
        if args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))
        if args.should_save:  # only now, so that a failed save never costs an earlier one
            rotate_checkpoints(str(checkpoint.parent), args.save_total_limit, state.best_model_checkpoint, True)

    def _reference_state(self, folder: Path, load: bool) -> None:
        """Under sync_ref_model the reference moves too. Each rank keeps its own shard of it."""
        path = folder / f"reference_{self.ranks.rank}.pt"
        shards = [getattr(weight, "ds_tensor", weight).data for weight in self.ref_model.parameters()]
        if not load:
            torch.save(shards, path)
        elif path.exists():
            for shard, saved in zip(shards, torch.load(path, map_location="cpu", weights_only=True), strict=True):
                shard.copy_(saved)

    def _get_output_dir(self, trial: Any) -> str:
        return os.fspath(self._staging) if self._staging else super()._get_output_dir(trial)

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        is_best = super()._determine_best_metric(metrics, trial)
        if is_best and self.args.save_strategy != "no":
            self.control.should_save = True  # or the best weights would be kept only if a save fell on this step
        return is_best

    def _save_after_engine_failure(self, trial: Any) -> None:
        """An engine's failure is raised on all ranks between updates, so the steps since the last save can be kept."""
        if self.state.global_step > self._initial_global_step:
            self._save_checkpoint(self.model_wrapped, trial)
