"""Seconds of training to a held-out accuracy, with SmolVLM-256M: python -m benchmarks.learning --output_dir runs/learn

`search` gives each method the same learning rates, with one seed on the demo's task, and chooses by updates. `seeds`
times each at its best rate, with three seeds on both tasks. `steps` times a step of stock GRPOTrainer against ours.
A run that has ended is kept in the folder, and is not made again.
"""

import argparse
import gc
import json
import math
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from datasets import Dataset
from transformers import AutoProcessor, TrainerCallback, TrainerControl, TrainerState
from trl import GRPOConfig, GRPOTrainer

from benchmarks.contestants import Stopwatch, quiet
from benchmarks.drawn import write_task
from benchmarks.memory import keep_freed_memory
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.data import Examples, PromptStyle, load_rows
from vlm_grpo.demo.run import ANSWER_TOKENS, TEMPLATE
from vlm_grpo.demo.shapes import SIDE
from vlm_grpo.families import family_from_pretrained
from vlm_grpo.rewards import accuracy_reward  # type: ignore[attr-defined]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPTS, HELD_OUT, MOST_UPDATES = 8, 100, 24
RATES, SEEDS = (2e-5, 1e-5, 4e-5), (0, 1, 2)  # the search has seed 0
TRAINING_ROWS = {"shapes": 320, "mixed": 48, "hinted": 320}  # `mixed` repeats its rows, so that they have a history
INTERVALS = {"shapes": 2, "mixed": 4, "hinted": 4}  # updates between validations
TARGETS = {"shapes": 0.75, "mixed": 0.65}
METHODS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "maxrl_64": {"advantage_func": "maxrl", "num_generations": 64},
    "dppo_twice": {"loss_func": "dppo", "num_iterations": 2},
    "pass_rate": {"pass_rate_sampling": True},
}
BOTH_TRAINERS: dict[str, Any] = {
    "max_completion_length": ANSWER_TOKENS,
    "lr_scheduler_type": "constant",
    "gradient_checkpointing": False,
    "bf16": False,
    "model_init_kwargs": {"dtype": "float32"},
    "save_strategy": "no",
    "report_to": "none",
}


class Point(NamedTuple):
    updates: int
    seconds: float  # of training, without validation
    accuracy: float

    def __str__(self) -> str:
        return f"{self.updates} in {self.seconds:.0f} s" if self.seconds < math.inf else f"at best {self.accuracy:.2f}"


@dataclass
class Curve(Stopwatch):
    target: float = math.inf
    points: list[Point] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        super().on_step_end(*args, **kwargs)
        self.steps.append(self.step)

    def on_evaluate(self, _: Any, state: TrainerState, control: TrainerControl, metrics: Any, **__: Any) -> None:
        self.points.append(Point(state.global_step, sum(self.steps), metrics["eval_mean"]))
        control.should_training_stop |= metrics["eval_mean"] >= self.target


class Runs(TrainerCallback):
    """Makes each run once. Validation is not timed, so runs share the encoder's features of the held-out pictures."""

    def __init__(self, folder: Path, model: str = MODEL) -> None:
        self.folder, self.model = folder, model
        self.held_out_features: dict[Any, Any] = {}
        self.encoded_tasks: set[str] = set()

    def rows(self, task: str, split: str, seed: int) -> Dataset:
        count = HELD_OUT if split == "validation" else TRAINING_ROWS[task]
        path = self.folder / "data" / f"{task}-{seed}" / f"{split}.jsonl"
        return load_rows(path if path.exists() else write_task(task, path.parent, split, count, seed))

    def trainer(self, task: str, seed: int, output: str, rewards: str = "accuracy", **flags: Any) -> VLMGRPOTrainer:
        gc.collect()
        group = flags.get("num_generations", 8)
        own: dict[str, Any] = {"per_device_train_batch_size": PROMPTS * group, "max_steps": MOST_UPDATES}
        own |= {"question_template": TEMPLATE, "max_pixels": SIDE**2, "freeze_vision_tower": True, "seed": seed}
        own |= {"max_idle_rollouts": 0, "eval_steps": INTERVALS[task], "per_device_eval_batch_size": HELD_OUT}
        args = VLMGRPOConfig(output, **BOTH_TRAINERS | own | flags)
        held_out = None if flags.get("eval_strategy") == "no" else self.rows(task, "validation", 0)
        return VLMGRPOTrainer(self.model, [rewards], args, self.rows(task, "train", seed), held_out)

    def curve(self, name: str, task: str, seed: int, target: float = math.inf, **flags: Any) -> list[Point]:
        path = self.folder / f"{task}-{name}-{seed}.json"
        if not path.exists():
            with tempfile.TemporaryDirectory() as output, quiet():
                trainer = self.trainer(task, seed, output, eval_on_start=task not in self.encoded_tasks, **flags)
                trainer.remove_callback(trainer.validator)  # its closing verdict would take another pass
                self.encoded_tasks.add(task)
                self.train(trainer, curve := Curve(target))
            path.write_text(json.dumps(curve.points))
        points = [Point(*point) for point in json.loads(path.read_text())]
        print(f"  {path.stem}:", ", ".join(f"{p.accuracy:.2f} at {p.updates}" for p in points), flush=True)
        return points

    def train(self, trainer: VLMGRPOTrainer, curve: Curve) -> None:
        self._known = trainer.engine.engine.features.known  # type: ignore[attr-defined]
        self._known |= self.held_out_features
        trainer.add_callback(self)
        trainer.add_callback(curve)
        trainer.train()
        if trainer.stopping.has_stopped:
            raise SystemExit("The run was stopped, so it is not kept.")

    def on_evaluate(self, _: Any, state: TrainerState, *__: Any, **___: Any) -> None:
        if state.global_step == 0:
            self.held_out_features |= self._known

    def reached(self, method: str, rate: float, task: str, seed: int, most: int = MOST_UPDATES) -> Point:
        """The first validation at the target. Updates and seconds are infinite if there is none."""
        flags = METHODS[method] | {"learning_rate": rate, "max_steps": most, "eval_delay": 4}
        points = self.curve(f"{method}-{rate:g}", task, seed, TARGETS[task], **flags)
        missed = Point(10**6, math.inf, max(point.accuracy for point in points))
        return points[-1] if points[-1].accuracy >= TARGETS[task] else missed


