"""The page, in headless Chromium."""

import random
import re
import time
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.runlog.groups import make_group, noise_image
from vlm_grpo.report import write_report
from vlm_grpo.report.curves import COLOURS
from vlm_grpo.runlog.writer import RunLog

pytestmark = pytest.mark.slow

MARKUP = (
    "<think>a & b</think></script><script>alert(1)</script><!-- <img src=x.png> {{ 1 }}\u2028<answer><b>3</b></answer>"
)
CURVES = ["reward", "rewards/format/mean", "rewards/math/mean", "eval_val/mean", "kl", "completions/mean_length"]
CURVES += ["entropy", "rollout/logp_gap"]
PIXELS_OF_COLOUR = """(canvas, colour) => {
  const wanted = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d", { willReadFrequently: true });
  copy.drawImage(canvas, 0, 0);
  const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
  let count = 0;
  for (let at = 0; at < data.length; at += 4) count += wanted.every((value, i) => Math.abs(data[at + i] - value) < 8);
  return count;
}"""


def write_run(folder, steps, slope, **config):
    log = RunLog(folder)
    log.start(0, 40, {"beta": 0.04, **config})
    for step in range(1, steps + 1):
        values = {key: 0.1 + slope * step for key in CURVES if not key.startswith("eval_")}
        log.metrics(step, {**values, "loss": -0.1, "update/skipped": 0, "time/generate": 3.0, "time/policy": 1.0})
        if step % 10 == 0:
            log.groups(
                step,
                [
                    make_group(
                        [f"At {step}: <answer>3</answer>", "Zebras. <answer>4</answer>", "<think>Hm"], (1, 0, None)
                    )
                ],
            )
            log.metrics(step, {"eval_val/mean": slope * step})
    log.groups(steps, [make_group([MARKUP], [0], validation=True, problem=MARKUP, solution=MARKUP)], "val")
    return log


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    log = write_run(folder / "first", 40, 0.02, learning_rate=1e-6, system_prompt=MARKUP, run_name=None, lora_r=8)
    log.warning(40, "kl_spike", "KL is <high>.", "Raise --beta.")
    log.end(40, {})
    write_run(folder / "second", 20, 0.005, learning_rate=1e-5, system_prompt=MARKUP, run_name="")
    return write_report([folder / "first", folder / "second"])


def painted(page, key, colour):
    return page.locator(f'.chart[data-key="{key}"] canvas').evaluate(PIXELS_OF_COLOUR, colour)


def chosen(page):
    return page.locator(".filters select, .filters input").evaluate_all("all => all.map(each => each.value)")


def readings(chart):
    return [" ".join(row.locator("> *").all_text_contents()).strip() for row in chart.locator(".reading").all()]


def test_the_top_says_how_each_run_is_going(open_page, report):
    page = open_page(report)
    assert page.locator(".state").all_inner_texts() == ["Finished", "Running"]
    assert page.locator(".warning").inner_text() == "Step 40: KL is <high>. Raise --beta."
    assert page.locator(".figures dd").first.inner_text() == "0.240 → 0.780"
    assert page.locator(".stage").first.text_content().split() == ["Generating", "3.00", "s", "75%"]
    assert page.locator(".differs th").all_text_contents() == ["learning_rate"]


def test_every_curve_is_drawn_for_both_runs(open_page, report):
    page = open_page(report)
    assert page.locator(".chart:visible").evaluate_all("charts => charts.map(chart => chart.dataset.key)") == CURVES
    for key in CURVES:
        assert painted(page, key, COLOURS[0]) > 100 and painted(page, key, COLOURS[1]) > 50, key
        assert painted(page, key, COLOURS[2]) == 0


def test_folded_curves_and_the_switches_redraw(open_page, report):
    page = open_page(report)
    page.click("#more-curves summary")
    expect(page.locator("canvas")).to_have_count(page.locator(".chart").count())
    picture = page.locator("canvas").first
    for switch in ("#smooth", "#log-scale"):
        before = picture.evaluate("canvas => canvas.toDataURL()")
        page.click(switch)
        assert picture.evaluate("canvas => canvas.toDataURL()") != before
        assert all(painted(page, key, COLOURS[0]) > 50 for key in ("kl", "loss", "update/skipped"))


