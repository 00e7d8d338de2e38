import base64
import io
import json
import math
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import pytest
from PIL import Image

from tests.runlog.groups import dotted, make_group, noise_image, snapshots_of, with_clips, with_episodes, zoom_turn
from vlm_grpo.errors import DataError
from vlm_grpo.records import Media, Span, ToolCall, Turn
from vlm_grpo.runlog import has_run, read_events, store
from vlm_grpo.runlog.samples import sample_group
from vlm_grpo.runlog.writer import RunLog
from vlm_grpo.training.callbacks.wandb_samples import transcript


def open_thumbnail(jpeg):
    return Image.open(io.BytesIO(base64.b64decode(jpeg)))


def log_steps(folder, first, last, checkpoint=None, reward=0.0):
    log = RunLog(folder, first - 1, checkpoint)
    log.start(first - 1, 10, {})
    for step in range(first, last + 1):
        log.groups(step, [make_group()])
        log.metrics(step, {"reward": reward})
    return log


def rewards(folder):
    return [(event.step, event.data["reward"]) for event in read_events(folder) if event.kind == "metrics"]


def sampled_steps(folder, validation_set=None):
    return [snapshot.step for snapshot in snapshots_of(folder) if snapshot.validation_set == validation_set]


def test_every_line_is_strict_json_after_a_versioned_header(tmp_path):
    assert not has_run(tmp_path)
    RunLog(tmp_path).metrics(1, {"reward": 0.5, "kl": math.nan, "grad_norm": math.inf, "std": None, "note": "text"})
    header, line = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    assert has_run(tmp_path) and header["version"] == 2
    assert line["data"] == {"reward": 0.5, "kl": None, "grad_norm": None, "std": None}


def test_a_log_cut_at_any_byte_gives_its_whole_lines(tmp_path):
    log_steps(tmp_path, 1, 3).warning(3, "code", "Größe", "advice")
    path = tmp_path / "run.jsonl"
    content, events = path.read_bytes(), read_events(tmp_path)
    for length in range(content.index(b"\n") + 1, len(content)):
        path.write_bytes(content[:length])
        assert read_events(tmp_path) == events[: content[: length + 1].count(b"\n") - 1]


def test_a_resume_drops_what_lies_past_its_step(tmp_path):
    log = log_steps(tmp_path, 1, 6)
    log.warning(6, "late", "", "")
    log.groups(6, [make_group()], "val")
    with (tmp_path / "run.jsonl").open("a") as file:
        file.write('{"kind":"metrics","st')
    log_steps(tmp_path, 4, 5, tmp_path / "checkpoint-3", reward=1.0)
    assert rewards(tmp_path) == [(1, 0), (2, 0), (3, 0), (4, 1), (5, 1)]
    assert [snapshot.step for snapshot in snapshots_of(tmp_path)] == [1, 2, 3, 4, 5]
    assert {json.loads(line)["kind"] for line in (tmp_path / "run.jsonl").open()} == {"header", "start", "metrics"}


