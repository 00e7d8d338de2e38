"""Chat turns in the spellings of TRL, OpenAI, LLaVA and ms-swift, and the places of images and videos in them."""

import json
from collections.abc import Iterable
from typing import Any

from vlm_grpo.data.layouts.golds import as_value
from vlm_grpo.data.layouts.refs import refuse_cut
from vlm_grpo.data.rows import Row
from vlm_grpo.errors import DataError
from vlm_grpo.records import Message
from vlm_grpo.terminal import counted

MARKER, VIDEO_MARKER = "<image>", "<video>"
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
SPEAKERS = ("user", "assistant", "tool")
CALLS = ("function_call", "tool_call")  # a turn whose text is a tool call
ROLES |= {"observation": "tool", "tool_response": "tool"}
IMAGE_KEYS = ("image", "image_url", "url", "path", "base64")
VIDEO_KEYS = ("video", "video_url", "url", "path")

Part = dict[str, Any]


def as_turns(value: Any) -> list[Any] | None:
    """The turns that a cell holds, if it holds turns. A CSV cell holds them written out."""
    value = as_value(value)
    if isinstance(value, dict) and isinstance(value.get("role") or value.get("from"), list):  # stored by column
        value = [dict(zip(value, cells, strict=False)) for cells in zip(*value.values(), strict=False)]
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return None
    if all(isinstance(pair, dict) and pair.keys() >= {"user", "assistant"} for pair in value):  # The Cauldron
        return [{"role": role, "content": pair[role]} for pair in value for role in ("user", "assistant")]
    return value


def read_turn(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise DataError(f"a turn is {turn!r:.60}. Give each turn a `role` and a `content`.")
    rest = {key: value for key, value in turn.items() if value is not None}
    role = str(rest.pop("role", None) or rest.pop("from", None)).strip().lower()
    role = ROLES.get(role, role)
    if role not in ("system", *SPEAKERS, *CALLS):
        raise DataError(f"a turn has the role {role!r:.40}. Use system, user or assistant (or human and gpt).")
    content = rest.pop("content") if "content" in rest else rest.pop("value", "")
    if role in (*CALLS, "tool") and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    typed = isinstance(content, list) and all(isinstance(part, dict | str) for part in content)
    parts = [_read_part(part) for part in content] if typed else [text_part(getattr(content, "text", str(content)))]
    return {"role": role, "content": parts, **rest}


def _read_part(part: Any) -> Part:
    if isinstance(part, str):
        return text_part(part)
    if is_video_part(part):
        refuse_cut(part)
        video = next((part[key] for key in VIDEO_KEYS if part.get(key) is not None), None)
        rate = part.get("sample_fps") or part.get("fps")
        return {"type": "video", "video": {"video": video, "fps": rate} if rate and video else video}
    image = next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), None)
    kind = part.get("type") or ("text" if image is None else "image")
    if kind in ("text", "input_text"):
        return text_part(str(part.get("text") or ""))
    if kind in ("image", "image_url", "input_image"):
        return {"type": "image", "image": image}
    raise DataError(f"a turn holds a part of type {kind!r:.40}. Only text, images and video can be trained on.")


def is_video_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part["type"] in ("video", "video_url", "input_video") if part.get("type") else bool(part.get("video"))


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def marked_text(message: Message) -> str:
    """A turn as one string, with a marker for each image or video part."""
    return "".join(part.get("text", f"<{part['type']}>") for part in message["content"])


def turn_texts(row: Row, *roles: str) -> list[str]:
    """Of the prompt's turns that have one of these roles, with their markers."""
    if isinstance(row.prompt, list):
        return [marked_text(turn) for turn in row.prompt if turn["role"] in roles]
    return [turn["content"] for turn in row.history if turn["role"] in roles] + [row.prompt or row.problem]


def unmarked(text: str, has_videos: bool) -> str:
    return (text.replace(VIDEO_MARKER, "") if has_videos else text).replace(MARKER, "").strip()


def place_media(messages: list[Message], images: int, videos: int) -> list[Message]:
    """Give the turns one part per image and video: where they have parts, else at the markers, else first."""
    messages = _place(messages, "image", images)
    # Without a video, <video> is a word of HTML.
    return _place(messages, "video", videos) if videos or parts_of(messages, "video") else messages


def _place(messages: list[Message], kind: str, count: int) -> list[Message]:
    slots = len(parts_of(messages, kind))
    if not slots or slots != count:
        messages = [split_at_markers(each, kind) if each["role"] in ("user", "tool") else each for each in messages]
        slots = len(parts_of(messages, kind))
    if slots == count:
        return messages
    first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
    if slots or first is None:
        raise DataError(
            f"the prompt has {counted(slots, f'<{kind}> marker')} and the row has {counted(count, kind)}. Use one "
            f"marker per {kind}. With no markers, the {kind}s go before the text."
        )
    content = [*({"type": kind} for _ in range(count)), *messages[first]["content"]]
    return [*messages[:first], messages[first] | {"content": content}, *messages[first + 1 :]]


def parts_of(messages: Iterable[Message], kind: str) -> list[Part]:
    """Those of one type. A turn whose content is plain text has none."""
    contents = (message["content"] for message in messages if isinstance(message["content"], list))
    return [part for content in contents for part in content if part["type"] == kind]


def split_at_markers(message: Message, kind: str) -> Message:
    parts: list[Part] = []
    for part in message["content"]:
        if f"<{kind}>" not in part.get("text", ""):
            parts.append(part)
            continue
        for at, text in enumerate(part["text"].split(f"<{kind}>")):
            parts += [{"type": kind}] * (at > 0) + [text_part(text)] * bool(text)
    return message | {"content": parts}
