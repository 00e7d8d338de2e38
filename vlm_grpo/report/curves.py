"""A run's log, arranged for the page: which metrics get a chart, in what order, and their points."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from vlm_grpo.errors import DataError
from vlm_grpo.runlog.events import LOG_NAME, Event, has_run, read_events, validation_scores
from vlm_grpo.runlog.health import History, Series
from vlm_grpo.runlog.samples import Record
from vlm_grpo.runlog.store import read_snapshots

COLOURS = ("#1f63c6", "#d55e00", "#00876c", "#9b4dca", "#b08900", "#c2407e", "#2b9fd1", "#555555")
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


@dataclass(frozen=True)
class LoggedRun:
    name: str
    colour: str
    events: list[Event]
    series: dict[str, Series]  # by metric; a value that was not finite is left out
    snapshots: list[Record]

    def of_kind(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.kind == kind]

    @property
    def start(self) -> Record:
        """What the latest start or resume recorded: `max_steps`, `config` and `versions`."""
        starts = self.of_kind("start")
        return starts[-1].data if starts else {"max_steps": 0, "config": {}, "versions": {}}

    @property
    def step(self) -> int:
        return max((event.step for event in self.events), default=0)


def load_runs(folders: list[Path]) -> list[LoggedRun]:
    runs = []
    for folder, name, colour in zip(folders, _names(folders), cycle(COLOURS)):
        _require_run(folder)
        events, history = read_events(folder), History()
        for event in events:
            if event.kind in ("metrics", "validation"):
                history.add(event.step, event.data)
        runs.append(LoggedRun(name, colour, events, history.series, read_snapshots(folder)))
    return runs


def _require_run(folder: Path) -> None:
    if has_run(folder):
        return
    nearby = [str(other) for other in [folder.parent, *sorted(folder.glob("*"))] if has_run(other)]
    hint = f"Did you mean {' or '.join(nearby[:3])}?" if nearby else "Give the --output_dir of a run that has started."
    fault = f"has no {LOG_NAME}" if folder.is_dir() else "is not a folder"
    raise DataError(f"{folder} {fault}. {hint}")


def _names(folders: list[Path]) -> list[str]:
    """The folders' own names, or as much of their paths as tells them apart."""
    names = [folder.name for folder in folders]
    if len(set(names)) == len(names):
        return names
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [str(folder.relative_to(shared)) for folder in folders]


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
