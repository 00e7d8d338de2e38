import base64
import json
import shutil

import datasets
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.data.clips import clip, number_of, numbered
from tests.data.samples import jsonl, picture, read
from vlm_grpo.checkpoints.digests import row_digests
from vlm_grpo.cli import main
from vlm_grpo.data import Examples, PromptStyle, load_rows, read_example, worked_answer, write_parquet
from vlm_grpo.data.fingerprints import fingerprint
from vlm_grpo.data.media_counts import most_videos
from vlm_grpo.data.store import parquet
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.rewards import Scorer

FRAMES = [f"{number}.png" for number in range(4)]
ANSWER = {"role": "assistant", "content": "7"}
PLAIN = {"problem": "Why?", "answer": 7}


def asked(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Why?"}]}]


def marked(example):
    return "".join(part.get("text", f"[{part['type']}]") for turn in example.prompt for part in turn["content"])


def frames(example):
    return [[number_of(frame) for frame in video.sample()] for video in example.videos]


@pytest.fixture
def write(tmp_path):
    clip(tmp_path / "a.mp4", 4)
    picture(tmp_path / "a.png")
    for number, name in enumerate(FRAMES):
        Image.fromarray(numbered(number)).save(tmp_path / name)
    return lambda *rows: jsonl(tmp_path / "rows.jsonl", rows)


@pytest.mark.parametrize(
    "row",
    [
        {"videos": ["a.mp4"], "problem": "<video>Why?", "answer": "7"},  # EasyR1
        {"videos": ["a.mp4"], "prompt": "<video>Why?", "answer": "7"},
        {"videos": ["a.mp4"], "messages": [{"role": "user", "content": "<video>Why?"}, ANSWER]},  # LLaMA-Factory
        {"videos": [FRAMES], "images": [], "messages": [{"role": "user", "content": "<video>Why?"}], "solution": "7"},
        {"videos": "a.mp4", "query": "<video>Why?", "response": "7"},  # ms-swift
        {"path": "./a.mp4", "data_type": "video", "problem_type": "numerical", "options": [], **PLAIN},  # Video-R1
        {"video": "a.mp4", "conversations": [{"from": "human", "value": "<image>Why?"}, {"from": "gpt", "value": "7"}]},
        {"video": "a.mp4", "prompt": [{"role": "user", "content": "<image>Why?"}], "answer": 7},
        {"videos": [{"video": "a.mp4", "fps": 2}], "prompt": "<video>Why?", "reward_model": {"ground_truth": "7"}},
        {"messages": [*asked({"type": "video", "video": "a.mp4"}), ANSWER]},
        {"prompt": asked({"type": "video", "video": FRAMES}), "answer": 7},
        {"messages": [*asked({"type": "video_url", "video_url": {"url": "a.mp4"}}), ANSWER]},
        {"prompt": asked({"type": "video"}), "video": "a.mp4", "answer": 7},
        {"video": FRAMES, **PLAIN},
        {"video": ";".join(FRAMES), **PLAIN},
        {"video": 17, "Video Path": "a.mp4", **PLAIN},
        {"file_name": "a.mp4", **PLAIN},
    ],
)
def test_each_layout_gives_the_same_row(write, tmp_path, row):
    rows = load_rows(write(row))
    write_parquet(rows, tmp_path / "out" / "rows.parquet")
    original = read(write(row))[0]
    assert frames(original) == [[0, 1, 2, 3]]
    key = fingerprint(original)
    for name in ("a.mp4", *FRAMES):
        (tmp_path / name).unlink()
    (stored,) = read(tmp_path / "out" / "rows.parquet")
    for example in (original, stored):
        assert (marked(example), example.problem, example.solution) == ("[video]Why?", "Why?", "7")
    assert frames(stored) == [[0, 1, 2, 3]] and fingerprint(stored) == key and not stored.images
    assert most_videos(rows) == 1


def test_video_image_and_text_rows_mix(write, tmp_path):
    uri = "data:video/mp4;base64," + base64.b64encode((tmp_path / "a.mp4").read_bytes()).decode()
    path = write(
        {
            "problem": "Is <video> like <image> or <video>?",
            "videos": [uri, FRAMES[::-1]],
            "images": ["a.png"],
            "answer": 1,
        },
        {"images": ["a.png"], "videos": [], **PLAIN},
        {"images": ["a.png"], "videos": ["a.mp4"], **PLAIN},
        {"problem": "Is <video></video> valid HTML?", "answer": 1},
    )
    write_parquet(load_rows(path), tmp_path / "rows.parquet")
    for examples in (read(path), read(tmp_path / "rows.parquet")):
        assert list(map(marked, examples)) == [
            "Is [video] like [image] or [video]?",
            "[image]Why?",
            "[video][image]Why?",
            "Is <video></video> valid HTML?",
        ]
        assert list(map(frames, examples)) == [[[0, 1, 2, 3], [3, 2, 1, 0]], [], [[0, 1, 2, 3]], []]
    assert most_videos(None, {"one": load_rows(path)}) == 2
    assert most_videos(load_rows(path).select([1, 3])) == 0


def test_video_r1s_rows_get_their_medium_grader_and_reasoning(write):
    row = {"problem": "Why?", "options": [], "solution": "<answer>B</answer>", "process": "<think>So.</think>"}
    choice = {"path": "./a.mp4", "data_type": "video", "problem_type": "multiple choice", "options": ["A. x", "B. y"]}
    video, image = read(write(row | choice, row | {"path": "./a.png", "data_type": "image", "problem_type": "OCR"}))
    assert (marked(video), marked(image)) == ("[video]Why?\nA. x\nB. y", "[image]Why?")
    assert (video.columns["grader"], image.columns["grader"]) == (None, "edit_distance")
    assert worked_answer(video) == "<think>So.</think>\n<answer>B</answer>"


def test_a_lists_rate_comes_from_its_part_its_row_or_the_flag(write):
    path = write(
        {"prompt": asked({"type": "video", "video": FRAMES, "sample_fps": 0.5}), "fps": 1, "answer": 7},
        {"videos": [FRAMES], "fps": "1", **PLAIN},
        {"videos": [FRAMES], **PLAIN},
    )
    assert [example.videos[0].duration for example in read(path)] == [8, 4, 2]


def test_the_flags_name_or_ignore_the_videos(write, tmp_path):
    path = write({"clip": "a.mp4", "id": "a", **PLAIN})
    with pytest.raises(DataError, match="the column clip seems to hold videos. Pass --video_column clip"):
        read(path)
    assert frames(read(path, video_column="clip")[0]) == frames(read(path, video_pattern="{id}.mp4")[0]) != []
    assert marked(read(write({"video": "a.mp4", **PLAIN}), video_column="none")[0]) == "Why?"
    (tmp_path / "rows.csv").write_text("Question;Answer;Video\nWhy?;7;a.mp4\n")
    assert frames(read(tmp_path / "rows.csv")[0]) == [[0, 1, 2, 3]]
    with pytest.raises(ConfigError, match="Take <video> out of question_template"):
        read(tmp_path / "rows.csv", PromptStyle(None, "<video>{question}"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"video": "gone.mp4"}, "the video file .*gone.mp4 does not exist"),
        ({"video": ["0.png", "gone.png"]}, "the image file .*gone.png does not exist"),
        ({"video": 17}, "a video is given as 17"),
        ({"video": "a.mp4", "problem": "<video><video>Why?"}, "2 <video> markers and the row has 1 video"),
        ({"problem": "What is in <video> here?"}, "has <video>, and the row has no video"),
        ({"prompt": asked({"type": "video"})}, "a turn has a video part, and the row has no video"),
        ({"prompt": asked({"type": "video", "video": "a.mp4", "video_start": 1})}, "only whole videos are read"),
        ({"video": "a.mp4", "video_start": 0, "video_end": 2}, "has `video_start`, and only whole videos are read"),
        ({"prompt": asked({"type": "video", "video": "a.mp4"}), "videoEnd": 2}, "has `videoEnd`, and only whole"),
        ({"prompt": [*asked("<video>"), ANSWER, *asked()]}, "has <video>, and the row has no video"),
        ({"video": FRAMES, "fps": "fast"}, "the frames' rate is 'fast'"),
        ({"videos": ["a.mp4"] * 17}, "17 videos, over the limit of 16"),
    ],
)
def test_a_row_whose_video_cannot_be_used_is_a_fault(write, row, message):
    with pytest.raises(DataError, match=f"(?s)1 of 2 rows.*Row 1 .*{message}"):
        read(write({"video": "a.mp4", **PLAIN}, PLAIN | row))


