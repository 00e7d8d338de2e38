"""ms-swift's grounding rows, whose texts have <ref-object> and <bbox> in place of the entries of `objects`."""

import json
import re
from typing import Any

from vlm_grpo.data.images import upright_size
from vlm_grpo.data.layouts.chat import as_turns
from vlm_grpo.data.layouts.columns import Roles, columns_in
from vlm_grpo.data.layouts.golds import as_value
from vlm_grpo.data.rows import LayoutError
from vlm_grpo.errors import DataError

PLACEHOLDER = re.compile(r"<ref-object>|(?:<bbox>)+")


def with_objects(values: dict[str, Any], roles: Roles, images: list[Any]) -> dict[str, Any]:
    """The row with its placeholders filled in order. Boxes are in pixels, and boxes in a row become one list."""
    objects = as_value(values.get("objects"))
    if isinstance(objects, list) and objects and all(isinstance(item, dict) for item in objects):  # before ms-swift 3
        lists = {new: [item.get(old) for item in objects] for new, old in (("ref", "caption"), ("bbox", "bbox"))}
        objects = lists | {"bbox_type": objects[0].get("bbox_type"), "image_id": [it.get("image") for it in objects]}
    if not isinstance(objects, dict) or not objects.keys() & {"ref", "bbox"}:
        return values
    waiting = {name: list(objects[name]) if isinstance(objects.get(name), list) else [] for name in ("ref", "bbox")}

    def entry(match: re.Match[str]) -> str:
        name, count = ("ref", 1) if match[0] == "<ref-object>" else ("bbox", match[0].count("<"))
        taken, waiting[name] = waiting[name][:count], waiting[name][count:]
        if len(taken) < count or None in taken:
            raise DataError(f"it has more {match[0]:.12} placeholders than `objects.{name}` has entries. Add them.")
        if name == "ref":
            return str(taken[0])
        boxes = [_in_pixels(box, objects, images) for box in taken]
        return json.dumps(boxes if count > 1 else boxes[0])

    def fill(value: Any) -> Any:
        if isinstance(value, str):
            return value if "</bbox>" in value else PLACEHOLDER.sub(entry, value)  # a pair of tags is the text's own
        if isinstance(value, dict):
            return {key: fill(item) for key, item in value.items()}
        return [fill(item) for item in value] if isinstance(value, list) else value

    spoken = columns_in(roles.history, roles.prompt, roles.conversation, roles.problem, roles.worked, roles.solution)
    columns = dict.fromkeys(column for column in spoken if column in values)
    return values | {column: fill(as_turns(values[column]) or values[column]) for column in columns}


def _in_pixels(box: Any, objects: dict[str, Any], images: list[Any]) -> Any:
    kind, owners = objects.get("bbox_type") or "real", objects.get("image_id")
    if any(owners) if isinstance(owners, list) else owners:
        raise DataError("its boxes are not all on its first image, which is the one that rewards use. Put that first.")
    if not (isinstance(box, list) and len(box) in (2, 4) and all(isinstance(side, int | float) for side in box)):
        raise DataError(f"`objects.bbox` holds {box!r:.60}. Give a list of boxes, each [x1, y1, x2, y2] or [x, y].")
    if kind == "real":
        return box
    scale = {"norm1": 1, "norm_1": 1, "norm_1000": 1000}.get(str(kind))
    if not (scale and images):
        raise DataError(f"its bbox_type is {kind!r:.30}. Use `real`, or `norm1` with an `images` column.")
    try:
        size = upright_size(images[0])
    except DataError as error:  # not the row's fault, which would stay in the cache after the image is put right
        raise LayoutError(f"its boxes are fractions of an image's size, but {error}") from error
    return [round(side / scale * size[at % 2], 1) for at, side in enumerate(box)]
