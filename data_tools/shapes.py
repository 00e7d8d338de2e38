"""Draw shapes, an image task: how many coloured shapes, from one to four, does a picture hold?

python data_tools/shapes.py --output_dir data/shapes

Each row has an image file, a gold for the `count` reward, and a worked answer for supervised training.
"""

import argparse
from pathlib import Path

from prepare import run_tool, whole_number

from vlm_grpo.data.store.parquet import new_output
from vlm_grpo.demo.shapes import write_split


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output_dir", type=Path, required=True, help="A new folder, for train.jsonl, validation.jsonl and images/.")
    add("--train_size", type=whole_number(1), default=2000, help="Rows to train on (default: 2000).")
    add("--validation_size", type=whole_number(1), default=200, help="Rows to hold out (default: 200).")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    sizes = {"train": args.train_size, "validation": args.validation_size}
    with new_output(args.output_dir) as folder:
        for split, rows in sizes.items():
            write_split(folder, split, rows, args.seed)
    for split, rows in sizes.items():
        print(f"{args.output_dir / split}.jsonl: {rows:,} rows")


if __name__ == "__main__":
    run_tool(main)
