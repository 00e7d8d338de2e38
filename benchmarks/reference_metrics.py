"""Does a reward give the same scores as its benchmark's own code?

python -m benchmarks.reference_metrics predictions.jsonl --reward anls --reference their_code.py:score

Each row has `prediction` and `answers`, a list. The reference is a function of those two, which returns one score.
"""

import argparse
import json
from statistics import fmean

from vlm_grpo.data.files.formats import read_file
from vlm_grpo.rewards import resolve_reward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--reward", required=True, type=resolve_reward)
    parser.add_argument("--reference", required=True, type=resolve_reward, metavar="FILE.py:FUNCTION")
    args = parser.parse_args()
    rows = [(raw.values["prediction"], raw.values["answers"]) for raw in read_file(args.file)]
    ours = args.reward([f"<answer>{text}</answer>" for text, _ in rows], answers=[answers for _, answers in rows])
    theirs = [float(args.reference(*row)) for row in rows]
    different = [
        each for each in zip(rows, ours, theirs, strict=True) if each[1] is None or abs(each[1] - each[2]) > 1e-9
    ]
    for (text, answers), our, their in different:
        print(json.dumps({"prediction": text, "answers": list(dict.fromkeys(answers)), "ours": our, "theirs": their}))
    mean = fmean(value or 0 for value in ours)
    print(f"{len(rows):,} rows, {len(different)} differ. Mean: ours {mean:.4f}, the reference's {fmean(theirs):.4f}.")


if __name__ == "__main__":
    main()
