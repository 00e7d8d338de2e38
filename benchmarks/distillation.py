"""A distillation update against that of TRL's DistillationTrainer: python -m benchmarks.distillation

Both compute the exact reverse KL on one group of fixed completions. The teacher has the student's size.
"""

import argparse
import tempfile
from typing import Any

from transformers import AutoModelForImageTextToText
from trl import DistillationConfig, DistillationTrainer

from benchmarks.contestants import ON_GPU, Contestant, Stopwatch, one_row, quiet, save_model
from benchmarks.step import race
from benchmarks.workloads import MODELS, WORKLOADS, Workload


class TRLDistillation:
    def __init__(self, model: str, work: Workload, micro_batch: int, written: list[list[int]]) -> None:
        self.folder, self.watch = tempfile.TemporaryDirectory(), Stopwatch()
        rows = one_row(model, work)[0].select([0] * work.completions)  # it samples one completion per row
        flags: dict[str, Any] = {"max_steps": 1, "learning_rate": 0.0, "save_strategy": "no", "bf16": ON_GPU}
        sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": len(rows) // micro_batch}
        with quiet():
            args = DistillationConfig(self.folder.name, beta=1.0, **flags, **sizes)
            teacher = AutoModelForImageTextToText.from_pretrained(model)
            self.trainer = DistillationTrainer(model, teacher, args, rows, callbacks=[self.watch])
        self.trainer._generate_single_turn = lambda *_, **__: written

    def update(self) -> float:
        with quiet():
            self.trainer.train()
        return self.watch.update


def compare(model: str, work: Workload, repeats: int) -> None:
    ours = Contestant(model, work, False, beta=0.0, teacher_model_name_or_path=model, teacher_kl="full")
    ours.update()  # to warm up
    written = ours.fixed_rollouts([], None)["completion_ids"]
    seconds = {size: TRLDistillation(model, work, size, written).update() for size in (1, 2, work.completions)}
    print("TRL's update by micro-batch size:", ", ".join(f"{n}: {s:.2f} s" for n, s in seconds.items()), flush=True)
    theirs = TRLDistillation(model, work, min(seconds, key=seconds.__getitem__), written)
    race("update", theirs.update, ours.update, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="trance")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as model:
        save_model(MODELS["small"], model)
        compare(model, WORKLOADS[options.workload], options.repeats)


if __name__ == "__main__":
    main()
