"""From a row in any known layout to a `Row`."""

import json
import re
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from vlm_grpo.data.layouts import names
from vlm_grpo.data.layouts.answers import Answers, read_answers
from vlm_grpo.data.layouts.chat import MARKER, VIDEO_MARKER, as_turns, parts_of, place_media, turn_texts
from vlm_grpo.data.layouts.choice_golds import GoldFormat
from vlm_grpo.data.layouts.columns import NONE, ColumnFlags, Roles, ambiguous, cell, filled, find_roles, read_media
from vlm_grpo.data.layouts.conversation import calls_tools, earlier_turns, read_conversation, read_turns, split_turns
from vlm_grpo.data.layouts.golds import as_text, bare_gold, is_blank
from vlm_grpo.data.layouts.grounding import with_objects
from vlm_grpo.data.layouts.names import plain_name
from vlm_grpo.data.layouts.refs import (
    find_file,
    frame_rate,
    looks_like_video,
    read_refs,
    read_video_ref,
    read_video_refs,
)
from vlm_grpo.data.layouts.row_checks import IMAGE, VIDEO, refuse_audio, refuse_cut_columns
from vlm_grpo.data.rows import CANONICAL, OPTIONAL, ORIGIN, LayoutError, Row, is_canonical
from vlm_grpo.errors import DataError

# Video-R1's own rewards for these are a word error rate, ROUGE and a relative error. Ours are the nearest that we have.
VIDEO_R1_GRADERS = {"OCR": "edit_distance", "free-form": "edit_distance", "regression": "numeric"}
INLINE_IMAGE = re.compile(r"<img>([^<>\n]+)</img>")  # Qwen-VL's


