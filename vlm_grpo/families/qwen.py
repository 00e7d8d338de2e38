"""Qwen2-VL to Qwen3.5, and GLM-4V: images at their own resolution, with three position axes.

The tower treats an image as a video of one pair of frames, and the model overwrites a placeholder's embedding. So a
video goes in as an image with a longer time axis. The tower then runs once per pass, whatever a rank's rows hold.
"""

import copy
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from qwen_vl_utils.vision_process import MAX_RATIO, smart_resize
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as vision_ops
from transformers.video_utils import VideoMetadata

from vlm_grpo.data.video import Video
from vlm_grpo.errors import ConfigError
from vlm_grpo.families.base import DEFAULT_MAX_PIXELS, Expanded, Family, Shown
from vlm_grpo.families.video import ClipPlan, VideoFamily, even_metadata
from vlm_grpo.records import Clip, Example, Prompt

AS_GIVEN = {"do_resize": False, "do_sample_frames": False, "cap_pixels_per_frame": False}  # for a video processor


class QwenVL(Family):
    counts_exactly = splits_features = tower_takes_segments = True
    processor_options = {"do_resize": False}
    tower_inputs = ("pixel_values", "image_grid_thw")
    frames = 1  # how many times the processor's limits count an image's pixels

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions

    def save_for_engine(self, folder: str | Path) -> None:
        # The images come resized, and a second resize is not always the identity, so leave it no reason to act.
        processor = copy.copy(self.processor)
        processor.image_processor = copy.deepcopy(processor.image_processor)
        processor.image_processor.size["shortest_edge"] = self.factor**2
        processor.image_processor.size["longest_edge"] = self.frames * max(self.max_pixels, 4 * self.factor**2)
        if self.takes_video:
            processor.video_processor = copy.deepcopy(processor.video_processor)
            vars(processor.video_processor).update(AS_GIVEN)
        self.config.save_pretrained(folder)
        processor.save_pretrained(folder)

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


class Qwen2VL(VideoFamily, QwenVL):
    """Each pair of frames is one step along the time axis."""

    frames_per_patch = 2

    def model_ids(self, input_ids: Tensor) -> Tensor:
        return input_ids.masked_fill(input_ids == self.config.video_token_id, self.config.image_token_id)

    def _plan(self, example: Example, video: Video) -> ClipPlan:
        frames, patch = len(video.times(self.frames_per_patch)), self.processor.video_processor.patch_size
        most = max(self.factor**2, min(video.frame_pixels(self.frames_per_patch), self.max_pixels))
        width, height = self._size_within(*video.size, min(self.min_pixels, most), most)
        metadata = even_metadata(frames, self._fps(example, video))
        grid = torch.tensor([[frames // self.frames_per_patch, height // patch, width // patch]])
        processed = {"video_grid_thw": grid, "video_metadata": [VideoMetadata(**metadata)]}
        text = self.processor.replace_video_token(processed, 0)
        return ClipPlan(video, (width, height), metadata, text, self.processor.video_token)

    def _expand(self, example: Example, text: str, shown: Shown, **options: bool) -> Expanded:
        if not example.videos:
            return super()._expand(example, text, shown)
        pixels, grids = zip(*map(self._patches, shown), strict=True)
        of_images = [grid for grid, item in zip(grids, shown, strict=True) if not isinstance(item, Clip)]
        ids = self._expanded_ids(example, text, {"image_grid_thw": of_images}, len(of_images))
        return ids, {"pixel_values": torch.cat(pixels), "image_grid_thw": torch.stack(grids)}

    def _patches(self, item: Image.Image | Clip) -> tuple[Tensor, Tensor]:
        if not isinstance(item, Clip):
            processed = self.processor.image_processor(images=[item], do_resize=False, return_tensors="pt")
            return processed["pixel_values"], processed["image_grid_thw"][0]
        processed = self.processor.video_processor(videos=[np.array(item.frames)], return_tensors="pt", **AS_GIVEN)
        return processed["pixel_values_videos"], processed["video_grid_thw"][0]

    def _fps(self, example: Example, video: Video) -> float:
        """The rate of the sampled frames, as the model is told it."""
        return video.fps(self.frames_per_patch)


class Qwen25VL(Qwen2VL):
    """The time axis counts seconds."""

    def _fps(self, example: Example, video: Video) -> float:
        pairs = len(video.times(self.frames_per_patch)) // self.frames_per_patch
        # vLLM reads positions from a table, so clips of very many hours are played faster.
        room = self.config.text_config.max_position_embeddings / len(example.videos)
        longest = room / pairs / self.config.vision_config.tokens_per_second
        return self.frames_per_patch / _in_bf16(min(self.frames_per_patch / super()._fps(example, video), longest))

    def _blocks(self, grid: list[int], item: Image.Image | Clip) -> list[Tensor]:
        (block,) = super()._blocks(grid, item)
        seconds = _in_bf16(self.frames_per_patch / item.metadata["fps"]) if isinstance(item, Clip) else 0
        step = seconds * self.config.vision_config.tokens_per_second
        return [torch.cat([(block[:1].double() * step).long(), block[1:]])]


class Qwen3VL(Qwen2VL):
    """Each pair of frames is placed as an image is, after its time in words."""

    def _blocks(self, grid: list[int], item: Image.Image | Clip) -> list[Tensor]:
        times, height, width = grid
        return super()._blocks([1, height, width], item) * times


def _in_bf16(seconds: float) -> float:
    """vLLM casts the seconds per pair of frames to its dtype. What bf16 holds gives the same positions in all."""
    return torch.tensor(seconds).bfloat16().item()
