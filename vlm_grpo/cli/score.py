"""`vlm-grpo score`: grade a file of completions."""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.rewards.calling import call_rewards
from vlm_grpo.rewards.functions import AnswerReward
from vlm_grpo.rewards.registry import REWARDS, resolve_reward

Rows = dict[int, dict[str, Any]]  # by line number


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vlm-grpo score",
        description="Grade JSON Lines rows that have `completion`, `solution` and any other columns. Prints "
        '{"id": ..., "reward": number or null} for each row, in order, and a summary on standard error.',
    )
    parser.add_argument("file", metavar="FILE", help="a JSON Lines file, or - for standard input")
    parser.add_argument(
        "--reward", required=True, metavar="NAME", help=f"{', '.join(REWARDS)}, file.py:function or module:function"
    )
    args = parser.parse_args(argv)
    if (reward := resolve_reward(args.reward)) is None:
        raise ConfigError(f"{args.reward!r} looks like a reward model, and `score` runs functions only. See --help.")
    rows = _read_rows(args.file)
    if isinstance(reward, AnswerReward) and not any("solution" in row for row in rows.values()):
        raise DataError(f"No row of {args.file} has `solution`. The first has: {', '.join(next(iter(rows.values())))}.")
    rewards, metrics, graders = _score(args.reward, reward, rows, args.file)
    try:
        for at, (row, value) in enumerate(zip(rows.values(), rewards, strict=True)):
            print(json.dumps({"id": row.get("id", at), "reward": value}))
        sys.stdout.flush()
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    print(_summary(args.reward, rewards, metrics, graders), file=sys.stderr)
    return 0


def _read_rows(file: str) -> Rows:
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise DataError(f"Line {line} of {file} is not UTF-8. Save the file as UTF-8.") from error
    # Not splitlines(): it also splits at characters that JSON allows inside a string.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    rows = {at: _read_row(line, f"Line {at} of {file}") for at, line in enumerate(lines, 1) if line.strip()}
    if not rows:
        raise DataError(f"{file} has no rows.")
    return rows


def _read_row(line: str, origin: str) -> dict[str, Any]:
    try:
        row = json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{origin} is not JSON ({getattr(error, 'msg', error)}). Write one object a line.") from error
    if not isinstance(row, dict):
        raise DataError(f"{origin} is not a JSON object. Write one object a line.")
    if "completion" not in row:
        raise DataError(f"{origin} has no `completion`. It has: {', '.join(row) or 'nothing'}.")
    completion = row["completion"]
    turns = completion if isinstance(completion, list) else [completion] if isinstance(completion, dict) else []
    if not all(isinstance(turn, dict) and "content" in turn for turn in turns):
        raise DataError(f"{origin}: `completion` must be one text, or a list of messages. Give each completion a row.")
    return row


def _score(
    name: str, reward: Callable[..., Any], rows: Rows, file: str
) -> tuple[list[float | None], dict[str, float], list[str]]:
    plurals = {"prompt": "prompts", "completion": "completions"}
    keys = dict.fromkeys(["prompt", "completion_ids", *(key for row in rows.values() for key in row)])
    columns = {
        plurals.get(key, key): [row.get(key) for row in rows.values()] for key in keys if key not in plurals.values()
    }
    metrics: dict[str, float] = {}
    extras: dict[str, list[Any]] = {}
    shared = {"trainer_state": None, "log_metric": metrics.__setitem__, "log_extra": extras.__setitem__}
    rewards = call_rewards({name: reward}, columns, shared, [f"Line {at} of {file}" for at in rows])[name]
    return rewards, metrics, extras.get("grader", [])


def _summary(name: str, rewards: list[float | None], metrics: dict[str, float], graders: list[str]) -> str:
    graded = [value for value in rewards if value is not None]
    mean = f"{sum(graded) / len(graded):.4f}" if graded else "none"
    lines = [f"{name}: {len(rewards)} rows, mean {mean}, {len(rewards) - len(graded)} not graded"]
    if counts := {key.rpartition("/")[2]: value for key, value in metrics.items() if "/share_" not in key}:
        lines.append(", ".join(f"{key.replace('_', ' ')}: {value}".removesuffix(".0") for key, value in counts.items()))
    if graders:
        lines.append("graded by: " + ", ".join(f"{grader} {count}" for grader, count in Counter(graders).most_common()))
    return "\n".join(lines)