def best_rate(runs: Runs, method: str) -> float:
    """A rate gets only as many updates as the best so far has needed."""
    found: dict[float, Point] = {}
    for rate in RATES:
        most = min([MOST_UPDATES, *(point.updates for point in found.values())])
        found[rate] = runs.reached(method, rate, "shapes", 0, most)
    return min(found, key=lambda rate: (found[rate].updates, -found[rate].accuracy))


def our_step(runs: Runs, group: int) -> float:
    with tempfile.TemporaryDirectory() as output, quiet():
        trainer = runs.trainer("shapes", 0, output, num_generations=group, max_steps=5, eval_strategy="no")
        runs.train(trainer, curve := Curve())
    return median(curve.steps)


def stock_step(runs: Runs, micro_batch: int) -> float:
    """With the same prompts, image size and frozen encoder. The first step is as slow as later ones."""
    examples = Examples(runs.rows("shapes", "train", 0), PromptStyle(None, TEMPLATE))
    rows = [
        {"prompt": [{"role": "user", "content": TEMPLATE.format(question=each.problem)}]}
        | {"image": each.images[0].copy(), "solution": each.solution}
        for each in map(examples.__getitem__, range(PROMPTS))
    ]
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": PROMPTS * 8 // micro_batch}
    family = family_from_pretrained(runs.model, max_pixels=SIDE**2)
    with tempfile.TemporaryDirectory() as output, quiet():
        family.processor.save_pretrained(output)
        args = GRPOConfig(output, max_steps=1, **BOTH_TRAINERS, **sizes)
        processor = AutoProcessor.from_pretrained(output, padding_side="left")
        trainer = GRPOTrainer(runs.model, accuracy_reward, args, Dataset.from_list(rows), processing_class=processor)
        for module in family.tower(trainer.model):
            module.requires_grad_(False)
        trainer.add_callback(watch := Stopwatch())
        trainer.train()
    return watch.step


def compare_steps(runs: Runs) -> float:
    """Returns stock's seconds."""
    small, large = our_step(runs, 8), our_step(runs, 64)
    print(f"Our step: {small:.1f} s with 8 completions, {large:.1f} s with 64: {large / small:.2f}×", flush=True)
    stock = {size: stock_step(runs, size) for size in (2, 8)}
    print("Stock's step by micro-batch size:", ", ".join(f"{size}: {time:.1f} s" for size, time in stock.items()))
    return min(stock.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=("search", "seeds", "steps"), default=("seeds", "steps"))
    options = parser.parse_args()
    keep_freed_memory()
    runs, results = Runs(options.output_dir), {}
    rates = {method: best_rate(runs, method) for method in METHODS} if options.parts != ["steps"] else {}
    for task in TARGETS if "seeds" in options.parts else ():
        for method, rate in rates.items():
            results[task, method] = [runs.reached(method, rate, task, seed) for seed in SEEDS]
    for (task, method), points in results.items():
        each = ", ".join(map(str, points))
        print(f"{task}, {method} at {rates[method]:g}: median {median(p.seconds for p in points):.0f} s ({each})")
    if "steps" in options.parts and (step := compare_steps(runs)) and results:
        stock = step * median(point.updates for point in results["shapes", "grpo"])
        for method in METHODS:
            ours = median(point.seconds for point in results["shapes", method])
            print(f"{method}: {stock / ours:.1f}× as soon as stock's {stock:.0f} s")


if __name__ == "__main__":
    main()
