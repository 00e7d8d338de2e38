"""SmolVLM and Idefics3: each image becomes square tiles of a fixed number of tokens."""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as vision_ops
from transformers import PreTrainedConfig
from transformers.video_utils import VideoMetadata

from vlm_grpo.data.video import Video
from vlm_grpo.errors import ConfigError
from vlm_grpo.families.base import DEFAULT_MAX_PIXELS, Expanded, Family, Shown
from vlm_grpo.families.template import Processor
from vlm_grpo.families.video import ClipPlan, VideoFamily, even_metadata
from vlm_grpo.records import WHOLE_IMAGES, Clip, Example, Span


class SmolVLM(Family):
    """The tiles are all of one size, so there is no padding for `pixel_attention_mask` to mark."""

    processor_options = {"return_row_col_info": True}

    def _tower_output(self, features: Tensor) -> SimpleNamespace:
        return SimpleNamespace(pooler_output=features[0].unflatten(0, (-1, self.processor.image_seq_len)))

    def _limit_pixels(self, min_pixels: int | None, max_pixels: int | None) -> None:
        """The processor scales every image to one longest edge, so the limits choose that edge, in whole tiles."""
        image_processor = self.processor.image_processor
        token_side = self.config.vision_config.patch_size * self.config.scale_factor
        tile, edge = image_processor.max_image_size["longest_edge"], image_processor.size["longest_edge"]
        least = math.ceil(math.sqrt(min_pixels or 0))
        most = math.isqrt(max_pixels) if max_pixels else max(math.isqrt(DEFAULT_MAX_PIXELS), tile, least + tile - 1)
        if most < tile:
            tile = most // token_side * token_side
        if tile == 0 or most // tile * tile < least:
            raise ConfigError(
                f"No image size lies between min_pixels={min_pixels} and max_pixels={max_pixels}: this model takes "
                f"squares whose side is a multiple of {tile or token_side} pixels. Raise max_pixels."
            )
        edge = min(max(edge, math.ceil(least / tile) * tile), most // tile * tile)
        image_processor.max_image_size = {"longest_edge": tile}
        image_processor.size["longest_edge"] = edge
        self.processor.image_seq_len = (tile // token_side) ** 2

    def _image_tokens(self, example: Example) -> int:
        """The tokens between the tiles are not counted."""
        count = self.processor.image_processor.get_number_of_image_patches
        tiles = (1 if example.videos else max(count(each.height, each.width, {})[0], 1) for each in example.images)
        return sum(tiles) * self.processor.image_seq_len

    def _resize(self, image: Image.Image) -> Image.Image:
        """The processor's own first step. It then finds nothing to do there, so the tiles are those of the original."""
        processor = self.processor.image_processor
        if max(image.size) <= processor.size["longest_edge"]:
            return image.copy()
        pixels = processor.resize(vision_ops.pil_to_tensor(image), processor.size, resample=processor.resample)
        return vision_ops.to_pil_image(pixels)

    def _join_vision(self, spans: Sequence[Span]) -> dict[str, Tensor]:
        return {"pixel_values": torch.cat([span.vision["pixel_values"] for span in spans], dim=1)}


class SmolVLM2(VideoFamily, SmolVLM):
    """Each frame of a video is an image of one tile, after its time in words."""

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

    def _expand(self, example: Example, text: str, shown: Shown, **options: bool) -> Expanded:
        images = [image for item in shown for image in (item.frames if isinstance(item, Clip) else [item])]
        # vLLM takes these options per request, so beside a video an image is one tile too.
        return super()._expand(example, text, images, **(WHOLE_IMAGES if example.videos else {}))
