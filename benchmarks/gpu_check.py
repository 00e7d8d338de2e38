"""What gpu_check.sh runs: the kernels, bf16 parity, speed, memory and a few real steps.

A wrong result exits with 1. Speed and memory are only printed.
"""

import argparse
import gc
import math
import os
import socket
import sys
import tempfile
import time
from statistics import median

import torch
from datasets import concatenate_datasets

from benchmarks import packing
from benchmarks.contestants import ON_GPU, Contestant, by_length, one_row, quiet, save_model
from benchmarks.memory import in_own_process, peak_megabytes, return_freed_memory
from benchmarks.step import best_micro_batch, race
from benchmarks.workloads import MODELS, TINY, TRANCE, ModelSize, Workload, shrunk
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.planning.lengths import Lengths
from vlm_grpo.planning.memory import memory_of
from vlm_grpo.training.fitting import planned_run

NAMES = ("qwen2-vl-2b", "qwen2.5-vl-3b", "qwen3.5-2b")  # parity is checked on all, and the rest on the first
STEPS, DECODED_TOKENS = 3, 32  # decoding is slow without vLLM, and is not what is measured
LARGEST_GAP = 0.1  # between generation's log-probs and training's, per token; bf16 rounding gives about a tenth of it


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny models and shapes, which also run on a CPU")
    parser.add_argument("--repeats", type=int, default=5)
    options, start = parser.parse_args(argv), time.monotonic()
    if not ON_GPU and not options.tiny:
        parser.error("This check needs a CUDA GPU. With --tiny, it runs on a CPU.")
    sizes = {name: shrunk(MODELS[name]) if options.tiny else MODELS[name] for name in NAMES}
    work = TINY if options.tiny else TRANCE
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if ON_GPU else 'a CPU'}", flush=True)
    if not all(has_parity(name, size, work) for name, size in sizes.items()):
        return 1
    with tempfile.TemporaryDirectory() as model:
        save_model(sizes[NAMES[0]], model)
        print(f"\n{NAMES[0]}, one group:", flush=True)
        compare_speed(model, work, options.repeats)
        compare_memory(model, work)
        free_gpu()
        trains = in_own_process(train, model, work)
    print(f"\nThe check {'passed' if trains else 'FAILED'} in {time.monotonic() - start:.0f} s.")
    return 0 if trains else 1


def has_parity(name: str, size: ModelSize, work: Workload) -> bool:
    free_gpu()
    model, family = packing.build_model(size, torch.bfloat16)
    return packing.has_kernels(model, family) and packing.compare(name, model, family, work, repeats=1)


def compare_speed(model: str, work: Workload, repeats: int) -> None:
    stock = Contestant(model, work, True, best_micro_batch(model, work))
    ours = Contestant(model, work, False)
    mfus: list[float] = []

    def our_update() -> float:
        seconds = ours.update()
        mfus.extend(line["perf/mfu"] for line in ours.trainer.state.log_history if "perf/mfu" in line)
        return seconds

    race("update against stock TRL", stock.update, our_update, repeats)
    print(f"  MFU: {median(mfus):.2f}" if mfus else "  MFU: this device's peak rate is not known", flush=True)


def compare_memory(model: str, work: Workload) -> None:
    return_freed_memory()
    ours = Contestant(model, work, False)
    ours.make_resident()
    measured = ours.resident_bytes() + 1e6 * peak_megabytes(ours.update)
    lengths = Lengths(prompt=work.prompt_tokens, images=sum(work.patches) // 4, completion=work.mean_length)
    planned = memory_of(planned_run(ours.trainer.model, ours.trainer.args, lengths=lengths)).training_peak
    print(f"  peak memory: planned {planned / 2**30:.3g} GiB, measured {measured / 2**30:.3g} GiB", flush=True)


def train(model: str, work: Workload) -> bool:
    """One ZeRO-3 rank samples, scores and updates, with the KL term."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    rows = concatenate_datasets([one_row(model, work)[0]] * 2 * STEPS)
    with tempfile.TemporaryDirectory() as output, quiet():
        args = VLMGRPOConfig(
            output,
            deepspeed="zero3",
            num_generations=work.completions,
            per_device_train_batch_size=2 * work.completions,
            max_completion_length=min(DECODED_TOKENS, work.mean_length),
            max_tokens_per_micro_batch="auto",
            max_prompt_length=work.prompt_tokens,
            max_steps=STEPS,
            beta=0.04,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = VLMGRPOTrainer(model, by_length, args, rows)
        trainer.train()
    torch.distributed.destroy_process_group()
    steps = [line for line in trainer.state.log_history if "grad_norm" in line]
    print("\nTraining under ZeRO-3:")
    for line in steps:
        shown = ("grad_norm", "kl", "rollout/logp_gap", "step_time", "perf/mfu", "perf/peak_memory_gb")
        print(
            f"  step {line['step']}:", ", ".join(f"{key} {line[key]:.3g}" for key in shown if key in line), flush=True
        )
    sound = [0 < line["grad_norm"] < math.inf and line["rollout/logp_gap"] < LARGEST_GAP for line in steps]
    return sound == [True] * STEPS


def free_gpu() -> None:
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    sys.exit(main())
