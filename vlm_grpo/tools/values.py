"""Bounds on what the model gives a tool, and on what a tool gives back."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

from vlm_grpo.data.limits import MAX_DEPTH

MAX_BITS = 2000  # of an integer; `torch.load` cannot read a checkpoint that holds a much longer one


def walk(value: object, depth: int = MAX_DEPTH) -> Iterator[object]:
    """The value, and all that is inside it."""
    if depth < 0:
        raise OverflowError(f"is nested over {MAX_DEPTH} deep")
    yield value
    value = getattr(value, "__dict__", ()) if is_dataclass(type(value)) else value
    if isinstance(value, dict | list | tuple | set | deque):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from walk(item, depth - 1)


def plain(value: object, allow_nan: bool = True) -> Any:
    """A copy that a checkpoint can hold."""
    if any(isinstance(item, int) and item.bit_length() > MAX_BITS for item in walk(value)):
        raise OverflowError("holds too long a number")
    return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=allow_nan).encode(errors="replace"))
