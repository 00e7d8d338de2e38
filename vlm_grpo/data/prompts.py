"""The instructions around a question."""

import re
from dataclasses import dataclass, fields
from typing import Any

from vlm_grpo.data.layouts.chat import MARKER, VIDEO_MARKER, Part, marked_text, place_media, text_part, unmarked
from vlm_grpo.data.layouts.columns import cell, columns_found, find_column
from vlm_grpo.data.layouts.golds import as_text
from vlm_grpo.data.layouts.names import SHOWN_NAMES, plain_name
from vlm_grpo.data.layouts.options import lists_options, option_lines
from vlm_grpo.data.rows import Row
from vlm_grpo.data.video_sampling import VideoSampling
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.flags import HARMLESS, RESCORES, SCREENS, at_least, flag
from vlm_grpo.markers import ANSWER, THINK, text_of
from vlm_grpo.records import Example, Message

SLOT = "{question}"
COLUMN_SLOT = re.compile(r"\{column:([^{}]+)\}")
OPTION_SLOTS = ("choices", "options")
DEFAULT_TEMPLATE = SLOT + "\nReason first, then answer, as <think>reasoning</think><answer>final answer</answer>."


@dataclass(frozen=True)
class PromptStyle:
    """None stands for the default, and "" for nothing. The default is no system turn, and `DEFAULT_TEMPLATE`."""

    system_prompt: str | None = None
    question_template: str | None = None
    show_options: bool = True
    video: VideoSampling = VideoSampling()
    show_context: bool = True

    def __post_init__(self) -> None:
        if (template := self.question_template) and template.count(SLOT) != 1:
            raise ConfigError(
                f"question_template must contain {SLOT} once, where the question goes, but {template!r:.200} has it "
                f"{template.count(SLOT)} times. Other braces need no escaping."
            )
        self.refuse_marker(MARKER)

    def refuse_marker(self, marker: str) -> None:
        if marker in (self.question_template or "") + (self.system_prompt or ""):
            raise ConfigError(
                f"Take {marker} out of question_template and system_prompt: {marker.strip('<>')}s go first, or where "
                "a row's own markers put them."
            )


@dataclass(kw_only=True)
class PromptFlags:
    """The flags that decide a prompt's text and frames, for `train`, `sft`, `eval` and `check`."""

    system_prompt: str | None = flag(None, "A system turn, for rows that have none.", on_resume=RESCORES)
    question_template: str | None = flag(
        None,
        "The text around {question}; {column:NAME} inserts a column. By default it asks for <think> and <answer> "
        'blocks; "" adds nothing.',
        on_resume=RESCORES,
    )
    show_options: bool = flag(True, "List a multiple-choice row's options after its question.", on_resume=RESCORES)
    show_context: bool = flag(True, "Put a row's hint, context or passage before its question.", on_resume=RESCORES)
    video_fps: float = flag(VideoSampling.fps, "Frames sampled per second of video.", on_resume=RESCORES)
    max_frames: int = flag(VideoSampling.max_frames, "The most frames, spread over a video.", on_resume=RESCORES)
    video_total_pixels: int = flag(
        VideoSampling.total_pixels, "The most pixels in all sampled frames of one video.", on_resume=RESCORES | SCREENS
    )
    frame_list_fps: float | None = flag(
        None, "The rate of a list of frames, where its row gives none (default: video_fps).", on_resume=RESCORES
    )

    @property
    def prompt_style(self) -> PromptStyle:
        video = VideoSampling(self.video_fps, self.max_frames, self.video_total_pixels, self.frame_list_fps)
        return PromptStyle(self.system_prompt, self.question_template, self.show_options, video, self.show_context)


@dataclass(kw_only=True)
class LimitFlags:
    """How a prompt becomes tokens."""

    max_prompt_length: int | None = flag(
        4096, "The most tokens in a prompt, images included. More is an error.", at_least(1), HARMLESS | SCREENS
    )
    min_pixels: int | None = flag(
        None, "Smaller images are scaled up (default: the processor's limit).", at_least(1), RESCORES | SCREENS
    )
    max_pixels: int | None = flag(
        None, "Larger images shrink (default: the processor's limit, up to 1,003,520).", at_least(1), RESCORES | SCREENS
    )
    chat_template_kwargs: dict | str | None = flag(None, "The chat template's arguments, as JSON.", on_resume=RESCORES)

    @property
    def prompt_limits(self) -> dict[str, Any]:
        """The keywords of `Family`."""
        return {each.name: getattr(self, each.name) for each in fields(LimitFlags)}


