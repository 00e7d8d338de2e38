"""A run's log, arranged for the page."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_grpo.errors import DataError
from vlm_grpo.runlog.events import LOG_NAME, Event, has_run, read_events
from vlm_grpo.runlog.store import Snapshot, read_snapshots

COLOURS = ("#1f63c6", "#d55e00", "#00876c", "#9b4dca", "#b08900", "#c2407e", "#2b9fd1", "#555555")


@dataclass
class Series:
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class LoggedRun:
    name: str
    colour: str
    events: list[Event]
    series: dict[str, Series]  # by metric; a value that was not finite is left out
    snapshots: list[Snapshot]

    def of_kind(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event.kind in kinds]

    @property
    def start(self) -> dict[str, Any]:
        """What the latest start or resume recorded: `max_steps`, `config` and `versions`."""
        starts = self.of_kind("start")
        return starts[-1].data if starts else {"max_steps": 0, "config": {}, "versions": {}}

    @property
    def step(self) -> int:
        return max((event.step for event in self.events), default=0)


def load_runs(folders: list[Path]) -> list[LoggedRun]:
    for folder in folders:
        _require_run(folder)
    return [
        _load_run(folder, name, COLOURS[index % len(COLOURS)])
        for index, (folder, name) in enumerate(zip(folders, _names(folders), strict=True))
    ]


def _load_run(folder: Path, name: str, colour: str) -> LoggedRun:
    run = LoggedRun(name, colour, read_events(folder), {}, read_snapshots(folder))
    for event in run.of_kind("metrics", "validation"):
        for key, value in event.data.items():
            if value is not None:
                series = run.series.setdefault(key, Series())
                series.steps.append(event.step)
                series.values.append(value)
    return run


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
