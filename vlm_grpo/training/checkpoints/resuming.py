"""The GRPO trainer's part in an exact resume."""

from collections import deque
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from trl import GRPOTrainer

from vlm_grpo.data import Examples
from vlm_grpo.evaluation import ValidationSet
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.rollout.source import RolloutSource
from vlm_grpo.sampling.stream import Stream
from vlm_grpo.tools import Toolbox
from vlm_grpo.training.checkpoints.digests import code_digest
from vlm_grpo.training.checkpoints.flags import Settings, code_setting
from vlm_grpo.training.checkpoints.progress import load_progress, save_progress
from vlm_grpo.training.checkpoints.validating import ValidatingTrainer
from vlm_grpo.training.update.updates import Update


class ResumingTrainer(ValidatingTrainer, GRPOTrainer):
    """`GRPOTrainer` with checkpoints that also hold the data order and the rollouts not yet used."""

    examples: Examples | Stream
    validation_sets: list[ValidationSet]
    toolbox: Toolbox
    scorer: Scorer
    source: RolloutSource
    updates: deque[Update]  # still to be made from the last rollout

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.source.settle()
        super()._save_checkpoint(model, trial)

    def _save_progress(self, folder: Path) -> None:
        save_progress(folder, self.source, self.updates)
        if self.args.sync_ref_model:  # only then does the reference move
            torch.save(self._reference_shards(), folder / f"reference_{self.ranks.rank}.pt")

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if self.resume is None:
            return
        if self.args.sync_ref_model:
            shards = torch.load(self.resume.checkpoint / f"reference_{self.ranks.rank}.pt", "cpu", weights_only=True)
            for shard, saved in zip(self._reference_shards(), shards, strict=True):
                shard.copy_(saved)
        if not self.args.ignore_data_skip:
            self.updates, news = load_progress(self.resume, self.source)
            if news:
                self._tell(f"  {news}")

    def _reference_shards(self) -> list[Tensor]:
        return [getattr(weight, "ds_tensor", weight).data for weight in self.ref_model.parameters()]

    def _row_sets(self) -> tuple[Any, dict[str, Any]]:
        return self.examples, {vset.name: vset.examples for vset in self.validation_sets}

    def _own_settings(self) -> Settings:
        rewards = zip(self.reward_func_names, self.reward_funcs, strict=True)
        code = {code_setting(name): code_digest(function) for name, function in rewards}
        given = {"reward_funcs": self.reward_func_names, "rollout_func": self.rollout_func}
        return given | {"the list of tools": self.toolbox.names} | code

    def _resolved_flags(self) -> Settings:
        return {"accuracy_reward": self.scorer.accuracy_name}