def test_a_resume_into_another_folder_carries_the_log_over_and_leaves_the_old_one(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    log_steps(old, 1, 6)
    log_steps(new, 1, 9, reward=7.0)
    log_steps(new, 4, 4, old / "checkpoint-3", reward=1.0)
    assert rewards(new) == [(1, 0), (2, 0), (3, 0), (4, 1)]
    assert sampled_steps(new) == [1, 2, 3, 4]
    assert len(rewards(old)) == len(sampled_steps(old)) == 6


def test_a_resume_with_no_log_to_be_found_starts_one(tmp_path):
    log_steps(tmp_path / "new", 4, 4, tmp_path / "checkpoint-3")
    assert rewards(tmp_path / "new") == [(4, 0)]


def test_a_finished_run_that_goes_on_is_unfinished_and_its_validation_is_not_repeated(tmp_path):
    log = log_steps(tmp_path, 1, 2)
    log.metrics(2, {"eval_a/mean": 0.5, "epoch": 1})
    log.end(2, {})
    log = RunLog(tmp_path, 2)
    log.metrics(2, {"eval_a/mean": 0.5, "eval_b/mean": 0.25, "epoch": 1})
    assert [event.data for event in read_events(tmp_path)[3:]] == [{"eval_a/mean": 0.5}, {"eval_b/mean": 0.25}]


def test_a_new_run_starts_an_empty_log(tmp_path):
    log_steps(tmp_path, 1, 3).groups(0, [make_group()], "val")
    RunLog(tmp_path)
    assert read_events(tmp_path) == snapshots_of(tmp_path) == []


def test_a_newer_format_is_refused_and_left_as_it_is(tmp_path):
    log_steps(tmp_path, 1, 1)
    for path in [tmp_path / "run.jsonl", *tmp_path.glob("run_samples/*")]:
        path.write_text(re.sub('"version":[0-9]', '"version":9', path.read_text()))
    for read in (lambda folder: RunLog(folder, 1), read_events, snapshots_of):
        with pytest.raises(DataError, match="version 9.*Upgrade"):
            read(tmp_path)


def test_fields_that_a_later_release_adds_within_a_version_are_passed_over(tmp_path):
    log_steps(tmp_path, 1, 1)
    for path in [tmp_path / "run.jsonl", *tmp_path.glob("run_samples/*")]:
        path.write_text(re.sub('"(step|origin|answer)":', r'"later":1,\g<0>', path.read_text()))
    assert rewards(tmp_path) == [(1, 0)]
    assert [each.answer for each in snapshots_of(tmp_path)[0].groups[0].completions] == ["3", "4"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_leaves_a_gap_and_one_warning(tmp_path, caplog):
    log, path = log_steps(tmp_path, 1, 1), tmp_path / "run.jsonl"
    content = path.read_bytes()
    path.unlink()
    path.symlink_to("/dev/full")
    log.metrics(2, {"reward": 2})
    log.metrics(3, {"reward": 3})
    path.unlink()
    path.write_bytes(content + b'{"kind":"met')
    log.metrics(4, {"reward": 4})
    assert rewards(tmp_path) == [(1, 0), (4, 4)]
    assert caplog.text.count("No space left") == 1


def test_the_config_is_recorded_with_versions_and_without_secrets(tmp_path):
    @dataclass
    class Flags:
        api_key: str = "s3cret"
        root: Path = Path("data")

    config = {
        "hub_token": "s3cret",
        "model_init_kwargs": {"token": "s3cret", "dtype": "float32"},
        "dataset_name": ["https://me:s3cret@example.invalid/rows"],
        "flags": Flags(),
        "reward_funcs": [math.sqrt],
        "max_tokens": math.inf,
        "token_budget": 64,
    }
    RunLog(tmp_path).start(0, 5, config)
    (start,) = read_events(tmp_path)
    assert start.data["config"] == {
        "model_init_kwargs": {"dtype": "float32"},
        "dataset_name": ["https://example.invalid/rows"],
        "flags": {"root": "data"},
        "reward_funcs": ["sqrt"],
        "max_tokens": "inf",
        "token_budget": 64,
    }
    assert start.data["versions"].keys() >= {"vlm-grpo", "torch", "transformers", "trl"}


@pytest.mark.parametrize("every", [1, 3])
def test_the_sample_stays_bounded_and_covers_the_run_across_a_resume(tmp_path, every):
    log, group = RunLog(tmp_path), make_group(images=[])
    for step in range(1, 600 * every, every):
        log.groups(step, [group])
        if step == 1 + 250 * every:
            log = RunLog(tmp_path, step)
    steps = sampled_steps(tmp_path)
    assert (len(steps), steps[0], steps[-1]) == (store.MAX_STEPS, 1, step)
    assert max(later - earlier for earlier, later in pairwise(steps)) <= 2 * step / store.MAX_STEPS


def test_validation_sets_of_any_name_share_one_budget_of_bytes(tmp_path):
    log, group = RunLog(tmp_path), make_group(images=[noise_image((448, 448))] * 2, validation=True)
    for step in range(15):
        for name in ("org/set", "train"):
            log.groups(step, [group], name)
    assert 3e6 < sum(path.stat().st_size for path in tmp_path.glob("run_samples/*")) <= store.VALIDATION_BYTES
    for name in ("org/set", "train"):
        assert {0, 14} < set(sampled_steps(tmp_path, name)) < set(range(15))


def test_a_sample_has_what_a_reader_needs():
    texts = ["<answer>3</answer>", "x" * 50_000 + "<answer>4</answer>", "<think>and so"]
    group = dotted(sample_group(make_group(texts, (1.0, 0.5, None), images=[Image.new("RGB", (2000, 1000))] * 9)))
    assert [(each.answer, each.right) for each in group.completions] == [("3", True), ("4", False), (None, None)]
    assert len(group.completions[1].text) < 17_000 and group.completions[1].text.endswith("<answer>4</answer>")
    assert (len(group.thumbnails), group.image_count) == (8, 9)
    assert open_thumbnail(group.thumbnails[0]).size == (448, 224)


def test_a_sample_shows_the_scorers_verdict_and_the_images_as_the_model_saw_them():
    group = replace(make_group(accuracy=(0.6, 0.4)), right_threshold=0.5)
    group.prompt.media[0] = replace(group.prompt.media[0], image=Image.new("RGB", (28, 28)))
    sample = dotted(sample_group(group))
    assert [each.right for each in sample.completions] == [True, False]
    assert open_thumbnail(sample.thumbnails[0]).size == (28, 28)


def test_a_row_with_only_a_prompt_shows_the_users_words():
    prompt = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]},
    ]
    group = dotted(sample_group(make_group(prompt=prompt, problem="", solution=None)))
    assert (group.question, group.gold) == ("What is it?", None)


