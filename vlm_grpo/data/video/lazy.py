"""A row's video: a file, or a list of images. It opens nothing until it is asked for its size or its frames."""

import hashlib
import random
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from PIL import Image

from vlm_grpo.data.images import Size, decode_image, size_within, upright_size
from vlm_grpo.data.rows import VideoRef, blamed_on
from vlm_grpo.data.video_sampling import Header, VideoSampling

if TYPE_CHECKING:
    from vlm_grpo.data.video.file import VideoFile

HASHED_FRAMES = 16


@dataclass(frozen=True, eq=False)
class FrameList:
    refs: list[Any]
    rate: float

    @cached_property
    def header(self) -> Header:
        count = len(self.refs)
        return Header(upright_size(self.refs[0]), count / self.rate, (count - 1) / self.rate, self.rate)

    def frames(self, times: list[float], size: Size) -> list[Image.Image]:
        """Only these images are opened."""
        places = [min(int(time * self.rate + 1e-6), len(self.refs) - 1) for time in times]
        read = {at: decode_image(self.refs[at], at).resize(size, Image.Resampling.BICUBIC) for at in set(places)}
        return [read[at] for at in places]

    def digest(self) -> bytes:
        """Of the pixels of some frames from all along it."""
        digest, count = hashlib.sha256(b"%d" % len(self.refs)), len(self.refs)
        for at in sorted({step * (count - 1) // (HASHED_FRAMES - 1) for step in range(HASHED_FRAMES)}):
            digest.update(decode_image(self.refs[at], at).tobytes())
        return digest.digest()


@dataclass(frozen=True, eq=False)
class Video:
    """In each method, `multiple` is the number of frames that a model takes together."""

    ref: VideoRef
    sampling: VideoSampling
    origin: str  # the row that a fault is blamed on
    shuffle_seed: int | None = None
    stand_in: "Video | None" = None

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

    def sample(self, size: Size | None = None, multiple: int = 1) -> list[Image.Image]:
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
