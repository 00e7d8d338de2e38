"""A conversation as a row: the turns up to the question, their images and videos, and the tool calls that followed."""

import json
from typing import Any

from vlm_grpo.data.layouts.chat import CALLS, as_turns, marked_text, parts_of, read_turn, split_at_markers, text_part
from vlm_grpo.data.layouts.columns import Roles, filled
from vlm_grpo.data.layouts.golds import as_text, as_value
from vlm_grpo.data.rows import Row
from vlm_grpo.errors import DataError
from vlm_grpo.markers import text_of
from vlm_grpo.records import Message


def split_turns(turns: list[Any]) -> tuple[list[Message], list[Message]]:
    """The turns up to the question, and those after it, which would give the answer away."""
    messages = read_turns(turns)
    asked = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
    if asked is None:
        raise DataError("the conversation has no user turn. Add the question.")
    before, after = messages[: asked + 1], messages[asked + 1 :]
    return [message for message in after if message["role"] == "system"] + before, after


def read_conversation(row: Row, before: list[Message], after: list[Message], is_own_prompt: bool) -> str | None:
    """Fill in the row, and return the assistant's last reply. Media that the turns carry are left as they are."""
    replies = [marked_text(message) for message in after if message["role"] == "assistant"]
    if calls_tools(after):
        row.tool_turns, row.tool_images, row.images = _read_episode(after, row.images, len(parts_of(before, "image")))
    row.images, row.videos = _take_media(before, "image", row.images), _take_media(before, "video", row.videos)
    if parts_of(before, "video") and not row.videos:
        raise DataError("a turn has a video part, and the row has no video. Put its path in the part, or in `videos`.")
    if is_own_prompt or calls_tools(before):  # `history` has no place for calls
        asked = [message for message in before if message["role"] == "user"] or before
        row.problem = row.problem or text_of(asked[-1]).strip()
        row.prompt = before
    else:
        row.problem = marked_text(before[-1]).strip()
        row.history = [{"role": message["role"], "content": marked_text(message)} for message in before[:-1]]
    return as_text(replies[-1]) if replies else None


def _take_media(messages: list[Message], kind: str, listed: list[Any]) -> list[Any]:
    """The images or the videos in their order: those that the parts carry, which are taken out, and the listed ones."""
    carried = [part.pop(kind, None) for part in parts_of(messages, kind)]
    if all(each is None for each in carried) or (None not in carried and len(listed) == len(carried)):
        return listed
    waiting = list(listed)
    ordered = [waiting.pop(0) if each is None and waiting else each for each in carried]
    return [each for each in ordered if each is not None] + waiting


def earlier_turns(values: dict[str, Any], roles: Roles, used: set[str]) -> list[dict[str, str]]:
    """ms-swift keeps the system turn, and earlier exchanges as pairs, in columns of their own."""
    systems = filled(values, roles.system).values()
    turns = [{"role": "system", "content": text} for text in systems if isinstance(text, str)]
    for column, pairs in filled(values, roles.history).items():
        if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            used.add(column)
            for question, reply in pairs:
                turns += [{"role": "user", "content": str(question)}, {"role": "assistant", "content": str(reply)}]
        elif earlier := as_turns(pairs):
            used.add(column)
            if calls_tools(earlier):
                raise DataError(f"`{column}` holds tool calls. Put the whole conversation in `messages`.")
            turns += [{"role": turn["role"], "content": marked_text(turn)} for turn in map(read_turn, earlier)]
    return turns


def calls_tools(turns: list[Any]) -> bool:
    """For turns as the data has them, or once they are read."""
    turns = [turn for turn in turns if isinstance(turn, dict)]
    return any(turn.get("tool_calls") or (turn.get("role") or turn.get("from")) in CALLS for turn in turns)


def read_turns(turns: list[Any]) -> list[Message]:
    """With each call in an assistant turn's `tool_calls`, and a mapping as its arguments."""
    plain: list[Message] = []
    for message in map(read_turn, turns):
        if message["role"] in CALLS:
            text = text_of(message)
            has_thought = text.lstrip().startswith("<think>")
            thought, closed, call = text.partition("</think>") if has_thought else ("", "", text)
            if not (plain and plain[-1]["role"] == "assistant"):
                plain.append({"role": "assistant", "content": []})
            content = plain[-1]["content"] + [text_part(thought + closed)] * bool(closed)
            plain[-1] |= {"content": content, "tool_calls": plain[-1].get("tool_calls", []) + _calls(call, False)}
        else:
            calls = message.get("tool_calls")
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(rest | ({"tool_calls": _calls(calls, not isinstance(calls, str))} if calls else {}))
    return plain


def _read_episode(turns: list[Message], images: list[Any], before: int) -> tuple[list[Message], list[Any], list[Any]]:
    """The turns after the question, their images, and the rest of `images`, for a prompt with `before` image parts."""
    turns = [split_at_markers(turn, "image") if turn["role"] == "tool" else turn for turn in turns]
    for turn in turns:
        for part in turn["content"]:
            if part["type"] == "video" or (part["type"] == "image" and turn["role"] != "tool"):
                raise DataError(f"a turn of the {turn['role']} holds a part of type {part['type']}. Remove it.")
    carried = [part.pop("image", None) for part in parts_of(turns, "image")]
    wanted = len(carried) if before and len(images) == before + len(carried) else carried.count(None)
    if wanted > len(images):
        raise DataError(f"its tool turns have {wanted} image markers, and the row has {len(images)} images. Add them.")
    rest, listed = images[: len(images) - wanted], images[len(images) - wanted :]
    own = listed if wanted == len(carried) else [listed.pop(0) if each is None else each for each in carried]
    return [_as_recorded(turn) for turn in turns if turn["role"] != "system"], own, rest


def _as_recorded(turn: Message) -> Message:
    if turn["role"] == "tool":
        return {key: turn[key] for key in ("role", "name", "content") if key in turn}
    kept = {key: turn[key] for key in ("role", "tool_calls", "reasoning_content") if key in turn}
    return kept | {"content": text_of(turn)}


def _calls(written: Any, may_be_padded: bool) -> list[dict[str, Any]]:
    calls = _parsed(written)
    return [_call(call, may_be_padded) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any, may_be_padded: bool) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        written = function.get("arguments") or function.get("parameters") or {}
        if isinstance(arguments := _parsed(written), dict):
            if may_be_padded and not isinstance(written, str):
                arguments = without_nulls(arguments)
            return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    raise DataError(f"a tool call is {call!r:.80}. Give it a `name`, and `arguments` as a JSON object.")


def _parsed(value: Any) -> Any:
    return json.loads(json.dumps(as_value(value), default=str))


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