@pytest.mark.parametrize(
    ("row", "message", "remedy"),
    [
        ({"video_id": "a"}, "--video_pattern, as in 'videos/{video_id}.mp4'", "{video_id}.mp4"),
        ({"videoID": "a"}, "the column videoID .* shows that the row has its video", "{videoID}.mp4"),
        ({"problem": "Watch <video> and say why.", "id": "a"}, "has <video>, and the row has no video", "{id}.mp4"),
    ],
)
def test_a_row_about_a_video_that_was_not_found_is_refused_until_a_flag_settles_it(write, row, message, remedy):
    with pytest.raises(DataError, match=message):
        read(path := write(PLAIN | row))
    assert frames(read(path, video_column="none")[0]) == []
    assert frames(read(path, **{"video_pattern" if "{" in remedy else "video_column": remedy})[0]) == [[0, 1, 2, 3]]


def test_an_id_beside_a_frame_and_the_html_tag_are_no_video(write):
    rows = {"video_id": "a", "image": "a.png"}, {"problem": "Explain HTML's <video>"}, {"problem": "The <video> tag?"}
    assert [len(example.videos) for example in read(write(*(PLAIN | row for row in rows)))] == [0, 0, 0]


def test_times_beside_a_video_are_refused_unless_they_are_a_label(write):
    for times in ({"start": 1, "end": 2.5}, {"Start Time": "0:01"}, {"timestamps": [1, 2]}):
        with pytest.raises(DataError, match="only whole videos are read.*label_"):
            read(write({"video": "a.mp4", **PLAIN, **times}))
    assert read(write({"video": "a.mp4", **PLAIN, "label_start": 1}, {"image": "a.png", **PLAIN, "start": 1}))
    assert read(write({"video": "a.mp4", "problem": "When?", "answer": [1, 2.5], "start": 1.0, "end": 2.5}))


