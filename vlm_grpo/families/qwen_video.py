"""Video in Qwen2-VL to Qwen3.5.

The tower treats an image as a video of one pair of frames, and the model overwrites a placeholder's embedding. So a
video goes in as an image with a longer time axis. The tower then runs once per pass, whatever a rank's rows hold.
"""

import copy

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import ProcessorMixin
from transformers.video_utils import VideoMetadata

from vlm_grpo.clips import Clip
from vlm_grpo.data.video import Video
from vlm_grpo.families.base import Expanded, Shown
from vlm_grpo.families.qwen import QwenVL
from vlm_grpo.families.video import ClipPlan, VideoFamily, even_metadata
from vlm_grpo.records import Example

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

    def _patches(self, item: Image | Clip) -> tuple[Tensor, Tensor]:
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

    def _blocks(self, grid: list[int], item: Image | Clip) -> list[Tensor]:
        (block,) = super()._blocks(grid, item)
        seconds = _in_bf16(self.frames_per_patch / item.metadata["fps"]) if isinstance(item, Clip) else 0
        step = seconds * self.config.vision_config.tokens_per_second
        return [torch.cat([(block[:1].double() * step).long(), block[1:]])]


class Qwen3VL(Qwen2VL):
    """Each pair of frames is placed as an image is, after its time in words."""

    def _blocks(self, grid: list[int], item: Image | Clip) -> list[Tensor]:
        times, height, width = grid
        return super()._blocks([1, height, width], item) * times


def _in_bf16(seconds: float) -> float:
    """vLLM casts the seconds per pair of frames to its dtype. What bf16 holds gives the same positions in all."""
    return torch.tensor(seconds).bfloat16().item()
