"""Finding frames by time in an open file, with as little decoding as its keyframes allow."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, dropwhile
from statistics import fmean
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from vlm_grpo.data.limits import MAX_FRAME_PIXELS, MAX_KEYFRAME_GAP, MAX_VIDEO_SECONDS

SLACK = 0.001  # seconds; Matroska rounds times to this
Timed = tuple[float, av.VideoFrame]


class Unusable(Exception):
    """What is wrong with a video, in words that follow its name."""


class Track:
    """A file's video stream. Times are in seconds from its first frame."""

    def __init__(self, container: InputContainer) -> None:
        moving = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
        if not moving or moving[0].codec_context is None:
            raise Unusable("has no video stream that FFmpeg can decode. Replace it.")
        self.container, self.stream, self.decoder = container, moving[0], moving[0].codec_context
        if not 0 < self.decoder.width * self.decoder.height <= MAX_FRAME_PIXELS:  # FFmpeg gives 0 past its limit
            raise Unusable(f"is damaged, or over the limit of {MAX_FRAME_PIXELS:,} pixels per frame. Scale it down.")
        self.decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}  # the size can change in mid-stream
        self.decoder.thread_count = 1  # the loader runs rows side by side
        self.rate = float(self.stream.average_rate or self.stream.guessed_rate or 25)
        self._tick = float(self.stream.time_base or 1)
        self._has_times = container.format.name != "avi"  # AVI knows only the order of decoding
        first = next((packet for packet in container.demux(self.stream) if packet.size and packet.is_keyframe), None)
        if first is None:
            raise Unusable("has no frames. Replace it.")
        # An edit list can hide the first frames, as in a clip that was trimmed without encoding it again.
        self._start = max(self._stamp(first), (self.stream.start_time or 0) if self._has_times else 0)
        self._rewind_to = min(self._stamp(first), first.dts or 0)
        self._wanted = 0.0

    def ending(self) -> tuple[float, float]:
        """When the last frame appears, and when it ends. Headers get this wrong, so the last packets are read."""
        stated = (self.stream.duration or 0) * self._tick or (self.container.duration or 0) / av.time_base
        _check_duration(stated)
        last = end = any_end = final_length = 0.0
        for packet in self._packets_from(stated, with_sound=True):
            if packet.size and not packet.is_discard:
                length = float((packet.duration or 0) * packet.time_base)
                any_end = max(any_end, float(self._stamp(packet) * packet.time_base) + length)
                if packet.stream is self.stream:
                    last, final_length = max(last, self._time(packet)), length or 1 / self.rate
                    end = max(end, self._time(packet) + final_length)
                    _check_duration(end)
        found = end if self.stream.duration and self.container.format.name != "asf" else any_end
        if stated - found > max(0.5, 0.05 * stated) or not end:
            raise Unusable(f"is cut short: it ends after {end:.1f} of its {stated:.1f} seconds. Replace it.")
        if "mp4" in self.container.format.name:  # its other lengths are steps in the order of decoding, not of showing
            end = last + final_length
        return max(last, end - 1 / self.rate), end

    def frames_at(self, times: list[float]) -> Iterator[av.VideoFrame]:
        """The frame on screen at each time. It seeks when that has so far been a shorter way than decoding on."""
        frames: Iterator[Timed] = iter(())
        shown: Timed | None = None
        ahead: Timed | None = None
        detours: list[float] = []  # for each seek, from the keyframe to the frame that was wanted
        for time in times:
            self._wanted = time + SLACK
            if shown is None or (ahead and time - ahead[0] > max(fmean(detours[1:] or [0]), 4 / self.rate)):
                frames = self._decoded(self._packets_from(time))
                if (shown := next(frames, None)) is None:
                    raise Unusable(f"is damaged: it has no frame at {time:.1f} seconds. Replace it.")
                ahead = next(frames, None)
                detours.append(time - shown[0])
            while ahead and ahead[0] <= self._wanted:
                shown, ahead = ahead, next(frames, None)
            yield shown[1]

    def _packets_from(self, time: float, with_sound: bool = False) -> Iterator[av.Packet]:
        """From a keyframe at or before `time`. Some formats land after it, so each further try goes back further."""
        for back in chain([0], (2**power for power in range(math.ceil(math.log2(max(time, 1))))), [math.inf]):
            place = self._start + int((time + SLACK - back) / self._tick) if time and back <= time else self._rewind_to
            with suppress(av.FFmpegError):  # as at a time past the end of a file that was cut short
                self.container.seek(place, stream=self.stream)
                streams = [] if with_sound else [self.stream]  # none means all
                demuxed: Iterator[av.Packet] = self.container.demux(*streams)
                packets = dropwhile(lambda each: not (each.stream is self.stream and each.is_keyframe), demuxed)
                first = next(packets, None)
                if first is not None and (self._time(first) <= time + SLACK or place == self._rewind_to):
                    return self._within_limit(chain([first], packets))
        raise Unusable("is damaged: none of its keyframes can be found. Replace it.")

    def _within_limit(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        gap = 0
        for packet in packets:
            if packet.stream is self.stream and (gap := 0 if packet.is_keyframe else gap + 1) > MAX_KEYFRAME_GAP:
                raise Unusable(
                    f"is over the limit of {MAX_KEYFRAME_GAP:,} frames from one keyframe to the next. Encode it "
                    "again, as with `ffmpeg -i IN -g 60 OUT.mp4`."
                )
            yield packet

    def _decoded(self, packets: Iterator[av.Packet]) -> Iterator[Timed]:
        key, newest, time = None, -math.inf, -math.inf
        for packet in packets:
            at = self._time(packet) if packet.size else math.inf
            key = at if key is None else key
            if at < key:  # it is shown before the keyframe, and may rest on frames that were not read
                continue
            if self._has_times:  # a frame that a later one will have replaced is needed only if others rest on it
                self.decoder.skip_frame = "NONREF" if at < newest else "DEFAULT"
                newest = max(newest, at) if at <= self._wanted and not packet.is_discard else newest
            for frame in packet.decode():
                if self._has_times and frame.pts is not None:
                    time = (frame.pts - self._start) * self._tick
                else:
                    time = max(time + 1 / self.rate, key if frame.dts is None or time < key else self._dts(frame))
                if frame.is_corrupt:
                    raise Unusable(f"is damaged at {time:.1f} seconds. Replace it.")
                yield time, frame

    def _dts(self, frame: Any) -> float:
        """A decoder hands a frame out a few packets after it took it in."""
        return (frame.dts - self._start) * self._tick - self.decoder.reorder_depth / self.rate

    def _stamp(self, packet: av.Packet) -> int:
        return (packet.pts if self._has_times and packet.pts is not None else packet.dts) or 0

    def _time(self, packet: av.Packet) -> float:
        return (self._stamp(packet) - self._start) * self._tick


def _check_duration(seconds: float) -> None:
    if seconds > MAX_VIDEO_SECONDS:
        raise Unusable(f"is {seconds / 3600:,.1f} hours long, over the limit of {MAX_VIDEO_SECONDS // 3600}. Cut it.")
