"""The checks on a row that open no file."""

import json
import re
from string import ascii_uppercase
from typing import Any

from vlm_grpo.data import limits
from vlm_grpo.data.layouts.chat import SPEAKERS, turn_texts
from vlm_grpo.data.layouts.columns import Roles, cell, columns_in
from vlm_grpo.data.prompts import row_turns, shown_options
from vlm_grpo.data.rows import Row
from vlm_grpo.errors import DataError

# What JSON or Python makes of LaTeX that was written with one backslash: \frac is a form feed and `rac`.
EATEN_BACKSLASH = re.compile(
    r"\x08[a-z]+|\x07(?:lpha|ngle|pprox|rc)|\x0b(?:ec|ar)|\f(?:rac|orall)|\n(?:eq(?= )|abla)|\r(?:ight(?:arrow)?|ho)\b"
    r"|\t(?:imes|heta|riangle|ext[a-z]{0,2}\{|frac|ilde|an(?= ?[\\^{]))"
)
ESCAPES = dict(zip("\a\b\f\n\r\t\v", "abfnrtv", strict=True))


def check_limits(row: Row) -> None:
    """Raise for a row that cannot even be stored."""
    for kind, count, most in (
        ("images", len(row.images) + len(row.tool_images), limits.MAX_ROW_IMAGES),
        ("videos", len(row.videos), limits.MAX_ROW_VIDEOS),
        ("listed frames", sum(len(video["frames"] or ()) for video in row.videos), limits.MAX_LISTED_FRAMES),
    ):
        if count > most:
            raise DataError(f"it has {count:,} {kind}, over the limit of {most:,} per row. Split the row.")
    if sum(len(ref["bytes"] or b"") for ref in row.files()) > limits.MAX_ROW_BYTES:
        raise DataError(f"it {limits.ROW_TOO_LARGE}")
    texts = [*turn_texts(row, "system", *SPEAKERS), row.solution or "", row.worked_answer or ""]
    texts += [json.dumps(row.tool_turns, ensure_ascii=False, default=str)] if row.tool_turns else []
    if (length := sum(map(len, texts))) > (most := limits.MAX_TEXT_CHARACTERS):
        raise DataError(f"it has {length:,} characters of text, over the limit of {most:,}. Shorten it.")
    try:
        "".join([*texts, *(ref["path"] or "" for ref in row.files())]).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise DataError(f"its text holds {half!a}, which is half of a character. Remove it.") from error


def content_faults(row: Row, needs_gold: bool) -> list[str]:
    faults = []
    if not row.problem and row.prompt is None:
        faults.append("the question is empty. Fill it in.")
    if needs_gold and row.solution is None:
        faults.append("the gold answer is empty. Fill it in.")
    if dict(zip(ascii_uppercase, row.extras.get("choices") or (), strict=False)).get(row.solution or "") == "":
        faults.append(f"the gold is {row.solution}, and that option is empty. Fill it in, or correct the gold.")
    try:
        row_turns(row, shown_options(row))
    except DataError as error:
        faults.append(str(error))
    return faults


def backslash_faults(values: dict[str, Any], roles: Roles) -> list[str]:
    """In the cells as they were written, since stripping white space would hide a form feed."""
    spoken = columns_in(roles.prompt, roles.conversation, roles.problem, roles.solution, roles.answers, roles.options)
    for column in (*spoken, *roles.option_series):
        if found := _eaten_backslash(cell(values, column)):
            meant = "\\" + ESCAPES[found[0]] + found[1:]
            return [f"`{column}` has a control character where {meant} was meant. Write each backslash twice."]
    return []


def _eaten_backslash(value: Any) -> str | None:
    if isinstance(value, str):
        return found[0] if not value.isprintable() and (found := EATEN_BACKSLASH.search(value)) else None
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return next(filter(None, map(_eaten_backslash, items)), None)
