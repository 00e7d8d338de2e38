"""Which metrics get a chart, in what order, and their points."""

import math
import re
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from vlm_grpo.report.runs import LoggedRun
from vlm_grpo.runlog.events import validation_scores
from vlm_grpo.runlog.health import Series
from vlm_grpo.runlog.samples import Record

MAX_POINTS = 5000
NOT_CHARTED = re.compile("epoch|split/.*")  # one follows the step, and the others are constants
LEARNING = {  # patterns, and their titles
    "reward": "Training reward",
    "rewards/(.+)/mean": r"Training reward: \1",
    "tasks/([^/]+)/(reward|accuracy)": r"Training \2: task \1",
    "teacher/kl": "KL from the teacher",
    "perception/kl": "KL from the masked images",
}
DIAGNOSTICS = {
    "kl": "KL from the reference",
    "completions/mean_length": "Length in tokens",
    "entropy": "Entropy",
    "rollout/logp_gap": "Engine–trainer log-prob gap",
    "completions/clipped_ratio": "Share cut off",
    "frac_reward_zero_std": "Groups with equal rewards",
    "grad_norm": "Gradient norm",
    "perf/trainer_wait_share": "Share of time the trainer waits",
    "perf/engine_wait_share": "Share of time the engine waits",
    "rollout/version_lag": "Rollouts' age in steps",
}
TOOLS = {
    "tools/call_frequency": "Tool calls per episode",
    "tools/failure_frequency": "Share of tool calls that fail",
    "tools/use_rate": "Episodes that use a tool",
    "tools/images_per_episode": "Tool images per episode",
    "tools/limit_rate": "Episodes that reach a limit",
}


class Chart(NamedTuple):
    key: str
    title: str
    main: bool  # the others are folded away


def charts(runs: list[LoggedRun]) -> list[Chart]:
    keys = sorted({key for run in runs for key in run.series if not NOT_CHARTED.fullmatch(key)})
    main = {} if {"reward", "teacher/kl"} & set(keys) else {"loss": "Training loss"}
    for pattern, title in LEARNING.items():
        main |= {key: match.expand(title) for key in keys if (match := re.fullmatch(pattern, key))}
    main |= {key: title for run in runs for key, title in validation_titles(run).items()}
    titles = {key: TOOLS.get(key, key) for key in [*TOOLS, *keys] if re.fullmatch("tools/[^/]+", key)} | DIAGNOSTICS
    flat = {key for key in keys if _is_flat([run.series[key] for run in runs if key in run.series])}
    main |= {key: title for key, title in titles.items() if key not in flat}
    ordered = [key for key in main if key in keys] + sorted(set(keys) - set(main), key=lambda key: (key in flat, key))
    return [Chart(key, (titles | main).get(key, key), key in main) for key in ordered]


def _is_flat(lines: list[Series]) -> bool:
    return len({value for line in lines for value in line.values}) == 1 and any(line.values[1:] for line in lines)


def validation_titles(run: LoggedRun) -> dict[str, str]:
    """By the key that sums up each validation set."""
    titles = {}
    for key, name in validation_scores(run.series).items():
        if key.endswith("loss"):
            titles[key] = f"Validation loss: {name.removesuffix('loss').removesuffix('_')}".removesuffix(": ")
        else:
            titles[key] = "Validation accuracy" if key == "eval_mean" else f"Validation accuracy: {name}"
    return titles


def lines(runs: list[LoggedRun], key: str) -> Iterator[Record]:
    """Past MAX_POINTS, neighbouring points are averaged, so the page's size has a limit at any length of run."""
    for place, run in enumerate(runs):
        if key in run.series:
            steps, values = run.series[key]
            width = math.ceil(len(steps) / MAX_POINTS)
            parts = [slice(start, start + width) for start in range(0, len(steps), width)]
            means = [float(f"{fmean(values[part]):.4g}") for part in parts]
            yield {"run": place, "steps": [steps[part][-1] for part in parts], "values": means, "averaged": width}