def test_what_an_environment_told_the_whole_group_follows_the_question():
    for problem, shown in [("How many?", "How many?\nYou see a door."), ("", "You see a door.")]:
        group = make_group(prompt="", problem=problem)
        group = replace(group, prompt=replace(group.prompt, observation="You see a door."))
        assert sample_group(group)["question"] == shown


def test_an_episode_is_read_back_with_each_calls_images_and_their_boxes_as_fractions_of_the_original(tmp_path):
    image = noise_image((800, 400))
    group = make_group(["<answer>3</answer>"], [1], images=[image])
    group.prompt.media[0] = replace(group.prompt.media[0], image=image.resize((80, 40)))
    zoomed = zoom_turn(image, [(200, 100, 400, 400), (0, 0, 80, 40)])
    failed = ToolCall("zoom", {"box": "é"}, failed=True, result="No such box.")
    opening = Turn([], None, Span([6], [Media(image, image.size)]), text="Begin.")
    RunLog(tmp_path).groups(1, [with_episodes(group, [opening, replace(zoomed, calls=(failed, *zoomed.calls))])])
    (episode,) = snapshots_of(tmp_path)[0].groups[0].completions
    boxes = [[[image.box for image in result.images] for result in turn.results] for turn in episode.turns]
    assert boxes == [[[None]], [[], [[0.25, 0.25, 0.5, 1]], [[0, 0, 0.1, 0.1]]], []]
    assert episode.turns[1].results[0].arguments == '{"box": "é"}' and episode.answer == "3"
    turns = store.read_snapshots(tmp_path)[0]["groups"][0]["completions"][0]["turns"]
    assert transcript(turns).splitlines() == [
        *("[environment] [image] Begin.", "Closer.", "[zoom failed] No such box.", "[zoom] [image]", "[zoom] [image]"),
        "<answer>3</answer>",
    ]


def test_a_group_with_many_crops_keeps_them_all_in_a_bounded_size(tmp_path):
    image = noise_image((240, 240))
    turns = [zoom_turn(image, [(0, 0, 240, 240)], result="x" * 50_000)] * 12
    RunLog(tmp_path).groups(1, [with_episodes(make_group(["?"] * 16, [0] * 16, images=[image]), *[turns] * 16)])
    episodes = snapshots_of(tmp_path)[0].groups[0].completions
    assert sum(len(result.images) for each in episodes for turn in each.turns for result in turn.results) == 192
    assert next(tmp_path.glob("run_samples/*")).stat().st_size < 1.5e6


def test_a_strip_spans_its_video_and_gives_each_frame_its_own_time(tmp_path):
    RunLog(tmp_path).groups(1, [with_clips(make_group(images=[]), 22, 3, 1, 1, 1)])
    (group,) = snapshots_of(tmp_path)[0].groups
    assert [clip.times for clip in group.clips] == [[0, 1.5, 3, 4.5, 6, 7.5, 9, 10.5], [0, 0.5, 1], [0], [0]]
    shades = [open_thumbnail(jpeg).getpixel((0, 0))[0] for jpeg in group.clips[0].thumbnails]
    assert shades == pytest.approx([20 * time for time in group.clips[0].times], abs=2)
    assert (group.clips[0].frame_count, group.clip_count) == (22, 5)
