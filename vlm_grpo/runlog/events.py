"""The lines of `run.jsonl`, and how to read them. Like the samples, they are versioned, strict JSON."""

import json
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from vlm_grpo.errors import DataError, check_version

LOG_NAME = "run.jsonl"
VERSION = 2
HEADER = {"kind": "header", "format": "vlm-grpo run log", "version": VERSION}

Kind = Literal["start", "metrics", "validation", "rows", "verdict", "warning", "end"]


@dataclass(frozen=True)
class Event:
    kind: Kind
    step: int
    time: float  # seconds since 1970
    data: dict[str, Any]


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
    names = ("kind", "step", "time", "data")
    return [Event(*(record[name] for name in names)) for record in map(_parse, lines) if record.keys() >= set(names)]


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


def finite(number: float | None) -> float | None:
    """JSON has no NaN or infinity, so they are stored as null."""
    return None if number is None or not math.isfinite(number) else float(number)


def encode(record: object) -> bytes:
    # A lone surrogate, which a data set can hold, has no UTF-8 form.
    return json.dumps(record, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode(errors="replace")


def _parse(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}
