"""A video file, read with PyAV: its header, and its frames as a player shows them."""

import errno
import hashlib
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

import av
from av.video.reformatter import VideoReformatter
from PIL import Image
from PIL.Image import Transpose

from vlm_grpo.data.images import Size, to_rgb
from vlm_grpo.data.layouts.refs import locate
from vlm_grpo.data.limits import MAX_FRAME_PIXELS
from vlm_grpo.data.rows import VideoRef
from vlm_grpo.data.video.track import Track, Unusable
from vlm_grpo.data.video_sampling import Header
from vlm_grpo.errors import DataError

# Formats that hold their own frames. A playlist or a concat script would make FFmpeg open other files, or URLs.
OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif",
    "protocol_whitelist": "file",
    "max_pixels": str(MAX_FRAME_PIXELS),
}
END_BYTES = 2**18
ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")  # starts the record with a WMV file's size
FORMATS = "MP4, MOV, MKV, WebM, AVI, MPEG, TS, FLV, WMV, Ogg or GIF"
TURNS = {  # by the corner of the display matrix that turns and mirrors
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (0, -1, 1, 0): Transpose.ROTATE_90,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
}
SIDEWAYS = [turn for corner, turn in TURNS.items() if not corner[0]]


class _InMemory(io.BytesIO):
    def seek(self, offset: int, whence: int = 0) -> int:
        """A damaged index points anywhere. PyAV would keep the exception, and might raise it for the next video."""
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return -errno.EINVAL


@dataclass(frozen=True, eq=False)
class VideoFile:
    ref: VideoRef

    @property
    def header(self) -> Header:
        return self._probed[0]

    def frames(self, times: list[float], size: Size) -> list[Image.Image]:
        """The frame on screen at each of the times, which must not fall. One is held at full size at a time."""
        turn, scaler = self._probed[1], VideoReformatter()
        stored = (size[1], size[0]) if turn in SIDEWAYS else size
        with self._open() as track:
            images = (_image(frame, stored, scaler) for frame in track.frames_at(times))
            return [image if turn is None else image.transpose(turn) for image in images]

    def digest(self) -> bytes:
        """Of the file's size and its two ends, which hold its index."""
        size, start, end = self._ends()
        return hashlib.sha256(b"%d" % size + start + end).digest()

    def _ends(self) -> tuple[int, bytes, bytes]:
        with self._file() as file:
            start, size = file.read(END_BYTES), file.seek(0, io.SEEK_END)
            file.seek(max(size - END_BYTES, 0))
            return size, start, file.read()

    @cached_property
    def _probed(self) -> tuple[Header, Transpose | None]:
        """PyAV tells a rotation only on a frame, so the first one is decoded."""
        with self._open() as track:
            self._check_whole(track.container.format.name)
            last, duration = track.ending()
            first = next(track.frames_at([0.0]))
            width, height = round(first.width * (track.stream.sample_aspect_ratio or 1)) or 1, first.height
            turn = _turn(first)
            size = (height, width) if turn in SIDEWAYS else (width, height)
            return Header(size, duration, last, track.rate), turn

    def _check_whole(self, kind: str) -> None:
        """These formats state no duration, or FFmpeg hides it once over 5% of the bytes are missing."""
        size, start, end = self._ends()
        record = start.partition(ASF_PROPERTIES)[2]
        stated, is_live = int.from_bytes(record[24:32], "little"), int.from_bytes(record[72:76], "little") & 1
        is_cut = {
            "asf": size < stated / 1.05 and not is_live,
            "gif": not end.rstrip(b"\0\r\n").endswith(b"\0;"),
            "mpegts": all(size % packet for packet in (188, 192, 204)),
            "ogg": not any(bits & 4 for bits in end.rpartition(b"OggS")[2][1:2]),  # the mark of a last page
        }
        if is_cut.get(kind):
            raise Unusable(f"is cut short: it has {size:,} bytes, and its end is missing. Replace it.")

    @contextmanager
    def _open(self) -> Iterator[Track]:
        with self._file() as file:
            try:
                source = file if isinstance(file, _InMemory) else f"file:{file.name}"  # which is read without the GIL
                container = av.open(source, "r", options=OPTIONS, metadata_errors="replace")
            except (av.FFmpegError, OSError) as error:
                raise Unusable(f"is empty, cut short, or not a file of {FORMATS}. Replace it.") from error
            with container:
                yield Track(container)

    @contextmanager
    def _file(self) -> Iterator[BinaryIO]:
        data, name = self.ref["bytes"], f"the video {self.ref['path'] or '':.500}".strip()
        try:
            with open(locate(self.ref["path"], "video"), "rb") if data is None else _InMemory(data) as file:
                yield file
        except Unusable as error:
            raise DataError(f"{name} {error}") from error
        except (av.FFmpegError, OSError) as error:
            raise DataError(f"{name} cannot be decoded ({error.strerror}). Replace the file.") from error


def _turn(frame: av.VideoFrame) -> Transpose | None:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    scale = max(abs(a), abs(b), 1), max(abs(c), abs(d), 1)
    return TURNS.get((round(a / scale[0]), round(b / scale[0]), round(c / scale[1]), round(d / scale[1])))


def _image(frame: av.VideoFrame, size: Size, scaler: VideoReformatter) -> Image.Image:
    pixels = "rgba" if any(part.is_alpha for part in frame.format.components) else "rgb24"
    rgb = scaler.reformat(frame, *size, pixels, interpolation="BICUBIC", src_color_range=frame.color_range, threads=1)
    return to_rgb(Image.fromarray(rgb.to_ndarray()))
