"""A long run on a tiny Qwen2-VL with a vLLM engine: do memory and open files stay flat?

python benchmarks/soak.py [--steps 300] [--max_staleness 4]

Every step has images that the run has not seen, of varying sizes, so that a cache that never forgets would show.
Memory is the resident set. The first third of the run is the warm-up; the exit status is 1 if, after it, either
process grows by more than 5% or holds more files.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from datasets import Dataset
from transformers import TrainerCallback

from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import tiny  # noqa: E402

PROMPTS, GROUP = 2, 4
MOST_GROWTH = 0.05


@dataclass(frozen=True)
class Reading:
    megabytes: float
    files: float


class Gauge(TrainerCallback):
    def __init__(self) -> None:
        self.readings: dict[str, list[Reading]] = {"trainer": [], "engine": []}

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        trainer = psutil.Process()
        [engine] = (child for child in trainer.children() if "vlm_grpo.engines.vllm.server" in child.cmdline())
        for name, process in (("trainer", trainer), ("engine", engine)):
            self.readings[name].append(Reading(process.memory_info().rss / 2**20, process.num_fds()))


def letters(completions: list[Any], **_: Any) -> list[float]:
    return [float(sum(map(ord, completion[0]["content"])) % 5) for completion in completions]


def run(steps: int, max_staleness: int | None, folder: Path) -> tuple[Gauge, list[float]]:
    count = steps * PROMPTS
    images = [tiny.noise_image(row, (56 + 28 * (row % 5), 56 + 28 * (row % 3))) for row in range(count)]
    rows = Dataset.from_dict({"image": images, "problem": ["What is it?"] * count, "solution": ["1"] * count})
    args = VLMGRPOConfig(
        str(folder / "out"),
        use_vllm=True,
        max_staleness=max_staleness,
        max_steps=steps,
        per_device_train_batch_size=PROMPTS * GROUP,
        num_generations=GROUP,
        max_completion_length=16,
        learning_rate=1e-4,
        beta=0.04,
        validation_size=0,
        save_steps=50,
        save_total_limit=1,
    )
    gauge = Gauge()
    trainer = VLMGRPOTrainer(tiny.save("qwen2_vl", folder / "model"), letters, args, rows, callbacks=[gauge])
    trainer.train()
    return gauge, [line["rollout/logp_gap"] for line in trainer.state.log_history if "rollout/logp_gap" in line]


def around(readings: list[Reading], step: int) -> Reading:
    """The median of the ten steps up to this one."""
    window = readings[max(0, step - 10) : step]
    return Reading(median(one.megabytes for one in window), median(one.files for one in window))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--max_staleness", type=int)
    options = parser.parse_args()
    if (steps := options.steps) < 3:
        parser.error("--steps must be 3 or more")
    with tempfile.TemporaryDirectory() as folder:
        gauge, gaps = run(steps, options.max_staleness, Path(folder))
    marks, flat = [steps // 3, 2 * steps // 3, steps], True
    print(f"| | {' | '.join(f'step {mark}' for mark in marks)} | last ÷ first |\n{'|---' * 5}|")
    for name, readings in gauge.readings.items():
        first, _, last = shown = [around(readings, mark) for mark in marks]
        cells = " | ".join(f"{one.megabytes:,.0f} MB, {one.files:g} files" for one in shown)
        print(f"| {name} | {cells} | {last.megabytes / first.megabytes:.3f} |")
        flat = flat and last.megabytes <= first.megabytes * (1 + MOST_GROWTH) and last.files <= first.files
    print(f"Largest rollout/logp_gap: {max(gaps):.1e}. {'Flat.' if flat else 'NOT FLAT.'}")
    return 0 if flat else 1


if __name__ == "__main__":
    sys.exit(main())
