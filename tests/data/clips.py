"""Small video files whose frames show their own numbers."""

from fractions import Fraction

import av
import numpy as np

from vlm_grpo.data.layouts.refs import read_video_ref
from vlm_grpo.data.video import Video, VideoSampling

BITS = 12


def open_video(source, sampling=None, origin="Row 0"):
    """From a path, a file's bytes, or a list of frames as paths or Pillow images."""
    return Video(read_video_ref(source), sampling or VideoSampling(), origin)


def numbered(number, size=(96, 32)):
    """The number in binary, as black and white stripes from the left."""
    stripes = np.array([255 * (number >> bit & 1) for bit in range(BITS)], np.uint8)
    return np.tile(stripes[np.arange(size[0]) * BITS // size[0]][None, :, None], (size[1], 1, 3))


def number_of(image):
    levels = np.asarray(image.convert("L"))[image.height // 2]
    return sum(int(levels[int((bit + 0.5) * image.width / BITS)] > 127) << bit for bit in range(BITS))


def clip(
    path, frames=40, fps=10, codec="libx264", times=None, sound=0, size=(96, 32), edit=None, muxing=None, **options
):
    """`times` are in milliseconds, `sound` is in seconds, and `edit` changes the stream."""
    with av.open(str(path), "w", options=muxing or {}) as container:
        stream = container.add_stream(codec, fps, {"g": "12", "threads": "1"} | options)
        stream.width, stream.height = size
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if edit:
            edit(stream)
        audio = container.add_stream("aac", 8000, layout="mono") if sound else None
        for number, time in enumerate(times or range(frames)):
            frame = av.VideoFrame.from_ndarray(numbered(number, size))
            frame.pts, frame.time_base = time, Fraction(1, 1000 if times else fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode())
    return path
