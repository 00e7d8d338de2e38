"""Seconds per update as the engine runs further ahead, with long-tailed lengths: python -m benchmarks.asynchrony"""

import argparse
import os
import tempfile
from contextlib import suppress
from statistics import fmean
from typing import Any

import psutil
import torch
from transformers import AutoConfig, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.contestants import by_length, now, one_row, quiet
from benchmarks.memory import in_own_process
from benchmarks.workloads import Workload
from tests import tiny
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer

WORK = Workload(200, ((280, 280),), 8, 512)
WARM_UP, COOL_DOWN = 5, 4  # updates in which the engine starts and fills, and in which it runs dry
STOCK = "stock"
MODES: dict[str, dict[str, Any]] = {
    "overlap": {"overlap_rollouts": True},
    "lockstep": {},
    "staleness4": {"max_staleness": 4},
    "recompute": {"max_staleness": 4, "vllm_recompute_after_sync": True},
    STOCK: {"vllm_mode": "colocate", "vllm_max_model_length": 1024},
}


class Clock(TrainerCallback):
    """Notes when each update ends. With `pin`, the rank gets one core and all of its children another."""

    def __init__(self, pin: bool) -> None:
        self.ends: list[float] = []
        self.cores = sorted(os.sched_getaffinity(0))[:2] if pin else []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        own = psutil.Process()
        for process in [own, *own.children(recursive=True)] if self.cores and not self.ends else ():
            with suppress(psutil.Error, ProcessLookupError):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, {self.cores[0 if process is own else -1]})
        self.ends.append(now())


def measure(model: str, mode: str, updates: int, stop_tokens: int) -> dict[str, float]:
    stock = mode == STOCK
    if stock:  # its engine shares the process, and so both cores. These are the settings that ours gets on a CPU.
        os.environ |= {
            "TORCH_COMPILE_DISABLE": "1",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }
    else:
        os.environ["OMP_NUM_THREADS"] = "1"  # for the engine
        torch.set_num_threads(1)
    # A random model draws each token about equally often, so the lengths are geometric.
    generation: dict[str, Any] = {"stop_token_ids": list(range(97, 97 + stop_tokens))}
    if stock:  # a sampled placeholder would end its run
        model_config = AutoConfig.from_pretrained(model)
        generation["logit_bias"] = dict.fromkeys((model_config.image_token_id, model_config.video_token_id), -100)
    flags: dict[str, Any] = MODES[mode] | {
        "use_vllm": True,
        "max_steps": WARM_UP + updates + (0 if stock else COOL_DOWN),
        "per_device_train_batch_size": 8,
        "max_completion_length": WORK.mean_length,
        "generation_kwargs": generation,
        "learning_rate": 1e-9,  # the lengths stay as they are
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
    }
    config, trainer_type = (GRPOConfig, GRPOTrainer) if stock else (VLMGRPOConfig, VLMGRPOTrainer)
    clock = Clock(pin=not stock)
    with tempfile.TemporaryDirectory() as output, quiet():
        trainer = trainer_type(model, by_length, config(output, **flags), one_row(model, WORK)[0], callbacks=[clock])
        trainer.train()
    lines = trainer.state.log_history[WARM_UP : WARM_UP + updates]
    means = {name: fmean(line[name] for line in lines) for name in lines[0] if all(name in line for line in lines)}
    return means | {"seconds": (clock.ends[WARM_UP + updates - 1] - clock.ends[WARM_UP - 1]) / updates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=list(MODES), help=f"{', '.join(MODES)}; the first is the baseline")
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument(
        "--stop_tokens", type=int, default=1, help="beside the end of a turn; more give shorter lengths"
    )
    options, baseline = parser.parse_args(), None
    print("| | seconds | speed-up | engine steps per trained token | trainer waits | engine waits | mean, longest |")
    with tempfile.TemporaryDirectory() as model:
        with quiet():
            tiny.save("qwen2_vl", model)
        for mode in options.modes:
            found = in_own_process(measure, model, mode, options.updates, options.stop_tokens)
            baseline, length = baseline or found["seconds"], found["completions/mean_length"]
            # Stock's engine takes one step for each token of a rollout's longest completion.
            steps = found.get("perf/engine_steps", found["completions/max_length"]) / (WORK.completions * length)
            shares = (found.get(f"perf/{side}_wait_share") for side in ("trainer", "engine"))
            waits = ["" if share is None else f"{share:.0%}" for share in shares]
            cells = [mode, f"{found['seconds']:.2f}", f"{baseline / found['seconds']:.2f}×", f"{steps:.3f}", *waits]
            print(f"| {' | '.join(cells)} | {length:.0f}, {found['completions/max_length']:.0f} |", flush=True)


if __name__ == "__main__":
    main()
