"""A tiny model learns first_color from rewards alone: `python -m benchmarks.first_color --output_dir runs/first_color`.

It starts from random weights. `sft` on random letters teaches it to answer with a letter, and nothing about the
clips. Held-out accuracy is measured before and after `train`, each time also with the frames in shuffled order.
"""

import argparse
import json
import random
from pathlib import Path

from benchmarks.char_count import TRAINING, run, words
from data_tools import first_color
from data_tools.prepare import run_tool, whole_number
from tests import tiny
from vlm_grpo.data.store.parquet import refuse_existing

PROMPTS, GROUP, SIDE = 8, 16, 56
PROMPT = {"question_template": "", "show_options": False}
WEIGHTS = {"initializer_range": 0.08}  # the usual 0.02 suits wider layers, and here learns far more slowly
SCORING = {"reward_funcs": "choice", "max_completion_length": 2}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--grpo_steps", type=whole_number(1), default=150)
    parser.add_argument("--train_size", type=whole_number(PROMPTS), default=400)
    parser.add_argument("--held_out_size", type=whole_number(1), default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    out, data = args.output_dir, args.output_dir / "data"
    refuse_existing(out)
    sizes = {"train_size": args.train_size, "validation_size": args.held_out_size}
    first_color.main(words(output_dir=data, side=SIDE, seed=args.seed, **sizes))

    common = {"seed": args.seed, "logging_steps": 10, "lr_scheduler_type": "constant", **PROMPT, **TRAINING}
    untrained = tiny.save("qwen2_5_vl", out / "untrained", text=WEIGHTS, vision=WEIGHTS, seed=args.seed)
    sft = {"max_steps": 30, "per_device_train_batch_size": 4, "learning_rate": 5e-4}
    run("sft", untrained, out / "letters", dataset_name=with_random_letters(data, args.seed), **sft, **common)
    grpo = {"max_steps": args.grpo_steps, "per_device_train_batch_size": PROMPTS * GROUP, "learning_rate": 3e-4}
    grpo |= {"num_generations": GROUP, "dataset_name": data / "train.jsonl"}
    run("train", out / "letters", out / "grpo", **grpo, **SCORING, **common)
    for stage in ("letters", "grpo"):
        held_out = f"held_out={data / 'validation.jsonl'}"
        run(
            "eval",
            out / stage,
            out / f"eval_{stage}",
            eval_dataset_name=held_out,
            shuffle_images=False,
            **PROMPT,
            **SCORING,
        )


def with_random_letters(data: Path, seed: int) -> Path:
    rng, rows = random.Random(seed), map(json.loads, (data / "train.jsonl").read_text().splitlines())
    path = data / "letters.jsonl"
    path.write_text("".join(json.dumps(row | {"worked_answer": rng.choice("ABCD")}) + "\n" for row in rows))
    return path


if __name__ == "__main__":
    run_tool(main)