def shown_options(row: Row) -> str:
    """The lines that follow the question, if it does not list its options itself."""
    choices = _choices(row)
    return "\n" + option_lines(choices) if choices and not lists_options(row.problem, choices) else ""


def _context(row: Row, placed: set[str]) -> str:
    cells = {plain_name(name): value for name, value in row.extras.items() if isinstance(value, str)}
    texts = dict.fromkeys(cells[name].strip() for name in SHOWN_NAMES if name in cells and name not in placed)
    return "".join(f"{text}\n" for text in texts if text != "nan" and text not in row.problem)


def _choices(row: Row) -> list[str]:
    choices = row.extras.get("choices")
    return list(map(str, choices)) if isinstance(choices, list) else []


def row_turns(row: Row, options: str = "") -> list[Message] | str:
    """The row's prompt before any instructions, with its images and videos placed."""
    if isinstance(row.prompt, list) and (words := row.worked_answer or "").endswith((THINK, ANSWER)):
        return [*row.prompt, {"role": "assistant", "content": [text_part(words)]}]  # a file's turn that gives no answer
    if row.prompt is not None:
        return row.prompt
    turns = [*row.history, {"role": "user", "content": row.problem + options}]
    messages = [turn | {"content": [text_part(turn["content"])]} for turn in turns]
    return place_media(messages, len(row.images), len(row.videos))


def _with_columns(text: str, row: Row) -> str:
    def column_text(slot: re.Match[str]) -> str:
        columns = {"problem": unmarked(row.problem, bool(row.videos)), "solution": row.solution} | row.extras
        if plain_name(slot[1]) in OPTION_SLOTS and _choices(row):
            return option_lines(_choices(row))
        if not (column := find_column(slot[1].strip(), tuple(columns))):
            raise DataError(f"question_template has {slot[0]}, but there is no such column. {columns_found(columns)}")
        return as_text(cell(columns, column)) or ""

    return COLUMN_SLOT.sub(column_text, text)


def build_prompt(row: Row, style: PromptStyle) -> list[Message] | str:
    """A row's own prompt gets no options and no default instructions, and its own system turn is never replaced."""
    template = style.question_template
    if row.videos:
        style.refuse_marker(VIDEO_MARKER)
    if template is None and row.prompt is None:
        template = DEFAULT_TEMPLATE
    before, after = (_with_columns(side, row) for side in (template or SLOT).split(SLOT))
    slots = COLUMN_SLOT.findall(template or "")
    places_options = any(plain_name(slot) in OPTION_SLOTS for slot in slots) or {"A", "B"} <= set(slots)
    if style.show_context and row.prompt is None:
        before += _context(row, set(map(plain_name, slots)))
    turns = row_turns(row, shown_options(row) if style.show_options and not places_options else "")
    if isinstance(turns, str):
        if not style.system_prompt:
            return before + turns + after
        turns = [{"role": "user", "content": [text_part(turns)]}]
    turns = [dict(turn) for turn in turns]
    if asked := [turn for turn in turns if turn["role"] == "user"]:
        asked[-1]["content"] = _wrap(asked[-1]["content"], before, after, row)
    if style.system_prompt and all(turn["role"] != "system" for turn in turns):
        turns.insert(0, {"role": "system", "content": [text_part(style.system_prompt)]})
    return turns


def prompt_text(example: Example, with_roles: bool = False) -> str:
    """The text of the turns, one after another. `with_roles` also marks who speaks, and where the media go."""
    if isinstance(example.prompt, str):
        return example.prompt
    if with_roles:
        return "\n".join(f"{turn['role']}: {marked_text(turn)}" for turn in example.prompt)
    return "\n".join(map(text_of, example.prompt))


def _wrap(parts: list[Part], before: str, after: str, row: Row) -> list[Part]:
    parts = list(parts)
    if before:
        # Images that no marker placed stay first.
        start = next((at for at, part in enumerate(parts) if "text" in part), len(parts))
        start = 0 if MARKER in row.problem or (row.videos and VIDEO_MARKER in row.problem) else start
        joins = start < len(parts) and "text" in parts[start]
        parts[start : start + joins] = [text_part(before + (parts[start]["text"] if joins else ""))]
    if after:
        parts.append(text_part((parts.pop()["text"] if parts and "text" in parts[-1] else "") + after))
    return parts
