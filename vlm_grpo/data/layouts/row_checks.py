"""The checks on a row that open no file: its size, its text, and what it points to that we did not pick up."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from vlm_grpo.data import limits
from vlm_grpo.data.layouts import names
from vlm_grpo.data.layouts.chat import SPEAKERS, as_turns, turn_texts
from vlm_grpo.data.layouts.columns import Roles, cell, columns_found, columns_in, filled
from vlm_grpo.data.layouts.golds import as_text, as_value, is_blank
from vlm_grpo.data.layouts.names import plain_name
from vlm_grpo.data.layouts.refs import looks_like_image, looks_like_video
from vlm_grpo.data.prompts import row_turns, shown_options
from vlm_grpo.data.rows import LayoutError, Row
from vlm_grpo.errors import DataError

# What JSON or Python makes of LaTeX that was written with one backslash: \frac is a form feed and `rac`.
EATEN_BACKSLASH = re.compile(
    r"\x08[a-z]+|\x07(?:lpha|ngle|pprox|rc)|\x0b(?:ec|ar)|\f(?:rac|orall)|\n(?:eq(?= )|abla)|\r(?:ight(?:arrow)?|ho)\b"
    r"|\t(?:imes|heta|riangle|ext[a-z]{0,2}\{|frac|ilde|an(?= ?[\\^{]))"
)
ESCAPES = dict(zip("\a\b\f\n\r\t\v", "abfnrtv", strict=True))
OTHER_IMAGES = (".svg", ".pdf", ".heic", ".heif", ".eps", ".psd", ".jxl", ".jp2", ".dcm", ".emf", ".wmf")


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


@dataclass(frozen=True)
class Medium:
    """The signs that a row is about an image, or a video. Training without it would look like a working run."""

    name: str
    suffix: str
    is_file: Callable[[Any], bool]
    reference: re.Pattern[str]  # the name of a column that says which one, or how large it is
    in_text: re.Pattern[str]

    def refuse_unread(self, values: dict[str, Any], roles: Roles, row: Row, is_usual: bool, is_for_trl: bool) -> None:
        """For a row in which none was found. If other rows of the file have one, it `is_usual`."""
        name, error, sign = self.name, DataError if is_usual else LayoutError, None
        if not (row.images or (is_for_trl and values.keys() & {name, f"{name}s"})):
            sign = self._in_columns(values, roles, is_usual)
        texts = [] if sign or is_for_trl else turn_texts(row, "user")
        if found := next(filter(None, map(self.in_text.search, texts)), None):
            marker = found[found.lastindex or 0]
            error, sign = DataError, f"the question has {marker:.60}, and the row has no {name}. Add it"
        if sign and is_for_trl:
            raise error(f"{sign}, to `load_rows`. Or rename the column to `{name}`; or add an empty `{name}`.")
        if sign:
            raise error(f"{sign}, or pass --{name}_column none to train without. {columns_found(values)}")

    def _in_columns(self, values: dict[str, Any], roles: Roles, is_usual: bool) -> str | None:
        name, skipped = self.name, columns_in(roles.prompt, roles.problem, roles.solution, roles.answers, roles.worked)
        for column, value in values.items():
            if column not in skipped and (place := _found_inside(value, column, self.is_file)):
                remedy = f"Pass --{name}_column {place}" if "[" not in place else f"Move them to a column `{name}s`"
                convert = " (convert them to PNG first)" * (self is IMAGE and str(value).lower().endswith(OTHER_IMAGES))
                return f"the column {place} seems to hold {name}s{convert}. {remedy}"
        for column, value in () if is_usual else values.items():
            if self.reference.fullmatch(plain_name(column)) and not is_blank(value):
                return (
                    f"the column {column} ({value!r:.40}) shows that the row has its {name}, which was not found. Give "
                    f"the file's path with --{name}_pattern, as in '{name}s/{{{column}}}{self.suffix}'"
                )
        return None


def _is_picture(cell: Any) -> bool:
    return looks_like_image(cell) or (isinstance(cell, str) and cell[-8:].strip().lower().endswith(OTHER_IMAGES))


IMAGE_IN_TEXT = re.compile(r"<image[ _]?\d+>|<img\s[^<>]{0,200}src=|!\[[^\]\n]{0,200}\]\([^)\n]{1,200}\)")
VIDEO_IN_TEXT = re.compile(  # and not HTML's tag, which is closed or is called so
    r"(?is)<video>[^<>\n]{1,1000}\.\w{2,4}</video>|^(?!.*(?:\bhtml|</video>|<video>\W{1,2}(?:tag|element))).*?(<video>)"
)
IMAGE = Medium("image", ".jpg", _is_picture, names.IMAGE_REFERENCE, IMAGE_IN_TEXT)
VIDEO = Medium("video", ".mp4", looks_like_video, names.VIDEO_REFERENCE, VIDEO_IN_TEXT)


def refuse_audio(values: dict[str, Any], problem: str, has_media: bool) -> None:
    """Beside images or video, a lone `audio` column may only say where the sound is."""
    for column, value in values.items():
        is_audio = names.AUDIO.fullmatch(plain_name(column)) and not is_blank(value)
        if is_audio and (not has_media or isinstance(value, list) or "<audio>" in problem):
            raise DataError(
                f"it has audio in the column {column}, and only text, images and video can be trained on. Remove the "
                "row; or remove the column, if the question does not need it."
            )


def refuse_unread_options(rows: list[dict[str, Any]], golds: list[str]) -> None:
    """Whatever it is called, a column is suspect if every gold is an entry of its list, or the letter of one."""
    for column in rows[0] if len(set(golds)) > 1 else ():
        lists = (as_value(row.get(column)) for row in rows)
        if all(
            isinstance(each, list) and len(each) > 1 and gold in (*map(as_text, each), *ascii_uppercase[: len(each)])
            for each, gold in zip(lists, golds, strict=True)
        ):
            raise LayoutError(
                f"the column {column} seems to hold options or accepted answers. Pass --options_column {column}, "
                f"--answers_column {column}, or --options_column none if the prompt should not show it."
            )


def refuse_cut_columns(values: dict[str, Any], roles: Roles) -> None:
    """For a row with a video. Times are a label, and no cut, if the gold repeats them or if there is no gold."""
    golds = _numbers([*filled(values, roles.solution).values()])
    for column, value in values.items():
        name = not is_blank(value) and names.CUT_NAME.fullmatch(plain_name(column))
        if name and (name[1] or (filled(values, roles.solution) and not _numbers(value) <= golds)):
            raise DataError(
                f"it has `{column}`, and only whole videos are read. If the question is about that part alone, cut the "
                f"file and remove the column. If not, rename the column, as to label_{column}."
            )


def _numbers(value: Any) -> set[float]:
    return set(map(float, re.findall(r"\d+(?:\.\d+)?", str(value))))


def _found_inside(value: Any, place: str, is_wanted: Callable[[Any], bool], depth: int = 5) -> str | None:
    """Where in a cell an image or a video is, as a flag would name it."""
    if is_wanted(value):
        return place
    value = as_turns(value) or value
    if not depth or not isinstance(value, dict | list):
        return None
    if isinstance(value, dict):
        inner = ((item, f"{place}.{key}") for key, item in value.items() if key not in ("text", "value"))
    else:
        inner = ((item, f"{place}[{at}]") for at, item in enumerate(value[:20]))
    return next(filter(None, (_found_inside(item, name, is_wanted, depth - 1) for item, name in inner)), None)
