"""ZeRO-3's host work in one step, counted: torchrun --nproc_per_node 2 -m benchmarks.zero3

The model has Qwen2-VL-7B's depth and a tiny width. Each rank trains two groups with the KL term, one per micro-batch.
The counts do not depend on the machine. It exits with 1 if they pass their limits or the gradient changes.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig
from transformers import AttentionInterface, TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from benchmarks.contestants import by_length, quiet
from tests import tiny
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.config.machine import deepspeed_config
from vlm_grpo.distributed.zero3 import LeafModules

MOST_HOOKS, MOST_WITHOUT_PREFETCH = 600, 0.05
LAYER_OF_THE_7B, GROUP = 233e6, 2  # parameters, and completions
SETUPS: dict[str, dict[str, Any]] = {
    "full": {},
    "lora": {"peft_config": LoraConfig(r=4, target_modules="all-linear", init_lora_weights="gaussian")},
    "frozen_tower": {"freeze_vision_tower": True},
}


class HostWork(TrainerCallback):
    """The counts of the latest step on this rank, from the step before it ending to its own end."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._running: Counter[str] = Counter()
        self._patches = ExitStack()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        from deepspeed.comm import comm
        from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator

        self._count(Coordinator, "fetch_sub_module", "hooks")
        self._count(Coordinator, "fetch_sub_module", "without_prefetch", lambda own: not own.is_complete_trace())
        for name in ("all_gather", "all_gather_into_tensor"):
            self._count(type(comm.cdb), name, "all_gathers")
        find = AttentionInterface.get_interface
        counting = lambda *args: self._counted(find(*args), "attention_calls")  # noqa: E731
        self._patches.enter_context(patch.object(AttentionInterface, "get_interface", counting))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.counts, self._running = self._running, Counter()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._patches.close()

    def _count(self, owner: type, method: str, name: str, when: Callable[[Any], bool] = lambda _: True) -> None:
        self._patches.enter_context(patch.object(owner, method, self._counted(getattr(owner, method), name, when)))

    def _counted(self, function: Any, name: str, when: Callable[[Any], bool] = lambda _: True) -> Any:
        def counted(first: Any, *args: Any, **kwargs: Any) -> Any:
            self._running[name] += when(first)
            return function(first, *args, **kwargs)

        return counted


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="*", default=list(SETUPS), help=", ".join(SETUPS))
    parser.add_argument("--kind", default="qwen2_vl", choices=["qwen2_vl", "qwen2_5_vl"])
    parser.add_argument("--tuned_only", action="store_true", help="leave out the runs with no leaves, which are slow")
    options = parser.parse_args()
    show = print if os.environ.get("RANK") == "0" else lambda *_: None
    show(f"{'':28}{'hooks':>8}{'no prefetch':>13}{'all-gathers':>13}{'attention calls':>17}{'gradient norm':>15}")
    holds = True
    with tempfile.TemporaryDirectory() as folder:
        with quiet():
            model = tiny.save(options.kind, f"{folder}/model", text={"num_hidden_layers": 28}, vision={"depth": 32})
        config = scaled_config(model, Path(folder))
        for name in options.setups:
            norms = []
            for tuned in [True] if options.tuned_only else [False, True]:
                counts, norm = measure(model, config, tuned, **SETUPS[name])
                norms.append(norm)
                show(
                    f"{name + (', tuned' if tuned else ', untuned'):28}{counts['hooks']:8,}"
                    f"{counts['without_prefetch']:13,}{counts['all_gathers']:13,}{counts['attention_calls']:17,}"
                    f"{norm:15.6g}"
                )
            holds &= 0 < counts["hooks"] <= MOST_HOOKS and math.isclose(norms[0], norm, rel_tol=1e-4)
            holds &= counts["without_prefetch"] <= MOST_WITHOUT_PREFETCH * counts["hooks"]
    return 0 if holds else 1


def scaled_config(model: str, folder: Path, layers: float | None = None) -> str:
    """The shipped zero3.json, with its sizes scaled from the 7B's layers to this model's, so that it releases weights.

    With `layers`, no more than that many stay gathered.
    """
    layer = sum(weight.numel() for weight in tiny.load(model).get_decoder().layers[0].parameters())
    config = json.loads(Path(deepspeed_config("zero3")).read_text())
    sizes = config["zero_optimization"]
    for name in ("stage3_prefetch_bucket_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"):
        sizes[name] = int(layer * min(sizes[name] / LAYER_OF_THE_7B, layers or math.inf))
    (folder / "scaled.json").write_text(json.dumps(config))
    return str(folder / "scaled.json")


def forget_earlier_runs() -> None:
    AcceleratorState._reset_state()
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)


def measure(model: str, config: str, tuned: bool, peft_config: Any = None, **flags: Any) -> tuple[Counter[str], float]:
    """The second step's counts and gradient norm. Untuned has no leaves, and Transformers' attention in the tower."""
    forget_earlier_runs()
    images = [[tiny.noise_image(row), tiny.noise_image(row + 50)] for row in range(16)]
    rows = Dataset.from_dict({"prompt": [[{"role": "user", "content": "What changed?"}]] * 16, "images": images})
    flags |= {"num_generations": GROUP, "per_device_train_batch_size": GROUP, "gradient_accumulation_steps": 2}
    flags |= {"max_steps": 2, "max_completion_length": 3, "beta": 0.04, "logging_steps": 1, "save_strategy": "no"}
    with tempfile.TemporaryDirectory() as output, quiet():
        args, work = VLMGRPOConfig(output, deepspeed=config, bf16=False, **flags), HostWork()
        torch.manual_seed(0)
        trainer = VLMGRPOTrainer(model, by_length, args, rows, callbacks=[work], peft_config=peft_config)
        if not tuned:
            trainer.remove_callback(LeafModules)
            trainer.family.tower_takes_segments = False
        trainer.train()
    return work.counts, trainer.state.log_history[1]["grad_norm"]


if __name__ == "__main__":
    sys.exit(main())
