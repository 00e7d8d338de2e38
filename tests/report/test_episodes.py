"""Episodes and videos on the page, in headless Chromium."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.report.test_page import MARKUP
from tests.runlog.groups import make_group, with_clips, with_episodes, zoom_turn
from vlm_grpo.records import Completion, Span, ToolCall, Turn
from vlm_grpo.report import write_report
from vlm_grpo.runlog.writer import RunLog

pytestmark = pytest.mark.slow

BOX = (480, 40, 720, 160)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    image = Image.new("RGB", (800, 200), "gray")
    image.paste("blue", BOX)
    opening = Turn([], None, Span([6]), text=MARKUP)
    failed = Turn([5], None, Span([6]), calls=(ToolCall(MARKUP, {"a": "<b>"}, True, MARKUP),), text=MARKUP)
    episodes = [zoom_turn(image, [BOX], result="A heron.")], [opening, failed]
    folder = tmp_path_factory.mktemp("run")
    RunLog(folder).groups(
        1, [with_episodes(make_group(images=[image]), *episodes, ending="turns"), with_clips(make_group(images=[]), 22)]
    )
    return write_report(folder)


def extent(pixels, colour):
    rows, columns = np.nonzero(np.abs(pixels - colour).max(axis=2) < 60)
    return [columns.min(), rows.min(), columns.max(), rows.max()]


def test_an_episode_is_shown_turn_by_turn(open_page, report):
    episode = open_page(report).locator(".completion").first
    assert [text.split("\n") for text in episode.locator(".turn").all_inner_texts()] == [
        ["Turn 1", "Closer.", 'zoom {"box": [480, 40, 720, 160]}', "A heron.", "→"],
        ["Turn 2", "<answer>3</answer>"],
    ]
    assert episode.locator(".facts").inner_text().split("\n")[-3:] == [
        "2 tokens + 1 from tools",
        "1 tool call",
        "turn limit",
    ]
    expect(episode.locator("img").last).to_have_js_property("naturalWidth", 224)


def test_the_box_is_drawn_around_what_was_cropped_both_small_and_enlarged(open_page, report):
    page = open_page(report)
    small = page.locator(".crop .picture").first
    for picture in (small, page.locator("#viewer .marked")):
        expect(picture.locator(".box")).to_be_visible()
        pixels = np.asarray(Image.open(io.BytesIO(picture.screenshot())).convert("RGB"), dtype=int)
        assert extent(pixels, (230, 0, 126)) == pytest.approx(extent(pixels, (0, 0, 255)), abs=6)
        picture.click()


def test_what_a_tool_and_the_model_wrote_stays_text_and_is_searched(open_page, report):
    page = open_page(report)
    episode = page.locator(".completion").nth(1)
    assert episode.locator("pre").all_text_contents() == [MARKUP] * 3 + ["<answer>4</answer>"]
    assert episode.locator(".failed .call").text_content() == MARKUP + ' {"a": "<b>"}'
    assert episode.locator(".turn > span").all_inner_texts() == ["Start", "Turn 1", "Turn 2"]
    assert page.locator("think, answer, main script").count() == 0
    for text in ("heron", "Closer", "720"):
        page.fill("#text", text)
        expect(page.locator("mark")).to_have_text([text])
        assert page.locator(".completion").count() == 1


def test_a_result_that_did_not_fit_is_marked_as_unseen(open_page, report, tmp_path):
    group = make_group(["Look."], [0])
    last = Turn([5], None, calls=(ToolCall("zoom", {}, result="Too long."),), text="Look.")
    RunLog(tmp_path).groups(1, [replace(group, completions=[Completion([last], False, ending="length")])])
    page = open_page(write_report(tmp_path))
    assert "never saw it" in page.inner_text(".unseen") and page.inner_text(".cut-off") == "cut off"
    assert open_page(report).locator(".unseen").count() == 0


def test_a_video_is_a_strip_of_frames_and_both_fit_a_phone(open_page, report):
    page = open_page(report)
    assert page.locator(".frames > div").all_inner_texts() == [f"{1.5 * at:g} s" for at in range(8)]
    assert page.inner_text(".strip figcaption") == "Video: 8 of the 22 frames that the model saw"
    expect(page.locator(".frames img").last).to_have_js_property("naturalWidth", 64)
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
