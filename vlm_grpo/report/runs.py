"""A run's log, arranged for the page."""

import os
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from vlm_grpo.errors import DataError
from vlm_grpo.runlog.events import LOG_NAME, Event, has_run, read_events
from vlm_grpo.runlog.health import History, Series
from vlm_grpo.runlog.samples import Record
from vlm_grpo.runlog.store import read_snapshots

COLOURS = ("#1f63c6", "#d55e00", "#00876c", "#9b4dca", "#b08900", "#c2407e", "#2b9fd1", "#555555")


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
