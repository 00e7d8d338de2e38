"""A row before and after its layout is known, and the columns in which the second is stored."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vlm_grpo.errors import DataError
from vlm_grpo.records import Message
from vlm_grpo.terminal import printable

ImageRef = dict[str, Any]
"""An image that is not decoded yet, as `datasets` stores one: `bytes` or `path`."""

VideoRef = dict[str, Any]
"""A video that is not decoded yet: a file's `bytes` or `path`, or `frames` as ImageRefs, with their `fps` if known."""

Faults = dict[int, str]
"""A whole message for each bad row, by its position."""

SHOWN = 20  # of them
Item = TypeVar("Item")
BATCH_BYTES = 8 * 2**20
ORIGIN = "_origin"
CANONICAL = ("images", "problem", "solution", "worked_answer", "history", "prompt")
OPTIONAL = ("videos", "tool_turns", "tool_images")  # stored only if some row has them


class LayoutError(DataError):
    """The columns cannot be told apart. That is the file's fault, so skipping a row does not help."""


def is_canonical(columns: Iterable[str]) -> bool:
    return set(columns).issuperset(CANONICAL)


@dataclass(frozen=True)
class RawRow:
    """A record as a file holds it."""

    values: dict[str, Any]
    line: int | None = None
    fault: str | None = None  # why it could not be parsed


@dataclass
class Row:
    """A row in the one layout that all others are read into."""

    images: list[Any] = field(default_factory=list)  # ImageRefs; Pillow images in a data set held in memory
    problem: str = ""  # with its <image> markers
    solution: str | None = None
    worked_answer: str | None = None  # where the data holds more than the bare gold
    history: list[dict[str, str]] = field(default_factory=list)  # the turns before the question, with markers
    prompt: list[Message] | str | None = None  # the row's own whole prompt, which takes the place of both
    extras: dict[str, Any] = field(default_factory=dict)
    videos: list[Any] = field(default_factory=list)  # VideoRefs
    tool_turns: list[Message] = field(default_factory=list)  # what followed the question, if a tool was called
    tool_images: list[Any] = field(default_factory=list)  # one per image part of those

    @classmethod
    def from_columns(cls, values: dict[str, Any]) -> "Row":
        optional = {name: values[name] for name in OPTIONAL if values.get(name)}
        if values["images"] and isinstance(values.get("videos"), str):  # it says where the images were taken from
            optional.pop("videos", None)
        own = (*CANONICAL, *optional, ORIGIN)
        return cls(
            images=values["images"] or [],
            problem=values["problem"] or "",
            solution=values["solution"],
            worked_answer=values["worked_answer"],
            history=values["history"] or [],
            prompt=values["prompt"],
            extras={name: value for name, value in values.items() if name not in own},
            **optional,
        )

    def stored(self) -> dict[str, Any]:
        """The canonical columns, as Arrow takes them."""
        values = {name: getattr(self, name) for name in CANONICAL} | {it: getattr(self, it) or None for it in OPTIONAL}
        written = (name for name in ("prompt", "tool_turns") if values[name] is not None)
        return values | {name: json.dumps(values[name], default=str) for name in written}

    def files(self) -> list[ImageRef]:
        """Every image, frame and video file that is not a Pillow image."""
        videos = (ref for video in self.videos for ref in video["frames"] or [video])
        return [ref for ref in (*self.images, *self.tool_images, *videos) if isinstance(ref, dict)]


def batches(items: Iterable[Item], weigh: Callable[[Item], int], most: int) -> Iterator[list[Item]]:
    """Each has `most` items, or as many as it takes to pass `BATCH_BYTES`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += weigh(item)
        if len(batch) == most or size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@contextmanager
def blamed_on(origin: str) -> Iterator[None]:
    """Put the name of the row, or of the file, before what is wrong with it."""
    try:
        yield
    except DataError as error:
        raise type(error)(f"{origin}: {error}") from error


def refuse_faults(faults: Faults, rows: int) -> None:
    if faults:
        raise DataError(
            f"{len(faults):,} of {rows:,} rows cannot be used:\n{list_faults(faults, SHOWN)}\n"
            "Fix them (`vlm-grpo check` lists every fault), or drop them with --skip_bad_rows."
        )


def list_faults(faults: Faults, most: int | None = None) -> str:
    lines = [f"  {printable(faults[index])}" for index in sorted(faults)[:most]]
    return "\n".join(lines + [f"  ... and {len(faults) - len(lines):,} more"] * (len(lines) < len(faults)))