def test_a_group_shows_its_image_question_gold_and_scored_completions(open_page, report):
    group = open_page(report).locator(".group").first
    expect(group.locator("img")).to_have_js_property("naturalWidth", 64)
    assert group.locator(".question, .gold").all_inner_texts() == ["How many?", "Reference answer 3"]
    assert [facts.split("\n") for facts in group.locator(".facts").all_inner_texts()[::2]] == [
        ["right", "Answer 3", "Reward 1.5 (math 1, format 0.5)", "Advantage +0.5", "12 tokens"],
        ["ungraded", "No answer found", "Reward 0.5 (math n/a, format 0.5)", "Advantage -0.5", "12 tokens", "cut off"],
    ]


def test_the_filters_narrow_the_completions_together(open_page, report):
    page = open_page(report)
    shown = page.locator(".completion pre")
    expect(page.locator("#count")).to_contain_text("Showing 4 of 8 groups (20 completions)")
    page.click("#more-groups")
    expect(page.locator("#count")).to_contain_text("Showing 8 of 8 groups")
    expect(shown).to_have_count(20)
    page.select_option("#run", "first")
    page.select_option("#verdict", "right")
    expect(shown).to_have_text([f"At {step}: <answer>3</answer>" for step in (40, 30, 20, 10)])
    page.select_option("#step", "20")
    expect(shown).to_have_text(["At 20: <answer>3</answer>"])
    page.select_option("#verdict", "wrong")
    expect(shown).to_have_text(["Zebras. <answer>4</answer>"])
    page.select_option("#verdict", "")
    for text, count in [("zEBRA", 1), ("how many", 3), ("(.*", 0)]:
        page.fill("#text", text)
        expect(shown).to_have_count(count)
    page.click("#clear")
    expect(page.locator("#count")).to_contain_text("of 8 groups")
    assert chosen(page) == [""] * 5 and page.locator("#clear").is_disabled()


def test_after_back_and_reload_the_filters_and_the_list_agree(open_page, report):
    page = open_page(report)
    page.select_option("#run", "second")
    page.select_option("#step", "10")
    page.select_option("#verdict", "wrong")
    page.fill("#text", "zebra")
    page.uncheck(".shown-runs input >> nth=0")
    page.click("nav a >> nth=0")
    for leave in (page.reload, lambda: (page.goto("about:blank"), page.go_back()), page.go_back):
        leave()
        expect(page.locator(".completion pre")).to_have_text(["Zebras. <answer>4</answer>"])
        assert chosen(page) == ["second", "", "10", "wrong", "zebra"]
        assert page.is_checked(".shown-runs input >> nth=0") == (painted(page, "kl", COLOURS[0]) > 0)


def test_search_reads_the_reference_answer_and_not_the_path_and_marks_what_it_finds(open_page, tmp_path):
    RunLog(tmp_path).groups(1, [make_group(["A llama, or a LLAMA?", "A goat."], problem="Which?", solution="Alpaca")])
    page = open_page(write_report(tmp_path))
    for text, completions, marks in [
        ("train.jsonl", 0, []),
        ("alpaca", 2, ["Alpaca"]),
        ("llama", 1, ["llama", "LLAMA"]),
        ("?", 2, ["?", "?"]),
    ]:
        page.fill("#text", text)
        page.press("#text", "Enter")
        expect(page.locator(".completion")).to_have_count(completions)
        assert page.locator("mark").all_inner_texts() == marks


