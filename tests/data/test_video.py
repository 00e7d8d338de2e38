import pickle
import random
from bisect import bisect_right

import av
import numpy as np
import pytest
from PIL import Image

from tests.data.clips import clip, number_of, numbered, open_video
from vlm_grpo.data.video import VideoSampling, file, track
from vlm_grpo.errors import ConfigError, DataError

OPEN_GOP = {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}


def numbers(video, **options):
    return [number_of(frame) for frame in video.sample(**options)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", B_FRAMES),
        ("a.mp4", OPEN_GOP),
        ("a.mp4", {"muxing": {"movflags": "frag_keyframe+empty_moov"}}),
        ("a.mp4", {"sound": 12}),
        ("a.mp4", {"g": "1000", "sc_threshold": "0"}),
        ("a.mov", {"codec": "libx265", "x265-params": "log-level=none:pools=none", "preset": "ultrafast"}),
        ("a.mkv", OPEN_GOP | {"sound": 12}),
        ("a.webm", {"codec": "libvpx-vp9", "deadline": "realtime"}),
        ("a.webm", {"codec": "libvpx", "muxing": {"live": "1"}}),  # as a browser records: no duration, and no index
        ("a.avi", {"codec": "mpeg4"}),
        ("a.avi", {"codec": "mpeg4", "bf": "2"}),
        ("a.avi", B_FRAMES),
        ("a.avi", {"codec": "mjpeg"}),
        ("a.ts", B_FRAMES),
        ("a.mpg", {"codec": "mpeg2video", "bf": "2"}),
        ("a.flv", B_FRAMES),
        ("a.wmv", {"codec": "wmv2"}),
        ("a.gif", {"codec": "gif"}),
    ],
)
def test_seeking_finds_the_frame_that_is_on_screen_at_each_time(tmp_path, name, options):
    path = clip(tmp_path / name, frames=150, fps=25, **options)
    for most in (4, 7, 64):
        video = open_video(path, VideoSampling(fps=30, max_frames=most))
        assert video.duration == pytest.approx(6, abs=0.05) and len(video.times()) == most
        assert numbers(video) == [int(time * 25 + 0.03) for time in video.times()]
        assert numbers(video)[-1] == 149


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("seed", range(4))
def test_frames_go_by_their_real_times_at_a_variable_rate(tmp_path, suffix, seed):
    rng = random.Random(seed)
    times = np.cumsum([0] + [rng.choice([20, 20, 30, 40, 900]) for _ in range(80)]).tolist()
    video = open_video(clip(tmp_path / f"a.{suffix}", times=times, **B_FRAMES), VideoSampling(max_frames=9 + 7 * seed))
    assert video.times()[-1] == pytest.approx(times[-1] / 1000, abs=0.05)
    assert numbers(video) == [bisect_right(times, time * 1000 + 1) - 1 for time in video.times()]


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {}), ("a.mov", {}), ("a.mp4", {"bf": "0"}), ("a.mkv", {})])
def test_a_pause_among_reordered_frames_does_not_lengthen_the_clip(tmp_path, name, options):
    times = [0, 33, 66, 100, 133, 3000, 3033, 3066, 6000, 6033, 6066]
    video = open_video(clip(tmp_path / name, times=times, fps=30, **options))
    assert (video.duration, video.times()[-1]) == pytest.approx((6.1, 6.066), abs=0.002)
    assert numbers(video).count(10) == 1


def test_a_clip_that_was_trimmed_without_encoding_starts_where_a_player_does(tmp_path):
    with av.open(clip(tmp_path / "whole.mp4", **B_FRAMES)) as whole, av.open(tmp_path / "a.mp4", "w") as trimmed:
        stream, cut = trimmed.add_stream_from_template(whole.streams.video[0]), 5 * 1024
        for packet in filter(lambda packet: packet.size, whole.demux()):
            packet.stream, packet.pts, packet.dts = stream, packet.pts - cut, packet.dts - cut
            trimmed.mux(packet)
    video = open_video(tmp_path / "a.mp4", VideoSampling(fps=10, max_frames=64))
    assert numbers(video) == list(range(5, 40))