@dataclass(frozen=True)
class Layout:
    """How the rows of one file, or of a data set in memory, are read."""

    flags: ColumnFlags = ColumnFlags()
    folders: tuple[str, ...] = ()  # where relative image paths start
    has_images: bool = False  # whether other rows of the file have an image column
    has_videos: bool = False
    gold_format: GoldFormat = GoldFormat()
    is_table: bool = False  # it cannot say that a cell is empty on purpose
    is_binary: bool = False  # every gold is 0 or 1
    in_memory: bool = False  # a row's `prompt` then means what it does in TRL: it is taken whole

    def read(self, values: dict[str, Any]) -> Row:
        roles, reply = find_roles(tuple(values), self.flags), None
        if is_canonical(values) and not self.flags.name_canonical_roles:
            row = self._read_stored(values, roles)
            if self.in_memory and ORIGIN in values:  # its answers were read when it was loaded
                return row
            roles = replace(roles, solution=(("solution",),), worked=(("worked_answer",),))
        else:
            roles = roles.for_trl() if self.is_for_trl(values) else roles
            row, values, reply = self._read_columns(values, roles)
        refuse_audio(values, row.problem, bool(row.images or row.videos))
        answers = Answers(None, bare_gold(as_text(values.get("solution"))), None, [], {})
        with suppress(DataError) if self.is_for_trl(values) else nullcontext():  # its rewards know their columns
            answers = read_answers(values, roles, reply)
            answers.in_letters(self.gold_format)
        answers.accept_yes_or_no(row.problem, self.is_binary)
        row.solution, row.worked_answer = answers.gold, answers.worked
        if values.keys() >= {"path", "data_type", "problem_type"}:
            _read_video_r1(row, values)
        row.extras = _with_own_names(row.extras, answers.columns)
        return row

    def is_for_trl(self, values: dict[str, Any]) -> bool:
        return self.in_memory and values.get("prompt") is not None and not is_canonical(values)

    def _read_stored(self, values: dict[str, Any], roles: Roles) -> Row:
        """A script may have set `prompt` or `history` on rows that it loaded, in any form that a file may have."""
        row = Row.from_columns(values)
        row.history = row.history and earlier_turns(values, replace(roles, system=()), set())
        row.images, row.videos = read_refs(row.images, self.folders), read_video_refs(row.videos, self.folders)
        if not (row.images or row.videos or is_blank(row.extras.get("video"))):
            raise DataError("it has a column `video`, but rows that are loaded have theirs in `videos`. Rename it.")
        if isinstance(row.prompt, list) or (row.prompt is not None and (row.images or row.videos)):
            turns = row.prompt if isinstance(row.prompt, list) else [{"role": "user", "content": row.prompt}]
            read_conversation(row, read_turns(turns), [], is_own_prompt=True)
        self._settle_media(row, values)
        return row

    def _read_columns(self, values: dict[str, Any], roles: Roles) -> tuple[Row, dict[str, Any], str | None]:
        """The row less its answers, the values with their placeholders filled, and the assistant's last reply."""
        used: set[str] = set()
        row = read_media(values, roles, self.flags, self.folders, used)
        for column, value in () if row.videos or self.in_memory else filled(values, roles.video).items():
            if looks_like_video(value) and find_file(read_video_ref(value, self.folders)["path"] or ""):
                raise LayoutError(f"it has an image and a video. Pass --video_column {column}, or none.")
        values = with_objects(values, roles, row.images)
        reply = self._read_question(row, values, roles, used)
        if not row.images and self.flags.image != NONE and row.prompt is None:
            row.images = INLINE_IMAGE.findall("".join(turn["content"] for turn in row.history) + row.problem)
            if row.images:
                _mark_media(row, INLINE_IMAGE, MARKER)
        self._settle_media(row, values)
        self._refuse_unread(row, values, roles)
        golds = filled(values, roles.solution) | filled(values, roles.worked)
        row.extras = _extras(values, used | {column for column in golds if plain_name(column) in CANONICAL})
        if not (row.images or row.videos or is_blank(row.extras.get("video"))):  # a flag said to ignore it
            row.extras["original_video"] = row.extras.pop("video")
        if row.tool_turns and isinstance(tools := row.extras.get("tools"), list):  # or Arrow would pad the schemas
            row.extras["tools"] = json.dumps(tools, default=str)
        return row, values, reply

    def _settle_media(self, row: Row, values: dict[str, Any]) -> None:
        """Once the turns are read, which may have carried some."""
        row.images, row.tool_images = read_refs(row.images, self.folders), read_refs(row.tool_images, self.folders)
        row.videos = [read_video_ref(video, self.folders, frame_rate(values)) for video in row.videos]
        if row.videos and not row.images and not any(VIDEO_MARKER in text for text in turn_texts(row, "user", "tool")):
            _mark_media(row, re.compile(MARKER), VIDEO_MARKER)  # LLaVA's video sets mark a video as an image
        reads_markers = row.images or row.videos or not self.in_memory  # in TRL's text rows, <image> is a word
        if isinstance(row.prompt, list) and (reads_markers or parts_of(row.prompt, "image")):
            row.prompt = place_media(row.prompt, len(row.images), len(row.videos))

    def _refuse_unread(self, row: Row, values: dict[str, Any], roles: Roles) -> None:
        if row.videos:
            return refuse_cut_columns(values, roles)
        is_for_trl = self.is_for_trl(values)
        if self.flags.video != NONE:
            VIDEO.refuse_unread(values, roles, row, self.has_videos, is_for_trl)
        if row.images or row.tool_images:
            return
        if self.flags.image != NONE:
            IMAGE.refuse_unread(values, roles, row, self.has_images, is_for_trl)
        named = self.flags.columns()
        columns = chain(*roles.image, roles.image_series, *roles.video, named["image_pattern"], named["video_pattern"])
        cells = {} if is_for_trl else {column: cell(values, column) for column in columns}
        if cells and all(each in ("", None) for each in cells.values()) and (self.is_table or "" in cells.values()):
            raise DataError(
                f"the column {min(cells)} is empty, so the row has no image or video. Fill it in, or write [] if the "
                "question needs none."
            )

    def _read_question(self, row: Row, values: dict[str, Any], roles: Roles, used: set[str]) -> str | None:
        """Fill in the row's prompt, and return the assistant's reply if the conversation ends with one."""
        own, cells = _question_cells(values, roles)
        if not cells:
            return None
        column, value = next(iter(cells.items()))
        if len(cells) > 1 and len({(as_text(each) or "").replace(MARKER, "").strip() for each in cells.values()}) > 1:
            raise ambiguous("question", "--problem_column", cells, values)
        is_whole = self.is_for_trl(values)
        turns = None if is_whole and isinstance(value, str) else as_turns(value)
        if turns or plain_name(column) in CANONICAL:
            used.add(column)
        if turns is None and (plain_name(column) in names.CONVERSATION[0] or (is_whole and not isinstance(value, str))):
            raise DataError(f"`{column}` holds {value!r:.60}. Give a list of turns, each with a role and content.")
        if turns is None and not own:
            row.problem = as_text(value) or ""
            row.history = earlier_turns(values, roles, used)
            return None
        completion = as_turns(values.get("completion")) or []
        recorded = completion if calls_tools(completion) else []
        has_media = row.images or row.videos or self.has_images or self.has_videos
        if turns is None and not (has_media or recorded or (MARKER in str(value) and not is_whole)):
            row.prompt = row.problem = str(value)
            return None
        turns = turns or [{"role": "user", "content": value}]
        before, after = (read_turns(turns), read_turns(recorded)) if is_whole else split_turns(turns + recorded)
        reply = read_conversation(row, before, after, own)
        if not own and all(turn["role"] != "system" for turn in row.history):
            row.history = earlier_turns(values, roles, used) + row.history
        return reply


