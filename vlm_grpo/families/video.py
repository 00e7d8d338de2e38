"""Rows with videos: what the families that take them have in common."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from PIL.Image import Image
from torch import Tensor

from vlm_grpo.clips import Clip
from vlm_grpo.errors import DataError
from vlm_grpo.families.base import Family
from vlm_grpo.families.template import SEAM
from vlm_grpo.records import Example, Media, Prompt

if TYPE_CHECKING:
    from vlm_grpo.data.video import Video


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
        places = self._places(example, text)
        plans = [self._plan(example, video) for video in example.videos]
        filled = self._fill(text, [plan.text for plan in plans])
        self._check_length(example, *self._count(example, filled), self.counts_exactly or not example.images)

        media = [Media(self._resize(image), image.size) for image in example.images]
        shown: list[Image | Clip] = [each.image for each in media]
        clips: list[Clip] = []
        for plan, place in zip(plans, places, strict=True):
            clips.append(self._decode(plan, images_before=place - len(clips)))
            shown.insert(place, clips[-1])
        engine_text = self._fill(text, [plan.engine_text for plan in plans])
        ids, vision, positions = self._expand_mixed(example, engine_text if self.engine_takes_frames else filled, shown)
        self._check_length(example, len(ids), sum(token in self.banned_ids for token in ids))
        return Prompt(
            ids,
            media,
            vision,
            clips,
            example=example,
            text=text.replace(SEAM, ""),
            engine_ids=self.template.tokenize(engine_text),
            positions=positions,
        )

    def planned_tokens(self, example: Example) -> tuple[int, int] | None:
        if not example.videos:
            return None
        text = self._prompt_text(example)
        self._places(example, text)
        return self._count(example, self._fill(text, [self._plan(example, video).text for video in example.videos]))

    def _places(self, example: Example, text: str) -> list[int]:
        """Where each video stands among the row's images and videos."""
        image, video = self.processor.image_token, self.processor.video_token
        found = re.findall(f"{re.escape(image)}|{re.escape(video)}", text)
        if (found.count(image), found.count(video)) != (len(example.images), len(example.videos)):
            raise DataError(
                f"{example.origin} has {len(example.videos)} video(s) and {len(example.images)} image(s), but the chat "
                f"template wrote {found.count(video)} and {found.count(image)} placeholder(s). Give the row a "
                "conversational prompt with its videos in a user turn, and use a chat template that takes video."
            )
        return [place for place, token in enumerate(found) if token == video]

    def _fill(self, text: str, replacements: list[str]) -> str:
        first, *rest = text.split(self.processor.video_token)
        return first + "".join(new + part for new, part in zip(replacements, rest, strict=True))

    def _count(self, example: Example, filled: str) -> tuple[int, int]:
        """All tokens and the visual ones, of a text that has its videos expanded and one placeholder per image."""
        ids, sizes = self.template.tokenize(filled), [image.size for image in example.images]
        more = self._image_tokens_beside_video(sizes) - len(sizes)
        return len(ids) + more, sum(token in self.banned_ids for token in ids) + more

    def _decode(self, plan: ClipPlan, images_before: int) -> Clip:
        frames, times = plan.video.sample(plan.size, self.frames_per_patch), plan.video.times(self.frames_per_patch)
        return Clip(frames, times, plan.metadata, images_before if self.engine_takes_frames else None)

    # ---- what a family fills in

    def _plan(self, example: Example, video: Video) -> ClipPlan:
        raise NotImplementedError

    def _image_tokens_beside_video(self, sizes: list[tuple[int, int]]) -> int:
        return self._image_tokens(sizes)

    def _expand_mixed(
        self, example: Example, text: str, shown: list[Image | Clip]
    ) -> tuple[list[int], dict[str, Tensor], Tensor]:
        """The ids, the tower's inputs and the positions. `shown` is in the order of the prompt."""
        raise NotImplementedError


def even_metadata(frames: int, fps: float) -> dict[str, Any]:
    """Of a video that is nothing but its sampled frames."""
    return {"fps": fps, "total_num_frames": frames, "frames_indices": list(range(frames)), "duration": frames / fps}
