"""The built-in environment."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests import tiny
from tests.tools.scripted import play, tiny_family, zoom
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.records import Crop
from vlm_grpo.rewards import Scorer
from vlm_grpo.tools import Toolbox
from vlm_grpo.tools.zoom import BadRequest, Zoom

LARGE = tiny.noise_image(0, (1120, 560))


@pytest.mark.parametrize(
    ("kind", "flags", "box", "named"),
    [
        ("qwen3_vl", {}, (250, 500, 300, 600), "from 0 to 1000"),
        ("qwen2_5_vl", {}, (28, 28, 33.6, 33.6), "as you see it"),
        ("qwen3_vl", {"box_convention": "thousandths_yx"}, (500, 250, 600, 300), "[y1, x1, y2, x2]"),
        ("qwen3_vl", {"box_convention": "original"}, (280, 280, 336, 336), "original size"),
        ("smolvlm", {}, (250, 500, 300, 600), "from 0 to 1000"),
    ],
)
def test_a_box_in_the_familys_coordinates_is_cut_from_the_original(kind, flags, box, named):
    family, example = tiny_family(kind, max_pixels=112 * 56), tiny.example(images=[tiny.noise_image(1), LARGE])
    group = play(family, [[zoom(*box, img_idx=1), "1"]], "zoom", example=example, zoom_pixels=56 * 56, **flags)
    (media,) = group.completions[0].media
    assert media.crop == Crop(1, (280, 280, 336, 336)) and named in group.prompt.text
    assert media.image == family.encode(tiny.example(images=[LARGE.crop(media.crop.box)])).images[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bbox_2d": [1, 2, 3]}, "four numbers"),
        ({"bbox_2d": "0, 0, 9, 9"}, "four numbers"),
        ({"bbox_2d": [0, 0, 10**400, True]}, "four numbers"),
        ({"bbox_2d": [500, 0, 100, 100]}, "empty"),
        ({"bbox_2d": [1000, 0, 1200, 100]}, r"outside the image, which is \[0, 0, 1000, 1000\]"),
        ({"bbox_2d": [0, 0, 2, 2]}, "too small"),
        ({"bbox_2d": [0, 0, 1000, 10]}, "too thin"),
        ({"bbox_2d": [0, 0, 100, 100], "img_idx": -1}, "from 0 to 0"),
    ],
)
def test_a_bad_box_is_answered_with_its_cause(arguments, message):
    (environment := Zoom()).reset(images=[LARGE])
    with pytest.raises(BadRequest, match=message):
        environment.image_zoom_in_tool(**arguments)


def test_with_unknown_coordinates_the_rewards_take_those_that_zoom_asks_for():
    family, example = tiny_family("smolvlm"), tiny.example(images=[LARGE], solution="[280, 280, 336, 336]")
    group = play(family, [[zoom(250, 500, 300, 600), "<answer>[250, 500, 300, 600]</answer>"]], "zoom", example=example)
    (scored,) = Scorer(["iou"]).score([group], family.decode([group]), family.box_convention, 100)
    assert group.completions[0].media[0].crop.box == (280, 280, 336, 336) and scored.totals == [pytest.approx(1)]
    with pytest.raises(DataError, match="`zoom` asks for `thousandths`. Pass --box_convention original"):
        family.encode(replace(example, columns={"box_convention": "original"}))


def test_an_environment_gets_the_coordinates_that_rewards_get():
    class Notes:
        def reset(self, box_convention):
            self.convention = box_convention

    def agrees(environments, box_convention, **_):
        return [each.convention == box_convention for each in environments]

    group = play(family := tiny_family("smolvlm"), [["1"]], None, Notes)
    assert Scorer([agrees]).score([group], family.decode([group]), family.box_convention, 100)[0].totals == [1]


def test_a_task_cannot_have_other_coordinates_than_zoom():
    toolbox = Toolbox.of(SimpleNamespace(box_convention="resized"), "zoom")
    toolbox.check_convention("resized")
    with pytest.raises(ConfigError, match="Set it for the whole run"):
        toolbox.check_convention("original")


def test_any_box_gives_a_crop_inside_the_image_or_a_readable_error():
    (environment := Zoom(1024)).reset(images=[LARGE])
    generator, crops = random.Random(0), 0
    for _ in range(200):
        try:
            (block,) = environment.image_zoom_in_tool([generator.uniform(-300, 1300) for _ in range(4)])
        except BadRequest:
            continue
        left, top, right, bottom = block["box"]
        assert 0 <= left < right <= 1120 and 0 <= top < bottom <= 560
        assert 800 < block["image"].width * block["image"].height < 1250
        crops += 1
    assert crops > 20
