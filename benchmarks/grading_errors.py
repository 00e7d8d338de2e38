"""Our grading errors beside the usual recipe's: `python -m benchmarks.grading_errors [CASES.jsonl ...]`.

A row has `reward`, `completion`, `solution` and `expected`. With no file, it takes the cases of the test suite.
"""

import argparse
import json
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.grading_baseline import usual_accuracy, usual_format
from vlm_grpo.rewards.registry import REWARDS

Case = dict[str, Any]


def errors(cases: list[Case], rewards: list[float | None]) -> str:
    """False positives, then false negatives. Cases with an unreadable gold count in neither."""
    pairs = list(zip((case["expected"] for case in cases), rewards, strict=True))
    accepts = sum(expected == 0 and bool(reward) for expected, reward in pairs)
    rejects = sum(expected == 1 and reward != 1 for expected, reward in pairs)
    return f"{accepts} | {rejects}"


def report(source: str, all_cases: list[Case]) -> None:
    for name in sorted({case["reward"] for case in all_cases}):
        cases = [case for case in all_cases if case["reward"] == name]
        columns = {key: [case.get(key) for case in cases] for key in ("solution", "choices", "problem", "prompt")}
        ours = REWARDS[name]([case["completion"] for case in cases], **columns)
        usual: list[float | None] = [
            usual_format(case["completion"])
            if name == "format"
            else usual_accuracy(case["completion"], case["solution"])
            for case in cases
        ]
        wrong, right = (sum(case["expected"] == label for case in cases) for label in (0, 1))
        print(f"| {source} | `{name}` | {wrong} | {right} | {errors(cases, ours)} | {errors(cases, usual)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    files = parser.parse_args().files
    errors_of = " | ".join(f"false {kind}: {who}" for who in ("ours", "usual") for kind in ("positives", "negatives"))
    print(f"| cases | reward | wrong answers | right answers | {errors_of} |")
    print("|---" * 8 + "|")
    for file in files:
        report(file.stem, [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()])
    if not files:
        cases = import_module("tests.rewards.graders.cases")
        report("test suite", [case for name in cases.NAMES for case in cases.load_cases(name)])


if __name__ == "__main__":
    main()