def test_the_readout_gives_a_value_only_at_a_step_that_the_run_logged(open_page, report):
    chart = open_page(report).locator('.chart[data-key="kl"]')
    assert readings(chart) == ["first 0.9 at step 40", "second 0.2 at step 20"]
    for step, wanted in [(10, ["first 0.3", "second 0.15"]), (30, ["first 0.7", "second no value"])]:
        area = chart.locator(".u-over")
        area.hover(position={"x": area.bounding_box()["width"] * (step - 1) / 39, "y": 40})
        expect(chart.locator(".reading").first).to_contain_text(f"step {step}")
        assert readings(chart) == [f"{each} at step {step}" for each in wanted]


def test_long_names_leave_the_values_in_view_and_a_run_can_be_hidden(open_page, tmp_path):
    folders = [tmp_path / f"{'qwen2.5-vl-7b-instruct_geoqa_' * 4}lr{rate}" for rate in (1, 2)]
    for folder, slope in zip(folders, (0.02, 0.01), strict=True):
        write_run(folder, 10, slope)
    page = open_page(write_report(folders))
    chart = page.locator('.chart[data-key="kl"]')
    frame, boxes = chart.bounding_box(), [each.bounding_box() for each in chart.locator(".reading > *").all()]
    assert len(boxes) == 8 and all(0 <= box["x"] - frame["x"] <= frame["width"] - box["width"] for box in boxes)
    page.uncheck(".shown-runs input >> nth=0")
    assert readings(chart) == [f"{folders[1].name} 0.2 at step 10"]
    assert painted(page, "kl", COLOURS[0]) == 0 and painted(page, "kl", COLOURS[1]) > 50
    page.uncheck(".shown-runs input >> nth=1")
    assert page.locator("canvas").count() == 0
    page.check(".shown-runs input >> nth=0")
    assert painted(page, "kl", COLOURS[0]) > 50


@pytest.mark.parametrize(
    ("steps", "every", "said"),
    [
        (3, 1, "Too early to tell.*gradient spikes.*cut-off completions .from step 10.*does not rise .from step 40"),
        (100, 50, "Too early to tell.*does not rise .after 4 logged steps"),
        (40, 1, "^No health warnings"),
    ],
)
def test_a_run_is_called_healthy_only_once_every_check_has_run(open_page, tmp_path, steps, every, said):
    log = RunLog(tmp_path)
    for step in range(every, steps + 1, every):
        log.metrics(step, {"reward": step, "grad_norm": 1, "completions/clipped_ratio": steps == 3})
    page = open_page(write_report(tmp_path))
    expect(page.locator(".health")).to_have_text(re.compile(said))
    assert page.locator(".figures div", has_text="Cut off").locator("b").inner_text() == f"{steps == 3:.0%}"


def test_a_picture_opens_large_and_closes(open_page, report):
    page = open_page(report)
    small, large = page.locator(".images img").first, page.locator("#viewer img")
    for close in (lambda: page.keyboard.press("Escape"), large.click):
        small.click()
        assert large.get_attribute("src") == small.get_attribute("src")
        assert large.bounding_box()["height"] > 4 * small.bounding_box()["height"]
        close()
        expect(large).to_be_hidden()


def test_a_reward_is_never_rounded_up_to_a_round_number(open_page, tmp_path):
    shown = {0.996: "0.996", 0.99996: "0.99996", 0.49999: "0.49999", 2 / 3: "0.667", 0.1 + 0.2: "0.3", 1: "1", 0: "0"}
    RunLog(tmp_path).groups(1, [make_group(["?"] * len(shown), list(shown))])
    rewards = open_page(write_report(tmp_path)).locator(".reward").all_inner_texts()
    assert [re.search("math (.*),", reward)[1] for reward in rewards] == list(shown.values())


