"""char_count on SmolLM2-135M-Instruct at a CPU's scale: `python -m benchmarks.char_count --output_dir runs/small`.

Held-out accuracy untrained, after `vlm-grpo sft`, and after `vlm-grpo train` on top. It prints each command.
"""

import argparse
import json
import shlex
import time
from pathlib import Path
from typing import Any

from data_tools import char_count
from data_tools.prepare import run_tool, whole_number
from vlm_grpo import cli
from vlm_grpo.data.store.parquet import refuse_existing
from vlm_grpo.evaluation.intervals import Estimate, difference

SFT_BATCH, GRPO_PROMPTS, GROUP = 4, 8, 8
LETTERS = {"min_length": 5, "max_length": 15}  # the published run's words have up to 20
PROMPT = {"system_prompt": "Count."}  # the model's own system turn would be a quarter of every row
SCORING = {"reward_funcs": "boxed", "max_completion_length": 80}
TRAINING = {"gradient_checkpointing": False, "bf16": False, "save_strategy": "no", "report_to": "none"}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--model_name_or_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sft_steps", type=whole_number(1), default=60)
    parser.add_argument("--grpo_steps", type=whole_number(1), default=50)
    parser.add_argument("--held_out_size", type=whole_number(1), default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    out = args.output_dir
    refuse_existing(out)
    char_count.main(words(output_dir=out / "data", validation_size=args.held_out_size, seed=args.seed, **LETTERS))

    models = {"untrained": args.model_name_or_path, "sft": out / "sft", "grpo": out / "grpo"}
    common = {"dataset_name": out / "data" / "train.parquet", **PROMPT, **TRAINING}
    sft = {"max_steps": args.sft_steps, "per_device_train_batch_size": SFT_BATCH, "learning_rate": 2e-4}
    run("sft", models["untrained"], models["sft"], **common, **sft, warmup_steps=2, seed=args.seed)
    grpo = {"max_steps": args.grpo_steps, "per_device_train_batch_size": GRPO_PROMPTS * GROUP, "learning_rate": 1e-5}
    grpo |= {"num_generations": GROUP, "validation_size": 0, "seed": args.seed + 1}  # the last model is measured
    run("train", models["sft"], models["grpo"], **common, **grpo, **SCORING)
    for stage, model in models.items():
        held_out = f"held_out={out / 'data' / 'validation.parquet'}"
        run("eval", model, out / f"eval_{stage}", eval_dataset_name=held_out, **PROMPT, **SCORING)
    print_table({stage: out / f"eval_{stage}" for stage in models})


def words(**flags: Any) -> list[str]:
    return [word for name, value in flags.items() for word in (f"--{name}", str(value))]


def run(command: str, model: Path | str, output_dir: Path, **flags: Any) -> None:
    argv = [command, *words(model_name_or_path=model, output_dir=output_dir, **flags)]
    print(f"$ vlm-grpo {shlex.join(argv)}", flush=True)
    began = time.process_time()
    if status := cli.main(argv):
        raise SystemExit(status)
    print(f"{time.process_time() - began:.0f} s of CPU", flush=True)


def print_table(folders: dict[str, Path]) -> None:
    scores = {}
    for stage, folder in folders.items():
        summary = json.loads((folder / "summary.json").read_text())["sets"]["held_out"]
        scores[stage] = [json.loads(line)["accuracy"] for line in (folder / "completions.jsonl").open()]
        print(f"{stage:18}{Estimate(**summary['accuracy'])}")
    print(f"{'commonest answer':18}{Estimate(**summary['commonest'])}")
    print(f"{'grpo less sft':18}{difference(scores['grpo'], scores['sft'])}")


if __name__ == "__main__":
    run_tool(main)
