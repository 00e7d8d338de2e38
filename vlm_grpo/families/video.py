"""Rows with videos: what the families that take them have in common."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from vlm_grpo.data.video import Video
from vlm_grpo.families.base import Family
from vlm_grpo.records import Clip, Example, Prompt


@dataclass(frozen=True)
class ClipPlan:
    """What a video becomes, known before any frame is decoded."""

    video: Video
    size: tuple[int, int]  # of a frame: width and height
    metadata: dict[str, Any]
    text: str  # what replaces its placeholder
    engine_text: str  # the same for an engine, which expands the rest itself


class VideoFamily(Family):
    takes_video = True
    frames_per_patch = 1
    engine_takes_frames = False  # vLLM has no video for this model, and gets each frame as an image

    def encode(self, example: Example) -> Prompt:
        if not example.videos:
            return super().encode(example)
        text = self._prompt_text(example)
        parts, plans = self._plans(example, text)
        filled = _fill(parts, [plan.text for plan in plans])
        self._check_length(example, *self._count(example, filled), self.counts_exactly or not example.images)

        clips: dict[int, Clip] = {}
        counts = accumulate(part.count(self.processor.image_token) for part in parts[:-1])
        for plan, images_before in zip(plans, counts, strict=True):
            clips[images_before + len(clips)] = self._decode(plan, images_before)
        engine_text = _fill(parts, [plan.engine_text for plan in plans])
        to_expand = engine_text if self.engine_takes_frames else filled
        span = self._span(example, to_expand, self.template.tokenize(engine_text), example.images, clips)
        return self._prompt(example, text, span)

    def planned_tokens(self, example: Example) -> tuple[int, int] | None:
        if not example.videos:
            return None
        parts, plans = self._plans(example, self._prompt_text(example))
        return self._count(example, _fill(parts, [plan.text for plan in plans]))

    def _plans(self, example: Example, text: str) -> tuple[list[str], list[ClipPlan]]:
        """The text around the videos, and what each becomes."""
        parts = self._split(example, text, "video", len(example.videos))
        self._split(example, text, "image", len(example.images))  # so that a fault is found before any decoding
        return parts, [self._plan(example, video) for video in example.videos]

    def _count(self, example: Example, filled: str) -> tuple[int, int]:
        """All tokens and the visual ones, of a text that has its videos expanded and one placeholder per image."""
        ids, more = self.template.tokenize(filled), self._image_tokens(example) - len(example.images)
        return len(ids) + more, self.visual_tokens(ids) + more

    def _decode(self, plan: ClipPlan, images_before: int) -> Clip:
        frames, times = plan.video.sample(plan.size, self.frames_per_patch), plan.video.times(self.frames_per_patch)
        return Clip(frames, times, plan.metadata, images_before if self.engine_takes_frames else None)

    def _plan(self, example: Example, video: Video) -> ClipPlan:
        raise NotImplementedError


def even_metadata(frames: int, fps: float) -> dict[str, Any]:
    """Of a video that is nothing but its sampled frames."""
    return {"fps": fps, "total_num_frames": frames, "frames_indices": list(range(frames)), "duration": frames / fps}


def _fill(parts: list[str], videos: list[str]) -> str:
    return "".join(part + video for part, video in zip(parts, [*videos, ""], strict=True))
