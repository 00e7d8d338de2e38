"""Prepare TRANCE from Reason-RFT's JSON (`image` with two paths, `problem`, `solution`, and perhaps `cot`).

python data_tools/trance.py --dataset_name trance.json --image_root images --output_dir data/trance

train.parquet is for GRPO, and sft.parquet, a sample of it with worked answers, for the supervised stage.
"""

import random
import sys

from datasets import Dataset
from prepare import load_splits, run_tool, tool_parser, whole_number, write_splits

from vlm_grpo.data.layouts.chat import MARKER
from vlm_grpo.data.rows import ORIGIN, refuse_faults
from vlm_grpo.data.screening import drop_rows
from vlm_grpo.rewards.graders.trance import read_calls

RULES = """The first image shows a scene, and the second shows it after one to four changes. Find the changes.
The first scene's objects are listed as (object_id, shape, size, color, material).
Write each change as function(object_id, value), with commas between them. The functions and their values:
change_size: small, medium, large
change_color: yellow, gray, cyan, blue, brown, green, red, purple
change_material: glass, metal, rubber
change_shape: cube, sphere, cylinder
change_position: front, behind, left, right, front_left, front_right, behind_left, behind_right

"""


def main(argv: list[str]) -> None:
    parser = tool_parser(__doc__, validation_size=0.01)
    parser.add_argument("--sft_size", type=whole_number(1), default=1600, help="Rows in sft.parquet (default: 1600).")
    args = parser.parse_args(argv)
    splits = {name: keep_trance_rows(rows, args.skip_bad_rows) for name, rows in load_splits(args).items()}
    splits["sft"] = sample_worked_rows(splits["train"], args.sft_size, args.seed)
    write_splits(splits, args.output_dir, args.max_pixels, changed_columns)


def keep_trance_rows(rows: Dataset, skip_bad_rows: bool) -> Dataset:
    faults = {}
    for index, row in enumerate(rows):
        if len(row["images"]) != 2:
            faults[index] = f"{row[ORIGIN]}: it has {len(row['images'])} images. Give the scene before and after."
        elif not read_calls(row["solution"] or ""):
            faults[index] = f"{row[ORIGIN]}: the gold {row['solution']!r:.80} holds no call like change_size(0, large)."
    if not skip_bad_rows:
        refuse_faults(faults, len(rows))
    return drop_rows(rows, faults)


def sample_worked_rows(rows: Dataset, size: int, seed: int) -> Dataset:
    worked = [index for index, text in enumerate(rows["worked_answer"]) if "<think>" in (text or "")]
    if not worked:
        print("No row has reasoning in `cot`, so the worked answers only restate the golds.", file=sys.stderr)
    pool = worked or range(len(rows))
    return rows.select(sorted(random.Random(seed).sample(pool, min(size, len(pool)))), keep_in_memory=True)


def changed_columns(rows: Dataset) -> dict[str, list]:
    answers = zip(rows["worked_answer"], rows["solution"], strict=True)
    return {
        "problem": [with_rules(problem) for problem in rows["problem"]],
        "worked_answer": [worked if "<think>" in (worked or "") else restate(gold) for worked, gold in answers],
        "grader": ["trance"] * len(rows),
    }


def with_rules(problem: str) -> str:
    """Reason-RFT's `problem` lists the objects alone; its trainer adds the rules."""
    return problem if "change_position" in problem else RULES + problem.replace(MARKER, "").strip()


def restate(gold: str) -> str:
    calls = read_calls(gold)
    assert calls
    steps = [
        f"Object {c.target}: the {c.function.removeprefix('change_')} changes to {c.value}." for c in sorted(set(calls))
    ]
    return f"<think>{' '.join(steps)}</think><answer>{gold}</answer>"


if __name__ == "__main__":
    run_tool(main)
