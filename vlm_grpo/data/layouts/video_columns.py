"""Which of a row's columns hold its videos."""

from collections.abc import Iterator
from typing import Any

from vlm_grpo.data.layouts import names
from vlm_grpo.data.layouts.chat import MARKER, VIDEO_MARKER, as_turns, is_video_part
from vlm_grpo.data.layouts.columns import ColumnFlags, Roles, ambiguous, cell, fill_pattern, filled
from vlm_grpo.data.layouts.names import plain_name
from vlm_grpo.data.layouts.video_refs import looks_like_video, read_video_refs
from vlm_grpo.data.rows import VideoRef


def video_cells(values: dict[str, Any], roles: Roles, has_images: bool) -> dict[str, Any]:
    """Beside images, a lone `video` that the prompt does not place may only say where those were taken from."""
    tiers = (filled(values, (tier,)) for tier in roles.video)
    # A `video` may be an id, with the file in `video_path`.
    cells = next((each for each in tiers if any(map(looks_like_video, each.values()))), filled(values, roles.video))
    if not cells or roles.video_named:
        return cells
    parts = list(_parts(values, roles))
    is_placed = any(is_video_part(part) or VIDEO_MARKER in _text(part) for part in parts)
    if (has_images or any(map(_is_image, parts))) and not is_placed:
        return {name: value for name, value in cells.items() if isinstance(value, list)}
    return cells


def read_videos(
    values: dict[str, Any], roles: Roles, flags: ColumnFlags, folders: tuple[str, ...], has_images: bool
) -> list[VideoRef]:
    if flags.video_pattern:
        return read_video_refs(fill_pattern(flags.video_pattern, values), folders)
    cells, rate = video_cells(values, roles, has_images), frame_rate(values)
    found = [read_video_refs(value, folders, rate) for value in cells.values()]
    if roles.video_named:
        return [ref for refs in found for ref in refs]
    if any(refs != found[0] for refs in found):
        raise ambiguous("video", "--video_column", cells, values)
    return found[0] if found else []


def frame_rate(values: dict[str, Any]) -> Any:
    """The cell that gives the rate of the row's lists of frames."""
    cells = {plain_name(column): value for column, value in values.items() if value is not None}
    return next((cells[name] for name in names.RATE_NAMES if name in cells), None)


def with_video_marker(text: str) -> str:
    """LLaVA's video sets mark a video as an image."""
    return text if VIDEO_MARKER in text else text.replace(MARKER, VIDEO_MARKER)


def _parts(values: dict[str, Any], roles: Roles) -> Iterator[Any]:
    """The texts and typed parts of whatever may hold the question, as the data has them."""
    for column in (name for role in (roles.prompt, roles.conversation, roles.problem) for it in role for name in it):
        value = cell(values, column)
        turns = [turn for turn in as_turns(value) or () if isinstance(turn, dict)]
        for content in [turn.get("content") or turn.get("value") for turn in turns] or [value]:
            yield from content if isinstance(content, list) else [content]


def _text(part: Any) -> str:
    return str(part.get("text") if isinstance(part, dict) else part)


def _is_image(part: Any) -> bool:
    return "</img>" in _text(part) or (isinstance(part, dict) and bool(part.get("image") or part.get("image_url")))
