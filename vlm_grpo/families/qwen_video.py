"""Video in Qwen2-VL to Qwen3.5.

The tower treats an image as a video of one pair of frames, and the model overwrites a placeholder's embedding. So a
video goes in as an image with a longer time axis. The tower then runs once per pass, whatever a rank's rows hold.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import ProcessorMixin
from transformers.video_utils import VideoMetadata

from vlm_grpo.clips import Clip
from vlm_grpo.families.qwen import QwenVL
from vlm_grpo.families.video import ClipPlan, VideoFamily, even_metadata
from vlm_grpo.records import Example

if TYPE_CHECKING:
    from vlm_grpo.data.video import Video

AS_GIVEN = {"do_resize": False, "do_sample_frames": False, "cap_pixels_per_frame": False}


class Qwen2VL(VideoFamily, QwenVL):
    """Each pair of frames is one step along the time axis."""

    frames_per_patch = 2

    def model_ids(self, input_ids: Tensor) -> Tensor:
        return input_ids.masked_fill(input_ids == self.config.video_token_id, self.config.image_token_id)

    def _engine_processor(self) -> ProcessorMixin:
        processor = super()._engine_processor()
        processor.video_processor = copy.deepcopy(processor.video_processor)
        vars(processor.video_processor).update(AS_GIVEN)
        return processor

    def _plan(self, example: Example, video: Video) -> ClipPlan:
        frames, patch = len(video.times(self.frames_per_patch)), self.processor.video_processor.patch_size
        most = max(self.factor**2, min(video.frame_pixels(self.frames_per_patch), self.max_pixels))
        height, width = self._size_within(*video.size[::-1], min(self.min_pixels, most), most)
        metadata = even_metadata(frames, self._fps(example, video))
        grid = torch.tensor([[frames // self.frames_per_patch, height // patch, width // patch]])
        processed = {"video_grid_thw": grid, "video_metadata": [VideoMetadata(**metadata)]}
        text = self.processor.replace_video_token(processed, 0)
        return ClipPlan(video, (width, height), metadata, text, self.processor.video_token)

    def _expand_mixed(
        self, example: Example, text: str, shown: list[Image | Clip]
    ) -> tuple[list[int], dict[str, Tensor], Tensor]:
        pixels, grids = zip(*map(self._patches, shown), strict=True)
        of_images = [grid for grid, item in zip(grids, shown, strict=True) if not isinstance(item, Clip)]
        ids = self._expanded_ids(example, text, {"image_grid_thw": of_images}, len(of_images))
        blocks: list[Tensor] = []
        for grid, item in zip(grids, shown, strict=True):
            block = self._block(*grid.tolist())
            blocks += self._clip_blocks(block, item) if isinstance(item, Clip) else [block]
        vision = {"pixel_values": torch.cat(pixels), "image_grid_thw": torch.stack(grids)}
        return ids, vision, self._place(ids, blocks)

    def _patches(self, item: Image | Clip) -> tuple[Tensor, Tensor]:
        if not isinstance(item, Clip):
            processed = self.processor.image_processor(images=[item], do_resize=False, return_tensors="pt")
            return processed["pixel_values"], processed["image_grid_thw"][0]
        processed = self.processor.video_processor(videos=[np.array(item.frames)], return_tensors="pt", **AS_GIVEN)
        return processed["pixel_values_videos"], processed["video_grid_thw"][0]

    def _fps(self, example: Example, video: Video) -> float:
        """The rate of the sampled frames, as the model is told it."""
        return video.fps(self.frames_per_patch)

    def _clip_blocks(self, block: Tensor, clip: Clip) -> list[Tensor]:
        """The positions of each run of a clip's tokens, from those of its whole grid."""
        return [block]


class Qwen25VL(Qwen2VL):
    """The time axis counts seconds."""

    def _fps(self, example: Example, video: Video) -> float:
        pairs = len(video.times(self.frames_per_patch)) // self.frames_per_patch
        # vLLM reads positions from a table, so clips of very many hours are played faster.
        room = self.config.text_config.max_position_embeddings / len(example.videos)
        longest = room / pairs / self.config.vision_config.tokens_per_second
        return self.frames_per_patch / _in_bf16(min(self.frames_per_patch / super()._fps(example, video), longest))

    def _clip_blocks(self, block: Tensor, clip: Clip) -> list[Tensor]:
        step = _in_bf16(self.frames_per_patch / clip.metadata["fps"]) * self.config.vision_config.tokens_per_second
        return [torch.cat([(block[:1].double() * step).long(), block[1:]])]


class Qwen3VL(Qwen2VL):
    """Each pair of frames is placed as an image is, after its time in words."""

    def _clip_blocks(self, block: Tensor, clip: Clip) -> list[Tensor]:
        return [block[:, block[0] == 0]] * (len(clip.frames) // self.frames_per_patch)


def _in_bf16(seconds: float) -> float:
    """vLLM casts the seconds per pair of frames to its dtype. What bf16 holds gives the same positions in all."""
    return torch.tensor(seconds).bfloat16().item()