@pytest.mark.parametrize("gold", ["13.4-28.1", "[12.5, 17]", "from 0:05 to 0:12", "3 - 9 seconds"])
def test_a_span_of_time_beside_a_video_needs_the_reward_that_grades_overlap(write, gold):
    row = {"problem": "When does it fall?", "answer": gold}
    with pytest.raises(DataError, match="span of time.*--reward_funcs temporal_iou"):
        Scorer(["accuracy"]).check_golds(examples := Examples(load_rows(write(row | {"video": "a.mp4"}))))
    Scorer(["temporal_iou"]).check_golds(examples)
    counted = {"video": "a.mp4", "problem": "How many people?", "answer": "3-4"}
    Scorer(["accuracy"]).check_golds(Examples(load_rows(write(row | {"image": "a.png"}, counted))))


def test_a_video_file_beside_an_image_is_refused_until_a_flag_says_whether_it_counts(write):
    with pytest.raises(DataError, match="--video_column video"):
        read(path := write(PLAIN | {"video": "a.mp4", "image": "a.png"}))
    assert [len(read(path, video_column=name)[0].videos) for name in ("video", "none")] == [1, 0]


def test_a_damaged_clip_is_listed_by_check_and_dropped_until_it_is_replaced(write, tmp_path, capsys):
    (tmp_path / "b.mp4").write_bytes(b"no video")
    path = write({"video": "a.mp4", **PLAIN}, {"video": "b.mp4", **PLAIN})
    assert main(["check", "--dataset_name", path, "--max_frames", "3"]) == 1
    report = capsys.readouterr().out
    assert "Sampled frames per video: least 3" in report and "b.mp4 is empty, cut short" in report
    assert "videos:           video" in report and "user: <video>Why?" in report
    assert len(read(path, skip_bad_rows=True)) == 1
    shutil.copy(tmp_path / "a.mp4", tmp_path / "b.mp4")
    assert len(read(path, skip_bad_rows=True)) == 2


