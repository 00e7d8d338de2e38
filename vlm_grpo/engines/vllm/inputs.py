"""Images and clips, as vLLM takes them."""

from typing import Any

import numpy as np

from vlm_grpo.engines.vllm.messages import Request
from vlm_grpo.engines.vllm.settings import VLLMSettings
from vlm_grpo.records import WHOLE_IMAGES

STEP_TOKENS = 4096  # the least that vLLM computes in one step by default
WIDE_STEP, WIDEST_STEP = 8192, 32768  # its default on a GPU, and as far as we raise it: a step takes memory


def vllm_prompt(request: Request) -> dict[str, Any]:
    prompt: dict[str, Any] = {"prompt_token_ids": request.engine_ids}
    images = list(request.images)
    videos: list[Any] = []
    for clip in reversed(request.clips):
        if clip.images_before is None:
            videos.insert(0, (np.array(clip.frames), clip.metadata | {"do_sample_frames": False}))
        else:
            images[clip.images_before : clip.images_before] = clip.frames
            prompt["mm_processor_kwargs"] = dict(WHOLE_IMAGES)
    if media := {kind: items for kind, items in (("image", images), ("video", videos)) if items}:
        prompt["multi_modal_data"] = media
    return prompt


def media_arguments(settings: VLLMSettings) -> dict[str, Any]:
    """Of `vllm.LLM`."""
    # Frames may come as images, and then only the context bounds their number.
    images = settings.max_model_length if settings.max_videos else settings.max_images
    arguments: dict[str, Any] = {
        # With a limit of 0, vLLM builds no vision tower, and so cannot take the policy's.
        "limit_mm_per_prompt": {"image": max(images, 1), "video": settings.max_videos},
        # A group of one turn is one request, and its image seldom comes back.
        "mm_processor_cache_gb": 4 if settings.several_turns else 0,
    }
    if settings.max_videos:  # on the device, vLLM would give frames the mean and deviation that are meant for images
        arguments["mm_device_do_normalize"] = False
    if settings.max_videos and settings.max_model_length > STEP_TOKENS:
        # A whole video must fit the encoder's cache, which is as large as a step.
        arguments["max_num_batched_tokens"] = min(max(settings.max_model_length, WIDE_STEP), WIDEST_STEP)
    return arguments