def test_one_validation_question_can_be_followed_from_the_first_step_to_the_last(open_page, tmp_path):
    for name in "ab":
        log = RunLog(tmp_path / name)
        for step in (0, 5, 10):
            texts, accuracy = [f"{name}{step}"], [float(step > 0 and name == "a")]
            origin = f"Row 1 of {'/data/' if step else ''}val.csv"  # as if resumed with the path spelt in full
            groups = [make_group(texts, accuracy, True, problem=each, origin=origin) for each in ("First?", "Second?")]
            log.groups(step, groups, "val", rows=16)
            log.groups(step, groups, "other")
            log.groups(step, groups)
    page = open_page(write_report([tmp_path / "a", tmp_path / "b"]))
    page.select_option("#source", "Validation: val")
    assert "2 of 16 rows of the validation set “val”" in page.inner_text("#sample")
    for back in (page.go_back, lambda: page.click("#clear")):
        page.locator(".group", has_text="Second?").first.locator(".follow").click()
        assert page.locator(".question").all_inner_texts() == ["Second?"] * 2
        assert page.locator(".completion pre").all_inner_texts() == ["a0", "a5", "a10", "b0", "b5", "b10"]
        assert page.locator(".timeline").first.locator("button").all_inner_texts() == [
            "Step 0: 0 of 1 right",
            "Step 5: 1 of 1 right",
            "Step 10: 1 of 1 right",
        ]
        back()
        expect(page.locator("#count")).to_contain_text("Showing 4 of 12 groups")


def test_follow_opens_its_own_run_first_and_back_returns_to_its_button(open_page, tmp_path):
    for name in "ab":
        groups = [make_group([name], [0], True, problem=f"Question {row}?") for row in range(5)]
        RunLog(tmp_path / name).groups(1, groups, "val")
    page = open_page(write_report([tmp_path / "a", tmp_path / "b"]))
    page.click("#more-groups")
    for back in (page.go_back, lambda: page.click("#clear")):
        page.locator(".follow").nth(6).click()
        assert page.locator(".completion pre").all_inner_texts() == ["b", "a"]
        back()
        expect(page.locator(".follow").nth(6)).to_be_focused()
        expect(page.locator(".follow").nth(6)).to_be_in_viewport()


def test_a_zoom_outlasts_the_switches(open_page, report):
    chart = (page := open_page(report)).locator('.chart[data-key="kl"]')
    area = chart.locator(".u-over")
    middle, end = ({"x": area.bounding_box()["width"] * share, "y": 40} for share in (0.5, 0.9))
    area.drag_to(area, source_position=middle, target_position=end)
    page.click("#smooth")
    area.hover(position={"x": 1, "y": 40})
    expect(chart.locator(".reading").first).to_contain_text(re.compile("step 2[01]"))


def test_the_page_of_a_killed_run_shows_its_age_when_it_is_read(open_page, tmp_path):
    RunLog(tmp_path).start(0, 100, {})
    page = open_page(write_report(tmp_path))
    assert page.inner_text(".state") == "Running" and "0 minutes old. A live run" in page.inner_text(".age")
    page.clock.set_fixed_time(time.time() + 3 * 3600 + 60)
    page.reload()
    assert page.inner_text(".state") == "Silent" and "3 hours old: the run has probably" in page.inner_text(".age")


def test_a_card_names_its_task_and_the_tokens_that_the_teacher_disputes(open_page, tmp_path):
    pieces = [("It is ", -0.5), ("<b>", -4.0), (" so", 0.3), (" 3", 0.0)]
    RunLog(tmp_path).groups(1, [replace(make_group(["It is <b> so 3"], [1], task="maps"), disagreement=[pieces])])
    page = open_page(write_report(tmp_path))
    assert page.inner_text(".group h3") == "Step 1 · Training: maps"
    assert page.locator(".disputed > span").all_text_contents() == ["It is <b> -4", "It is  -0.5"]


@pytest.mark.parametrize(("folder", "name"), [("version_1_trained", "held_out"), ("version_2", "val")])
def test_a_validated_run_of_each_release_opens_whole(open_page, tmp_path, folder, name):
    """As `vlm-grpo train` wrote them at 77c90e3 and at 47dbc69."""
    page = open_page(write_report(Path(__file__).parent / folder, tmp_path / "report.html"))
    assert "6 groups (12 completions)" in page.inner_text("#count") and page.inner_text(".state") == "Finished"
    subject = page.locator(".subject > span").all_inner_texts()
    assert subject == ["Model parrot", "Data train.json", "Rewards count, format"]
    assert painted(page, f"eval_{name}/mean", COLOURS[0]) > 50
    page.locator(".follow").first.click()
    assert [text[:6] for text in page.locator(".timeline button").all_inner_texts()] == ["Step 0", "Step 2"]


