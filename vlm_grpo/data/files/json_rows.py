"""JSON and JSON Lines, one row at a time. Arrow's reader would force one type on a column, and `007` is not 7."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, TextIO

from vlm_grpo.data.files.json_stream import BACKSLASH_HINT, CHUNK, DECODER, stream_values
from vlm_grpo.data.files.text import bounded_lines
from vlm_grpo.data.layouts.names import KNOWN_NAMES, QUESTION_NAMES, plain_name
from vlm_grpo.data.limits import MAX_DEPTH, ROW_TOO_DEEP
from vlm_grpo.data.rows import RawRow

NOT_ROWS = ("#", "//", "```")  # comments, and the fence around text pasted from a chat


def read_json(file: TextIO, is_named_lines: bool) -> Iterator[RawRow]:
    """The content decides the form, since `.json` files often hold lines and `.jsonl` files an array."""
    lines = (line.strip("\ufeff \t") for line in file.read(4 * CHUNK).split("\n"))
    line = next((line for line in lines if line and not line.startswith(NOT_ROWS)), "")
    file.seek(0)
    is_lines = (line.endswith("}") or is_named_lines) and not (line.startswith("[") or line.endswith(("{", "[")))
    rows = _read_lines(file) if is_lines or not line else map(_as_row, stream_values(file, line.startswith("[")))
    first = list(islice(rows, 2))
    yield from _unwrap(first[0]) if len(first) == 1 else first
    yield from rows


def _read_lines(file: TextIO) -> Iterator[RawRow]:
    for number, line in enumerate(bounded_lines(file), 1):
        if not (line := line.strip().removesuffix(",")) or line.startswith(NOT_ROWS):
            continue
        try:
            yield _as_row(DECODER.decode(line), number)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            remedy = BACKSLASH_HINT if "escape" in str(reason) else "Fix it, or delete it."
            yield RawRow({}, number, f"the line is not JSON ({reason}). {remedy}")


def _as_row(value: Any, line: int | None = None) -> RawRow:
    if _is_deeper(value, MAX_DEPTH):
        return RawRow({}, line, f"it {ROW_TOO_DEEP}")
    if isinstance(value, dict):
        return RawRow(value, line)
    return RawRow({}, line, f"it is {value!r:.60}, not an object with named columns. Fix it, or delete it.")


def _is_deeper(value: Any, most: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return most < 0 or any(_is_deeper(item, most - 1) for item in items if isinstance(item, dict | list))


def _unwrap(only: RawRow) -> list[RawRow]:
    """A file that is one object may hold its rows under a key, by id, or by column."""
    cells = list(only.values.values())
    asked = [cell for name, cell in only.values.items() if plain_name(name) in QUESTION_NAMES]
    if cells and not asked and all(isinstance(cell, dict) for cell in cells):
        return [RawRow({"id": key} | cell) for key, cell in only.values.items()]
    tables = [cell for cell in cells if isinstance(cell, list) and cell and _is_row(cell[0])]
    if len(tables) == 1 and not asked:
        return [_as_row(value) for value in tables[0]]
    if asked and all(isinstance(cell, dict) and cell.keys() == asked[0].keys() for cell in (*asked, *cells)):
        return [RawRow({name: cell[key] for name, cell in only.values.items()}) for key in asked[0]]  # pandas' default
    if asked and all(isinstance(cell, list) and len(cell) == len(asked[0]) for cell in (*asked, *cells)):
        by_column = [RawRow(dict(zip(only.values, values, strict=True))) for values in zip(*cells, strict=True)]
        return [only] if any(isinstance(item, dict) for item in asked[0]) else by_column
    return [only]


def _is_row(value: Any) -> bool:
    return isinstance(value, dict) and any(plain_name(name) in KNOWN_NAMES for name in value)
