"""What a tool or `reset` returned, as the parts of a message, and the bounds on such values."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vlm_grpo.data.images import decode_image
from vlm_grpo.data.layouts.chat import Part, text_part
from vlm_grpo.data.limits import MAX_DEPTH, MAX_ROW_PIXELS, MAX_TEXT_CHARACTERS
from vlm_grpo.errors import DataError
from vlm_grpo.markers import text_of
from vlm_grpo.records import Crop, Message
from vlm_grpo.tools.environments import ToolError

MAX_BITS = 2000  # of an integer; `torch.load` cannot read a checkpoint that holds a much longer one
FILE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")
SMALLEST_SIDE = 32  # of an array that is taken for an image; NumPy would print only its corners
BLANK = (128, 128, 128)
HOW = 'Return text, a Pillow image, or a list of {"type": "text", "text": ...} and {"type": "image", "image": image}.'


class TooLarge(ToolError):
    """The model's arguments may be the cause, so in an episode it reads this as an error."""


@dataclass(frozen=True)
class ToolResult:
    content: str | list[Part]  # of plain values: an image part stands for the next of `images`
    images: list[Image.Image] = field(default_factory=list)
    crops: list[Crop | None] = field(default_factory=list)
    failed: bool = False
    name: str = ""  # of the tool

    @classmethod
    def of_error(cls, error: BaseException | str) -> "ToolResult":
        return cls(str({"error": str(error)[:MAX_TEXT_CHARACTERS]}), failed=True)

    @classmethod
    def of(cls, returned: object, what: str, blank: bool = False) -> "ToolResult":
        """As in TRL, a list holds content blocks, and anything else becomes its `str`. No image is passed over."""
        try:
            _check_size(returned)
        except OverflowError as error:
            raise TooLarge(f"{what} returned a result that {error}. Return less.") from None
        items: list[Any] = list(returned) if isinstance(returned, list | tuple) else [returned]
        if not any(isinstance(item, Image.Image) or _is_block(item) for item in items):
            return cls(_text(returned, what))
        parts: list[Part] = []
        images, crops = [], []
        for item in items:
            block = {"type": "image", "image": item} if isinstance(item, Image.Image) else item
            block = block if _is_block(block) else {"type": "text", "text": block}
            if block["type"] == "image" and isinstance(image := block.get("image"), Image.Image):
                if not image.width or not image.height:
                    return cls.of_error("The image is empty.")
                try:
                    image = decode_image(image)
                except DataError as error:
                    raise ToolError(f"{what} returned an unusable image ({error.__cause__ or error}).") from error
                images.append(Image.new("RGB", image.size, BLANK) if blank else image)
                crops.append(_crop(block, what))
                parts.append({"type": "image"})
            elif block["type"] == "text" and "text" in block:
                parts.append(text_part(_text(block["text"], what)))
            else:
                shown = f"a block of the type {block['type']!r:.40} with the keys {list(block)}"
                raise ToolError(f"{what} returned {shown}, which the model cannot be given. {HOW}")
        return cls(joined(parts), images, crops)

    @property
    def message(self) -> Message:
        return {"role": "tool", "name": self.name, "content": self.content}

    @property
    def text(self) -> str:
        return text_of(self.message)


def parts_of(message: Message) -> list[Part]:
    content = message.get("content") or ""
    return [text_part(content)] if isinstance(content, str) else list(content)


def joined(parts: list[Part]) -> list[Part]:
    """Texts in a row as one. Two halves could make a special token, and some templates trim each or read only one."""
    whole: list[Part] = []
    for part in parts:
        goes_on = whole and whole[-1]["type"] == part["type"] == "text"
        whole.append(text_part(whole.pop()["text"] + part["text"]) if goes_on else part)
    return whole


def plain(value: object, allow_nan: bool = True) -> Any:
    """A copy that a checkpoint can hold."""
    if any(isinstance(item, int) and item.bit_length() > MAX_BITS for item in _walk(value)):
        raise OverflowError("holds too long a number")
    return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=allow_nan).encode(errors="replace"))


def _walk(value: object, depth: int = MAX_DEPTH) -> Iterator[object]:
    """The value, and all that is inside it."""
    if depth < 0:
        raise OverflowError(f"is nested over {MAX_DEPTH} deep")
    yield value
    value = getattr(value, "__dict__", ()) if is_dataclass(type(value)) else value
    if isinstance(value, dict | list | tuple | set | deque):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _walk(item, depth - 1)


def _check_size(value: object) -> None:
    characters = pixels = 0
    for item in _walk(value):
        characters += max(len(item), 1) if isinstance(item, str | bytes) else 1
        pixels += item.width * item.height if isinstance(item, Image.Image) else 0
        if characters > MAX_TEXT_CHARACTERS or pixels > MAX_ROW_PIXELS:
            raise OverflowError(f"has over {MAX_TEXT_CHARACTERS:,} characters or {MAX_ROW_PIXELS:,} pixels")


def _is_block(item: object) -> bool:
    """A record of the tool's own may have a `type` too, so it must also have the field of that name."""
    if not isinstance(item, dict):
        return False
    return (kind := item.get("type")) in ("image", "image_url") or (kind in ("text", "video", "audio") and kind in item)


def _text(value: object, what: str) -> str:
    if any(map(_is_image, _walk(value))):
        raise ToolError(f"{what} returned an image in or as a {type(value).__name__}, where it would be lost. {HOW}")
    if isinstance(value, Iterator):
        raise ToolError(f"{what} returned a {type(value).__name__}, whose items would be lost. {HOW}")
    try:
        return str(value).encode(errors="replace").decode()
    except (RecursionError, ValueError) as error:  # objects of its own within each other, or a huge number
        raise TooLarge(f"{what} returned a result that cannot be written out ({error}). Return less.") from None


def _is_image(value: object) -> bool:
    """Also as a file's bytes, or as an array of pixels. A small array may be meant as numbers."""
    if isinstance(value, bytes | bytearray):
        return value.startswith(FILE_SIGNATURES)
    shape = value.shape if isinstance(value, np.ndarray | Tensor) else ()
    return isinstance(value, Image.Image) or sum(side >= SMALLEST_SIDE for side in shape) >= 2


def _crop(block: Part, what: str) -> Crop | None:
    if block.get("box") is None:
        return None
    try:
        left, top, right, bottom = (round(float(value)) for value in block["box"])
        return Crop(int(block.get("source", 0)), (left, top, right, bottom))
    except (TypeError, ValueError, OverflowError):
        raise ToolError(
            f"{what} returned an image with the box {block['box']!r:.80}. Give four numbers, in pixels of the row's "
            "image, and that image's number as `source`."
        ) from None
