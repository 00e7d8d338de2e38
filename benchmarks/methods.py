"""What a teacher and the perception term do to SmolVLM-256M: python -m benchmarks.methods --output_dir runs/learn

`teacher` trains a teacher on the demo's task, and then students with no reward, beside GRPO. `perception` trains on a
task whose question gives away part of the answer. The folder may be that of `benchmarks.learning`.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.contestants import quiet
from benchmarks.learning import MODEL, Curve, Runs
from benchmarks.memory import keep_freed_memory

RATE, UPDATES, TEACHER_UPDATES = 2e-5, 20, 40
TEACHERS = {"256m": MODEL, "500m": "HuggingFaceTB/SmolVLM-500M-Instruct"}


def trained_teacher(folder: Path, size: str) -> str:
    """On other pictures than its students see."""
    if not (teacher := folder / f"teacher-{size}").exists():
        runs = Runs(folder, TEACHERS[size])
        flags: dict[str, Any] = {"advantage_func": "maxrl", "num_generations": 64}
        flags |= {"learning_rate": RATE / 2, "max_steps": TEACHER_UPDATES, "eval_steps": TEACHER_UPDATES}
        with tempfile.TemporaryDirectory() as output, quiet():
            trainer = runs.trainer("shapes", 100, output, **flags)
            runs.train(trainer, curve := Curve())
            trainer.save_model(str(teacher))
        print(f"The {size} teacher: {curve.points[0].accuracy:.2f} untrained, then {curve.points[-1].accuracy:.2f}")
    return str(teacher)


def teach(runs: Runs, seeds: list[int]) -> None:
    students: dict[str, dict] = {"grpo": {}}
    for size, form in (("256m", "sampled"), ("256m", "full"), ("500m", "full")):
        teacher = trained_teacher(runs.folder, size)
        students[f"{size}-{form}"] = {"rewards": "none", "teacher_model_name_or_path": teacher, "teacher_kl": form}
    for name, flags in students.items():
        for seed in seeds:
            flags |= {"learning_rate": RATE, "max_steps": UPDATES, "eval_steps": 4}
            points = runs.curve(f"student-{name}", "shapes", seed, **flags)
            print("    seconds:", " ".join(f"{point.seconds:.0f}" for point in points), flush=True)


def perceive(runs: Runs, seeds: list[int]) -> None:
    for coef in (0.0, 0.02):
        for seed in seeds:
            if not (path := runs.folder / f"hinted-perception-{coef:g}-{seed}.json").exists():
                flags: dict[str, Any] = {"perception_coef": coef, "learning_rate": RATE}
                flags |= {"max_steps": UPDATES, "eval_steps": UPDATES}
                with tempfile.TemporaryDirectory() as output, quiet():
                    runs.train(trainer := runs.trainer("hinted", seed, output, **flags), curve := Curve())
                [verdict] = trainer.validator.verdicts.values()
                path.write_text(json.dumps(verdict.figures() | {"seconds": round(sum(curve.steps))}))
            print(f"perception_coef {coef:g}, seed {seed}: {path.read_text()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=("teacher", "perception"), default=("teacher", "perception"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    keep_freed_memory()
    for part in options.parts:
        {"teacher": teach, "perception": perceive}[part](Runs(options.output_dir), options.seeds)


if __name__ == "__main__":
    main()
