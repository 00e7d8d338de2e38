"""`accuracy` beside other graders on labelled answers: `python -m benchmarks.grading_answers ANSWERS.jsonl`.

A row has `completion`, `solution` and `expected` (0 or 1), and may have `choices`, `problem` and `hard`. mathruler is
included if it is installed. Neither it nor math-verify takes options, so on a row with options they score 1 if they
match the right option's letter or its text.
"""

import argparse
import json
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any

from benchmarks.grading_baseline import answer_block, usual_accuracy
from vlm_grpo.rewards import accuracy_reward

Case = dict[str, Any]


def mathruler_accuracy(completion: str, gold: str) -> float:
    mathruler, answer = import_module("mathruler.grader"), answer_block(completion)
    return float(
        mathruler.grade_answer(mathruler.extract_boxed_content(answer) if "\\boxed{" in answer else answer, gold)
    )


def golds(case: Case) -> list[str]:
    gold, options = str(case["solution"]), dict(zip(LETTERS, case.get("choices") or (), strict=False))
    if gold in options:
        return [gold, options[gold]]
    return [gold, *(letter for letter, text in options.items() if text == gold)]


def report(name: str, cases: list[Case], rewards: list[float | None]) -> None:
    for hard in sorted({bool(case.get("hard")) for case in cases}):
        pairs = [
            (case["expected"], reward == 1)
            for case, reward in zip(cases, rewards, strict=True)
            if bool(case.get("hard")) == hard
        ]
        false_positives, false_negatives = pairs.count((0, True)), pairs.count((1, False))
        right = 1 - (false_positives + false_negatives) / len(pairs)
        kind = "hard" if hard else "uniform"
        print(f"| {name} | {kind}, {len(pairs)} | {right:.1%} | {false_positives} | {false_negatives} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    cases = [json.loads(line) for line in parser.parse_args().file.read_bytes().splitlines() if line.strip()]
    print("| grader | rows | graded right | false positives | false negatives |\n" + "|---" * 5 + "|")
    columns = {key: [case.get(key) for case in cases] for key in ("solution", "choices", "problem")}
    report("`accuracy`", cases, accuracy_reward([case["completion"] for case in cases], **columns))
    others: dict[str, Callable[[str, str], float]] = {"math-verify": usual_accuracy}
    if find_spec("mathruler"):
        others["mathruler"] = mathruler_accuracy
    for name, grade in others.items():
        report(name, cases, [max(grade(case["completion"], gold) for gold in golds(case)) for case in cases])


if __name__ == "__main__":
    main()
