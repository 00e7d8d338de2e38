"""Which of a row's columns hold its images and its videos."""

import re
from collections.abc import Iterator
from typing import Any

from vlm_grpo.data.layouts.chat import VIDEO_MARKER, as_turns, is_video_part
from vlm_grpo.data.layouts.columns import Roles, ambiguous, cell, columns_in, filled
from vlm_grpo.data.layouts.names import RATE_NAMES, plain_name
from vlm_grpo.data.layouts.refs import looks_like_video, read_refs, read_video_refs
from vlm_grpo.data.rows import VideoRef


def read_images(values: dict[str, Any], roles: Roles, folders: tuple[str, ...], used: set[str]) -> list[Any]:
    cells = {column: read_refs(value, folders) for column, value in filled(values, roles.image).items()}
    series = {name: refs for name in roles.image_series if (refs := read_refs(cell(values, name), folders))}
    used.update(cells, roles.image_series, ("image", "images") if roles.image else ())
    embedded = [refs for refs in cells.values() if any(not isinstance(it, dict) or it["bytes"] for it in refs)]
    rivals = embedded or list(cells.values())
    if any(refs != rivals[0] for refs in rivals):
        raise ambiguous("image", "--image_column", cells, values)
    if not rivals:
        return [ref for refs in series.values() for ref in refs]
    more = {name: refs for name, refs in series.items() if name[-1].isdigit() and refs[0] not in rivals[0]}
    if more and not re.search(r"\D2$", next(iter(more))):  # `image` and `image_2` are a series too
        raise ambiguous("image", "--image_column", cells | more, values)
    return rivals[0] + [ref for refs in more.values() for ref in refs]


def read_videos(
    values: dict[str, Any], roles: Roles, folders: tuple[str, ...], used: set[str], has_images: bool
) -> list[VideoRef]:
    """Beside images, a lone `video` that the prompt does not place may only say where those were taken from."""
    tiers = (filled(values, (tier,)) for tier in roles.video)
    # A `video` may be an id, with the file in `video_path`.
    cells = next((each for each in tiers if any(map(looks_like_video, each.values()))), filled(values, roles.video))
    parts = list(_parts(values, roles)) if cells else []
    is_placed = roles.video_named or any(is_video_part(part) or VIDEO_MARKER in _text(part) for part in parts)
    if (has_images or any(map(_is_image, parts))) and not is_placed:
        cells = {name: value for name, value in cells.items() if isinstance(value, list)}
    used.update(cells)
    found = [read_video_refs(value, folders, frame_rate(values)) for value in cells.values()]
    if not roles.video_named and any(refs != found[0] for refs in found):
        raise ambiguous("video", "--video_column", cells, values)
    return [ref for refs in (found if roles.video_named else found[:1]) for ref in refs]


def frame_rate(values: dict[str, Any]) -> object:
    """The cell that gives the rate of the row's lists of frames."""
    cells = {plain_name(column): value for column, value in values.items() if value is not None}
    return next((cells[name] for name in RATE_NAMES if name in cells), None)


def _parts(values: dict[str, Any], roles: Roles) -> Iterator[object]:
    """The texts and typed parts of whatever may hold the question, as the data has them."""
    for column in columns_in(roles.prompt, roles.conversation, roles.problem):
        value = cell(values, column)
        turns = [turn for turn in as_turns(value) or () if isinstance(turn, dict)]
        for content in [turn.get("content") or turn.get("value") for turn in turns] or [value]:
            yield from content if isinstance(content, list) else [content]


def _text(part: object) -> str:
    return str(part.get("text") if isinstance(part, dict) else part)


def _is_image(part: object) -> bool:
    return "</img>" in _text(part) or (isinstance(part, dict) and bool(part.get("image") or part.get("image_url")))
