"""The model that the KL is measured against."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator
from trl.trainer.utils import use_adapter

from vlm_grpo.grpo.batches import Trajectories
from vlm_grpo.grpo.passes import Passes


@dataclass(frozen=True)
class Reference:
    ref_model: Any  # None with LoRA, where the reference is the policy less its adapter
    model: Any
    accelerator: Accelerator
    passes: Passes

    def __call__(self, groups: Sequence[Trajectories]) -> None:
        """Give each trajectory its `ref_logps`."""
        self.passes.cache_features(groups)
        with self._active() as (model, bare):
            for batch, scores in self.passes.without_gradient("reference", model, bare, groups):
                for row, ref_logps in batch.split(scores.logps):
                    row.ref_logps = ref_logps

    @contextmanager
    def _active(self) -> Iterator[tuple[Any, Any]]:
        """The model to call, and the Transformers model inside it."""
        if self.ref_model is not None:
            yield self.ref_model, self.accelerator.unwrap_model(self.ref_model)
            return
        frozen = [weight for weight in self.model.parameters() if not weight.requires_grad]
        with use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None):
            yield self.model, self.model.get_base_model()
        for weight in frozen:  # switching an adapter back on also thaws its layers in a frozen tower
            weight.requires_grad_(False)
