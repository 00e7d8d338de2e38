"""Sampling 16 frames from a clip, and from one ten times as long: `python -m benchmarks.decoding`.

The clips are H.264 with B-frames. Each time includes opening the file, and is the least of several.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
from PIL import Image

from benchmarks.memory import peak_megabytes
from data_tools.prepare import whole_number
from vlm_grpo.data.layouts.refs import read_video_ref
from vlm_grpo.data.video import Video, VideoSampling

FPS, FRAMES, SAMPLED_SIZE = 30, 16, (448, 252)
CASES = [(30, 10), (60, 30), (250, 60), (250, 10)]  # frames per keyframe, and the shorter clip's seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--height", type=whole_number(18), default=360)
    parser.add_argument("--repeats", type=whole_number(1), default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        groups = {gap: encode_group(Path(name, f"{gap}.mp4"), gap, args.height) for gap in dict(CASES)}
        for gap, seconds in CASES:
            clips = [repeated(groups[gap], Path(name, f"x{scale}.mp4"), scale * seconds * FPS) for scale in (1, 10)]
            (short, short_peak), (long, long_peak) = (measure(sample, clip, args.repeats) for clip in clips)
            print(
                f"keyframes {gap:3} frames apart: {seconds} s takes {short:.2f} s, {10 * seconds} s takes {long:.2f} s "
                f"({long / short:.2f}x); peak memory {short_peak:.0f} and {long_peak:.0f} MB; decoding the longer "
                f"clip from its start takes {measure(decode_all, clips[1], 1)[0]:.2f} s",
                flush=True,
            )


def encode_group(path: Path, frames: int, height: int) -> Path:
    """One keyframe and the frames after it: a pan across a smooth texture."""
    width, height = height // 9 * 16, height // 2 * 2
    noise = np.random.default_rng(0).integers(0, 256, (height // 6, width // 3, 3), np.uint8)
    texture = np.asarray(Image.fromarray(noise).resize((2 * width, height), Image.Resampling.BICUBIC))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"g": str(frames), "sc_threshold": "0", "preset": "veryfast"})
        stream.width, stream.height = width, height
        for number in range(frames):
            view = np.roll(texture, -2 * number, axis=1)[:, :width]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(view))))
        container.mux(stream.encode())
    return path


def repeated(group: Path, path: Path, frames: int) -> Path:
    """A clip of any length, without encoding again."""
    with av.open(group) as source, av.open(path, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        length = source.streams.video[0].duration or 0

        def packets(turn: int) -> list[av.Packet]:
            source.seek(0)
            found = [packet for packet in source.demux() if packet.size]
            for packet in found:
                assert packet.pts is not None and packet.dts is not None
                packet.stream, packet.pts, packet.dts = stream, packet.pts + turn * length, packet.dts + turn * length
            return found

        target.mux(list(itertools.islice(itertools.chain.from_iterable(map(packets, itertools.count())), frames)))
    return path


def sample(path: Path) -> None:
    video = Video(read_video_ref(path), VideoSampling(max_frames=FRAMES), origin=path.name)
    assert len(video.sample(SAMPLED_SIZE)) == FRAMES


def decode_all(path: Path) -> None:
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for _ in container.decode(video=0):
            pass


def measure(work: Callable[[Path], None], path: Path, repeats: int) -> tuple[float, float]:
    """Seconds of CPU, and the rise in memory in MB."""
    times: list[float] = []

    def timed() -> None:
        began = time.process_time()
        work(path)
        times.append(time.process_time() - began)

    peak = max(peak_megabytes(timed) for _ in range(repeats))
    return min(times), peak


if __name__ == "__main__":
    main()
