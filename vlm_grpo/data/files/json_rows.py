"""JSON and JSON Lines, one row at a time. Arrow's reader would force one type on a column, and `007` is not 7."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, TextIO

import ijson

from vlm_grpo.data.files.text import bounded_lines
from vlm_grpo.data.layouts.golds import WrittenFloat
from vlm_grpo.data.layouts.names import KNOWN_NAMES, QUESTION_NAMES, plain_name
from vlm_grpo.data.limits import MAX_DEPTH, MAX_ROW_BYTES, ROW_TOO_DEEP, ROW_TOO_LARGE
from vlm_grpo.data.rows import RawRow
from vlm_grpo.errors import DataError

NOT_ROWS = ("#", "//", "```")  # comments, and the fence around text pasted from a chat
CHUNK = 2**18
DECODER = json.JSONDecoder(parse_float=WrittenFloat, strict=False)
BACKSLASH_HINT = r"In JSON, write each backslash twice, as in \\frac."

# ijson takes standard JSON only, and respells numbers. A value that it would refuse or change (NaN, 1e3, a string
# with a raw line break or half of a character) passes through it as a string that starts with AS_WRITTEN.
AS_WRITTEN = "\0"
UNUSUAL = re.compile(r'-?(?:\d+[.eE][-+\deE]+|Infinity|NaN)\Z|".*?(?:[\x00-\x1f]|\\u(?:[dD]|0000))')
COMMENT = r"(?:#|//|```)[^\n]*|[/`]+\Z|[\ufeff\x1a]"
TOKEN = re.compile(rf'"(?:[^"\\]++|\\.?)*+"?|[-+.\w]+|[{{[]|[]}}](?:[\s,]|{COMMENT})*+|{COMMENT}', re.DOTALL)


def read_json(file: TextIO, is_named_lines: bool) -> Iterator[RawRow]:
    """The content decides the form, since `.json` files often hold lines and `.jsonl` files an array."""
    lines = (line.strip("\ufeff \t") for line in file.read(4 * CHUNK).split("\n"))
    line = next((line for line in lines if line and not line.startswith(NOT_ROWS)), "")
    file.seek(0)
    is_lines = (line.endswith("}") or is_named_lines) and not (line.startswith("[") or line.endswith(("{", "[")))
    rows = _read_lines(file) if is_lines or not line else map(_as_row, _stream_values(file, line.startswith("[")))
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


def _stream_values(file: TextIO, is_array: bool) -> Iterator[Any]:
    """The array's items, or else the objects. Little more than one of them is held."""
    line, size = 1, 0

    def counted() -> Iterator[bytes]:
        nonlocal line, size
        for piece in _standard_lines(file):
            if (size := size + len(piece)) > MAX_ROW_BYTES:
                raise DataError(f"the value at line {line} {ROW_TOO_LARGE}")
            yield piece.encode()
            line += piece.endswith("\n")

    try:
        for value in ijson.items(ijson.from_iter(counted()), "item" if is_array else "", multiple_values=True):
            size = 0
            yield _as_written(value)
    except (ijson.JSONError, json.JSONDecodeError) as error:
        reason = re.sub(r"^(?:b['\"])?\w+ error: |\.?(?:\n|\\n|: line ).*", "", str(error), flags=re.DOTALL)
        reason = reason.replace("premature EOF", "its brackets or quotes are not closed")
        remedy = BACKSLASH_HINT if "\\" in reason else "Fix it there."
        raise DataError(f"it is not JSON at line {line} ({reason}). {remedy}") from error


def _as_written(value: Any) -> Any:
    if isinstance(value, dict):
        return {_as_written(key): _as_written(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_written, value))
    return DECODER.decode(value[1:]) if isinstance(value, str) and value.startswith(AS_WRITTEN) else value


def _standard_lines(file: TextIO) -> Iterator[str]:
    """The text without comments, and with one comma between rows. A long line comes in several pieces."""
    held, depth = "", 0

    def standard(match: re.Match[str]) -> str:
        nonlocal held, depth
        token, following = match[0], match.string[match.end() : match.end() + 1]
        if more and not following:  # it may go on in the next chunk
            held = token
            return ""
        if token[0] in "[{" and (depth := depth + 1) > MAX_DEPTH:
            raise DataError(f"it {ROW_TOO_DEEP}")
        if token[0] in "]}":
            depth -= 1
            return token[0] + "," * (depth > 0 and following not in ("", "]", "}")) + "\n" * token.count("\n")
        if UNUSUAL.match(token):
            return json.dumps(AS_WRITTEN + token) + "\n" * token.count("\n")
        return "" if token[0] in "#/`\ufeff\x1a" else token

    while text := held + (more := file.read(max(CHUNK, min(len(held), MAX_ROW_BYTES - len(held))))):
        if len(held) > MAX_ROW_BYTES:
            raise DataError(f"a value {ROW_TOO_LARGE}")
        held = ""
        yield from re.findall(r".*\n|.+", TOKEN.sub(standard, text))