def test_the_frames_decoded_follow_the_frames_sampled(tmp_path, monkeypatch):
    decoded, real = [], track.Track._decoded
    monkeypatch.setattr(track.Track, "_decoded", lambda *given: (decoded.append(1) or each for each in real(*given)))
    open_video(clip(tmp_path / "a.mp4", frames=2000, preset="ultrafast"), VideoSampling(max_frames=8)).sample()
    assert 8 < len(decoded) < 8 * 14


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phones_rotation_is_applied(tmp_path, degrees, mirrored):
    video = open_video(clip(tmp_path / "a.mp4", 4, edit=lambda stream: stream.set_display_rotation(degrees, mirrored)))
    expected = Image.fromarray(numbered(3)).rotate(degrees, expand=True)
    expected = expected.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else expected
    assert video.size == expected.size
    assert np.abs(np.asarray(video.sample()[3], int) - np.asarray(expected)).mean() < 8
    assert video.sample((28, 56))[0].size == (28, 56)


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    path = clip(tmp_path / "a.mp4", 4, edit=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", 2))
    assert open_video(path).size == (192, 32)


@pytest.mark.parametrize(
    ("frames", "sampling", "multiple", "taken"),
    [
        (5, {}, 1, [0, 1, 2, 3, 4]),
        (5, {"fps": 0.1}, 2, [0, 1, 2, 3, 4, 4]),
        (1, {}, 2, [0, 0]),
        (21, {"max_frames": 5}, 1, [0, 5, 10, 15, 20]),
        (22, {"max_frames": 5}, 2, [0, 7, 14, 21]),
        (31, {"frame_list_fps": 30}, 1, [0, 10, 20, 30]),
    ],
)
def test_a_list_of_frames_is_sampled_as_a_file_is(frames, sampling, multiple, taken):
    video = open_video([Image.fromarray(numbered(at)) for at in range(frames)], VideoSampling(**sampling))
    assert numbers(video, multiple=multiple) == taken
    assert video.times(multiple) == pytest.approx([at / video.fps(multiple) for at in range(len(taken))])


def test_any_length_stays_within_the_pixel_budget(tmp_path):
    for frames in (3, 400):
        video = open_video(clip(tmp_path / "a.mp4", frames), VideoSampling(total_pixels=6000))
        assert 4000 < sum(frame.width * frame.height for frame in video.sample()) <= 6000


def test_the_controls_change_only_the_pixels(tmp_path):
    video = open_video(clip(tmp_path / "a.mp4", 4).read_bytes())
    orders = {tuple(numbers(video.shuffled(seed))) for seed in range(40)}
    assert len(orders) > 10 and (0, 1, 2, 3) not in orders and {tuple(sorted(it)) for it in orders} == {(0, 1, 2, 3)}
    assert numbers(pickle.loads(pickle.dumps(video.shuffled(1)))) == numbers(video.shuffled(1))
    swapped = video.showing(open_video(clip(tmp_path / "b.mp4", 31, size=(48, 48))))
    assert numbers(swapped) == [0, 10, 20, 30] and swapped.times() == video.times()
    assert swapped.sample()[0].size == video.size


def test_a_transparent_gif_is_on_white(tmp_path):
    frames = [Image.new("RGBA", (16, 16)) for _ in range(2)]
    frames[1].putpixel((0, 0), (255, 0, 0, 255))
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:], duration=500, disposal=2)
    assert open_video(tmp_path / "a.gif").sample()[1].getpixel((8, 8)) == (255, 255, 255)


