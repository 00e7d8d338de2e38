"""A JSON array, or objects that follow one another, streamed with ijson."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import ijson

from vlm_grpo.data.layouts.golds import WrittenFloat
from vlm_grpo.data.limits import MAX_DEPTH, MAX_ROW_BYTES, ROW_TOO_DEEP, ROW_TOO_LARGE
from vlm_grpo.errors import DataError

CHUNK = 2**18
DECODER = json.JSONDecoder(parse_float=WrittenFloat.parse, strict=False)
BACKSLASH_HINT = r"In JSON, write each backslash twice, as in \\frac."

# ijson takes standard JSON only, and respells numbers. A value that it would refuse or change (NaN, 1e3, a string
# with a raw line break or half of a character) passes through it as a string that starts with AS_WRITTEN.
AS_WRITTEN = "\0"
UNUSUAL = re.compile(r'-?(?:\d+[.eE][-+\deE]+|Infinity|NaN)\Z|".*?(?:[\x00-\x1f]|\\u(?:[dD]|0000))')
COMMENT = r"(?:#|//|```)[^\n]*|[/`]+\Z|[\ufeff\x1a]"
TOKEN = re.compile(rf'"(?:[^"\\]++|\\.?)*+"?|[-+.\w]+|[{{[]|[]}}](?:[\s,]|{COMMENT})*+|{COMMENT}', re.DOTALL)


def stream_values(file: TextIO, is_array: bool) -> Iterator[Any]:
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
