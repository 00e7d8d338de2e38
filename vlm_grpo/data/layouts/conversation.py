"""A conversation as a row: the turns up to the question, their images and videos, and what followed."""

from typing import Any

from vlm_grpo.data.layouts.chat import (
    VIDEO_MARKER,
    as_turns,
    count_parts,
    marked_text,
    read_turn,
    take_media,
)
from vlm_grpo.data.layouts.golds import as_text
from vlm_grpo.data.layouts.tool_turns import calls_tools, read_episode, with_plain_calls
from vlm_grpo.data.layouts.video_columns import with_video_marker
from vlm_grpo.data.rows import Row
from vlm_grpo.errors import DataError
from vlm_grpo.records import Message


def split_conversation(turns: list[Any]) -> tuple[list[Message], list[Message]]:
    """The turns up to the question, and those after it, which would give the answer away."""
    messages = read_turns(turns)
    asked = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
    if asked is None:
        raise DataError("the conversation has no user turn. Add the question.")
    before, after = messages[: asked + 1], messages[asked + 1 :]
    return [message for message in after if message["role"] == "system"] + before, after


def read_turns(turns: list[Any]) -> list[Message]:
    return with_plain_calls(list(map(read_turn, turns)))


def read_conversation(row: Row, before: list[Message], after: list[Message], is_own_prompt: bool) -> str | None:
    """Fill in the row, and return the assistant's last reply. Media that the turns carry are left as they are."""
    replies = [marked_text(message) for message in after if message["role"] == "assistant"]
    if calls_tools(after):
        row.tool_turns, row.tool_images, row.images = read_episode(after, row.images, count_parts(before, "image"))
    row.images, row.videos = take_media(before, "image", row.images), take_media(before, "video", row.videos)
    if count_parts(before, "video") and not row.videos:
        raise DataError("a turn has a video part, and the row has no video. Put its path in the part, or in `videos`.")
    if is_own_prompt or calls_tools(before):  # `history` has no place for calls
        asked = [message for message in before if message["role"] == "user"] or before
        if row.videos and not row.images and not count_parts(before, "video"):
            before = _with_video_markers(before)
        row.problem = row.problem or "".join(part.get("text", "") for part in asked[-1]["content"]).strip()
        row.prompt = before
    else:
        row.problem = marked_text(before[-1]).strip()
        row.history = [{"role": message["role"], "content": marked_text(message)} for message in before[:-1]]
    return as_text(replies[-1]) if replies else None


def recorded_completion(values: dict[str, Any]) -> list[Any]:
    """TRL's `completion`, if it holds tool calls."""
    turns = as_turns(values.get("completion")) or []
    return turns if calls_tools(turns) else []


def _with_video_markers(messages: list[Message]) -> list[Message]:
    if any(VIDEO_MARKER in marked_text(message) for message in messages):
        return messages

    def marked(part: dict[str, Any]) -> dict[str, Any]:
        return part | {"text": with_video_marker(part["text"])} if "text" in part else part

    return [message | {"content": list(map(marked, message["content"]))} for message in messages]
