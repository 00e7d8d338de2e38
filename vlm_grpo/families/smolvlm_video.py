"""Video in SmolVLM2: each frame is an image of one tile, after its time in words."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.video_utils import VideoMetadata

from vlm_grpo.clips import WHOLE_IMAGES, Clip
from vlm_grpo.families.smolvlm import SmolVLM
from vlm_grpo.families.template import Processor
from vlm_grpo.families.video import ClipPlan, VideoFamily, even_metadata
from vlm_grpo.records import Example

if TYPE_CHECKING:
    from vlm_grpo.data.video import Video


class SmolVLM2(VideoFamily, SmolVLM):
    engine_takes_frames = True
    text_placeholders = ("<video>",)

    def __init__(self, config: PreTrainedConfig, processor: Processor, **limits: Any) -> None:
        super().__init__(config, processor, **limits)
        # With none of these, the processor puts its own in the wrong place, and warns of that for every row.
        self.template.options = {"processor_kwargs": {"fps": None}} | self.template.options

    def _plan(self, example: Example, video: Video) -> ClipPlan:
        """A frame has one size, so the budget of pixels limits their number."""
        tile = self.processor.image_processor.max_image_size["longest_edge"]
        if (most := max(2, video.sampling.total_pixels // tile**2)) < len(video.times()):
            video = replace(video, sampling=replace(video.sampling, max_frames=most))
        frames = len(video.times())
        metadata = even_metadata(frames, video.fps()) | {"duration": video.duration}
        processed = {"pixel_values": torch.empty(1, frames, 0), "video_metadata": [VideoMetadata(**metadata)]}
        text = self.processor.replace_video_token(processed, 0)
        one_tile = self.processor.replace_image_token({"rows": [[0]], "cols": [[0]]}, 0)
        return ClipPlan(video, (tile, tile), metadata, text, text.replace(one_tile, self.processor.image_token))

    def _image_tokens_beside_video(self, sizes: list[tuple[int, int]]) -> int:
        return len(sizes) * self.processor.image_seq_len

    def _expand_mixed(
        self, example: Example, text: str, shown: list[Image | Clip]
    ) -> tuple[list[int], dict[str, Tensor], Tensor]:
        images = [image for item in shown for image in (item.frames if isinstance(item, Clip) else [item])]
        ids, vision = self._expand(example, text, images)
        return ids, vision, self._positions(ids, vision)

    def _image_options(self, example: Example) -> dict[str, Any]:
        # vLLM takes these options per request, so beside a video an image is one tile too.
        return WHOLE_IMAGES if example.videos else {}
