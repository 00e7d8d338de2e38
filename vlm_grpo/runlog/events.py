"""The lines of `run.jsonl`, and how to read them."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from vlm_grpo.errors import DataError
from vlm_grpo.runlog.files import check_version, encode

LOG_NAME = "run.jsonl"
VERSION = 2
HEADER = encode({"kind": "header", "format": "vlm-grpo run log", "version": VERSION}) + b"\n"

Kind = Literal["start", "metrics", "validation", "rows", "verdict", "warning", "end"]


@dataclass(frozen=True)
class Event:
    kind: Kind
    step: int
    time: float  # seconds since 1970
    data: dict[str, Any]

    def line(self) -> bytes:
        return encode(vars(self)) + b"\n"


def has_run(folder: str | Path) -> bool:
    """Whether a run has started in this folder."""
    return (Path(folder) / LOG_NAME).is_file()


def read_events(folder: str | Path) -> list[Event]:
    """Every whole line of a run's log. One that a crash or a full disk tore, or that is being written, is left out."""
    path = Path(folder) / LOG_NAME
    try:
        header, *lines = path.read_bytes().split(b"\n")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Give the --output_dir of a run.") from error
    check_version(_parse(header).get("version"), VERSION, path)
    records = [_parse(line) for line in lines]
    return [
        Event(record["kind"], record["step"], record["time"], record["data"])
        for record in records
        if record.keys() >= {"kind", "step", "time", "data"}
    ]


def validation_scores(keys: Collection[str]) -> dict[str, str]:
    """The key that sums up each validation set, and what to call it."""
    for pattern in ("eval_([^/]+)/mean", "eval_(mean)", "eval_((?:.+_)?loss)"):  # named sets, a lone set, supervised
        if found := {key: match[1] for key in keys if (match := re.fullmatch(pattern, key))}:
            return found
    return {}


def validated_rows(events: Iterable[Event], name: str) -> dict[int, list[list[Any] | None]]:
    """By step, the outcome of each row of a validation set. An empty list says that earlier ones do not compare."""
    by_step: dict[int, list[list[Any] | None]] = {}
    for event in events:
        if event.kind == "rows" and event.data["set"] == name:
            by_step = by_step | {event.step: event.data["rows"]} if event.data["rows"] else {}
    return by_step


def _parse(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}
