"""Generate char_count, a text task: how often does a letter occur in a spelt-out word?

python data_tools/char_count.py --output_dir data/char_count

Each row has its own prompt, a gold for the `boxed` reward, and a worked answer for supervised training.
"""

import argparse
import json
import random
import string
from pathlib import Path
from typing import Any

from datasets import Dataset
from prepare import run_tool, whole_number, write_splits

from vlm_grpo.data.layouts.chat import text_part
from vlm_grpo.data.store.cache import FEATURES
from vlm_grpo.data.store.parquet import refuse_existing
from vlm_grpo.errors import ConfigError

MOST_REPEATS = 10_000  # draws in a row that give no new question


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output_dir", type=Path, required=True, help="A new folder, for train.parquet and validation.parquet.")
    add("--train_size", type=whole_number(1), default=9000)
    add("--validation_size", type=whole_number(1), default=1000)
    add("--min_length", type=whole_number(1), default=5, help="The fewest letters in a word (default: 5).")
    add("--max_length", type=whole_number(1), default=20, help="The most letters in a word (default: 20).")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    refuse_existing(args.output_dir)
    if args.min_length > args.max_length:
        raise ConfigError(f"--min_length {args.min_length} is over --max_length {args.max_length}. Lower it.")
    questions = draw_questions(args.train_size + args.validation_size, args.min_length, args.max_length, args.seed)
    rows = [make_row(letter, word) for letter, word in questions]
    splits = {"train": rows[: args.train_size], "validation": rows[args.train_size :]}
    tables = {name: Dataset.from_list(part, FEATURES) for name, part in splits.items()}
    write_splits(tables, args.output_dir, columns=lambda rows: {"grader": ["boxed"] * len(rows)})


def draw_questions(count: int, shortest: int, longest: int, seed: int) -> list[tuple[str, str]]:
    """Distinct questions. The answer is drawn first, so that no one answer is a good guess."""
    rng = random.Random(seed)
    questions: dict[tuple[str, str], None] = {}
    repeats = 0
    while len(questions) < count:
        letter, length = rng.choice(string.ascii_lowercase), rng.randint(shortest, longest)
        hits = rng.randint(0, length)
        letters = [letter] * hits + rng.choices(string.ascii_lowercase.replace(letter, ""), k=length - hits)
        rng.shuffle(letters)
        question = letter, "".join(letters)
        repeats = repeats + 1 if question in questions else 0
        if repeats > MOST_REPEATS:
            raise ConfigError(f"Words of up to {longest} letters do not give {count:,} questions. Raise --max_length.")
        questions[question] = None
    return rng.sample(list(questions), count)  # the later draws have fewer of the short, often repeated words


def make_row(letter: str, word: str) -> dict[str, Any]:
    problem = f"How many times does {letter} occur in {'-'.join(word)}? Put the count in \\boxed{{}}."
    tally = [f"{seen} {word[: at + 1].count(letter)}" for at, seen in enumerate(word)]
    return {
        "images": [],
        "problem": problem,
        "solution": str(word.count(letter)),
        "worked_answer": "\n".join([*tally, f"\\boxed{{{word.count(letter)}}}"]),
        "history": [],
        "prompt": json.dumps([{"role": "user", "content": [text_part(problem)]}]),
    }


if __name__ == "__main__":
    run_tool(main)
