"""`vlm-grpo plan`'s peak beside the measured peak, on a CPU.

    python -m benchmarks.plan_accuracy [CASE ...]

Each case trains a small random model for two steps. The measured peak is how far the process's resident memory rises
above what it held before the model was loaded. It exits with 1 if an estimate is wrong by more than 15%.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig

from benchmarks.contestants import by_length, quiet
from benchmarks.memory import peak_megabytes, return_freed_memory
from benchmarks.workloads import Workload
from tests import tiny
from tests.launching import flags, free_port
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.data import Examples
from vlm_grpo.families import family_from_pretrained
from vlm_grpo.planning.lengths import Lengths
from vlm_grpo.planning.memory import memory_of
from vlm_grpo.planning.run import Run

TOLERANCE = 0.15
TEXT = {"hidden_size": 256, "intermediate_size": 1280, "num_hidden_layers": 4, "num_attention_heads": 4}
TOWERS = {
    "qwen2_vl": {"embed_dim": 128, "depth": 4, "num_heads": 2},
    "qwen2_5_vl": {"hidden_size": 128, "intermediate_size": 384, "depth": 4, "num_heads": 2},
}
IMAGES = Workload(821, ((476, 308),) * 2, 8, 190)
LONG = Workload(145, (), 4, 600)
SHORT = Workload(100, (), 4, 60)


@dataclass(frozen=True)
class Case:
    work: Workload
    kind: str = "qwen2_vl"
    text: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)
    lora: bool = False
    ranks: int = 1  # more are ZeRO-3 ranks


WIDE = {"hidden_size": 512, "intermediate_size": 2560}
DELTA_NETS = {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "linear_num_key_heads": 2}
DELTA_NETS |= {"linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
CASES = {
    "images": Case(IMAGES),
    "large_image": Case(Workload(900, ((784, 784),), 4, 40), "qwen2_5_vl"),
    "frozen_tower": Case(IMAGES, flags={"freeze_vision_tower": True, "beta": 0.0}),
    "long": Case(LONG, "qwen3"),
    "token_budget": Case(LONG, "text", flags={"max_tokens_per_micro_batch": 1400, "gradient_accumulation_steps": 2}),
    "no_checkpointing": Case(LONG, "text", flags={"gradient_checkpointing": False}),
    "padded": Case(Workload(300, (), 4, 200), "text", flags={"share_prompt": False}),
    "vocabulary": Case(SHORT, "text", {"vocab_size": 50000, "tie_word_embeddings": True}),
    "weights": Case(SHORT, "text", WIDE),
    "lora": Case(IMAGES, lora=True),
    "delta_nets": Case(LONG, "qwen3_5", DELTA_NETS),
    "experts": Case(LONG, "qwen3_vl_moe", EXPERTS),
    "gemma": Case(LONG, "gemma3", {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}),
    "zero3": Case(IMAGES, ranks=2),
    "zero3_weights": Case(SHORT, "text", WIDE, ranks=2),
    "zero3_lora": Case(IMAGES, lora=True, ranks=2),
}


def one_row(model: str, work: Workload) -> tuple[Dataset, list[int]]:
    """A data set whose one prompt has the workload's length, and that prompt's tokens."""
    images = {"images": [[tiny.noise_image(0, size) for size in work.images]]} if work.images else {}

    def with_text(length: int) -> tuple[Dataset, list[int]]:
        rows = Dataset.from_dict({"prompt": [[{"role": "user", "content": "x" * length}]], **images})
        return rows, family_from_pretrained(model).encode(Examples(rows)[0]).ids

    return with_text(1 + work.prompt_tokens - len(with_text(1)[1]))  # a token a byte


def measure(case: Case, model: str) -> tuple[float, float]:
    """The planned and the measured peak, in megabytes."""
    work, planned = case.work, []
    rows, prompt_ids = one_row(model, work)
    settings: dict[str, Any] = {
        "per_device_train_batch_size": work.completions,
        "num_generations": work.completions,
        "max_completion_length": work.mean_length,
        "beta": 0.04,
        "max_steps": 2,
        "save_strategy": "no",
        "overwrite_output_dir": True,
        "deepspeed": "zero3" if case.ranks > 1 else None,
    }

    def at_the_limit(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        length = work.mean_length if trainer.state.global_step else 2  # the first step only makes Adam's state
        completions = [[(7 * at + row) % 200 for at in range(length)] for row in range(len(prompts))]
        return {"prompt_ids": [prompt_ids] * len(prompts), "completion_ids": completions, "logprobs": None}

    def train() -> None:
        args = VLMGRPOConfig(f"{model}/run", **settings | case.flags)
        lora = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if case.lora else None
        trainer = VLMGRPOTrainer(model, by_length, args, rows, peft_config=lora, rollout_func=at_the_limit)
        lengths = Lengths(work.prompt_tokens, sum(work.patches) // 4, work.mean_length)
        planned.append(memory_of(Run.of(args, trainer.model, lengths=lengths)).training_peak / 1e6)
        trainer.train()

    with quiet():
        measured = peak_megabytes(train)
    return planned[0], measured


def smaller(case: Case) -> Case:
    """To run first, so that the libraries' own code and caches are not counted, and the last case's are let go."""
    text = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    text |= {name: value for name, value in case.text.items() if name == "layer_types"}
    return replace(case, work=Workload(60, ((64, 64),) if case.work.images else (), 4, 4), text=text)


def save_models(names: list[str], folder: Path) -> None:
    for name in names:
        for case, size in ((CASES[name], "full"), (smaller(CASES[name]), "small")):
            with quiet():
                tiny.save(case.kind, folder / name / size, text=TEXT | case.text, vision=TOWERS.get(case.kind))


def report(name: str, folder: Path) -> bool:
    measure(smaller(CASES[name]), str(folder / name / "small"))
    planned, measured = measure(CASES[name], str(folder / name / "full"))
    error = planned / measured - 1
    print(f"| `{name}` | {os.environ.get('RANK', 0)} | {planned:,.0f} | {measured:,.0f} | {error:+.0%} |", flush=True)
    return abs(error) <= TOLERANCE


def launch(names: list[str], ranks: int, folder: str) -> int:
    command = ["-m", "benchmarks.plan_accuracy", "--models", folder, *names]
    launcher = [
        "-m",
        "torch.distributed.run",
        *flags(nproc_per_node=ranks, master_addr="127.0.0.1", master_port=free_port()),
    ]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.call([sys.executable, *(launcher if ranks > 1 else []), *command], env=environment)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"Some of: {', '.join(CASES)}.")
    parser.add_argument("--models", type=Path, help=argparse.SUPPRESS)  # given to the processes that measure
    options = parser.parse_args(argv)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    names = options.cases or list(CASES)
    if options.models:
        return_freed_memory()
        return int(sum(report(name, options.models) for name in names) < len(names))
    print("| case | rank | planned, MB | measured, MB | error |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        save_models(names, Path(folder))
        counts = sorted({CASES[name].ranks for name in names})
        statuses = [launch([name for name in names if CASES[name].ranks == n], n, folder) for n in counts]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
