"""A step with --overlap_rollouts, with vLLM and one rank on a core each: python -m benchmarks.overlap"""

import os
import tempfile
from contextlib import suppress
from statistics import median
from typing import Any

import psutil
import torch
from transformers import TrainerCallback

from benchmarks.contestants import by_length, one_row
from benchmarks.memory import keep_freed_memory
from benchmarks.workloads import MODELS, Workload
from tests import tiny
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer

WORK = Workload(200, ((280, 280),), 8, 96)
STEPS, BLOCK = 24, 6


class Alternate(TrainerCallback):
    """Gives the engine its own core, and turns overlap on and off in blocks, so both are timed in one run."""

    def __init__(self, trainer: VLMGRPOTrainer) -> None:
        self.trainer = trainer
        self.rank_core, self.engine_core = sorted(os.sched_getaffinity(0))[:2]

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.trainer.step.rollouts.lead = state.global_step // BLOCK % 2
        own = psutil.Process()
        for process in [own, *own.children(recursive=True)]:
            with suppress(psutil.Error, ProcessLookupError):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, {self.rank_core if process is own else self.engine_core})


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # for the engine
    torch.set_num_threads(1)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as output:
        tiny.save(MODELS["small"].kind, model, text=MODELS["small"].text, vision=MODELS["small"].vision)
        args = VLMGRPOConfig(
            output,
            use_vllm=True,
            overlap_rollouts=True,
            max_steps=STEPS,
            per_device_train_batch_size=8,
            learning_rate=1e-6,
            max_prompt_length=WORK.prompt_tokens,
            max_completion_length=WORK.mean_length,
            generation_kwargs={"stop_token_ids": []},  # so that every step has the same work
            save_strategy="no",
        )
        trainer = VLMGRPOTrainer(model, by_length, args, one_row(model, WORK)[0])
        trainer.add_callback(Alternate(trainer))
        trainer.train()
    # A block's first step changes over, and the run's last has no next rollout to start.
    steady = [line for line in trainer.state.log_history[: STEPS - 1] if (line["step"] - 1) % BLOCK]
    apart, together = ([line for line in steady if line["rollout/version_lag"] == lag] for lag in (0, 1))
    generation = median(line["time/generate"] for line in apart)
    training = median(line["step_time"] - line["time/generate"] - line["time/sync"] for line in apart)
    sync = median(line["time/sync"] for line in together)
    ratios = [line["step_time"] / max(generation, training) for line in together]
    print(f"Without overlap: generation {generation:.2f} s, training {training:.2f} s, step ", end="")
    print(f"{median(line['step_time'] for line in apart):.2f} s.")
    print(f"With overlap: step {median(line['step_time'] for line in together):.2f} s, of which sync {sync:.2f} s.")
    print(f"That is {median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f}) the longer of generation and training.")


if __name__ == "__main__":
    main()
