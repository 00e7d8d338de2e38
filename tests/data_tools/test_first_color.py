import io

import numpy as np

from data_tools import first_color
from tests import tiny
from tests.launching import flags
from vlm_grpo.data import Examples, load_rows
from vlm_grpo.demo.shapes import COLORS


def color_of(frame):
    pixels = np.asarray(frame, int).reshape(-1, 3)
    return max(first_color.COLORS, key=lambda name: (np.abs(pixels - COLORS[name]).sum(1) < 60).sum())


def test_every_clip_shows_all_colors_and_its_gold_names_the_first(tmp_path):
    first_color.main(flags(output_dir=tmp_path / "data", train_size=8, validation_size=1, side=32))
    examples = list(Examples(load_rows(tmp_path / "data")))
    assert sorted(example.solution for example in examples) == list("AABBCCDD")
    for example in examples:
        shown = [color_of(frame) for frame in example.videos[0].sample()]
        assert sorted(shown) == sorted(2 * first_color.COLORS)
        assert shown[0] == example.columns["choices"]["ABCD".index(example.solution)]


def test_equal_frames_give_equal_files():
    picture, files = tiny.noise_image(0, (16, 12)).resize((112, 84)), [io.BytesIO() for _ in range(10)]
    for file in files:
        first_color.write_video(file, map(picture.rotate, range(48)), 24)
    assert len({file.getvalue() for file in files}) == 1
