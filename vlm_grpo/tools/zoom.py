"""The `zoom` environment: the model asks for a region, and gets it cut from the image at full resolution."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from PIL import Image

from vlm_grpo.rewards.graders.coordinates import EXTENTS, row_frame

SMALLEST_SIDE = 4  # pixels of the original
LARGEST_RATIO = 100
CORNERS = {
    "original": "[x1, y1, x2, y2], in pixels of the image at its original size",
    "resized": "[x1, y1, x2, y2], in pixels of the image as you see it",
    "thousandths": "[x1, y1, x2, y2], from 0 to 1000 along each side of the image",
    "thousandths_yx": "[y1, x1, y2, x2], from 0 to 1000 along each side of the image",
    "fractions": "[x1, y1, x2, y2], from 0 to 1 along each side of the image",
}


class BadRequest(ValueError):
    """The model's mistake, which it reads as the result."""


class Zoom:
    """Its tool has the name and the arguments that Qwen3-VL and DeepEyes were trained with."""

    def __init__(self, pixels: int = 512 * 512) -> None:
        self._pixels = pixels
        self._forget()

    def reset(
        self,
        images: Sequence[Image.Image] = (),
        resized_images: Sequence[Image.Image] = (),
        box_convention: str = "thousandths",
        **row: object,
    ) -> None:
        self._images, self._convention = list(images), box_convention
        self._seen_sizes = [image.size for image in resized_images or images]

    def image_zoom_in_tool(self, bbox_2d: list[float], label: str = "", img_idx: int = 0) -> list[dict[str, Any]]:
        """Enlarge a region of an image, to see details that are too small to read.

        Args:
            bbox_2d: The region's top left and bottom right corners.
            label: What is in the region.
            img_idx: Which of the user's images, counted from 0.
        """
        if not self._images:
            raise BadRequest("There is no image to zoom into.")
        if type(img_idx) is not int or not 0 <= img_idx < len(self._images):
            raise BadRequest(f"img_idx must be from 0 to {len(self._images) - 1}: only the user's images can be cut.")
        image = self._images[img_idx]
        box = self._box(bbox_2d, image.size, self._seen_sizes[img_idx])
        crop = image.crop(box)
        scale = math.sqrt(self._pixels / (crop.width * crop.height))
        crop = crop.resize((max(1, round(crop.width * scale)), max(1, round(crop.height * scale))))
        return [{"type": "image", "image": crop, "box": box, "source": img_idx}]

    def _box(self, corners: Sequence[float], size: tuple[int, int], seen: tuple[int, int]) -> tuple[int, int, int, int]:
        """In pixels of the original, and clamped to it."""
        is_four = isinstance(corners, list | tuple) and len(corners) == 4
        if not is_four or not all(type(value) in (int, float) and abs(value) < 1e9 for value in corners):
            raise BadRequest(f"bbox_2d must be four numbers: {CORNERS[self._convention]}.")
        frame = row_frame({"box_convention": self._convention, "original_size": size, "resized_size": seen})
        pixels = frame.answer(corners)
        if pixels[0] >= pixels[2] or pixels[1] >= pixels[3]:
            raise BadRequest("The box is empty. Give its top left corner first, and then its bottom right corner.")
        left, top, right, bottom = (min(max(round(value), 0), size[at % 2]) for at, value in enumerate(pixels))
        if pixels[0] >= size[0] or pixels[1] >= size[1] or pixels[2] <= 0 or pixels[3] <= 0:
            whole = EXTENTS.get(self._convention.removesuffix("_yx"), seen if self._convention == "resized" else size)
            raise BadRequest(f"The box is outside the image, which is [0, 0, {whole[0]}, {whole[1]}].")
        short, long = sorted((right - left, bottom - top))
        if short < SMALLEST_SIDE or long > LARGEST_RATIO * short:
            raise BadRequest("The box is too small or too thin to show anything. Give a larger one.")
        return left, top, right, bottom

    def _forget(self) -> None:
        """An idle environment must not keep a decoded image."""
        self._images = []


def name_coordinates(schema: dict[str, Any], convention: str) -> dict[str, Any]:
    """Tell the model in which coordinates the tool takes a box."""
    if schema["function"]["name"] == Zoom.image_zoom_in_tool.__name__:
        schema = copy.deepcopy(schema)
        box = schema["function"]["parameters"]["properties"]["bbox_2d"]
        box["description"] = f"{box['description'].removesuffix('.')}: {CORNERS[convention]}."
    return schema
