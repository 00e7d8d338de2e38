"""Model-labelled cases, one file a reward.

`=` gives a gold, `?` the options, `>` the question, and `+`, `-` and `~` answers that score 1, 0 and None, with `¦`
between them. `⏎` is a line break. An answer goes into think and answer tags, unless it starts with `!`: then it is the
whole completion. `!!` is the same after a prompt that ends with `<think>`.
"""

from pathlib import Path

NAMES = ["math", "count", "choice", "text", "accuracy", "format"]


def load_cases(reward):
    cases, gold, choices, problem = [], "", None, None
    for line in (Path(__file__).parent / f"{reward}.txt").read_text(encoding="utf-8").splitlines():
        mark, entries = line[:1], [entry.strip().replace("⏎", "\n") for entry in line[1:].split("¦")]
        if mark == "=":
            gold, choices, problem = entries[0], None, None
        elif mark == "?":
            choices = entries
        elif mark == ">":
            problem = entries[0]
        elif mark:
            shared = {
                "reward": reward,
                "solution": gold,
                "choices": choices,
                "problem": problem,
                "expected": {"+": 1, "-": 0, "~": None}[mark],
            }
            cases += [shared | _completion(entry) for entry in entries]
    return cases


def _completion(entry):
    if entry.startswith("!"):
        return {"completion": entry.lstrip("!"), "prompt": "Solve it.\n<think>\n" if entry.startswith("!!") else None}
    return {"completion": f"<think>Let me look at the picture.</think>\n<answer>{entry}</answer>", "prompt": None}