def test_data_sets_made_in_memory_take_videos(write, tmp_path):
    path, images = str(tmp_path / "a.mp4"), [Image.fromarray(numbered(number)) for number in range(4)]
    table = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "Why?"}], "video": path}])
    for rows in (
        table,
        table.cast_column("video", datasets.Video()),
        datasets.Dataset.from_list([{"prompt": asked({"type": "video", "video": path})}]),
        [{"prompt": asked({"type": "video"}), "videos": [images]}],
        [{"videos": [path], **PLAIN}],
    ):
        example = Examples(rows, PromptStyle("", ""))[0]
        assert (marked(example), frames(example), most_videos(rows)) == ("[video]Why?", [[0, 1, 2, 3]], 1)
    assert most_videos(table.to_iterable_dataset()) > 0 == most_videos(table.select_columns("prompt"))
    with pytest.raises(DataError, match="rename the column to `video`"):
        read_example({"prompt": "Why?", "video_path": path}, 0)
    with pytest.raises(DataError, match="only whole videos are read"):
        read_example({"prompt": "Why?", "video": path, "video_start": 1}, 0)


def test_only_a_file_with_videos_has_the_new_version_and_a_large_video_stays_outside(write, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MOST_VIDEO_BYTES", 10)
    for version, videos in ((b"1", []), (b"2", ["a.mp4"])):
        write_parquet(load_rows(write({"videos": videos, **PLAIN})), path := tmp_path / f"{len(videos)}.parquet")
        assert pq.read_schema(path).metadata[b"vlm_grpo.layout"] == version
        assert len(read(path)[0].videos) == len(videos)
    assert pq.read_table(path)["videos"][0].as_py()[0]["bytes"] is None


def test_a_rows_digest_follows_its_videos_content_and_no_other_row(write, tmp_path):
    def digests(*rows):
        return row_digests(load_rows(write(*rows)), Ranks())

    shutil.copy(tmp_path / "a.mp4", tmp_path / "copy.mp4")
    text, video, copy = digests(PLAIN, PLAIN | {"video": "a.mp4"}, PLAIN | {"video": "copy.mp4"})
    assert [text] == digests(PLAIN) and video == copy != text
    clip(tmp_path / "a.mp4", 5)
    assert digests(PLAIN | {"video": "a.mp4"}) != [video]


CALL = {"name": "zoom", "arguments": {"box": [1, 2, 3, 4]}}
USER = {"role": "user", "content": "<image>Why?"}


def calling(arguments):
    return {"role": "assistant", "content": None, "tool_calls": [{"function": CALL | {"arguments": arguments}}]}


def result(image):
    return {"role": "tool", "content": [{"type": "text", "text": "Here: "}, {"type": "image", "image": image}]}


@pytest.mark.parametrize(
    "row",
    [
        {"images": ["a.png"], "messages": [USER, calling(CALL["arguments"] | {"pad": None}), result("0.png"), ANSWER]},
        {"images": ["a.png", "0.png"], "messages": [USER, calling('{"box": [1, 2, 3, 4]}'), result(None), ANSWER]},
        {"images": ["a.png"], "prompt": [USER], "completion": [calling(CALL["arguments"]), result("0.png"), ANSWER]},
        {
            "images": ["a.png", "0.png"],
            "conversations": [
                {"from": "human", "value": "Why?"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "Here: <image>"},
                {"from": "gpt", "value": "7"},
            ],
        },
    ],
)
def test_recorded_tool_calls_become_the_rows_episode(write, tmp_path, row, monkeypatch):
    tools = [{"name": "zoom", "properties": {"box": {}}}, {"name": "add", "properties": {"a": {}}}]
    path = write(row | {"tools": tools}, {"image": "a.png", **PLAIN})
    write_parquet(load_rows(path), tmp_path / "rows.parquet")
    monkeypatch.chdir(tmp_path)
    for example in (read(path)[0], read(tmp_path / "rows.parquet")[0], read_example(row, 0, PromptStyle("", ""))):
        assert (marked(example), example.solution, len(example.images)) == ("[image]Why?", "7", 1)
        call, shown, last = example.episode
        assert call == {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
        assert [part["type"] for part in shown["content"]] == ["text", "image"] and last == ANSWER
        assert shown["content"][1]["image"].size == (96, 32)
    assert json.loads(read(path)[0].columns["tools"]) == tools and not read(path)[1].episode