def half(data):
    return data[: len(data) // 2]


def overwritten(data):
    return data[: len(data) // 4] + random.Random(0).randbytes(len(data) // 4) + data[len(data) // 4 * 2 :]


@pytest.mark.parametrize(
    ("name", "options", "damage", "message"),
    [
        ("a.mp4", {}, lambda data: b"", "is empty, cut short, or not a file of MP4"),
        ("a.mp4", {}, lambda data: b"<html>Not found</html>", "is empty, cut short, or not"),
        ("a.mp4", {}, half, "is empty, cut short, or not"),
        ("a.mp4", {"muxing": {"movflags": "faststart"}}, lambda data: data[:-2000], "is cut short: it ends after"),
        ("a.mkv", {}, half, "is cut short: it ends after"),
        ("a.avi", {"codec": "mpeg4"}, half, "is cut short: it ends after"),
        ("a.flv", {}, half, "is cut short|is damaged"),
        ("a.wmv", {"codec": "wmv2"}, half, "is cut short: it has .* bytes"),
        ("a.ts", {}, lambda data: data[: len(data) // 2 + 1], "is cut short: it has .* bytes"),
        ("a.gif", {"codec": "gif"}, half, "is cut short: it has .* bytes"),
        ("a.ogv", {"codec": "libvpx"}, half, "is cut short"),
        ("a.mp4", {}, overwritten, "cannot be decoded|is damaged"),
    ],
)
def test_a_damaged_file_is_blamed_on_its_row(tmp_path, name, options, damage, message):
    path = clip(tmp_path / name, 200, **options)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=f"Row 7: the video .*{name} ({message})"):
        open_video(path, origin="Row 7").sample()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv"])
def test_random_damage_gives_frames_or_a_fault_and_spares_the_next_video(tmp_path, name, capfd):
    whole, rng, faults = clip(tmp_path / name).read_bytes(), random.Random(0), 0
    for _ in range(30):
        data = bytearray(whole)
        for _ in range(4):
            data[rng.randrange(-700, 700)] = rng.choice([0, 128, 255])
        try:
            assert open_video(bytes(data)).sample()
        except DataError:
            faults += 1
    assert faults and numbers(open_video(whole))[-1] == 39 and not capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile real.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{folder}/real.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_file_that_names_other_files_is_refused(tmp_path, name, text):
    clip(tmp_path / "real.ts")
    (tmp_path / name).write_text(text.format(folder=tmp_path))
    with av.open(tmp_path / name) as unguarded:
        assert next(unguarded.decode(video=0))
    with pytest.raises(DataError, match="not a file of MP4"):
        open_video(tmp_path / name).sample()
    with pytest.raises(DataError, match="not a file of MP4"):
        open_video((tmp_path / name).read_bytes()).sample()


def test_a_path_is_never_read_as_a_protocol(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        open_video(f"concat:{clip(tmp_path / 'a.ts')}").sample()
    with pytest.raises(DataError, match="is a URL, and training fetches none"):
        open_video("nothing://a.mp4").sample()
    assert open_video(clip(tmp_path / "b.ts").rename(tmp_path / "concat:é %d?#.ts")).sample()
    with pytest.raises(DataError, match="is a folder"):
        open_video(tmp_path).sample()


def test_the_limits_are_met_before_any_frame_is_decoded(tmp_path, monkeypatch):
    long, plain = clip(tmp_path / "a.mkv", times=[0, 50_000_000, 90_000_000]), clip(tmp_path / "b.mp4", g="100")
    monkeypatch.setattr(track.Track, "_decoded", None)
    with pytest.raises(DataError, match="hours long, over the limit of 24"):
        open_video(long).times()
    monkeypatch.setattr(track, "MAX_KEYFRAME_GAP", 3)
    with pytest.raises(DataError, match="over the limit of 3 frames from one keyframe"):
        open_video(plain).times()
    monkeypatch.setattr(track, "MAX_FRAME_PIXELS", 1000)
    monkeypatch.setitem(file.OPTIONS, "max_pixels", "1000")
    with pytest.raises(DataError, match="over the limit of 1,000 pixels per frame"):
        open_video(plain).times()


@pytest.mark.parametrize(
    "given", [{"fps": 0}, {"fps": float("nan")}, {"frame_list_fps": -1}, {"max_frames": 0}, {"total_pixels": 3}]
)
def test_a_setting_that_cannot_work_is_refused(given):
    with pytest.raises(ConfigError, match=f"{next(iter(given))} is .* Give a"):
        VideoSampling(**given)