def _question_cells(values: dict[str, Any], roles: Roles) -> tuple[bool, dict[str, Any]]:
    """Whether this row has a whole prompt of its own, and the cells that hold its question."""
    if cells := filled(values, roles.prompt):
        return True, cells
    turns = filled(values, roles.conversation)
    if cells := {it: each for it, each in turns.items() if plain_name(it) in names.CONVERSATION[0] or as_turns(each)}:
        return False, cells
    cells = filled(values, roles.problem)
    if [*map(plain_name, cells)] == ["question", "query"]:
        question, query = (as_text(each) or "" for each in cells.values())
        if question != query and question in query:  # MathVista's `query` adds the options, unit and precision
            del cells[next(iter(cells))]
    if [*map(plain_name, cells)] == ["instruction", "input"] and len(set(map(as_text, cells.values()))) > 1:  # Alpaca
        cells = {"instruction": "\n".join(as_text(each) or "" for each in cells.values())}
    return False, cells


def _mark_media(row: Row, written: re.Pattern[str], marker: str) -> None:
    """Put our marker in the turns, in the place of another trainer's."""
    if isinstance(row.prompt, list):
        for part in parts_of(row.prompt, "text"):
            part["text"] = written.sub(marker, part["text"])
    else:
        row.problem = written.sub(marker, row.problem)
        row.history = [turn | {"content": written.sub(marker, turn["content"])} for turn in row.history]


def _read_video_r1(row: Row, values: dict[str, Any]) -> None:
    """`problem_type` chooses the grader, and `process` is the reasoning that leads to the gold."""
    if grader := VIDEO_R1_GRADERS.get(str(values["problem_type"])):
        row.extras.setdefault("grader", grader)
    if isinstance(values.get("process"), str) and values["process"].strip() and row.solution:
        row.worked_answer = f"{values['process'].strip()}\n<answer>{row.solution}</answer>"


def _extras(values: dict[str, Any], used: set[str]) -> dict[str, Any]:
    extras = {}
    for column, value in values.items():
        if column in used or column == ORIGIN:
            continue
        name = plain_name(column) if plain_name(column) in names.KNOWN_NAMES else column
        if name in names.GOLD_NAMES - names.INDEX_NAMES and isinstance(value, int | float):
            value = as_text(value)
        is_taken = name in CANONICAL or name == "image" or (name in OPTIONAL and not is_blank(value))
        if not is_taken:
            extras[name] = value
        elif value is not None:
            extras[f"original_{name}"] = value
    return extras


def _with_own_names(extras: dict[str, Any], read: dict[str, list[str]]) -> dict[str, Any]:
    """Graders read `choices`, `options` and `answers`, so those hold what we understood, or nothing."""
    for name in ("choices", "options", "answers"):
        if name in extras and ("answers" if name == "answers" else "choices") not in read:
            value, extras[name] = extras[name], None
            if not is_blank(value):
                extras[f"original_{name}"] = value
    return extras | read
