"""Qwen2-VL to Qwen3.5, and GLM-4V: images at their own resolution, with three position axes."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from qwen_vl_utils.vision_process import MAX_RATIO, smart_resize
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as vision_ops
from transformers import ProcessorMixin

from vlm_grpo.clips import Clip
from vlm_grpo.errors import ConfigError
from vlm_grpo.families.base import DEFAULT_MAX_PIXELS, Family, Shown
from vlm_grpo.records import Example, Prompt


class QwenVL(Family):
    counts_exactly = splits_features = tower_takes_segments = True
    processor_options = {"do_resize": False}
    tower_inputs = ("pixel_values", "image_grid_thw")
    frames = 1  # how many times the processor's limits count an image's pixels

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions

    def save_for_engine(self, folder: str | Path) -> None:
        self.config.save_pretrained(folder)
        self._engine_processor().save_pretrained(folder)

    def _engine_processor(self) -> ProcessorMixin:
        # The images come resized, and a second resize is not always the identity, so leave it no reason to act.
        processor = copy.copy(self.processor)
        processor.image_processor = copy.deepcopy(processor.image_processor)
        processor.image_processor.size["shortest_edge"] = self.factor**2
        processor.image_processor.size["longest_edge"] = self.frames * max(self.max_pixels, 4 * self.factor**2)
        return processor

    def _limit_pixels(self, min_pixels: int | None, max_pixels: int | None) -> None:
        image_processor = self.processor.image_processor
        size = image_processor.size
        self.factor = image_processor.patch_size * image_processor.merge_size  # the side of one token
        self.max_pixels = max_pixels or max(
            min(size["longest_edge"] // self.frames, DEFAULT_MAX_PIXELS), min_pixels or 0
        )
        self.min_pixels = min_pixels or min(size["shortest_edge"] // self.frames, self.max_pixels)
        if self.max_pixels < max(self.min_pixels, self.factor**2):
            raise ConfigError(
                f"max_pixels={self.max_pixels:,} is under min_pixels={self.min_pixels:,} or under one image token "
                f"({self.factor} × {self.factor} = {self.factor**2:,} pixels). Raise max_pixels."
            )
        # Saved with the model, so that it is later served at the size that it was trained at.
        size["shortest_edge"], size["longest_edge"] = self.frames * self.min_pixels, self.frames * self.max_pixels

    def _image_tokens(self, example: Example) -> int:
        return sum(math.prod(self._target_size(*image.size)) // self.factor**2 for image in example.images)

    def _resize(self, image: Image.Image) -> Image.Image:
        size = self._target_size(*image.size)
        if size == image.size:
            return image.copy()
        # The processor's own interpolation, which is not Pillow's to the last bit.
        pixels = vision_ops.resize(vision_ops.pil_to_tensor(image), list(size[::-1]), InterpolationMode.BICUBIC)
        return vision_ops.to_pil_image(pixels)

    def _target_size(self, width: int, height: int) -> tuple[int, int]:
        return self._size_within(width, height, self.min_pixels, self.max_pixels)

    def _size_within(self, width: int, height: int, least: int, most: int) -> tuple[int, int]:
        thinnest = -(-max(height, width) // MAX_RATIO)  # a thinner image is stretched, since Qwen refuses it
        sides = smart_resize(max(height, thinnest), max(width, thinnest), self.factor, least, most)
        rows, columns = (max(1, side // self.factor) for side in sides)
        # Rounding a short side up to one token, or both sides up to min_pixels, can pass the upper limit.
        while rows * columns * self.factor**2 > most or max(rows, columns) > MAX_RATIO * min(rows, columns):
            rows, columns = (rows - 1, columns) if rows > columns else (rows, columns - 1)
        return columns * self.factor, rows * self.factor

    def _blocks(self, grid: list[int], item: Image.Image | Clip) -> list[Tensor]:
        """[3, tokens] for each run of an item's tokens: their time, row and column in its grid of patches."""
        (times, height, width), merge = grid, self.processor.image_processor.merge_size
        axes = torch.arange(times), torch.arange(height // merge), torch.arange(width // merge)
        return [torch.cartesian_prod(*axes).T]

    def _positions(self, ids: list[int], vision: dict[str, Tensor], shown: Shown) -> Tensor:
        """Text counts on along all three axes, and each block counts from where it starts.

        What follows a block starts after its largest position, as in vLLM. Transformers ignores the time axis there.
        """
        grids = vision["image_grid_thw"].tolist() if shown else []
        blocks = [block for grid, item in zip(grids, shown, strict=True) for block in self._blocks(grid, item)]
        parts, done, position = [], 0, 0
        for block in blocks:
            text = next(at for at in range(done, len(ids)) if ids[at] in self.banned_ids) - done
            parts += [torch.arange(text).expand(3, -1) + position, block + position + text]
            done, position = done + text + block.size(1), position + text + int(block.max()) + 1
        return torch.cat([*parts, torch.arange(len(ids) - done).expand(3, -1) + position], dim=1)

    def _row_inputs(self, prompts: Sequence[Prompt], input_ids: Tensor) -> dict[str, Tensor]:
        rows = [
            torch.cat([prompt.positions, prompt.positions[:, -1:] + 1 + torch.arange(rest)], dim=1)
            for prompt in prompts
            for rest in [input_ids.size(1) - len(prompt.ids)]
        ]
        return {"position_ids": torch.stack(rows, dim=1).to(input_ids.device)}


class GLM4V(QwenVL):
    frames = 2