def test_a_log_of_the_first_release_opens_whole(open_page, tmp_path):
    page = open_page(write_report(Path(__file__).parent / "version_1", tmp_path / "report.html"))
    assert page.inner_text(".warning") == "Step 2: KL is high. Raise --beta."
    assert "4 groups (8 completions)" in page.inner_text("#count") and "1 row per training" in page.inner_text(
        "#sample"
    )
    page.locator(".follow").first.click()
    assert page.locator(".timeline button").all_inner_texts() == ["Step 1: 0 of 2 right", "Step 2: 1 of 2 right"]


def test_markup_in_a_completion_a_question_or_a_flag_shows_as_text(open_page, report):
    page = open_page(report)
    page.select_option("#source", "Validation: val")
    for selector in (".completion pre", ".question", ".gold b"):
        assert page.locator(selector).all_text_contents() == [MARKUP, MARKUP]
    assert page.locator(".answer b").first.text_content() == "<b>3</b>"
    assert MARKUP in page.locator(".settings td").all_text_contents()
    assert page.locator("think, answer, main script").count() == 0


def test_a_long_completion_is_folded_until_clicked_or_searched(open_page, tmp_path):
    text = "Start 🙂 " + "and so 🙂 " * 150 + "needle " + "and so " * 150 + "<answer>3</answer>"
    RunLog(tmp_path).groups(1, [make_group([text], [1])])
    page = open_page(write_report(tmp_path))
    shown = page.locator(".completion pre")
    assert "needle" not in shown.text_content() and shown.text_content().endswith("<answer>3</answer>")
    page.click(".completion button")
    assert shown.text_content() == text
    page.fill("#text", "needle")
    assert shown.text_content() == text


def test_the_page_fits_a_phone(open_page, report):
    page = open_page(report)
    page.set_viewport_size({"width": 360, "height": 740})
    page.click(".settings summary")
    page.wait_for_function(
        "() => document.querySelector('canvas').clientWidth === document.querySelector('.plot').clientWidth"
    )
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("steps", [0, 1])
def test_a_run_that_has_only_just_begun_has_a_page(open_page, tmp_path, steps):
    log = RunLog(tmp_path)
    log.start(0, 100, {})
    if steps:
        log.metrics(1, {"loss": 2.0})
    page = open_page(write_report(tmp_path))
    assert page.locator("#count").inner_text() == "No rollouts have been logged."
    assert page.locator("canvas").count() == steps
    assert not steps or painted(page, "loss", COLOURS[0]) > 5


def test_a_run_of_5000_steps_gives_a_page_under_20_mb(open_page, tmp_path):
    log, noise = RunLog(tmp_path), random.Random(0)
    log.start(0, 5000, {})
    texts = ["<think>" + "If a < b, then it's 3. " * 200 + "</think><answer>3</answer>"] * 8
    group = make_group(texts, [1, 0] * 4, images=[noise_image((448, 308), seed) for seed in (0, 1)])
    keys = ["reward", *(f"metric/{index}" for index in range(49))]
    for step in range(1, 5001):
        log.metrics(step, {key: noise.random() for key in keys})
        if step % 100 == 0:  # already twice what the sample has room for
            log.groups(step, [group] * 2)
        if step % 500 == 0:
            log.groups(step, [group] * 4, "val")
    path = write_report(tmp_path)
    assert 10e6 < path.stat().st_size < 20e6
    page = open_page(path)
    steps = page.locator("#step option").all_text_contents()
    assert (steps[1], steps[-1]) == ("5000", "100") and len(steps) > 15
    assert painted(page, "reward", COLOURS[0]) > 100
