"""A row's video. It holds no pixels, and opens nothing until it is asked for its size or its frames."""

import random
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from PIL.Image import Image

from vlm_grpo.data.images import size_within
from vlm_grpo.data.layouts.video_refs import read_video_ref
from vlm_grpo.data.lazy_images import Size
from vlm_grpo.data.rows import VideoRef, blamed_on
from vlm_grpo.data.video.frame_list import FrameList
from vlm_grpo.data.video_sampling import Header, VideoSampling

if TYPE_CHECKING:
    from vlm_grpo.data.video.file import VideoFile


@dataclass(frozen=True, eq=False)
class Video:
    """In each method, `multiple` is the number of frames that a model takes together."""

    ref: VideoRef
    sampling: VideoSampling
    origin: str  # the row that a fault is blamed on
    shuffle_seed: int | None = None
    stand_in: "Video | None" = None

    @property
    def name(self) -> str:
        return self._source.name

    @property
    def size(self) -> Size:
        """Width and height, upright."""
        return self._header.size

    @property
    def duration(self) -> float:
        return self._header.duration

    def times(self, multiple: int = 1) -> list[float]:
        """In seconds, evenly spaced. The frame that is sampled for each is the one on screen at that time."""
        return self.sampling.times(self._header, multiple)

    def fps(self, multiple: int = 1) -> float:
        """The rate of the sampled frames."""
        times = self.times(multiple)
        return 1 / times[1] if len(times) > 1 else self._header.rate

    def frame_pixels(self, multiple: int = 1) -> int:
        """Each sampled frame's share of the pixel budget."""
        return self.sampling.total_pixels // len(self.times(multiple))

    def sample(self, size: Size | None = None, multiple: int = 1) -> list[Image]:
        """One RGB frame per time, of `size` or else within the budget. Every call decodes them again."""
        times, size = self.times(multiple), size or size_within(self.size, self.frame_pixels(multiple))
        shown = self.stand_in or self
        if self.stand_in:
            times = [shown._header.last * at / max(len(times) - 1, 1) for at in range(len(times))]
        with blamed_on(shown.origin):
            frames = shown._source.frames(times, size)
        if self.shuffle_seed is None:
            return frames
        order, draw = list(range(len(frames))), random.Random(self.shuffle_seed)
        while len(order) > 1 and order == sorted(order):
            draw.shuffle(order)
        return [frames[at] for at in order]

    def shuffled(self, seed: int) -> "Video":
        """The same frames at the same times, in any order but their own."""
        return replace(self, shuffle_seed=int(seed))

    def showing(self, other: "Video") -> "Video":
        """The same size and times, with frames from all along another video."""
        return replace(self, stand_in=other)

    def digest(self) -> bytes:
        """Equal for copies of a video, whatever they are called and wherever they are stored."""
        with blamed_on(self.origin):
            return self._source.digest()

    @cached_property
    def _source(self) -> "VideoFile | FrameList":
        if self.ref["frames"]:
            return FrameList(self.ref["frames"], self.ref["fps"] or self.sampling.frame_list_fps or self.sampling.fps)
        from vlm_grpo.data.video.file import VideoFile  # so that FFmpeg is loaded only for data that needs it

        return VideoFile(self.ref)

    @property
    def _header(self) -> Header:
        with blamed_on(self.origin):
            return self._source.header


def open_video(source: Any, sampling: VideoSampling | None = None, origin: str = "Row 0") -> Video:
    """From a path, a file's bytes, or a list of frames as paths or Pillow images."""
    return Video(read_video_ref(source), sampling or VideoSampling(), origin)
