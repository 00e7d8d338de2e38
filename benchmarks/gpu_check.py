"""What gpu_check.sh runs: the kernels, bf16 parity, speed, memory and a few real steps.

A wrong result or an error fails its part, the other parts still run, and the check exits with 1. Speed and memory are
only printed.
"""

import argparse
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from statistics import median

import torch
from datasets import concatenate_datasets
from packaging.version import Version

from benchmarks import packing
from benchmarks.contestants import ON_GPU, Contestant, by_length, one_row, quiet, save_model
from benchmarks.memory import peak_megabytes, return_freed_memory
from benchmarks.step import best_micro_batch, race
from benchmarks.workloads import MODELS, TINY, TRANCE, ModelSize, Workload, shrunk
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.planning.lengths import Lengths
from vlm_grpo.planning.memory import memory_of
from vlm_grpo.planning.run import Run

STEPS, DECODED_TOKENS = 3, 32  # decoding is slow without vLLM, and is not what is measured
LARGEST_GAP = 0.1  # between generation's log-probs and training's, per token; bf16 rounding gives about a tenth of it


def has_parity(name: str, work: Workload, options: argparse.Namespace) -> bool:
    model, family = packing.build_model(size_of(name, options), torch.bfloat16)
    return all([packing.has_kernels(model, family), packing.compare(name, model, family, work, repeats=1)])


def compare_speed(model: str, work: Workload, options: argparse.Namespace) -> bool:
    stock = Contestant(model, work, True, best_micro_batch(model, work))
    ours = Contestant(model, work, False)
    mfus: list[float] = []

    def our_update() -> float:
        seconds = ours.update()
        mfus.extend(line["perf/mfu"] for line in ours.trainer.state.log_history if "perf/mfu" in line)
        return seconds

    race("update against stock TRL", stock.update, our_update, options.repeats)
    print(f"  MFU: {median(mfus):.2f}" if mfus else "  MFU: this device's peak rate is not known", flush=True)
    return True


def compare_memory(model: str, work: Workload, options: argparse.Namespace) -> bool:
    return_freed_memory()
    ours = Contestant(model, work, False)
    ours.make_resident()
    measured = ours.resident_bytes() + 1e6 * peak_megabytes(ours.update)
    lengths = Lengths(prompt=work.prompt_tokens, images=sum(work.patches) // 4, completion=work.mean_length)
    planned = memory_of(Run.of(ours.trainer.args, ours.trainer.model, lengths=lengths)).training_peak
    print(f"  peak memory: planned {planned / 2**30:.3g} GiB, measured {measured / 2**30:.3g} GiB", flush=True)
    return True


def train(model: str, work: Workload, options: argparse.Namespace) -> bool:
    """One rank samples, scores and updates, with the KL term."""
    if options.deepspeed != "none":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    rows = concatenate_datasets([one_row(model, work)[0]] * 2 * STEPS)
    with tempfile.TemporaryDirectory() as output, quiet():
        args = VLMGRPOConfig(
            output,
            deepspeed=options.deepspeed,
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
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    steps = [line for line in trainer.state.log_history if "grad_norm" in line]
    print(f"  {trainer.fitting.memory.spared_layers} layers are not recomputed")
    for line in steps:
        shown = ("grad_norm", "kl", "rollout/logp_gap", "step_time", "perf/mfu", "perf/peak_memory_gb")
        print(
            f"  step {line['step']}:", ", ".join(f"{key} {line[key]:.3g}" for key in shown if key in line), flush=True
        )
    sound = [0 < line["grad_norm"] < math.inf and line["rollout/logp_gap"] < LARGEST_GAP for line in steps]
    return sound == [True] * STEPS


Part = Callable[[str, Workload, argparse.Namespace], bool]  # it gets a saved model, or for parity a model's name
PARTS: dict[str, tuple[Part, str]] = {
    "parity-qwen2-vl": (has_parity, "qwen2-vl-2b"),
    "parity-qwen2.5-vl": (has_parity, "qwen2.5-vl-3b"),
    "parity-qwen3.5": (has_parity, "qwen3.5-2b"),
    "speed": (compare_speed, "qwen2-vl-2b"),
    "memory": (compare_memory, "qwen2-vl-2b"),
    "train-qwen2-vl": (train, "qwen2-vl-2b"),
    "train-qwen3.5": (train, "qwen3.5-2b"),
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Any of these, or how they begin: {', '.join(PARTS)}. Default: all.")
    parser.add_argument("--tiny", action="store_true", help="tiny models and shapes, which also run on a CPU")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--deepspeed", default="zero3", help="for the parts that train, such as zero2 or none")
    options, start = parser.parse_args(argv), time.monotonic()
    if not ON_GPU and not options.tiny:
        parser.error("This check needs a CUDA GPU. With --tiny, it runs on a CPU.")
    if unknown := [given for given in options.parts if not any(name.startswith(given) for name in PARTS)]:
        parser.error(f"There is no part {unknown[0]}. Use some of: {', '.join(PARTS)}.")
    names = [name for name in PARTS if name.startswith(tuple(options.parts) or "")]
    if len(names) == 1:
        return 0 if run_part(names[0], options) else 1
    # Each part has its own process, since a fault in a kernel spoils all later CUDA calls.
    flags = ["--repeats", str(options.repeats), "--deepspeed", options.deepspeed, *["--tiny"] * options.tiny]
    failed = [name for name in names if subprocess.call([sys.executable, "-m", "benchmarks.gpu_check", name, *flags])]
    outcome = f"FAILED in {', '.join(failed)}" if failed else "passed"
    print(f"\nThe check {outcome}, after {time.monotonic() - start:.0f} s.")
    return 1 if failed else 0


def run_part(name: str, options: argparse.Namespace) -> bool:
    (part, model), work = PARTS[name], TINY if options.tiny else TRANCE
    device = torch.cuda.get_device_name() if ON_GPU else "a CPU"
    print(f"\n{name}: {model}, with torch {torch.__version__} on {device}", flush=True)
    allow_for_old_triton()
    if part is has_parity:
        return part(model, work, options)
    with tempfile.TemporaryDirectory() as folder:
        save_model(size_of(model, options), folder)
        return part(folder, work, options)


def size_of(model: str, options: argparse.Namespace) -> ModelSize:
    return shrunk(MODELS[model]) if options.tiny else MODELS[model]


def allow_for_old_triton() -> None:
    """On an H100 with Triton 3.4 to 3.7.0, flash-linear-attention has a backward pass only through TileLang."""
    if not (ON_GPU and find_spec("fla") and torch.cuda.get_device_capability()[0] == 9):
        return
    import triton

    if Version("3.4") <= Version(triton.__version__) < Version("3.7.1"):
        if find_spec("tilelang"):
            os.environ["FLA_TILELANG"] = "1"
        else:
            print(f"With Triton {triton.__version__} and no TileLang, flash-linear-attention is left out.")
            sys.modules["fla"] = None  # type: ignore[assignment]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
